"""Writes a kernel anew as a coroutine, which leaves for its scheduler at stops and comes back.

Each value that lasts over a stop gets a variable. A loop may only be entered at its head, so the
way back to a stop leads through the head of each loop around it, where a *route* sends it on.

Where a way that only some work-items take joins another, a vectoriser forgets which values are the
same in all of them. So such ways back lead into a *twin* of the loop, and the original stays fast.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.module import Function, Instruction
from kernqd.compiler.ir.spirv.opcodes import Control, Op, Scope
from kernqd.compiler.ir.spirv.pausing.body import Body, Decorations, incoming
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds
from kernqd.compiler.ir.spirv.pausing.frames import Frames, Variable
from kernqd.compiler.ir.spirv.pausing.plan import Party, Phase, Plan, Stop
from kernqd.compiler.ir.spirv.pausing.runs import Reader, Run, runs
from kernqd.compiler.ir.spirv.pausing.scheduler import ENDED, Scheduler
from kernqd.compiler.ir.spirv.pausing.short import ShortForm
from kernqd.compiler.ir.spirv.pausing.state import State
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer
from kernqd.protocol.pausing import Frame


@dataclass
class _Copy:
    """The kernel's blocks, or the twin of a loop."""

    blocks: Collection[int]
    names: dict[int, int] = field(default_factory=dict)  # of a twin's labels and values
    counts_fuel: bool = True
    routes: dict[Loop, Variable] = field(default_factory=dict)
    cases: dict[Loop, list[int]] = field(default_factory=lambda: defaultdict(list))
    runs: dict[Loop, Run] = field(default_factory=dict)

    def __call__(self, original: int) -> int:
        return self.names.get(original, original)


class Rewriter:
    def __init__(
        self, body: Body, values: Values, plan: Plan, state: State, bounds: Bounds
    ) -> None:
        self._body, self._values, self._plan, self._state = body, values, plan, state
        self._bounds = bounds
        self._code = code = Writer(body.builder)
        self._new_id, self._narrow = body.builder.new_id, body.builder.integer_type(32)
        self._decorations = Decorations(body.module, body.builder)
        self._frames = Frames(code, body, values, state, self._decorations)
        self._scheduler = Scheduler(code, body, plan, state, self._frames)
        self._phases = {stop: phase for phase in plan.phases for stop in phase.stops}
        self._heads = {loop.head: loop for loop in body.loops}
        self._openings = {label: self._new_id() for label in plan.stops}
        """Where a block's own instructions begin, after its stop."""

        lasting = {value for label in plan.stops for value in state.live[label]}
        lasting.update(each.result for _, each in body if each.op == Op.PHI)
        self._original, self._twins = _Copy(body.blocks), {}
        self._original.runs = runs(code, body, values, plan, bounds)
        self._unchecked: dict[Loop, _Copy] = {}
        for loop in plan.twinned:
            blocks = [label for label in body.blocks if label in loop.blocks]
            own = [i.result for label in blocks for i in body.blocks[label] if i.result]
            self._twins[loop] = _Copy(blocks, {value: self._new_id() for value in own})
            if run := self._original.runs.get(loop):
                self._twins[loop].runs[loop] = type(run)(code, body, run.stop, run.count)
            if loop in plan.strips and loop in bounds:
                names = {value: self._new_id() for value in own}
                self._unchecked[loop] = _Copy(blocks, names, counts_fuel=False)
            users = ((v, label) for v in own if v in body.home for label, _ in body.users[v])
            lasting.update(value for value, label in users if label not in loop.blocks)
        self._hoisted = set(filter(values.is_fixed, lasting))
        self._variables = {
            value: Variable(code, body.definitions[value].type)
            for value in sorted(lasting - self._hoisted)
        }

    def rewrite(self, short: ShortForm | None) -> tuple[dict[int, Function], Frame]:
        """Return the kernel and the functions that it newly calls."""
        body, code = self._body, self._code
        code.label(self._new_id())
        code.body += (each for each in body.blocks[body.entry] if each.op == Op.VARIABLE)
        opening = len(code.body)
        resumptions = {phase: self._new_id() for phase in self._plan.phases}
        self._scheduler.read_order()
        called = self._call_if_short(short) if short else {}
        self._scheduler.write(body.entry, resumptions)
        for stop in self._plan.stops.values():
            for loop in self._way_to(stop):
                self._home(stop, loop).routes.setdefault(loop, Variable(code, self._narrow))
        for phase, label in resumptions.items():
            code.label(label)
            self._resume(phase)
        for copy in (self._original, *self._twins.values(), *self._unchecked.values()):
            for label in copy.blocks:
                self._write_block(copy, label)
            for loop in copy.runs:
                self._write_gate(copy, loop)
        code.body[opening:opening] = self._frames.prologue.body

        header, room = body.function.header, self._scheduler.room
        parameters = [*body.function.parameters, *room.parameters]
        function = code.function(header.result, header.type, header.operands[0], parameters)
        ordered = [each for _, each in Body(body.module, body.builder, function)]
        called |= room.functions
        return called | {header.result: replace(function, body=ordered)}, room.frame

    def _call_if_short(self, short: ShortForm) -> dict[int, Function]:
        code, function = self._code, short.copy(Control.INLINE)
        needed = self._bounds.fuel(code, self._frames.fixed)
        with code.when(self._scheduler.cannot_pause(needed, self._bounds.are_common)):
            if short.suits_whole_launches:
                self._scheduler.room.mark_short()
            parameters = (each.result for each in self._body.function.parameters)
            code.value(Op.FUNCTION_CALL, function.header.type, function.header.result, *parameters)
            code.do(Op.RETURN)
        return {function.header.result: function}

    def _way_to(self, stop: Stop) -> list[Loop]:
        return [loop for loop in self._body.loops_around(stop.block) if loop is not stop.loop]

    def _home(self, stop: Stop, loop: Loop) -> _Copy:
        """Return the copy of a loop through which the way back to a stop leads."""
        twins = (twin for each, twin in self._twins.items() if loop.head in each.blocks)
        return next(twins, self._original) if stop.party == Party.NEST else self._original

    def _resume(self, phase: Phase) -> None:
        """Outside its nest the whole group takes one way, as the barriers there require."""
        code, live, nest, first = self._code, self._state.live, phase.nest, phase.stops[0]
        self._scheduler.begin(phase)
        needed = set().union(*(live[stop.block] for stop in phase.stops))
        restored: set[int] = set()
        way = self._way_to(first)
        outer = [loop for loop in way if not nest or loop.head not in nest.blocks]
        for loop in outer:
            restored = self._pass_through(first, loop, needed, restored)
        if phase.party != Party.GROUP:
            with code.when(code.negate(self._scheduler.takes_part(phase))):
                code.do(Op.BRANCH, self._scheduler.label)
        if not first.loop or len(phase.stops) == 1:
            self._go_to(first, way[len(outer) :], restored)
            return
        copy = self._home(first, first.loop)
        restored = self._prepare_head(phase, first.loop, needed, restored)
        self._enter(copy, first.loop, self._scheduler.destination(phase))
        for stop in phase.stops[1:]:
            code.label(label := self._new_id())
            copy.cases[first.loop] += (stop.number, label)
            self._go_to(stop, self._way_to(stop)[len(outer) + 1 :], restored)

    def _go_to(self, stop: Stop, way: list[Loop], restored: set[int]) -> None:
        needed = self._state.live[stop.block]
        for loop in way:
            restored = self._pass_through(stop, loop, needed, restored)
        self._restore(self._phases[stop], needed - restored)
        if stop.loop:
            self._enter(self._home(stop, stop.loop), stop.loop)
        else:
            self._code.do(Op.BRANCH, self._openings[stop.block])

    def _pass_through(
        self, stop: Stop, loop: Loop, needed: set[int], restored: set[int]
    ) -> set[int]:
        """Enter a loop on the way to a stop. Return all that has been restored by then."""
        restored = self._prepare_head(self._phases[stop], loop, needed, restored)
        copy = self._home(stop, loop)
        self._enter(copy, loop, self._scheduler.opaque(stop.number))
        self._code.label(label := self._new_id())
        copy.cases[loop] += (stop.number, label)
        return restored

    def _prepare_head(
        self, phase: Phase, loop: Loop, needed: set[int], restored: set[int]
    ) -> set[int]:
        """Set all that the head uses, or its old value would have to outlast the scheduler."""
        used = self._state.live[loop.head] - self._hoisted - restored
        self._restore(phase, used & needed)
        for value in sorted(used - needed):
            self._variables[value].clear()
        return restored | used & needed

    def _restore(self, phase: Phase, values: set[int]) -> None:
        obtain = self._frames.restorer(self._state.kept[phase], self._scheduler.shared)
        for value in sorted(values - self._hoisted):
            self._variables[value].set(obtain(value))

    def _enter(self, copy: _Copy, loop: Loop, route: int | None = None) -> None:
        if loop in copy.routes:
            copy.routes[loop].set(route or self._small(0))
        self._code.do(Op.BRANCH, copy.runs[loop].gate if loop in copy.runs else copy(loop.head))

    def _write_gate(self, copy: _Copy, loop: Loop) -> None:
        """Write the block that begins a run, with a barrier of its own if the loop has any.

        On a CPU, each turn up to a barrier asks from which barrier it came. This leaves two.
        """
        run, read = copy.runs[loop], self._or_fixed(self._reader(self._original, set()))
        self._code.label(run.gate)
        run.begin(self._variables[run.count.counter], self._tank(copy, run.stop), read)
        if not loop.blocks.isdisjoint(self._plan.barriers):
            self._scheduler.barrier()
        self._code.do(Op.BRANCH, copy(loop.head))

    def _write_block(self, copy: _Copy, label: int) -> None:
        body, code = self._body, self._code
        code.label(copy(label))
        stop, loop = self._plan.stops.get(label), self._heads.get(label)
        if loop in copy.routes:
            opening = self._new_id()
            code.do(Op.SWITCH, copy.routes[loop].get(), opening, *copy.cases[loop])
            code.label(opening)
        elif stop and not stop.loop:
            self._check(copy, stop, lambda: code.do(Op.BRANCH, self._openings[label]))
            code.label(self._openings[label])

        *inside, last = (each for each in body.blocks[label][1:] if self._stays(label, each))
        defined = {each.result for each in inside}
        read = self._reader(copy, defined)
        hints: list[Instruction] = []
        tested = {run.count.comparison: run for run in copy.runs.values()}
        for instruction in inside:
            result = instruction.result
            written = self._with_inputs(instruction, read)._replace(result=copy(result))
            if run := tested.get(result):
                written = run.test(written, read)
            (hints if written.op == Op.LOOP_MERGE else code.body).append(written)
            self._decorations.copy(result, written.result)
            if result in self._variables:
                self._variables[result].set(written.result)
        if last.op == Op.RETURN and label in self._plan.apart:
            self._frames.put({}, set(), read)
            self._leave(ENDED)
        elif last.op == Op.BRANCH:
            self._jump(copy, label, last.operands[0], read, hints)
        else:
            run = next((each for each in copy.runs.values() if each.count.block == label), None)
            edges = {each: self._new_id() for each in body.flow[label] if run or body.phis(each)}
            fork = self._with_inputs(last, lambda each: edges.get(each) or read(each))
            code.body += [*hints, fork]
            for target, edge in edges.items():
                code.label(edge)
                if run:
                    self._end_run(copy, run, target, defined)
                self._jump(copy, label, target, self._reader(copy, defined), [])

    def _end_run(self, copy: _Copy, run: Run, target: int, defined: set[int]) -> None:
        """On the way out of its loop, stop instead if the run was cut short."""
        if (loop := run.stop.loop) and target not in loop.blocks:
            with self._code.when(run.was_cut(self._or_fixed(self._reader(copy, set())))):
                if run.count.is_late:
                    self._move(loop.latches[0], loop.head, self._reader(copy, defined))
                # A vectoriser would keep each work-item's last value at every turn.
                self._variables[run.count.counter].set(run.end.get())
                self._stop(run.stop)

    def _or_fixed(self, read: Reader) -> Reader:
        """Let a reader also give the fixed values that its block has not come to."""
        is_fixed = self._values.is_fixed
        return lambda value: self._frames.fixed(value) if is_fixed(value) else read(value)

    def _stays(self, label: int, instruction: Instruction) -> bool:
        body, (op, operands, _, _) = self._body, instruction
        if op == Op.LOOP_MERGE:  # a hint at unrolling, which holds for a loop that is unchanged
            loop = self._heads.get(label)
            is_whole = loop is not None and loop.blocks.isdisjoint(self._plan.stops)
            return is_whole and not body.is_stale_hint(instruction)
        stop = self._plan.stops.get(label)
        if op == Op.CONTROL_BARRIER and stop and stop.party == Party.REST:
            return body.module.integer(operands[1]) != Scope.WORKGROUP  # the scheduler has one
        return op not in (Op.PHI, Op.VARIABLE)

    def _reader(self, copy: _Copy, defined: set[int]) -> Reader:
        """Return a function that gives a value within a block that defines those."""
        loaded: dict[int, int] = {}

        def read(value: int) -> int:
            if value in self._hoisted:
                return self._frames.fixed(value)
            if value in defined or value not in self._variables:
                return copy(value)
            if value not in loaded:
                loaded[value] = self._variables[value].get()
            return loaded[value]

        return read

    def _with_inputs(self, instruction: Instruction, read: Reader) -> Instruction:
        names = {value: read(value) for value in self._body.inputs(instruction)}
        return self._body.module.renamed(instruction, names)

    def _jump(
        self, copy: _Copy, source: int, target: int, read: Reader, hints: list[Instruction]
    ) -> None:
        code = self._code
        self._move(source, target, read)
        loop, stop = self._heads.get(target), self._plan.stops.get(target)
        if not loop:
            code.body += [*hints, Instruction(Op.BRANCH, (copy(target),))]
        elif loop in copy.runs and source in loop.blocks:
            code.do(Op.BRANCH, copy(target))
        elif stop and source in loop.blocks and copy.counts_fuel:
            self._check(copy, stop, lambda: self._enter(copy, loop))
        else:
            if loop in self._plan.strips and source not in loop.blocks:
                self._begin_strip(loop, read)
            self._enter(copy, loop)

    def _begin_strip(self, loop: Loop, read: Reader) -> None:
        """Fill its tank, and go into its unchecked copy if that is sure to be enough."""
        code = self._code
        self._scheduler.refill(loop)
        if unchecked := self._unchecked.get(loop):
            needed = self._bounds.fuel(code, self._or_fixed(read), loop)
            with code.when(self._scheduler.is_enough_for(needed)):
                self._scheduler.charge_ahead(loop, needed)
                self._enter(unchecked, loop)

    def _move(self, source: int, target: int, read: Reader) -> None:
        """Give a block's phis their values."""
        body = self._body
        moves = {phi: incoming(phi)[source] for phi in body.phis(target)}
        contents = [
            body.builder.null(phi.type) if body.definitions[value].op == Op.UNDEF else read(value)
            for phi, value in moves.items()
        ]
        for phi, content in zip(moves, contents, strict=True):
            self._variables[phi.result].set(content)

    def _check(self, copy: _Copy, stop: Stop, go_on: Callable[[], None]) -> None:
        """Charge for a stop, and either leave there or end the block with `go_on`.

        The test stands alone: joined with the loop's own, Intel's CPU driver vectorises it wrongly.
        """
        code, left = self._code, self._charge(copy, stop)
        if not stop.is_meeting:
            with code.when(code.truth(Op.S_GREATER_THAN, left, self._small(0))):
                go_on()
        self._stop(stop)

    def _charge(self, copy: _Copy, stop: Stop) -> int:
        """Return the fuel that is left."""
        left = (fuel := self._tank(copy, stop)).get()
        for strip in self._plan.strips:
            if strip.parent is stop.loop:
                left = self._scheduler.less_used(left, strip)
        fuel.set(left := self._code.value(Op.I_SUB, self._narrow, left, self._small(stop.fuel)))
        return left

    def _tank(self, copy: _Copy, stop: Stop) -> Variable:
        if stop.loop in self._plan.strips and copy is self._original:
            return self._scheduler.fuel[stop.loop]
        return self._scheduler.fuel[self._phases[stop].nest if stop.party == Party.NEST else None]

    def _stop(self, stop: Stop) -> None:
        kept = self._state.kept[self._phases[stop]]
        self._frames.put(kept, self._state.live[stop.block], self._reader(self._original, set()))
        self._leave(stop.number)

    def _leave(self, number: int) -> None:
        self._scheduler.stop.set(self._small(number))
        self._code.do(Op.BRANCH, self._scheduler.label)

    def _small(self, number: int) -> int:
        return self._body.builder.integer(32, number)
