"""Writes the code that puts a work-item's values into its frame, and gets them back."""

from __future__ import annotations

from collections.abc import Callable

from kernqd.compiler.ir.spirv.opcodes import Decoration, Op, Storage
from kernqd.compiler.ir.spirv.pausing.body import Body, Decorations
from kernqd.compiler.ir.spirv.pausing.state import Cell, Kept, State
from kernqd.compiler.ir.spirv.pausing.values import UNKNOWN, Values
from kernqd.compiler.ir.spirv.writer import Writer


class Variable:
    """A private variable. The driver turns it into values again."""

    def __init__(self, code: Writer, type_id: int) -> None:
        self._code, self.type = code, type_id
        self._pointer = code.variable(type_id)

    def get(self) -> int:
        return self._code.value(Op.LOAD, self.type, self._pointer)

    def set(self, value: int) -> None:
        self._code.do(Op.STORE, self._pointer, value)

    def clear(self) -> None:
        self.set(self._code.builder.null(self.type))


class Frames:
    def __init__(
        self, code: Writer, body: Body, values: Values, state: State, decorations: Decorations
    ) -> None:
        self._code, self._body, self._values, self._state = code, body, values, state
        self._decorations = decorations
        self.cells = {cell: Variable(code, cell.type) for cell in state.cells}
        self.prologue = Writer(body.builder)
        self._fixed: dict[int, int] = {}

    def fixed(self, value: int) -> int:
        """Give a value that follows from parameters and ids, computed once in the prologue."""
        if self._values.is_computed(value) and value not in self._fixed:
            self._fixed[value] = self._recompute(self.prologue, value, self.fixed)
        return self._fixed.get(value, value)

    def put(self, kept: dict[int, Kept], live: set[int], read: Callable[[int], int]) -> None:
        """Fill every cell, so that none has to last through the kernel's loops."""
        contents = {
            cell: self._encode(value, start, cell, read)
            for value, (cell, start) in kept.items()
            if value in live
        }
        for cell, variable in self.cells.items():
            variable.set(contents.get(cell) or self._code.builder.null(cell.type))

    def restorer(
        self, kept: dict[int, Kept], shared: Callable[[Cell], int]
    ) -> Callable[[int], int]:
        """Return a function that gives any value as it was, within one block."""

        known: dict[int, int] = {}

        def obtain(value: int) -> int:
            if self._values.is_fixed(value):
                return self.fixed(value)
            if value in self._values.recomputed and value not in known:
                known[value] = self._recompute(self._code, value, obtain)
            elif value not in known:
                cell, start = kept[value]
                content = shared(cell) if cell.is_shared else self.cells[cell].get()
                known[value] = self._decode(value, start, cell, content, obtain)
            return known[value]

        return obtain

    def _recompute(self, code: Writer, value: int, obtain: Callable[[int], int]) -> int:
        original = self._body.definitions[value]
        names = {each: obtain(each) for each in self._body.inputs(original)}
        op, operands, type_id, _ = self._body.module.renamed(original, names)
        self._decorations.copy(value, copy := code.value(op, type_id, *operands))
        return copy

    def _encode(self, value: int, start: int, cell: Cell, read: Callable[[int], int]) -> int:
        code, declared, content = self._code, self._body.type_of(value), read(value)
        start = start and (self.fixed if self._values.is_fixed(start) else read)(start)
        if declared.op == Op.TYPE_POINTER:
            origin = start or self._root(value, read)
            content = code.address_of(content)
            return code.subtract(content, code.address_of(origin)) if origin else content
        if declared.op == Op.TYPE_BOOL:
            one = code.builder.integer(64 if cell.is_shared else 32, 1)
            return code.value(Op.SELECT, cell.type, content, one, code.builder.null(cell.type))
        if not cell.is_shared:
            return content
        bits = code.builder.integer_type(declared.operands[0])
        if start:
            content = code.value(Op.I_SUB, bits, content, start)
        elif declared.op == Op.TYPE_FLOAT:
            content = code.value(Op.BITCAST, bits, content)
        return content if bits == cell.type else code.size(Op.U_CONVERT, content)

    def _decode(
        self, value: int, start: int, cell: Cell, content: int, obtain: Callable[[int], int]
    ) -> int:
        code, declared = self._code, self._body.type_of(value)
        keeps_sign = start and self._values.stays_in_range(value, start)
        start = start and obtain(start)
        if declared.op == Op.TYPE_POINTER:
            if not (origin := start or self._root(value, obtain)):
                return code.pointer_to(content, declared.result)
            return code.move(origin, declared.result, declared.operands[0], content)
        if declared.op == Op.TYPE_BOOL:
            return code.truth(Op.I_NOT_EQUAL, content, code.builder.null(cell.type))
        if not cell.is_shared:
            return content
        bits = code.builder.integer_type(declared.operands[0])
        if bits != cell.type:
            content = code.value(Op.U_CONVERT, bits, content)
        if start:
            counter = code.value(Op.I_ADD, bits, start, content)
            if keeps_sign:  # without which a vectoriser cannot tell that indices are consecutive
                code.builder.add(Op.DECORATE, counter, Decoration.NO_SIGNED_WRAP)
            return counter
        return code.recast(content, bits, declared.result)

    def _root(self, pointer: int, read: Callable[[int], int]) -> int:
        """Give a pointer's present root, as the pointer's own type. 0 if it has none."""
        code, body, roots = self._code, self._body, sorted(self._values.roots(pointer))
        if not roots or UNKNOWN in roots:
            return 0
        storage, pointee = (declared := body.type_of(pointer)).operands
        chosen = 0
        for root in roots:
            own = body.type_of(root)
            recast = code.pointer_type(pointee, own.operands[0])
            candidate = code.recast(self.fixed(root), own.result, recast)
            for step in (Storage.GENERIC, storage) if own.operands[0] != storage else ():
                if recast != (wanted := code.pointer_type(pointee, step)):
                    is_widening = step == Storage.GENERIC
                    op = Op.PTR_CAST_TO_GENERIC if is_widening else Op.GENERIC_CAST_TO_PTR
                    candidate, recast = code.value(op, wanted, candidate), wanted
            candidate = code.recast(candidate, recast, declared.result)
            if chosen:
                tag = read(self._state.tags[self._values.base(pointer)])
                is_it = code.truth(Op.I_EQUAL, tag, code.builder.integer(32, root))
                candidate = code.value(Op.SELECT, declared.result, is_it, candidate, chosen)
            chosen = candidate
        return chosen
