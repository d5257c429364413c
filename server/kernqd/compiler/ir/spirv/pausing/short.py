"""The form of a kernel that runs where `bounds` shows that its fuel will last: it never pauses.

The coroutine calls one copy. Its mere presence slows that copy, though: a CPU's driver keeps its
values over every barrier, and a GPU's gives it fewer lanes. So where one bound holds for a whole
launch, another copy is an entry point, to which the host turns once the first has been called.
"""

from __future__ import annotations

from kernqd.compiler.ir.spirv.demands import uses_sub_groups
from kernqd.compiler.ir.spirv.module import EntryPoint, Function, Instruction
from kernqd.compiler.ir.spirv.opcodes import EXECUTION_MODES, GROUP_ARITHMETIC, Control, Op
from kernqd.compiler.ir.spirv.pausing.body import Body, Decorations
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds
from kernqd.compiler.ir.spirv.pausing.plan import Plan
from kernqd.compiler.ir.spirv.pausing.strides import with_common_turns
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.protocol.pausing import SHORT_SUFFIX


class ShortForm:
    def __init__(
        self, original: Function, body: Body, values: Values, plan: Plan, bounds: Bounds
    ) -> None:
        quicker = with_common_turns(body, values, plan, bounds)
        self._function = quicker.function if quicker else original
        self._module, self._builder = (quicker or body).module, body.builder
        self._decorations = Decorations(self._module, self._builder)
        # The two entry points may get different numbers of lanes, which a group's sums go by too.
        sees_lanes = uses_sub_groups(body.module) or any(i.op in GROUP_ARITHMETIC for _, i in body)
        self.suits_whole_launches = bounds.are_launch_wide and not sees_lanes

    def copy(self, control: Control) -> Function:
        """Return it as a function with names of its own."""
        function, new_id = self._function, self._builder.new_id
        _, (_, type_id), void, _ = function.header
        own = (each.result for each in (*function.parameters, *function.body) if each.result)
        names = {value: new_id() for value in own}
        return Function(
            Instruction(Op.FUNCTION, (control, type_id), void, new_id()),
            self._decorations.renamed(function.parameters, names),
            self._decorations.renamed(function.body, names),
        )

    def entry_point_beside(self, kernel: EntryPoint) -> Function:
        """Return a copy that has been declared as an entry point, with all the kernel's modes."""
        result = (function := self.copy(Control.NONE)).header.result
        self._decorations.copy(kernel.function, result)
        for op, operands, _, _ in self._module.preamble:
            if op in EXECUTION_MODES and operands[0] == kernel.function:
                self._builder.add(op, result, *operands[1:])
        entry = kernel._replace(function=result, symbol=kernel.symbol + SHORT_SUFFIX)
        self._builder.preamble.append(entry.encode())
        return function
