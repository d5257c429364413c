"""Gives Intel's CPU driver the multiply-adds that it would get from OpenCL C source.

Clang makes an intrinsic of `a * b + c`, and its translation to SPIR-V makes that `mad`. The driver
takes `mad` for a call until after it has vectorised, so it unrolls and fuses less: a Mandelbrot
loop takes twice as long. A function that is imported under the intrinsic's name is that again.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module, encode_string
from kernqd.compiler.ir.spirv.opcodes import Capability, Decoration, Linkage, Op, Std

_OPENCL_C = 3


def with_intrinsic_mads(module: Module) -> Module:
    if [source.operands[0] for source in module.declared(Op.SOURCE)] != [_OPENCL_C]:
        return module
    builder, imported = Builder(module), dict[int, Function]()

    def rewritten(instruction: Instruction) -> Instruction:
        op, operands, type_id, _ = instruction
        if op != Op.EXT_INST or operands[1] != Std.MAD or not (name := _suffix(module, type_id)):
            return instruction
        if type_id not in imported:
            imported[type_id] = _declared(builder, f"llvm.fmuladd.{name}", type_id)
        callee = imported[type_id].header.result
        return instruction._replace(op=Op.FUNCTION_CALL, operands=(callee, *operands[2:]))

    functions = {
        key: replace(function, body=[*map(rewritten, function.body)])
        for key, function in module.functions.items()
    }
    functions = {function.header.result: function for function in imported.values()} | functions
    return replace(module, bound=builder.bound, preamble=builder.preamble, functions=functions)


def _suffix(module: Module, type_id: int) -> str:
    """LLVM's name for a float, a double or a vector of them. It is empty for any other type."""
    op, operands, _, _ = module.definitions[type_id]
    if op == Op.TYPE_VECTOR and (lane := _suffix(module, operands[0])):
        return f"v{operands[1]}{lane}"
    return f"f{operands[0]}" if op == Op.TYPE_FLOAT and operands in ((32,), (64,)) else ""


def _declared(builder: Builder, name: str, type_id: int) -> Function:
    key, signature = builder.new_id(), builder.type(Op.TYPE_FUNCTION, *[type_id] * 4)
    builder.add(Op.CAPABILITY, Capability.LINKAGE)
    linkage = (*encode_string(name), Linkage.IMPORT)
    builder.add(Op.DECORATE, key, Decoration.LINKAGE_ATTRIBUTES, *linkage)
    parameters = [Instruction(Op.FUNCTION_PARAMETER, (), type_id, builder.new_id()) for _ in "abc"]
    return Function(Instruction(Op.FUNCTION, (0, signature), type_id, key), parameters, [])
