"""Describes a module: its kernels, its state, and what it leaves undefined."""

from __future__ import annotations

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.inlining import Inlining
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.module import Module
from kernqd.compiler.ir.spirv.opcodes import Decoration, Op, Storage
from kernqd.compiler.ir.spirv.parameters import ParameterReader
from kernqd.compiler.ir.spirv.pointers import PointerUses
from kernqd.compiler.ir.spirv.traits import Traits
from kernqd.protocol.signature import Signature

_ENQUEUES = (
    "It enqueues kernels from the device, which kernq cannot schedule. "
    "Launch them from the client instead."
)
_NEEDS_QUEUE = (
    "It uses a device_global whose memory only a SYCL queue can allocate. "
    "Give that the property device_image_scope, or pass a Buffer instead."
)
_VIRTUAL = (
    "It calls a virtual function, and SYCL kernels have none. "
    "Choose with a switch or a template instead."
)
_NOT_STATE = frozenset({Storage.UNIFORM_CONSTANT, Storage.INPUT, Storage.WORKGROUP})


def signatures(module: Module) -> list[Signature]:
    sizes = layouts(module)
    reader = ParameterReader(module, sizes)
    traits, inlining = Traits(module), Inlining(module)
    stateful = traits.mentioning(_state(module))
    described = []
    for entry in module.entry_points:
        kernel = entry.function
        cooperative = kernel in traits.grid_barrier
        unsupported = reader.refusal(entry)
        if kernel in traits.enqueuing:
            unsupported = _ENQUEUES
        elif kernel in traits.needing_queue:
            unsupported = _NEEDS_QUEUE
        elif kernel in traits.calling_nothing:
            unsupported = _VIRTUAL
        described.append(
            Signature(
                name=entry.symbol,
                symbol=entry.symbol,
                parameters=reader.parameters(entry),
                required_group=traits.required_group(entry),
                hinted_group=traits.hinted_group(entry),
                local_bytes=traits.local_bytes(entry, sizes),
                uses_groups=traits.uses_groups(entry),
                has_loops=kernel in traits.looping,
                polls=kernel in traits.polling,
                follows_pointers=kernel in traits.following_pointers,
                stores_pointers=kernel in traits.storing_pointers,
                assumes_int_ids=kernel in traits.assuming_int_ids,
                needs_fp64=kernel in traits.fp64,
                needs_fp16=kernel in traits.fp16,
                uses_state=kernel in stateful,
                swollen_by=inlining.culprit(entry),
                cooperative=cooperative,
                unsplittable="it synchronises the whole grid" if cooperative else "",
                unsupported=unsupported,
            )
        )
    return described


def has_state(module: Module) -> bool:
    return not _used_by_kernels(module).isdisjoint(_state(module))


def _state(module: Module) -> list[int]:
    return [
        variable.result
        for variable in module.declared(Op.VARIABLE)
        if variable.operands[0] not in _NOT_STATE
        and not module.decorations(variable.result, Decoration.CONSTANT)
    ]


def written_parameters(module: Module) -> dict[str, set[int]]:
    """Give, for each kernel, the places of the parameters that it may write through."""
    written = PointerUses(module).possibly_written
    return {
        entry.symbol: {
            place
            for place, parameter in enumerate(module.functions[entry.function].parameters)
            if parameter.result in written
        }
        for entry in module.entry_points
    }


def undefined_names(module: Module) -> list[str]:
    """Name the functions and variables, other than built-ins, that kernels use and none defines."""
    used = _used_by_kernels(module)
    return sorted(name for key, name in module.imports.items() if key in used)


def _used_by_kernels(module: Module) -> set[int]:
    kernels = [entry.function for entry in module.entry_points]
    return flow.reach(graph.dependencies(module), kernels) - built_in_variables(module).keys()
