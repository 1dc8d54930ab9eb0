"""Solving a benchmark for every trial and budget of a job, and explaining an infeasible one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.benchmarks.kinds import REGRETS, BenchmarkSpec, NoBenchmarkError
from cbwk_jax.benchmarks.programs import Solution, action_means, mean_weights
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import abstract, n_bytes
from cbwk_jax.core.dependence import sources
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.protocols.environment import is_steady
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.kernel import Unsupported
from cbwk_jax.runners.choice import try_kernel
from cbwk_jax.runners.cpu.arguments import Column, job_columns
from cbwk_jax.runners.cpu.stages import Stage, cached_like_jit, in_blocks, stacked, threads_for
from cbwk_jax.runners.devices import choose_devices, on_cpu, spread
from cbwk_jax.runners.host import Work, across_processes, in_threads
from cbwk_jax.types import Environment, span

_DOUBLINGS, _HALVINGS = 24, 24
_BLOCK_BYTES = 2**23  # the means that a thread solves between checks for Ctrl-C
_CHECKED_TRIALS = 256


def _value(
    _: Any, env: Environment, budgets: Array, seed: Array, trial: Array, benchmark: BenchmarkSpec
) -> Solution:
    return benchmark.answer(env, Draws.for_trial(seed, trial), budgets)


@cached_like_jit
def _stage(shapes: Any, benchmark: BenchmarkSpec) -> Stage:
    return Stage(partial(_value, benchmark=benchmark), *shapes).as_kernel()


@cached_like_jit
def _table_size(env: Environment, benchmark: BenchmarkSpec) -> tuple[int, bool, bool]:
    """The bytes of a trial's means, whether all trials share them, and whether there is a path."""
    steadiness = []

    def table(trial: Array, env: Environment) -> Any:
        steadiness.append(is_steady(benchmark.demand(env, Draws.for_trial(trial, trial))))
        return benchmark.table(env, Draws.for_trial(trial, trial))

    size = n_bytes(jax.eval_shape(table, np.uint32(0), env))
    return size, not sources(table, env), benchmark.kind in REGRETS and not steadiness[0]


@partial(jax.jit, static_argnums=1)
def _shared_means(env: Environment, benchmark: BenchmarkSpec) -> tuple[Array, Array]:
    pieces = benchmark.demand(env, Draws.for_trial(0, 0))
    return action_means(pieces, env.spec.null_arm, has_every_arm=True), mean_weights(pieces)


def mean_outcomes(env: Environment, horizon: int) -> np.ndarray | None:
    """Each action's mean reward and costs over all contexts, as `[action, 1 + K]`.

    None if they differ by trial, if arms can be unavailable, or for an auction's many bids.
    """
    benchmark = BenchmarkSpec("fluid", horizon)
    if env.spec.restricts_arms or env.spec.auction or not _table_size(abstract(env), benchmark)[1]:
        return None
    means, weights = map(np.asarray, _shared_means(env, benchmark))
    return np.einsum("amx,x->am", means, weights, dtype=float)


def check_size(job: Job, benchmark: BenchmarkSpec) -> None:
    """Raise ValueError where the program cannot be stated, or is too large."""
    size = _table_size(abstract(job.env), benchmark)[0]
    checks.fits_in_memory("the benchmark", "shorten the horizon", on_host=4 * size)


def solve(
    job: Job, benchmark: BenchmarkSpec, devices: Sequence[Any] | None, engine: str
) -> Solution:
    """Each array leads with `[budget, trial]`. Under a JAX trace, NaN replaces the errors."""
    found = _solutions(job, benchmark, devices, engine)
    if checks.traced(found):
        return found._replace(value=jnp.where(jnp.isinf(found.value), jnp.nan, found.value))
    if found.overdraws.any():
        raise NoBenchmarkError(
            "the benchmark would spend what negative costs bring in before it has come, which the "
            "stopping rule lets no policy do",
            'Use a budget that covers the wait, or stop="never"',
        )
    if job.env.spec.constraints and np.isinf(found.value).any():
        raise _infeasible(job, found.value, lambda one: _solutions(one, benchmark, devices, engine))
    return found


def _solutions(
    job: Job, benchmark: BenchmarkSpec, devices: Sequence[Any] | None, engine: str
) -> Solution:
    check_size(job, benchmark)
    where = choose_devices(devices, job.n_trials, job)
    env, budgets, word = abstract(job.env), abstract(job.budgets, 1), abstract(job.seed)
    size, is_shared, has_path = _table_size(env, benchmark)
    n = 1 if is_shared else job.n_trials
    budgets_like = np.zeros(budgets.shape)
    path = np.zeros(len(curve_rounds(job.horizon))) if has_path else None
    value = abstract(Solution(budgets_like if benchmark.kind == "prices" else 0.0, np.False_, path))  # type: ignore[arg-type]

    def by_xla(job: Job) -> Solution:
        block = max((2**20 if on_cpu(where) else 2**28) // size, 1)
        found = spread(_solve_share, job, (benchmark, block), n, where)
        return jax.tree.map(lambda x: x[0, :, :n], found)

    def by_kernel(stage: Stage, job: Job, batch: tuple[int, ...]) -> Solution:
        def solve_trials(first: int, n: int) -> Solution:
            grid, n_threads = (*batch, job.budgets.shape[-2], n), threads_for(size)
            runs = np.arange(math.prod(grid))
            values = jax.tree.map(partial(Column.empty, len(runs), runs), value)
            columns = values, job_columns(job, grid, first)
            blocks = in_blocks(runs, _BLOCK_BYTES // size, n_threads)
            in_threads(lambda _: stage.bind(columns), blocks, n_threads)
            return jax.tree.map(lambda c: c.array.reshape(grid + c.array.shape[1:]), values)

        return across_processes(solve_trials, n, where, axis=1)

    def make() -> Work:
        if not on_cpu(where):
            raise Unsupported("the kernel solves fluid programs on a CPU only")
        stage = _stage((value, env, budgets, word, word), benchmark)
        return Work(partial(by_kernel, stage), by_xla, stacked((len(job.budgets), n), value))

    found = (try_kernel(engine, where, job, make) or by_xla)(job)
    return jax.tree.map(lambda x: x.repeat(job.n_trials // n, axis=1), found)


def _solve_share(job: Job, positions: Array, options: tuple[BenchmarkSpec, int]) -> Solution:
    benchmark, block = options[0], min(options[1], len(positions))

    def solve_trial(position: Array) -> Solution:
        trial = job.first_trial + position.astype(jnp.uint32)
        return lax.map(
            lambda budgets: _value(None, job.env, budgets, job.seed, trial, benchmark),
            job.budgets,
        )

    padded = jnp.pad(positions, (0, -len(positions) % block), mode="edge")
    found = lax.map(solve_trial, padded, batch_size=block)
    return jax.tree.map(lambda x: x[: len(positions)].swapaxes(0, 1)[None], found)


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


def _infeasible(job: Job, values: Any, solve: Callable[[Job], Solution]) -> ValueError:
    """The error for the first infinite value `[budget, trial]`, with the best attainable bound."""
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


def check_benchmark(job: Job, stop: str, kind: str) -> None:
    """Raise before a sweep plays. Solving can fail only with constraints or negative costs."""
    check_size(job, benchmark := BenchmarkSpec.of(kind, job, stop))
    if job.env.spec.constraints:
        solve(replace(job, n_trials=min(job.n_trials, _CHECKED_TRIALS)), benchmark, None, "auto")
    elif (job.env.spec.ranges[1:] < 0).any() and _table_size(abstract(job.env), benchmark)[2]:
        solve(replace(job, n_trials=1), benchmark, None, "auto")
