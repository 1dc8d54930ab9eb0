"""Reading the older formats of saved agents, with help from the `former_*` modules.

The oldest formats describe a built-in part by its private class and field names, so renaming one of
those needs an entry in `_FORMER_NAMES`. `tests/test_release.py` fails if it is missing.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from cbwk_jax import oracles, policies
from cbwk_jax.core import checks
from cbwk_jax.core.description import LARGEST_SPELLED_OUT, Described, call_of, describe
from cbwk_jax.core.labels import action_labels
from cbwk_jax.core.program_hashes import as_numpy, digest
from cbwk_jax.migrations.former_auto import former_state, upgraded_state
from cbwk_jax.migrations.former_states import as_format_7, as_format_8, from_format_7, from_format_8
from cbwk_jax.oracles._least_squares import LeastSquares
from cbwk_jax.oracles._root import Root
from cbwk_jax.policies._auto.rule import Auto
from cbwk_jax.runners.cpu.in_place import PackedBuffer
from cbwk_jax.storage.events import Event, spec_from_json
from cbwk_jax.storage.identity import differences
from cbwk_jax.types import Policy, Spec

Arrays = dict[str, np.ndarray]

# ---- Descriptions by private classes and fields

_FORMER_NAMES = {"AroundPrior.oracle": "ridge"}
_UNSET_IF_FALSE = {"is_scaled", "is_optimistic", "takes_turns", "carry_over"}
_UNSET_IF_FALSE |= {"shared_context", "restricts_arms"}
_FUNCTION = "a function"


def _entries(path: str, value: Any, is_ours: bool = True) -> Iterator[tuple[str, str]]:
    if value is None or (value is False and is_ours and path.split(".")[-1] in _UNSET_IF_FALSE):
        return
    if isinstance(value, np.ndarray | jax.Array) and as_numpy(value).size > LARGEST_SPELLED_OUT:
        array = as_numpy(value)
        yield path, f"{array.dtype}{list(array.shape)} with hash {digest(array.tobytes())}"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _entries(f"{path}.{key}" if path else str(key), item, is_ours)
    elif isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _entries(f"{path}[{i}]", item, is_ours)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_ours = type(value).__module__.startswith("cbwk_jax.")
        former, kind = _FORMER_NAMES if is_ours else {}, type(value).__name__
        yield path, former.get(kind, kind)
        for field in (f for f in dataclasses.fields(value) if not f.metadata.get("derived")):
            name = former.get(f"{kind}.{field.name}", field.name)
            yield from _entries(f"{path}.{name}", getattr(value, field.name), is_ours)
    elif callable(value):
        yield path, _FUNCTION
    else:
        yield from describe(path, value)


def described_by_class(contents: Mapping[str, Any]) -> dict[str, str]:
    return dict(_entries("", contents))


def differences_by_class(stored: Mapping[str, str], contents: Mapping[str, Any]) -> list[str]:
    """The settings that differ. Functions are skipped, as are their hashes in older files."""
    now = described_by_class(contents)
    functions = {key.removesuffix(" source") for key in stored if key.endswith(" source")}
    functions |= {key for key, text in now.items() if text == _FUNCTION}
    inside = tuple(function + sign for function in functions for sign in " .[")

    def settings(entries: Mapping[str, str]) -> dict[str, str]:
        return {k: x for k, x in entries.items() if k not in functions and not k.startswith(inside)}

    return differences(settings(stored), settings(now))


# ---- The first defaults: raw units, and no optimistic prior


def with_first_defaults(parts: Any) -> Any:
    """The policies or oracles that the same calls made before the defaults changed."""

    def remade(part: Any) -> Any:
        call = call_of(part)
        make = call and (getattr(policies, call.name, None) or getattr(oracles, call.name, None))
        if not call or not make or call.name in ("finite_class", "self_normalised"):
            return part
        given = {
            name: value.value if isinstance(value, Described) else with_first_defaults(value)
            for name, value in call.arguments.items()
        }
        if "units" in given and call.name != "compose":
            given["units"] = "raw"
        if "prior" in given and given["prior"] is None:
            given["prior"] = 0
        elif call.name == "ridge" and call.arguments["units"].value != "raw":
            given["prior"] = np.asarray(given["prior"])  # a plain 0 was the low end of the range
        changed = ("units", "prior")
        return make(**{k: x for k, x in given.items() if k in changed or k not in call.defaults})

    return jax.tree.map(remade, parts, is_leaf=lambda part: call_of(part) is not None)


# ---- Headers and arrays


def with_todays_beta(stored: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """The `stored` description, with the old default `beta` of 0.3 as None where `now` has None."""
    keys = (key for key in stored if key.endswith(".beta") and stored[key] == "0.3")
    return {**stored, **{key: "None" for key in keys if now.get(key) == "None"}}


def first_agent_policy(policy: Policy, stored: Mapping[str, str]) -> Policy:
    """The policy with the first defaults, under which `auto` could forget in its prices alone."""
    policy, memory = with_first_defaults(policy), stored.get("policy.memory", "None")
    if isinstance(policy, Auto) and policy.memory is None and memory != "None":
        return dataclasses.replace(policy, memory=checks.number("memory", float(memory)))
    return policy


def _as_format_3(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    def account(old: dict[str, Any]) -> dict[str, Any]:
        spent = old["limit"] - old["left"] + old["estimated"]
        return old | {"pending": {"spent": spent, "correction": old["untold"]}}

    books = header["books"]
    return header | {
        "config": header["terms"],
        "spec": header["spec"] | {"shared_context": bool(header["spec"]["shared_context"])},
        "accounts": {"each": [*map(account, books["accounts"])], "opening": books["opening"]},
        "reward_correction": 0.0,
        "has_first_defaults": header.get("has_first_defaults", True),
        "computation": False,
    }, {name.removeprefix("desk.").removeprefix("problem."): x for name, x in arrays.items()}


def _agent_spec(header: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    def named(prefix: str) -> dict[str, Any]:
        own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
        return {name: x.tolist() for name, x in own.items() if "." not in name}

    scaling = named("spec.scaling.") | {"in_blocks": header["in_blocks"]}
    has_scaling = header["in_blocks"] is not None
    return header["spec"] | named("spec.") | {"scaling": scaling if has_scaling else None}


def _agent_account(old: dict[str, Any], top: float, open_arms: list[int]) -> dict[str, Any]:
    """Formats 1 to 3 kept only each arm's mean cost, which counts as at most ten observations."""

    def costs(arm: int, need: float, count: int) -> dict[str, Any]:
        mean, n = need * bool(count), min(count, 10)
        known = {"mean": mean, "recent": mean, "greatest": mean, "count": n}
        return {"top": top, "n_open": open_arms.count(arm), **known}

    arms = [costs(arm, *x) for arm, x in enumerate(zip(old["needs"], old["counts"], strict=True))]
    kept = {name: old[name] for name in ("limit", "left", "held", "spent", "pending")}
    stated = old["needs"] if old["is_stated"] else None
    return kept | {"arms": arms, "stated": stated, "n_open": sum(x["n_open"] for x in arms)}


def _unlogged_choices(header: dict[str, Any], spec: Spec, now: float) -> Iterator[Event]:
    """Events for the open choices, since the log once got a line only for a complete outcome."""
    for id, arm, probability, _, _, money, reward, cost, _, request in header["open"]:
        if request := bytes.fromhex(request):
            n, labels = len(request) - 2 * spec.n_actions, action_labels(spec)
            absent = [name for name, byte in zip(labels, request[n:], strict=False) if not byte]
            data = {"arm": labels[arm], "probability": min(probability, 1.0), "absent": absent}
            data |= {"reward": reward, "cost": cost, "held": [x[1] / 2.0**150 for x in money]}
            yield Event("earlier", now, id, data, request[:n])


def upgraded_agent(
    header: dict[str, Any], arrays: Arrays, hash: str
) -> tuple[dict[str, Any], Arrays]:
    """Upgrade to format 4. Formats 1 and 2 also need `agent_open_choices`."""
    header, arrays = _as_format_3(header, arrays) if header["format"] < 3 else (header, arrays)
    config, spec, now = dict(header["config"]), _agent_spec(header, arrays), time.time()
    opening, encoder = header["accounts"]["opening"], config.pop("encoder")
    unpaid = [x[1] for x in header["open"] if x[4] == opening and x[7] is None]
    each = zip(header["accounts"]["each"], spec["ranges"][1:], strict=True)
    accounts = [_agent_account(old, top, unpaid) for old, (_, top) in each]
    greatest = accounts[0]["stated"] and np.transpose([x["stated"] for x in accounts]).tolist()
    added = {"greatest_cost": greatest, "default_reward": None, "every": None, "timezone": "UTC"}
    del config["spec"]
    return header | {
        "config": config | added,
        "spec": spec,
        "encoder": encoder,
        "log": {"agent": hash[:16], "number": 0, "path": None},
        "accounts": {"each": accounts, "opening": opening},
        "counts": {"plays": [0] * (spec["n_arms"] + spec["null_arm"])},
        "outliers": {},
        "arrivals": None,
        "open": [[*x[:6], x[0], now, *x[6:8], None, None, None, x[8]] for x in header["open"]],
        "paid": [],
        "unpaid": [],
        "has_latest": header["latest"] is not None,
        "next_id": header["clock"]["round"],
        "earlier": list(_unlogged_choices(header, spec_from_json(spec), now)),
    }, {name: x for name, x in arrays.items() if not name.startswith("spec.")}


def _under(prefix: str, arrays: Arrays) -> list[np.ndarray]:
    return [array for name, array in arrays.items() if name.startswith(prefix)]


def _upgraded(arrays: Arrays, former: Any, upgrade: Callable[[Any], Any]) -> Arrays:
    """Apply `upgrade` to the stored state, which has the structure and shapes of `former`.

    Arrays that do not fit `former` are left as they are, for the caller to refuse.
    """
    # A file sorts its arrays by name, with 10 before 2.
    stored = [arrays[f"state.{i}"] for i in range(len(_under("state.", arrays)))]
    leaves, tree = jax.tree.flatten(former)
    if [np.shape(x) for x in leaves] != [x.shape for x in stored]:
        return arrays
    state = upgrade(jax.tree.unflatten(tree, stored))
    others = {name: x for name, x in arrays.items() if not name.startswith("state.")}
    return others | {f"state.{i}": np.array(x) for i, x in enumerate(jax.tree.leaves(state))}


def _former_parts(state: Any) -> list[Any]:
    """The state's parts, one for each array of formats 1 to 4, which stored a `Root` unsplit."""
    parts = jax.tree.leaves(former_state(state), lambda part: isinstance(part, LeastSquares))
    own = ([x.root, x.coefficients] if isinstance(x, LeastSquares) else [x] for x in parts)
    return [part for each in own for part in each]


def _with_split_roots(arrays: Arrays, state: Any) -> Arrays:
    """Upgrade to format 5, which splits each `Root` into blocks."""
    parts = _former_parts(state)

    def split(old: list[np.ndarray]) -> list[Any]:
        pairs = zip(parts, old, strict=True)
        return [part.like(x) if isinstance(part, Root) else x for part, x in pairs]

    return _upgraded(arrays, [x.whole() if isinstance(x, Root) else x for x in parts], split)


def upgraded_arrays(arrays: Arrays, version: int, own: Arrays, first: Any, spec: Spec) -> Arrays:
    """Upgrade a saved agent's arrays from an older format, one format at a time.

    `own` has the arrays of the agent that is being loaded, and `first` is its state before round 0.
    """
    in_8 = as_format_8(first)
    in_7 = as_format_7(in_8)
    if version < 3:
        arrays = _numbered(arrays, own, in_7)
    if version < 5:
        arrays = _with_split_roots(arrays, in_7)
    if version < 6:
        arrays = _upgraded(arrays, former_state(in_7), lambda old: upgraded_state(old, in_7, spec))
    if version < 8:
        arrays = _upgraded(arrays, in_7, lambda old: from_format_7(old, in_8))
    arrays = arrays | {"greatest_cost.0": own["greatest_cost.0"]}
    if "moment.4" in arrays:
        arrays["moment.4"] = np.pad(arrays["moment.4"], (0, 1))
    return _upgraded(arrays, in_8, lambda old: from_format_8(old, first))


def _numbered(arrays: Arrays, own: Arrays, state: Any) -> Arrays:
    """Rename the arrays by number. `own` and `state` belong to the agent that is being loaded."""
    if len(_under("state", arrays)) > len(_former_parts(state)):  # `resolving` kept `remaining`
        stems = {name.partition(".rules")[0] for name in arrays if ".rules" in name}
        arrays = {k: x for k, x in arrays.items() if k not in {f"{s}.remaining" for s in stems}}
    groups = ("budgets", "change", "request", "moment", "decision", "state")
    numbered = {f"{g}.{i}": x for g in groups for i, x in enumerate(_under(g, arrays))}
    return numbered | {name: x for name, x in own.items() if name.startswith("sample.")}


def _sample_leaves(choice: Any, old: Arrays, horizon: int, n_arms: int) -> list[Any]:
    """A pending sample's features, arm, weight and memo, from the choice's stored `note`."""
    note, round = _under("letter.note", old), min(old["letter.moment.round"], horizon - 1)
    if "letter.note[0].round" in old:  # a policy with only `update`: an observation and a decision
        arm, end = min(choice.arm, n_arms - 1), round + old["letter.moment.rounds_left"]
        return [note[0][arm], arm, choice.arm < n_arms, *note, end]
    if "letter.note[1]" in old:  # auto's count of guesses
        return [*note[:3], note[2], note[3]]
    return note or [np.zeros(())] * 3


def _move_waiting_rule(rounds: Any, choice: Any, old: Arrays) -> None:
    """Advance a user's pacing rule by this choice's round. It once waited for the whole outcome."""
    compiled, seen = rounds.compiled, "letter.note[1][0]"
    buffers = compiled.request, compiled.moment, compiled.decision
    kept = [buffer.memory.tobytes() for buffer in buffers]
    compiled.features[...] = old[f"{seen}.features"][0 if compiled.features.ndim == 1 else ...]
    compiled.masks[:] = 2 * old[f"{seen}.available"].tobytes()
    compiled.moment.memory[:] = b"".join(x.tobytes() for x in _under("letter.moment", old))
    estimates = [estimate / 2.0**150 for *_, estimate in choice.reservations]
    compiled.decision.write(choice.arm, choice.reward_estimate, *estimates, choice.probability)
    reward = choice.reward_estimate if choice.reward is None else choice.reward
    compiled.feedback.write(reward, *(choice.cost or estimates), True, bool(choice.cost))
    compiled.end_round()
    choice.sample = compiled.sample.memory.tobytes()
    rounds.deliver(choice, choice.reward is not None, choice.cost is not None)
    for buffer, contents in zip(buffers, kept, strict=True):
        buffer.memory[:] = contents


def agent_open_choices(rounds: Any, arrays: Arrays) -> None:
    """Turn each open choice's stored bytes, which were named "letter", into its pending sample."""
    letter = PackedBuffer([x for name, x in arrays.items() if name.startswith("letter")])
    names, sample = [name for name in arrays if name.startswith("letter")], rounds.compiled.sample
    had_waited = "letter.note[1][0].round" in names
    for account in rounds.accounts.each if had_waited and not rounds.latest else ():
        account.pending.correction = 0  # the pacing rule was given no estimates to correct
    for choice in (choice for choice in rounds.open.values() if choice.sample):
        letter.memory[:] = choice.sample
        old = dict(zip(names, letter.arrays, strict=True))
        if had_waited:
            _move_waiting_rule(rounds, choice, old)
            continue
        leaves = _sample_leaves(choice, old, rounds.config.horizon, rounds.config.spec.n_arms)
        values = [old["letter.moment.round"], *leaves]
        for array, value in zip(jax.tree.leaves(sample.arrays), values, strict=True):
            array[...] = value
        choice.sample = sample.memory.tobytes()
