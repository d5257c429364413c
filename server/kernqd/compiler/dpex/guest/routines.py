"""Arithmetic that is compiled into kernels. The rules convert the operands first.

`type(x)(1)` keeps a float32 from becoming a float64. A `raise` fails the job, and stands only
where Python and NumPy have no value to give, or none that a machine type can hold.
"""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from .repairs import load

_PrivateArray = load("numba_dpex.kernel_api").PrivateArray
_MOST_PARTIALS = 48  # doubles that do not overlap: 2,098 bits of range, at 53 each


def unsigned_by_signed(a: Any, b: Any) -> Any:
    size = np.uint64(abs(b))
    quotient, rest = np.int64(a // size), np.int64(a % size)
    if b >= 0:
        return quotient, rest
    return (-quotient - 1, rest + b) if rest else (-quotient, rest)


def signed_by_unsigned(a: Any, b: Any) -> Any:
    size = np.uint64(abs(a))
    quotient, rest = np.int64(size // b), size % b
    if a >= 0:
        return quotient, rest
    return (-quotient - 1, b - rest) if rest else (-quotient, rest)


def float_divmod(a: Any, b: Any) -> Any:
    zero, one = type(a)(0), type(a)(1)
    rest = math.fmod(a, b)
    if b == zero:
        return a / b, rest
    quotient = (a - rest) / b
    if rest == zero:
        rest = math.copysign(zero, b)
    elif (b < zero) != (rest < zero):
        rest += b
        quotient -= one
    if quotient == zero:
        return math.copysign(zero, a / b), rest
    whole = np.floor(quotient)
    return (whole + one if quotient - whole > type(a)(0.5) else whole), rest


def truncated_remainder(a: Any, b: Any) -> Any:
    rest = a % b
    return rest - b if rest != 0 and (a < 0) != (b < 0) else rest


def exact_integer(nearest: Any, bits: Any) -> Any:
    if type(nearest)(bits) != nearest:
        raise OverflowError
    return bits


def whole_divmod(a: Any, a_bits: Any, b: Any, b_bits: Any, lost: Any) -> Any:
    """Return whether the quotient's bits are right, and both halves of it and of the rest.

    `lost` is what the float `a` lacks of the dividend.
    """
    real = type(a)
    is_plain_divisor = real(b_bits) == b
    if is_plain_divisor and real(a_bits) == a:
        bits, rest_bits = divmod(a_bits, b_bits)
        estimate = -a if b_bits == -1 else real(bits)
        return True, estimate, bits, real(rest_bits), rest_bits
    quotient, rest = divmod(a, b)
    rest_bits = np.int64(rest)
    if is_plain_divisor and rest == rest:
        rest_bits = (rest_bits + lost % b_bits) % b_bits
        rest = real(rest_bits)
    return False, quotient, np.int64(0), rest, rest_bits


def integer_power(base: Any, exponent: Any) -> Any:
    if exponent < 0 and base != 1 and base != -1:
        raise ValueError
    result, left = type(base)(1), np.uint64(exponent)
    while left:
        if left & 1:
            result *= base
        base *= base
        left >>= 1
    return result


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    if exponent < 0 or modulus == 0:
        raise ValueError
    size = np.uint64(abs(modulus))

    def times(a: Any, b: Any) -> Any:
        if size >> 32 == 0:
            return a * b % size
        total = np.uint64(0)
        while b:  # by doubling, since the product needs 128 bits
            if b & 1:
                total = total - (size - a) if total >= size - a else total + a
            a = a - (size - a) if a >= size - a else a + a
            b >>= 1
        return total

    result, factor, left = np.uint64(1) % size, np.uint64(base % size), np.uint64(exponent)
    while left:
        if left & 1:
            result = times(result, factor)
        factor = times(factor, factor)
        left >>= 1
    return result - size if modulus < 0 and result else result


def float_to_integer_power(base: Any, exponent: Any) -> Any:
    size = abs(base) ** type(base)(exponent)
    is_odd = exponent & 1 and abs(exponent) < 1 << 53  # Python makes it a float64, not a float32
    return math.copysign(size, base) if is_odd else size


def complex_power(base: Any, exponent: Any) -> Any:
    one, count = type(base)(1), exponent.real
    if exponent.imag or count != np.floor(count) or abs(count) >= np.float32(100):
        if not base and count > np.float32(0):
            return type(base)(0)
        return cmath.exp(exponent * cmath.log(base))
    result, left = one, int(abs(count))
    while left:
        if left & 1:
            result *= base
        base *= base
        left >>= 1
    return one / result if count < np.float32(0) else result


def magnitude(z: Any) -> Any:
    return math.hypot(z.real, z.imag)


def round_integer(x: Any, digits: Any) -> Any:
    if digits >= 0:
        return x
    if digits < -19:
        return type(x)(0)
    unit = np.uint64(10) ** -digits
    count, rest = divmod(np.uint64(abs(x)), unit)
    if rest > unit - rest or (rest == unit - rest and count & 1):
        count += 1
    return type(x)(-(count * unit) if x < 0 else count * unit)


def round_float(x: Any, digits: Any) -> Any:
    scale = type(x)(1)
    for _ in range(min(abs(digits), 400)):
        scale *= type(x)(10)
    if digits < 0:
        return np.rint(x / scale) * scale if math.isfinite(scale) else x * type(x)(0)
    return np.rint(x * scale) / scale if math.isfinite(x * scale) else x


def gcd(a: Any, b: Any) -> Any:
    x, y = np.uint64(abs(a)), np.uint64(abs(b))
    while y:
        x, y = y, x % y
    return x


def lcm(a: Any, b: Any) -> Any:
    return np.uint64(abs(a)) // np.uint64(math.gcd(a, b)) * np.uint64(abs(b))


def isqrt(n: Any) -> Any:
    if n < 0:
        raise ValueError
    rest, root, bit = np.uint64(n), np.uint64(0), np.uint64(1 << 62)
    while bit:
        if rest >= root + bit:
            rest -= root + bit
            root += 2 * bit
        root >>= 1
        bit >>= 2
    return root


def factorial(n: Any) -> Any:
    return math.perm(n, n)


def perm(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError
    if k > n:
        return 0
    result = 1
    for factor in range(n - k + 1, n + 1):
        if result > 0x7FFF_FFFF_FFFF_FFFF // factor:
            raise OverflowError
        result *= factor
    return result


def comb(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError
    if k > n:
        return 0
    result = 1
    for step in range(1, min(k, n - k) + 1):
        common = math.gcd(result, step)
        result, factor = result // common, (n - step + 1) // (step // common)
        if result > 0x7FFF_FFFF_FFFF_FFFF // factor:
            raise OverflowError
        result *= factor
    return result


def modf(x: Any) -> Any:
    whole = np.trunc(x)
    return math.copysign(type(x)(0) if math.isinf(x) else x - whole, x), whole


def ulp(x: Any) -> Any:
    x = abs(x)
    above = np.nextafter(x, type(x)(math.inf))
    return x - np.nextafter(x, type(x)(0)) if math.isinf(above) else above - x


def isclose(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    gap = abs(a - b)
    is_near = gap <= relative * max(abs(a), abs(b)) or gap <= absolute
    return a == b or (is_near and math.isfinite(a) and math.isfinite(b))


def logaddexp(a: Any, b: Any) -> Any:
    if a == b:
        return a + type(a)(0.6931471805599453)
    return np.maximum(a, b) + math.log1p(math.exp(-abs(a - b)))


def sign(x: Any) -> Any:
    zero = type(x)(0)
    return x if x != x else type(x)(np.int8((x > zero) - (x < zero)))


def total(values: Any, start: Any) -> Any:
    for value in values:
        start += type(start)(value)
    return start


def product(values: Any, start: Any) -> Any:
    for value in values:
        start *= type(start)(value)
    return start


def dist(p: Any, q: Any, start: Any) -> Any:
    if len(p) != len(q):
        raise ValueError
    for axis in range(len(p)):
        start = math.hypot(start, type(start)(p[axis]) - type(start)(q[axis]))
    return start


def fsum(values: Any, start: Any) -> Any:
    """Keeps the exact sum as floats that do not overlap (Shewchuk), and rounds it once."""
    partials, count, plain = _PrivateArray(_MOST_PARTIALS, np.float64), 0, start
    for value in values:
        x, kept = np.float64(value), 0
        plain += x
        if not math.isfinite(plain):
            continue
        for at in range(count):
            y = partials[at]
            high = x + y
            low = y - (high - x) if abs(x) >= abs(y) else x - (high - y)
            if low:
                partials[kept] = low
                kept += 1
            x = high
        if kept == _MOST_PARTIALS:
            raise OverflowError
        partials[kept], count = x, kept + 1
    if not math.isfinite(plain):
        return plain
    high, low = start, start
    while count and not low:
        count -= 1
        x = high
        high = x + partials[count]
        low = partials[count] - (high - x)
    # A tie is no tie if what is left leans the same way.
    if count and (low < 0) == (partials[count - 1] < 0) and high + 2 * low - high == 2 * low:
        return high + 2 * low
    return high
