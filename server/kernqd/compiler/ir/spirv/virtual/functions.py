"""Rewrites one function of the program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.origins import Reach
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module, encode_string
from kernqd.compiler.ir.spirv.opcodes import (
    TERMINATORS,
    BuiltIn,
    Control,
    Op,
    Scope,
    Semantics,
    Std,
    Storage,
)
from kernqd.compiler.ir.spirv.virtual import endings
from kernqd.compiler.ir.spirv.virtual.accesses import ATOMICS, Touch, is_std, value_positions
from kernqd.compiler.ir.spirv.virtual.pointers import Pointers, roots
from kernqd.compiler.ir.spirv.virtual.strings import with_copied_strings
from kernqd.compiler.ir.spirv.virtual.table import TABLE_NAME, Shortcut, Table
from kernqd.compiler.ir.spirv.virtual.translation import Operand, Shape, widen
from kernqd.compiler.ir.spirv.writer import Library, Writer, parameter

_COMPOSITES = frozenset({Op.TYPE_VECTOR, Op.TYPE_ARRAY, Op.TYPE_STRUCT})
_OPENS_BLOCK = frozenset({Op.LABEL, Op.PHI, Op.VARIABLE})


@dataclass(frozen=True)
class Program:
    """What is known of the whole module."""

    module: Module
    pointers: Pointers
    endings: endings.Endings
    library: Library
    kernels: dict[int, bool]  # and whether each uses its groups
    given_table: Collection[int]


class Rewriter:
    def __init__(self, program: Program, function: Function) -> None:
        self._program = program
        self._module, self._pointers = program.module, program.pointers
        self._function = function
        self._code = code = Writer(program.library.builder)
        self._parameter = parameter(code.builder, code.pointer_type(code.byte))
        code.builder.add(Op.NAME, self._parameter.result, *encode_string(TABLE_NAME))
        self._table = Table(program.library, code, self._parameter.result)
        self._roots = roots(self._module, function)
        self._shortcuts: dict[tuple[int, bool], Shortcut] = {}

    def rewrite(self) -> Function:
        code, header = self._code, self._function.header
        wanted = self._wanted_shortcuts()
        own = {instruction.result for instruction in self._function.body}
        defined = [root for root in wanted if root not in own]
        # Added code splits blocks, and a phi names the block that control last came from.
        last_labels: dict[int, int] = {}
        block, is_opened = 0, header.result not in self._program.kernels
        parameters = list(self._function.parameters)
        for instruction in self._function.body:
            if instruction.op == Op.LABEL:
                block = instruction.result
            elif instruction.op not in _OPENS_BLOCK:
                if not is_opened:
                    parameters = list(map(self._as_integer, parameters))
                    endings.end_if_alarmed(self._table, self._program.kernels[header.result])
                    is_opened = True
                while defined:
                    root = defined.pop()
                    for writes in sorted(wanted[root]):
                        address = code.address_of(root)
                        self._shortcuts[root, writes] = self._table.shortcut(address, writes)
            self._rewrite(instruction, block)
            if instruction.result in wanted:
                defined.append(instruction.result)
            if instruction.op in TERMINATORS:
                last_labels[block] = next(i.result for i in reversed(code.body) if i.op == Op.LABEL)

        for place, instruction in enumerate(code.body):
            if instruction.op == Op.PHI and instruction.result in own:
                operands = tuple(last_labels.get(each, each) for each in instruction.operands)
                code.body[place] = instruction._replace(operands=operands)
        control = header.operands[0] & ~(Control.PURE | Control.CONST)
        return code.function(header.result, header.type, control, [*parameters, self._parameter])

    def _as_integer(self, declared: Instruction) -> Instruction:
        """Have a kernel take a pointer as a number, since drivers refuse any that is not real."""
        if not self._pointers.is_buffer_parameter(declared.result):
            return declared
        code = self._code
        number = parameter(code.builder, code.word)
        code.body.append(declared._replace(op=Op.CONVERT_U_TO_PTR, operands=(number.result,)))
        return number

    def _wanted_shortcuts(self) -> dict[int, set[bool]]:
        wanted: dict[int, set[bool]] = defaultdict(set)
        for instruction in self._function.body:
            for touch in self._pointers.touches(instruction):
                pointer = instruction.operands[touch.position]
                if self._pointers.reach(pointer) is not Reach.OWN:
                    wanted[self._roots.get(pointer, pointer)].add(touch.writes)
        return wanted

    def _rewrite(self, instruction: Instruction, block: int) -> None:
        code, table, ends = self._code, self._table, self._program.endings
        op, operands, _, result = instruction
        if not self._pointers.needs_table(instruction):
            if op == Op.FUNCTION_CALL and operands[0] in self._program.given_table:
                instruction = instruction._replace(operands=(*operands, table.pointer))
            elif op == Op.BRANCH_CONDITIONAL and block in ends.exits:
                polls = block in ends.polling
                instruction = endings.with_way_out(table, instruction, ends.exits[block], polls)
            code.body.append(instruction)
            if block in ends.votes and ends.is_group_barrier(instruction):
                with code.when(endings.vote(table, endings.gives_up(table, False))):
                    code.leave(self._function.header.type)
        elif is_std(instruction, Std.PRINTF):
            code.body.append(with_copied_strings(table, self._module, self._pointers, instruction))
        elif op == Op.GROUP_ASYNC_COPY:
            self._copy_as_group(instruction)
        elif not is_std(instruction, Std.PREFETCH):  # only a hint, and it may point anywhere
            self._access(instruction)
            if result:
                code.body[-1] = code.body[-1]._replace(result=result)

    def _access(self, instruction: Instruction) -> None:
        code, module = self._code, self._module
        operands = list(instruction.operands)
        passed = {
            position: (module.definitions[operands[position]].type, operands[position])
            for position in value_positions(module, instruction)
            # Scopes and memory orders have to stay constants.
            if instruction.op not in ATOMICS or module.integer(operands[position]) is None
        }
        if instruction.op == Op.COPY_MEMORY_SIZED:
            passed[2] = (code.word, widen(code, operands[2], passed[2][0]))
        pointers, shortcuts = [], []
        for touch in self._pointers.touches(instruction):
            pointer = operands[touch.position]
            pointers.append(self._operand(touch, pointer))
            if pointers[-1].reach is Reach.OWN:
                continue
            address = code.address_of(pointer)
            if touch.is_indexed:
                type_id, index = passed.pop(touch.position - 1)
                step = code.size(Op.I_MUL, widen(code, index, type_id), code.number(touch.size))
                address, operands[touch.position - 1] = code.add(address, step), code.number(0)
            passed[touch.position] = (code.word, address)
            shortcuts.append(self._shortcuts[self._roots.get(pointer, pointer), touch.writes])
        blanked = tuple(0 if place in passed else each for place, each in enumerate(operands))
        # Where Intel's CPU driver vectorises a call, it garbles vectors of three on the way. So
        # only numbers and pointers are trusted to one.
        types = [instruction.type, *(type_id for type_id, _ in passed.values())]
        is_plain = not any(
            t in module.definitions and module.definitions[t].op in _COMPOSITES for t in types
        )
        shape = Shape(
            Instruction(instruction.op, blanked, instruction.type),
            tuple((position, type_id) for position, (type_id, _) in passed.items()),
            tuple(pointers),
            Control.DONT_INLINE if is_plain else Control.INLINE,
        )
        shape.call(self._table, [value for _, value in passed.values()], shortcuts)

    def _operand(self, touch: Touch, pointer: int) -> Operand:
        storage, pointee = self._module.type_of(pointer).operands
        return Operand(touch, self._pointers.reach(pointer), storage, pointee)

    def _copy_as_group(self, copy: Instruction) -> None:
        """Share the elements out among the work-items, and finish before any goes on."""
        code, module, builder = self._code, self._module, self._code.builder
        scope, target, source, *numbers, event = copy.operands
        count, stride = (widen(code, each, module.definitions[each].type) for each in numbers)
        extent = code.built_in(BuiltIn.WorkgroupSize)
        first = code.linear(code.built_in(BuiltIn.LocalInvocationId), extent)
        items = code.size(Op.I_MUL, code.size(Op.I_MUL, extent[0], extent[1]), extent[2])
        size = self._pointers.size_of(module.type_of(target).operands[1])
        if module.integer(scope) != Scope.WORKGROUP:
            raise UntranslatableError("an asynchronous copy by a sub-group")

        with code.count(first, count, items) as index:
            sides, passed, values, shortcuts = [], [], [], []
            for position, pointer in ((1, source), (0, target)):
                sides.append(self._operand(Touch(position, position == 0, size), pointer))
                type_id = module.definitions[pointer].type
                is_local = sides[-1].storage == Storage.WORKGROUP
                step = index if is_local else code.size(Op.I_MUL, index, stride)
                value = code.value(Op.PTR_ACCESS_CHAIN, type_id, pointer, step)
                if sides[-1].reach is not Reach.OWN:
                    type_id, value = code.word, code.address_of(value)
                    shortcuts.append(self._table.shortcut(code.address_of(pointer), position == 0))
                passed.append((position, type_id))
                values.append(value)
            template = Instruction(Op.COPY_MEMORY_SIZED, (0, 0, code.number(size)))
            Shape(template, tuple(passed), tuple(sides)).call(self._table, values, shortcuts)
        code.do(Op.CONTROL_BARRIER, scope, scope, builder.integer(32, Semantics.ALL_MEMORY))
        nothing = (scope, target, source, code.number(0), stride, event)  # only for its event
        code.body.append(copy._replace(operands=nothing))
