"""The names of arms, resources and policy variants, and reading labelled input by name."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from cbwk_jax.core.protocols.specs import Spec

NULL_ARM = "(null)"


def arm_labels(spec: Spec) -> list[str]:
    return list(spec.arm_names or map(str, range(spec.n_arms)))


def action_labels(spec: Spec) -> list[str]:
    return arm_labels(spec) + [NULL_ARM] * spec.null_arm


def resource_labels(spec: Spec) -> list[str]:
    return list(spec.resource_names or (f"resource {k}" for k in range(spec.n_resources)))


def is_labelled(given: Any) -> bool:
    """Whether it is a dict, or a Series or data frame with other labels than pandas' default."""
    return hasattr(given, "keys") and type(given.keys()).__name__ != "RangeIndex"


def by_name(what: str, given: Any, names: Sequence[str], default: Any = None) -> Any:
    """Labelled values as a list in the order of `names`. Anything else is returned as it is."""
    if not is_labelled(given):
        return given
    found = {str(key): value for key, value in given.items()}
    is_whole = default is not None or len(found) == len(names)
    if not (is_whole and found.keys() <= set(names) and len(found) == len(given.keys())):
        raise ValueError(
            f"{what} must name {'each' if default is None else 'some'} of {list(names)} once, "
            f"got {reprlib.repr(list(given.keys()))}"
        )
    return [found.get(name, default) for name in names]


def by_row(**given: Any) -> list[Any]:
    """The values, with every Series and data frame in the row order of the first.

    If two have different labels and either is labelled 0, 1, 2, ..., their rows pair by position.
    """
    frames = {name: x for name, x in given.items() if hasattr(x, "reindex")}
    first = next(iter(frames), "")
    for name, frame in frames.items():
        own, wanted = frame.index, frames[first].index
        if len(own) != len(wanted) or own.equals(wanted):
            continue
        if own.is_unique and wanted.is_unique and own.isin(wanted).all():
            given[name] = frame.reindex(wanted)
        elif not any([*x] == [*range(len(x))] for x in (own, wanted)):
            raise ValueError(
                f"{first} and {name} have different row labels, so their rows cannot be paired. "
                "Give them one index, or pass .to_numpy() to pair them by position"
            )
    return [*given.values()]


def by_resource(what: str, given: Any, names: Sequence[str] | None, k: int) -> Any:
    """`by_name` for resources. Unnamed ones match by number, and a single one matches any name."""
    if names is None and is_labelled(given):
        keys = [str(key) for key in given.keys()]  # noqa: SIM118
        prefix = "resource " * ("resource 0" in keys)
        names = keys if k == len(keys) == 1 else [f"{prefix}{i}" for i in range(k)]
    return by_name(what, given, names or ())


def spelled(parameters: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in parameters.items())


def variant_name(family: str, parameters: dict[str, Any]) -> str:
    return f"{family}({spelled(parameters)})" if parameters else family
