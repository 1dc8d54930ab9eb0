"""Stored results that a later correction changes. They still open, but are not extended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbwk_jax.engine.choice import Player
from cbwk_jax.engine.job import Job
from cbwk_jax.sweeps.batches import fluid_values
from cbwk_jax.sweeps.store import Batch

_FLUID_ACCURACY = 1e-4


def wrong_fluid_value(batches: Sequence[Batch], job: Job, players: list[Player]) -> str:
    """The first that is wrong, in words, if any.

    Format 1's solver was loose where some arm had a large penalty.
    """
    for batch in batches:
        if batch["format"] == 1 and "fluid_value" in batch:
            start, stop = map(int, batch["trials"])
            padded = replace(job, n_trials=max(each["reward"].shape[2] for each in batches))
            stored, right = batch["fluid_value"], fluid_values(padded, players, start, stop)
            for budget, i in np.argwhere(~np.isclose(stored, right, _FLUID_ACCURACY, 0, True)):
                return (
                    "holds a wrong fluid value, and so wrong regrets, from a solver that has been "
                    f"corrected: {stored[budget, i]:.6g} for {right[budget, i]:.6g} in trial "
                    f"{start + i}. Its rewards are right. Run the sweep in another folder"
                )
    return ""
