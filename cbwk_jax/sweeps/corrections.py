"""Stored results that a later correction changes. They still open, but are not extended."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.benchmarks.solving import has_path
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.measuring import Measured
from cbwk_jax.oracles._bayes import Bayes
from cbwk_jax.policies._hedge import LagrangeHedge
from cbwk_jax.storage.manifest import Manifest
from cbwk_jax.sweeps.batches import fluid_solutions
from cbwk_jax.sweeps.dataset import Batch
from cbwk_jax.sweeps.experiment import Experiment
from cbwk_jax.sweeps.first_defaults import UPGRADE, with_first_defaults
from cbwk_jax.sweeps.grids import Variant
from cbwk_jax.types import Environment, span

_FLUID_ACCURACY = 1e-4
_LAGRANGE_STEP = "lagrange_cbwlc's step"
_DEFAULTS = "scales, skips and the benchmark's path"
MADE = [_LAGRANGE_STEP, _DEFAULTS]  # every batch records these
FIRST_DEFAULTS = (
    "was played when the defaults were raw units and no optimistic prior. Run the sweep in another "
    f"folder, or to extend this one as it was, pass {UPGRADE}"
)
_PROBES = 1024


def _came_before(correction: str, batches: list[Batch]) -> bool:
    made = (json.loads(str(batch["made_by"])).get("corrections", []) for batch in batches)
    return any(correction not in each for each in made)


def _has_part(policy: Any, kind: type) -> bool:
    parts = jax.tree.leaves(policy, lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def under_first_defaults(experiment: Experiment, earlier: Manifest) -> Experiment | None:
    """What the same call meant when the folder was stored, if that was something else."""
    if not earlier or "scales" in earlier["labels"] or experiment.has_settings(earlier):
        return None
    variants = [variant.changed_by(with_first_defaults) for variant in experiment.variants]
    first = replace(experiment, variants=variants)
    return first if first.has_settings(earlier) else None


@partial(jax.jit, static_argnums=1)
def _has_noisy_costs(env: Environment, horizon: int) -> jax.Array:
    """Whether any arm's observed cost is not its mean, in many trials and rounds."""

    def differs(trial: jax.Array) -> jax.Array:
        draws = Draws.for_trial(0, trial)
        instance = env.instance(draws)
        draws = draws.at(draws.integers("probe", horizon))
        means, arms = env.means(instance, env.context(instance, draws)), jnp.arange(env.spec.n_arms)
        seen = jax.vmap(env.observe, (1, 0, None), 1)(means, arms, env.noise(draws))
        return (abs(seen - means) > 1e-6 * abs(means))[1:].any()

    return jax.lax.map(differs, np.arange(_PROBES, dtype=np.uint32)).any()


def wrong_by_default(batches: list[Batch], job: Job, variants: list[Variant], stop: str) -> str:
    """In words, if the same settings now give other numbers."""
    if not _came_before(_DEFAULTS, batches):
        return ""
    spec, policies = job.env.spec, [variant.policy for variant in variants]
    has_bayes = _has_part(policies, Bayes)
    has_far_features = getattr(spec.scaling, "has_outliers", None) is not None
    if stop == "skip" and _has_noisy_costs(job.env, job.horizon):
        fault = 'stop="skip" let a policy keep only the cheap draws of a noisy cost'
    elif "fluid_value" in batches[0] and has_path(job, stop):
        fault = "curve_regret took the benchmark of a changing world to earn evenly"
    elif (spec.scales != span(spec.ranges)).any() or (has_bayes and has_far_features):
        fault = "an outlier set the scale of its whole column"
    elif has_bayes and isinstance(job.env, Measured):
        fault = "bayes did not scale the features of your own environment"
    else:
        return ""
    return f"was played when {fault}. Run the sweep in another folder"


def wrong_lagrange_step(batches: list[Batch], job: Job, variants: list[Variant]) -> str:
    """In words, if any. It once moved each weight by c_k − b_k over that resource's own range."""
    shares = np.asarray(job.budgets / span(job.env.spec.ranges[1:]))
    if not _came_before(_LAGRANGE_STEP, batches) or np.allclose(shares, shares[:, :1], 1e-6, 0):
        return ""
    for variant in variants:
        if _has_part(variant.policy, LagrangeHedge):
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
        stored = batch["fluid_value"]
        right = fluid_solutions(padded, start, stop, devices, engine).value
        for budget, i in np.argwhere(~np.isclose(stored, right, _FLUID_ACCURACY, 0, True)):
            return (
                "holds a wrong fluid value, and so wrong regrets, from a solver that has been "
                f"corrected: {stored[budget, i]:.6g} for {right[budget, i]:.6g} in trial "
                f"{start + i}. Run the sweep in another folder"
            )
    return ""
