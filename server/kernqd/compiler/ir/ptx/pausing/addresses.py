"""Works out which saved values would be wrong if the kernel's arrays lay elsewhere.

A register that is a pointer parameter plus a plain number is saved as that number, and so fits in
another process. Whatever else depends on a parameter is tied to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.accesses import address_positions
from kernqd.compiler.ir.ptx.pausing.blocks import Body, uses
from kernqd.compiler.ir.ptx.syntax import Function, Instruction, names_in

ELSEWHERE = -1
"""Stands, among the positions of parameters, for an address that is not passed as one."""

_ON_CHIP = (".shared", ".local", ".param", ".const")


class Value(NamedTuple):
    base: tuple[int, str] | None = None  # a parameter's position, and its address as an operand
    tied: frozenset[int] = frozenset()

    @property
    def unbased(self) -> frozenset[int]:
        return self.tied | {self.base[0]} if self.base else self.tied


class Addresses:
    def __init__(self, body: Body, kernel: Function, variables: Collection[str]) -> None:
        """`variables` are the module's names that stand for addresses in global memory."""
        self._registers, self._variables = body.registers, variables
        self._parameters = {p.variables[0].name: n for n, p in enumerate(kernel.parameters)}
        self._code = [each for n in body.jumps() for each in body.blocks[n].instructions()]
        self._followed = self._find_followed()
        self._values: dict[str, Value] = {}
        readers: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in self._code:
            for name in uses(instruction)[0]:
                readers[name].append(instruction)
        pending = self._code[::-1]
        while pending:
            instruction = pending.pop()
            for name in uses(instruction)[1]:
                if (value := self._result(instruction, name)) is None:
                    continue
                known = self._values.get(name)
                if known != (joined := _either([value, known or value])):
                    self._values[name] = joined
                    pending += readers[name]

    def base(self, register: str) -> str:
        value = self._values.get(register, Value())
        return value.base[1] if value.base else ""

    def tied(self, saved: Iterable[str]) -> set[int]:
        """Return what these registers depend on, and all that is stored on the chip."""
        tied = {each for name in saved for each in self._values.get(name, Value()).tied}
        for instruction in self._code:
            if instruction.operation in ("st", "atom") and not any(
                each.startswith((".global", ".param")) for each in instruction.modifiers
            ):
                stored = (
                    name
                    for each in instruction.operands[1:]
                    if each[0] != "["
                    for name in names_in(each)
                )
                tied.update(*(self._values.get(name, Value()).unbased for name in stored))
        return tied

    def _find_followed(self) -> set[str]:
        """Name the registers that are added up to an address that may be in global memory."""
        numbers = {name: number for number, name in enumerate(self._registers)}
        terms: dict[int, set[int]] = defaultdict(set)
        roots: list[str] = []
        for each in self._code:
            addends = [numbers[name] for name in _addends(each) if name in numbers]
            for result in filter(numbers.__contains__, uses(each)[1]):
                terms[numbers[result]].update(addends)
            if (
                not any(word.startswith(_ON_CHIP) for word in each.modifiers)
                or each.operation == "cp"
            ):
                roots += [
                    name for at in address_positions(each) for name in names_in(each.operands[at])
                ]
        found = flow.reach(terms, (numbers[name] for name in roots if name in numbers))
        return {name for name, number in numbers.items() if number in found}

    def _result(self, instruction: Instruction, name: str) -> Value | None:
        """Return None while nothing is known of what it is made from."""
        operation, modifiers = instruction.operation, instruction.modifiers
        is_wide = self._registers.get(name, "").endswith("64")
        if operation == "setp":
            return Value()
        if address_positions(instruction) or operation == "call":
            return self._loaded(instruction, name) if is_wide else Value()
        if operation == "cvta" and ".global" not in modifiers:
            return Value() if ".to" in modifiers else Value(None, frozenset({ELSEWHERE}))
        sources = [self._operand(each) for each in instruction.operands[1:]]
        if operation in ("mov", "cvta", "selp") and is_wide and len(instruction.operands[0]) == 1:
            known = [each for each in sources[:2] if each]
            return _either(known) if known else None
        if None in sources and operation in ("add", "sub", "mad"):
            return None
        values = [each or Value() for each in sources]
        tied = frozenset().union(*(each.tied for each in values))
        match operation if is_wide else "", [each.base for each in values]:
            case (
                ("add" | "sub", [base, None]) | ("add", [None, base]) | ("mad", [None, None, base])
            ):
                return Value(base, tied)
            case "sub", [left, right] if left == right:
                return Value(None, tied)
        return Value(None, tied.union(*(each.unbased for each in values)))

    def _loaded(self, instruction: Instruction, name: str) -> Value:
        address = instruction.operands[-1]
        position = self._parameters.get(address[1]) if address[0] == "[" else None
        if position is None:
            return Value(None, frozenset({ELSEWHERE} if name in self._followed else ()))
        if name in self._followed and len(instruction.operands[0]) == 1:
            return Value((position, " ".join(address)))
        return Value(None, frozenset({position}))

    def _operand(self, operand: tuple[str, ...]) -> Value | None:
        names = list(names_in(operand))
        if len(operand) == 1 and operand[0] in self._registers:
            return self._values.get(operand[0])
        tied = {ELSEWHERE for name in names if name in self._variables}
        tied |= {self._parameters[name] for name in names if name in self._parameters}
        return Value(
            None, frozenset(tied).union(*(self._values.get(n, Value()).unbased for n in names))
        )


def _either(values: list[Value]) -> Value:
    if len({each.base for each in values}) == 1:
        return Value(values[0].base, frozenset().union(*(each.tied for each in values)))
    return Value(None, frozenset().union(*(each.unbased for each in values)))


def _addends(instruction: Instruction) -> Iterator[str]:
    which = {"mad": slice(3, 4), "sub": slice(1, 2)}.get(instruction.operation, slice(1, 3))
    if instruction.operation in ("mov", "cvta", "add", "sub", "mad", "selp", "and", "or"):
        for operand in instruction.operands[which]:
            yield from names_in(operand)
