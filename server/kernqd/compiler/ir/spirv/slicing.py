"""Rewrites kernels so that any box of their work-groups can be launched alone.

Each kernel becomes an ordinary function behind a new entry point, which works like this:

    kernel void name(..., ulong16 box, global uchar *marks) {
        if (work_group_any(marks[STOP]) && group != 0) { leave marks; return; }  // if stoppable
        if (beyond the global size) return;       // only where groups play no part
        original(..., box);
    }

The first group of a slice always runs, so even the shortest budget makes progress. Functions that
read an id or a size of the launch get `box` from their callers, and correct what they read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.builder import Builder, Code
from kernqd.compiler.ir.spirv.built_ins import Place, Reads, is_size
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import EntryPoint, Function, Instruction, Module, decode_string
from kernqd.compiler.ir.spirv.opcodes import (
    DECORATIONS,
    EXECUTION_MODES,
    BuiltIn,
    Capability,
    Control,
    Decoration,
    Op,
    Scope,
    Storage,
)
from kernqd.compiler.ir.spirv.parameters import SPELLING
from kernqd.compiler.ir.spirv.traits import Traits
from kernqd.protocol import marks
from kernqd.protocol.spirv_slice import LANES, Field

_SHIFTED = {BuiltIn.GlobalInvocationId: Field.FIRST_ITEM, BuiltIn.WorkgroupId: Field.FIRST_GROUP}
_REPLACED = {BuiltIn.NumWorkgroups: Field.GROUPS, BuiltIn.GlobalSize: Field.GLOBAL_SIZE}
_DERIVED = {BuiltIn.GlobalLinearId, BuiltIn.GlobalOffset}

_Ids = dict[int, tuple[BuiltIn, int]]

# Drivers also answer to functions such as get_global_id, by their mangled names.
_ASKS_THE_DRIVER = re.compile(
    r"global_?(id|size|linear|invocation|offset)|group_?id|num_?(work)?groups"
)


def make_sliceable(module: Module, stoppable: bool = True) -> Module:
    symbols = {entry.symbol for entry in module.entry_points}
    return isolate(_Slicer(isolate(module, symbols), stoppable).rewrite(), symbols)


class _Slicer:
    def __init__(self, module: Module, stoppable: bool) -> None:
        self._module, self._stoppable = module, stoppable
        self._traits = Traits(module)
        self._reads = Reads(module, {*_SHIFTED, *_REPLACED, *_DERIVED})
        readers = [k for k, f in module.functions.items() if any(map(self._reads.loaded_by, f))]
        self._given_box = flow.reach(flow.reverse(graph.call_graph(module)), readers)
        self._refuse_hidden_readers()

        self._annotations: dict[int, list[Instruction]] = defaultdict(list)
        for instruction in module.preamble:
            if instruction.op in DECORATIONS | EXECUTION_MODES | {Op.NAME}:
                self._annotations[instruction.operands[0]].append(instruction)
        self._kernels = {entry.function for entry in module.entry_points}
        self._symbols = {entry.symbol for entry in module.entry_points}

        self._builder = builder = Builder(replace(module, preamble=self._surviving_preamble()))
        builder.add(Op.CAPABILITY, Capability.VECTOR16)
        builder.add(Op.CAPABILITY, Capability.GROUPS)
        self._box_type = builder.type(Op.TYPE_VECTOR, builder.integer_type(64), LANES)
        self._marks_type = builder.type(
            Op.TYPE_POINTER, Storage.CROSS_WORKGROUP, builder.integer_type(8)
        )

    def rewrite(self) -> Module:
        functions = {key: self._corrected(f) for key, f in self._module.functions.items()}
        entries = []
        for entry in self._module.entry_points:
            wrapper = self._wrapper(entry)
            functions[wrapper.header.result] = wrapper
            entries.append(entry._replace(function=wrapper.header.result))
        builder = self._builder
        preamble = [*builder.preamble, *(entry.encode() for entry in entries)]
        return replace(self._module, bound=builder.bound, preamble=preamble, functions=functions)

    def _refuse_hidden_readers(self) -> None:
        module = self._module
        for key, name in module.imports.items():
            if key in module.functions and _ASKS_THE_DRIVER.search(name.lower()):
                raise UntranslatableError(f"it gets an id or a size from the function {name[:80]}")
        for instruction in module:
            if instruction.op == Op.ASM_CALL:
                raise UntranslatableError("it contains inline assembly")
            if instruction.result:
                called = instruction.op == Op.FUNCTION_CALL
                if not self._given_box.isdisjoint(module.references(instruction)[called:]):
                    raise UntranslatableError("it takes the address of a function that reads ids")

    def _surviving_preamble(self) -> list[Instruction]:
        module = self._module
        # A driver that finds a function with a kernel's name runs it in place of the entry point.
        namesakes = self._kernels | {
            key
            for key in module.functions
            if self._symbols & {module.names.get(key), module.linkage_names.get(key)}
        }

        def survives(instruction: Instruction) -> bool:
            op, operands, _, _ = instruction
            if op == Op.STRING:  # the lists of parameter types would be two short
                return not SPELLING.fullmatch(decode_string(operands)[0])
            if _gives_name(instruction):
                return operands[0] not in namesakes
            return op != Op.ENTRY_POINT and op not in EXECUTION_MODES

        return list(filter(survives, module.preamble))

    def _corrected(self, function: Function) -> Function:
        """Make a function see the whole launch."""
        header = function.header
        control = header.operands[0]
        if header.result in self._kernels:
            control = control & ~Control.DONT_INLINE | Control.INLINE
        parameters = list(function.parameters)
        box = 0
        if header.result in self._given_box:
            parameters.append(self._parameter(self._box_type))
            box = parameters[-1].result

        code, ids = Code(self._builder), self._ids_in(function)
        for instruction in function.body:
            op, operands, type_id, result = instruction
            if place := self._reads.loaded_by(instruction):
                code.body.append(self._read(code, box, place, instruction))
            elif op == Op.U_CONVERT and operands[0] in ids and not self._saturates(result):
                # Narrowed before the sum, a vectoriser still sees that the ids are consecutive.
                built_in, lane = ids[operands[0]]
                terms = code.built_in(built_in)[lane], _field(code, box, _SHIFTED[built_in])[lane]
                narrowed = tuple(code.value(op, type_id, term) for term in terms)
                code.body.append(instruction._replace(op=Op.I_ADD, operands=narrowed))
            elif op == Op.ASSUME_TRUE:
                code.body.append(instruction)
                self._assume_of_own_id(code, ids, operands[0])
            elif op == Op.FUNCTION_CALL and operands[0] in self._given_box:
                code.body.append(instruction._replace(operands=(*operands, box)))
            elif result not in self._reads.places:
                code.body.append(instruction)
        return self._function(header.result, header.type, control, parameters, code)

    def _saturates(self, conversion: int) -> bool:
        return bool(self._module.decorations(conversion, Decoration.SATURATED_CONVERSION))

    def _ids_in(self, function: Function) -> _Ids:
        """Find the values that are plainly one lane of a shifted built-in."""
        module, ids, triples = self._module, {}, {}
        for instruction in function.body:
            op, operands, type_id, result = instruction
            if (place := self._reads.loaded_by(instruction)) and place.built_in in _SHIFTED:
                if not is_size(module, type_id):
                    triples[result] = BuiltIn(place.built_in)
                elif not place.plus_lanes:
                    ids[result] = BuiltIn(place.built_in), place.lane
            elif op == Op.COMPOSITE_EXTRACT and operands[0] in triples:
                ids[result] = triples[operands[0]], operands[1]
            elif op == Op.SELECT and operands[1] in ids:
                condition = module.definitions.get(operands[0])
                if condition and condition.op == Op.CONSTANT_TRUE:
                    ids[result] = ids[operands[1]]
        return ids

    def _assume_of_own_id(self, code: Code, ids: _Ids, condition: int) -> None:
        """A bound on an id holds for the driver's too, which must have it to see that ids fit."""
        test = self._module.definitions[condition]
        if test.op == Op.U_LESS_THAN and test.operands[0] in ids:
            built_in, lane = ids[test.operands[0]]
            own = code.built_in(built_in)[lane]
            code.do(Op.ASSUME_TRUE, code.truth(test.op, own, test.operands[1]))

    def _read(self, code: Code, box: int, place: Place, load: Instruction) -> Instruction:
        """Return what takes the place of a load, having added to `code` all that leads up to it."""
        if place.built_in == BuiltIn.GlobalLinearId:
            value = code.linear(_position(code, box), _field(code, box, Field.GLOBAL_SIZE))
            return load._replace(op=Op.COPY_OBJECT, operands=(value,))
        lanes = _whole(code, box, place.built_in)
        if not is_size(self._module, load.type):
            return load._replace(op=Op.COMPOSITE_CONSTRUCT, operands=tuple(lanes))
        if not place.plus_lanes:
            return load._replace(op=Op.COPY_OBJECT, operands=(lanes[place.lane],))
        triple = code.value(Op.COMPOSITE_CONSTRUCT, self._builder.triple_type(), *lanes)
        return load._replace(op=Op.VECTOR_EXTRACT_DYNAMIC, operands=(triple, place.plus_lanes))

    def _wrapper(self, entry: EntryPoint) -> Function:
        builder = self._builder
        original = self._module.functions[entry.function]
        wrapper = builder.new_id()
        for annotation in self._annotations[entry.function]:
            if not _gives_name(annotation):
                builder.add(annotation.op, wrapper, *annotation.operands[1:])
        own = [self._parameter(parameter.type) for parameter in original.parameters]
        for new, old in zip(own, original.parameters, strict=True):
            for annotation in self._annotations[old.result]:
                builder.add(annotation.op, new.result, *annotation.operands[1:])
        box, block = self._parameter(self._box_type), self._parameter(self._marks_type)

        code = Code(builder)
        code.label(builder.new_id())
        if self._stoppable:
            self._return_if_late(code, block.result)
        arguments = [*own, box] if entry.function in self._given_box else own
        void = original.header.type

        def run() -> None:
            code.value(Op.FUNCTION_CALL, void, entry.function, *(a.result for a in arguments))
            code.do(Op.RETURN)

        # A work-item that left early would be missed at barriers, but such kernels are not padded.
        if not self._traits.uses_groups(entry):
            # Under a guard that differs between work-items, vector code is masked throughout and
            # far slower. So groups that lie wholly inside the range get a copy without one.
            place = box.result
            group = _whole(code, place, BuiltIn.WorkgroupId)
            self._if_below(code, group, _field(code, place, Field.FULL_GROUPS), run)
            item = _position(code, place)
            self._if_below(code, item, _field(code, place, Field.GLOBAL_SIZE), run)
            code.do(Op.RETURN)
        else:
            run()
        return self._function(wrapper, void, 0, [*own, box, block], code)

    def _return_if_late(self, code: Code, block: int) -> None:
        builder = self._builder

        def address(offset: int) -> int:
            return code.value(Op.IN_BOUNDS_PTR_ACCESS_CHAIN, self._marks_type, block, offset)

        # STOP can change between two work-items' loads, so they vote. Having one of them read it
        # for the rest is slower, and so is a volatile load: a CPU takes both apart lane by lane.
        stop = address(builder.integer(64, marks.STOP))
        stop = code.value(Op.LOAD, builder.integer_type(8), stop)
        saw_stop = code.truth(Op.I_NOT_EQUAL, stop, builder.integer(8, 0))
        late = code.truth(Op.GROUP_ANY, builder.integer(32, Scope.WORKGROUP), saw_stop)
        group = code.linear(
            code.built_in(BuiltIn.WorkgroupId), code.built_in(BuiltIn.NumWorkgroups)
        )
        not_first = code.truth(Op.I_NOT_EQUAL, group, builder.integer(64, 0))
        skip, run = builder.new_id(), builder.new_id()
        code.do(Op.BRANCH_CONDITIONAL, code.truth(Op.LOGICAL_AND, late, not_first), skip, run)

        code.label(skip)
        own_mark = code.size(Op.I_ADD, group, builder.integer(64, marks.FIRST_GROUP))
        for offset in (own_mark, builder.integer(64, marks.ANY)):
            code.do(Op.STORE, address(offset), builder.integer(8, 1))
        code.do(Op.RETURN)
        code.label(run)

    def _if_below(
        self, code: Code, position: list[int], extent: list[int], then: Callable[[], None]
    ) -> None:
        """`then` must end its block. What is added afterwards is the other branch."""
        within = [code.truth(Op.U_LESS_THAN, *pair) for pair in zip(position, extent, strict=True)]
        is_inside = reduce(lambda a, b: code.truth(Op.LOGICAL_AND, a, b), within)
        inside, outside = self._builder.new_id(), self._builder.new_id()
        code.do(Op.BRANCH_CONDITIONAL, is_inside, inside, outside)
        code.label(inside)
        then()
        code.label(outside)

    def _parameter(self, type_id: int) -> Instruction:
        return Instruction(Op.FUNCTION_PARAMETER, (), type_id, self._builder.new_id())

    def _function(
        self, result: int, returns: int, control: int, parameters: list[Instruction], code: Code
    ) -> Function:
        type_id = self._builder.type(Op.TYPE_FUNCTION, returns, *(p.type for p in parameters))
        header = Instruction(Op.FUNCTION, (control, type_id), returns, result)
        return Function(header, parameters, code.body)


def _field(code: Code, box: int, field: Field) -> list[int]:
    return [code.size(Op.COMPOSITE_EXTRACT, box, field + lane) for lane in range(3)]


def _whole(code: Code, box: int, built_in: BuiltIn) -> list[int]:
    """Compute x, y and z of a built-in as they would be in the whole launch."""
    if built_in in _REPLACED:
        return _field(code, box, _REPLACED[built_in])
    if built_in == BuiltIn.GlobalOffset:
        return _each(code, Op.I_SUB, _field(code, box, Field.FIRST_ITEM), _before(code, box))
    return _each(code, Op.I_ADD, code.built_in(built_in), _field(code, box, _SHIFTED[built_in]))


def _position(code: Code, box: int) -> list[int]:
    """Compute the work-item's place in the range, which is its global id less the offset."""
    return _each(code, Op.I_ADD, code.built_in(BuiltIn.GlobalInvocationId), _before(code, box))


def _before(code: Code, box: int) -> list[int]:
    """Count the work-items that come before the slice, along each axis."""
    groups = _field(code, box, Field.FIRST_GROUP)
    return _each(code, Op.I_MUL, groups, code.built_in(BuiltIn.WorkgroupSize))


def _each(code: Code, op: Op, left: list[int], right: list[int]) -> list[int]:
    return [code.size(op, *pair) for pair in zip(left, right, strict=True)]


def _gives_name(instruction: Instruction) -> bool:
    op, operands, _, _ = instruction
    return op == Op.NAME or (op == Op.DECORATE and operands[1] == Decoration.LINKAGE_ATTRIBUTES)
