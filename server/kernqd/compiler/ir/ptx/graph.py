"""Which functions and module-level variables refer to which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from kernq.errors import Error, Reason
from kernqd.compiler.ir.ptx.syntax import (
    Declaration,
    Directive,
    Function,
    Instruction,
    Module,
    Statement,
    is_name,
    names_in,
)

ANY_POINTED_TO = "*"
"""Stands for the target of an indirect call: any function whose address is taken anywhere."""

# A walk is linear, but there is one for each kernel. Real programs stay far below this total.
_MAX_STEPS = 5_000_000


class Graph:
    """A name counts as a reference even where a local one hides it, which errs on the safe side."""

    def __init__(self, module: Module) -> None:
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Declaration] = {}
        self.pointed_to: set[str] = set()  # functions that are named other than in a direct call
        self._steps = 0
        for item in module.items:
            if isinstance(item, Function):
                if item.body is not None or item.name not in self.functions:
                    self.functions[item.name] = item
            elif isinstance(item, Declaration):
                self.variables.update((variable.name, item) for variable in item.variables)

        self._edges: dict[str, set[str]] = defaultdict(set)
        for item in module.items:
            if isinstance(item, Function):
                for statement in item.body or ():
                    self._scan(item.name, statement)
            elif isinstance(item, Declaration):
                # Variables that are declared together can only be kept or dropped together.
                for variable, following in pairwise((*item.variables, item.variables[0])):
                    self._refer(variable.name, names_in(variable.initializer))
                    if following is not variable:
                        self._refer(variable.name, [following.name])
            elif item.tokens[0] == ".alias" and (names := list(names_in(item.tokens))):
                self._edges[names[0]].update(names[1:])
        self._edges[ANY_POINTED_TO] = self.pointed_to

        self._referrers: dict[str, set[str]] = defaultdict(set)
        for source, targets in self._edges.items():
            for target in targets:
                self._referrers[target].add(source)

    def reach(self, roots: Iterable[str]) -> set[str]:
        """Return `roots` and all that they refer to, at any remove."""
        return self._walk(roots, self._edges)

    def reaching(self, targets: Iterable[str]) -> set[str]:
        """Return `targets` and all that refers to them, at any remove."""
        return self._walk(targets, self._referrers)

    def recursive(self) -> set[str]:
        """Return all that lies on a cycle or leads to one."""
        waiting = {name: len(targets) for name, targets in self._edges.items() if targets}
        leaves = [name for name in self._referrers if name not in waiting]
        while leaves:
            for referrer in self._referrers.get(leaves.pop(), ()):
                waiting[referrer] -= 1
                if not waiting[referrer]:
                    leaves.append(referrer)
        return {name for name, count in waiting.items() if count}

    def is_cyclic(self, name: str) -> bool:
        return name in self.reach(self._edges.get(name, ()))

    def _scan(self, owner: str, statement: Statement) -> None:
        if isinstance(statement, Instruction):
            names = list(statement.names())
            if statement.operation == "call":
                # Results and arguments are in parentheses. An indirect call names a register
                # and then a prototype or a list of targets.
                bare = [operand[0] for operand in statement.operands if is_name(operand[0])]
                if len(bare) == 1 and bare[0] in self.functions:
                    self._edges[owner].add(bare[0])
                    names = [name for name in names if name != bare[0]]
                else:
                    self._edges[owner].add(ANY_POINTED_TO)
            self._refer(owner, names)
        elif isinstance(statement, Declaration):
            for variable in statement.variables:
                self._refer(owner, names_in(variable.initializer))
        elif isinstance(statement, Directive) and statement.tokens[0] == ".calltargets":
            self._refer(owner, names_in(statement.tokens))

    def _refer(self, owner: str, names: Iterable[str]) -> None:
        for name in names:
            if name in self.functions:
                self.pointed_to.add(name)
            elif name not in self.variables:
                continue
            self._edges[owner].add(name)

    def _walk(self, roots: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
        seen = set(roots)
        pending = list(seen)
        while pending:
            neighbours = edges.get(pending.pop(), set())
            self._steps += len(neighbours)
            fresh = neighbours - seen
            seen |= fresh
            pending += fresh
        if self._steps > _MAX_STEPS:
            problem = "Too many kernels share too many functions. Send them as several programs."
            raise Error(Reason.COMPILE_FAILED, problem, log=problem)
        return seen
