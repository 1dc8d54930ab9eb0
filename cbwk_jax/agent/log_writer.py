"""An agent's log: a line of JSON for each choice, in the form that `read_log` reads."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbwk_jax.agent.choices import OpenChoice
from cbwk_jax.agent.steps import features_shape
from cbwk_jax.core.labels import action_labels, arm_labels
from cbwk_jax.data.logs import cost_keys
from cbwk_jax.types import Spec


class LogWriter:
    def __init__(self, path: Path, spec: Spec) -> None:
        if path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise ValueError(f"log must be a file whose name ends in .jsonl, got {str(path)!r}")
        self._path, self._spec, self._dtype = path.absolute(), spec, jnp.result_type(float)
        self._arms, self._actions = arm_labels(spec), action_labels(spec)
        self._resources = cost_keys(spec)
        with path.open("a"):  # a log that cannot be written fails before the first choice
            pass

    def _by_arm(self, values: np.ndarray) -> dict[Any, Any]:
        return dict(zip(self._arms, values.tolist(), strict=True))

    def add(self, id: int, choice: OpenChoice, reward: Any, cost: Any) -> None:
        """If these make its outcome whole. The file is opened each time, so it can be rotated."""
        spec, request = self._spec, choice.request
        reward, cost = choice.reward if reward is None else reward, cost or choice.cost
        if reward is None or cost is None or not request:
            return
        n = math.prod(features_shape(spec))
        features: Any = np.frombuffer(request, self._dtype, n)
        available = np.frombuffer(request, bool, spec.n_arms, features.nbytes)
        if spec.shared_context:
            features = features.tolist()
        else:
            features = self._by_arm(features.reshape(spec.n_arms, -1))
        line = {
            "id": int(id),
            "arm": self._actions[choice.arm],
            "probability": min(choice.probability, 1.0),
            "reward": reward,
            "cost": cost[0] if len(cost) == 1 else dict(zip(self._resources, cost, strict=True)),
            "features": features,
            "available": self._by_arm(available),
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
