"""Rewrites kernels so that any box of their blocks can be launched as a grid of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.ptx.description import describe
from kernqd.compiler.ir.ptx.graph import Graph
from kernqd.compiler.ir.ptx.reader import read, read_parameter, read_statements
from kernqd.compiler.ir.ptx.syntax import (
    Declaration,
    Directive,
    Function,
    Instruction,
    Item,
    Label,
    Module,
    Statement,
    Tokens,
)
from kernqd.compiler.ir.ptx.traits import is_brief
from kernqd.protocol import marks, ptx_slice
from kernqd.protocol.signature import Signature

_K = ptx_slice.PREFIX
_BOX = ptx_slice.BOX

# A helper cannot see its kernel's parameters, and giving it more would break indirect calls. It
# finds a copy of the first fields in shared memory, at the same offsets.
_COPY = f"{_K}copy"
_MAX_STATIC_SHARED = 48 * 1024

_GRID_REGISTERS = ("%ctaid", "%nctaid")
_COMPONENTS = dict(zip("xyzwrgba", "xyzwxyzw", strict=True))

_STAMP = f"""
    .visible .entry {ptx_slice.STAMP_KERNEL}(.param .u64 {_K}deadline, .param .u64 {_K}budget) {{
        .reg .u64 {_K}at, {_K}now, {_K}span;
        ld.param.u64 {_K}at, [{_K}deadline];
        ld.param.u64 {_K}span, [{_K}budget];
        mov.u64 {_K}now, %globaltimer;
        add.u64 {_K}now, {_K}now, {_K}span;
        st.global.u64 [{_K}at], {_K}now;
        ret;
    }}
"""

# The deadline stays in each multiprocessor's own cache, so a block that is on time never waits
# for memory. Warps read the clock at different moments, hence the vote. A slice's first block
# runs however late it is: every slice then makes progress, whatever its budget.
_LEAVE_IF_LATE = f"""{{
    .reg .pred {_K}p;
    .reg .u32 {_K}i, {_K}n, {_K}c;
    .reg .u64 {_K}at, {_K}due, {_K}now;
    ld.param.u64 {_K}at, [{_BOX} + {ptx_slice.DEADLINE}];
    setp.eq.u64 {_K}p, {_K}at, 0;
    @{_K}p bra.uni {_K}run;
    ld.global.nc.u64 {_K}due, [{_K}at];
    mov.u64 {_K}now, %globaltimer;
    setp.ge.u64 {_K}p, {_K}now, {_K}due;
    bar.red.or.pred {_K}p, 0, {_K}p;
    @!{_K}p bra.uni {_K}run;

    mov.u32 {_K}i, %ctaid.z;
    mov.u32 {_K}n, %nctaid.y;
    mov.u32 {_K}c, %ctaid.y;
    mad.lo.u32 {_K}i, {_K}i, {_K}n, {_K}c;
    mov.u32 {_K}n, %nctaid.x;
    mov.u32 {_K}c, %ctaid.x;
    mad.lo.u32 {_K}i, {_K}i, {_K}n, {_K}c;
    setp.eq.u32 {_K}p, {_K}i, 0;
    @{_K}p bra.uni {_K}run;

    mov.u32 {_K}n, %tid.x;
    mov.u32 {_K}c, %tid.y;
    or.b32 {_K}n, {_K}n, {_K}c;
    mov.u32 {_K}c, %tid.z;
    or.b32 {_K}n, {_K}n, {_K}c;
    setp.eq.u32 {_K}p, {_K}n, 0;
    ld.param.u64 {_K}at, [{_BOX} + {ptx_slice.MARKS}];
    @{_K}p st.global.u8 [{_K}at + {marks.ANY}], 1;
    cvt.u64.u32 {_K}now, {_K}i;
    add.u64 {_K}at, {_K}at, {_K}now;
    @{_K}p st.global.u8 [{_K}at + {marks.FIRST_GROUP}], 1;
    exit;
{_K}run:
}}"""


def make_sliceable(module: Module, stoppable: bool = True) -> Module:
    graph = Graph(module)
    _check_module(module, graph)
    signatures = {signature.symbol: signature for signature in describe(module)}
    helpers = {name: _bytes_read(f) for name, f in graph.functions.items() if not f.is_kernel}
    need_copy = graph.reaching(filter(helpers.get, helpers))
    copy_bytes = max(helpers.values(), default=0)
    additions = f".version 3.1 .target sm_32 .shared .align 16 .b8 {_COPY}[{copy_bytes}]; {_STAMP}"
    copy, stamp = read(additions.replace("\n", " ").encode()).items[2:]

    items: list[Item] = []
    is_copy_declared = not need_copy
    for item in module.items:
        if isinstance(item, Function):
            if not is_copy_declared:
                items.append(copy)
                is_copy_declared = True
            prologue = ""
            if item.is_kernel and item.body is not None:
                copied = copy_bytes if item.name in need_copy else 0
                # The vote would add a tenth to the life of a brief block, which cannot be late.
                prologue = _LEAVE_IF_LATE if stoppable and not is_brief(item) else ""
                prologue += f"{_prologue(signatures[item.name], copied)} {ptx_slice.BEGIN}:"
            item = _rewrite(item, prologue, module)
        items.append(item)
    return replace(module, items=(*items, stamp))


def _check_module(module: Module, graph: Graph) -> None:
    if module.version < (3, 1) or module.capability < 32:
        raise UntranslatableError("a target older than sm_32, which cannot read the clock")
    for name in graph.pointed_to:
        if graph.functions[name].is_kernel:
            raise UntranslatableError(f"the address of kernel '{name}', as for a launch from there")
    declarations = [item for item in module.items if isinstance(item, Declaration)]
    names = list(graph.functions)
    for function in graph.functions.values():
        declarations += [*function.results, *function.parameters]
        declarations += [each for each in function.body or () if isinstance(each, Declaration)]
        names += [each.name for each in function.body or () if isinstance(each, Label)]
    names += [variable.name for each in declarations for variable in each.variables]
    for name in names:
        if name.startswith(_K) or name in (*_GRID_REGISTERS, "%tid", "%ntid", "%globaltimer"):
            raise UntranslatableError(f"a declaration of the reserved name '{name}'")


def _rewrite(function: Function, prologue: str, module: Module) -> Function:
    if function.is_kernel:
        added = read_parameter(f".param .align 8 .b8 {_BOX}[{ptx_slice.LAYOUT.size}]")
        function = replace(function, parameters=(*function.parameters, added))
        _check_parameter_space(function, module)
    if function.body is None:
        return function
    body = read_statements(prologue)
    for statement in function.body:
        if isinstance(statement, Instruction) and _reads_grid(statement):
            body += _with_whole_grid(statement, function.is_kernel)
        elif isinstance(statement, Instruction) and _sets_offset(statement):
            body += _with_true_offset(statement, function.is_kernel)
        else:
            body.append(statement)
    return replace(function, body=tuple(body))


def _check_parameter_space(kernel: Function, module: Module) -> None:
    end = 0
    for parameter in kernel.parameters:
        end += -end % parameter.alignment + parameter.variables[0].size
    if end > (32764 if module.version >= (8, 1) else 4096):
        raise UntranslatableError(
            f"the parameters of '{kernel.name}', which leave no room for more"
        )


def _prologue(signature: Signature, copy_bytes: int) -> str:
    text = ""
    if not signature.uses_groups:
        text += _leave_if_padding()
    if copy_bytes:
        if signature.local_bytes + copy_bytes > _MAX_STATIC_SHARED:
            raise UntranslatableError(
                f"a function that reads block ids for '{signature.symbol}', whose shared memory "
                "leaves no room to pass them"
            )
        text += _copy_for_helpers(copy_bytes)
    return text


def _leave_if_padding() -> str:
    checks = "".join(
        f"""
        mov.u32 {_K}c, %ctaid.{axis};
        ld.param.u32 {_K}n, [{_BOX} + {ptx_slice.ORIGIN + 4 * index}];
        add.u32 {_K}c, {_K}c, {_K}n;
        mov.u32 {_K}n, %ntid.{axis};
        cvt.u64.u32 {_K}id, %tid.{axis};
        mad.wide.u32 {_K}id, {_K}c, {_K}n, {_K}id;
        ld.param.u64 {_K}size, [{_BOX} + {ptx_slice.END + 8 * index}];
        setp.ge.or.u64 {_K}p, {_K}id, {_K}size, {_K}p;
        """
        for index, axis in enumerate("xyz")
    )
    return f"""{{
        .reg .pred {_K}p;
        .reg .u32 {_K}c, {_K}n;
        .reg .u64 {_K}id, {_K}size;
        ld.param.u32 {_K}n, [{_BOX} + {ptx_slice.IS_PADDED}];
        setp.eq.u32 {_K}p, {_K}n, 0;
        @{_K}p bra.uni {_K}inside;
        {checks}
        @{_K}p exit;
    {_K}inside:
    }}"""


def _copy_for_helpers(size: int) -> str:
    # Every thread stores the same words and later reads its own, so no barrier is needed.
    copies = "".join(
        f"ld.param.u64 {_K}v, [{_BOX} + {offset}]; st.shared.u64 [{_COPY} + {offset}], {_K}v;"
        for offset in range(0, size, 8)
    )
    return f"{{ .reg .u64 {_K}v; {copies} }}"


def _bytes_read(function: Function) -> int:
    """Tell how far into the added parameter a function's own instructions will read."""
    if any(map(_sets_offset, function.instructions())):
        return ptx_slice.END
    return ptx_slice.GLOBAL_OFFSET if any(map(_reads_grid, function.instructions())) else 0


def _sets_offset(instruction: Instruction) -> bool:
    match instruction.operands:
        case ((target,), ("0",)):
            return target in ptx_slice.OFFSET_REGISTERS
    return False


def _with_true_offset(instruction: Instruction, in_kernel: bool) -> list[Statement]:
    ((target,), _), (space, block) = instruction.operands, _home(in_kernel)
    at = ptx_slice.GLOBAL_OFFSET + 8 * ptx_slice.OFFSET_REGISTERS.index(target)
    return read_statements(f"ld.{space}.u64 {target}, [{block} + {at}];")


def _reads_grid(instruction: Instruction) -> bool:
    return any(name in _GRID_REGISTERS for name in instruction.names())


def _with_whole_grid(instruction: Instruction, in_kernel: bool) -> Iterator[Statement]:
    """Compute the whole launch's values right where they are read, to tie up no register."""
    # Early PTX had 16-bit ids, and `mov` may still read them so. Only `cvt` narrows a register.
    if instruction.operation == "mov" and instruction.modifiers in [
        (".u16",),
        (".s16",),
        (".b16",),
    ]:
        instruction = replace(instruction, operation="cvt", modifiers=(".u16", ".u32"))
    elif instruction.operation != "cvt" and (
        instruction.operation != "mov"
        or not {".u32", ".s32", ".b32", ".b64"}.intersection(instruction.modifiers)
    ):
        raise UntranslatableError(f"the way that line {instruction.line} reads a block id")

    needed: dict[str, str] = {}

    def stand_in(register: str, axis: str) -> str:
        name = f"{_K}{register[1:]}_{axis}"
        needed[name] = f".reg .u32 {name}; {_compute(name, register, axis, in_kernel)}"
        return name

    def substitute(token: str) -> Tokens:
        register, _, component = token.partition(".")
        if register not in _GRID_REGISTERS:
            return (token,)
        if component in _COMPONENTS:
            return (stand_in(register, _COMPONENTS[component]),)
        if component or ".v4" not in instruction.modifiers:
            raise UntranslatableError(f"'{token}' on line {instruction.line}")
        x, y, z, w = (stand_in(register, axis) for axis in "xyzw")
        return ("{", x, ",", y, ",", z, ",", w, "}")

    operands = tuple(
        tuple(new for token in operand for new in substitute(token))
        for operand in instruction.operands
    )
    yield Directive(("{",), instruction.line)
    yield from read_statements("".join(needed.values()))
    yield replace(instruction, operands=operands)
    yield Directive(("}",))


def _home(in_kernel: bool) -> tuple[str, str]:
    """Give the state space and the name under which a function finds the added parameter."""
    return ("param", _BOX) if in_kernel else ("shared", _COPY)


def _compute(target: str, register: str, axis: str, in_kernel: bool) -> str:
    if axis == "w":
        return f"mov.u32 {target}, {register}.w;"
    space, block = _home(in_kernel)
    offset = 4 * "xyz".index(axis)
    if register == "%nctaid":
        return f"ld.{space}.u32 {target}, [{block} + {ptx_slice.GROUPS + offset}];"
    return f"""
        .reg .u32 {target}_origin, {target}_within;
        ld.{space}.u32 {target}_origin, [{block} + {ptx_slice.ORIGIN + offset}];
        mov.u32 {target}_within, %ctaid.{axis};
        add.u32 {target}, {target}_within, {target}_origin;
    """
