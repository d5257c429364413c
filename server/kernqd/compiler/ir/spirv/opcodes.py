"""The part of Khronos's SPIR-V grammar that kernels use. A test holds each number to it."""

from __future__ import annotations

from enum import IntEnum


class Op(IntEnum):
    """The opcodes that some pass treats specially. `LAYOUTS` has all that can be read."""

    NOP = 0
    UNDEF = 1
    SOURCE_CONTINUED = 2
    SOURCE = 3
    SOURCE_EXTENSION = 4
    NAME = 5
    MEMBER_NAME = 6
    STRING = 7
    LINE = 8
    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXT_INST = 12
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_IMAGE = 25
    TYPE_SAMPLER = 26
    TYPE_SAMPLED_IMAGE = 27
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    TYPE_FUNCTION = 33
    TYPE_EVENT = 34
    TYPE_QUEUE = 37
    TYPE_PIPE = 38
    TYPE_FORWARD_POINTER = 39
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    CONSTANT_NULL = 46
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    COPY_MEMORY = 63
    COPY_MEMORY_SIZED = 64
    ACCESS_CHAIN = 65
    IN_BOUNDS_ACCESS_CHAIN = 66
    PTR_ACCESS_CHAIN = 67
    IN_BOUNDS_PTR_ACCESS_CHAIN = 70
    DECORATE = 71
    MEMBER_DECORATE = 72
    DECORATION_GROUP = 73
    GROUP_DECORATE = 74
    VECTOR_EXTRACT_DYNAMIC = 77
    VECTOR_SHUFFLE = 79
    COMPOSITE_CONSTRUCT = 80
    COMPOSITE_EXTRACT = 81
    COMPOSITE_INSERT = 82
    COPY_OBJECT = 83
    CONVERT_F_TO_U = 109
    U_CONVERT = 113
    S_CONVERT = 114
    CONVERT_PTR_TO_U = 117
    CONVERT_U_TO_PTR = 120
    PTR_CAST_TO_GENERIC = 121
    GENERIC_CAST_TO_PTR = 122
    BITCAST = 124
    I_ADD = 128
    I_SUB = 130
    I_MUL = 132
    U_DIV = 134
    S_DIV = 135
    U_MOD = 137
    LOGICAL_EQUAL = 164
    LOGICAL_NOT_EQUAL = 165
    LOGICAL_OR = 166
    LOGICAL_AND = 167
    LOGICAL_NOT = 168
    SELECT = 169
    I_EQUAL = 170
    I_NOT_EQUAL = 171
    U_GREATER_THAN = 172
    S_GREATER_THAN = 173
    U_GREATER_THAN_EQUAL = 174
    S_GREATER_THAN_EQUAL = 175
    U_LESS_THAN = 176
    S_LESS_THAN = 177
    U_LESS_THAN_EQUAL = 178
    S_LESS_THAN_EQUAL = 179
    SHIFT_RIGHT_LOGICAL = 194
    SHIFT_RIGHT_ARITHMETIC = 195
    SHIFT_LEFT_LOGICAL = 196
    BITWISE_OR = 197
    BITWISE_XOR = 198
    BITWISE_AND = 199
    BIT_COUNT = 205
    CONTROL_BARRIER = 224
    MEMORY_BARRIER = 225
    ATOMIC_LOAD = 227
    ATOMIC_STORE = 228
    ATOMIC_EXCHANGE = 229
    ATOMIC_COMPARE_EXCHANGE = 230
    PHI = 245
    LOOP_MERGE = 246
    SELECTION_MERGE = 247
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    SWITCH = 251
    RETURN = 253
    RETURN_VALUE = 254
    UNREACHABLE = 255
    LIFETIME_START = 256
    LIFETIME_STOP = 257
    GROUP_ASYNC_COPY = 259
    GROUP_WAIT_EVENTS = 260
    GROUP_ALL = 261
    GROUP_ANY = 262
    GROUP_BROADCAST = 263
    GROUP_U_MIN = 267
    NO_LINE = 317
    ATOMIC_FLAG_CLEAR = 319
    MODULE_PROCESSED = 330
    EXECUTION_MODE_ID = 331
    DECORATE_ID = 332
    PTR_EQUAL = 401
    PTR_NOT_EQUAL = 402
    PTR_DIFF = 403
    READ_CLOCK = 5056
    SUBGROUP_BLOCK_READ = 5575
    SUBGROUP_BLOCK_WRITE = 5576
    CONSTANT_FUNCTION_POINTER = 5600
    FUNCTION_POINTER_CALL = 5601
    ASM_CALL = 5611
    ASSUME_TRUE = 5630
    EXPECT = 5631
    DECORATE_STRING = 5632
    MEMBER_DECORATE_STRING = 5633
    VARIABLE_LENGTH_ARRAY = 5818
    LOOP_CONTROL = 5887
    ALIAS_DOMAIN = 5911
    ALIAS_SCOPE = 5912
    ALIAS_SCOPE_LIST = 5913


def _span(first: int, last: int) -> range:
    return range(first, last + 1)


# A layout has a letter for each operand that must be there: T the result's type, R the result,
# i an id, n a literal word, s a string. It may end in a letter for all that remains: * for ids,
# m for memory operands, ? where that depends on an earlier operand. Other words are literals.
# fmt: off
_OPCODES_BY_LAYOUT: dict[str, tuple[int, ...]] = {
    "": (0, 56, 253, 255, 317, 5887),
    "s": (2, 4, 10, 330),
    "n": (17,),
    "nn": (3, 14),
    "nis*": (15,),
    "i": (249, 254, 297, 298, 5630, 5820),
    "in": (16, 39, 71, 247, 256, 257),
    "inn": (8, 72),
    "ins": (6, 5632),
    "inns": (5633,),
    "in*": (331, 332),
    "is": (5,),
    "ii": (225, 301, 5576),
    "iin": (246,),
    "iim": (62, 63),
    "ii?": (251,),
    "iii": (224, 250, 260, 302, 319, 329, 5578, 6142, 6143),
    "iiim": (64,),
    "iii?": (99,),
    "iiii": (228, 280, 281),
    "iiiii": (287, 288, 5581),
    "i*": (74,),
    "R": (19, 20, 26, *_span(34, 37), 73, 248, 322, 327),
    "Rs": (7, 11, 31, 5609),
    "Rn": (22, 38),
    "Rnn": (21,),
    "Rni": (32,),
    "Ri": (27, 29),
    "Rin": (23, 25),
    "Rii": (28,),
    "Ri*": (33,),
    "R*": (30, *_span(5911, 5913)),
    "TR": (1, 41, 42, 46, 48, 49, 55, 299, 303, 5819),
    "TRn": (43, 45, 50, 323),
    "TRni": (54,),
    "TRn*": (59,),
    "TRn?": (52,),
    "TR*": (44, 51, 80, 245),
    "TRi": (
        69, 81, 83, *_span(100, 102), 104, 106, 107, *_span(109, 124), 126, 127,
        *_span(154, 160), 168, 200, 204, 205, 282, 300, 321, 324, 328, 333, 400, 4421, 4422,
        *_span(4428, 4430), 5056, 5575, 5585, 5586, 5600, 5818, 5934, 5938, 6116, 6117, 6145,
    ),
    "TRim": (61,),
    "TRin?": (12,),
    "TRini*": (*_span(264, 271), 342, *_span(349, 364), *_span(6401, 6408)),
    "TRii": (
        77, 79, 82, 86, 103, 105, *_span(128, 142), *_span(148, 152), *_span(161, 167),
        *_span(170, 191), *_span(194, 199), 261, 262, *_span(334, 336), *_span(338, 340), 343, 344,
        *_span(401, 403), 4432, *_span(4450, 4452), 5571, 5574, 5577, *_span(5587, 5598), 5610,
        5631,
    ),
    "TRii?": (88, 95, 98),
    "TRiii": (78, 169, 202, 203, 227, 232, 233, 318, *_span(4453, 4455)),
    "TRi*": (
        57, 65, 66, 201, *_span(229, 231), *_span(234, 242), 259, 263, *_span(274, 279),
        *_span(283, 286), *_span(291, 296), 304, 325, 326, 337, 341, *_span(345, 348), 365, 366,
        4431, 5572, 5573, 5580, 5601, 5611, 5614, 5615, 6035,
    ),
    "TRii*": (67, 70),
}
# fmt: on

LAYOUTS = {op: layout for layout, ops in _OPCODES_BY_LAYOUT.items() for op in ops}

CONTINUATIONS: dict[int, int] = {
    Op.TYPE_STRUCT: 6090,
    Op.CONSTANT_COMPOSITE: 6091,
    Op.SPEC_CONSTANT_COMPOSITE: 6092,
}
"""The opcode that carries on an instruction of more than 65,535 words."""

TYPES = frozenset({*_span(19, 38), 322, 327})
DECORATIONS = frozenset({Op.DECORATE, Op.DECORATE_ID, Op.DECORATE_STRING})
EXECUTION_MODES = frozenset({Op.EXECUTION_MODE, Op.EXECUTION_MODE_ID})
ANNOTATIONS = (
    DECORATIONS
    | EXECUTION_MODES
    | {Op.NAME, Op.MEMBER_NAME, Op.MEMBER_DECORATE, Op.MEMBER_DECORATE_STRING}
    | {Op.TYPE_FORWARD_POINTER}
)
"""Instructions that only say something about their first operand, and go when it goes."""

BRANCHES = frozenset({Op.BRANCH, Op.BRANCH_CONDITIONAL, Op.SWITCH})
TERMINATORS = BRANCHES | {Op.RETURN, Op.RETURN_VALUE, Op.UNREACHABLE}
POINTER_CHAINS = frozenset({Op.PTR_ACCESS_CHAIN, Op.IN_BOUNDS_PTR_ACCESS_CHAIN})
ACCESS_CHAINS = POINTER_CHAINS | {Op.ACCESS_CHAIN, Op.IN_BOUNDS_ACCESS_CHAIN}
POINTER_CASTS = frozenset({Op.COPY_OBJECT, *_span(121, 124), 5934, 5938})
ATOMIC_READS = frozenset({227, *_span(229, 242), 318, 5614, 5615, 6035})
DEVICE_ENQUEUE = frozenset({*_span(291, 304), 325, 326})
COLLECTIVES = frozenset().union(
    (224, 328, 329, 6142, 6143),  # barriers
    _span(259, 271),
    _span(285, 288),
    _span(333, 366),
    _span(4421, 4432),
    _span(5571, 5581),
    _span(6401, 6408),
)
"""What the work-items of a group or of a sub-group do together."""
GROUP_ARITHMETIC = frozenset({*_span(264, 271), *_span(6401, 6408)})
SPLIT_BARRIERS = frozenset({328, 329, 6142, 6143})
UNSCOPED_COLLECTIVES = frozenset({*_span(4421, 4430), 4432, *_span(5571, 5581)})
"""Those that name no scope, and are a sub-group's."""


class Std(IntEnum):
    """Instructions of the OpenCL.std set."""

    FRACT = 30
    FREXP = 31
    LGAMMA_R = 36
    MAD = 42
    MODF = 45
    REMQUO = 52
    SINCOS = 58
    VLOADN = 171
    VSTOREN = 172
    VLOAD_HALF = 173
    VLOAD_HALFN = 174
    VSTORE_HALF = 175
    VSTORE_HALF_R = 176
    VSTORE_HALFN = 177
    VSTORE_HALFN_R = 178
    VLOADA_HALFN = 179
    VSTOREA_HALFN = 180
    VSTOREA_HALFN_R = 181
    PRINTF = 184
    PREFETCH = 185


STD_SECOND_RESULT = frozenset(
    {Std.FRACT, Std.FREXP, Std.LGAMMA_R, Std.MODF, Std.REMQUO, Std.SINCOS}
)
STD_LOADS = frozenset(each for each in Std if each.name.startswith("VLOAD"))
STD_STORES = frozenset(each for each in Std if each.name.startswith("VSTORE"))
STD_ONLY_READS = STD_LOADS | {Std.PRINTF, Std.PREFETCH}
STD_ENDS_IN_LITERAL = (STD_LOADS - {Std.VLOAD_HALF}) | {
    Std.VSTORE_HALF_R,
    Std.VSTORE_HALFN_R,
    Std.VSTOREA_HALFN_R,
}


class Storage(IntEnum):
    UNIFORM_CONSTANT = 0
    INPUT = 1
    WORKGROUP = 4
    CROSS_WORKGROUP = 5
    FUNCTION = 7
    GENERIC = 8


class Decoration(IntEnum):
    C_PACKED = 10
    BUILT_IN = 11
    CONSTANT = 22
    SATURATED_CONVERSION = 28
    FUNC_PARAM_ATTR = 38
    FP_ROUNDING_MODE = 39
    LINKAGE_ATTRIBUTES = 41
    NO_CONTRACTION = 42
    ALIGNMENT = 44
    NO_SIGNED_WRAP = 4469
    HOST_ACCESS = 6147  # as DPC++ numbers it


class Attribute(IntEnum):
    BY_VAL = 2
    NO_ALIAS = 4
    NO_CAPTURE = 5
    NO_WRITE = 6
    NO_READ_WRITE = 7


class Capability(IntEnum):
    LINKAGE = 5
    KERNEL = 6
    VECTOR16 = 7
    FLOAT16_BUFFER = 8
    FLOAT16 = 9
    FLOAT64 = 10
    INT64 = 11
    GROUPS = 18
    INT8 = 39
    ATOMIC_FLOAT64_MIN_MAX = 5613
    ATOMIC_FLOAT16_MIN_MAX = 5616
    ATOMIC_FLOAT64_ADD = 6034
    ATOMIC_FLOAT16_ADD = 6095


class Scope(IntEnum):
    CROSS_DEVICE = 0
    DEVICE = 1
    WORKGROUP = 2
    SUBGROUP = 3
    INVOCATION = 4


class Mode(IntEnum):
    LOCAL_SIZE = 17
    LOCAL_SIZE_HINT = 18
    VEC_TYPE_HINT = 30
    CONTRACTION_OFF = 31
    SUBGROUP_SIZE = 35
    LOCAL_SIZE_ID = 38
    ROUNDING_MODE_RTZ = 4463
    ROUNDING_MODE_RTP = 5620
    ROUNDING_MODE_RTN = 5621


SCALAR_CODE = 4 << 16 | 2
"""A `VEC_TYPE_HINT` of four ints. It tells a driver that the kernel is vectorised already."""


class Access(IntEnum):
    """Bits of a memory operand."""

    VOLATILE = 0x1
    ALIGNED = 0x2
    MAKE_POINTER_AVAILABLE = 0x8
    MAKE_POINTER_VISIBLE = 0x10
    ALIAS_SCOPE = 0x10000
    NO_ALIAS = 0x20000


ACCESSES_WITH_ID = (
    Access.MAKE_POINTER_AVAILABLE
    | Access.MAKE_POINTER_VISIBLE
    | Access.ALIAS_SCOPE
    | Access.NO_ALIAS
)


class BuiltIn(IntEnum):
    """Spelled as in the variables' own names, such as `__spirv_BuiltInGlobalSize`."""

    NumWorkgroups = 24
    WorkgroupSize = 25
    WorkgroupId = 26
    LocalInvocationId = 27
    GlobalInvocationId = 28
    WorkDim = 30
    GlobalSize = 31
    GlobalOffset = 33
    GlobalLinearId = 34


SUB_GROUP_BUILT_INS = frozenset({*_span(36, 41), *_span(4416, 4420)})


class Control(IntEnum):
    """Bits of a function's header."""

    NONE = 0x0
    INLINE = 0x1
    DONT_INLINE = 0x2
    PURE = 0x4
    CONST = 0x8
    OPT_NONE = 0x10000


class Semantics(IntEnum):
    RELAXED = 0
    SEQUENTIALLY_CONSISTENT = 0x10
    WORKGROUP_MEMORY = 0x100
    CROSS_WORKGROUP_MEMORY = 0x200
    ALL_MEMORY = SEQUENTIALLY_CONSISTENT | WORKGROUP_MEMORY | CROSS_WORKGROUP_MEMORY


class GroupOperation(IntEnum):
    REDUCE = 0
    CLUSTERED_REDUCE = 3  # partitioned operations follow


class Linkage(IntEnum):
    EXPORT = 0
    IMPORT = 1


class Addressing(IntEnum):
    PHYSICAL_64 = 2


class Model(IntEnum):
    KERNEL = 6
