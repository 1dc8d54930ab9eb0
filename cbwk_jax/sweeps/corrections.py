"""Stored results that a later correction changes. They still open, but are not extended."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.engine.job import Job
from cbwk_jax.policies._hedge import LagrangeHedge
from cbwk_jax.sweeps.batches import fluid_values
from cbwk_jax.sweeps.dataset import Batch
from cbwk_jax.sweeps.grids import Variant
from cbwk_jax.types import span

_FLUID_ACCURACY = 1e-4
_LAGRANGE_STEP = "lagrange_cbwlc's step"
MADE = [_LAGRANGE_STEP]  # every batch records these


def wrong_lagrange_step(batches: list[Batch], job: Job, variants: list[Variant]) -> str:
    """In words, if any. It once moved each weight by c_k − b_k over that resource's own range."""
    made = (json.loads(str(batch["made_by"])).get("corrections", []) for batch in batches)
    shares = np.asarray(job.budgets / span(job.env.spec.ranges[1:]))
    if all(_LAGRANGE_STEP in each for each in made) or np.allclose(shares, shares[:, :1], 1e-6, 0):
        return ""
    for variant in variants:
        parts = jax.tree.leaves(variant.policy, lambda part: isinstance(part, LagrangeHedge))
        if any(isinstance(part, LagrangeHedge) for part in parts):
            return (
                f"played {variant.name!r} before the correction of {_LAGRANGE_STEP}, which was "
                "wrong where budgets are unequal shares of their costs' ranges. Run the sweep in "
                "another folder"
            )
    return ""


def wrong_fluid_value(batches: list[Batch], job: Job, devices: tuple[Any, ...], engine: str) -> str:
    """The first wrong one in words, if any. Format 1's solver was loose under a large penalty."""
    padded = replace(job, n_trials=max((batch["reward"].shape[2] for batch in batches), default=1))
    for batch in (batch for batch in batches if "fluid_value" in batch):
        start, stop = map(int, batch["trials"])
        stored, right = batch["fluid_value"], fluid_values(padded, start, stop, devices, engine)
        for budget, i in np.argwhere(~np.isclose(stored, right, _FLUID_ACCURACY, 0, True)):
            return (
                "holds a wrong fluid value, and so wrong regrets, from a solver that has been "
                f"corrected: {stored[budget, i]:.6g} for {right[budget, i]:.6g} in trial "
                f"{start + i}. Run the sweep in another folder"
            )
    return ""
