"""Finds the function that swells a kernel once every call is inlined, as drivers do."""

from __future__ import annotations

from functools import cached_property
from graphlib import TopologicalSorter

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.module import EntryPoint, Module
from kernqd.compiler.ir.spirv.opcodes import Op

_SWOLLEN = 50_000  # instructions
_MOST = 1 << 62  # which keeps a size within 64 bits


class Inlining:
    def __init__(self, module: Module) -> None:
        self._module = module

    def culprit(self, entry: EntryPoint) -> tuple[str, int] | None:
        """Return the outermost callee that is not large through just one call, and its size."""
        sizes = self._sizes
        function = self._largest_callee(entry.function)
        if self._name(function) == entry.symbol:  # The entry point only wraps the kernel.
            function = self._largest_callee(function)
        while 2 * sizes[callee := self._largest_callee(function)] > sizes[function]:
            function = callee
        name = self._name(function)
        return (name, sizes[function]) if name and sizes[function] >= _SWOLLEN else None

    def _name(self, function: int) -> str | None:
        return self._module.names.get(function) or self._module.linkage_names.get(function)

    def _largest_callee(self, function: int) -> int:
        return max(self._calls.get(function, ()), key=self._sizes.__getitem__, default=0)

    @cached_property
    def _calls(self) -> dict[int, list[int]]:
        """What each function calls, as often as it does, but for recursion."""
        functions = self._module.functions
        inlined = functions.keys() - flow.cyclic(graph.call_graph(self._module))
        return {
            id: [
                i.operands[0]
                for i in f.body
                if i.op == Op.FUNCTION_CALL and i.operands[0] in inlined
            ]
            for id, f in functions.items()
        }

    @cached_property
    def _sizes(self) -> dict[int, int]:
        sizes = {0: 0}
        for id in TopologicalSorter(self._calls).static_order():
            own = len(self._module.functions[id].body)
            sizes[id] = min(own + sum(sizes[callee] for callee in self._calls[id]), _MOST)
        return sizes
