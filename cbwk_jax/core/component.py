"""Classes that are frozen dataclasses and pytrees."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")
State = Any  # any pytree


def static(**options: Any) -> Any:
    """Mark a field of a `component` as a shape or a mode. Each new value causes a recompilation."""
    return dataclasses.field(metadata={"static": True}, **options)


def derived(default: Any = None, *, is_static: bool = False) -> Any:
    """Mark an optional field that follows from other settings, so that descriptions omit it."""
    marks = {"derived": True, "static": is_static}
    return dataclasses.field(default=default, kw_only=True, metadata=marks)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def component(cls: type[_T]) -> type[_T]:
    """Make a class a frozen dataclass and a pytree, whose non-`static` fields are leaves."""
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(made)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in traced]
        return children, tuple(getattr(self, name) for name in fixed)

    def unflatten(statics: Any, children: Any) -> Any:
        return made(**dict(zip(fixed + traced, (*statics, *children), strict=True)))

    # With `register_dataclass`, classes with the same fields compare as one structure, and `jit`
    # then sometimes runs one policy's program for another.
    jax.tree_util.register_pytree_with_keys(made, flatten, unflatten)
    return made


def forwarded(field: str, method: _T) -> _T:
    """A wrapper's method that calls the same `method` of the part in its `field`."""

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        return getattr(getattr(self, field), forward.__name__)(*args, **named)

    # Copying the method's attributes too would make the result abstract.
    return functools.update_wrapper(forward, method, updated=())  # type: ignore[arg-type, return-value]


def parts_of(tree: Any, kind: type) -> list[Any]:
    """The outermost parts of this kind, anywhere in a pytree."""
    parts = jax.tree.leaves(tree, lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]
