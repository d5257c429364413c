"""Writes a kernel anew as a coroutine, which leaves for its scheduler at stops and comes back.

Each value that lasts over a stop gets a variable. A loop may only be entered at its head, so the
way back to a stop leads through the head of each loop around it, where a *route* sends it on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.module import Function, Instruction
from kernqd.compiler.ir.spirv.opcodes import Op, Scope
from kernqd.compiler.ir.spirv.pausing.body import Body, incoming
from kernqd.compiler.ir.spirv.pausing.frames import Frames, Variable
from kernqd.compiler.ir.spirv.pausing.plan import Party, Phase, Plan, Stop
from kernqd.compiler.ir.spirv.pausing.scheduler import ENDED, Scheduler
from kernqd.compiler.ir.spirv.pausing.state import State
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer
from kernqd.protocol.pausing import Frame


def rewrite(
    body: Body, values: Values, plan: Plan, state: State
) -> tuple[dict[int, Function], Frame]:
    return _Rewriter(body, values, plan, state).rewrite()


class _Rewriter:
    def __init__(self, body: Body, values: Values, plan: Plan, state: State) -> None:
        self._body, self._plan, self._state = body, plan, state
        self._code = code = Writer(body.builder)
        self._new_id = body.builder.new_id
        self._narrow = body.builder.integer_type(32)
        self._frames = Frames(code, body, values, state)
        self._scheduler = Scheduler(code, body, plan, state, self._frames)
        lasting = {value for label in plan.stops for value in state.live[label]}
        lasting.update(each.result for _, each in body if each.op == Op.PHI)
        self._variables = {v: Variable(code, body.definitions[v].type) for v in sorted(lasting)}
        self._phases = {stop: phase for phase in plan.phases for stop in phase.stops}
        self._heads = {loop.head: loop for loop in body.loops}
        self._routes: dict[Loop, Variable] = {}
        self._cases: dict[Loop, list[int]] = defaultdict(list)
        self._openings = {label: self._new_id() for label in (*plan.stops, *self._heads)}
        """Where such a block's own instructions begin, after its stop or its route."""

    def rewrite(self) -> tuple[dict[int, Function], Frame]:
        body, code = self._body, self._code
        code.label(self._new_id())
        code.body += (each for each in body.blocks[body.entry] if each.op == Op.VARIABLE)
        resumptions = {phase: self._new_id() for phase in self._plan.phases}
        self._scheduler.write(body.entry, resumptions)
        for stop in self._plan.stops.values():
            for loop in self._way_to(stop):
                if loop not in self._routes:
                    self._routes[loop] = Variable(code, self._narrow)
        for phase, label in resumptions.items():
            code.label(label)
            self._resume(phase)
        for label in body.blocks:
            self._write_block(label)

        header, room = body.function.header, self._scheduler.room
        parameters = [*body.function.parameters, *room.parameters]
        function = code.function(header.result, header.type, header.operands[0], parameters)
        ordered = [each for _, each in Body(body.module, body.builder, function)]
        return room.functions | {header.result: replace(function, body=ordered)}, room.frame

    def _way_to(self, stop: Stop) -> list[Loop]:
        return [loop for loop in self._body.loops_around(stop.block) if loop is not stop.loop]

    def _resume(self, phase: Phase) -> None:
        """Outside its nest the whole group takes one way, as the barriers there require."""
        code, live, nest = self._code, self._state.live, phase.nest
        self._scheduler.begin(phase)
        common = set.intersection(*(live[stop.block] for stop in phase.stops))
        around = self._way_to(phase.stops[0])
        outer = [loop for loop in around if not nest or loop.head not in nest.blocks]
        restored = self._descend(phase, phase.stops[0], outer, common, set())
        if phase.party != Party.GROUP:
            with code.when(code.negate(self._scheduler.takes_part(phase))):
                code.do(Op.BRANCH, self._scheduler.label)
        if nest:
            before = {value for value in common if self._body.home[value] not in nest.blocks}
            self._restore(phase, before - restored)
            restored |= before
        labels = [self._new_id() for _ in phase.stops]
        others = zip(phase.stops[1:], labels[1:], strict=True)
        if cases := [word for stop, label in others for word in (stop.number, label)]:
            code.do(Op.SWITCH, self._scheduler.stop.get(), labels[0], *cases)
        else:
            code.do(Op.BRANCH, labels[0])
        for stop, label in zip(phase.stops, labels, strict=True):
            code.label(label)
            inner = self._way_to(stop)[len(outer) :]
            needed = live[stop.block]
            self._restore(phase, needed - self._descend(phase, stop, inner, needed, restored))
            if stop.loop:
                self._enter(stop.loop, 0)
            else:
                code.do(Op.BRANCH, self._openings[stop.block])

    def _descend(
        self, phase: Phase, stop: Stop, loops: Sequence[Loop], needed: set[int], restored: set[int]
    ) -> set[int]:
        """Enter these loops on the way to a stop. Return all that has been restored by then."""
        for loop in loops:
            # All that the head uses is set, or its old value would have to outlast the scheduler.
            used = self._state.live[loop.head]
            self._restore(phase, used & needed - restored)
            for value in sorted(used - needed - restored):
                self._variables[value].clear()
            restored = restored | used & needed
            self._enter(loop, stop.number)
            self._code.label(label := self._new_id())
            self._cases[loop] += (stop.number, label)
        return restored

    def _restore(self, phase: Phase, values: set[int]) -> None:
        obtain = self._frames.restorer(self._state.kept[phase], self._scheduler.shared)
        for value in sorted(values):
            self._variables[value].set(obtain(value))

    def _enter(self, loop: Loop, route: int) -> None:
        if loop in self._routes:
            self._routes[loop].set(self._small(route))
        self._code.do(Op.BRANCH, loop.head)

    def _write_block(self, label: int) -> None:
        body, code = self._body, self._code
        code.label(label)
        stop, loop = self._plan.stops.get(label), self._heads.get(label)
        if loop in self._routes:
            route = self._routes[loop].get()
            code.do(Op.SWITCH, route, self._openings[label], *self._cases[loop])
            code.label(self._openings[label])
        elif stop and not stop.loop:
            self._check(stop, lambda: code.do(Op.BRANCH, self._openings[label]))
            code.label(self._openings[label])

        *inside, last = (each for each in body.blocks[label][1:] if self._stays(label, each))
        read = self._reader({each.result for each in inside})
        hints = [each for each in inside if each.op == Op.LOOP_MERGE]
        for instruction in inside:
            if instruction.op != Op.LOOP_MERGE:
                code.body.append(self._with_inputs(instruction, read))
                if instruction.result in self._variables:
                    self._variables[instruction.result].set(instruction.result)
        if last.op == Op.RETURN and label in self._plan.apart:
            self._frames.put({}, set(), read)
            self._leave(ENDED)
        elif last.op == Op.BRANCH:
            self._jump(label, last.operands[0], read, hints)
        else:
            self._fork(label, self._with_inputs(last, read), inside, hints)

    def _stays(self, label: int, instruction: Instruction) -> bool:
        body, (op, operands, _, _) = self._body, instruction
        if op == Op.LOOP_MERGE:  # a hint at unrolling, which holds for a loop that is unchanged
            loop = self._heads.get(label)
            is_whole = loop is not None and loop.blocks.isdisjoint(self._plan.stops)
            return is_whole and all(each in body.blocks for each in operands[:2])
        stop = self._plan.stops.get(label)
        if op == Op.CONTROL_BARRIER and stop and stop.party == Party.REST:
            return body.module.integer(operands[1]) != Scope.WORKGROUP  # the scheduler has one
        return op not in (Op.PHI, Op.VARIABLE)

    def _reader(self, defined: set[int]) -> Callable[[int], int]:
        """Return a function that gives a value within a block that defines those."""
        loaded: dict[int, int] = {}

        def read(value: int) -> int:
            if value in defined or value not in self._variables:
                return value
            if value not in loaded:
                loaded[value] = self._variables[value].get()
            return loaded[value]

        return read

    def _with_inputs(self, instruction: Instruction, read: Callable[[int], int]) -> Instruction:
        names = {value: read(value) for value in self._body.inputs(instruction)}
        return self._body.module.renamed(instruction, names)

    def _fork(
        self, label: int, last: Instruction, inside: list[Instruction], hints: list[Instruction]
    ) -> None:
        body, code = self._body, self._code
        edges = {target: self._new_id() for target in body.flow[label] if body.phis(target)}
        original = body.module.renamed(body.blocks[label][-1], edges)
        operands = (*last.operands[:1], *original.operands[1:])
        code.body += [*hints, last._replace(operands=operands)]
        for target, edge in edges.items():
            code.label(edge)
            self._jump(label, target, self._reader({each.result for each in inside}), [])

    def _jump(
        self, source: int, target: int, read: Callable[[int], int], hints: list[Instruction]
    ) -> None:
        body, code = self._body, self._code
        moves = [(phi, incoming(phi)[source]) for phi in body.phis(target)]
        contents = [
            body.builder.null(phi.type) if body.definitions[value].op == Op.UNDEF else read(value)
            for phi, value in moves
        ]
        for (phi, _), content in zip(moves, contents, strict=True):
            self._variables[phi.result].set(content)
        loop, stop = self._heads.get(target), self._plan.stops.get(target)
        if not loop:
            code.body += [*hints, Instruction(Op.BRANCH, (target,))]
        elif stop and source in loop.blocks:
            self._check(stop, lambda: self._enter(loop, 0))
        else:
            self._enter(loop, 0)

    def _check(self, stop: Stop, go_on: Callable[[], None]) -> None:
        """Charge for a stop, and either leave there or end the block with `go_on`."""
        code, phase = self._code, self._phases[stop]
        fuel = self._scheduler.fuel[phase.nest if stop.party == Party.NEST else None]
        fuel.set(left := code.value(Op.I_SUB, self._narrow, fuel.get(), self._small(stop.fuel)))
        if not stop.is_meeting:
            with code.when(code.truth(Op.S_GREATER_THAN, left, self._small(0))):
                go_on()
        read = self._reader(set())
        self._frames.put(self._state.kept[phase], self._state.live[stop.block], read)
        self._leave(stop.number)

    def _leave(self, number: int) -> None:
        self._scheduler.stop.set(self._small(number))
        self._code.do(Op.BRANCH, self._scheduler.label)

    def _small(self, number: int) -> int:
        return self._body.builder.integer(32, number)
