"""Correcting the weights of an agent's log for the times when the agent could not try every arm.

Which arms an agent can afford, and how much it explores, depend on its budget and not on the
request. So the rows in which it could try an arm are a fair sample of all rows, and are weighted
up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import pd
from cbwk_jax.data.logs.ids import missing_choices, refuse_copied_log
from cbwk_jax.storage.events import KIND

Line = dict[str, Any]
_SMALLEST_GROUP = 100  # smaller groups of rows with the same available arms are pooled


def exposures(opportunity: np.ndarray, available: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """The factor h/h̄ for each row's arm, where h `[n, A]` is the `opportunity` to try each arm.

    h also depends on which arms were available, so h̄ is its mean over rows with the same ones.
    """
    keys = np.packbits(available, axis=1)
    _, groups, sizes = np.unique(keys.view(f"V{keys.shape[1]}"), False, True, True)
    groups = np.where(sizes[groups.ravel()] < _SMALLEST_GROUP, len(sizes), groups.ravel())
    found = np.ones(len(arms))
    for arm in range(opportunity.shape[1]):
        own = groups[arms == arm]
        total, n = (np.bincount(groups, x[:, arm])[own] for x in (opportunity, available))
        found[arms == arm] = opportunity[arms == arm, arm] * n / np.maximum(total, 1e-300)
    return found


def _opportunities(rows: Sequence[Line], names: list[str], available: np.ndarray) -> np.ndarray:
    """Each arm's share of exploration in each row; if always 0, whether the arm was affordable."""
    explored, payable = np.zeros(available.shape), available.copy()
    places = {name: i for i, name in enumerate(names)}
    for i, row in enumerate(rows):
        if shares := row.get("explored"):
            explored[i, [places[name] for name in row["available"]]] = shares
        for name in row.get("unaffordable", ()):
            payable[i, places[name]] = False
    return np.where(explored.any(axis=0), explored, payable)


def _explored_every_arm(probabilities: np.ndarray, n_available: np.ndarray) -> np.ndarray:
    """Whether the agent could afford every arm, for each row of a released log.

    Such a log has probabilities ε/k or 1 − ε + ε/k, which reveal the number k of affordable arms.
    If some probability has neither form, every row counts.
    """
    explore, most = (probabilities * n_available).min(), np.maximum(n_available, 1)

    def fits(k: Any) -> np.ndarray:
        chances = explore / k, 1 - explore + explore / k
        return np.logical_or(*(np.isclose(probabilities, x, 1e-5, 0) for x in chances))

    is_so = np.any([fits(k) for k in range(1, most.max() + 1)], axis=0).all()
    return fits(most) if is_so and probabilities.min() < 1 else np.ones(len(probabilities), bool)


def _masks(available: Sequence[Mapping[str, bool]], arms: Sequence[str]) -> tuple[Any, ...]:
    """The arms' names, their availability `[n, A]`, and the indices of the chosen arms."""
    names = list(dict.fromkeys(name for own in available for name in own))
    masks = np.array([[own.get(name, False) for name in names] for own in available], bool)
    places = {name: i for i, name in enumerate(names)}
    return names, masks, np.array([places.get(arm, len(names)) for arm in arms])


@dataclass(frozen=True)
class Sampling:
    """What an agent's log says about how its rows were sampled.

    Attributes:
        exposures: `[n]`, the factor on each row's weight 1/p.
        first: The first row after the last arm was added. The rows before it get no weight.
        fault: Why the log is not a fair sample, or "".
        retired: The arms that the agent had retired by the end.
    """

    exposures: np.ndarray
    first: int
    fault: str
    retired: Sequence[str] = ()

    @staticmethod
    def of(
        choices: Mapping[int, Line],
        kept: Mapping[int, Line],
        trusts_gaps: bool,
        retired: Sequence[str],
    ) -> Sampling:
        """Each arm's `kept` rows are also weighted up to make up for its cancelled `choices`."""
        n_arms = [len(row["available"]) for row in kept.values()]
        start = list(kept)[first] if (first := n_arms.index(n_arms[-1])) else 0
        rows = {
            n: x for n, x in choices.items() if n >= start and (n in kept or "is_cancelled" in x)
        }
        lines, is_kept = list(rows.values()), np.array([number in kept for number in rows])
        names, masks, arms = _masks([x["available"] for x in lines], [x["arm"] for x in lines])
        found, is_usual = np.ones(len(lines)), np.array(["greatest_cost" not in x for x in lines])
        if is_usual.any():  # a request that stated its own greatest costs keeps the factor 1
            usual = _opportunities(lines, names, masks), masks, arms
            found[is_usual] = exposures(*(x[is_usual] for x in usual))
        weights = found / np.array([row["probability"] for row in lines], float).clip(1e-300)
        whole, part = (np.bincount(arms, weights * x)[arms] for x in (1, is_kept))
        found *= is_kept.mean() * whole / np.maximum(part, 1e-300)
        released = [row["id"] for row in choices.values() if KIND not in row]
        fault = "" if trusts_gaps else missing_choices(released)
        return Sampling(np.pad(found[is_kept], (first, 0)), first, fault, retired)

    @staticmethod
    def of_release(frame: pd.DataFrame, trusts_gaps: bool) -> Sampling:
        refuse_copied_log(frame)
        _, masks, arms = _masks(frame.available.tolist(), frame.arm.astype(str).tolist())
        is_open = _explored_every_arm(frame.probability.to_numpy(float), masks.sum(axis=1))
        found = exposures(masks * is_open[:, None], masks, arms)
        return Sampling(found, 0, "" if trusts_gaps else missing_choices(frame.id.tolist()))
