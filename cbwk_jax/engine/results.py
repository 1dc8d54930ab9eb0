"""What `run_trials` returns."""

from __future__ import annotations

from dataclasses import field
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from cbwk_jax.core.checks import traced
from cbwk_jax.core.intervals import OF_MARKETS, budget_labels, totals_table, with_violations
from cbwk_jax.core.lazy import xr
from cbwk_jax.types import Constraints, QueueLaw, component, static

CURVE_POINTS = 100


def curve_rounds(horizon: int) -> np.ndarray:
    """About 100 evenly spaced numbers of rounds, the last being the horizon."""
    steps = np.arange(1, CURVE_POINTS + 1, dtype=np.int64)
    return np.unique(-(-steps * horizon // CURVE_POINTS))


@component
class Curve:
    """Running totals at the rounds in `round` `[point]`. They are constant after a stop.

    Attributes:
        reward: `[budget, trial, point]`.
        spent: `[budget, trial, point, K]`, like `prices` and `queue`. With C constraints, those two
            have K + C entries.
        recorded: The values that the policy's and the env's `recorded` name, each
            `[budget, trial, point, ...]`; None if they name none. The env's go on after a stop.
        violation: `[budget, trial, point, C]`, as if the run ended there; None without constraints.
            It keeps changing after a stop, since rounds that are not played count too.
    """

    round: Array
    reward: Array
    spent: Array
    prices: Array
    queue: Array
    recorded: dict[str, Array] | None = None
    violation: Array | None = None


@component
class Trace:
    """Every round, as `[budget, trial, round, ...]`. Amounts are 0 in unpaid rounds.

    The exception is `cost_seen` under `stop="skip"`, where an overdraft takes what is left.

    Attributes:
        context: The row of the table, or -1 where there is none. Drawn in unpaid rounds too.
        action: The arm, or -1 in an unpaid round. The null arm is the last.
        reward_seen: The observed reward, with noise, like `cost_seen` `[..., K]`.
        reward_mean: The true mean, like `cost_mean` `[..., K]`.
        reward_estimate: What the decision used, like `cost_estimate` `[..., K]`, in your units.
        queue: `[..., K]`, or with constraints `[..., K + C]`, after the round.
        probability: The probability with which the policy chose the action.
        available: `[..., arm]` booleans, or None if all arms are always available.
        recorded: As in `Curve`, after the round.
    """

    context: Array
    action: Array
    reward_seen: Array
    cost_seen: Array
    reward_mean: Array
    cost_mean: Array
    reward_estimate: Array
    cost_estimate: Array
    queue: Array
    probability: Array
    available: Array | None = field(default=None, kw_only=True)
    recorded: dict[str, Array] | None = field(default=None, kw_only=True)


@component
class Totals:
    """The running totals of a `Curve`, at one point or at each."""

    reward: Array
    spent: Array
    prices: Array
    queue: Array
    recorded: dict[str, Array] | None = None
    violation: Array | None = None


@component
class Outcome:
    """What either engine gives for each run, as in `Trials`.

    `by_scan` is True where the scan ran in place of the kernel, as in an exported function.
    """

    curve: Totals
    rounds: Array
    pulls: Array
    finite: Array
    queue_law: QueueLaw | None
    trace: Trace | None
    by_scan: Array | None = None

    @property
    def reward(self) -> Array:
        return self.curve.reward[..., -1]

    @property
    def spent(self) -> Array:
        return self.curve.spent[..., -1, :]

    @property
    def violation(self) -> Array | None:
        return None if self.curve.violation is None else self.curve.violation[..., -1, :]


class Rivals(NamedTuple):
    """The totals of the other bidders in a market.

    Attributes:
        reward: `[budget, trial, rival]`, the value that each has won, like `spent`.
        violation: `[budget, trial, rival, C]`, or None if no rival has constraints. A rival with
            fewer than C has 0 for the others.
    """

    reward: Array
    spent: Array
    violation: Array | None


@component
class Trials:
    """The outcome of every trial at every budget.

    Attributes:
        reward: `[budget, trial]`, the sum of the mean rewards of the rounds paid for.
        spent: `[budget, trial, K]`, the sum of their observed costs.
        rounds: `[budget, trial]`, how many rounds were paid for.
        pulls: `[budget, trial, arm]`, how many of them went to each arm.
        finite: `[budget, trial]`. False flags a trial that met a NaN or an infinity. It ends
            there, and its reward, spending and curves are NaN.
        curve: See `Curve`.
        trace: See `Trace`; None unless asked for.
        budgets: `[budget, K]`.
        queue_law: The recursion that the policy's queue follows at each budget, if it states one.
        engine: `"kernel"` or `"scan"`: the one that ran.
        scales: `[1 + K]`, the units of reward and of each cost that defaults are stated in.
        feature_scales: `[d]`, what oracles divide the features by; for blocks, one block's.
        periods: As given to `run_trials`, like `carry_over`; None if there is one period.
        violation: `[budget, trial, C]`, [Σg]⁺ for each constraint, so 0 where it is met. It is in
            the units of the constraint's outcome. It is None without `constraints`.
    """

    reward: Array
    spent: Array
    rounds: Array
    pulls: Array
    finite: Array
    curve: Curve
    trace: Trace | None
    budgets: Array
    first_trial: Array
    queue_law: QueueLaw | None
    horizon: int = static()
    stop: str = static()
    scales: Array | None = field(default=None, kw_only=True)
    feature_scales: Array | None = field(default=None, kw_only=True)
    engine: str | None = static(default=None, kw_only=True)
    _scan_stood_in: Array | None = field(default=None, kw_only=True)
    periods: int | None = static(default=None, kw_only=True)
    carry_over: bool = static(default=False, kw_only=True)
    violation: Array | None = field(default=None, kw_only=True)
    constraints: Constraints | None = field(default=None, kw_only=True)
    _resources: tuple[str, ...] | None = static(default=None, kw_only=True)

    @property
    def met(self) -> Array | None:
        """`[budget, C]`, the share of trials that met each constraint, of those not flagged."""
        if self.violation is None:
            return None
        return (self.violation == 0).sum(axis=-2) / self.finite.sum(axis=-1, keepdims=True)

    def _last(self, name: str) -> Any:
        values = (self.curve.recorded or {}).get(name)
        return None if values is None else values.take(-1, axis=self.reward.ndim)

    @property
    def rivals(self) -> Rivals | None:
        """In a market, the other bidders' totals; and else None."""
        found = Rivals(*(self._last(f"rival_{name}") for name in Rivals._fields))
        return None if found.reward is None else found

    @property
    def revenue(self) -> Array | None:
        """In a market, what all the bidders paid, as `[budget, trial]`."""
        return self._last("revenue")

    @property
    def liquid_welfare(self) -> Array | None:
        """In a market, Σ min(budget, value won) over the bidders, as `[budget, trial]`."""
        return self._last("liquid_welfare")

    def __post_init__(self) -> None:
        """Correct `engine`, since only running a jitted function shows if the scan stood in."""
        flag = self._scan_stood_in if self.engine == "kernel" else None
        if isinstance(flag, Array) and not traced(flag) and np.asarray(flag).any():
            object.__setattr__(self, "engine", "scan")

    def __repr__(self) -> str:
        if traced(self) or getattr(self.reward, "ndim", None) != 2:
            return f"Trials(reward={self.reward!r}, ...)"
        return (
            f"{self.reward.shape[1]} trials of {self.horizon} rounds, stop={self.stop!r}; "
            f"means with 95% intervals\n{totals_table(labelled(self)).to_string(index=False)}"
        )


def labelled(trials: Trials) -> xr.Dataset:
    """The trials' totals as a dataset, with the names that a sweep uses."""
    runs = ("budget", "trial")
    kept = {name: getattr(trials, name) for name in ("reward", "rounds", "finite", *OF_MARKETS)}
    data = {name: (runs, np.asarray(x)) for name, x in kept.items() if np.ndim(x) == len(runs)}
    spent = np.asarray(trials.spent)
    names = list(trials._resources or (f"resource {k}" for k in range(spent.shape[2])))
    coords = {
        "budget": budget_labels(np.asarray(trials.budgets).astype(str).astype(float)),
        "resource": names,
    }
    results = xr.Dataset(data | {"spent": ((*runs, "resource"), spent)}, coords)
    if trials.constraints is None:
        return results
    return with_violations(results, np.asarray(trials.violation), trials.constraints.labels(names))
