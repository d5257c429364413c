"""OpenCL programs that know nothing of kernq. The arguments name the ones to run."""

import ctypes
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

SOURCE = """
kernel void add(global int *x, int n) { x[get_global_id(0)] += n; }
__attribute__((work_group_size_hint(2, 1, 1)))
kernel void ids(global int *x) { x[get_global_id(0)] = get_global_id(0); }
kernel void say(int n) { printf("said %d\\n", n); }
kernel void spin(global uint *x, long turns) {
    uint v = get_global_id(0) + 1;
    for (long i = 0; i < turns; i++) v ^= v << 13, v ^= v >> 17, v ^= v << 5;
    x[get_global_id(0) % 64] = v;
}
"""
FLAGS = cl.mem_flags


class Device:
    def __init__(self, properties=0):
        self.context = cl.create_some_context(interactive=False)
        self.queue = cl.CommandQueue(self.context, properties=properties)
        self.program = cl.Program(self.context, SOURCE).build()
        self.kernels = {kernel.function_name: kernel for kernel in self.program.all_kernels()}

    def holding(self, array):
        return cl.Buffer(self.context, FLAGS.COPY_HOST_PTR, hostbuf=array)

    def read(self, buffer):
        cl.enqueue_copy(self.queue, out := np.empty(buffer.size // 4, np.int32), buffer)
        return out

    def add(self, buffer, n, queue=None, **more):
        size = (buffer.size // 4,)
        return self.kernels["add"](queue or self.queue, size, None, buffer, np.int32(n), **more)

    def spin(self):
        buffer = cl.Buffer(self.context, FLAGS.READ_WRITE, 8 << 20)
        self.kernels["spin"](self.queue, (1 << 34,), (64,), buffer, np.int64(20_000))
        return buffer


def buffers():
    gpu, expected = Device(), np.arange(1 << 19, dtype=np.int32)
    whole = gpu.holding(expected)
    for n in range(300):
        gpu.add(whole, n)
    expected += sum(range(300))
    gpu.add(whole.get_sub_region(1024, 400), 5)
    expected[256:356] += 5
    cl.enqueue_fill_buffer(gpu.queue, whole, np.int32([7, 8]), 16, 32)
    expected[4:12] = [7, 8] * 4
    cl.enqueue_copy(gpu.queue, whole, whole, src_offset=0, dst_offset=4000, byte_count=64)
    expected[1000:1016] = expected[:16]
    gpu.kernels["ids"](gpu.queue, (10,), None, whole, global_offset=(2000,))
    expected[2000:2010] = range(2000, 2010)
    mapped, _ = cl.enqueue_map_buffer(
        gpu.queue, whole, cl.map_flags.READ | cl.map_flags.WRITE, 12000, 4, np.int32
    )
    with mapped.base:
        mapped *= 2
    expected[3000:3004] *= 2
    block = np.arange(12, dtype=np.int32).reshape(3, 4)
    where = {"buffer_origin": (8, 20), "host_origin": (0, 0), "region": (16, 3)}
    cl.enqueue_copy(gpu.queue, whole, block, **where, buffer_pitches=(1024,), host_pitches=(16,))
    expected.reshape(-1, 256)[20:23, 2:6] = block
    assert (gpu.read(whole) == expected).all()


def rectangles():
    """A grid's faces go to the host, to another grid, and back, as in an exchange of halos."""
    gpu, chance = Device(), np.random.default_rng(0)
    grids = [chance.integers(1 << 30, size=(n, 96, n), dtype=np.int32) for n in (70, 80, 75)]
    places = [gpu.holding(grids[0]), gpu.holding(grids[1]), grids[2].copy()]
    for shape in [(70, 96, 1), (60, 1, 70), (1, 90, 33), (69, 5, 3)]:
        for source, target in [(0, 1), (1, 2), (2, 0), (0, 0)]:
            starts = [
                chance.integers(np.subtract(grids[n].shape, shape) + 1) for n in (source, target)
            ]
            if source == target:
                starts[0][np.argmin(shape)], starts[1][np.argmin(shape)] = 0, 10
            where = {"region": (4 * shape[2], shape[1], shape[0])}
            names = {(1, 2): ("buffer", "host"), (2, 0): ("host", "buffer")}.get(
                (source, target), ("src", "dst")
            )
            for name, n, (z, y, x) in zip(names, (source, target), starts, strict=True):
                where[f"{name}_origin"] = (4 * x, y, z)
                where[f"{name}_pitches"] = grids[n].strides[1::-1]
            cl.enqueue_copy(gpu.queue, places[target], places[source], **where)
            old, new = (tuple(map(slice, start, start + shape)) for start in starts)
            grids[target][new] = grids[source][old]
    for found, grid in zip([*map(gpu.read, places[:2]), places[2]], grids, strict=True):
        assert (found.ravel() == grid.ravel()).all()


def events():
    gpu = Device(cl.command_queue_properties.PROFILING_ENABLE)
    held, free = (gpu.holding(np.zeros(8, np.int32)) for _ in range(2))
    gate, other = cl.UserEvent(gpu.context), cl.CommandQueue(gpu.context)
    waiting, called = gpu.add(held, 1, other, wait_for=[gate]), threading.Event()
    waiting.set_callback(cl.command_execution_status.COMPLETE, lambda status: called.set())
    timed = gpu.add(free, 2)
    assert gpu.read(free)[0] == 2  # One queue does not wait for the other's gate.
    assert timed.profile.queued <= timed.profile.start < timed.profile.end
    assert gpu.read(held)[0] == 0
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert called.wait(30)
    assert gpu.read(held)[0] == 1

    gate = cl.UserEvent(gpu.context)
    dropped = gpu.add(held, 10, wait_for=[gate])
    gate.set_status(-1)
    with pytest.raises(cl.Error, match="EXEC_STATUS_ERROR"):
        dropped.wait()
    assert gpu.read(held)[0] == 1


def released_early():
    """A buffer is released while a user's event holds up its unmap."""
    gpu, ended = Device(), threading.Event()
    kept, buffer = (gpu.holding(np.zeros(8, np.int32)) for _ in range(2))
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: ended.set())
    ctypes.CDLL(cl._cl.__file__).clSetMemObjectDestructorCallback(
        ctypes.c_void_p(buffer.int_ptr), callback, None
    )
    mapped, _ = cl.enqueue_map_buffer(gpu.queue, buffer, cl.map_flags.WRITE, 0, 8, np.int32)
    mapped[:] = 7
    mapped.base.release(gpu.queue, [gate := cl.UserEvent(gpu.context)])
    cl.enqueue_copy(gpu.queue, kept, buffer)
    del mapped
    buffer.release()
    assert not ended.is_set()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert (gpu.read(kept) == 7).all()
    assert ended.wait(30)


def loops():
    """Some events are dropped at once, some waited on by later launches, and some kept."""
    gpu, chance = Device(), random.Random(0)
    other, buffer = cl.CommandQueue(gpu.context), gpu.holding(np.zeros(64, np.int32))
    mix = cl.Program(gpu.context, "kernel void k(global uint *x, int n) { *x = *x * 31 + n; }")
    mix, kept, last, expected = mix.build().k, [], [], 0
    for n in range(3000):
        queue = other if n // 500 % 2 else gpu.queue
        waits = last if n % 500 == 0 or chance.random() < 0.1 else None
        last = [mix(queue, (1,), None, buffer, np.int32(n), wait_for=waits)]
        kept += last * (chance.random() < 0.05)
        expected = (expected * 31 + n) % 2**32
        if chance.random() < 0.003:
            last[0].wait()
    while last[0].command_execution_status:  # Nothing but this asks for them to be sent.
        time.sleep(0.01)
    assert not any(event.command_execution_status for event in kept)
    assert gpu.read(buffer).view(np.uint32)[0] == expected


def timed_behind_untimed():
    gpu = Device()
    timing = cl.CommandQueue(gpu.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    buffer = gpu.holding(np.zeros(8, np.int32))
    for _ in range(20):
        gpu.add(buffer, 1)
        time.sleep(0.001)
        (timed := gpu.add(buffer, 1, timing)).wait()
        times = [getattr(timed.profile, name) for name in ("queued", "submit", "start", "end")]
        assert times == sorted(times)

    def spin(queue):
        return gpu.kernels["spin"](queue, (1,), None, buffer, np.int64(30_000_000))

    # A gate holds them all, so that each is ready before the one ahead of it has ended.
    gpu.add(buffer, 1, timing, wait_for=[gate := cl.UserEvent(gpu.context)])
    before, long, after = cl.enqueue_marker(timing), spin(timing), cl.enqueue_barrier(timing)
    cl.enqueue_barrier(gpu.queue, [after])
    short = gpu.add(buffer, 1, timing, wait_for=[spin(gpu.queue)])
    gate.set_status(cl.command_execution_status.COMPLETE)
    short.wait()
    assert before.profile.end <= long.profile.start < long.profile.end <= after.profile.start
    assert 2 * (short.profile.end - short.profile.start) < long.profile.end - long.profile.start


def sub_groups():
    gpu = Device()
    source = """kernel void k(global int *x) {
        size_t i = get_global_id(0);
        x[i] = get_sub_group_size() << 16 | sub_group_reduce_add(x[i]);
    }"""
    buffer = gpu.holding(values := np.arange(256, dtype=np.int32))
    cl.Program(gpu.context, source).build().k(gpu.queue, (256,), (64,), buffer)
    size = (found := gpu.read(buffer))[0] >> 16
    assert size > 1
    assert (found & 0xFFFF == values.reshape(-1, size).sum(1).repeat(size)).all()


def programs():
    gpu = Device()
    buffer = gpu.holding(np.zeros(4, np.int32))
    again = cl.Program(gpu.context, gpu.context.devices, gpu.program.binaries).build()
    again.add(gpu.queue, (4,), None, buffer, np.int32(3))
    parts = [
        cl.Program(gpu.context, "int scaled(int x) { return N * x; }").compile("-D N=5"),
        cl.Program(
            gpu.context, "int scaled(int); kernel void k(global int *x) { *x = scaled(*x) + N; }"
        ).compile("-DN=2"),
    ]
    cl.link_program(gpu.context, parts).k(gpu.queue, (1,), None, buffer)
    assert list(gpu.read(buffer)) == [17, 3, 3, 3]
    with pytest.raises(cl.Error, match="undeclared identifier 'y'"):
        cl.Program(gpu.context, "kernel void k(global int *x) { *x = y; }").build()
    assert gpu.kernels["ids"].attributes == "work_group_size_hint(2,1,1)"
    gpu.kernels["say"](gpu.queue, (1,), None, np.int32(42)).wait()


def linked_headers():
    """Each source sees the macros of its own headers."""
    gpu = Device()
    texts = {
        "eight.h": "#ifndef TILE\n#define TILE 8\n#endif\n",
        "nine.h": "#ifndef TILE\n#define TILE 9\n#endif\n",
        "plain.h": "#define TILE (2 * N)\n",
        "type.h": "#ifndef T_H\n#define T_H\n#define TILE (4 * N)\nstruct T { int a; };\n#endif\n",
        "size.h": "#ifndef S_H\n#define S_H\nenum { TILE = N };\n#endif\n",
    }
    headers = [(name, cl.Program(gpu.context, text)) for name, text in texts.items()]
    bodies = (
        "int f() { return TILE; }",
        "int f(); kernel void k(global int *x) { *x += 10 * f() + TILE; }",
    )

    def result(*names):
        parts = [
            cl.Program(gpu.context, f'#include "{name}"\n{body}').compile(f"-DN={n}", None, headers)
            for n, name, body in zip((1, 2), names, bodies, strict=True)
        ]
        buffer = gpu.holding(np.int32([0]))
        cl.link_program(gpu.context, parts).k(gpu.queue, (1,), None, buffer)
        return gpu.read(buffer)[0]

    assert result("eight.h", "nine.h") == 89
    assert result("plain.h", "plain.h") == 24
    assert result("type.h", "type.h") == 48
    with pytest.raises(cl.Error, match="LINK_PROGRAM_FAILURE"):
        result("size.h", "size.h")


def quoted_options():
    gpu = Device()
    source = "kernel void k(global int *x) { int a = 5; *x = V; }"
    for options, value in {"-DV='a'": 97, "-D \"V='a' + 1\"": 98, "-DV='a + 1'": 6}.items():
        program = cl._cl._Program(gpu.context, source)  # PyOpenCL's own class would split them.
        program._build(options.encode())
        cl.Kernel(program, "k")(gpu.queue, (1,), None, buffer := gpu.holding(np.int32([0])))
        assert gpu.read(buffer)[0] == value, options


def redirected():
    gpu, before = Device(), os.dup(1)
    os.dup2(2, 1)
    gpu.kernels["say"](gpu.queue, (1,), None, np.int32(7)).wait()
    os.dup2(before, 1)


def refusals():
    """Each fails its own call, and the program goes on."""
    gpu = Device()
    buffer, add = gpu.holding(np.ones(1 << 16, np.int32)), gpu.kernels["add"]
    nowhere = (ctypes.c_char * 64).from_address(4096)
    read_only = np.frombuffer((ctypes.c_char * 8).from_address(ctypes.cast(
        ctypes.CDLL(None).getpid, ctypes.c_void_p).value), np.uint8)  # fmt: skip
    image = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
    for code, call in [
        ("INVALID_VALUE", lambda: cl.enqueue_copy(gpu.queue, buffer, nowhere)),
        ("INVALID_VALUE", lambda: cl.enqueue_copy(gpu.queue, read_only, buffer)),
        ("INVALID_VALUE", lambda: cl.enqueue_copy(gpu.queue, np.empty(1 << 19, np.uint8), buffer)),
        ("OVERLAP", lambda: cl.enqueue_copy(gpu.queue, buffer, buffer, dst_offset=4, byte_count=8)),
        ("MISALIGNED", lambda: buffer.get_sub_region(40, 8)),
        ("INVALID_BUFFER_SIZE", lambda: cl.Buffer(gpu.context, FLAGS.READ_WRITE, 1 << 50)),
        ("INVALID_WORK_GROUP_SIZE", lambda: add(gpu.queue, (10,), (4,), buffer, np.int32(1))),
        ("INVALID_WORK_GROUP", lambda: add(gpu.queue, (1 << 16,), (1 << 16,), buffer, np.int32(1))),
        ("INVALID_ARG_SIZE", lambda: add(gpu.queue, (4,), None, buffer, np.int64(1))),
        ("INVALID_OPERATION", lambda: cl.create_image(gpu.context, FLAGS.READ_ONLY, image, (4, 4))),
        ("INVALID_BINARY", lambda: cl.Program(gpu.context, gpu.context.devices, [b"\x7fELF1234"])),
    ]:
        with pytest.raises(cl.Error, match=code):
            call()
    gpu.add(buffer, 1)
    assert (gpu.read(buffer) == 2).all()


def _own_sum(n):
    gpu = Device()
    buffer = gpu.holding(np.zeros(64, np.int32))
    for _ in range(20):
        gpu.add(buffer, n)
    return int(gpu.read(buffer)[-1])


def family():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(_own_sum, range(4))) == [0, 20, 40, 60]
    gpu = Device()
    buffer = gpu.holding(np.int32([9]))
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert children.map(_own_sum, [5, 6]) == [100, 120]
    assert gpu.read(buffer)[0] == 9


def churn():
    gpu = Device()
    for _ in range(6):
        buffer = cl.Buffer(gpu.context, FLAGS.READ_WRITE, 60 << 20)
        gpu.add(buffer, 1)
        buffer.release()
    with pytest.raises(cl.Error, match="ALLOCATION_FAILURE"):
        cl.Buffer(gpu.context, FLAGS.READ_WRITE, 200 << 20)
    assert _own_sum(1) == 20


def stray():
    gpu = Device()
    gpu.kernels["add"](
        gpu.queue, (9,), None, buffer := gpu.holding(np.zeros(8, np.int32)), np.int32(1)
    )
    gpu.read(buffer)


def rounded_up():
    gpu = Device()
    buffers = [gpu.holding(np.zeros(32, np.int32)) for _ in range(3)]
    gpu.kernels["add"](gpu.queue, (256,), None, buffers[1], np.int32(1))
    assert [gpu.read(buffer).sum() for buffer in buffers] == [0, 32, 0]


def crash():
    gpu = Device()
    gpu.kernels["add"](gpu.queue, (64,), None, None, np.int32(1)).wait()


def patient():
    """Keep a buffer on the device until the input ends."""
    gpu = Device()
    gpu.add(buffer := gpu.holding(np.int32([5])), 1).wait()
    print("ready", flush=True)
    sys.stdin.read()
    assert gpu.read(buffer)[0] == 6


def endless():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gpu = Device()
    buffer = gpu.spin()
    print(os.getpid(), flush=True)
    gpu.read(buffer)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    print("right")
