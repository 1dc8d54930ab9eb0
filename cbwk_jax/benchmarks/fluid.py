"""The benchmark that regret is measured against, for each trial's own instance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax._arrays import n_bytes
from cbwk_jax.benchmarks import solver
from cbwk_jax.draws import Draws
from cbwk_jax.engine.choice import try_kernel
from cbwk_jax.engine.columns import Column, job_columns
from cbwk_jax.engine.devices import choose_devices, on_cpu, spread
from cbwk_jax.engine.host import Work, across_processes
from cbwk_jax.engine.job import Job, checked_job
from cbwk_jax.engine.stages import Stage, abstract, cached_like_jit, in_blocks, threads_for
from cbwk_jax.engine.threads import in_threads
from cbwk_jax.kernel import Unsupported
from cbwk_jax.types import Environment, State

_BLOCK_BYTES = 2**23  # of means, that a thread solves for before it looks for Ctrl-C


def fluid_value(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    allow_stop: bool = True,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
) -> Array:
    """T·ν as `[budget, trial]`: the most that a policy which knew the means could expect to earn.

    With the arguments of `run_trials` it meets the same instances, so regret is
    `fluid_value(...) - trials.reward`.

    Args:
        env: As in `run_trials`, like the arguments up to `first_trial`, `devices` and `engine`.
        allow_stop: Let the benchmark stop early, so that it is always defined. False gives the
            paper's ν* (eq. 2-4), which plays in every round and is NaN where that is infeasible.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table([[[1.0]]], [[0.5]], [[[1.0]]])
        >>> round(cb.fluid_value(env, 10, [4]).item(), 3)
        2.0
        >>> cb.fluid_value(env, 10, [4], allow_stop=False).item()
        nan
    """
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial)
    return jnp.asarray(solve(job, "with stop" if allow_stop else "paper", devices, engine))


def slater_margin(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
) -> Array:
    """δ as `[budget, trial]`: the largest share of every budget that some policy leaves unspent.

    This is the δ of AUPD's assumption 3. It is 1 with a null arm and non-negative costs, and
    negative where the paper's program is infeasible. The arguments are those of `run_trials`.
    """
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial)
    return jnp.asarray(solve(job, "margin", devices, engine))


def all_means(env: Environment, instance: State) -> tuple[Array, Array]:
    """Means `[action, 1 + K, X]` over the support, and the contexts' probabilities."""
    contexts, weights = env.support(instance)
    means = jax.vmap(env.means, (None, 0))(instance, contexts).transpose(2, 1, 0)
    return jnp.pad(means, ((0, int(env.spec.null_arm)), (0, 0), (0, 0))), weights.astype(float)


_shared_means = jax.jit(all_means)


def _instance(env: Environment, seed: Array | int, trial: Array | int) -> State:
    return env.instance(Draws.for_trial(seed, trial))


def _value(
    _: Any, env: Environment, budgets: Array, seed: Array, trial: Array, horizon: int, program: str
) -> Array:
    means, weights = all_means(env, _instance(env, seed, trial))
    if program == "margin":
        return solver.slater_margin(means, weights, budgets / horizon)
    return horizon * solver.fluid_rate(means, weights, budgets / horizon, program == "with stop")


@cached_like_jit
def _stage(shapes: Any, options: tuple[int, str]) -> Stage:
    return Stage(partial(_value, horizon=options[0], program=options[1]), *shapes).as_kernel()


@cached_like_jit
def _table_size(env: Environment, _: None) -> tuple[int, bool]:
    """The bytes of a trial's means, and whether all trials share them."""
    instance = jax.eval_shape(lambda env: _instance(env, 0, 0), env)
    return n_bytes(jax.eval_shape(all_means, env, instance)), instance is None


def mean_outcomes(env: Environment) -> np.ndarray | None:
    """`[action, 1 + K]`, averaged over contexts; or None if each trial has its own instance."""
    if not _table_size(abstract(env), None)[1]:
        return None
    means, weights = map(np.asarray, _shared_means(env, None))
    return np.einsum("amx,x->am", means, weights, dtype=float)


def solve(job: Job, program: str, devices: Sequence[Any] | None, engine: str) -> Any:
    """One of the programs, as `[budget, trial]`."""
    where = choose_devices(devices, job.n_trials)
    env, budgets, word = abstract(job.env), abstract(job.budgets, 1), abstract(job.seed)
    size, is_shared = _table_size(env, None)
    n = 1 if is_shared else job.n_trials
    value = jax.ShapeDtypeStruct((), budgets.dtype)

    def by_xla(job: Job) -> Array:
        block = max((2**20 if on_cpu(where) else 2**28) // size, 1)
        return spread(_solve_share, job, (program, block), n, where)[0, :, :n]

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
        stage = _stage((value, env, budgets, word, word), (job.horizon, program))
        results = jax.ShapeDtypeStruct((len(job.budgets), n), value.dtype)
        return Work(partial(by_kernel, stage), by_xla, results)

    values = (try_kernel(engine, where, job, make) or by_xla)(job)
    return values.repeat(job.n_trials // n, axis=1)


def _solve_share(job: Job, positions: Array, options: tuple[str, int]) -> Array:
    program, block = options[0], min(options[1], len(positions))

    def solve_trial(position: Array) -> Array:
        trial = job.first_trial + position.astype(jnp.uint32)
        return lax.map(
            lambda budgets: _value(None, job.env, budgets, job.seed, trial, job.horizon, program),
            job.budgets,
        )

    padded = jnp.pad(positions, (0, -len(positions) % block), mode="edge")
    return lax.map(solve_trial, padded, batch_size=block)[: len(positions)].T[None]
