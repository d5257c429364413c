"""Turns one access into a call of a function that does the same through the table.

    T load(table, shortcut, address) {                 // inlined
        if (the shortcut covers it) {
            real = shortcut.delta ? address + shortcut.delta : parts[...] + ...;
            if (it meets no seam) return *(T *)real;
        }
        return load_slowly(table, address);            // any buffer, seams, faults
    }

The shortcut is looked up once, for the pointer from which the address was computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import NamedTuple

from kernqd.compiler.ir.origins import Reach
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.opcodes import Control, Op, Storage
from kernqd.compiler.ir.spirv.virtual.accesses import ATOMICS, COPIES, Touch
from kernqd.compiler.ir.spirv.virtual.table import ACROSS_SEAM, REFUSED, Shortcut, Table
from kernqd.compiler.ir.spirv.writer import Writer
from kernqd.protocol.addresses import ALIGNMENT, AccessKind


class Operand(NamedTuple):
    """A pointer that an access goes through."""

    touch: Touch
    reach: Reach
    storage: int
    pointee: int


@dataclass(frozen=True)
class Shape:
    """An access, less all that differs between those which can share a function."""

    template: Instruction  # with 0 for each operand that is passed
    passed: tuple[tuple[int, int], ...]  # their positions and types
    pointers: tuple[Operand, ...]
    slow_control: Control = Control.DONT_INLINE

    @property
    def virtual(self) -> list[Operand]:
        """The pointers that are passed as addresses, and translated."""
        return [each for each in self.pointers if each.reach is not Reach.OWN]

    def call(self, table: Table, values: Sequence[int], shortcuts: Sequence[Shortcut]) -> int:
        """Carry out the access, given a value for each of `passed` and a shortcut for `virtual`."""
        flat = table.words(*(value for shortcut in shortcuts for value in shortcut))
        arguments = [*self._typed(values), *flat]
        return table.call(self, self._returns(table), arguments, Control.INLINE, self._quickly)

    def _typed(self, values: Sequence[int]) -> list[tuple[int, int]]:
        return [(type_id, value) for (_, type_id), value in zip(self.passed, values, strict=True)]

    def _returns(self, table: Table) -> int:
        return self.template.type or table.code.void

    def _operands(self, values: Sequence[int]) -> list[int]:
        operands = list(self.template.operands)
        for (position, _), value in zip(self.passed, values, strict=True):
            operands[position] = value
        return operands

    def _quickly(self, table: Table, *parameters: int) -> None:
        code, returns = table.code, self._returns(table)
        values, rest = parameters[: len(self.passed)], iter(parameters[len(self.passed) :])
        operands = self._operands(values)
        sides = [
            (
                Shortcut(*islice(rest, len(Shortcut._fields))),
                operands[each.touch.position],
                _size(code, each, operands),
            )
            for each in self.virtual
        ]
        with code.when(reduce(code.both, [table.covers(*side) for side in sides])):
            self._unless_across_seam(table, operands, [table.real(*side) for side in sides])
        with table.rarely():
            slowly = ("slowly", self), returns, self._typed(values), self.slow_control
            result = table.call(*slowly, self._slowly)
        code.leave(returns, result)

    def _unless_across_seam(self, table: Table, operands: list[int], reals: list[int]) -> None:
        code = table.code
        with code.when(reduce(code.both, (code.less(code.number(ACROSS_SEAM), r) for r in reals))):
            code.leave(self._returns(table), self._at(code, operands, reals))

    def _slowly(self, table: Table, *values: int) -> None:
        code, returns, operands = table.code, self._returns(table), self._operands(values)
        if self.template.op == Op.COPY_MEMORY_SIZED:
            with code.when(code.equals(operands[2], 0)):
                code.leave(returns)
        reals = []
        for each in self.virtual:
            address, size = operands[each.touch.position], _size(code, each, operands)
            reals.append(table.resolve(address, size, each.touch.writes, each.reach))
            with code.when(code.equals(reals[-1], REFUSED)):
                code.leave(returns)
        self._unless_across_seam(table, operands, reals)

        first = self.pointers[0]
        if self.template.op in ATOMICS:  # only a misaligned one gets here, and it cannot be done
            kind = AccessKind.WRITE if first.touch.writes else AccessKind.READ
            table.record(kind, operands[first.touch.position], _size(code, first, operands))
            code.leave(returns)
        elif self.template.op in COPIES:
            source, target = (_Bytes(each, operands[each.touch.position]) for each in self.pointers)
            _copy_bytes(table, target, source, _size(code, first, operands))
            code.leave(returns)
        else:
            code.leave(returns, self._through_scratch(table, operands))

    def _through_scratch(self, table: Table, operands: list[int]) -> int:
        code, (only,) = table.code, self.pointers
        position, size = only.touch.position, code.number(only.touch.size)
        buffer = _Bytes(only, operands[position])
        room = code.scratch(only.touch.size + -only.touch.size % ALIGNMENT, ALIGNMENT)
        scratch = _Bytes(Operand(only.touch, Reach.OWN, Storage.FUNCTION, code.byte), room)
        if not only.touch.writes:
            _copy_bytes(table, scratch, buffer, size)
        typed = _cast(code, room, code.byte, only.pointee, Storage.FUNCTION)
        result = self._emit(code, [*operands[:position], typed, *operands[position + 1 :]])
        if only.touch.writes:
            _copy_bytes(table, buffer, scratch, size)
        return result

    def _at(self, code: Writer, operands: list[int], reals: Sequence[int]) -> int:
        operands = list(operands)
        for each, real in zip(self.virtual, reals, strict=True):
            pointer_type = code.pointer_type(each.pointee, each.storage)
            operands[each.touch.position] = code.pointer_to(real, pointer_type)
        return self._emit(code, operands)

    def _emit(self, code: Writer, operands: list[int]) -> int:
        if self.template.type:
            return code.value(self.template.op, self.template.type, *operands)
        code.do(self.template.op, *operands)
        return 0


class _Bytes(NamedTuple):
    operand: Operand
    start: int  # a pointer to the program's own memory, or else an address

    def at(self, table: Table, index: int) -> int:
        code, (touch, reach, storage, pointee) = table.code, self.operand
        if reach is not Reach.OWN:
            return table.byte_at(code.add(self.start, index), touch.writes, reach, storage)
        start = _cast(code, self.start, pointee, code.byte, storage)
        return code.value(Op.PTR_ACCESS_CHAIN, code.pointer_type(code.byte, storage), start, index)


def _copy_bytes(table: Table, target: _Bytes, source: _Bytes, size: int) -> None:
    code = table.code
    with code.count(code.number(0), size, code.number(1)) as index:
        byte = code.value(Op.LOAD, code.byte, source.at(table, index))
        code.do(Op.STORE, target.at(table, index), byte)


def _cast(code: Writer, pointer: int, pointee: int, wanted: int, storage: int) -> int:
    if pointee == wanted:
        return pointer
    return code.value(Op.BITCAST, code.pointer_type(wanted, storage), pointer)


def _size(code: Writer, operand: Operand, operands: Sequence[int]) -> int:
    return code.number(operand.touch.size) if operand.touch.size else operands[2]


def widen(code: Writer, value: int, type_id: int) -> int:
    return value if type_id == code.word else code.size(Op.U_CONVERT, value)
