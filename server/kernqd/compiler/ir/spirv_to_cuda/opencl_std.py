"""The OpenCL.std instruction set: the built-in functions of OpenCL C, which SYCL uses too."""

from __future__ import annotations

import re
from collections.abc import Callable

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.asserts import ASSERT_FAIL
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.names import OPENCL_STD
from kernqd.compiler.ir.spirv_to_cuda import memory
from kernqd.compiler.ir.spirv_to_cuda.arithmetic import wide_vector
from kernqd.compiler.ir.spirv_to_cuda.printing import printf
from kernqd.compiler.ir.spirv_to_cuda.values import Handler, Values, lanewise, nothing

_MANGLED = re.compile(r"_Z(\d\d?)(\w+)")
_PI = "$T(3.14159265358979323846)"

# CUDA's functions of these names are at least as accurate as OpenCL demands.
_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi erfc erf exp exp2 exp10 expm1
    fabs floor lgamma log log2 log10 log1p logb rint round rsqrt sin sinh sinpi sqrt tan tanh tgamma
    trunc"""
_BINARY = "atan2 fdim fmax fmin fmod pow remainder"

_FLOATING = {
    **{name: f"{name}($a)" for name in _UNARY.split()},
    **{name: f"{name}($a, $b)" for name in _BINARY.split()},
    **{f"{name}pi": f"{name}($a) / {_PI}" for name in ("acos", "asin", "atan")},
    "atan2pi": f"atan2($a, $b) / {_PI}",
    "tanpi": "sinpi($a) / cospi($a)",
    "copysign": "copysign($a, $T(sign_bit($rb) ? -1 : 1))",
    "fma": "fused($ra, $rb, $rc)",
    "mad": "fma($a, $b, $c)",
    "hypot": "hypotenuse<$T>($a, $b)",
    "ilogb": "$a != $a ? highest<s32>() : ilogb($a)",
    "ldexp": "ldexp($a, saturate<s32>($sb))",
    "maxmag": "fabs($a) > fabs($b) ? $a : fabs($b) > fabs($a) ? $b : fmax($a, $b)",
    "minmag": "fabs($a) < fabs($b) ? $a : fabs($b) < fabs($a) ? $b : fmin($a, $b)",
    "nan": "not_a_number()",
    "nextafter": "next_after($ra, $rb)",
    "pown": "whole_power($a, $sb)",
    "powr": "real_power($a, $b)",
    "rootn": "whole_root($a, $sb)",
    "divide": "$a / $b",
    "recip": "1 / $a",
    "fclamp": "fmin(fmax($a, $b), $c)",
    "degrees": "$a * $T(57.295779513082320877)",
    "radians": "$a * $T(0.017453292519943295769)",
    "fmax_common": "fmax($a, $b)",
    "fmin_common": "fmin($a, $b)",
    "mix": "fma($b - $a, $c, $a)",
    "step": "$b < $a ? 0 : 1",
    "smoothstep": "smooth_step($a, $b, $c)",
    "sign": "$a > 0 ? 1 : $a < 0 ? -1 : $a == 0 ? $a : 0",
}
_FAST = {
    **{name: f"__{name}f($a)" for name in ("cos", "exp", "exp10", "log", "log2", "log10", "sin")},
    "tan": "__tanf($a)",
    "divide": "__fdividef($a, $b)",
    "recip": "__fdividef(1, $a)",
    "powr": "__powf($a, $b)",
}

# Each has a signed form too, in which the operands are signed.
_UNSIGNED = {
    "abs": "$a > 0 ? $R($a) : $R(0u - $R($a))",
    "abs_diff": "$R(greatest($a, $b)) - $R(least($a, $b))",
    "add_sat": "add_sat($a, $b)",
    "sub_sat": "sub_sat($a, $b)",
    "hadd": "($a >> 1) + ($b >> 1) + ($a & $b & 1)",
    "rhadd": "($a >> 1) + ($b >> 1) + (($a | $b) & 1)",
    "clamp": "least(greatest($a, $b), $c)",
    "max": "greatest($a, $b)",
    "min": "least($a, $b)",
    "mul_hi": "mul_hi($a, $b)",
    "mad_hi": "$R(mul_hi($a, $b)) + $rc",
    "mad_sat": "mad_sat($a, $b, $c)",
    "mul24": "$ra * $rb",
    "mad24": "$ra * $rb + $rc",
    "upsample": "u64($ra) << $bits / 2 | $rb",
}
_BITWISE = {
    "clz": "leading_zeros($a)",
    "ctz": "trailing_zeros($a)",
    "popcount": "ones($a)",
    "rotate": "rotated($a, $b)",
    "bitselect": "bit_cast<$R>(u$bits(bits_of($ra) & ~bits_of($rc) | bits_of($rb) & bits_of($rc)))",
}

# The result, and what is stored through the last operand.
_WITH_POINTER = {
    "fract": ("fraction_of<$R>($a)", "floor($a)"),
    "frexp": ("mantissa_of($a)", "exponent_of($a)"),
    "lgamma_r": ("lgamma($a)", "gamma_sign($a)"),
    "modf": ("copysign(fabs($a) == infinity() ? 0 : $a - trunc($a), $a)", "trunc($a)"),
    "remquo": ("remainder($a, $b)", "quotient_bits($a, $b)"),
    "sincos": ("sin($a)", "cos($a)"),
}


def _signed(text: str) -> str:
    return re.sub(r"\$([abc])\b", r"$s\1", text)


def _approximate(values: Values, i: Instruction, name: str) -> str:
    kind, _, plain = name.partition("_")
    is_fast = kind == "native" and values.spell(values.lane_type(i.type)) != "double"
    return values.formula((is_fast and _FAST.get(plain)) or _FLOATING[plain], i.type, i.operands)


def _with_pointer(values: Values, i: Instruction, name: str) -> str:
    *operands, pointer = i.operands
    result, second = _WITH_POINTER[name]
    type_id = values.pointee(pointer)
    if values.width(type_id) != values.width(i.type):
        raise UntranslatableError(f"{name} with a pointer to another type")
    stored = values.formula(second, type_id, operands)
    store = memory.store(values, type_id, values[pointer], values.layout(type_id).alignment, stored)
    return f"({store}, {values.formula(result, i.type, operands)})"


def _geometric(values: Values, i: Instruction, name: str) -> str:
    vector = wide_vector(values, "{} - {}" if name.endswith("distance") else "{}", i.operands)
    if name.endswith("normalize"):
        return values.formula(f"direction_of({vector}, $i)", i.type, ())
    if name.startswith("fast_"):
        return values.gather(i.type, [f"sqrt(dot_product({vector}, {vector}))"])
    return values.gather(i.type, [f"length_of({vector})"])


def _cross(values: Values, i: Instruction) -> str:
    a, b = ([values.fields(operand, lane)[""] for lane in range(3)] for operand in i.operands)
    lanes = [
        f"product({a[p]}, {b[q]}) - product({a[q]}, {b[p]})" for p, q in ((1, 2), (2, 0), (0, 1))
    ]
    return values.gather(i.type, [*lanes, "0"][: values.width(i.type)])


def _select(values: Values, i: Instruction) -> str:
    test = "$sc < 0" if values.width(i.type) > 1 else "$c"
    return values.formula(f"{test} ? $rb : $ra", i.type, i.operands)


def _shuffle(values: Values, i: Instruction) -> str:
    *sources, mask = i.operands
    width = values.width(values.type_of(sources[0]))
    first, last = (f"lane_of({values[sources[at]]}, $a % {width})" for at in (0, -1))
    return values.formula(f"$a / {width} % 2 ? {last} : {first}", i.type, [mask])


def _addresses(
    values: Values, name: str, type_id: int, offset: int, pointer: int
) -> tuple[int, list[str]]:
    """Return the size of an element that a `vload` or `vstore` moves, and the address of each."""
    width = values.width(type_id)
    size = 2 if "_half" in name else values.layout(values.lane_type(type_id)).size
    stride = size * (4 if width == 3 and "a_half" in name else width)
    start = f"{values[pointer]} + s64({values[offset]} * {stride}ull)"
    return size, [f"{start} + {lane * size}" for lane in range(width)]


def _vload(values: Values, i: Instruction, name: str) -> str:
    size, addresses = _addresses(values, name, i.type, *i.operands[:2])
    element = "f16" if "_half" in name else values.spell(values.lane_type(i.type))
    return values.gather(i.type, (f"load<{element}, {size}>({at})" for at in addresses))


def _vstore(values: Values, i: Instruction, name: str) -> str:
    data, offset, pointer, *mode = i.operands
    size, addresses = _addresses(values, name, values.type_of(data), offset, pointer)
    lanes = values.lanes(data)
    if "_half" in name:
        lanes = [f"rounded<f16, {mode[0] if mode else 0}>({lane})" for lane in lanes]
    return ", ".join(f"store<{size}>({at}, {x})" for at, x in zip(addresses, lanes, strict=True))


_HANDLERS: dict[str, Handler] = {
    **lanewise({**_FLOATING, **_BITWISE}),
    **lanewise({f"u_{name}": text for name, text in _UNSIGNED.items()}),
    **lanewise({f"s_{name}": _signed(text) for name, text in _UNSIGNED.items()}),
    "cross": _cross,
    "select": _select,
    **dict.fromkeys(("shuffle", "shuffle2"), _shuffle),
    "printf": printf,
    "prefetch": nothing,
}
_FAMILIES: dict[tuple[str, ...], Callable[[Values, Instruction, str], str]] = {
    ("half_", "native_"): _approximate,
    tuple(_WITH_POINTER): _with_pointer,
    ("distance", "length", "normalize", "fast_"): _geometric,
    ("vload",): _vload,
    ("vstore",): _vstore,
}


def library_call(values: Values, call: Instruction) -> str:
    """Spell a call of a function with no body. numba-dpex calls OpenCL's maths by mangled names."""
    callee, *arguments = call.operands
    symbol = values.module.linkage_names.get(callee, "")
    if symbol == ASSERT_FAIL:
        test, file, line, _, x, y, z, *_ = (values[each] for each in arguments)
        return f"__kernq_fail((const char*){test}, (const char*){file}, {line}, {x}, {y}, {z})"
    match = _MANGLED.fullmatch(symbol)
    length, rest = (int(match[1]), match[2]) if match else (0, "")
    name, types = rest[:length], rest[length:]
    text = {**_FLOATING, "isnan": "$a != $a", "isinf": "fabs($a) == infinity()"}.get(name)
    if text is None or not re.fullmatch("[fd]+[il]?", types) or len(types) != len(arguments):
        raise UntranslatableError(f"the function {symbol!r}, which it does not define")
    if types[1:] in ("i", "l"):
        text = text.replace("$b", "$T($sb)")
    return values.formula(text, call.type, arguments)


def extended(values: Values, instruction: Instruction) -> str:
    _, number, *operands = instruction.operands
    name, call = OPENCL_STD.get(number, ""), instruction._replace(operands=tuple(operands))
    if name in _HANDLERS:
        return _HANDLERS[name](values, call)
    for prefixes, handler in _FAMILIES.items():
        if name.startswith(prefixes):
            return handler(values, call, name)
    raise UntranslatableError(f"function {number} of the OpenCL.std set")
