"""The rivals, and the grid that each is tuned over."""

from __future__ import annotations

from functools import partial
from typing import Any

import cbwk_jax as cb
from experiments.quality.leaderboard_cells import HORIZON, Instance

# ridge's width, and the reward that it starts from. A rival that plays on means has no width.
FITS = {"beta": (0, 0.03, 0.1, 0.3, 1, 3), "prior": (0, 1)}
MEANS = {"prior": (0, 1)}
STEPS = tuple(round(multiple / HORIZON**0.5, 4) for multiple in (0.1, 0.3, 1, 3, 10, 30, 100, 300))
GAMMAS = (30, 300, 3000, 100_000)  # the last is all but greedy
ZS = (0.5, 1, 2, 4, 16, 64)
# PGD's default margin is all of a small budget.
PUBLISHED: dict[str, dict[str, tuple[Any, ...]]] = {
    "aupd": {**FITS, "v_scale": (0.03, 0.1, 0.3, 1, 3, 10, 30, 100)},
    "pgd": {**FITS, "step": STEPS, "margin": (0,)},
    "pgd_adaptive": {**FITS, "step": STEPS[:-1], "margin": (0,)},
    "square_cbwk": {**MEANS, "gamma": GAMMAS, "step": STEPS[1:], "z": ZS},
    "lin_cbwk": {**FITS, "step": STEPS[1:], "z": ZS},
    "lagrange_cbwlc": {**MEANS, "gamma": GAMMAS, "step": STEPS},
    "mirror_descent": {**MEANS, "step": STEPS, "start": (0, 0.3, 1, 3, 10)},
}
PRACTICAL: dict[str, dict[str, tuple[Any, ...]]] = {
    "thompson": {"scale": (0, 0.1, 0.3, 0.6, 1, 2), "step": STEPS},
    "resolving": FITS,
    "pid": {**FITS, "kp": (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)},
}
GRIDS = PUBLISHED | PRACTICAL


def make(
    rival: str, instance: Instance, beta: float = 0.3, prior: Any = None, **settings: Any
) -> cb.types.Policy:
    """The rival in unit ranges, which its published defaults assume. No `prior` means `bayes`."""
    oracle = cb.oracles.bayes(prior=0)
    if prior is not None:
        k = 0 if instance.costs_by_arm else instance.env.spec.n_resources
        oracle = cb.oracles.ridge(beta=beta, reg=0.1, prior=[prior] + [0] * k, units="raw")
    if instance.costs_by_arm:
        settings["cost_oracle"] = cb.oracles.arm_mean(width=0.02, prior=0)
    if rival == "mirror_descent":
        settings["as_published"] = True
    return cb.policies.in_unit_ranges(getattr(cb.policies, rival)(oracle, **settings))


def entrants(instance: Instance, tuning_trials: int) -> dict[str, Any]:
    """Named `kind: policy`, and then anything that tells two of those apart."""
    costs = cb.oracles.arm_mean(width=0.1, prior=0) if instance.costs_by_arm else None
    field: dict[str, Any] = {
        "reference: auto": cb.policies.auto(),
        "reference: paced": cb.policies.paced(
            cb.oracles.ridge(reg=0.1, units="raw", prior=0), cost_oracle=costs
        ),
        "reference: best arm": cb.policies.best_mix(instance.env, one_arm=True),
        "reference: best mix": cb.policies.best_mix(instance.env),
    }
    for rival, axes in GRIDS.items():
        own = partial(make, rival, instance)
        if "prior" in axes:
            field[f"default: {rival}"] = cb.grid(own, **MEANS)
        if rival in PRACTICAL:
            field[f"default: {rival}: on bayes"] = own()
        field[f"tuned: {rival}"] = cb.tune(cb.grid(own, **axes), n_trials=tuning_trials)
    return field
