"""What an agent records. A store holds these events as rows, and a log file as lines of JSON.

docs/reference/formats.md lists their kinds and fields.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.labels import arm_labels
from cbwk_jax.types import Auction, Scaling, Spec

FORMAT = 2
KIND = "cbwk_event"  # the first key of each line
CHOICES = ("choice", "refusal", "earlier")  # the kinds that have features
Id = int | str
_BY_RESOURCE = ("cost", "held", "default_cost")
_SHAPES = ("n_arms", "n_features", "null_arm", "arm_names", "resource_names", "shared_context")


class Event(NamedTuple):
    """`time` is in seconds since 1970. The `payload` of a choice is its features' bytes."""

    kind: str
    time: float
    id: Id | None
    data: dict[str, Any]
    payload: bytes | None = None


def check_format(what: Any, start: dict[str, Any]) -> None:
    if start["format"] > FORMAT:
        raise ValueError(f"{what} is from a later release; upgrade cbwk-jax")


@contextlib.contextmanager
def as_written(what: Any) -> Iterator[None]:
    """Report a missing or mistyped field as ValueError, since a text log may have been edited."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{what} has an event that is not as the agent wrote it: {error!r}"
        ) from None


def features_shape(spec: Spec) -> tuple[int, ...]:
    """The shape of one request's features."""
    return (spec.n_features,) if spec.shared_context else (spec.n_arms, spec.n_features)


def features_of(event: Event, spec: Spec) -> np.ndarray:
    shape, payload = features_shape(spec), event.payload or b""
    is_double = len(payload) > 4 * math.prod(shape)
    return np.frombuffer(payload, np.float64 if is_double else np.float32).reshape(shape)


def cost_keys(spec: Spec) -> list[str]:
    return list(spec.resource_names or map(str, range(spec.n_resources)))


def named_costs(costs: list[float], spec: Spec) -> float | dict[str, float]:
    return costs[0] if len(costs) == 1 else dict(zip(cost_keys(spec), costs, strict=True))


def as_line(event: Event, spec: Spec) -> dict[str, Any]:
    """An event's fields for a log line, with arms and resources by name. Features stay arrays."""
    line = {"time": event.time, "id": event.id, **event.data}
    for key in _BY_RESOURCE:
        if each := line.get(key):
            line[key] = named_costs(each, spec)
    if event.kind in CHOICES:
        arms, features, absent = arm_labels(spec), features_of(event, spec), line.pop("absent", ())
        by_arm = None if spec.shared_context else dict(zip(arms, features, strict=True))
        line["features"] = by_arm or features
        line["available"] = {arm: arm not in absent for arm in arms}
    return line


def from_line(line: dict[str, Any]) -> Event:
    data, payload = dict(line), None
    for key in _BY_RESOURCE:
        if (each := data.get(key)) is not None:
            data[key] = list(each.values()) if isinstance(each, dict) else [each]
    if (features := data.pop("features", None)) is not None:
        rows = list(features.values()) if isinstance(features, dict) else features
        payload = np.array(rows, np.float64).tobytes()
        data["absent"] = [arm for arm, is_there in data.pop("available").items() if not is_there]
    del data["agent"], data["number"]
    return Event(data.pop(KIND), data.pop("time"), data.pop("id"), data, payload)


def spec_as_json(spec: Spec) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return None if value is None else np.asarray(value).tolist()

    scaling = spec.scaling and {x.name: plain(vars(spec.scaling)[x.name]) for x in fields(Scaling)}
    names = (*_SHAPES, "ranges", "bulk", "arm_costs")
    found = {name: plain(getattr(spec, name)) for name in names} | {"scaling": scaling}
    if auction := spec.auction:
        found["auction"] = {"bids": plain(auction.bids), "is_first_price": auction.is_first_price}
    return found


def spec_from_json(stored: dict[str, Any]) -> Spec:
    def typed(name: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if name in _SHAPES:
            return tuple(value)
        return np.array(value, bool) if name == "has_outliers" else checks.array(name, value)

    scaling = (own := stored["scaling"]) and Scaling(**{k: typed(k, x) for k, x in own.items()})
    found: Any = {name: typed(name, value) for name, value in stored.items()}
    if own := stored.get("auction"):
        found["auction"] = Auction.of(checks.array("bids", own["bids"]), own["is_first_price"])
    return Spec(**(found | {"scaling": scaling}))
