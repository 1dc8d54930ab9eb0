"""Elementwise functions, built from operations that every target has, with XLA's edge cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from cbwk_jax.kernel.graph import Node, apply, bitcast, const, convert, full, literal, where

# Giles 2010, "Approximating the erfinv function": the centre and the tails, highest power first.
_ERF_INV_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_ERF_INV_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def clamp(low: Any, x: Node, high: Any) -> Node:
    return apply("min", apply("max", x, low), high)


def _as_kind(x: Node, kind: str) -> Node:
    return bitcast(x, f"{kind}{x.dtype.itemsize}")


def total_order(x: Node) -> Node:
    """Integers that are ordered as −NaN < −∞ < −0 < 0 < ∞ < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = _as_kind(x, "i")
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def pair(real: Node, imaginary: Node) -> Node:
    """A complex64, stored as the bits of its two parts."""
    low, high = (convert(_as_kind(x, "u"), np.uint64) for x in (real, imaginary))
    return bitcast(low | apply("shl", high, 32), np.complex64)


def half(which: int, x: Node) -> Node:
    return _as_kind(convert(apply("lshr", _as_kind(x, "u"), 32 * which), np.uint32), "f")


def sign(x: Node) -> Node:
    negative = x if x.dtype.kind == "u" else where(x < 0, -1, x)
    return where(x > 0, 1, negative)


def divide(op: str, x: Node, y: Node) -> Node:
    """`div` or `rem`. Integers must not trap: x/0 is all ones, x % 0 is x, and overflow wraps."""
    if x.dtype.kind == "f":
        return apply("div" if op == "div" else "fmod", x, y)
    traps = by_zero = apply("eq", y, 0)
    if x.dtype.kind == "i":
        minus_one = apply("eq", y, -1)
        if minus_one.kind != "const" or minus_one is const(True):
            traps = by_zero | (minus_one & apply("eq", x, np.iinfo(x.dtype).min))
    undefined = ~const(0, x.dtype) if op == "div" else x
    return where(by_zero, undefined, apply(op, x, where(traps, 1, y)))


def shift(op: str, x: Node, by: Node) -> Node:
    """A shift by the width or more, or by a negative number, moves every bit out."""
    last = 8 * x.dtype.itemsize - 1
    if (known := literal(by)) is not None and 0 <= known <= last:
        return apply(op, x, by)
    within = (by >= 0) & (by <= last)
    moved = apply(op, x, where(within, by, last))
    return moved if op == "ashr" else where(within, moved, 0)


def integer_pow(x: Node, *, y: int) -> Node:
    if y < 0:
        return 1 / integer_pow(x, y=-y)
    if y < 2:
        return x if y else full(x.shape, 1, x.dtype)
    even = integer_pow(x * x, y=y // 2)
    return even * x if y % 2 else even


def polynomial(x: Node, coefficients: Sequence[Any]) -> Node:
    """Horner's rule, from the highest power."""
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = apply("fma", value, x, coefficient)
    return value


def _ln2(x: Node) -> tuple[float, float]:
    """ln 2 in two parts: a short head whose integer multiples are exact, and the remainder."""
    scale = 2 ** (3 * x.dtype.itemsize)
    head = round(math.log(2) * scale) / scale
    return head, float(Decimal(2).ln() - Decimal(head))


def _small_expm1(x: Node) -> Node:
    """Taylor's series, for |x| up to ln(2)/2."""
    n = 7 if x.dtype.itemsize == 4 else 13
    return x * polynomial(x, [1 / math.factorial(k) for k in range(n, 0, -1)])


def exp(x: Node) -> Node:
    """2ⁿ eʳ, with n the nearest integer to x/ln 2."""
    info, (head, rest) = np.finfo(x.dtype), _ln2(x)
    x = clamp(-0.75 * info.maxexp, x, 0.75 * info.maxexp)
    rounder = const(1.5 * 2.0**info.nmant, x.dtype)  # adding it leaves n in the low bits
    shifted = apply("fma", x, 1 / math.log(2), rounder)
    n, whole = shifted - rounder, _as_kind(shifted, "i") - _as_kind(rounder, "i")
    value = 1 + _small_expm1(apply("fma", n, -rest, apply("fma", n, -head, x)))
    part = apply("ashr", whole, 1)
    for power in (part, whole - part):  # in two steps, since 2ⁿ alone may overflow
        value = value * _as_kind(apply("shl", power + (info.maxexp - 1), info.nmant), "f")
    return value


def expm1(x: Node) -> Node:
    return where(abs(x) < math.log(2) / 2, _small_expm1(x), exp(x) - 1)


def log(x: Node) -> Node:
    """n ln 2 + 2 artanh((m − 1)/(m + 1)), for x = 2ⁿ m with m between √½ and √2."""
    digits, (head, rest), bits = np.finfo(x.dtype).nmant, _ln2(x), _as_kind(x, "i")
    whole = apply("ashr", bits - _as_kind(const(math.sqrt(0.5), x.dtype), "i"), digits)
    m = _as_kind(bits - apply("shl", whole, digits), "f")
    n, s = convert(convert(whole, np.int32), x.dtype), (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / k for k in range(9 if digits < 52 else 21, 0, -2)])
    value = apply("fma", n, head, apply("fma", n, rest, series))
    edge = where(apply("eq", x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), value, edge)


def log1p(x: Node) -> Node:
    """ln(1 + x), plus the first-order effect of what rounding 1 + x lost."""
    near = 1 + x
    return log(near) + where((near > 0) & (near < math.inf), (x - (near - 1)) / near, 0)


def power(x: Node, y: Node) -> Node:
    """xʸ. For float32 it is exp(y ln|x|) in float64, which a GPU can compute without a library."""
    y = convert(y, x.dtype)
    if x.dtype.itemsize == 8:
        return apply("pow", x, y)
    size = convert(exp(convert(y, np.float64) * log(convert(abs(x), np.float64))), x.dtype)
    size = where(apply("eq", abs(x), 1) & ~is_nan(y), 1, size)
    is_whole, is_even = (apply("eq", apply("floor", z), z) for z in (y, y * 0.5))
    value = where(is_whole & ~is_even, apply("copysign", size, x), size)
    value = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, value)
    return where(apply("eq", y, 0) | apply("eq", x, 1), 1, value)


def next_after(x: Node, y: Node) -> Node:
    bits, wanted = _as_kind(x, "i"), _as_kind(y, "i")
    sign, size, other = wanted & np.iinfo(bits.dtype).min, abs(x), abs(y)
    shrinks = ((bits ^ wanted) < 0) | (_as_kind(other, "i") < _as_kind(size, "i"))
    step = _as_kind(where(shrinks, bits - 1, bits + 1), "f")
    step = where(apply("eq", _as_kind(size, "i"), 0), _as_kind(sign | 1, "f"), step)
    return where(is_nan(x) | is_nan(y), math.nan, where(apply("eq", x, y), y, step))


def tanh(x: Node) -> Node:
    t = expm1(-2 * abs(x))
    return apply("copysign", t / (t + 2), x)


def log_add_exp(x: Node, y: Node) -> Node:
    gap = x - y
    return where(is_nan(gap), x + y, apply("max", x, y) + log1p(exp(-abs(gap))))


def erf_inv(x: Node) -> Node:
    w = -log((1 - x) * (1 + x))
    central = w < 5
    pairs = zip(_ERF_INV_CENTRE, _ERF_INV_TAILS, strict=True)
    coefficients = [where(central, const(a, x.dtype), b) for a, b in pairs]
    y = abs(x) * polynomial(where(central, w - 2.5, apply("sqrt", w) - 3), coefficients)
    if x.dtype.itemsize == 8:
        # The fit covers only float32's range. Beyond it, start from erfc y ≈ exp(−y²)/(y√π).
        y = where(w > 16, apply("sqrt", w - 0.5 * log(w * (math.pi / 4))), y)
        for _ in range(2):  # Halley's method
            miss = where(y < 0.5, apply("erf", y) - abs(x), (1 - abs(x)) - apply("erfc", y))
            step = miss * exp(y * y) * (math.sqrt(math.pi) / 2)
            y = y - step / (1 + y * step)
    return apply("copysign", where(apply("eq", abs(x), 1), math.inf, y), x)
