"""`from_frame`, which makes a `table` from a data frame, and `encoder`, which encodes new rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.description import argument, call_of, made_by
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.tables import conversion, long_and_wide
from cbwk_jax.data.tables.encoder import Encoder
from cbwk_jax.data.tables.encoding import encode
from cbwk_jax.data.tables.long_and_wide import Layout, Prices, listed
from cbwk_jax.envs._pool import in_blocks
from cbwk_jax.envs._table import table
from cbwk_jax.types import Environment


def _weights(layout: Layout, name: str) -> np.ndarray:
    column, cells = layout.cells(name)
    values = conversion.finite(column)[cells]
    differs = np.isin(np.arange(len(column)), cells[values != values[:, :1]])
    conversion.refuse(column, differs, "{} differs from the weight in its context's other rows")
    return values[:, 0]


def from_frame(
    frame: pd.DataFrame,
    *,
    context: str | Sequence[str] | None = "context",
    arm: str = "arm",
    arms: Sequence[str] | None = None,
    reward: str | None = None,
    costs: str | Prices | Sequence[str | Prices] | None = None,
    features: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    components: int | None = None,
    per_arm: bool = True,
    shared_context: bool | str | None = None,
    blanks: str = "refused",
    **options: Any,
) -> Environment:
    """A `table` from a frame with a row for every context and arm, or with a column for each arm.

    Numbers, dates and vectors are centred and scaled, and other text is encoded with one indicator
    per category. Outcomes may be True and False, or durations, which count in seconds. A name like
    `usage.usd` reaches into cells that are dicts. Errors name rows by the frame's index.

    Args:
        frame: A pandas data frame.
        context: The column, or columns, that say which context a row belongs to. With None, each
            arm's nth row is the nth context. With `arms`, each row is a context, so this is
            optional.
        arm: The column of arms' names.
        arms: The arms' names, where each has its own columns. `{arm}` in the name of a column is
            then replaced by each of them.
        reward: The column of rewards: by default `reward`, or with `arms`, `{arm}`.
        costs: For each resource a column, or a dict with each arm's price. By default `cost`, or
            with `arms`, `{arm}|cost`.
        features: Columns that the policy may see.
        categories: More such columns, to encode as categories even if they hold numbers or dates.
        components: Keep at most this many principal components of each column of vectors.
        per_arm: Give each arm its own block of features, so that a linear oracle fits each arm
            apart. False shares the features between arms and adds an indicator of the arm.
        shared_context: True keeps one vector for each context in place of the blocks. The model is
            the same, and time and memory grow only linearly in arms, but no feature may differ
            between a context's arms. `"prefer"` shares the context if no feature differs. None does
            so only if the blocks would also exceed the size limits.
        blanks: `"unavailable"` takes a blank reward or cost, or a missing row, to mean that the arm
            cannot be played in that context.
        **options: For `table`, such as `noise`, `null_arm` and `order`. Contexts are ordered by
            their first appearance. `weights` may name a column.
    """
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise TypeError(f"frame must be a pandas DataFrame, got {type(frame).__name__}")
    if shared_context not in (None, True, False, "prefer"):
        raise ValueError(f"shared_context must be True, False or 'prefer', got {shared_context!r}")
    components = None if components is None else checks.count("components", components)
    names, contexts, kinds = list(map(str, listed(arms))), listed(context), listed(categories)
    if arms is not None and not 0 < len(set(names)) == len(names):
        raise ValueError(f"arms must be a list of different names, got {arms!r}")
    usual = long_and_wide.usual_outcomes(bool(names))
    targets = [
        usual[0] if reward is None else reward,
        *listed(usual[1] if costs is None else costs),
    ]
    seen = list(dict.fromkeys(listed(features) + kinds))
    if names and long_and_wide.ARM not in str(targets[0]):
        raise ValueError(f"with arms, reward must be a name like '{{arm}}|score', got {reward!r}")
    if names and contexts == ["context"] and "context" not in frame.columns:
        contexts = []

    allows_blanks = checks.choice("blanks", blanks, long_and_wide.BLANKS) == "unavailable"
    weighing = [options["weights"]] if isinstance(options.get("weights"), str) else []
    keys = [*contexts, *([] if names else [arm])]
    wanted = long_and_wide.spelled_out([*keys, *targets, *seen, *weighing], names)
    frame = conversion.holding("frame", frame, wanted)
    if frame.empty or len(targets) < 2:
        raise ValueError(f"frame needs rows and costs, got {len(frame)} rows and costs={costs}")

    if names:
        layout = long_and_wide.wide(frame, contexts, names)
    else:
        layout = long_and_wide.long(frame, contexts, arm, allows_blanks)
    outcomes = np.dstack([layout.outcomes(target, allows_blanks) for target in targets])
    if names:
        in_frame = outcomes[..., [not isinstance(target, Mapping) for target in targets]]
        long_and_wide.refuse_summary_row(layout, in_frame.reshape(len(outcomes), -1))
    available = ~(np.isnan(outcomes).any(axis=2) | layout.is_absent)
    if not available.all():
        given = options.get("available")
        options["available"] = available if given is None else np.logical_and(available, given)
    if weighing:
        options["weights"] = _weights(layout, weighing[0])
    encoded, fitted = encode(layout, seen, kinds, components, available, per_arm, shared_context)
    resources = long_and_wide.resource_names(targets[1:])
    labels: dict[str, Any] = {"arm_names": layout.arms, "resource_names": resources}
    env = table(encoded, outcomes[..., 0], outcomes[..., 1:], **(labels | options))
    if fitted.form == "blocks" and (call := call_of(env)):
        arguments = call.arguments | {"in_blocks": argument(True)}
        env = made_by(call._replace(arguments=arguments), in_blocks(env))
    vars(env)["_encoder"] = fitted  # as a field, it would make every new table compile anew
    return env


def encoder(env: Environment) -> Encoder:
    """The encoding that `from_frame` fitted, as a function from one new row to its features.

    A row maps the columns' names to values. A value that differs by arm is a dict of the arms'
    values, unless the column's name holds `{arm}`. A new category sets no indicator, and warns.

    Examples:
        >>> import cbwk_jax as cb, pandas as pd
        >>> frame = pd.DataFrame({"size": [10, 30], "a": [0, 1], "a|cost": [1, 1]})
        >>> env = cb.envs.from_frame(frame, arms=["a"], features="size", shared_context=True)
        >>> (cb.envs.encoder(env)({"size": 25}) * 2**0.5).round(3).tolist()
        [1.0, 0.5]
    """
    if "_encoder" not in vars(checks.kind("env", env, Environment, "envs.from_frame(...)")):
        raise ValueError("env has no encoding; pass the very object that from_frame returned")
    return vars(env)["_encoder"]
