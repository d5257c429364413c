"""What a module asks of a driver that not every driver can give."""

from __future__ import annotations

from typing import NamedTuple

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.module import Module
from kernqd.compiler.ir.spirv.opcodes import COLLECTIVES, SUB_GROUP_BUILT_INS, Mode, Op, Scope


class Demands(NamedTuple):
    sub_group_sizes: dict[str, int]  # of the kernels that require one, by symbol
    uses_sub_groups: bool
    recursive: list[str]  # the functions that call themselves, directly or not; "" if nameless
    private_bytes: int  # the most that one function's variables take


def demands(module: Module) -> Demands:
    required = {
        mode.operands[0]: mode.operands[2]
        for mode in module.declared(Op.EXECUTION_MODE)
        if mode.operands[1] == Mode.SUBGROUP_SIZE and len(mode.operands) > 2
    }
    names = module.names | module.linkage_names
    return Demands(
        {e.symbol: required[e.function] for e in module.entry_points if e.function in required},
        uses_sub_groups(module),
        sorted(names.get(key, "") for key in flow.cyclic(graph.call_graph(module))),
        max(frame_sizes(module).values(), default=0),
    )


def uses_sub_groups(module: Module) -> bool:
    return not SUB_GROUP_BUILT_INS.isdisjoint(built_in_variables(module).values()) or any(
        (op in COLLECTIVES and module.integer(operands[0]) != Scope.WORKGROUP)
        or (op == Op.EXECUTION_MODE and operands[1] == Mode.SUBGROUP_SIZE)
        for op, operands, _, _ in module
    )


def frame_sizes(module: Module) -> dict[int, int]:
    """Give the bytes of each function's own variables."""
    sizes = {type_id: layout.size for type_id, layout in layouts(module).items()}
    return {
        key: sum(
            sizes.get(module.definitions[variable.type].operands[-1], 0)
            for variable in function.body
            if variable.op == Op.VARIABLE and module.type_of(variable.result).op == Op.TYPE_POINTER
        )
        for key, function in module.functions.items()
    }
