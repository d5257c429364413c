"""Tables of OpenCL C expressions, each run over awkward operands. The SYCL device has the answers.

An expression sees `a`, `b` and `c` of the table's type `T`, and the int `n`.
"""

from dataclasses import dataclass

import numpy as np

ROWS = 512
INTEGERS = {
    f"{sign}{name}": np.dtype(f"{sign or 'i'}{size}")
    for name, size in {"char": 1, "short": 2, "int": 4, "long": 8}.items()
    for sign in ("", "u")
}
FLOATS = {"half": np.dtype("f2"), "float": np.dtype("f4"), "double": np.dtype("f8")}
DTYPES = INTEGERS | FLOATS
_MAD_SAT = "mad_sat(a, b, c)"
MODES = ("_rte", "_rtz", "_rtp", "_rtn")


@dataclass
class Table:
    name: str
    type: str
    result: str
    expressions: list
    ulps: int = 0
    tame: bool = False  # operands are of ordinary size, and errors count against that size

    def source(self):
        lines = "".join(f"*out++ = {each};\n" for each in self.expressions)
        return f"""
            #define T {self.type}
            #define T2 {self.type}2
            #define T3 {self.type}3
            #define T4 {self.type}4
            #define T8 {self.type}8
            kernel void {self.name}(global T* in, global {self.result}* out) {{
                size_t row = get_global_id(0);
                T a = in[3 * row], b = in[3 * row + 1], c = in[3 * row + 2], t;
                int n = row % 19 - 9, k;
                T4 u = (T4)(a, b, c, b), v = (T4)(c, a, a, b), w;
                out += row * {len(self.expressions)};
                {lines}
            }}
            #undef T\n#undef T2\n#undef T3\n#undef T4\n#undef T8
        """

    def arguments(self):
        return [self._operands(), np.zeros((ROWS, len(self.expressions)), DTYPES[self.result])]

    def check(self, found, expected):
        operands = self._operands()
        if _MAD_SAT in self.expressions:  # Intel's CPU runtime gets it wrong from 32 bits up
            limits, expected = np.iinfo(operands.dtype), expected.copy()
            exact = [min(max(a * b + c, limits.min), limits.max) for a, b, c in operands.tolist()]
            expected[:, self.expressions.index(_MAD_SAT)] = np.array(exact, operands.dtype)
        same = found == expected
        if found.dtype.kind == "f":
            with np.errstate(all="ignore"):
                scale = np.maximum(abs(expected), 16) if self.tame else abs(expected)
                same |= abs(found - expected) <= self.ulps * np.spacing(scale)
            if not self.tame:
                same &= np.signbit(found) == np.signbit(expected)
            same |= np.isnan(found) & np.isnan(expected)
        faults = [
            f"{self.expressions[at]} of {operands[row]}, n={row % 19 - 9}: "
            f"{found[row, at]!r}, not {expected[row, at]!r}"
            for at in np.flatnonzero(~same.all(axis=0))
            for row in np.flatnonzero(~same[:, at])[:2]
        ]
        assert not faults, "\n".join(faults)

    def _operands(self):
        random, dtype, shape = np.random.default_rng(0), DTYPES[self.type], (ROWS, 3)
        wild = random.integers(0, 256, 3 * ROWS * dtype.itemsize, np.uint8).view(dtype)
        if dtype.kind == "f":
            limits, ordinary = np.finfo(dtype), random.uniform(-4, 4, shape).astype(dtype)
            if self.tame:
                return ordinary
            edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255.5, np.inf, np.nan]
            edges = np.array([*edges, limits.max, limits.tiny, limits.smallest_subnormal], dtype)
            edges = np.concatenate([edges, -edges])
            wild[np.isnan(wild)] = 7  # a signalling NaN has no defined treatment
        else:
            limits, ordinary = np.iinfo(dtype), random.integers(-100, 100, shape).astype(dtype)
            edges = np.array(
                [0, 1, 2, limits.min, limits.min + 1, limits.max - 1, limits.max], dtype
            )
        choices = [wild.reshape(shape), ordinary, random.choice(edges, shape)]
        return np.choose(random.integers(0, 3, shape), choices)


def _calls(names, arguments):
    return [f"{name}({arguments})" for name in names.split()]


def _integer_tables(name):
    unsigned = name if name[0] == "u" else f"u{name}"
    expressions = [
        *(f"1u * ({unsigned})a {sign} ({unsigned})b" for sign in "+-*"),
        *(f"a {sign} b" for sign in ("&", "|", "^", "<", "<=", ">", ">=", "==", "!=", "&&", ">>")),
        *(f"b == 0 || b == (T)-1 ? 0 : a {sign} b" for sign in "/%"),
        f"({unsigned})a << b",
        "~a",
        *_calls("abs clz ctz popcount", "a"),
        *_calls("abs_diff add_sat sub_sat hadd rhadd max min mul_hi rotate", "a, b"),
        *_calls("mad_hi mad_sat bitselect select", "a, b, c"),
        "clamp(a, min(b, c), max(b, c))",
        "(u >> v).y ^ (u < v).x ^ select(u, v, u).z",
        "shuffle2(u, v, as_" + unsigned + "4(v)).y",
        "u[row % 4]",
        "(w = u, w[row % 4] = 5, w.z)",
        "any(u < v) + 2 * all(u <= v)",
        "vload3(row, in).z",
    ]
    if DTYPES[name].itemsize < 8:
        expressions.append(f"upsample(a, ({unsigned})b)")
    if DTYPES[name].itemsize == 4:
        expressions += ["mul24(a >> 20, b >> 20)", "mad24(a >> 20, b >> 20, c >> 2)"]
    expressions += [f"convert_{other}_sat(a)" for other in INTEGERS]
    yield Table(f"{name}_exact", name, "long", expressions)
    if name in ("int", "long", "ulong"):
        casts = [f"convert_{other}{mode}(a)" for other in FLOATS for mode in MODES]
        yield Table(f"{name}_to_float", name, "double", casts)


def _float_tables(name):
    exact = [
        *(f"a {sign} b" for sign in ("+", "-", "*", "<", "<=", ">", ">=", "==", "!=")),
        "!(a < b)",
        "-a",
        *_calls("ceil floor rint round trunc fabs logb sign isnan isinf isfinite isnormal", "a"),
        *_calls("copysign fdim fmod nextafter islessgreater isordered isunordered", "a, b"),
        *(f"fabs({call})" for call in _calls("fmax fmin maxmag minmag remainder", "a, b")),
        *_calls("fma bitselect", "a, b, c"),
        "signbit(a)",
        "ldexp(a, n)",
        "ilogb(a) / 65536 + ilogb(a) % 65536",
        *("fract(isfinite(a) && a != 0 ? a : 1, &t)", "t", "modf(a, &t)", "t", "frexp(a, &k)", "k"),
        "(remquo(a, b, &k), isfinite(a) && fabs(b) > 0 ? k % 128 : 0)",
        "(fract(u, &w), w.y)",
        "select(u, v, u < v).x",
    ]
    yield Table(f"{name}_exact", name, name, exact)
    narrowed = [f"convert_{other}{mode}(a)" for other in FLOATS for mode in MODES]
    yield Table(f"{name}_to_float", name, "double", narrowed)
    whole = [f"convert_{other}_sat{mode}(a)" for other in INTEGERS for mode in MODES]
    whole.remove("convert_uint_sat_rtz(a)")  # Intel's makes a NaN 2**31, where 0 is due
    yield Table(f"{name}_to_integer", name, "long", whole)
    rounded = [
        "a / b",
        *_calls("acos acosh acospi asin asinh asinpi atan atanh atanpi cbrt cos cosh cospi", "a"),
        *_calls("erf erfc exp exp2 exp10 expm1 log log2 log10 log1p rsqrt sin sinh sinpi", "a"),
        *_calls("sqrt tan tanh tanpi tgamma degrees radians", "a"),
        *_calls("atan2 atan2pi hypot pow powr", "a, b"),
        *_calls("pown rootn", "a, n"),
        *("sincos(a, &t)", "t"),
    ]
    yield Table(f"{name}_rounded", name, name, rounded, ulps=2 if name == "half" else 8)
    composed = [
        *_calls("mad mix", "a, b, c"),
        *(
            "smoothstep((T)-3, (T)2, a)",
            "clamp(a, (T)-1, (T)2)",
            "step(a, b)",
            "lgamma_r(a, &k)",
            "a == floor(a) ? 0 : k",
        ),
        "dot(u, v)",
        *("length(u.xyz)", "normalize(u).y", "cross(u, v).x", "cross(u.xyz, v.xyz).z"),
    ]
    if name != "half":  # Intel's are wrong for halves
        composed += ["distance(u, v)", "length(a)"]
    if name == "float":
        composed += ["fast_length(u)", "fast_distance(u, v)", "fast_normalize(u).x"]
        composed += [
            "native_sin(a)",
            "native_exp(a - 4)",
            "native_log(fabs(a))",
            "half_sqrt(fabs(a))",
        ]
        composed += ["native_divide(a, 3)", "native_powr(fabs(a), 1.5f)", "native_rsqrt(5 + a)"]
    yield Table(f"{name}_composed", name, name, composed, 512 if name == "float" else 8, tame=True)


PROGRAMS = {
    "integers": [table for name in INTEGERS for table in _integer_tables(name)],
    "floats": [table for name in FLOATS for table in _float_tables(name)],
}
