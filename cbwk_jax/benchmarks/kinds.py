"""The kinds of benchmark, the value of each for one trial, and the cases that have none."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.benchmarks import programs
from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_starts, released
from cbwk_jax.core.protocols.environment import as_drawn, is_steady, refuse_reacting
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.lp import solver
from cbwk_jax.lp.allocations import dual_prices
from cbwk_jax.types import Demand, Environment, EnvironmentWrapper, State, component

REGRETS = "fluid", "hindsight"  # the kinds that regret is measured against
MOST_CARRIED = 64  # periods times resources, each of which is a constraint of one program


class NoBenchmarkError(ValueError):
    """The benchmark is undefined for this run, which can still be played without regret."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}, or sweep with regret=False"


@component
class _Capped(EnvironmentWrapper):
    """An arm whose mean cost exceeds one of the `caps` `[K]` is skipped: it earns and costs 0."""

    caps: Array

    def mean(self, instance: State, context: State, arm: Array) -> Array:
        mean = self.env.mean(instance, context, arm)
        return jnp.where((mean[1:] > self.caps).any(), 0.0, mean)

    def extreme_arms(self, instance: State, context: State) -> Array | None:
        """If an auction's least winning bid is above the cap, so is every other that wins."""
        return self.env.extreme_arms(instance, context) if self.spec.auction else None


@dataclass(frozen=True)
class BenchmarkSpec:
    """The `kind` is `"fluid"`, `"hindsight"`, `"paper"` for ν*, `"margin"` for Slater's, or
    `"prices"` for the fluid program's duals."""

    kind: str
    horizon: int
    stop: str = "strict"
    periods: int | None = None
    carry_over: bool = False

    @staticmethod
    def of(kind: str, job: Job, stop: str) -> BenchmarkSpec:
        """The paper's stopping rule (AUPD, eq. 8) has the same program as the strict rule."""
        stop = "strict" if checks.choice("stop", stop, STOPS) == "paper" else stop
        return BenchmarkSpec(kind, job.horizon, stop, job.periods, job.carry_over)

    def _may_pass(self, env: Environment) -> bool:
        return env.spec.null_arm or self.stop == "skip"

    def demand(self, env: Environment, draws: Draws) -> list[Demand]:
        refuse_reacting(env)
        instance = env.instance(draws)
        if self.kind == "hindsight":
            pieces = [as_drawn(env, instance, draws, 0, self.horizon)]
        else:
            pieces = env.demand_by_round(instance, draws, 0, self.horizon)
        for piece in (piece for piece in pieces if piece.is_doubtful and self.kind != "margin"):
            raise NoBenchmarkError(
                f"env {type(piece.env).__name__}'s contexts depend on the round as well as on "
                "chance, so its support() cannot hold in every round",
                "Use hindsight_value, or envs.table with weights by round",
            )
        n = (self.periods or 1) * env.spec.n_prices
        if self.carry_over and n > MOST_CARRIED and not is_steady(pieces):
            raise NoBenchmarkError(
                f"with carry_over this benchmark takes up to {MOST_CARRIED} periods times "
                f"resources{' and constraints' * bool(env.spec.constraints)}, got {n}",
                "Use fewer periods",
            )
        return pieces

    def table(self, env: Environment, draws: Draws) -> Any:
        """Everything that the value depends on, except the budgets."""
        pieces = self.demand(env, draws)
        return programs.action_means(pieces, self._may_pass(env)), *(x.weights for x in pieces)

    def answer(self, env: Environment, draws: Draws, budgets: Array) -> Solution:
        """The solution for one trial. Its value is infinite if the constraints cannot be met.

        In a world that does not change the plan earns evenly, so the solution has no `path`.
        """
        spec, may_stop = env.spec, jnp.bool_(True)
        if spec.constraints:  # stopping early can meet a cap, but only a finite budget stops a run
            may_stop = (budgets < jnp.inf).any() & (self.stop != "never")
        pieces = self._payable(env, draws, budgets)
        least = self.horizon * solver.next_to_nothing(spec)
        budgets = spec.finite(
            budgets if spec.constraints else jnp.where(budgets > 0, budgets, least)
        )
        found = self._gain(env, pieces, budgets, may_stop)
        if not (spec.constraints and spec.constraints.minimized):
            return found
        path = None if found.path is None else -found.path
        return Solution(0.0 - found.value, found.overdraws, path)

    def _payable(self, env: Environment, draws: Draws, budgets: Array) -> list[Demand]:
        """The demand, without arms that cost more than a period's budget plus its income."""
        pieces = self.demand(env, draws)
        if self.stop != "skip" or not self.periods or self.carry_over:
            return pieces
        income = (-(-self.horizon // self.periods) - 1) * jnp.maximum(-env.spec.ranges[1:, 0], 0)
        caps = released(budgets, 1, self.periods) + income
        return [replace(x, env=_Capped(x.env.spec, x.env, caps)) for x in pieces]

    def _gain(
        self, env: Environment, pieces: list[Demand], budgets: Array, may_stop: Array
    ) -> Solution:
        if self.kind in ("paper", "margin") or is_steady(pieces):
            value = self._steady_value(env, pieces, budgets, may_stop)
            return Solution(value, jnp.bool_(False), None)
        may_pass, starts = self._may_pass(env), period_starts(self.horizon, self.periods)
        value, overdraws, path = programs.changing_solution(
            env.spec, pieces, budgets, starts, bool(self.carry_over), may_pass, may_stop
        )
        overdraws &= (self.stop != "never") & ~jnp.isinf(value)
        if self.kind == "prices":
            value = programs.changing_prices(pieces, budgets, may_pass)
        path = path if self.kind in REGRETS else None
        return Solution(jnp.where(overdraws, jnp.nan, value), overdraws, path)

    def _steady_value(
        self, env: Environment, pieces: list[Demand], budgets: Array, may_stop: Array
    ) -> Array:
        means = programs.action_means(pieces, self._may_pass(env))
        weights = programs.mean_weights(pieces)
        # With carry-over, an even pace makes all periods one.
        starts = period_starts(self.horizon, None if self.carry_over else self.periods)
        if env.spec.constraints and is_steady(pieces):
            return programs.steady_constrained_value(
                env.spec, means, weights, budgets, starts, may_stop
            )
        if self.kind == "margin":
            return solver.slater_margin(means, weights, budgets / self.horizon)
        if self.kind == "prices":
            return dual_prices(means, weights, budgets / self.horizon)
        if self.kind == "paper":
            return self.horizon * solver.fluid_rate(means, weights, budgets / self.horizon, False)
        return programs.steady_value(means, weights, budgets, starts)
