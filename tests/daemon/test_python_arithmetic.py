"""Python kernels compute what Python and NumPy compute, or say where they may not."""

import cmath
import math
import warnings

import numpy as np
import pytest

from tests.support import languages
from tests.support.daemon import failure
from tests.support.python_tables import ROWS, TABLES

HEAD = "import math\nimport numpy as np\n"


@pytest.fixture
def python(gpu):
    languages.require(gpu, "python")
    return lambda source: gpu.compile(source, language="python")


def kernel_of(python, body):
    lines = ["def k(item, x, out):", "i = item.get_id(0)", "a, b = x[i], x[-1 - i]"]
    return python(HEAD + "\n    ".join([*lines, *body.split("\n")]))["k"]


@pytest.mark.filterwarnings("ignore:In a kernel")
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_seeded_values(python, table):
    arguments = table.arguments()
    is_checked = table.name.endswith(("-int64-int16", "-complex64", "-float64-float64"))
    python(table.source())["k"].run(*arguments, global_size=ROWS, checked=is_checked)
    assert table.differences(*arguments) == []


@pytest.mark.parametrize(
    ("dtype", "risky", "words", "cured"),
    [
        ("u4", "h = a * 69069\nout[i] = h ^ h >> 16", "`\\*` on uint32", "np.uint32(a * 69069)"),
        ("u1", "h = a + b\nout[i] = h // 2", "`\\+` on uint8", "np.uint8(a + b)"),
        ("i2", "h = a << 9\nout[i] = h", "`<<` on int16", "np.int16(a << 9)"),
        ("u2", "h = -a\nout[i] = h > 9", "`-` on uint16", "np.uint16(-a)"),
        ("u8", "h = a + i\nout[i] = h >> 33", "a uint64 and a signed", "a + np.uint64(i)"),
    ],
)
def test_a_risk_of_overflow_gets_a_warning_whose_cure_works(python, dtype, risky, words, cured):
    x = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, 64, dtype)
    out, expected = np.zeros((2, 64), np.int64)
    for i, (a, b) in enumerate(zip(x, x[::-1], strict=True)):
        with np.errstate(over="ignore"):
            exec(risky, {"a": a, "b": b, "i": i, "out": expected})

    kernel = kernel_of(python, risky)
    with pytest.warns(RuntimeWarning, match=words) as caught:
        kernel.run(x, out, global_size=64)
    assert [(each.filename, each.lineno) for each in caught] == [("<source>", 6)]
    assert "<source>:6: warning: " in kernel.program.log
    assert out.tolist() != expected.tolist()

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        kernel_of(python, f"h = {cured}\n{risky.splitlines()[1]}").run(x, out, global_size=64)
    assert out.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "body",
    [
        "best = START\nfor j in range(2):\n  if x[j] > best: best = x[j]\nout[i] = best",
        "out[i] = x[0] + 0 if a > 0 else START",
        "out[i] = pick(x[0], a)",
    ],
)
def test_an_integer_that_shares_a_variable_with_a_float_gets_a_warning(python, body):
    x, out = np.array([2**53 + 1, 5]), np.zeros(2, np.int64)

    def run(start):
        helper = f"def pick(v, a):\n    if a > 0:\n        return v\n    return {start}\n"
        lines = ["def k(item, x, out):", "i = item.get_id(0)", "a = x[1]", *body.split("\n")]
        source = HEAD + helper + "\n    ".join(lines).replace("START", start)
        python(source)["k"].run(x, out, global_size=2)

    with pytest.warns(RuntimeWarning, match="may also be a float"):
        run("-math.inf")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run("-2**63")
    assert out.tolist() == [2**53 + 1] * 2


@pytest.mark.filterwarnings("error:In a kernel")
def test_integers_that_cannot_differ_get_no_warning(python):
    body = """total = 0
for j in range(a & 3): total += x[(a & 7) + j]
out[i] = total + (255 - a) // 2 + ((a & 15) * 3 >> 1) + (a * b & 255) // 3 + (int(a) + b) // 2
x[i + 64] = a * a + 3 * b - 1"""
    x = np.random.default_rng(0).integers(0, 256, 192, np.uint8)
    a, b, out = x[:64].astype(int), x[:-65:-1].astype(int), np.zeros(64, np.int64)
    kernel_of(python, body).run(x, out, global_size=64)
    totals = [x[n & 7 :][: n & 3].sum(dtype=int) for n in a]
    expected = totals + (255 - a) // 2 + ((a & 15) * 3 >> 1) + (a * b & 255) // 3 + (a + b) // 2
    assert out.tolist() == expected.tolist()
    assert x[64:128].tolist() == ((a * a + 3 * b - 1) % 256).tolist()


@pytest.mark.parametrize(
    ("body", "words"),
    [("out[i] = 2 ** -(i * 0)", "2.0 \\*\\* -n"), ("out[item.get_id(1)] = 1", "no dimension 1")],
)
def test_other_warnings(python, body, words):
    with pytest.warns(RuntimeWarning, match=words):
        kernel_of(python, body).run(np.zeros(1), np.zeros(1), global_size=1)


def test_a_float32_is_compared_with_a_python_float_as_numpy_does(python):
    kernel = python("def k(item, x, t, out): out[0] = x[0] > t")["k"]
    x, out = np.float32([0.1]), np.zeros(1, bool)
    for threshold in (0.1, np.float64(0.1)):
        kernel.run(x, threshold, out, global_size=1)
        assert out[0] == (type(threshold) is np.float64)


@pytest.mark.filterwarnings("error:In a kernel")
def test_a_floor_is_an_index_and_holds_any_float(python):
    source = """if True:
        import math

        def cell(v):
            return math.floor(v), math.ceil(v / 2)

        def k(item, x, grid):
            i = item.get_id(0)
            row, column = cell(x[i])
            if row < 0:
                row = 0
            grid[row, column] = (row * 73856093 ^ column) + (10, 20, 30)[column] + len(range(row))
            x[i] = max(math.floor(x[i] * 1e300) * 2, -9) + (1.0, 2)[abs(column - 1)]
    """
    found, expected = ([np.array([-0.5, 1.5, 3.5]), np.zeros((4, 3), np.int64)] for _ in range(2))
    python(source)["k"].run(*found, global_size=3)
    exec(source, plain := {})
    for i in range(3):
        plain["k"](type("Item", (), {"get_id": lambda _, i=i: i}), *expected)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


FLOORS = [
    *("w + n", "n - w", "w * (i + 2)", "-w", "abs(w - n)", "w // (i + 2)", "w % (i + 7)"),
    *("(w + n) % 1000003", "min(w, n)", "max(n, w, 3)", "w if i % 2 else n", "w + n > w + n - 1"),
    *("int(w) + True", "(w * 6364136223846793005 ^ n) & 0xFFFF", "divmod(w, -3 - i)[1]"),
    *("min(w, 2**40) ** 2 % 977 if w > 0 else 0", "len(range(max(w, 0), 5))", "w in (n, -3)"),
]


@pytest.mark.filterwarnings("error:In a kernel")
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_floor_is_pythons_integer_at_any_size(python, dtype):
    lines = ["def k(item, x, ns, real, exact):", "i = item.get_id(0)"]
    lines += ["w, n = math.floor(x[i]), ns[i]", "if i == 0: print(w)"]
    lines += [f"real[i, {at}] = exact[i, {at}] = {form}" for at, form in enumerate(FLOORS)]
    x = np.array([-2.5, 7.5, 2.0**63, -(2.0**63), 2.0**64, 1e19, -1e25, 3e38, -3e38, 5], dtype)
    ns = np.array([2**53 + 1, -(2**60) - 1, 5, -7, 2**53 + 1, -3, 9, 0, 1, 2**63 - 1])
    real, exact = (np.zeros((len(x), len(FLOORS)), kind) for kind in ("f8", "i8"))
    kernel = python(HEAD + "\n    ".join(lines))["k"]
    assert float(kernel.run(x, ns, real, exact, global_size=len(x)).output) == -3
    for i, at in np.ndindex(real.shape):
        w, form = math.floor(x[i]), FLOORS[at]
        expected = int(eval(form, {"w": w, "n": int(ns[i]), "i": i}))
        assert real[i, at] == pytest.approx(expected, rel=1e-15, abs=0), (form, i)
        if abs(expected) < 2**63 and not ("//" in form and abs(w) >= 2**63):
            assert exact[i, at] == expected, (form, i)


def test_a_floor_that_no_integer_holds_fails_a_function_that_needs_every_digit(python):
    kernel, out = kernel_of(python, "out[i] = math.gcd(math.floor(a), 6)"), np.zeros(1)
    kernel.run(np.array([-8.5]), out, global_size=1)
    assert out == 3
    failure("KERNEL_FAULT", kernel.run, np.array([1e300]), out, global_size=1)


def test_a_loop_may_carry_a_complex_number(python):
    body = "z = 0j\nfor n in range(int(b.real)):\n z = z * z + a\n if abs(z) > 2: break\nout[i] = z"
    x, out = np.repeat([0.1 + 0.2j, 0.9j, 3, 5], 16), np.zeros(64, complex)
    kernel_of(python, body).run(x, out, global_size=64)
    for i, (a, b) in enumerate(zip(x, x[::-1], strict=True)):
        exec(body, {"a": a, "b": b, "i": 0, "out": (expected := [0])})
        assert cmath.isclose(out[i], expected[0])


def test_a_kernel_that_calls_math_is_padded(python):
    x, out = np.arange(10_007.0), np.zeros(10_007)
    body = "out[i] = math.sqrt(a) + np.exp(-a) + a**0.5 + a % 3 + math.isnan(a) + math.gcd(i, 6)"
    report = kernel_of(python, body).run(x, out, global_size=len(x))
    assert report.local_size[0] > 1
    gcds = [math.gcd(i, 6) for i in range(len(x))]
    np.testing.assert_allclose(out, 2 * np.sqrt(x) + np.exp(-x) + x % 3 + gcds)
