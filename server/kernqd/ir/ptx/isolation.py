"""Cuts a module down to some of its kernels, and tells when they must stay together."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from kernqd.ir.ptx.graph import Graph
from kernqd.ir.ptx.syntax import Declaration, Function, Item, Module, names_in

# PTX does not mark a variable as constant. These are the names that compilers give to string
# literals, to the initial values of local arrays, and to the maths library's tables.
_LITERAL = re.compile(r"\$str(\$\d+)?|_\$_str\w*|__unnamed_\d+|__const[_$][\w$]*|__cudart_\w+")


def has_state(module: Module) -> bool:
    graph = Graph(module)
    used = graph.reach(kernel.name for kernel in module.kernels())
    # One kernel may leave a function's address in a buffer for another to call, as an object
    # with virtual functions does. The address holds only within one loaded module.
    return not used.isdisjoint(graph.pointed_to) or any(
        name in used and declaration.space in (".global", ".const") and not _LITERAL.fullmatch(name)
        for name, declaration in graph.variables.items()
    )


def isolate(module: Module, symbols: Collection[str]) -> Module:
    return replace(module, items=tuple(_items_for(module, Graph(module).reach(symbols))))


def _items_for(module: Module, kept: set[str]) -> Iterator[Item]:
    for item in module.items:
        if isinstance(item, Function):
            if item.name in kept:
                yield item
        elif isinstance(item, Declaration):
            if any(variable.name in kept for variable in item.variables):
                yield item
        elif item.tokens[0] == ".alias":
            if kept.issuperset(names_in(item.tokens)):
                yield item
        elif item.tokens[0] == ".target":
            # DWARF refers to labels in every function, so it goes, and with it the claim to it.
            targets = ",".join(name for name in names_in(item.tokens) if name != "debug")
            yield replace(item, tokens=(".target", targets))
        elif item.tokens[0] != ".section" or item.tokens[1] == ".debug_str":  # `.loc` needs it
            yield item
