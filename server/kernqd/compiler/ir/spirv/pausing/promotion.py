"""Turns private variables into values, as unoptimised code needs before it can be understood.

A *cell* is a part of a variable that is only ever loaded and stored whole, at a constant place.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv.graph import Blocks
from kernqd.compiler.ir.spirv.layout import lay_out_struct, layouts
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESS_CHAINS,
    POINTER_CASTS,
    POINTER_CHAINS,
    Access,
    Op,
)
from kernqd.compiler.ir.spirv.pausing.body import Body, phi_of

_HANDLE_BYTES = 8  # of an image or a sampler


class _Cell(NamedTuple):
    variable: int
    offset: int
    type: int


def promote(body: Body) -> Body:
    """A pointer to one variable may be kept in another, so this goes on while it finds any."""
    while True:
        body = _without_trivial_phis(body)
        cells = _Cells(body)
        if not cells.pointers:
            return body
        body = _promoted(body, cells)


class _Cells:
    def __init__(self, body: Body) -> None:
        self._body, self._layouts = body, layouts(body.module)
        self.pointers: set[int] = set()
        """The variables that consist of cells, and all pointers into them."""
        self.at: dict[int, _Cell] = {}
        for variable in body.blocks[body.entry]:
            if variable.op == Op.VARIABLE:
                self._divide(variable.result)

    def _divide(self, variable: int) -> None:
        body = self._body
        offsets, pending, cells = {variable: 0}, [variable], {}
        while pending:
            pointer = pending.pop()
            for _, user in body.users[pointer]:
                op, operands, _, result = user
                if pointer in body.inputs(user)[1:]:
                    return
                if op in (Op.LOAD, Op.STORE):
                    if any(mask & Access.VOLATILE for mask in operands[1 + (op == Op.STORE) :][:1]):
                        return
                    pointee = body.type_of(pointer).operands[1]
                    cells[pointer] = _Cell(variable, offsets[pointer], pointee)
                elif (step := self._step(user)) is not None:
                    offsets[result] = offsets[pointer] + step
                    pending.append(result)
                else:
                    return
        ordered = sorted(set(cells.values()))
        if all(a.offset + self._size(a.type) <= b.offset for a, b in pairwise(ordered)):
            self.pointers.update(offsets)
            self.at |= cells

    def _size(self, type_id: int) -> int:
        return self._layouts[type_id].size if type_id in self._layouts else _HANDLE_BYTES

    def _step(self, instruction: Instruction) -> int | None:
        """Say how many bytes an instruction moves a pointer on, if that is constant."""
        body, (op, operands, _, result) = self._body, instruction
        if op in POINTER_CASTS and body.storage(result) is not None:
            return 0
        if op not in ACCESS_CHAINS:
            return None
        element, step = body.type_of(operands[0]).operands[1], 0
        for depth, value in enumerate(operands[1:]):
            index, container = body.module.integer(value), body.definitions[element]
            if index is None or index >> 31 or element not in self._layouts:
                return None
            if not depth and op in POINTER_CHAINS:
                step += index * self._size(element)
            elif container.op == Op.TYPE_STRUCT:
                step += lay_out_struct(body.module, container, self._layouts)[1][index]
                element = container.operands[index]
            else:
                element = container.operands[0]
                step += index * self._size(element)
        return step


def _promoted(body: Body, cells: _Cells) -> Body:
    """Give a cell a phi wherever it is live and ways meet. Most of those prove trivial."""
    reads: dict[int, set[_Cell]] = defaultdict(set)
    writes: dict[int, set[_Cell]] = defaultdict(set)
    for label, (op, operands, _, _) in body:
        if op in (Op.LOAD, Op.STORE) and (cell := cells.at.get(operands[0])):
            if op == Op.STORE:
                writes[label].add(cell)
            elif cell not in writes[label]:
                reads[label].add(cell)
    live = flow.live_on_entry(body.flow, reads, writes)

    builder = body.builder
    at_end: dict[int, dict[_Cell, int]] = {}
    joined: dict[int, dict[_Cell, int]] = {}
    loaded: dict[int, int] = {}
    blocks: Blocks = {}
    for label, block in body.blocks.items():
        match list(body.predecessors.get(label, ())):
            case []:
                held = {cell: builder.null(cell.type) for cell in sorted(live[label])}
            case [source]:
                held = {cell: at_end[source][cell] for cell in live[label]}
            case _:
                joined[label] = {cell: builder.new_id() for cell in sorted(live[label])}
                held = dict(joined[label])
        at_end[label], blocks[label] = held, []
        for instruction in block:
            op, operands, _, result = instruction
            if op == Op.LOAD and operands[0] in cells.at:
                loaded[result] = held[cells.at[operands[0]]]
            elif op == Op.STORE and operands[0] in cells.at:
                held[cells.at[operands[0]]] = loaded.get(operands[1], operands[1])
            elif result not in cells.pointers:
                blocks[label].append(instruction)
    for label, phis in joined.items():
        blocks[label][1:1] = (
            phi_of(((p, at_end[p][cell]) for p in body.predecessors[label]), cell.type, result)
            for cell, result in phis.items()
        )
    return _replacing(body, blocks, loaded)


def _without_trivial_phis(body: Body) -> Body:
    same: dict[int, int] = {}

    def final(value: int) -> int:
        while value in same:
            value = same[value]
        return value

    phis, changed = [each for _, each in body if each.op == Op.PHI], True
    while changed:
        changed = False
        for phi in phis:
            values = set(map(final, body.inputs(phi))) - {phi.result}
            if len(values) == 1 and phi.result not in same:
                same[phi.result], changed = values.pop(), True
    blocks = {k: [i for i in block if i.result not in same] for k, block in body.blocks.items()}
    return _replacing(body, blocks, {value: final(value) for value in same}) if same else body


def _replacing(body: Body, blocks: Blocks, names: dict[int, int]) -> Body:
    renamed = body.module.renamed
    return body.with_blocks({k: [renamed(i, names) for i in b] for k, b in blocks.items()})
