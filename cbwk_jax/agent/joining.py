"""Joining an agent in a store or a log: comparing settings, and translating the arms' order."""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.agent.choices import Choice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.core.labels import arm_labels
from cbwk_jax.storage.events import Event, cost_keys, spec_from_json


def _described(config: AgentConfig) -> dict[str, Any]:
    """The settings that must agree, in a form that does not depend on the order of the arms."""
    spec, arms = config.spec, arm_labels(config.spec)
    blocks = spec.n_arms if spec.scaling and spec.scaling.in_blocks else 1
    greatest: Any = config.greatest_cost or [None] * len(arms)
    return {
        "arms": sorted(arms),
        **{name: x for name, x in config.settings().items() if name != "greatest_cost"},
        **{f"greatest_cost[{arm!r}]": costs for arm, costs in zip(arms, greatest, strict=True)},
        "null_arm": spec.null_arm,
        "features": spec.n_features // blocks,
        "shared_context": spec.shared_context,
        "resources": cost_keys(spec),
    }


def _accepted_forms(config: AgentConfig) -> list[dict[str, Any]]:
    """The settings with and without the retired arms, since a call may list or omit those."""
    whole = _described(config)
    return [whole, whole | {"arms": [x for x in whole["arms"] if x not in config.retired]}]


def _configs(config: AgentConfig, changes: Sequence[Event]) -> Iterator[AgentConfig]:
    """Every config that the agent has had, rebuilt from the events that changed it."""
    config = replace(config, retired=(), default_cost=None)
    for kind, _, _, data, _ in changes:
        if kind == "arm" and config.greatest_cost:
            config = replace(config, greatest_cost=[*config.greatest_cost, data["greatest_cost"]])
        if "spec" in data:
            config = replace(config, spec=spec_from_json(data["spec"]))
        if "retired" in data:
            config = replace(config, retired=data["retired"])
        if data.keys() & {"spec", "retired", "settings"}:
            yield (config := replace(config, **data.get("settings", {})))


def check_settings(
    what: str, given: AgentConfig, now: AgentConfig, changes: Callable[[], Sequence[Event]]
) -> None:
    """Refuse settings that the agent never had. Former ones only warn, so old workers restart."""
    if given.encoder and not now.encoder:
        raise ValueError(f"{what} was made without an encoder")
    latest, own = _accepted_forms(now), _described(given)
    other = {
        name: f"{name}={reprlib.repr(latest[0].get(name))}, and this call has {reprlib.repr(value)}"
        for name, value in own.items()
        if all(value != each.get(name) for each in latest)
    }
    if not other:
        return
    earlier = [each for config in _configs(now, changes()) for each in _accepted_forms(config)]
    for name in (name for name in other if all(own[name] != each.get(name) for each in earlier)):
        raise ValueError(
            f"{what} has {other[name]}. To change a running agent, use revise or add_arm, after "
            "Agent.open or the call that made it. A new agent needs another store, name or log"
        )
    said = "; ".join(other.values())
    warnings.warn(f"this worker runs on the latest settings of {what}: {said}", stacklevel=4)


class OwnOrder:
    """Translates indices and arrays for a worker that lists the arms in another order.

    The worker keeps the order of its `names`, so that its code calls the arm that was chosen. Arms
    that it did not list come after those, once they are on offer.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._shared: AgentConfig | None = None

    def view(self, shared: AgentConfig) -> AgentConfig:
        """The config in the worker's order. Call this first, since the other methods rely on it."""
        if shared is not self._shared:
            spec, known = shared.spec, {*self._names, *shared.retired}
            names = self._names = self._names + [x for x in arm_labels(spec) if x not in known]
            width = spec.scaling.width(len(names)) if spec.scaling else spec.n_features
            places = [shared.actions[name] for name in names]
            costs = None if spec.arm_costs is None else spec.arm_costs[:, places]
            sizes: Any = {"n_arms": len(names), "n_features": width, "arm_costs": costs}
            self._view = replace(
                shared,
                spec=replace(spec, arm_names=tuple(names), **sizes),
                encoder=shared.encoder and replace(shared.encoder, arms=names),
                retired=[name for name in shared.retired if name in names],
            )
            self._shared, self._places = shared, places
        return self._view

    def rows(self, own: Any) -> np.ndarray:
        """Put rows for the worker's arms into the agent's order, with zeros for the other arms."""
        assert self._shared
        rows = np.zeros_like(own, shape=(self._shared.spec.n_arms, *np.shape(own)[1:]))
        rows[self._places] = own
        return rows

    def features(self, own: np.ndarray) -> np.ndarray:
        assert self._shared
        spec = self._shared.spec
        if spec.shared_context:
            return own
        if spec.scaling and spec.scaling.in_blocks:
            blocks = own.reshape(len(own), len(own), -1).swapaxes(0, 1)
            own = self.rows(blocks).swapaxes(0, 1).reshape(len(own), -1)
        return self.rows(own)

    def mask(self, own: bytes) -> bytes:
        n = len(self._places)
        return self.rows(np.frombuffer(own[:n], bool)).tobytes() + own[n:]

    def choice(self, choice: Choice) -> Choice:
        assert self._shared
        if choice.arm is None:
            return choice
        if (name := self._shared.labels[choice.arm]) not in self._view.actions:
            raise ValueError(f"choice {choice.id!r} was of {name!r}, which has since been retired")
        return choice._replace(arm=self._view.actions[name])


def own_order(given: AgentConfig, now: AgentConfig) -> OwnOrder | None:
    """The translation that this worker needs, or None if its arms are a prefix of the agent's."""
    own = arm_labels(given.spec)
    if own == arm_labels(now.spec)[: len(own)]:
        return None
    if now.spec.auction or (now.encoder and now.encoder.form == "indicators"):
        raise ValueError(f"the arms must be in the agent's own order, {arm_labels(now.spec)}")
    return OwnOrder(own)
