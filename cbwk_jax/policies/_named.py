"""The rivals and two references, each a few lines over the same parts."""

from __future__ import annotations

from typing import Any

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._compose import composed
from cbwk_jax.policies._controllers import Controller, DualDescent, PassesWhenShort
from cbwk_jax.policies._hedge import Hedge, LagrangeHedge
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._queues import (
    DoublingGradient,
    MirrorDescent,
    ProjectedGradient,
    VirtualQueue,
)
from cbwk_jax.policies._selection import BestAffordable, InverseGap, LogBarrier, Uniform
from cbwk_jax.policies._two_stage import TwoStage
from cbwk_jax.policies._unpaced import Unpaced
from cbwk_jax.types import Oracle, Policy


def _step(step: Any) -> Any:
    return checks.optional_number("step", step, at_least=0)


def _margin(margin: Any) -> Any:
    return None if margin is None else checks.array("margin", margin, at_least=0)


def _gamma(gamma: Any) -> Any:
    return checks.optional_number("gamma", gamma, at_least=0)


def _hedge(step: Any, z: Any, use_bounds: bool, units: str) -> Hedge:
    radius = checks.optional_number("z", z, at_least=0)
    return Hedge(_step(step), radius, use_bounds, checks.is_scaled(units))


@factory
def aupd(
    oracle: Oracle,
    *,
    v_scale: float = 1.0,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """AUPD's Algorithm 1: play argmax V r̂ − Σ Q č, then Q ← [Q + č − b]⁺.

    Its proved bound needs confidence bounds that hold, as `ridge(radius=self_normalised(...))` has.
    The oracles' default widths are narrower, and carry no guarantee.

    With unequal budgets, resource k's estimates are multiplied by B/B_k, and its queue is
    reported in those units. Each constraint gets a queue too, on what was observed and with
    `pgd`'s margin. That is this project's own extension.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        v_scale: V = v_scale · b√T. It is 1 in the theorem and 0.1 in the paper's experiment.
        cost_oracle: Models costs.
        units: The paper has rewards and costs from 0 to 1. `"ranges"` divides each by its scale to
            apply the rule and its defaults, and `"raw"` applies them to the values as they are.
            Either way, arguments that you give and the queue are in your units. In raw units the
            rule also ignores refused rounds, and gives every tie to the first arm.
    """
    pacing = VirtualQueue(checks.number("v_scale", v_scale, above=0), checks.is_scaled(units))
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units)


@factory
def pgd(
    oracle: Oracle,
    *,
    step: float | None = None,
    margin: Any = None,
    warmup: int | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Chzhen et al. 2023: play argmax r̂ − λ·č, then λ ← [λ + step (č − b + margin)]⁺.

    Its queue is λ/step.

    Args:
        oracle: As in `aupd`.
        step: By default 1/√T.
        margin: One number, or one per resource and then per constraint; by default 1/√T.
        warmup: Play this many rounds uniformly first, with λ frozen.
        cost_oracle: As in `aupd`.
        units: As in `aupd`.
    """
    pacing = ProjectedGradient(_step(step), _margin(margin), checks.is_scaled(units))
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units, warmup=warmup)


@factory
def pgd_adaptive(
    oracle: Oracle,
    *,
    step: float | None = None,
    margin: Any = None,
    threshold: float | None = None,
    carry_prices: bool = False,
    warmup: int | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """`pgd` whose step doubles when ‖[Σ (observed cost − b + margin)]⁺‖ passes a threshold.

    Args:
        oracle: As in `aupd`.
        step: The first regime's; by default 1/√T.
        margin: As in `pgd`.
        threshold: By default 4√T + 2√(T ln T), from the AUPD paper's Table 2.
        carry_prices: Keep λ from one regime to the next, and not restart it at 0.
        warmup: As in `pgd`.
        cost_oracle: As in `aupd`.
        units: As in `aupd`.
    """
    limit = checks.optional_number("threshold", threshold, above=0)
    pacing = DoublingGradient(
        _step(step), _margin(margin), limit, bool(carry_prices), checks.is_scaled(units)
    )
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units, warmup=warmup)


@factory
def square_cbwk(
    oracle: Oracle,
    *,
    gamma: float | None = None,
    step: float | None = None,
    z: float | None = None,
    two_stage: int | None = None,
    two_stage_error: float | None = None,
    as_published: bool = False,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Han et al. 2023: inverse gap weighting on plain predictions, with prices Z·w from Hedge.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        gamma: How greedy it is; by default 2√(AT/(d ln T)).
        step: Hedge's; by default 2 ln(K + 1)/√T.
        z: The most that prices can sum to; by default T/B.
        two_stage: T₀, to estimate Z instead: pull each arm T₀ times, then solve the estimated
            program on T₀ more contexts. That alone costs more than a small budget.
        two_stage_error: The error M that this allows for, as a share of each scale; by default
            √(ln T/T₀).
        as_published: Take the default γ from the paper's Theorem 3.1, and not from its authors'
            code. With `two_stage`, take M and γ from its section 4, and pace on what the first
            stage leaves at worst. The oracle's error is taken to be a linear model's, d ln T.
        cost_oracle: As in `aupd`.
        units: As in `aupd`.
    """
    pacing = _hedge(step, z, use_bounds=False, units=units)
    selection = InverseGap(_gamma(gamma), pacing.is_scaled, as_published=bool(as_published))
    policy = composed(oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units)
    if two_stage is None and two_stage_error is None:
        return policy
    if z is not None:
        raise ValueError(f"z={z} cannot go with two_stage={two_stage}, which estimates Z")
    error = checks.optional_number("two_stage_error", two_stage_error, at_least=0)
    return TwoStage(policy, error, checks.count("two_stage", two_stage))


@factory
def lin_cbwk(
    oracle: Oracle,
    *,
    step: float | None = None,
    z: float | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Agrawal and Devanur 2016: play argmax r̂ − λ·č, with `square_cbwk`'s prices and options."""
    return composed(
        oracle, _hedge(step, z, use_bounds=True, units=units), cost_oracle=cost_oracle, units=units
    )


@factory
def lagrange_cbwlc(
    oracle: Oracle,
    *,
    gamma: float | None = None,
    step: float | None = None,
    as_published: bool = False,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Slivkins et al. 2023: log-barrier sampling on r + Σ w_k (1 − c_k/b_k), w from Hedge.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        gamma: As in `square_cbwk`.
        step: Hedge's, for payoffs c_k/b_k − 1 divided by their widest range; by default
            √(8 ln(K + 1)/T).
        as_published: Take the default γ from the paper's Theorem 14, for a linear model's error
            d ln T. It is in proportion to B/T.
        cost_oracle: As in `aupd`.
        units: As in `aupd`.
    """
    pacing = LagrangeHedge(_step(step), None, False, checks.is_scaled(units))
    selection = LogBarrier(_gamma(gamma), pacing.is_scaled, as_published=bool(as_published))
    return composed(oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units)


@factory
def mirror_descent(
    oracle: Oracle,
    *,
    step: float | None = None,
    cost_oracle: Oracle | None = None,
    as_published: bool = False,
    start: Any = None,
    units: str = "ranges",
) -> Policy:
    """After Balseiro, Lu and Mirrokni: `pgd` with no margin, on means, among affordable arms.

    With `oracles.exact()` it shows what pacing alone costs.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        step: By default 1/√T.
        cost_oracle: As in `aupd`.
        as_published: Take the best arm whether or not it can be paid for, and move the prices by
            its cost. If it cannot, play the null arm in its place, where there is one.
        start: The first prices: one number or one per resource; by default 0. With them it keeps
            no queue.
        units: As in `aupd`.
    """
    is_scaled = checks.is_scaled(units)
    pacing: Pacing = MirrorDescent(_step(step), _margin(0), is_scaled)
    if start is not None:
        pacing = DualDescent(
            _step(step), checks.array("start", start, at_least=0), False, is_scaled
        )
    if as_published:
        return PassesWhenShort(
            **vars(composed(oracle, pacing, cost_oracle=cost_oracle, units=units))
        )
    return composed(
        oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle, units=units
    )


@factory
def thompson(
    oracle: Oracle,
    *,
    scale: float = 1.0,
    step: float | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Play the best affordable arm for a posterior draw, then λ ← [λ + step (cost − b)]⁺.

    Each arm's reward and costs are drawn apart. It charges observed costs.

    Args:
        oracle: Best `oracles.bayes()`. Of another, the width stands for one standard deviation.
        scale: Multiplies that deviation.
        step: By default 1/√T.
        cost_oracle: As in `aupd`.
        units: As in `aupd`.
    """
    checks.number("scale", scale, at_least=0)
    pacing, selection = (
        DualDescent(_step(step), None, True, checks.is_scaled(units)),
        BestAffordable(),
    )
    return composed(
        oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units, sample=scale
    )


@factory
def pid(
    oracle: Oracle,
    *,
    kp: float | None = None,
    ki: float | None = None,
    kd: float = 0.0,
    cost_oracle: Oracle | None = None,
) -> Policy:
    """Play the best affordable r̂ − λ·č, with λ = [kp e + ki Σe + kd Δe]⁺, as in ad pacing.

    e is what has been spent beyond the even pace. Rewards and costs are divided by their scales.

    Args:
        oracle: As in `aupd`.
        kp: By default 1/√B.
        ki: By default kp² b/4, which damps it critically if a unit of price saves b a round.
        kd: 0 makes it the usual PI controller.
        cost_oracle: As in `aupd`.
    """
    pacing = Controller(
        checks.optional_number("kp", kp, at_least=0),
        checks.optional_number("ki", ki, at_least=0),
        checks.number("kd", kd, at_least=0),
    )
    return composed(oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle)


@factory
def greedy(oracle: Oracle, *, cost_oracle: Oracle | None = None) -> Policy:
    """Play the highest upper bound on reward, whatever it costs."""
    return composed(oracle, Unpaced(), cost_oracle=cost_oracle)


@factory
def uniform(oracle: Oracle, *, cost_oracle: Oracle | None = None) -> Policy:
    """Play every arm, the null arm too, with equal probability. The oracle only watches."""
    return composed(oracle, Unpaced(), selection=Uniform(), cost_oracle=cost_oracle)
