"""Stored results that a later correction changes. They still open, but are not extended."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.engine.job import Job
from cbwk_jax.sweeps.batches import fluid_values
from cbwk_jax.sweeps.dataset import Batch

_FLUID_ACCURACY = 1e-4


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
