"""A worker whose spec lists the arms in another order than the agent that it joined."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.agent.choices import Choice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.core.labels import arm_labels


class OwnOrder:
    """Every index and array of this worker goes by its own `names`, so that its code calls the
    model that was chosen. Arms that it did not list follow those, once they are on offer."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._shared: AgentConfig | None = None

    def view(self, shared: AgentConfig) -> AgentConfig:
        """The agent's config as this worker sees it. The other methods go by the latest one."""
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
        """From a row for each of its arms, to one for each of the agent's."""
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
