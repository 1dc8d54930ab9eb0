"""A closed choice that a worker no longer keeps, made again from the store's events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbwk_jax.agent.account import UNITS
from cbwk_jax.agent.choices import CANCELLED, EXPIRED, KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.data.events import Event, features_of, features_shape


def recorded_choice(config: AgentConfig, events: Sequence[Event]) -> KeptChoice | None:
    """From all the events with its id."""
    if not events or events[0].kind != "choice":
        return None
    first, data = events[0], events[0].data
    held = [(k, int(amount * UNITS), 0) for k, amount in enumerate(data["held"])]
    arm, estimate = config.actions[data["arm"]], data["estimates"][0]
    made = data["period"], held, data.get("round", 0), first.time
    choice = KeptChoice(arm, data["probability"], estimate, *made)
    choice.fingerprint, choice.is_stated = data.get("fingerprint"), "greatest_cost" in data
    choice.is_stated &= arm < config.spec.n_arms
    for kind, _, _, data, _ in events[1:]:
        choice.reward = data.get("reward", choice.reward)
        choice.cost = data.get("cost", choice.cost)
        if kind == "expiry":
            choice.fate = EXPIRED
            choice.reservations = [(k, int(x * UNITS), 0) for k, x in enumerate(data["held"])]
            if arm < config.spec.n_arms:
                choice.default_reward = data["default_reward"]
                choice.default_cost = data.get("default_cost")
        elif kind == "cancellation" or data.get("is_cancelled"):
            choice.fate, choice.default_reward, choice.default_cost = CANCELLED, None, None
    return choice


def _features_then(config: AgentConfig, event: Event) -> np.ndarray | None:
    """Arms that were added later have zeros. None if the event does not say how many it had."""
    spec, n_arms = config.spec, event.data.get("n_arms", config.spec.n_arms)
    width = spec.scaling.width(n_arms) if spec.scaling else spec.n_features
    then = replace(spec, n_arms=n_arms, n_features=width)
    if len(event.payload or b"") / np.prod(shape := features_shape(then)) not in (4, 8):
        return None
    padding = [(0, new - old) for new, old in zip(config.features_shape, shape, strict=True)]
    return np.pad(features_of(event, then), padding)


def recall_sample(rounds: Rounds, choice: KeptChoice, event: Event) -> None:
    """End the round of this `choice` event once more, and keep nothing of that but the sample."""
    compiled, config, data = rounds.compiled, rounds.config, event.data
    if (features := _features_then(config, event)) is None:
        return
    rounds.end()
    kept = [(array, array.copy()) for array in compiled.arrays().values()]
    compiled.features[...] = features
    compiled.masks[:] = 2 * config.without(data.get("absent", ()))
    np.asarray(compiled.agent.moment.round)[...] = choice.round % 2**31
    np.asarray(compiled.agent.moment.row)[...] = data.get("row", 0)
    compiled.decision.write(choice.arm, *data["estimates"], choice.probability)
    compiled.feedback.write(*data["estimates"], True, False)
    compiled.end_round()
    choice.sample = compiled.sample.memory.tobytes()
    for array, before in kept:
        array[...] = before
