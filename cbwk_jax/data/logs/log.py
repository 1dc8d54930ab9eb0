"""Reading a log, which has each choice's context, arm, probability, reward and costs."""

from __future__ import annotations

import os
import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.labels import NULL_ARM, arm_labels, by_resource
from cbwk_jax.core.lazy import pd
from cbwk_jax.core.protocols.scaling import Scaling
from cbwk_jax.data.logs.agent_log import AgentLog, no_reward_message, store_lines
from cbwk_jax.data.logs.ids import is_released_log, refuse_repeats
from cbwk_jax.data.logs.sampling import Sampling
from cbwk_jax.data.tables import conversion, long_and_wide
from cbwk_jax.data.tables.encoder import Encoder, block_scaling
from cbwk_jax.data.tables.encoding import encode
from cbwk_jax.data.tables.headers import ColumnError
from cbwk_jax.data.tables.long_and_wide import listed, spelled_out
from cbwk_jax.data.tables.ranges import STOPPING_PAYS, checked_ranges, logged_costs, table_bulk
from cbwk_jax.data.tables.reading import holds_records, named_columns, read_columns, records
from cbwk_jax.storage.database import is_store
from cbwk_jax.storage.events import KIND, as_written, cost_keys
from cbwk_jax.types import Spec

MOST_ARMS = 1000
_ROUNDING = 1e-6  # a probability may exceed 1 by this much
COST_IF_ANY = ("cost",)  # as `costs`, it reads the column "cost" only if the log has one


@dataclass(frozen=True, repr=False)
class Log:
    """A log of n choices, as `read_log` returns it.

    Attributes:
        spec: The spec to give an `Agent`. Its `arm_names` are the log's labels, sorted.
        encoder: The function from a new row to its features; None for an agent's own log.
        features: `[n, d]`, or `[n, A, d]` where they differ by arm.
        arms: `[n]`, the indices of the chosen arms.
        probabilities: `[n]`, the probabilities with which they were chosen.
        outcomes: `[n, 1 + K]`, the reward and then the costs.
        available: `[n, A]`, or None if every arm was always available.
        has_costs: If False, the spec has one resource, whose costs are all 0.
        others: The log's columns, except the arm, its probability and its outcomes.
        sampling: How an agent's rows were sampled; None for other logs.
    """

    spec: Spec
    encoder: Encoder | None
    features: np.ndarray
    arms: np.ndarray
    probabilities: np.ndarray
    outcomes: np.ndarray
    available: np.ndarray | None
    has_costs: bool
    others: pd.DataFrame
    sampling: Sampling | None

    def as_on_offer(self) -> Log:
        """The log for judging a policy on the arms that the agent offered at the end.

        Rows before the last `add_arm` are dropped. An arm becomes unavailable in every row if it
        was retired, or if it was never tried and was not offered in the last tenth of the rows.
        """
        if not self.sampling:
            return self
        first, names = self.sampling.first, arm_labels(self.spec)
        parts = "features", "arms", "probabilities", "outcomes", "available", "others"
        rows: Any = {name: x[first:] for name in parts if (x := getattr(self, name)) is not None}
        offered = rows.get("available", np.ones((len(rows["arms"]), len(names)), bool))
        is_untried = ~np.isin(range(len(names)), rows["arms"])
        is_withdrawn = ~offered[len(offered) * 9 // 10 :].any(axis=0)
        is_gone = np.isin(names, self.sampling.retired) | (is_untried & is_withdrawn)
        exposures = self.sampling.exposures[first:] * ~np.append(is_gone, False)[rows["arms"]]
        if is_gone.any():
            rows |= {"available": offered & ~is_gone}
            rows |= {"spec": replace(self.spec, restricts_arms=True)}
        return replace(self, **rows, sampling=replace(self.sampling, exposures=exposures, first=0))

    def __repr__(self) -> str:
        return f"<log of {len(self.arms):,} choices among {list(self.spec.arm_names or ())}>"


def _columns_of(spec: Spec) -> tuple[list[str], list[str], list[str], str]:
    """The arms of an agent's log, and its columns of costs, features and available arms."""
    arms, resources = arm_labels(spec), cost_keys(spec)
    costs = ["cost"] if len(resources) == 1 else [f"cost.{name}" for name in resources]
    return arms, costs, ["features" if spec.shared_context else "features.{arm}"], "available.{arm}"


def _arms(column: pd.Series, given: Any) -> tuple[list[str], np.ndarray]:
    """The arms' names and each row's arm index. Labels that are all numbers sort as numbers."""
    read = conversion.arm_names if given is None else conversion.labels
    codes, labels = read(column).factorize()
    names = sorted(set(labels) - {NULL_ARM}) if given is None else list(map(str, listed(given)))
    if not 0 < len(set(names) - {NULL_ARM}) == len(names) <= MOST_ARMS:
        raise ValueError(
            f"a log needs from 1 to {MOST_ARMS} different arms, got {len(names)}: "
            f"{reprlib.repr(names)}"
        )
    numbers = pd.to_numeric(pd.Series(names), errors="coerce")
    if given is None and numbers.notna().all():
        names = [names[i] for i in np.argsort(numbers.to_numpy(), kind="stable")]
    known = {conversion.spelling(name): i for i, name in enumerate([*names, NULL_ARM])}
    places = np.array([known.get(conversion.spelling(label), -1) for label in labels])[codes]
    conversion.refuse(column, places < 0, "{} is not one of the arms that were listed")
    conversion.warn_of_similar_names(column, "arms")
    return names, places.astype(np.int32)


def _probabilities(column: pd.Series) -> np.ndarray:
    values = conversion.finite(column)
    is_outside = (values <= 0) | (values > 1 + _ROUNDING)
    conversion.refuse(column, is_outside, "{} is not a probability above 0 and at most 1")
    return np.minimum(values, 1.0)


def _available(
    layout: long_and_wide.Layout, name: Any, arm: pd.Series, arms: np.ndarray
) -> np.ndarray:
    if name is None:
        return np.ones(layout.rows.shape, bool)
    if long_and_wide.ARM not in name:
        raise ValueError(f"available must be a name like 'available.{{arm}}', got {name!r}")
    mask = layout.outcomes(name, False) != 0
    was_there = np.pad(mask, ((0, 0), (0, 1)), constant_values=True)[np.arange(len(arms)), arms]
    conversion.refuse(arm, ~was_there, "{} was chosen, and is marked as not available")
    return mask


def _opened(log: Any, encoding: str | None, name: str | None) -> AgentLog | pd.DataFrame | None:
    """Read an agent's events or JSON records whole. Return None for a CSV or Parquet file."""
    if isinstance(log, pd.DataFrame):
        if KIND in log.columns:
            raise ValueError("log is a frame of an agent's events; pass its path instead")
        return log
    if not isinstance(log, str | os.PathLike):
        raise TypeError(f"log must be a data frame or a file's path, got a {type(log).__name__}")
    if is_store(log):
        return AgentLog.of(enumerate(store_lines(log, name)))
    if not holds_records(Path(log)):
        return None
    lines = records(Path(log), encoding)
    if any(KIND in line for line in lines.values()):
        with as_written(log):
            return AgentLog.of(lines.items())
    return pd.DataFrame(list(lines.values()), list(lines))


def _read(
    log: Any, whole: pd.DataFrame | None, texts: list[str], numbers: list[str], **options: Any
) -> pd.DataFrame:
    """All columns, with the wanted ones under the names that were asked for."""
    wanted, optional = list(dict.fromkeys([*texts, *numbers])), options["optional"]
    try:
        if whole is log:
            return conversion.holding("log", log, [x for x in wanted if x not in optional])
        if whole is not None:
            name = "the store" if is_store(log) else log
            return named_columns(name, whole, wanted, optional, keep_others=True)
        return read_columns(Path(log), texts, numbers, keep_others=True, **options)
    except ColumnError as error:
        advice = "name those of arm, probability, reward, costs and features"
        raise ValueError(f"{error.args[0]}; {advice}") from None


def _with_rewards(
    frame: pd.DataFrame, name: str, default: float | None, drop_missing: bool
) -> pd.DataFrame:
    if not (is_missing := conversion.is_blank(frame[name])).any():
        return frame
    if drop_missing:
        return frame[~is_missing]
    if default is None:
        place = f"column {name!r}, row {frame.index[is_missing.argmax()]}: the cell is empty"
        raise ValueError(f"{place}. {no_reward_message(is_missing.sum(), len(frame))}")
    frame, rewards = frame.copy(), np.full(len(frame), float(default))
    rewards[~is_missing] = conversion.outcomes(frame[name][~is_missing].infer_objects())
    frame[name] = rewards
    return frame


def _spec(features: np.ndarray, form: str, ranges: Any, resources: list[str], n_arms: int) -> Spec:
    if form == "blocks":
        scaling = block_scaling(features, n_arms)
    else:
        scaling = Scaling.of(features[:, None] if form == "shared" else features)
    return Spec(
        checks.array("ranges", ranges),
        n_arms,
        features.shape[-1],
        resource_names=tuple(map(str, resources)),
        shared_context=form == "shared",
        scaling=scaling,
    )


def _as_logged(layout: long_and_wide.Layout, name: str, spec: Spec) -> np.ndarray:
    column, cells = layout.cells(name)
    vectors = conversion.as_vectors(column)
    if vectors is None or vectors.shape[1] != spec.n_features:
        raise ValueError(
            f"column {name!r} must hold lists of the spec's {spec.n_features} features"
        )
    return checks.array("features", vectors if spec.shared_context else vectors[cells])


def read_log(
    log: pd.DataFrame | str | os.PathLike[str],
    *,
    arm: str = "arm",
    probability: str = "probability",
    reward: str = "reward",
    costs: str | Sequence[str] | None = "cost",
    features: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    components: int | None = None,
    per_arm: bool = True,
    available: str | None = None,
    arms: Sequence[str] | None = None,
    spec: Spec | None = None,
    name: str | None = None,
    default_reward: float | None = None,
    drop_missing: bool = False,
    null_arm: bool = False,
    reward_range: Any = None,
    cost_range: Any = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read a log with a row for each choice, for `evaluate` or for an `Agent`'s `spec` and `past`.

    Args:
        log: A data frame, or a file of CSV, JSON Lines or Parquet; or an agent's store or log.
        arm: The column of the chosen arms. The label `(null)` is the null arm.
        probability: The column of the probabilities with which they were chosen.
        reward: The column of rewards.
        costs: A column for each resource, or None for a log without costs.
        features: As in `envs.from_frame`. So are `categories`, `components` and `per_arm`. A name
            may contain `{arm}`.
        available: Columns of True and False, by a name like `available.{arm}`.
        arms: All the arms in their order, if the log may lack some.
        spec: The spec of the `Agent` that wrote the log. A store, or a log with its start, has it.
            It gives the columns, the arms and the ranges, and features are then not encoded.
        name: The agent's name, in a store that has several agents.
        default_reward: The reward of choices that have none. An agent's log has its own default.
        drop_missing: Drop such choices instead. That is unbiased only if rewards are missing at
            random.
        null_arm: Let policies play the null arm, even if the log never did.
        reward_range: As in `envs.table`. So is `cost_range`. By default both span the log's values.
        separator: For a CSV file, as in `cbwk run`. So are `decimal` and `encoding`.
    """
    kinds, resources = listed(categories), listed(costs)
    seen = list(dict.fromkeys(listed(features) + kinds))
    components = None if components is None else checks.count("components", components)
    if default_reward is not None:
        checks.number("default_reward", default_reward)
    if name is not None and not is_store(log):
        raise ValueError("name picks one of a store's agents, and log is no store")
    sampling, optional = None, list(COST_IF_ANY) if costs is COST_IF_ANY else []
    if isinstance(whole := _opened(log, encoding, name), AgentLog):
        spec = whole.spec if spec is None and not seen and arms is None else spec
        with as_written("the log"):
            whole, sampling = whole.table(default_reward, drop_missing)
    elif whole is not None and is_released_log(whole):
        sampling = Sampling.of_release(whole, drop_missing)
    if spec is not None:
        if seen or arms is not None:
            raise ValueError("spec gives the arms and features of an agent's log, so name neither")
        arms, resources, seen, available = _columns_of(
            checks.kind("spec", spec, Spec, "agent.spec")
        )
        optional = []
    options: Any = {"separator": separator, "decimal": decimal, "encoding": encoding}
    columns: Any = partial(_read, log, whole, optional=optional, **options)
    numeric = [probability, reward, *resources, *(x for x in seen if x not in kinds)]
    texts, names = [arm, *kinds, *listed(available)], list(map(str, listed(arms)))
    if not names and any(long_and_wide.ARM in str(name) for name in numeric + texts):
        names = _arms(columns([arm], [probability])[arm], None)[0]
    frame = columns(spelled_out(texts, names), spelled_out(numeric, names))
    frame = _with_rewards(frame, reward, default_reward, drop_missing)
    if frame.empty:
        raise ValueError("log needs rows, got 0 rows")
    if sampling is None:
        refuse_repeats(frame, [arm, *seen])
    resources = [name for name in resources if name in frame]
    hidden = [x for x in (arm, probability, reward, *resources) if x not in seen]
    others = frame.drop(columns=hidden)
    names, chosen = _arms(frame[arm], arms)
    chances = _probabilities(frame[probability])
    outcomes = np.column_stack([conversion.outcomes(frame[x]) for x in [reward, *resources]])
    if not (has_costs := bool(resources)):
        outcomes, resources = np.pad(outcomes, ((0, 0), (0, 1))), ["cost"]
    is_null = chosen == len(names)
    conversion.refuse(frame[arm], is_null & outcomes.any(axis=1), "{} must earn and cost 0")
    if has_costs and outcomes[:, 0].min() < 0 >= outcomes[:, 0].max():
        warnings.warn(STOPPING_PAYS, stacklevel=2)

    layout = long_and_wide.wide(frame, [], names)
    offered = _available(layout, available, frame[arm], chosen)
    if spec is None:
        encoded, encoder = encode(layout, seen, kinds, components, offered, per_arm, "prefer")
        encoded, values = checks.array("features", encoded), outcomes[:, None]
        cost_range = by_resource("cost_range", cost_range, resources, len(resources))
        ranges = checked_ranges(reward_range, cost_range, values[..., 0], values[..., 1:])
        spec = _spec(encoded, encoder.form, ranges, resources, len(names))
        known = logged_costs(chosen, outcomes[:, 1:], len(names), ranges)
        spec = replace(spec, bulk=table_bulk((reward_range, cost_range), values), arm_costs=known)
    else:
        encoded, encoder = _as_logged(layout, seen[0], spec), None
    mask = None if offered.all() else offered
    spec = replace(
        spec,
        null_arm=bool(spec.null_arm or null_arm or is_null.any()),
        arm_names=tuple(names),
        restricts_arms=mask is not None,
        delays=None,
    )
    return Log(spec, encoder, encoded, chosen, chances, outcomes, mask, has_costs, others, sampling)
