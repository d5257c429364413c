"""What a compiled kernel takes and how it behaves, in terms common to every language."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

Triple = tuple[int, int, int]
"""A size or a position as (x, y, z), where x varies fastest."""

MAX_MEMBERS = 1024
"""How far a compiler goes in listing the members of one struct."""

INT_IDS = 1 << 31
"""Some compilers assume that ids stay below this, so that they fit an `int`."""


class Kind(StrEnum):
    INT = "int"
    UINT = "uint"
    INTEGER = "integer"  # the code does not say whether it is signed
    FLOAT = "float"
    BOOL = "bool"
    STRUCT = "struct"
    POINTER = "pointer"
    UNKNOWN = "unknown"  # void, or raw bits: only the size can be checked, if there is one


class DataType(Struct, frozen=True):
    name: str  # as the kernel's language spells it, without qualifiers: "float4", "Particle"
    kind: Kind  # of one lane
    size: int  # in bytes, with padding (a 3-vector may take the room of four); 0 if not known
    lanes: int = 1
    target: DataType | None = None  # what a POINTER points to
    members: tuple[Member, ...] = ()  # those of a STRUCT that are known, in order of their offsets


class Member(Struct, frozen=True):
    name: str  # empty if the code does not keep it
    offset: int  # in bytes, from the start of the struct
    type: DataType
    shape: tuple[int, ...] = ()  # if it is an array


class Passing(StrEnum):
    VALUE = "value"
    GLOBAL = "global"  # a pointer to global or constant memory
    LOCAL = "local"  # a pointer to work-group local memory
    UNKNOWN = "unknown"  # eight bytes of raw PTX: a pointer or a number


class Measure(StrEnum):
    COUNT = "count"  # of elements
    ITEM_SIZE = "item_size"
    EXTENT = "extent"  # of one axis
    BYTE_STRIDE = "byte_stride"  # of one axis


class Derived(Struct, frozen=True):
    """An integer that describes an array argument, in languages whose arrays know their shape."""

    argument: int  # a position among the arguments that the user passes
    measure: Measure
    axis: int = 0


class Parameter(Struct, frozen=True):
    name: str  # empty if the code does not keep it
    passing: Passing
    type: DataType  # of the value, or of the elements behind a pointer
    writable: bool = False  # false only if the kernel certainly leaves that memory alone
    derived: Derived | None = None  # the daemon fills it in, and the user does not see it


class Signature(Struct, frozen=True):
    """One kernel. Every trait covers the helper functions that it calls."""

    name: str  # what the user calls it
    symbol: str  # the entry point in the code
    parameters: tuple[Parameter, ...]
    generic: bool = False  # only its instances can run: a template, or a Python function
    slowest_first: bool = False  # its language writes sizes as (z, y, x), as SYCL does
    dimensions: int = 0  # how many its launches must have; 0 for any
    single_task: bool = False  # it is declared as the work of one work-item
    required_group: Triple | None = None
    hinted_group: tuple[int, ...] = ()
    local_bytes: int = 0  # local memory that the kernel declares itself
    needs_shared_bytes: bool = False  # every launch touches an `extern __shared__` array
    may_need_shared_bytes: bool = False  # it names such an array, and never asks for its size
    # False only if it is certain that the result cannot depend on how work-items are grouped.
    uses_groups: bool = True
    has_loops: bool = True  # or, on NVIDIA, a printf, whose time has no bound either
    polls: bool = False  # it may wait, in a loop, for another group to write global memory
    follows_pointers: bool = True  # it may use addresses that it finds in memory or in a value
    stores_pointers: bool = True  # it may leave an address in memory, for a later launch to find
    has_global_ids: bool = True  # CUDA C++ and PTX have none: they count blocks and threads
    assumes_int_ids: bool = False  # its compiler took every id to be below `INT_IDS`
    needs_fp64: bool = False
    needs_fp16: bool = False
    uses_state: bool = True  # it may use the global variables of its program, if there are any
    swollen_by: tuple[str, int] | None = None  # a function, and its instructions once inlined
    cooperative: bool = False  # all its groups must be on the device at once
    unsplittable: str = ""  # why it must run whole, as a clause: "it synchronises the whole grid"
    unsupported: str = ""  # why it cannot run at all, and what to send instead, as sentences

    @property
    def is_python(self) -> bool:
        """Only in Python do arrays know their shapes."""
        return any(parameter.derived for parameter in self.parameters)


class Variable(Struct, frozen=True):
    """A global variable that the host can read and write."""

    name: str  # what the user calls it
    symbol: str
    size: int
