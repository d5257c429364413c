"""Makes the addresses of buffers virtual. See `kernqd.ir.addresses` and docs/virtual-memory.md.

Every function gets the table, so that calls through pointers still match what they call. Kernels
take it last, and the others first, since their last parameter may be of unstated length.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.ir import UntranslatableError
from kernqd.ir.ptx.graph import Graph
from kernqd.ir.ptx.pointers import Pointers
from kernqd.ir.ptx.reader import read_parameter
from kernqd.ir.ptx.syntax import Directive, Function, Item, Module
from kernqd.ir.ptx.virtual.functions import Rewriter
from kernqd.ir.ptx.virtual.plan import Plan
from kernqd.ir.ptx.virtual.table import PARAMETER, V
from kernqd.ir.ptx.writer import write


def make_virtual(module: Module) -> Module:
    directives = [item.tokens for item in module.items if isinstance(item, Directive)]
    if (".address_size", "64") not in directives:
        raise UntranslatableError("addresses of 32 bits")
    if V.encode() in write(module):
        raise UntranslatableError(f"a name with the reserved prefix '{V}'")
    graph = Graph(module)
    pointers = Pointers(graph)
    external = {name for name, function in graph.functions.items() if function.body is None}
    added = read_parameter(PARAMETER)

    def rewritten(item: Item) -> Item:
        if not isinstance(item, Function) or item.name in external:
            return item
        parameters = (*item.parameters, added) if item.is_kernel else (added, *item.parameters)
        if item.body is None:
            return replace(item, parameters=parameters)
        body = Rewriter(item, Plan(graph, pointers, item), external).rewrite()
        return replace(item, parameters=parameters, body=body)

    return replace(module, items=tuple(map(rewritten, module.items)))
