"""An experiment's contents as a flat dict, so that a resume can name what differs."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_LARGEST_SPELLED_OUT = 16
SOURCE = " source"
_LIBRARIES = ("cbwk_jax", "optax", "jax", "numpy", "builtins", "abc")


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
        array = np.asarray(value, order="C")
        if array.size <= _LARGEST_SPELLED_OUT:
            yield path, str(array.astype(str).tolist()).replace("'", "")
        else:
            yield path, f"{array.dtype}{list(array.shape)} with hash {digest(array)}"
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
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        yield from inner(path, fields | (_methods(type(value)) if with_code else {}))
    elif hasattr(value, "func"):  # functools.partial
        yield from inner(path, [value.func, value.args, value.keywords])
    else:
        yield path, getattr(value, "__name__", type(value).__name__)
