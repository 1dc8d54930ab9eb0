"""A benchmark for every trial and budget of a job, on either engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax import _checks
from cbwk_jax._arrays import n_bytes
from cbwk_jax._dependence import sources
from cbwk_jax.benchmarks.programs import action_means, mean_weights
from cbwk_jax.benchmarks.questions import NoBenchmarkError, Question, has_noisy_costs
from cbwk_jax.draws import Draws
from cbwk_jax.engine.choice import try_kernel
from cbwk_jax.engine.columns import Column, job_columns
from cbwk_jax.engine.devices import choose_devices, on_cpu, spread
from cbwk_jax.engine.host import Work, across_processes
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.stages import Stage, abstract, cached_like_jit, in_blocks, threads_for
from cbwk_jax.engine.threads import in_threads
from cbwk_jax.kernel import Unsupported
from cbwk_jax.types import Environment

_BLOCK_BYTES = 2**23  # of means, that a thread solves for before it looks for Ctrl-C


def _value(
    _: Any, env: Environment, budgets: Array, seed: Array, trial: Array, question: Question
) -> Array:
    return question.answer(env, Draws.for_trial(seed, trial), budgets)


@cached_like_jit
def _stage(shapes: Any, question: Question) -> Stage:
    return Stage(partial(_value, question=question), *shapes).as_kernel()


@cached_like_jit
def _table_size(env: Environment, question: Question) -> tuple[int, bool]:
    """The bytes of what a trial's program is solved from, and whether all trials share that."""

    def table(trial: Array, env: Environment) -> Any:
        return question.table(env, Draws.for_trial(trial, trial))

    return n_bytes(jax.eval_shape(table, np.uint32(0), env)), not sources(table, env)


@partial(jax.jit, static_argnums=1)
def _shared_means(env: Environment, question: Question) -> tuple[Array, Array]:
    pieces = question.demand(env, Draws.for_trial(0, 0))
    return action_means(pieces, env.spec.null_arm), mean_weights(pieces)


def mean_outcomes(env: Environment, horizon: int) -> np.ndarray | None:
    """`[action, 1 + K]` over all contexts; None if that differs by trial, or some arm is absent."""
    question = Question("fluid", horizon)
    if env.spec.restricts_arms or not _table_size(abstract(env), question)[1]:
        return None
    means, weights = map(np.asarray, _shared_means(env, question))
    return np.einsum("amx,x->am", means, weights, dtype=float)


def check_solvable(job: Job, question: Question) -> None:
    """Raise ValueError where no value would be a bound, or its program is too large."""
    size = _table_size(abstract(job.env), question)[0]
    _checks.fits_in_memory("the benchmark", "shorten the horizon", on_host=4 * size)
    if question.stop == "skip" and not _checks.traced(job.env):
        with jax.ensure_compile_time_eval():
            if has_noisy_costs(job.env, job.horizon):
                raise NoBenchmarkError(
                    'under stop="skip" a policy can keep only the cheap draws of a noisy cost, so '
                    "no value on the means bounds it",
                    "Use costs without noise, or another stopping rule",
                )


def solve(job: Job, question: Question, devices: Sequence[Any] | None, engine: str) -> Any:
    """As `[budget, trial]`."""
    check_solvable(job, question)
    where = choose_devices(devices, job.n_trials)
    env, budgets, word = abstract(job.env), abstract(job.budgets, 1), abstract(job.seed)
    size, is_shared = _table_size(env, question)
    n = 1 if is_shared else job.n_trials
    value = jax.ShapeDtypeStruct((), budgets.dtype)

    def by_xla(job: Job) -> Array:
        block = max((2**20 if on_cpu(where) else 2**28) // size, 1)
        return spread(_solve_share, job, (question, block), n, where)[0, :, :n]

    def by_kernel(stage: Stage, job: Job, batch: tuple[int, ...]) -> np.ndarray:
        def solve_trials(first: int, n: int) -> np.ndarray:
            grid, n_threads = (*batch, job.budgets.shape[-2], n), threads_for(size)
            runs = np.arange(math.prod(grid))
            values = Column.empty(len(runs), runs, value)
            columns = values, job_columns(job, grid, first)
            blocks = in_blocks(runs, _BLOCK_BYTES // size, n_threads)
            in_threads(lambda _: stage.bind(columns), blocks, n_threads)
            return values.array.reshape(grid)

        return across_processes(solve_trials, n, where, axis=1)

    def make() -> Work:
        if not on_cpu(where):
            raise Unsupported("the kernel solves fluid programs on a CPU only")
        stage = _stage((value, env, budgets, word, word), question)
        results = jax.ShapeDtypeStruct((len(job.budgets), n), value.dtype)
        return Work(partial(by_kernel, stage), by_xla, results)

    values = (try_kernel(engine, where, job, make) or by_xla)(job)
    if question.stop == "skip" and _checks.traced(job.env):
        values = jnp.where(has_noisy_costs(job.env, job.horizon), jnp.nan, values)
    return values.repeat(job.n_trials // n, axis=1)


def _solve_share(job: Job, positions: Array, options: tuple[Question, int]) -> Array:
    question, block = options[0], min(options[1], len(positions))

    def solve_trial(position: Array) -> Array:
        trial = job.first_trial + position.astype(jnp.uint32)
        return lax.map(
            lambda budgets: _value(None, job.env, budgets, job.seed, trial, question),
            job.budgets,
        )

    padded = jnp.pad(positions, (0, -len(positions) % block), mode="edge")
    return lax.map(solve_trial, padded, batch_size=block)[: len(positions)].T[None]
