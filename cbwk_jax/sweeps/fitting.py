"""`tune`, and `fit`, which tunes for one problem and returns the policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cbwk_jax.core import checks
from cbwk_jax.core.lazy import pd
from cbwk_jax.engine.job import check_empty_budgets, check_policy, checked_job, one_budget
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.runners.devices import choose_devices
from cbwk_jax.sweeps.evolution import FEWEST_RUNS
from cbwk_jax.sweeps.grids import Grid, Tuning, expand
from cbwk_jax.sweeps.spaces import Space
from cbwk_jax.sweeps.tuning import Tuner
from cbwk_jax.types import Constraint, Environment, Policy

GRID_TRIALS = 128


@dataclass(frozen=True)
class Fit:
    """What `fit` found.

    Attributes:
        policy: For `run_trials`, a sweep or an `Agent`.
        choice: The arguments for which `make` gives that policy.
        on_edge: The parameters whose best value lies at an end of their grid or range.
        history: A row for each generation or stage, by the `runs` played so far. It has the mean
            `reward` of all its points, or what they `spent` of a minimized resource. It also has
            the share of runs that `met` any constraints, and the number that were `flagged`.
    """

    policy: Policy
    choice: dict[str, Any]
    on_edge: list[str]
    history: pd.DataFrame


class Tuned(Tuning):
    """What `tune` returns. It stands for a policy in `sweep` and `study`."""

    def fit(
        self,
        env: Environment,
        horizon: int,
        budget: Any,
        *,
        seed: int = 0,
        stop: str = "strict",
        devices: Sequence[Any] | None = None,
        engine: str = "auto",
        periods: int | None = None,
        carry_over: bool = False,
        constraints: Sequence[Constraint] | None = None,
        minimize: str | None = None,
        progress: bool = True,
    ) -> Fit:
        """Tune for one problem. A sweep with the same arguments makes the same choice.

        Args:
            env: As in `run_trials`, like all the arguments but two.
            budget: One amount, or one for each resource.
            progress: Show a bar during a search.
        """
        amounts = one_budget(budget, checks.kind("env", env, Environment, "envs.linear()").spec)
        job = checked_job(
            env, horizon, [amounts], 1, seed, 0, periods, carry_over, constraints, minimize
        )
        (variant,), stop = expand({"the policy": self}), checks.choice("stop", stop, STOPS)
        for point in variant.candidates:
            check_policy("make's policy", point.policy, job.problem)
        check_empty_budgets(job, [point.policy for point in variant.candidates], stop)
        tuner = Tuner(variant, job, stop, choose_devices(devices, GRID_TRIALS), engine, progress)
        parameters, policy = self.grid.chosen(choice := tuner.choice())
        history = pd.DataFrame(tuner.history or {"runs": []}).set_index("runs")
        return Fit(policy, parameters, choice["edges"], history)


def tune(grid: Grid, *, n_trials: int | None = None) -> Tuned:
    """Choose the point with the most reward at each budget. Use the result in place of a policy.

    It works in `sweep`, and in `study`, which tunes each cell. Its `fit` returns the policy for one
    problem. Points are compared on separate trials, which are not reported. A grid's points race,
    and the weak ones drop out early. A space is searched by evolution strategies. In the results,
    `choice` names the winner. `on_edge` names the parameters whose best value is the least or the
    greatest that was allowed, and a warning says so.

    With constraints, the best objective wins among the points that meet them in 95% of the trials,
    or if none does, the point that comes closest. Under `stop="never"` the budgets count as
    constraints here.

    Args:
        grid: From `grid` or `space`.
        n_trials: For a grid, the trials on which the last points are compared, by default 128. For
            a space, the runs in all. The default then suits the number of parameters.

    Examples:
        >>> import cbwk_jax as cb
        >>> def make(v_scale):
        ...     return cb.policies.aupd(cb.oracles.ridge(), v_scale=v_scale)
        >>> policies = {"aupd": cb.tune(cb.grid(make, v_scale=[0.1, 0.3, 1, 3]))}
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"tune takes what grid or space returns, got {type(grid).__name__}")
    if n_trials is None:
        return Tuned(grid, None if isinstance(grid, Space) else GRID_TRIALS)
    fewest = FEWEST_RUNS if isinstance(grid, Space) else 1
    return Tuned(grid, checks.count("n_trials", n_trials, at_least=fewest))
