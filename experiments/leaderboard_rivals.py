"""The rivals, and the grid that each is tuned over."""

from __future__ import annotations

import itertools
from typing import Any

from leaderboard_cells import HORIZON, Instance

import cbwk_jax as cb

# Pairs of ridge's width and of the reward that it starts from.
DEFAULT_FITS = ((0.3, 0), (0.3, 1))
FITS = ((0, 1), (0.03, 0), (0.1, 0), (0.1, 1), *DEFAULT_FITS, (1, 0), (1, 1))
MEANS = DEFAULT_FITS  # a rival that plays on means has no width to tune
STEPS = tuple(round(multiple / HORIZON**0.5, 4) for multiple in (0.3, 1, 3, 10, 30))
GAMMAS = (100, 1000, 100_000)
# PGD's default margin is all of a small budget.
PUBLISHED: dict[str, dict[str, tuple[Any, ...]]] = {
    "aupd": {"fit": FITS, "v_scale": (0.1, 0.3, 1, 3, 10)},
    "pgd": {"fit": FITS, "step": STEPS, "margin": (0,)},
    "pgd_adaptive": {"fit": FITS, "step": STEPS[1:4], "margin": (0,)},
    "square_cbwk": {"fit": MEANS, "gamma": GAMMAS, "step": STEPS[1:], "z": (2, 8)},
    "lin_cbwk": {"fit": FITS, "step": STEPS[1:], "z": (2, 8)},
    "lagrange_cbwlc": {"fit": MEANS, "gamma": GAMMAS, "step": STEPS},
    "mirror_descent": {"fit": MEANS, "step": STEPS, "start": (0, 1, 3)},
}
PRACTICAL: dict[str, dict[str, tuple[Any, ...]]] = {
    "thompson": {"scale": (0.3, 0.6, 1), "step": STEPS},
    "resolving": {"fit": FITS},
    "pid": {"fit": FITS, "kp": (0.03, 0.1, 0.3, 1)},
}
GRIDS = PUBLISHED | PRACTICAL


def tuning_points(rival: str) -> list[dict[str, Any]]:
    axes = GRIDS[rival]
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def default_points(rival: str) -> list[dict[str, Any]]:
    """With no `fit`, a rival plays on `bayes`."""
    on_ridge = [{"fit": fit} for fit in DEFAULT_FITS] if "fit" in GRIDS[rival] else []
    return on_ridge + [{}] * (rival in PRACTICAL)


def make(rival: str, instance: Instance, fit: Any = None, **settings: Any) -> cb.types.Policy:
    """The rival in unit ranges, which its published defaults assume."""
    oracle = cb.oracles.bayes()
    if fit is not None:
        (beta, start), k = fit, 0 if instance.costs_by_arm else instance.env.spec.n_resources
        oracle = cb.oracles.ridge(beta=beta, reg=0.1, prior=[start] + [0] * k)
    if instance.costs_by_arm:
        settings["cost_oracle"] = cb.oracles.arm_mean(width=0.02)
    if rival == "mirror_descent":
        settings["as_published"] = True
    return cb.policies.in_unit_ranges(getattr(cb.policies, rival)(oracle, **settings))
