"""Tells which values can be computed again after a pause, and what each pointer is an offset from.

To compute a value again is better than to save it. The driver then still sees that an index is the
same in all work-items, or counts up from one to the next, and no address has to be kept.
"""

from __future__ import annotations

from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.names import INSTRUCTIONS, OPENCL_STD
from kernqd.compiler.ir.spirv.opcodes import ACCESS_CHAINS, POINTER_CASTS, Decoration, Op, Storage
from kernqd.compiler.ir.spirv.pausing.body import Body, incoming, phi_of
from kernqd.compiler.ir.spirv.pausing.calls import Calls
from kernqd.compiler.ir.spirv.virtual.table import TABLE_NAME

UNKNOWN = 0
"""Stands for the root of a pointer that was found in memory, or made of a number."""

_MAX_RECOMPUTED = 64  # instructions for one value

# None of these can trap, even on the values of a work-item that has stopped elsewhere.
_CHEAP_NAMES = """UConvert SConvert ConvertPtrToU ConvertUToPtr CompositeExtract CompositeConstruct
    VectorExtractDynamic SNegate IAdd ISub IMul Select Not BitwiseAnd BitwiseOr BitwiseXor
    ShiftLeftLogical ShiftRightLogical ShiftRightArithmetic"""
_CHEAP = frozenset().union(
    ACCESS_CHAINS,
    POINTER_CASTS,
    range(Op.LOGICAL_EQUAL, Op.S_LESS_THAN_EQUAL + 1),
    (op for op, name in INSTRUCTIONS.items() if name in _CHEAP_NAMES.split()),
)
_DIVISIONS = (Op.U_DIV, Op.S_DIV, Op.U_MOD)
_GROWING = frozenset(
    {Op.U_CONVERT, Op.S_CONVERT, Op.I_ADD, Op.I_MUL, Op.SELECT, Op.COPY_OBJECT}
    | {Op.COMPOSITE_EXTRACT, Op.COMPOSITE_CONSTRUCT}
)
_CHEAP_MATHS = frozenset(key for key, name in OPENCL_STD.items() if name.endswith("24"))


class Values:
    def __init__(self, body: Body, calls: Calls) -> None:
        self._body, self._calls = body, calls
        parameters = [each.result for each in body.function.parameters]
        self.table = next((p for p in parameters if body.module.names.get(p) == TABLE_NAME), None)
        self.recomputed: set[int] = set()
        self._fixed: set[int] = set()
        """Those among them that follow from parameters and ids alone."""
        self._find_recomputed()
        self._roots: dict[int, frozenset[int]] = {}
        self._find_roots()

    def is_fixed(self, value: int) -> bool:
        return value in self._fixed or not self.is_computed(value)

    def is_computed(self, value: int) -> bool:
        """Tell a result in the kernel from a parameter, a constant or a variable's address."""
        return value in self._body.home and self._body.definitions[value].op != Op.VARIABLE

    def roots(self, pointer: int) -> frozenset[int]:
        """Return the fixed pointers from which this one may have been reached."""
        pointer = self.base(pointer)
        if pointer in self._roots:
            return self._roots[pointer]
        if self._body.definitions[pointer].op == Op.UNDEF:
            return frozenset()
        return frozenset({pointer if self.is_fixed(pointer) else UNKNOWN})

    def base(self, pointer: int) -> int:
        """Go back through casts and indexing."""
        while True:
            op, operands, _, _ = self._body.definitions[pointer]
            if op == Op.SPEC_CONSTANT_OP:
                op, operands = operands[0], operands[1:]
            is_step = op in ACCESS_CHAINS or op in POINTER_CASTS
            if not is_step or self._body.storage(operands[0]) is None:
                return pointer
            pointer = operands[0]

    def distances(self) -> set[int]:
        """Find the differences between two pointers into one array, which a pause leaves alone."""
        body, found = self._body, set()
        for _, (op, operands, _, result) in body:
            if op != Op.I_SUB:
                continue
            sides = [body.definitions[each] for each in operands]
            if all(side.op == Op.CONVERT_PTR_TO_U for side in sides):
                ends, starts = (self.roots(side.operands[0]) for side in sides)
                if ends == starts and len(ends) == 1 and UNKNOWN not in ends:
                    found.add(result)
        return found

    def stays_in_range(self, counter: int, start: int) -> bool:
        """Tell whether a counter that may not overflow begins at an id, and so not below zero."""
        body = self._body
        steps = (value for value in body.inputs(body.definitions[counter]) if value != start)
        if not all(body.module.decorations(step, Decoration.NO_SIGNED_WRAP) for step in steps):
            return False
        return self.is_from_ids(start)

    def is_from_ids(self, start: int) -> bool:
        """Tell whether a value is made of ids and small numbers, by sums and products."""
        body = self._body
        pending, slice_place = [start], body.function.parameters[-2].result
        while pending:
            op, operands, _, value = body.definitions[pending.pop()]
            if op == Op.LOAD and body.storage(self.base(operands[0])) == Storage.INPUT:
                continue
            if op in _GROWING and self.is_fixed(value):
                pending += body.inputs(body.definitions[value])[op == Op.SELECT :]
            elif value != slice_place and not _is_small(body.module.integer(value)):
                return False
        return True

    def is_constant_struct(self, root: int) -> bool:
        return self._calls.is_by_value(root) and not self._calls.is_written(root)

    def with_tags(self) -> tuple[Body, dict[int, int]]:
        """Add a *tag* beside each phi or choice that has several roots: the id of the present one.

        Returns the new body, and the tag of each such pointer.
        """
        body, builder = self._body, self._body.builder
        mixed = [p for p, roots in self._roots.items() if len(roots) > 1 and UNKNOWN not in roots]
        tags, tag_type = {pointer: builder.new_id() for pointer in mixed}, builder.integer_type(32)

        def tag_of(pointer: int) -> int:
            only = min(self.roots(pointer), default=0)
            return tags.get(self.base(pointer)) or builder.integer(32, only)

        def tagged(instruction: Instruction) -> list[Instruction]:
            op, operands, _, result = instruction
            if result not in tags:
                return [instruction]
            if op == Op.SELECT:
                choice = (operands[0], *map(tag_of, operands[1:]))
                return [instruction, Instruction(op, choice, tag_type, tags[result])]
            sources = ((label, tag_of(value)) for label, value in incoming(instruction).items())
            return [instruction, phi_of(sources, tag_type, tags[result])]

        blocks = {k: [new for i in block for new in tagged(i)] for k, block in body.blocks.items()}
        return body.with_blocks(blocks) if tags else body, tags

    def _find_recomputed(self) -> None:
        sizes: dict[int, int] = {}
        addresses: set[int] = set()  # numbers that may change during a pause
        for _, instruction in self._body:
            op, operands, _, result = instruction
            is_cheap = op in _CHEAP or (op == Op.EXT_INST and operands[1] in _CHEAP_MATHS)
            is_cheap |= op in _DIVISIONS and self._is_positive(operands[1])
            if not (is_cheap or op == Op.UNDEF or (op == Op.LOAD and self._is_steady(instruction))):
                continue
            inputs = self._body.inputs(instruction)
            reads_table = op == Op.LOAD and self.base(operands[0]) == self.table
            if reads_table or op == Op.CONVERT_PTR_TO_U or addresses.intersection(inputs):
                addresses.add(result)
            is_fixed = all(map(self.is_fixed, inputs))
            size = 1 + sum(sizes.get(each, 0) for each in inputs)
            if size <= _MAX_RECOMPUTED or result in addresses:
                self.recomputed.add(result)
                self._fixed.update([result] * is_fixed)
                sizes[result] = 0 if is_fixed and size < _MAX_RECOMPUTED // 2 else size

    def _is_positive(self, divisor: int) -> bool:
        number = self._body.module.integer(divisor)
        return number is not None and 0 < number < 1 << self._body.type_of(divisor).operands[0] - 1

    def _is_steady(self, load: Instruction) -> bool:
        """Tell whether a load is of an id, of a parameter, or of the table of virtual addresses."""
        body, pointer = self._body, load.operands[0]
        root = self.base(pointer)
        if root == self.table:
            return body.type_of(load.result).operands[0] == 64  # and so not of its alarm
        if body.storage(root) == Storage.INPUT:
            return self.is_fixed(pointer)
        while pointer != root:  # An index could be out of bounds where the load was not meant.
            pointer, *indices = body.inputs(body.definitions[pointer])
            if None in map(body.module.integer, indices):
                return False
        return self.is_constant_struct(root)

    def _find_roots(self) -> None:
        body = self._body
        choices = {
            i.result: body.inputs(i)[i.op == Op.SELECT :]
            for _, i in body
            if i.op in (Op.PHI, Op.SELECT) and body.storage(i.result) is not None
        }
        self._roots = dict.fromkeys(choices, frozenset())
        changed = True
        while changed:
            changed = False
            for pointer, sources in choices.items():
                roots = frozenset().union(*map(self.roots, sources))
                changed |= roots != self._roots[pointer]
                self._roots[pointer] = roots


def _is_small(number: int | None) -> bool:
    return number is not None and number < 1 << 16
