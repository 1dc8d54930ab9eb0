"""Reading the older formats of sweeps, and knowing what later releases corrected in them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cbwk_jax.core.component import parts_of
from cbwk_jax.core.labels import variant_name
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.migrations.agents import described_by_class, with_todays_beta
from cbwk_jax.oracles._bayes import Bayes
from cbwk_jax.oracles._ridge import Ridge
from cbwk_jax.policies._auto.rule import Auto
from cbwk_jax.storage.identity import are_equal
from cbwk_jax.types import Policy, Spec

Manifest = dict[str, Any]
Batch = dict[str, np.ndarray]


def _check_early_labels(manifest: Manifest) -> None:
    """Formats 1 and 2 have no checksum, so check the labels against the settings they repeat."""
    labels, experiment = manifest["labels"], manifest["experiment"]
    names = list(map(variant_name, labels["families"], labels["parameters"]))
    repeated = {
        "budgets": np.array(labels["budgets"], experiment["precision"].strip("'")),
        "horizon": labels["horizon"],
        "policy names": ", ".join(names),
    }
    agrees = {
        key: are_equal(experiment[key], text) for key, text in described_by_class(repeated).items()
    }
    for field, key in [("arm_names", "arms"), ("resource_names", "resources")]:
        agrees[key] = all(  # NumPy's strings are described without quotes
            experiment.get(f"env.spec.{field}[{i}]") in (None, repr(x), str(x).replace("'", ""))
            for i, x in enumerate(labels[key])
        )
    agrees |= {
        "policies": labels["policies"] == names,
        "rounds": labels["rounds"] == curve_rounds(labels["horizon"]).tolist(),
        "engines": {manifest["engines"][name] for name in names} <= {"kernel", "scan"},
        "n_trials": isinstance(manifest["n_trials"], int),
    }
    for key in (key for key in agrees if not agrees[key]):
        raise ValueError(f"its entry for {key} does not fit the experiment")
    if missing := {"seed", "stop", "random_stream", "regret"} - {*experiment}:
        raise KeyError(missing.pop())


def upgraded_manifest(stored: Manifest, hashed: Callable[[Any], str]) -> Manifest:
    """Add format 4's entries to a manifest of formats 1 to 3. The `experiment` is left as it is."""
    engines = stored.get("engines") or dict.fromkeys(stored["labels"]["policies"], "scan")
    added = {"engines": engines, "programs": {}, "build": "", "id": hashed(stored["experiment"])}
    _check_early_labels(stored | added)
    return stored | added


def upgraded_batch(batch: Batch) -> Batch:
    return {"reference" if name == "witness" else name: x for name, x in batch.items()}


def price_units(data: Any) -> np.ndarray:
    """Each cost's scale over the reward's. Old results hold only the ranges, not the scales."""
    if "cost_scale" in data:
        return np.ravel(data.cost_scale / data.reward_scale)
    described = json.loads(data.attrs.get("experiment", "{}"))
    if "env" in data.coords and data.env.size == 1:
        described = described.get(data.env.item(), described)
    ranges = described.get("env.spec.ranges", "")
    lengths = np.ptp(json.loads(ranges), axis=1) if ranges.startswith("[") else np.ones(1)
    lengths = np.where(lengths > 0, lengths, 1)
    return lengths[1:] / lengths[0]


# ---- Results that a later release corrected

OLDEST_RESUMABLE = 5  # sweeps in earlier formats are only read
_LAGRANGE_STEP = "lagrange_cbwlc's step"
_DEFAULTS = "scales, skips and the benchmark's path"
_NEW_RULES = "the rules of auto, bayes and best_mix"
_LEARNERS = "what the learners see and learn"
_BIDDING = "auto's pacing in auctions"
# Every new batch records these.
CORRECTIONS = [_LAGRANGE_STEP, _DEFAULTS, _NEW_RULES, _LEARNERS, _BIDDING]


def _came_before(correction: str, batches: list[Batch]) -> bool:
    made = (json.loads(str(batch["made_by"])).get("corrections", []) for batch in batches)
    return any(correction not in each for each in made)


def known_faults(stored: Manifest, batches: list[Batch]) -> list[str]:
    """The ways in which the values of a sweep that is too old to resume may be wrong."""
    if stored["format"] >= OLDEST_RESUMABLE:  # older batches in it were checked when it was resumed
        return []
    experiment, faults = stored["experiment"], []
    has_regret = experiment["regret"] != "False"
    has_lagrange = {"LagrangeHedge", "lagrange_cbwlc"} & {*experiment.values()}
    if has_regret and stored["format"] == 1:
        faults.append("fluid values and regrets can be too high if an arm has a large penalty")
    if has_regret and _came_before(_DEFAULTS, batches):
        faults.append("only the last point of curve_regret is right if the world changes")
    if experiment["stop"].strip("'") == "skip" and _came_before(_DEFAULTS, batches):
        faults.append('stop="skip" let a policy keep only the cheap draws of a noisy cost')
    if has_lagrange and _came_before(_LAGRANGE_STEP, batches):
        faults.append(f"{_LAGRANGE_STEP} was wrong if budgets are unequal shares of their ranges")
    return faults


def _lacks_headroom(stored: str, now: str) -> bool:
    if not (stored.startswith("[") and now.startswith("[")):  # many resources are kept as a hash
        return stored.partition(" ")[0] == now.partition(" ")[0]
    was, ranges = np.array(json.loads(stored)), np.array(json.loads(now))
    outwards = np.array([[0, 1]] + [[-1, 0]] * (len(ranges) - 1))
    return was.shape == ranges.shape and ((was == ranges) | (outwards * (ranges - was) > 0)).all()


def ranges_with_headroom(
    stored: Mapping[str, str], now: Mapping[str, str], spec: Spec
) -> dict[str, str]:
    """Today's entries for the `stored` ranges that differ only by their headroom."""
    if np.array_equal(spec.ranges, spec.usual_ranges):
        return {}
    keys = (key for key in stored if key.endswith("spec.ranges") and key in now)
    changed = (key for key in keys if not are_equal(stored[key], now[key]))
    return {key: now[key] for key in changed if _lacks_headroom(stored[key], now[key])}


def in_todays_terms(stored: Manifest, now: Mapping[str, str], spec: Spec) -> Mapping[str, str]:
    """The stored settings. Before format 6, `beta` had a default of 0.3 and ranges no headroom."""
    settings = stored["experiment"]
    if stored["format"] >= 6:
        return settings
    return with_todays_beta(settings, now) | ranges_with_headroom(settings, now, spec)


def may_play_otherwise(batches: list[Batch]) -> bool:
    """Whether any batch is older than the last change to ranges, ties, refused rounds or bidding.

    Only some runs are affected, so a replay must decide.
    """
    return _came_before(_BIDDING, batches)


def changed_learner(batches: list[Batch], named: Mapping[str, Policy]) -> str:
    """Name a policy whose learning rule has changed since the batches were played, or return ""."""
    for name, policy in named.items() if _came_before(_LEARNERS, batches) else ():
        has_ridge = any(part.learns_noise for part in parts_of(policy, Ridge))
        if has_ridge or parts_of(policy, Bayes) or parts_of(policy, Auto):
            return f"played {name!r} before {_LEARNERS} changed"
    return ""
