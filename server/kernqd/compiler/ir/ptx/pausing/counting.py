"""Finds the counter that ends a loop, and how much fuel a turn takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set
from typing import NamedTuple

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.pausing.blocks import Body, synchronises, uses
from kernqd.compiler.ir.ptx.syntax import Instruction, Tokens, is_name
from kernqd.compiler.ir.ptx.tokens import integer

_FUEL = {
    **dict.fromkeys(("div", "rem", "sqrt", "rcp", "ld", "ldu", "st", "tex"), 8),
    **dict.fromkeys(("atom", "red", "membar", "fence"), 64),
    "call": 256,
    "nanosleep": 4096,
}
_SYNCHRONISING_FUEL = 16
_ON_CHIP = (".shared", ".param", ".local", ".const")
_INTEGERS = frozenset({".s32", ".u32", ".b32", ".s64", ".u64", ".b64"})
_OPPOSITE = {".lt": ".ge", ".ge": ".lt", ".gt": ".le", ".le": ".gt", ".eq": ".ne", ".ne": ".eq"}
_MIRRORED = {".lt": ".gt", ".gt": ".lt", ".le": ".ge", ".ge": ".le", ".eq": ".eq", ".ne": ".ne"}
_MOST_HALVINGS = 32


class Sum(NamedTuple):
    """A register's value at the head of the loop, plus what does not change in the loop."""

    root: str
    constant: int = 0
    invariants: tuple[str, ...] = ()
    exact: bool = True  # If not, it has been converted to another width on the way.


class Count(NamedTuple):
    """The loop goes round again only if `compared`, in the register `register`, is in order."""

    logic: tuple[Instruction, ...]  # from the comparison to the predicate of the jump
    sense: bool  # what the comparison gives if the loop may go on
    order: str  # ".lt", ".le", ".gt", ".ge" or ".ne", with the counter on the left
    register: str
    compared: Sum
    bound: str
    step: Sum  # what a turn adds to the counter

    @property
    def type(self) -> str:
        return self.logic[0].modifiers[-1]


def fuel_of(instruction: Instruction) -> int:
    if synchronises(instruction):
        return _SYNCHRONISING_FUEL
    if instruction.operation in ("ld", "st") and any(
        each.startswith(_ON_CHIP) for each in instruction.modifiers
    ):
        return 1
    return _FUEL.get(instruction.operation, 1)


class Turn:
    """What is certain to happen in each turn of one loop."""

    def __init__(self, body: Body, loop: flow.Loop, dominators: flow.Dominators) -> None:
        self._body, self._loop = body, loop
        self._writes = Counter(body.written(loop.blocks))
        self._sums: dict[str, Sum | None] = {}
        self._made_by: dict[str, tuple[Instruction, list[Sum | None]]] = {}
        path = [loop.latches[0]]
        for latch in loop.latches:
            path[0] = dominators.common(path[0], latch)
        while path[0] != loop.head:
            path.insert(0, dominators.parent[path[0]])
        own = loop.own_blocks
        self._path = [block for block in path if block in own]
        for block in self._path:
            for instruction in body.blocks[block].instructions():
                self._follow(instruction)

    def counts(self, block: int) -> Iterator[Count]:
        """List the counters that can end the loop at the end of a block."""
        jump = self._body.blocks[block]
        stays = [target in self._loop.blocks for target in jump.targets]
        if jump.predicate and block in self._path and stays[0] != stays[1]:
            yield from self._counts(jump.predicate, stays[0], ())

    def most_turns(self) -> int | None:
        """Guess a bound. A wrong one costs no more than a late pause."""
        bounds = [self._turns(count) for block in self._path for count in self.counts(block)]
        if any(self._halves(self._body.blocks[block].predicate) for block in self._exits()):
            bounds.append(_MOST_HALVINGS)
        return min((each for each in bounds if each is not None), default=None)

    def _exits(self) -> Iterator[int]:
        inside, blocks = self._loop.blocks, self._body.blocks
        return (each for each in self._path if not inside.issuperset(blocks[each].targets))

    def _follow(self, instruction: Instruction) -> None:
        sources = [self._sum(operand) for operand in instruction.operands[1:]]
        result = None
        if _INTEGERS.issuperset(instruction.modifiers):
            match instruction.operation, sources:
                case "cvt", [Sum(root=root) as source] if root:
                    result = source._replace(exact=False)
                case "mov", [Sum() as source]:
                    result = source
                case "add", [Sum() as a, Sum() as b] if not (a.root and b.root):
                    terms = a.constant + b.constant, a.invariants + b.invariants
                    result = Sum(a.root or b.root, *terms, a.exact and b.exact)
        written = uses(instruction)[1]
        for name in written:
            is_sure = self._writes[name] == 1 and len(written) == 1 and not instruction.guard
            self._sums[name] = result if is_sure else None
            if is_sure:
                self._made_by[name] = (instruction, sources)

    def _sum(self, operand: Tokens) -> Sum | None:
        if (value := _constant(operand)) is not None:
            return Sum("", value)
        if len(operand) != 1 or (name := operand[0]) not in self._body.registers:
            return None
        if not self._writes[name]:
            return Sum("", 0, (name,))
        return self._sums.get(name, Sum(name) if self._writes[name] == 1 else None)

    def _counts(
        self, predicate: str, sense: bool, after: tuple[Instruction, ...]
    ) -> Iterator[Count]:
        """The loop goes on only if the predicate is `sense`."""
        if predicate not in self._made_by:
            return
        instruction, sources = self._made_by[predicate]
        logic, operands = (instruction, *after), instruction.operands[1:]
        if after and list(self._made_by).index(predicate) >= list(self._made_by).index(
            after[0].operands[0][0]
        ):
            return  # Its value is from the turn before.
        if instruction.operation == ("and" if sense else "or"):
            for operand in operands:
                yield from self._counts(operand[0], sense, logic)
        elif instruction.operation == "not":
            yield from self._counts(operands[0][0], not sense, logic)
        elif instruction.operation == "setp" and len(instruction.modifiers) == 2:
            order, type_ = instruction.modifiers
            if order not in _OPPOSITE or type_ not in _INTEGERS:
                return
            order = order if sense else _OPPOSITE[order]
            for side, seen in enumerate((order, _MIRRORED[order])):
                compared, bound = sources[side], sources[1 - side]
                other = operands[1 - side]
                if (
                    not (compared and bound)
                    or bound.root
                    or self._writes[other[0]]
                    or seen == ".eq"
                ):
                    continue
                step = self._sums.get(compared.root)
                if step and step.root == compared.root:
                    yield Count(
                        logic, sense, seen, operands[side][0], compared, "".join(other), step
                    )

    def _turns(self, count: Count) -> int | None:
        root = count.compared.root
        start, bound = self._outer_constant(root), self._outer_constant(count.bound)
        if start is None and count.step.constant < 0:
            start = self._outer_constant(root, at_most=True)
        elif bound is None and count.step.constant > 0:
            bound = self._outer_constant(count.bound, at_most=True)
        addends = [self._outer_constant(each) for each in count.compared.invariants]
        if start is None or bound is None or None in addends:
            return None
        if count.step.invariants or not (step := count.step.constant):
            return None
        distance = bound - start - count.compared.constant - sum(filter(None, addends))
        return distance // step + 2 if distance * step >= 0 else None

    def _outer_constant(self, name: str, at_most: bool = False, depth: int = 3) -> int | None:
        """Return the one constant that a register is given outside the loop, or a bound on it.

        The turns that unrolling leaves over are counted by such as `n & 3`.
        """
        if not is_name(name):
            return _constant(("-", name[1:]) if name[0] == "-" else (name,))
        makers = [
            instruction
            for number, instruction in self._body.makers(name)
            if number not in self._loop.blocks
        ]
        operation = makers[0].operation if depth and len(makers) == 1 else ""
        if operation == "mov" or (operation == "cvt" and _INTEGERS.issuperset(makers[0].modifiers)):
            return self._outer_constant("".join(makers[0].operands[1]), at_most, depth - 1)
        return _constant(makers[0].operands[2]) if operation == "and" and at_most else None

    def _halves(self, predicate: str) -> bool:
        """Tell whether it looks only at a value that each turn shifts again, as in a reduction."""
        if not (sources := self._sources(predicate)) or not sources <= self._made_by.keys():
            return False
        makers = {name: self._made_by[name][0] for name in sources}
        if any(each.operation not in ("mov", "add", "shr", "shl") for each in makers.values()):
            return False
        shifts = {
            name
            for name, each in makers.items()
            if each.operation in ("shr", "shl") and _constant(each.operands[2])
        }
        # What goes round without a shift, as in `x += x >> 20`, may do so for long.
        creeps = any(name in self._sources(name, shifts) for name in sources - shifts)
        return not creeps and any(name in self._sources(name) for name in shifts)

    def _sources(self, name: str, not_through: Set[str] = frozenset()) -> set[str]:
        """Name the registers that the loop changes, from which this one is made."""
        found: set[str] = set()
        pending = [name]
        while pending:
            maker = self._made_by.get(pending.pop())
            fresh = {each for each in uses(maker[0])[0] if self._writes[each]} if maker else set()
            pending += fresh - found - not_through
            found |= fresh
        return found


def _constant(operand: Tokens) -> int | None:
    match operand:
        case ("-", digits) if (value := integer(digits)) is not None:
            return -value
        case (digits,):
            return integer(digits)
    return None
