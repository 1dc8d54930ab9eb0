"""An experiment's contents as a flat dict, so that a resume can name what differs."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST_SPELLED_OUT = 16
SOURCE = " source"
_LIBRARIES = ("cbwk_jax", "optax", "jax", "numpy", "builtins", "abc")


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def as_numpy(value: Any) -> np.ndarray:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value, order="C")


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _describe_function(path: str, function: Any, seen: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """A function is its name, the values it closes over and, if it is the user's, its source."""
    yield path, function.__name__
    scope = inspect.getclosurevars(function)
    used = dict(scope.nonlocals)
    if is_users(function.__module__):
        used |= {**scope.globals, "defaults": [function.__defaults__, function.__kwdefaults__]}
        try:
            yield path + SOURCE, digest(inspect.getsource(function).encode())
        except OSError:  # typed at a prompt
            constants = [c for c in function.__code__.co_consts if not inspect.iscode(c)]
            yield path + SOURCE, digest(function.__code__.co_code + repr(constants).encode())
    yield from describe(path, used, seen)


def _methods(cls: type) -> dict[str, Any]:
    """The methods that the user wrote."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if is_users(base.__module__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not name.startswith("__")
    }


def describe(
    path: str, value: Any, seen: frozenset[int] = frozenset(), *, with_code: bool = True
) -> Iterator[tuple[str, Any]]:
    """Pairs of path and JSON value. None is left out, so new options should default to it.

    Formats 1 and 2 stored it `with_code`. Without, it has only the settings.
    """
    if not with_code and (inspect.isfunction(value) or isinstance(value, functools.partial)):
        return
    if value is None or id(value) in seen or isinstance(value, types.ModuleType):
        return
    seen |= {id(value)}
    inner = functools.partial(describe, seen=seen, with_code=with_code)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = as_numpy(value)
        if array.size <= _LARGEST_SPELLED_OUT:
            yield path, str(array.astype(str).tolist()).replace("'", "")
        else:
            data = array.view(np.int64) if array.dtype.kind in "mM" else array  # else no buffer
            yield path, f"{array.dtype}{list(array.shape)} with hash {digest(data)}"
    elif isinstance(value, bool | int | float | str):
        yield path, repr(value)
    elif inspect.isfunction(value):
        yield from _describe_function(path, value, seen)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from inner(f"{path}.{key}" if path else str(key), item)
    elif isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from inner(f"{path}[{i}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield path, type(value).__name__
        settings = (f for f in dataclasses.fields(value) if not f.metadata.get("derived"))
        fields = {f.name: getattr(value, f.name) for f in settings}
        yield from inner(path, fields | (_methods(type(value)) if with_code else {}))
    elif hasattr(value, "func"):  # functools.partial
        yield from inner(path, [value.func, value.args, value.keywords])
    else:
        yield path, getattr(value, "__name__", type(value).__name__)


def are_equal(first: str | None, second: str | None) -> bool:
    """Two descriptions. NumPy 2.3 began to spell a float32 of 1000000.0 as 1e+06."""

    def respelled(text: str | None) -> str | None:
        if text is None or not re.fullmatch(r"[-+\d.e, \[\]]+", text):
            return text
        return re.sub(r"[\d.]+e[-+]\d+|\d+\.\d+", lambda number: repr(float(number[0])), text)

    return respelled(first) == respelled(second)
