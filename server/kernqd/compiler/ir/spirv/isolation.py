"""Cuts a module down to some kernels, so that the driver never sees what the others need."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.module import EntryPoint, Instruction, Module, decode_string, rejected
from kernqd.compiler.ir.spirv.opcodes import ANNOTATIONS, EXECUTION_MODES, Capability, Op, Storage
from kernqd.compiler.ir.spirv.parameters import SPELLING
from kernqd.compiler.ir.spirv.traits import float_types, half_values

_FP64 = {Capability.FLOAT64, Capability.ATOMIC_FLOAT64_ADD, Capability.ATOMIC_FLOAT64_MIN_MAX}
_FP16 = {Capability.FLOAT16, Capability.ATOMIC_FLOAT16_ADD, Capability.ATOMIC_FLOAT16_MIN_MAX}
_ALL_GLOBALS_IN_INTERFACE = 0x10400  # from this version on; before it, only inputs


def isolate(module: Module, symbols: Collection[str]) -> Module:
    entries = {entry.symbol: entry for entry in module.entry_points if entry.symbol in symbols}
    if missing := set(symbols) - entries.keys():
        raise rejected(f"The SPIR-V has no kernel named {min(missing)!r}.")
    kernels = {entry.function for entry in entries.values()}
    dependencies = graph.dependencies(module)
    live = flow.reach(dependencies, kernels)
    functions = {key: function for key, function in module.functions.items() if key in live}
    live.update(i.result for function in functions.values() for i in function if i.result)

    def is_needed(instruction: Instruction) -> bool:
        op, operands, _, result = instruction
        if op in ANNOTATIONS:
            return operands[0] in (kernels if op in EXECUTION_MODES else live)
        if op == Op.STRING and (spelling := SPELLING.fullmatch(decode_string(operands)[0])):
            return spelling[2] in entries
        return result in live if result else op != Op.ENTRY_POINT

    listed = {
        variable.result
        for variable in module.declared(Op.VARIABLE)
        if module.version >= _ALL_GLOBALS_IN_INTERFACE or variable.operands[0] == Storage.INPUT
    }

    def narrowed(entry: EntryPoint) -> Instruction:
        """Its interface is the variables that it reaches, whatever it was said to be."""
        interface = sorted(listed & flow.reach(dependencies, [entry.function]))
        return entry._replace(interface=tuple(interface)).encode()

    needed = dict.fromkeys(filter(is_needed, module.preamble))  # numba-dpex repeats decorations
    preamble = [*needed, *map(narrowed, entries.values())]
    return _without_spare_capabilities(replace(module, preamble=preamble, functions=functions))


def _without_spare_capabilities(module: Module) -> Module:
    """A device without doubles or halves refuses a module that so much as declares them."""
    capabilities = {instruction.operands[0] for instruction in module.declared(Op.CAPABILITY)}
    if not float_types(module, 64):
        capabilities -= _FP64
    if not half_values(module):
        capabilities -= _FP16
        if float_types(module, 16):
            capabilities.add(Capability.FLOAT16_BUFFER)
    preamble = [Instruction(Op.CAPABILITY, (capability,)) for capability in sorted(capabilities)]
    preamble += (instruction for instruction in module.preamble if instruction.op != Op.CAPABILITY)
    return replace(module, preamble=preamble)
