"""The error for constraints that no policy can meet, with the best bound that one could."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.engine.job import Job
from cbwk_jax.types import span

_DOUBLINGS, _HALVINGS = 24, 24


def _tightest(is_feasible: Callable[[float], bool], bound: float, step: float) -> float | None:
    """The feasible bound that is nearest to this one, in the direction of the `step`."""
    for _ in range(_DOUBLINGS):
        if is_feasible(loose := bound + step):
            break
        bound, step = loose, 2 * step
    else:
        return None
    if bound * loose <= 0 and is_feasible(0.0):  # halving would never arrive at exactly 0
        loose = 0.0
    for _ in range(_HALVINGS):
        middle = (bound + loose) / 2
        bound, loose = (bound, middle) if is_feasible(middle) else (middle, loose)
    return loose


def infeasible(job: Job, values: Any, solve: Callable[[Job], Solution]) -> ValueError:
    """For the first infinite one of `values` `[budget, trial]`."""
    (budget, trial), spec = np.argwhere(np.isinf(values))[0], job.env.spec
    assert (constraints := spec.constraints)
    first: Any = np.uint32(job.first_trial + trial)
    one = replace(job, budgets=job.budgets[budget, None], first_trial=first, n_trials=1)

    def is_feasible(n: int, bound: float) -> bool:
        env = replace(job.env, spec=replace(spec, constraints=constraints.only(n, bound)))  # type: ignore[type-var]
        return not np.isinf(solve(replace(one, env=env)).value).any()

    amounts = "/".join(f"{x:g}" for x in job.budgets[budget])
    where = f"at budget {amounts}" + f" in trial {first}" * (not np.isinf(values[budget]).all())
    stated = constraints.spelled(resource_labels(spec))
    n = next(
        (n for n in range(1, len(stated)) if not is_feasible(n, stated[n - 1].bound)), len(stated)
    )
    own, row, scales = stated[n - 1], constraints.rows[n - 1], np.asarray(span(spec.ranges), float)
    step = row.sign * scales[row.outcome] / (1 if row.per is None else scales[row.per]) / 16
    best = _tightest(lambda bound: is_feasible(n, bound), own.bound, step)
    cause = f"no policy can meet {own} {where}"
    cause += f", together with {' and '.join(map(str, stated[: n - 1]))}" * (n > 1)
    if best is None:
        return ValueError(f"{cause}, or any other bound on it: the budget cannot last the run")
    return ValueError(
        f"{cause}: the {'most' if own.is_floor else 'least'} attainable is {best:.4g}"
    )
