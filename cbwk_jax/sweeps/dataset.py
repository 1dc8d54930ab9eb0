"""The arrays of a batch, and assembling batches into labelled results."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from cbwk_jax.core.intervals import budget_labels, with_violations
from cbwk_jax.core.labels import action_labels, resource_labels, spelled
from cbwk_jax.core.lazy import xr
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.job import Job, env_records
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.sweeps.grids import Variant, candidates

Batch = dict[str, np.ndarray]
REFERENCE_TRIALS = 32  # trials whose own curves are kept at a few points, for a resume to compare
PER_TRIAL = {"reward": (), "spent": ("resource",), "rounds": (), "finite": ()}
RECORDED, FINAL = "recorded_", "final_"  # for curves, and for the env's last values by trial
_AVERAGED = {
    "curve_reward": ("round",),
    "curve_regret": ("round",),
    "curve_spent": ("round", "resource"),
    "curve_prices": ("round", "resource"),
    "curve_queue": ("round", "resource"),
    "pulls": ("arm",),
}
_OF_CONSTRAINTS = ("curve_violation", "curve_constraint_prices", "curve_constraint_queue")
_OWN_NAMES = {*PER_TRIAL, *_AVERAGED, "regret", "fluid_value", "policy", "family", "budget"}
_OWN_NAMES |= {"trial", "round", "resource", "arm", "amount", "arm_reward", "arm_cost"}
_OWN_NAMES |= {"reward_scale", "cost_scale", "changing", "hindsight_value", "multiplier_value"}


def refuse_parameters(names: set[str], variants: list[Variant]) -> None:
    if taken := names & {key for variant in candidates(variants) for key in variant.parameters}:
        raise ValueError(f"a grid's parameter cannot be named {taken.pop()!r}: the results use it")


def labels(job: Job, variants: list[Variant], budgets: Any, note: str) -> dict[str, Any]:
    """Everything that names an axis, as JSON. Budgets stay as the user wrote them."""
    spec, horizon = job.env.spec, job.horizon
    resources = resource_labels(spec)
    amounts = np.asarray(budgets, float).reshape(len(budgets), -1)
    if len(np.unique(amounts, axis=0)) < len(amounts):
        raise ValueError(f"budgets must all differ, got {np.asarray(budgets).tolist()}")
    own = _OWN_NAMES | (
        {"choice", "on_edge", "trained"} if any(v.tuning for v in variants) else set()
    )
    stated = spec.constraints.labels(resources) if spec.constraints else {}
    own |= {"constraint", "violation", "met", *_OF_CONSTRAINTS} if stated else set()
    if taken := (own | {"env", "horizon", "played", "rival"}) & {*env_records(job)}:
        raise ValueError(f"the env cannot record a value named {taken.pop()!r}: the results use it")
    refuse_parameters(own | {*env_records(job)}, variants)
    stated |= {"reacts": True} if reacts(job.env) else {}
    return stated | {
        "policies": [variant.name for variant in variants],
        "families": [variant.family for variant in variants],
        "parameters": [variant.parameters for variant in variants],
        "budgets": np.broadcast_to(amounts, (len(amounts), len(resources))).tolist(),
        "arms": action_labels(spec),
        "resources": resources,
        "horizon": horizon,
        "rounds": curve_rounds(horizon).tolist(),
        "note": note,
        "scales": np.asarray(spec.scales, float).tolist(),
        "feature_scales": np.asarray(spec.scaling.sizes if spec.scaling else [], float).tolist(),
    }


def reference_points(horizon: int) -> np.ndarray:
    """A few of the curve's points, each about twice as late as the one before."""
    return np.unique(np.geomspace(1, len(curve_rounds(horizon)), 8).round().astype(int)) - 1


def _averaged_dims(named: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    added = _OF_CONSTRAINTS if "constraints" in named else ()
    return _AVERAGED | dict.fromkeys(added, ("round", "constraint"))


def batch_shapes(manifest: dict[str, Any], n_trials: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays that every batch of this sweep must hold."""
    named = manifest["labels"]
    sizes = {dim: len(named[f"{dim}s"]) for dim in ("budget", "round", "resource", "arm")}
    sizes |= {"policy": len(named["policies"]), "trial": n_trials}
    runs, has_regret = ("policy", "budget"), manifest["experiment"]["regret"] != "False"
    dims = {name: (*runs, "trial", *own) for name, own in PER_TRIAL.items()}
    if "constraints" in named:
        sizes["constraint"] = len(named["constraints"])
        dims["violation"] = *runs, "trial", "constraint"
    for name, own in _averaged_dims(named).items():
        if has_regret or name != "curve_regret":
            dims |= {f"{name}_{part}": (*runs, *own) for part in ("sum", "squares")}
    if has_regret and named.get("reacts"):
        dims["met_value"] = *runs, "trial"
    elif has_regret:
        dims["fluid_value"] = "budget", "trial"
    return {name: tuple(sizes[dim] for dim in own) for name, own in dims.items()}


class _WideInteger(float):
    """An integer that is saved as a float, since netCDF 3 stops at 2³¹. It works as a seed."""

    def __index__(self) -> int:
        return int(float(self))

    def __repr__(self) -> str:
        return str(self.__index__())

    def __format__(self, spec: str) -> str:
        return format(self.__index__(), spec)


def _for_netcdf(value: Any) -> Any:
    return _WideInteger(value) if isinstance(value, int) and 2**31 <= abs(value) < 2**53 else value


def _coordinate(values: list[Any]) -> list[Any]:
    """A grid parameter's value for each policy. Policies without it get NaN, or empty text."""
    if any(isinstance(value, str) for value in values):
        return ["" if value is None else str(value) for value in values]
    return [np.nan if value is None else _for_netcdf(value) for value in values]


def _engine_label(engines: dict[str, str]) -> str:
    """The engine's name, or each policy's where they differ."""
    used = set(engines.values())
    return used.pop() if len(used) == 1 else "; ".join(map(": ".join, engines.items()))


def _choices(named: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """What `tune` chose for each policy and budget, or {} for a policy that is not tuned."""
    tuned = named.get("choices", {})
    return [tuned.get(name, [{}] * len(named["budgets"])) for name in named["policies"]]


def _parameters(named: dict[str, Any]) -> dict[str, Any]:
    """Grids' parameters along `policy`; those that were tuned also vary along `budget`."""
    runs, choices = ("policy", "budget"), _choices(named)
    cells = [
        (own | choice.get("point", {}), choice)
        for own, row in zip(named["parameters"], choices, strict=True)
        for choice in row
    ]

    def over_runs(values: list[Any]) -> tuple[Any, ...]:
        return runs, np.reshape(values, (len(choices), -1))

    coords = {}
    for key in dict.fromkeys(key for point, _ in cells for key in point):
        if any(key in choice.get("point", ()) for _, choice in cells):
            coords[key] = over_runs(_coordinate([point.get(key) for point, _ in cells]))
        else:
            coords[key] = ("policy", _coordinate([point.get(key) for point in named["parameters"]]))
    if named.get("choices"):
        coords["choice"] = over_runs([spelled(choice.get("point", {})) for _, choice in cells])
        coords["on_edge"] = over_runs([", ".join(choice.get("edges", [])) for _, choice in cells])
    return coords


def _arm_names(names: list[str]) -> list[str]:
    """If a real arm has the null arm's name, the null arm gets more brackets."""
    *others, last = names
    while last in others:
        last = f"({last})"
    return [*others, last]


def _own_dims(name: str, n_dims: int) -> list[str]:
    """The axes of a recorded value. A market's rivals share one."""
    dims = [f"{RECORDED}{name}_axis_{i}" for i in range(n_dims)]
    return ["rival", *dims[1:]] if dims and name.startswith("rival_") else dims


def _recorded_dims(batch: Batch) -> dict[str, tuple[str, ...]]:
    sums = {n.removesuffix("_sum"): x for n, x in batch.items() if n.endswith("_sum")}
    return {
        name: ("round", *_own_dims(name.removeprefix(RECORDED), values.ndim - 3))
        for name, values in sums.items()
        if name.startswith(RECORDED)
    }


def assemble(manifest: dict[str, Any], batches: list[Batch]) -> xr.Dataset:

    def joined(name: str, axis: int = 2) -> np.ndarray:
        return np.concatenate([batch[name] for batch in batches], axis=axis)

    runs, named, experiment = ("policy", "budget"), manifest["labels"], manifest["experiment"]
    data: dict[str, Any] = {
        n: ((*runs, "trial", *dims), joined(n)) for n, dims in PER_TRIAL.items()
    }
    for stored, values in batches[0].items():
        if (name := stored.removeprefix(FINAL)) != stored or name == "multiplier_value":
            data[name] = (*runs, "trial", *_own_dims(name, values.ndim - 3)), joined(stored)
    for stored in {"fluid_value", "met_value"} & {*batches[0]}:
        best = joined(stored, axis=-1)
        name = "fluid_value" if experiment["regret"] == "True" else "hindsight_value"
        data[name], regret = ((*runs, "trial")[-best.ndim :], best), best - data["reward"][1]
        if named.get("minimize"):
            regret = data["spent"][1][..., named["resources"].index(named["minimize"])] - best
        data["regret"] = ((*runs, "trial"), regret)
    if "changing" in batches[0]:
        data["changing"] = ((), 1.0)
    if scales := named.get("scales"):
        data |= {"reward_scale": ((), scales[0]), "cost_scale": ("resource", scales[1:])}
    if (means := batches[0].get("arm_means")) is not None:
        data |= {
            "arm_reward": ("arm", means[:, 0]),
            "arm_cost": (("arm", "resource"), means[:, 1:]),
        }
    n_finite = data["finite"][1].sum(axis=2)
    for name, dims in (_averaged_dims(named) | _recorded_dims(batches[0])).items():
        if f"{name}_sum" in batches[0]:
            n = np.expand_dims(n_finite, tuple(range(2, 2 + len(dims))))
            first, second = (
                sum(b[f"{name}_{part}"] for b in batches) for part in ("sum", "squares")
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                variance = np.maximum(second - first**2 / n, 0) / (n - 1)
                data[name] = ((*runs, *dims), first / n)
                data[f"{name}_std"] = ((*runs, *dims), np.sqrt(variance))

    if any("weights" in each for own in named.get("choices", {}).values() for each in own):
        texts = [[json.dumps(x.get("weights", {})) for x in row] for row in _choices(named)]
        data["trained"] = runs, np.array(texts)

    amounts = np.array(named["budgets"])
    trial = np.concatenate([np.arange(*batch["trials"]) for batch in batches])
    coords = {
        "policy": named["policies"],
        "family": ("policy", named["families"]),
        "budget": budget_labels(amounts),
        "trial": trial,
        "round": named["rounds"],
        "resource": named["resources"],
        "arm": _arm_names(named["arms"]),
        "amount": (("budget", "resource"), amounts),
    }
    coords |= _parameters(named)
    made_by = [json.loads(text) for text in dict.fromkeys(str(b["made_by"]) for b in batches)]
    attrs = {
        "horizon": named["horizon"],
        "seed": _for_netcdf(int(experiment["seed"])),
        "stop": experiment["stop"].strip("'"),
        "random_stream": int(experiment["random_stream"]),
        "n_trials_done": len(trial),
        "n_trials_wanted": manifest["n_trials"],
        "note": named["note"],
        "format": manifest["format"],
        "engine": _engine_label(manifest["engines"]),
        "versions": "; ".join(dict.fromkeys(each["versions"] for each in made_by)),
        "device": "; ".join(dict.fromkeys(each["device"] for each in made_by)),
        "experiment": json.dumps(experiment),
    }
    if "feature_scales" in named:
        attrs["feature_scales"] = json.dumps(named["feature_scales"])
    if experiment.get("periods", "None") != "None":
        attrs |= {
            "periods": int(experiment["periods"]),
            "carry_over": int(experiment.get("carry_over") == "True"),
        }
    results = xr.Dataset(data, coords, attrs)
    results = results.assign_coords(
        {d: range(n) for d, n in results.sizes.items() if d not in coords}
    )
    return (
        with_violations(results, joined("violation"), named) if "constraints" in named else results
    )
