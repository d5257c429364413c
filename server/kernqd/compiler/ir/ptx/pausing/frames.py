"""Saves what is live at each point, and leads a thread back there.

The way back enters each loop at its head, so the assembler sees the same loops as before. A
register that a loop leaves alone is restored outside it, and so is still known not to change there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.ptx.pausing import runtime
from kernqd.compiler.ir.ptx.pausing.addresses import Addresses
from kernqd.compiler.ir.ptx.pausing.blocks import CARRY, Block, Body, label, uses
from kernqd.compiler.ir.ptx.pausing.runtime import K, Words
from kernqd.compiler.ir.ptx.syntax import Instruction

_PURE = frozenset(
    {"mov", "cvt", "cvta", "add", "sub", "mul", "mad", "shl", "shr", "and", "or", "not", "neg"}
    | {"min", "max", "setp", "selp"}
)
_STEADY = frozenset({"%tid", "%ntid", "%ctaid", "%nctaid", "%laneid"})
_MAX_CHAIN = 24

Places = dict[str, int]
"""The word at which each register is saved."""


@dataclass(eq=False, slots=True)
class _Region:
    """The whole kernel, or a loop, that a thread may have to go back into."""

    loop: flow.Loop | None
    blocks: list[int] = field(default_factory=list)  # to go on from
    inner: list[_Region] = field(default_factory=list)

    def all_blocks(self) -> Iterator[int]:
        yield from self.blocks
        for region in self.inner:
            yield from region.all_blocks()


class Frames:
    def __init__(
        self, body: Body, resumed: Collection[int], constants: Collection[str], counter: str
    ) -> None:
        """`resumed` are the blocks to go on from. `constants` are the names of variables.

        `counter` is the register that `uniform` is about, if any.
        """
        self._body, self._constants, self._counter = body, constants, counter
        self._outermost = self._regions(resumed)
        self.points = {block: n for n, block in enumerate(self._outermost.all_blocks(), 1)}
        live = body.live()
        self._hoisted: dict[int, Instruction] = {}
        self._depths: dict[str, int] = {}
        self._live = {
            block: [name for name in sorted(live[block]) if not self._hoist(name)]
            for block in resumed
        }
        self.saved = {name for names in self._live.values() for name in names}
        self._bits = {name: self._bits_of(name) for name in self.saved}
        self._places: dict[int, Places] = {}
        self.words = 0

    def take_hoisted(self) -> list[Instruction]:
        """Remove what follows from parameters and ids. If done first, it need not be saved."""
        for block in self._body.blocks.values():
            block.statements = [each for each in block.statements if id(each) not in self._hoisted]
        return list(self._hoisted.values())

    def ways_back(self, addresses: Addresses, first_word: int) -> str:
        """Return the code that takes a thread from the kernel's start to its point."""
        self._addresses = addresses
        written = {
            r: set(self._body.written(r.loop.blocks))
            for r in self._nested(self._outermost)
            if r.loop
        }
        return self._way_in(self._outermost, {}, first_word, written)

    def save(self, block: int) -> str:
        return self._moves(self._places[block], saving=True)

    def _regions(self, resumed: Collection[int]) -> _Region:
        jumps, outermost = self._body.jumps(), _Region(None)
        homes = dict.fromkeys(resumed, outermost)
        found: dict[flow.Loop | None, _Region] = {None: outermost}
        for loop in flow.loops(jumps, flow.Dominators(jumps, self._body.entry)):
            # To go on from the head alone, it is enough to enter the loop.
            if (inside := loop.blocks.intersection(resumed)) - {loop.head}:
                found[loop] = _Region(loop)
                found[loop.parent].inner.append(found[loop])
                homes |= dict.fromkeys(inside, found[loop])
        for block in sorted(resumed):
            homes[block].blocks.append(block)
        return outermost

    def _nested(self, region: _Region) -> Iterator[_Region]:
        yield region
        for inner in region.inner:
            yield from self._nested(inner)

    def _way_in(
        self, region: _Region, known: Places, word: int, written: dict[_Region, set[str]]
    ) -> str:
        choices: dict[str, int] = {}
        ways = ""
        for block in region.blocks:
            places, _ = self._place(self._live[block], known, word)
            self._places[block] = known | places
            choices[way := f"{K}to{block}"] = self.points[block]
            restore = self._moves(places, saving=False)
            ways += f"{way}: {restore} {runtime.NOT_RESUMING} bra {label(block)};"
        for inner in region.inner:
            assert inner.loop
            blocks, head = list(inner.all_blocks()), inner.loop.head
            steady = [name for name in self._live[blocks[0]] if name not in written[inner]]
            places, following = self._place(steady, known, word)
            gate = self._body.add(Block([], [head]), before=head)
            self._body.redirect([each for each in self._body.blocks if each != gate], head, gate)
            self._body.blocks[gate].add(runtime.if_resuming(f"{K}within{head}"))
            choices[way := f"{K}into{head}"] = self.points[blocks[-1]]
            ways += f"{way}: {self._moves(places, saving=False)} bra {label(gate)};"
            ways += f"{K}within{head}: {self._way_in(inner, known | places, following, written)}"
        return runtime.choose(choices) + ways

    def _place(self, names: Iterable[str], known: Places, word: int) -> tuple[Places, int]:
        places = {}
        for name in names:
            if name not in known:
                places[name] = word
                word += 2 if self._bits[name] == 64 else 1
        self.words = max(self.words, word)
        return places, word

    def _moves(self, places: Places, saving: bool) -> str:
        words = Words(saving)
        for name, word in places.items():
            if name == self._counter:
                words.uniform(word, name)
            else:
                words.register(word, name, self._bits[name], self._addresses.base(name))
        return words.text

    def _bits_of(self, name: str) -> int:
        if name == CARRY:
            raise UntranslatableError("a carry flag goes from one turn of a loop to the next")
        type_ = self._body.registers[name]
        if " " in type_ or type_.endswith("128"):
            raise UntranslatableError(f"it keeps a register of type {type_} through a loop")
        return (
            1 if type_ == ".pred" else 32 if type_.endswith("x2") else int(type_.lstrip(".bfstu"))
        )

    def _hoist(self, name: str) -> bool:
        if not self._depth(name) <= _MAX_CHAIN:
            return False
        for _, maker in self._body.makers(name):
            if id(maker) not in self._hoisted:
                for source in uses(maker)[0]:
                    self._hoist(source)
                self._hoisted[id(maker)] = maker
        return True

    def _depth(self, name: str, below: int = 0) -> int:
        """Count the steps by which a value follows from parameters and ids. If not, say many."""
        if name in _STEADY or name in self._constants:
            return 0
        if name not in self._depths:
            self._depths[name] = _MAX_CHAIN + 1
            makers = [maker for _, maker in self._body.makers(name)]
            if len(makers) == 1 and below < _MAX_CHAIN and self._is_pure(makers[0]):
                depths = (self._depth(source, below + 1) for source in uses(makers[0])[0])
                self._depths[name] = 1 + max(depths, default=0)
        return self._depths[name]

    def _is_pure(self, instruction: Instruction) -> bool:
        if instruction.guard or any(len(self._body.makers(n)) > 1 for n in uses(instruction)[1]):
            return False
        if instruction.operation == "ld":
            return ".param" in instruction.modifiers
        # Moved, a product of floats might be fused with another sum, and rounded otherwise.
        is_arithmetic = instruction.operation in ("add", "sub", "mul", "mad", "neg")
        is_float = is_arithmetic and any("f" in each for each in instruction.modifiers)
        return (
            instruction.operation in _PURE and not is_float and ".cc" not in instruction.modifiers
        )
