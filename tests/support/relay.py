"""A loopback relay, for tests that cut a connection or slow it down."""

import contextlib
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor


class Relay:
    def __init__(self, target, delay=0.0, rate=None):
        self._delay = delay  # each way, in seconds
        self.rate = rate  # each way, in bytes a second
        self.passed = self.connections = 0
        self.cut_every = None
        """What `cut_after` becomes after each cut."""
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.blocked = False
        self.cut_after = None
        """Cut once this many more bytes have passed."""
        self.deaf = False
        """Lose what the daemon sends."""
        self._sockets, self._frozen = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        sockets, self._sockets, self.deaf = self._sockets, [], False
        for end in sockets:
            with contextlib.suppress(OSError):
                # Closing then resets it, or a peer with a full window would wait for a minute.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """Lose all that the present connections carry, either way, and tell neither end."""
        self._frozen.update(self._sockets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.blocked:
                    near.close()
                    continue
                self.connections += 1
                far = socket.create_connection(self._target)
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(source)
                    arguments = (source, sink, source is far)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, from_daemon):
        with source, contextlib.suppress(OSError):
            try:
                with ThreadPoolExecutor(1) as in_transit:
                    while data := source.recv(1 << 12 if self.rate else 1 << 16):
                        parcel = sink, data, from_daemon, time.monotonic() + self._delay
                        if self._delay:
                            in_transit.submit(self._deliver, *parcel)
                        else:
                            self._deliver(*parcel)
            finally:
                if sink not in self._frozen:
                    sink.shutdown(socket.SHUT_RDWR)

    def _deliver(self, sink, data, from_daemon, due):
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        if not ((self.deaf and from_daemon) or sink in self._frozen):
            sink.sendall(data)
        self.passed += len(data)
        if self.rate:
            time.sleep(len(data) / self.rate)
        if (left := self.cut_after) is not None:
            self.cut_after = left - len(data) if left > len(data) else self.cut_every
            if left <= len(data):
                self.cut()
