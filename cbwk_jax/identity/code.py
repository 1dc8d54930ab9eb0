"""The user's code behind some parts, and the values that it reads, each under a name."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import jax
import numpy as np

from cbwk_jax.storage.identity import describe, digest, is_users

# Bytecode has no comments, and needs no file. It compares within one version of Python only.
IN_THIS_PYTHON = f" (Python {sys.version_info.major}.{sys.version_info.minor})"
_HOLDS = " > "
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_WRAPPED = ("__wrapped__", "__func__", "fget")  # as by jit, staticmethod and property
_MOST_ITEMS = 32  # that are listed one by one
_VALUES = bool | int | float | str | np.ndarray | np.generic | jax.Array


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _instructions(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        value = step.argval
        if step.opcode in dis.haslocal or inspect.iscode(value):
            value = None if inspect.iscode(value) else step.arg
        yield f"{step.opname} {sorted(map(repr, value)) if type(value) is frozenset else value!r}"


class Walk:
    """`found` gains what parts reach through their classes and functions, but not their fields."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._seen: dict[int, Any] = {}
        self._packages: set[str] = set()

    def _is_own(self, thing: Any, is_part: bool) -> bool:
        """An installed package is a library, unless a part comes from it."""
        module = thing.__name__ if inspect.ismodule(thing) else thing.__module__ or ""
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", "")
        if package in sys.stdlib_module_names - {"__main__"} or not is_users(module):
            return False
        if is_part or not (file or "").startswith(_INSTALLED):
            self._packages.add(package)
        return package in self._packages

    def visit(self, name: str, value: Any, is_part: bool = False) -> None:
        if value is None or isinstance(value, _VALUES):
            if not is_part and not isinstance(value, jax.core.Tracer):
                self.found |= dict(describe(name, value)) or {name: "None"}
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            is_long = isinstance(value, Mapping | list | tuple) and len(value) > _MOST_ITEMS
            outer, self.found = self.found, {} if is_long else self.found
            for inner in self._members(name, value, is_part):
                self.visit(*inner)
            if is_long and self.found:
                outer[name] = f"{len(value)} items with hash {digest(repr(self.found).encode())}"
            self.found = outer

    def _members(self, name: str, value: Any, is_part: bool) -> Iterator[Any]:
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item, is_part) for key, item in items)
        elif inspect.isfunction(value):
            yield from self._function(name, value, is_part)
        elif inspect.isclass(value):
            yield from self._class(value, is_part)
        elif isinstance(value, functools.partial | functools.cached_property):
            yield name, value.func, is_part
            yield f"{name} arguments", [getattr(value, key, None) for key in ("args", "keywords")]
        elif inner := next((key for key in _WRAPPED if key in dir(value)), None):
            yield name, getattr(value, inner), is_part
            yield f"{name} self", getattr(value, "__self__", None)
        elif dataclasses.is_dataclass(value):
            yield name, type(value), is_part
            for field in dataclasses.fields(value):
                yield f"{name}.{field.name}", getattr(value, field.name), is_part
        elif self._is_own(type(value), is_part):
            yield name, type(value)
            yield from ((f"{name}.{key}", x) for key, x in getattr(value, "__dict__", {}).items())

    def _class(self, cls: type, is_part: bool) -> Iterator[tuple[str, Any]]:
        fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
        for base in (base for base in cls.__mro__ if self._is_own(base, is_part and base is cls)):
            for key, member in vars(base).items():
                if key == "__call__" or not (key.startswith("__") or key in fields):
                    yield f"{base.__name__}.{key}", member

    def _function(self, name: str, function: Any, is_part: bool) -> Iterator[tuple[str, Any]]:
        is_own = self._is_own(function, is_part)
        if is_own or (function.__module__ or "").startswith("optax"):  # closures hold its settings
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for key, cell in cells:
                with contextlib.suppress(ValueError):  # not yet assigned
                    yield f"{name}{_HOLDS}{key}", cell.cell_contents
        if not is_own:
            return
        codes = list(_nested(function.__code__))
        text = "\n".join(line for code in codes for line in _instructions(code))
        self.found[name + IN_THIS_PYTHON] = digest(text.encode())
        yield f"{name} defaults", function.__defaults__ or ()
        yield f"{name} defaults", function.__kwdefaults__ or ()
        used = dict.fromkeys(key for code in codes for key in code.co_names)
        for key in (key for key in used if key in function.__globals__):
            value = function.__globals__[key]
            if not inspect.ismodule(value):
                yield f"{function.__module__}.{key}".removeprefix("__main__."), value
            elif self._is_own(value, False):
                yield from ((f"{key}.{k}", vars(value)[k]) for k in used if k in vars(value))


def describe_code(parts: Mapping[str, Any]) -> dict[str, str]:
    walk = Walk()
    for name, part in parts.items():
        walk.visit(name, part, is_part=True)
    return walk.found


def comparable(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Their entries, but for those that an upgrade of Python or of optax may add or drop."""
    is_other_python = any(" (Python" in key and IN_THIS_PYTHON not in key for key in stored)
    marks = (_HOLDS, *[" (Python"] * is_other_python)
    return [
        key
        for key in {**stored, **now}
        if (key in stored and key in now) or not any(mark in key for mark in marks)
    ]
