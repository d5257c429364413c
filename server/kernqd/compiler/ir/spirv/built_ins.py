"""Finds the variables through which a kernel learns its ids and sizes, and where it reads them."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.module import Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESS_CHAINS,
    ANNOTATIONS,
    POINTER_CASTS,
    POINTER_CHAINS,
    BuiltIn,
    Decoration,
    Op,
)

LINKAGE_PREFIX = "__spirv_BuiltIn"
UNKNOWN = -1

_LANE_BYTES = 8


def built_in_variables(module: Module) -> dict[int, int]:
    """Map each such variable to its built-in. Drivers go by the decoration or by the name."""
    found: dict[int, int] = {}
    for variable in module.declared(Op.VARIABLE):
        name = module.linkage_names.get(variable.result) or module.names.get(variable.result, "")
        if decorated := module.literals(variable.result, Decoration.BUILT_IN):
            found[variable.result] = decorated[0]
        elif name.startswith(LINKAGE_PREFIX):
            found[variable.result] = BuiltIn.__members__.get(name[len(LINKAGE_PREFIX) :], UNKNOWN)
    return found


def is_size(module: Module, type_id: int) -> bool:
    declared = module.definitions[type_id]
    return declared.op == Op.TYPE_INT and declared.operands[0] == 64


def is_triple(module: Module, type_id: int) -> bool:
    op, operands, _, _ = module.definitions[type_id]
    return op == Op.TYPE_VECTOR and operands[1] == 3 and is_size(module, operands[0])


class Place(NamedTuple):
    """Where a pointer points, within a built-in."""

    built_in: BuiltIn
    offset: int = 0  # in bytes
    plus_lanes: int = 0  # the id of a number of lanes to add, if there is one

    @property
    def lane(self) -> int:
        return self.offset // _LANE_BYTES


class Reads:
    """Every pointer into some built-ins. Raises unless all that is done with them is to load.

    Clang loads a built-in whole, while numba-dpex and SYCL compilers cast and index its address.
    """

    def __init__(self, module: Module, built_ins: Collection[BuiltIn]) -> None:
        self._module = module
        self._layouts = layouts(module)
        self.places = {
            variable: Place(BuiltIn(built_in))
            for variable, built_in in built_in_variables(module).items()
            if built_in in built_ins
        }
        for instruction in module:  # in this order a pointer's source comes before it
            self._follow(instruction)
        for instruction in module:
            self._check(instruction)

    def loaded_by(self, instruction: Instruction) -> Place | None:
        return self.places.get(instruction.operands[0]) if instruction.op == Op.LOAD else None

    def _follow(self, instruction: Instruction) -> None:
        op, operands, type_id, result = instruction
        if op == Op.SPEC_CONSTANT_OP:
            op, operands = operands[0], operands[1:]
        if (
            (op in ACCESS_CHAINS or op in POINTER_CASTS)
            and operands[0] in self.places
            and self._module.definitions[type_id].op == Op.TYPE_POINTER
        ):
            place = self.places[operands[0]]
            self.places[result] = self._index(place, op, operands) if op in ACCESS_CHAINS else place

    def _index(self, place: Place, op: int, operands: tuple[int, ...]) -> Place:
        element = self._module.type_of(operands[0]).operands[1]
        for depth, index in enumerate(operands[1:]):
            if depth or op not in POINTER_CHAINS:
                container = self._module.definitions[element]
                if container.op not in (Op.TYPE_VECTOR, Op.TYPE_ARRAY):
                    raise _refusal(place, "indexes it as another type")
                element = container.operands[0]
            stride = self._layouts[element].size if element in self._layouts else 0
            constant = self._module.integer(index)
            if stride and constant is not None:
                place = place._replace(offset=place.offset + constant * stride)
            elif stride == _LANE_BYTES and not place.plus_lanes:
                place = place._replace(plus_lanes=index)
            else:
                raise _refusal(place, "computes an address inside it")
        return place

    def _check(self, instruction: Instruction) -> None:
        if instruction.op in ANNOTATIONS or instruction.op == Op.ENTRY_POINT:
            return
        references = self._module.references(instruction)
        place = self.loaded_by(instruction)
        if place and not self._is_whole_lanes(place, instruction.type):
            raise _refusal(place, "reads it as another type")
        if place or (instruction.result in self.places and instruction.op != Op.VARIABLE):
            del references[0]  # the pointer that is loaded, cast or indexed
        for reference in references:
            if reference in self.places:
                raise _refusal(self.places[reference], "passes its address around")

    def _is_whole_lanes(self, place: Place, type_id: int) -> bool:
        at_start = not place.offset and not place.plus_lanes
        if place.built_in == BuiltIn.GlobalLinearId:
            return at_start and is_size(self._module, type_id)
        if is_size(self._module, type_id):
            return place.offset in ((0,) if place.plus_lanes else (0, _LANE_BYTES, 2 * _LANE_BYTES))
        return at_start and is_triple(self._module, type_id)


def _refusal(place: Place, misuse: str) -> UntranslatableError:
    return UntranslatableError(f"it uses the built-in {place.built_in.name} and {misuse}")
