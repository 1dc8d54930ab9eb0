"""A part's settings as a flat dict, so that a resumed sweep can name what differs.

A built-in part is described as the public call that made it, and so its classes can change freely.
A user's part is described by its class's name and its fields.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from cbwk_jax.core.checks import traced
from cbwk_jax.core.program_hashes import as_numpy

LARGEST_SPELLED_OUT = 16
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Default(str):
    """The description of a value that was left at its default."""


class Call(NamedTuple):
    """A factory's name and arguments. Parts are kept as they are, and other values `Described`.

    `defaults` names the arguments that the caller left out.
    """

    name: str
    arguments: dict[str, Any]
    defaults: frozenset[str] = frozenset()


class Described(NamedTuple):
    """An argument that is no part. It is described at once, since an array may be overwritten.

    The `value` itself is kept only if it is small.
    """

    entries: dict[str, str]
    value: Any = None


def call_of(part: Any) -> Call | None:
    """The call that made a part. None for a user's part, or one rebuilt by `jax.tree.map`."""
    return getattr(part, "__dict__", {}).get("_call")


def made_by(call: Call, part: _T) -> _T:
    """Attach the call to the part. As a field, it would make each new argument recompile."""
    vars(part)["_call"] = call
    return part


def _in_working_precision(value: Any) -> Any:
    """Numbers as one kind of array, so that `1`, `1.0` and `np.float32(1)` are the same."""
    if isinstance(value, bool | np.bool_ | str):
        return value.item() if isinstance(value, np.generic) else value
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        return value
    if array.dtype.kind in "iu" and not array.ndim:
        return array.item()
    if array.dtype.kind not in "biuf":
        return array.tolist() if array.ndim else value
    with np.errstate(over="ignore"):
        array = array.astype(jnp.result_type(float), copy=False)
    return int(array) if not array.ndim and float(array).is_integer() else array


def _has_parts(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(dataclasses.is_dataclass(x) and not jax.tree_util.all_leaves([x]) for x in items)


def argument(value: Any) -> Any:
    if _has_parts(value):
        return tuple(value) if isinstance(value, list) else value
    plain = _in_working_precision(value)
    is_large = getattr(plain, "size", 0) > 4096 or dataclasses.is_dataclass(value)
    kept = None if is_large or inspect.isgenerator(value) else value
    return Described(dict(describe("", plain)), kept)


def factory(make: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a public factory, so that the part which it returns remembers the call."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def remembering(*args: _P.args, **named: _P.kwargs) -> _T:
        part, bound = make(*args, **named), signature.bind(*args, **named)
        given = set(bound.arguments)
        if traced(part, args, named) or any(part is value for value in bound.arguments.values()):
            return part
        bound.apply_defaults()
        arguments = {name: argument(value) for name, value in bound.arguments.items()}
        return made_by(Call(make.__name__, arguments, frozenset(arguments) - given), part)

    return remembering


def _array(array: np.ndarray) -> str:
    if array.size <= LARGEST_SPELLED_OUT:
        return str(array.astype(str).tolist()).replace("'", "")
    digest = xxhash.xxh3_128_hexdigest(array.reshape(-1).view(np.uint8).data)
    return f"{array.dtype}{list(array.shape)} with hash {digest}"


def _as_call(part: Any) -> Call:
    fields = [field for field in dataclasses.fields(part) if not field.metadata.get("derived")]
    values = {field.name: getattr(part, field.name) for field in fields}
    defaults = frozenset(field.name for field in fields if values[field.name] is field.default)
    return call_of(part) or Call(type(part).__name__, values, defaults)


def describe(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Pairs of a path and a text. Functions are left out, since a trace shows what they compute."""
    if isinstance(value, Described):
        yield from ((path + key, text) for key, text in value.entries.items())
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        yield path, _array(as_numpy(value))
    elif value is None or isinstance(value, bool | int | float | str):
        yield path, repr(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from describe(f"{path}.{key}", item)
    elif isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from describe(f"{path}[{i}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        call = _as_call(value)
        yield path, call.name
        for name, item in call.arguments.items():
            for key, text in describe(f"{path}.{name}", item):
                yield key, Default(text) if name in call.defaults else text
    elif not callable(value):
        yield path, type(value).__name__


def description(contents: Mapping[str, Any]) -> dict[str, str]:
    return dict(pair for name, value in contents.items() for pair in describe(name, value))
