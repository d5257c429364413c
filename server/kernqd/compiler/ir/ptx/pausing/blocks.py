"""A function as a graph of blocks, with the registers that each instruction reads and writes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.reader import read_statements
from kernqd.compiler.ir.ptx.syntax import (
    Directive,
    Instruction,
    Label,
    Statement,
    Tokens,
    is_name,
    names_in,
)
from kernqd.protocol.ptx_slice import PREFIX as K

CARRY = "<carry>"
"""Stands for the flag that `add.cc` leaves for `addc`."""

_WRITE_NOTHING = frozenset({"bra", "brx", "nanosleep", "pmevent", "bar", "barrier"})
_READ_CARRY = frozenset({"addc", "subc", "madc"})


def is_barrier(instruction: Instruction) -> bool:
    return instruction.operation in ("bar", "barrier") and ".warp" not in instruction.modifiers


def synchronises(instruction: Instruction) -> bool:
    """Tell whether it waits for other threads, of its block or its warp."""
    return is_barrier(instruction) or ".sync" in instruction.modifiers


@lru_cache(maxsize=1 << 16)
def uses(instruction: Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names that it reads, and those that it writes. What it may keep, it also reads."""
    operation, operands = instruction.operation, instruction.operands
    has_result = bool(operands) and operands[0][0] != "["
    if operation == "call":
        has_result = has_result and operands[0][0] == "("
    elif operation in _WRITE_NOTHING:
        has_result = has_result and ".red" in instruction.modifiers
    written = list(names_in(operands[0])) if has_result else []
    read = [name for each in (instruction.guard, *operands[has_result:]) for name in names_in(each)]
    written += [CARRY] * (".cc" in instruction.modifiers)
    read += [CARRY] * (operation in _READ_CARRY)
    if instruction.guard or (has_result and any("." in each for each in operands[0])):
        read += written
    return tuple(read), tuple(written)


@dataclass(eq=False, slots=True)
class Block:
    statements: list[Statement]
    targets: list[int] = field(default_factory=list)
    """With none the thread ends. A predicate picks the first of two, and an index any."""
    predicate: str = ""
    index: str = ""

    def instructions(self) -> Iterator[Instruction]:
        return (each for each in self.statements if isinstance(each, Instruction))

    def add(self, text: str) -> None:
        self.statements += read_statements(text)

    def add_unread(self, text: str) -> None:
        """Add code that no analysis needs to see, and save the time to parse it."""
        self.statements.append(unread(text))


class Body:
    """Every instruction that synchronises is the first of a block."""

    def __init__(self, statements: Sequence[Statement], registers: dict[str, str]) -> None:
        """`statements` have no scopes and no declarations of registers, which come with types."""
        self.registers = registers
        self.blocks: dict[int, Block] = {}
        self._order: list[int] = []
        self.entry = self.add(Block([]))
        self.end = self.add(Block([]))
        """Where threads go that have done their work."""
        self._order.pop()
        self._split(statements)
        self._order.append(self.end)
        self._makers: dict[str, list[tuple[int, Instruction]]] = {}
        for number in self.jumps():
            for instruction in self.blocks[number].instructions():
                for name in uses(instruction)[1]:
                    self._makers.setdefault(name, []).append((number, instruction))

    def add(self, block: Block, before: int | None = None, after: int | None = None) -> int:
        """Place it beside another block, or last."""
        self.blocks[number := len(self.blocks)] = block
        position = len(self._order) if before is None else self._order.index(before)
        self._order.insert(position if after is None else self._order.index(after) + 1, number)
        return number

    def makers(self, register: str) -> list[tuple[int, Instruction]]:
        """List the instructions that wrote a register before any was added, with their blocks."""
        return self._makers.get(register, [])

    def register(self, type_: str) -> str:
        self.registers[name := f"{K}v{len(self.registers)}"] = type_
        return name

    def jumps(self) -> dict[int, list[int]]:
        """Map each block that can be reached to those that it may go to."""
        graph = {number: block.targets for number, block in self.blocks.items()}
        return {number: graph[number] for number in sorted(flow.reach(graph, [self.entry]))}

    def redirect(self, sources: Collection[int], old: int, new: int) -> None:
        for block in map(self.blocks.__getitem__, sources):
            block.targets = [new if target == old else target for target in block.targets]

    def written(self, blocks: Collection[int]) -> list[str]:
        """Name a register once for each instruction in these blocks that writes it."""
        found = (each for number in blocks for each in self.blocks[number].instructions())
        return [name for instruction in found for name in uses(instruction)[1]]

    def live(self) -> dict[int, set[str]]:
        """Map each block to the registers that may yet be read from its start on."""
        jumps, known = self.jumps(), self.registers.keys() | {CARRY}
        reads: dict[int, set[str]] = {number: set() for number in jumps}
        writes: dict[int, set[str]] = {number: set() for number in jumps}
        for number in jumps:
            block = self.blocks[number]
            for read, written in (
                *map(uses, block.instructions()),
                ((block.predicate, block.index), ()),
            ):
                reads[number] |= known.intersection(read) - writes[number]
                writes[number].update(written)
        return flow.live_on_entry(jumps, reads, writes)

    def statements(self) -> Iterator[Statement]:
        for number, following in zip(self._order, [*self._order[1:], None], strict=True):
            block = self.blocks[number]
            yield Label(label(number))
            yield from block.statements
            yield unread(_jump(number, block, following))

    def _split(self, statements: Sequence[Statement]) -> None:
        labels: dict[str, int] = {}
        tables: dict[str, list[str]] = {}
        pending: list[tuple[Block, str]] = []
        block = self.blocks[self.entry]

        def begin(falls_in: bool = True) -> int:
            nonlocal block
            number = self.add(Block([]))
            block.targets += [number] * falls_in
            block = self.blocks[number]
            return number

        for statement, following in zip(statements, [*statements[1:], None], strict=True):
            words = following.tokens if isinstance(following, Directive) else ("",)
            match statement:
                case Label(name) if words[0] == ".branchtargets":
                    tables[name] = list(filter(is_name, words))
                case Directive((".branchtargets", *_)):
                    pass
                case Label(name) if words[0] not in (".callprototype", ".calltargets"):
                    labels[name] = begin()
                    block.statements.append(statement)
                case Instruction("bra" | "brx" | "ret" | "exit" as operation, _, operands, guard):
                    source = chooser = block
                    if guard:
                        chooser.predicate, source = guard[-1], self.blocks[begin()]
                        block = chooser
                    begin(falls_in=bool(guard))
                    if "!" in guard:
                        chooser.targets.reverse()
                    if operation == "brx":
                        source.index = operands[0][0]
                    pending.append((source, operands[-1][0] if operands else ""))
                case Instruction() if synchronises(statement):
                    begin()
                    block.statements.append(statement)
                case _:
                    block.statements.append(statement)
        block.targets = [self.end]
        for source, name in pending:
            names = tables.get(name, []) if source.index else [name]
            source.targets = [labels.get(each, self.end) for each in names]
        self._skip_empty_blocks()

    def _skip_empty_blocks(self) -> None:
        """A guarded jump has been made a choice between the next block and a plain jump."""
        onward = {
            number: block.targets[0]
            for number, block in self.blocks.items()
            if number != self.entry and not (block.statements or block.index)
            if len(block.targets) == 1
        }
        for block in self.blocks.values():
            for position, target in enumerate(block.targets):
                while target in onward:  # A block with a label is not empty, so this ends.
                    target = block.targets[position] = onward[target]
        self._order = [number for number in self._order if number not in onward]


def unread(text: str) -> Directive:
    return Directive((" ".join(text.split()),))


def label(block: int) -> str:
    return f"{K}block{block}"


def _jump(number: int, block: Block, following: int | None) -> str:
    targets: Tokens = tuple(map(label, block.targets))
    if block.index:
        table = f"{K}table{number}"
        return f"{table}: .branchtargets {', '.join(targets)}; brx.idx {block.index}, {table};"
    if not targets:
        return "exit;"
    if block.predicate and block.targets[0] == following:
        return f"@!{block.predicate} bra {targets[1]};"
    first = f"@{block.predicate} bra {targets[0]};" if block.predicate else ""
    return first + ("" if block.targets[-1] == following else f"bra {targets[-1]};")
