"""Rewrites sliceable kernels so that a thread can stop in a loop, and go on in a later slice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.ptx.graph import ANY_POINTED_TO, Graph
from kernqd.compiler.ir.ptx.pausing import runtime, uniform, votes
from kernqd.compiler.ir.ptx.pausing.addresses import ELSEWHERE, Addresses
from kernqd.compiler.ir.ptx.pausing.blocks import Block, Body, is_barrier, label, synchronises
from kernqd.compiler.ir.ptx.pausing.checks import Look, Loops
from kernqd.compiler.ir.ptx.pausing.flattening import Flat, Memory
from kernqd.compiler.ir.ptx.pausing.frames import Frames
from kernqd.compiler.ir.ptx.pausing.runtime import K, Words
from kernqd.compiler.ir.ptx.reader import read, read_parameter, read_statements
from kernqd.compiler.ir.ptx.syntax import Declaration, Function, Item, Label, Module
from kernqd.compiler.ir.ptx.traits import Trait, traits_of
from kernqd.protocol import pausing, ptx_slice
from kernqd.protocol.pausing import Frame

_MAX_POINTS = 512
_LIBRARY = "__internal_"  # NVIDIA's mathematical functions, whose loops are short
_CLOCKS = frozenset({"%clock", "%clock64", "%clock_hi", "%globaltimer", "%globaltimer_lo"})
_REFUSED = {
    "activemask": "it asks which threads of a warp are active",
    "%envreg1": "it synchronises the whole grid",
    "alloca": "it calls alloca",
    **dict.fromkeys(("mbarrier", "wgmma", "tcgen05", ".bulk"), "it has asynchronous operations"),
    **dict.fromkeys(("%smid", "%warpid"), "it asks where on the GPU it runs"),
    **dict.fromkeys(
        ("%dynamic_smem_size", "%total_smem_size"), "it asks how much shared memory it has"
    ),
}
_DYNAMIC = f".version 4.1 .target sm_32 .extern .shared .align 16 .b8 {runtime.DYNAMIC}[];"


def make_pausable(module: Module) -> tuple[Module, dict[str, Frame | str]]:
    graph = Graph(module)
    verdicts: dict[str, Frame | str] = {}
    rewritten: dict[str, Function] = {}
    for kernel in module.kernels():
        if kernel.name != ptx_slice.STAMP_KERNEL:
            try:
                rewritten[kernel.name], verdicts[kernel.name] = _Kernel(
                    kernel, graph, module
                ).rewrite()
            except UntranslatableError as error:
                verdicts[kernel.name] = str(error)
    paused = [rewritten[name] for name, each in verdicts.items() if isinstance(each, Frame)]
    if not paused:
        return module, verdicts
    # They come last, after all that their inlined helpers name.
    names = {kernel.name for kernel in paused}
    kept: list[Item] = [
        i for i in module.items if not (isinstance(i, Function) and i.name in names)
    ]
    return replace(module, items=(*kept, *read(_DYNAMIC.encode()).items[2:], *paused)), verdicts


class _Kernel:
    def __init__(self, kernel: Function, graph: Graph, module: Module) -> None:
        body = kernel.body or ()
        begin = next(
            n
            for n, each in enumerate(body)
            if isinstance(each, Label) and each.name == ptx_slice.BEGIN
        )
        self._slicing, self._original = body[:begin], kernel
        self._kernel, self._graph = replace(kernel, body=body[begin + 1 :]), graph
        self._can_vote = module.capability >= uniform.LEAST_CAPABILITY
        self._parameters = {each.variables[0].name for each in kernel.parameters}
        self._reach = graph.reach([kernel.name])
        helpers = (graph.functions.get(name) for name in sorted(self._reach - {kernel.name}))
        self._helpers = [each for each in helpers if each and each.body is not None]
        self._code = [i for each in (self._kernel, *self._helpers) for i in each.instructions()]

    def rewrite(self) -> tuple[Function, Frame | str]:
        """Without a loop that needs a check, the kernel stays as it is."""
        if not any(map(_may_loop, (self._kernel, *self._helpers))):
            return self._original, ""
        looping = {each.name for each in self._helpers if self._has_long_loop(each)}
        if not looping and not self._has_long_loop(self._kernel):
            return self._original, ""
        self._refuse_what_cannot_be_saved()
        flat = Flat(self._kernel, self._graph.functions, self._to_inline(looping))
        body = Body(flat.statements, flat.registers)
        loops = Loops(body)
        # A lane could wait for the others in a helper's loop, while they wait for its vote.
        counter = loops.uniform_counter(self._parameters) if self._can_vote and not looping else ""
        if not (looks := loops.add_checks()):
            raise UntranslatableError(
                "its loops are in functions that recur or are called by pointer"
            )
        frame = self._add_points(flat, body, looks, loops.in_step, counter)
        statements = (*read_statements(runtime.REGISTERS), *flat.declarations(), *body.statements())
        size = ptx_slice.PAUSE_LAYOUT.size
        added = read_parameter(f".param .align 8 .b8 {runtime.PARAMETER}[{size}]")
        parameters = (*self._kernel.parameters, added)
        return replace(
            self._kernel, parameters=parameters, body=(*self._slicing, *statements)
        ), frame

    def _add_points(
        self, flat: Flat, body: Body, looks: list[Look], in_step: bool, counter: str
    ) -> Frame:
        alone = [look.block for look in looks if not look.together]
        graph, voting = self._graph, votes.voting_blocks(body, alone, in_step)
        if len(looks) + len(voting) > _MAX_POINTS:
            raise UntranslatableError(f"it has more than {_MAX_POINTS} loops and barriers")
        if in_step:
            votes.bypass_count(body, [look.block for look in looks])
        constants = {*graph.variables, *graph.functions, *flat.local, *flat.shared}
        resumed = [*(look.resumed for look in looks), *voting]
        frames = Frames(body, resumed, constants | self._parameters, counter)
        in_memory = {name for name, each in graph.variables.items() if each.space == ".global"}
        addresses = Addresses(body, self._kernel, in_memory | graph.functions.keys())
        hoisted = frames.take_hoisted()

        saves, restores, word = Words(saving=True), Words(saving=False), 1
        for array in flat.local.values():
            saves.array(word, array)
            restores.array(word, array)
            word += array.size // 4
        ways_back = frames.ways_back(addresses, word)
        item_bytes, shared = 4 * frames.words, list(self._shared_memory(flat))
        cooperates = bool(voting or shared)

        for look in looks:
            body.blocks[look.block].add_unread(
                runtime.look(frames.points[look.resumed], look.together, bool(counter))
            )
        in_warps = not all(is_barrier(next(body.blocks[each].instructions())) for each in voting)
        for block in voting:
            votes.add_vote(body, block, frames.points[block])
        opening = body.add(Block([*hoisted]), before=body.entry)
        restore_shared = runtime.copy_shared(shared, item_bytes, saving=False) if shared else ""
        body.blocks[opening].add_unread(
            runtime.opening(
                restore_shared, cooperates, in_warps, label(body.entry), label(body.end)
            )
            + restores.text
            + ways_back
        )
        pausing_block = body.blocks[body.add(Block([], [body.end]))]
        for block, point in frames.points.items():
            claim = runtime.claim(point, bool(counter))
            pausing_block.add_unread(f"{claim} {frames.save(block)} bra {K}saved;")
        has_copies = any(each.operation == "cp" for each in self._code)
        pausing_block.add_unread(
            f"{K}saved: {saves.text} {runtime.MARK} {'cp.async.wait_all;' * has_copies}"
            + runtime.ANNOUNCE * cooperates
        )
        if shared:
            save_shared = runtime.copy_shared(shared, item_bytes, saving=True)
            body.blocks[body.end].add_unread(runtime.leave_last(save_shared))

        tied = addresses.tied(frames.saved)
        return Frame(
            item_bytes,
            group_bytes=sum(pausing.aligned(array.size) for array in shared),
            portable=ELSEWHERE not in tied,
            tied=tuple(sorted(tied - {ELSEWHERE})),
            scratch_bytes=runtime.SCRATCH_BYTES * cooperates,
            reads_clock=any(not _CLOCKS.isdisjoint(each.names()) for each in self._code),
        )

    def _has_long_loop(self, function: Function) -> bool:
        if not _may_loop(function):
            return False
        flat = Flat(function, self._graph.functions)
        return bool(Loops(Body(flat.statements, flat.registers)).long)

    def _refuse_what_cannot_be_saved(self) -> None:
        for instruction in self._code:
            for word in (instruction.operation, *instruction.modifiers, *instruction.names()):
                if word in _REFUSED:
                    raise UntranslatableError(_REFUSED[word])

    def _to_inline(self, looping: set[str]) -> set[str]:
        """A helper that stays a call runs to its end, which will do unless threads meet in it."""
        graph, has_shared = self._graph, self._has_shared_memory()

        def must_be_seen(helper: Function) -> bool:
            declared = (each for each in helper.body or () if isinstance(each, Declaration))
            return any(each.space == ".shared" for each in declared) or any(
                synchronises(each) or (each.operation == "exit" and has_shared)
                for each in helper.instructions()
            )

        needed = {each.name for each in self._helpers if must_be_seen(each)}
        cyclic = [name for name in graph.recursive() & self._reach if graph.is_cyclic(name)]
        hidden = graph.reach([*cyclic, *self._reach & {ANY_POINTED_TO}])
        if needed & hidden:
            raise UntranslatableError(
                "its threads meet in a function that recurs or is called by pointer"
            )
        names = {each.name for each in self._helpers}
        return graph.reaching(needed | looping) & names - {*cyclic}

    def _has_shared_memory(self) -> bool:
        declared = [each for f in (self._kernel, *self._helpers) for each in f.body or ()]
        declared += [self._graph.variables[name] for name in self._named_variables()]
        return any(isinstance(each, Declaration) and each.space == ".shared" for each in declared)

    def _named_variables(self) -> list[str]:
        named = self._reach & self._graph.variables.keys()
        return sorted(name for name in named if not name.startswith(ptx_slice.PREFIX))

    def _shared_memory(self, flat: Flat) -> Iterator[Memory]:
        yield from flat.shared.values()
        has_dynamic = False
        for name in self._named_variables():
            if (declaration := self._graph.variables[name]).space == ".shared":
                (size,) = (each.size for each in declaration.variables if each.name == name)
                has_dynamic |= not size
                yield from [Memory(name, size, declaration.alignment)] * bool(size)
        if has_dynamic:
            yield Memory(runtime.DYNAMIC, 0, pausing.ALIGNMENT)


def _may_loop(function: Function) -> bool:
    return Trait.LOOPS in traits_of(function) and not function.name.startswith(_LIBRARY)
