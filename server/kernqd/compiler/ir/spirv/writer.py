"""Writes new functions with `if` and loops, on 64-bit integers unless told otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kernqd.compiler.ir.spirv.builder import Builder, Code
from kernqd.compiler.ir.spirv.module import Function, Instruction, encode_string
from kernqd.compiler.ir.spirv.opcodes import TERMINATORS, Access, Decoration, Op, Storage


class Writer(Code):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.word = builder.integer_type(64)
        self.byte = builder.integer_type(8)
        self.void = builder.type(Op.TYPE_VOID)
        self._variables: list[Instruction] = []

    def number(self, value: int) -> int:
        return self.builder.integer(64, value)

    def add(self, left: int, right: int) -> int:
        return self.size(Op.I_ADD, left, right)

    def subtract(self, left: int, right: int) -> int:
        return self.size(Op.I_SUB, left, right)

    def less(self, left: int, right: int) -> int:
        return self.truth(Op.U_LESS_THAN, left, right)

    def equals(self, value: int, constant: int) -> int:
        return self.truth(Op.I_EQUAL, value, self.number(constant))

    def both(self, left: int, right: int) -> int:
        return self.truth(Op.LOGICAL_AND, left, right)

    def negate(self, condition: int) -> int:
        return self.truth(Op.LOGICAL_NOT, condition)

    def choose(self, condition: int, then: int, otherwise: int) -> int:
        return self.size(Op.SELECT, condition, then, otherwise)

    def address_of(self, pointer: int) -> int:
        return self.size(Op.CONVERT_PTR_TO_U, pointer)

    def pointer_to(self, address: int, pointer_type: int) -> int:
        return self.value(Op.CONVERT_U_TO_PTR, pointer_type, address)

    def pointer_type(self, pointee: int, storage: int = Storage.CROSS_WORKGROUP) -> int:
        return self.builder.type(Op.TYPE_POINTER, storage, pointee)

    def recast(self, value: int, present: int, wanted: int) -> int:
        return value if present == wanted else self.value(Op.BITCAST, wanted, value)

    def move(self, pointer: int, type_id: int, storage: int, offset: int) -> int:
        """Add a number of bytes to a pointer."""
        as_bytes = self.pointer_type(self.byte, storage)
        origin = self.recast(pointer, type_id, as_bytes)
        moved = self.value(Op.PTR_ACCESS_CHAIN, as_bytes, origin, offset)
        return self.recast(moved, as_bytes, type_id)

    def field(self, block: int, offset: int, bits: int = 64) -> int:
        """Point to an integer at a constant offset from a pointer to global bytes."""
        at = self.value(
            Op.PTR_ACCESS_CHAIN, self.pointer_type(self.byte), block, self.number(offset)
        )
        return self.value(Op.BITCAST, self.pointer_type(self.builder.integer_type(bits)), at)

    def read(self, block: int, offset: int) -> int:
        return self.size(Op.LOAD, self.field(block, offset), Access.ALIGNED, 8)

    def variable(self, type_id: int) -> int:
        variable, pointer = self.builder.new_id(), self.pointer_type(type_id, Storage.FUNCTION)
        self._variables.append(Instruction(Op.VARIABLE, (Storage.FUNCTION,), pointer, variable))
        return variable

    def scratch(self, size: int, alignment: int) -> int:
        """Return a pointer to some private bytes."""
        variable = self.variable(self.builder.type(Op.TYPE_ARRAY, self.byte, self.number(size)))
        self.builder.add(Op.DECORATE, variable, Decoration.ALIGNMENT, alignment)
        return self.value(Op.BITCAST, self.pointer_type(self.byte, Storage.FUNCTION), variable)

    def leave(self, returns: int, result: int = 0) -> None:
        """Return from the function, by default with zero."""
        if returns in (0, self.void):
            self.do(Op.RETURN)
        else:
            self.do(Op.RETURN_VALUE, result or self.builder.null(returns))

    @contextmanager
    def when(self, condition: int) -> Iterator[None]:
        then, after = self.builder.new_id(), self.builder.new_id()
        self.do(Op.BRANCH_CONDITIONAL, condition, then, after)
        self.label(then)
        yield
        if self.body[-1].op not in TERMINATORS:
            self.do(Op.BRANCH, after)
        self.label(after)

    @contextmanager
    def count(self, start: int, stop: int, step: int) -> Iterator[int]:
        before, head, inside, latch, after, following = (self.builder.new_id() for _ in range(6))
        for label in (before, head):
            self.do(Op.BRANCH, label)
            self.label(label)
        index = self.size(Op.PHI, start, before, following, latch)
        self.do(Op.BRANCH_CONDITIONAL, self.less(index, stop), inside, after)
        self.label(inside)
        yield index
        self.do(Op.BRANCH, latch)
        self.label(latch)
        self.body.append(Instruction(Op.I_ADD, (index, step), self.word, following))
        self.do(Op.BRANCH, head)
        self.label(after)

    def function(
        self, result: int, returns: int, control: int, parameters: Sequence[Instruction]
    ) -> Function:
        """Make a function of all that has been written."""
        type_id = self.builder.type(Op.TYPE_FUNCTION, returns, *(p.type for p in parameters))
        header = Instruction(Op.FUNCTION, (control, type_id), returns, result)
        return Function(header, parameters, [*self.body[:1], *self._variables, *self.body[1:]])


class Library:
    """The functions that a pass adds. Each is written when it is first called."""

    PREFIX = "__kernq_helper_"
    """Starts their names, by which later passes know that they end soon."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.functions: dict[int, Function] = {}
        self._ids: dict[object, int] = {}

    def call(
        self,
        code: Writer,
        key: object,
        returns: int,
        arguments: Sequence[tuple[int, int]],
        control: int,
        write: Callable[..., None],
    ) -> int:
        """Pass (type, value) pairs to the function that `write(code, *parameters)` fills in."""
        types = tuple(type_id for type_id, _ in arguments)
        if (key, types) not in self._ids:
            self._ids[key, types] = result = self.builder.new_id()
            self.builder.add(Op.NAME, result, *encode_string(f"{self.PREFIX}{result}"))
            parameters = [parameter(self.builder, type_id) for type_id in types]
            inner = Writer(self.builder)
            inner.label(self.builder.new_id())
            write(inner, *(each.result for each in parameters))
            self.functions[result] = inner.function(result, returns, control, parameters)
        values = (value for _, value in arguments)
        return code.value(Op.FUNCTION_CALL, returns, self._ids[key, types], *values)


def parameter(builder: Builder, type_id: int) -> Instruction:
    return Instruction(Op.FUNCTION_PARAMETER, (), type_id, builder.new_id())
