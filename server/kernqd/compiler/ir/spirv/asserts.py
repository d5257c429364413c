"""Leaves SYCL's `assert` to the driver.

icpx links in a stand-in that only sets a flag, and counts on Intel's drivers to replace it by name.
With any other, a failed `assert` would go unnoticed.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir.spirv.module import Instruction, Module, encode_string
from kernqd.compiler.ir.spirv.opcodes import ANNOTATIONS, Capability, Decoration, Linkage, Op

ASSERT_FAIL = "__devicelib_assert_fail"
"""What SYCL's `assert` calls."""


def without_stand_in(module: Module) -> Module:
    names = module.names | module.linkage_names
    defined = (key for key, function in module.functions.items() if function.body)
    if not (key := next((key for key in defined if names.get(key) == ASSERT_FAIL), 0)):
        return module
    gone = {instruction.result for instruction in module.functions[key].body}
    linkage = (key, Decoration.LINKAGE_ATTRIBUTES)
    preamble = [
        i
        for i in module.preamble
        if not (i.op in ANNOTATIONS and (i.operands[0] in gone or i.operands[:2] == linkage))
    ]
    preamble += [
        Instruction(Op.CAPABILITY, (Capability.LINKAGE,)),
        Instruction(Op.DECORATE, (*linkage, *encode_string(ASSERT_FAIL), Linkage.IMPORT)),
    ]
    others = {other: function for other, function in module.functions.items() if other != key}
    functions = {key: replace(module.functions[key], body=())} | others  # Imports come first.
    return replace(module, preamble=list(dict.fromkeys(preamble)), functions=functions)
