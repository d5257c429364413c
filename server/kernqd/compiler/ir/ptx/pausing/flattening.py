"""Makes one scope of a function, with chosen helpers inlined."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.ptx.accesses import Call
from kernqd.compiler.ir.ptx.reader import read_statements
from kernqd.compiler.ir.ptx.syntax import (
    Declaration,
    Directive,
    Function,
    Instruction,
    Label,
    Statement,
    Tokens,
    Variable,
    is_name,
    names_in,
)
from kernqd.protocol.ptx_slice import PREFIX as K

_MAX_STATEMENTS = 200_000
_OPEN, _CLOSE = ("{",), ("}",)


@dataclass(frozen=True, slots=True)
class Memory:
    """A variable in local or shared memory."""

    name: str
    size: int
    alignment: int


@dataclass(slots=True)
class _Scope:
    suffix: str  # which makes its names unique
    names: dict[str, str] = field(default_factory=dict)
    numbered: dict[str, str] = field(default_factory=dict)  # the type of each `%r<3>`, by its stem


class Flat:
    def __init__(
        self, function: Function, functions: Mapping[str, Function], inlined: Collection[str] = ()
    ) -> None:
        self.statements: list[Statement] = []
        self.registers: dict[str, str] = {}
        """The type of each, as it is declared: ".f32", or ".v2 .f32"."""
        self.local: dict[str, Memory] = {}
        self.shared: dict[str, Memory] = {}
        self._functions, self._inlined = functions, inlined
        self._passed: dict[str, Memory] = {}  # the `.param` variables of calls
        self._scopes = 0
        self._copy(function, _Scope(""), after="")
        self.statements = list(self._with_local_arguments())

    def declarations(self) -> list[Statement]:
        text = "".join(f".reg {type_} {name};" for name, type_ in self.registers.items())
        for space, variables in ((".local", self.local), (".shared", self.shared)):
            for name, size, alignment in (
                (v.name, v.size, v.alignment) for v in variables.values()
            ):
                text += f"{space} .align {alignment} .b8 {name}[{size}];"
        return read_statements(text)

    def _copy(self, function: Function, outermost: _Scope, after: str) -> None:
        """`after` is the label that a helper returns to."""
        body, scopes = function.body or (), [outermost]
        labels, owner = _labels_by_scope(body), f"_{list(self._functions).index(function.name)}"
        outermost.names |= {name: _unique(name, outermost.suffix) for name in labels[-1]}
        for position, statement in enumerate(body):
            match statement:
                case Directive(tokens) if tokens == _OPEN:
                    scopes.append(scope := self._new_scope())
                    scope.names = {name: _unique(name, scope.suffix) for name in labels[position]}
                case Directive(tokens) if tokens == _CLOSE:
                    scopes.pop()
                case Directive(tokens) if tokens[0] == ".loc":
                    self.statements += [statement] * (not after)
                case Directive(tokens):
                    self.statements.append(replace(statement, tokens=self._rename(tokens, scopes)))
                case Declaration():
                    # All the copies of a helper have the same arrays, as no two run at once.
                    shared = f"{owner}_{position}" if after else scopes[-1].suffix
                    self._declare(statement, scopes[-1], shared)
                case Label(name):
                    self.statements.append(Label(self._rename((name,), scopes)[0]))
                case Instruction(operation, _, operands, guard):
                    operands = tuple(self._rename(each, scopes) for each in operands)
                    statement = replace(
                        statement, operands=operands, guard=self._rename(guard, scopes)
                    )
                    if after and operation == "ret":
                        statement = Instruction("bra", (), ((after,),), statement.guard)
                    self._add(statement)
        if len(self.statements) > _MAX_STATEMENTS:
            raise UntranslatableError("it is too large with the functions that loop inlined")

    def _add(self, instruction: Instruction) -> None:
        if instruction.operation == "call":
            call = Call.of(instruction)
            if (name := instruction.operands[call.position][0]) in self._inlined:
                self._inline(self._functions[name], call, instruction.guard)
                return
        self.statements.append(instruction)

    def _inline(self, helper: Function, call: Call, guard: Tokens) -> None:
        scope = self._new_scope()
        after = f"{K}after{scope.suffix}"
        if guard:
            self.statements += read_statements(
                f"@{'!' * ('!' not in guard)}{guard[-1]} bra {after}_all;"
            )
        arguments = zip(helper.parameters, call.arguments, strict=False)
        results = zip(helper.results, call.results, strict=False)
        taken = "".join(self._bind(*pair, scope)[0] for pair in arguments)
        given = "".join(self._bind(*pair, scope)[1] for pair in results)
        self.statements += read_statements(taken)
        self._copy(helper, scope, after)
        self.statements += read_statements(f"{after}: {given} {after}_all:")

    def _bind(self, formal: Declaration, passed: Tokens, scope: _Scope) -> tuple[str, str]:
        """Return the code that passes a value in, and the code that passes one out."""
        variable, actual, type_ = formal.variables[0], " ".join(passed), formal.type
        name = scope.names[variable.name] = _unique(variable.name, scope.suffix)
        if memory := self._passed.get(actual):
            self._add_local(memory)
        if formal.space == ".reg":
            self.registers[name] = type_
            if memory:
                return (
                    f"ld.local{type_} {name}, [{actual}];",
                    f"st.local{type_} [{actual}], {name};",
                )
            return f"mov{type_} {name}, {actual};", f"mov{type_} {actual}, {name};"
        if memory:
            scope.names[variable.name] = actual
            return "", ""
        self._add_local(Memory(name, variable.size, formal.alignment))
        return f"st.local{type_} [{name}], {actual};", f"ld.local{type_} {actual}, [{name}];"

    def _declare(self, declaration: Declaration, scope: _Scope, array_suffix: str) -> None:
        space = declaration.space
        for variable in declaration.variables:
            suffix = array_suffix if space in (".local", ".shared") else scope.suffix
            name = _unique(variable.name, suffix)
            memory = Memory(name, variable.size, declaration.alignment)
            if space == ".reg" and _is_numbered(declaration, variable):
                scope.numbered[variable.name] = _type_of(declaration)
                continue
            if space in (".local", ".shared") and (variable.initializer or not variable.size):
                raise UntranslatableError(f"of the way that it declares '{variable.name}'")
            scope.names[variable.name] = name
            if space == ".reg":
                self.registers[name] = _type_of(declaration)
            elif space == ".local":
                self._add_local(memory)
            elif space == ".shared":
                self.shared[name] = memory
            elif space == ".param":
                self._passed[name] = memory
            elif suffix:
                raise UntranslatableError(f"a function declares the variable '{variable.name}'")
        if space not in (".reg", ".local", ".shared"):
            tokens = self._rename(declaration.tokens, [scope])
            variables = (
                replace(each, name=scope.names[each.name]) for each in declaration.variables
            )
            self.statements.append(replace(declaration, tokens=tokens, variables=tuple(variables)))

    def _add_local(self, memory: Memory) -> None:
        """It is saved in whole words."""
        size, alignment = memory.size + -memory.size % 4, max(memory.alignment, 4)
        self.local[memory.name] = Memory(memory.name, size, alignment)

    def _with_local_arguments(self) -> Iterator[Statement]:
        """What was passed to an inlined helper lies in local memory."""
        for statement in self.statements:
            match statement:
                case Declaration(variables=(variable,)) if variable.name in self.local:
                    continue
                case Instruction("ld" | "st", modifiers, operands) if any(
                    name in self.local
                    for each in operands
                    if each[0] == "["
                    for name in names_in(each)
                ):
                    spaces = (".local" if each.startswith(".param") else each for each in modifiers)
                    statement = replace(statement, modifiers=tuple(spaces))
            yield statement

    def _new_scope(self) -> _Scope:
        self._scopes += 1
        return _Scope(f"_{self._scopes}")

    def _rename(self, tokens: Tokens, scopes: Sequence[_Scope]) -> Tokens:
        return tuple(self._find(token, scopes) if is_name(token) else token for token in tokens)

    def _find(self, token: str, scopes: Sequence[_Scope]) -> str:
        name, dot, component = token.partition(".")
        for scope in reversed(scopes):
            stems = (name[:end] for end in range(len(name.rstrip("0123456789")), len(name)))
            if name not in scope.names and (stem := next(filter(scope.numbered.get, stems), None)):
                scope.names[name] = _unique(name, scope.suffix)
                self.registers[scope.names[name]] = scope.numbered[stem]
            if name in scope.names:
                return scope.names[name] + dot + component
        return token


def _unique(name: str, suffix: str) -> str:
    """The outermost names stay, since debugging information refers to them."""
    return f"{K}{suffix}_{name.replace('%', '$')}" if suffix else name


def _type_of(declaration: Declaration) -> str:
    return (
        f".v{declaration.lanes} {declaration.type}" if declaration.lanes > 1 else declaration.type
    )


def _is_numbered(declaration: Declaration, variable: Variable) -> bool:
    return declaration.tokens[declaration.tokens.index(variable.name) + 1 :][:1] == ("<",)


def _labels_by_scope(body: Sequence[Statement]) -> dict[int, list[str]]:
    """A label can be named before it is met. A scope goes by the position of its brace, or -1."""
    labels: dict[int, list[str]] = {-1: []}
    scopes = [-1]
    for position, statement in enumerate(body):
        if isinstance(statement, Label):
            labels[scopes[-1]].append(statement.name)
        elif isinstance(statement, Directive) and statement.tokens == _OPEN:
            scopes.append(position)
            labels[position] = []
        elif isinstance(statement, Directive) and statement.tokens == _CLOSE:
            scopes.pop()
    return labels
