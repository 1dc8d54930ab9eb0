"""Argument checks whose errors name the argument. A traced value is checked by its shape alone."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.machine import device_memory, free_memory

MAX_TABLE_SIZE = 1_000_000_000  # numbers in the features made from a file or a frame


def traced(*values: Any) -> bool:
    """Whether any leaf is being traced by the caller's own `jit` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def refuse_entries(name: str, values: np.ndarray, bad: np.ndarray, rule: str) -> None:
    """Raise for the first entry where `bad` holds."""
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{where} must be {rule}, got {values[index]:g}")


def array(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    may_be_infinite: bool = False,
) -> Any:
    """Finite numbers in the working precision: a NumPy array, or a JAX one if traced."""
    if traced(value):
        return jnp.asarray(value, float).astype(jnp.result_type(float))
    try:
        given = np.asarray(value)
        if given.dtype == object and all(isinstance(x, Real | Decimal) for x in given.flat):
            given = given.astype(float)
        if given.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{name} must be a number or a rectangular array of numbers, got {reprlib.repr(value)}"
        ) from None
    with np.errstate(over="ignore"):
        # Copy a small array, so that a part does not change if the caller later overwrites it.
        cast = given.astype(jnp.result_type(float), copy=given.size < 2**16)
    is_bad = ~np.isfinite(cast) & ~(may_be_infinite & np.isinf(given))
    refuse_entries(name, given, is_bad, f"finite in {cast.dtype}{', or inf' * may_be_infinite}")
    if above is not None:
        refuse_entries(name, given, cast <= above, f"above {above:g}")
    if at_least is not None:
        refuse_entries(name, given, cast < at_least, f"at least {at_least:g}")
    if at_most is not None:
        refuse_entries(name, given, cast > at_most, f"at most {at_most:g}")
    return cast


def amounts(name: str, value: Any) -> Any:
    """Budgets, which may be 0 or infinite."""
    checked = array(name, value, at_least=0, may_be_infinite=True)
    if not traced(value):
        given = np.asarray(value)
        underflows = (checked == 0) & (given > 0)
        refuse_entries(name, given, underflows, f"0 or above 0 in {checked.dtype}")
    return checked


def number(name: str, value: Any, **limits: Any) -> Array:
    """One finite number, of one dtype however it was written, so that it compiles once."""
    checked = array(name, value, **limits)
    if checked.ndim:
        raise ValueError(f"{name} must be one number, got shape {checked.shape}")
    return checked


def optional_number(name: str, value: Any, **limits: float) -> Array | None:
    """`number`, or None, which asks for a default that depends on the problem."""
    return None if value is None else number(name, value, **limits)


def count(name: str, value: Any, *, at_least: int = 1, at_most: int = 2**31 - 1) -> int:
    """A whole number that fixes a shape."""
    try:
        whole = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a plain integer, got {reprlib.repr(value)}") from None
    if not at_least <= whole <= at_most:
        raise ValueError(f"{name} must be from {at_least} to {at_most}, got {whole}")
    return whole


def word(name: str, value: Any) -> Any:
    """A seed or a trial number, as 32 bits."""
    if not traced(value):
        return np.uint32(count(name, value, at_least=0, at_most=2**32 - 1))
    if jnp.ndim(value) or not jnp.issubdtype(value.dtype, jnp.integer):
        raise ValueError(f"{name} must be one integer, got {value.dtype}{list(value.shape)}")
    return value.astype(jnp.uint32)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """One of a few names."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, got {value!r}")
    return value


def is_scaled(units: Any) -> bool:
    return choice("units", units, ("ranges", "raw")) == "ranges"


def kind(name: str, value: Any, cls: type, example: str) -> Any:
    """An instance of `cls` that is a pytree."""
    if not isinstance(value, cls):
        raise TypeError(f"{name} must be like {example}, got {reprlib.repr(value)}")
    if jax.tree_util.all_leaves([value]):
        raise TypeError(f"{name}'s class {type(value).__name__} needs the @component decorator")
    return value


def shapes(what: str, arrays: Any, expected: tuple[int, ...]) -> None:
    """Check the results of a user's part, since a wrong shape could broadcast unnoticed."""
    for found in map(jnp.shape, jax.tree.leaves(arrays)):
        if found != expected:
            raise AssertionError(f"{what} must have shape {list(expected)}, got {list(found)}")


def fits_in_memory(
    what: str, advice: str, *, on_host: float = 0, on_each: float = 0, devices: Sequence[Any] = ()
) -> None:
    """Refuse work that needs more bytes than are free. CPU devices share the host's memory."""
    needs = {}
    for device in (d for d in devices if d.process_index == jax.process_index()):
        if memory := device_memory(device):
            needs[f"memory on {device}"] = on_each, memory[1]
        else:
            on_host += on_each
    for place, (needed, free) in ({"memory": (on_host, free_memory(on_host))} | needs).items():
        if needed > free:
            raise ValueError(
                f"{what} needs about {needed / 1e9:,.1f} GB of {place}, "
                f"and {free / 1e9:,.1f} GB is free; {advice}"
            )
