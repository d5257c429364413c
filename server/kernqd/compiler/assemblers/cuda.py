"""PTX to machine code through nvJitLink, which needs neither a context nor a driver."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from cuda.bindings import nvjitlink

from kernqd.compiler.assemblers import too_much_private
from kernqd.compiler.ir.ptx.graph import Graph
from kernqd.compiler.ir.ptx.reader import read
from kernqd.compiler.ir.ptx.syntax import Declaration, Module
from kernqd.protocol.diagnostics import compile_failed
from kernqd.protocol.hardware import DeviceInfo
from kernqd.worker.devices.cuda.toolkit import REGISTER_STEP

# With no more than this a thread, registers limit neither block size nor occupancy on any GPU.
_FREE_REGISTERS = 32

_USAGE = re.compile(r"Function properties for '([^']+)':\s*info\s*: used (\d+) registers")
_STACK = re.compile(r"Function properties for '([^']+)':\s*info\s*: used .*?(\d+) stack")
_SHARED_ARRAY = re.compile(rb"(\.shared\s+\.align\s+)[1248](\s+\.b8\s+[\w$]+\s*\[\s*(\d+)\s*\])")
_KERNEL_HEAD = re.compile(rb"\.entry\s+([\w$%]+)\s*\([^()]*\)(?:\.pragma [^;]*;|[^{;])*\{")
_WIDEST_LOAD = 16

# The driver sets a stack aside for every thread that the GPU can hold, whatever the launch.
_MAX_STACK = (512 << 10) - 1
# The assembler's sizes wrap at 32 bits. Up to this they are trusted, as it may drop an array.
_TRUSTED_FRAME = 1 << 24
_RESIDENT_THREADS = {"sm_75": 1024, **dict.fromkeys(("sm_80", "sm_90", "sm_100", "sm_103"), 2048)}
_USUAL_RESIDENT_THREADS = 1536

_CURES = {
    "too much shared data": (
        "A kernel can declare 48 KiB of __shared__ memory. For more, declare one array as "
        "extern __shared__ and launch with shared_bytes."
    ),
    "too much global constant data": (
        "A program can have 64 KiB of __constant__ memory. Make the large arrays __device__, or "
        "pass them as arguments."
    ),
    "without '.sync'": (
        "Warp functions now take a mask of lanes: write __ballot_sync(0xffffffff, x) for "
        "__ballot(x), and likewise __any_sync, __all_sync and __shfl_sync."
    ),
}


def assemble(
    device: DeviceInfo, code: bytes, original: bytes, options: Sequence[str] = ()
) -> bytes:
    """Build `code`, holding each kernel to the register allocation that it has in `original`.

    The options have done their work in NVRTC: PTX spells out how each operation rounds.
    """
    _check_stacks(device, _huge_frames(read(original)))
    image, used = build(device, code)
    if code == original or max(used.values(), default=0) <= _FREE_REGISTERS:
        return image
    caps = {}
    for name, registers in build(device, original)[1].items():
        allocated = max(registers + -registers % REGISTER_STEP, _FREE_REGISTERS)
        if used.get(name, 0) > allocated:
            caps[name] = allocated
    return build(device, capped(code, caps))[0] if caps else image


def build(device: DeviceInfo, code: bytes) -> tuple[bytes, dict[str, int]]:
    """Return a cubin, and the registers that a thread of each kernel uses."""
    # Code for "sm_90a" runs on sm_90 alone, and the assembler has to be asked for it by name.
    specific = re.search(rf"\.target\s+({device.architecture}[af])\b".encode(), code)
    architecture = specific[1].decode() if specific else device.architecture
    options = [f"-arch={architecture}", "-no-cache", "-verbose"]
    linker = nvjitlink.create(len(options), options)
    try:
        text = _aligned(code).rstrip(b"\0") + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(linker)
        image = _fetch(linker, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        usage = _fetch(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        log = _fetch(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        lines = log.rstrip(b"\0").decode(errors="replace").splitlines()
        # Lines that start so only repeat the status code.
        said = "\n".join(line for line in lines if not line.startswith("ERROR ")).strip()
        cures = (cure for sign, cure in _CURES.items() if sign in said)
        summary = " ".join([f"The PTX did not assemble for {device.name}.", *cures])
        raise compile_failed(said or "\n".join(lines) or str(error), summary) from None
    finally:
        nvjitlink.destroy(linker)
    report = usage.decode(errors="replace")
    _check_stacks(device, ((symbol, int(size)) for symbol, size in _STACK.findall(report)))
    return image, {name: int(n) for name, n in _USAGE.findall(report)}


def _check_stacks(device: DeviceInfo, stacks: Iterable[tuple[str, int]]) -> None:
    """A launch would be refused, as an "invalid argument" or for want of memory."""
    threads = _RESIDENT_THREADS.get(device.architecture, _USUAL_RESIDENT_THREADS)
    limit = min(_MAX_STACK, device.memory // (threads * device.compute_units))
    for symbol, size in stacks:
        if size > limit:
            raise too_much_private(device, symbol, size, limit)


def _huge_frames(module: Module) -> Iterator[tuple[str, int]]:
    """Yield each kernel that can reach a function with a huge frame, and that frame's size."""
    graph = Graph(module)
    for name, function in graph.functions.items():
        declared = (each for each in function.body or () if isinstance(each, Declaration))
        size = sum(v.size for each in declared if each.space == ".local" for v in each.variables)
        if size > _TRUSTED_FRAME:
            callers = graph.reaching([name])
            yield from ((each.name, size) for each in module.kernels() if each.name in callers)


def capped(code: bytes, caps: dict[str, int]) -> bytes:
    """`code` is as the writer leaves it, with no comments."""

    def cap(head: re.Match[bytes]) -> bytes:
        if (most := caps.get(head[1].decode())) is None:
            return head[0]
        return b"%b .maxnreg %d {" % (re.sub(rb"\.maxnreg \w+", b"", head[0][:-1]), most)

    return _KERNEL_HEAD.sub(cap, code)


def _aligned(code: bytes) -> bytes:
    """Give shared arrays the alignment that lets their loads be joined, where that costs no room.

    `ptxas` sees where they lie and does so unasked. A linker places them only afterwards, and
    without this a tiled matrix product takes a third longer.
    """

    def align(array: re.Match[bytes]) -> bytes:
        if int(array[3][-4:]) % _WIDEST_LOAD:
            return array[0]
        return b"%b%d%b" % (array[1], _WIDEST_LOAD, array[2])

    return _SHARED_ARRAY.sub(align, code)


def _fetch(
    linker: int, get_size: Callable[[int], int], get_bytes: Callable[[int, bytearray], None]
) -> bytes:
    data = bytearray(get_size(linker))
    if data:
        get_bytes(linker, data)
    return bytes(data)
