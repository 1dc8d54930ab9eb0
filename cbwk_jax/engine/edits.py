"""Noticing that a user's code, or a value that it reads, has changed since JAX compiled it.

JAX caches compiled code by a part's class and shapes, so it would keep running the old code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import subjaxprs

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.checks import traced
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.program_hashes import program_hash
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.derivatives import without_derivative
from cbwk_jax.engine.steps import blank_round
from cbwk_jax.types import Budget, Environment, Policy, Problem

_DRAWS: Any = Draws(*np.zeros(3, np.uint32))
_LIBRARIES = str(Path(__file__).parents[1]), str(Path(jax.__file__).parent)
_LAST_SEEN: dict[Any, Any] = {}


def has_users_code(part: Any) -> bool:
    """Whether the part holds a function, or a dataclass from outside this package."""
    if isinstance(part, dict | list | tuple):
        return any(map(has_users_code, part.values() if isinstance(part, dict) else part))
    if dataclasses.is_dataclass(part) and type(part).__module__.startswith("cbwk_jax."):
        return has_users_code([getattr(part, field.name) for field in dataclasses.fields(part)])
    return callable(part) or dataclasses.is_dataclass(part)


def recompile_if_changed(key: Any, now: Any) -> None:
    if _LAST_SEEN.setdefault(key, now) != now:
        jax.clear_caches()
        _LAST_SEEN[key] = now


def _may_be_stale(jaxpr: Any) -> bool:
    """Whether the trace includes a user's jitted helper or loop body, which JAX caches too."""
    return any(
        not (inner.debug_info.func_filename or __file__).startswith(_LIBRARIES)
        or _may_be_stale(inner)
        for inner in subjaxprs(jaxpr)
    )


def _notice_edits(calls: Callable[..., Any], part: Any, *others: Any) -> list[Any]:
    """Clear JAX's caches if `calls(part, *others)` has changed. Return the tracers it captures."""
    if not has_users_code(part):
        return []
    leaves, structure = jax.tree.flatten(shapes := abstract((part, *others)))

    def trace() -> Any:
        return jax.make_jaxpr(lambda *args: calls(*args))(*shapes)  # a new function is not cached

    try:
        fresh = jaxpr = trace()
        if _may_be_stale(jaxpr.jaxpr):
            with set_xla_metadata(unique=uuid.uuid4().hex):  # a new context misses every cache
                fresh = trace()
    except Exception:  # the run will raise it again, with a better message
        return []
    if not traced(jaxpr.consts, fresh.consts):
        now = program_hash(fresh)
        if fresh is not jaxpr and program_hash(jaxpr) != now:
            jax.clear_caches()
        recompile_if_changed((structure, *leaves), now)
    return [value for value in jaxpr.consts if traced(value)]


def _env_calls(env: Environment, draws: Draws) -> Any:
    instance = env.instance(draws)
    context, arm = env.context(instance, draws), jnp.int32(0)
    seen = env.observe(env.mean(instance, context, arm), arm, env.noise(draws))
    support: Any = None
    with contextlib.suppress(ValueError):  # the env defines no support
        support = env.support(instance)
    shown = env.features(instance, context), env.means(instance, context), env.row(context)
    available = env.available_arms(instance, context) if env.spec.restricts_arms else None
    if type(env).demand_by_round is not Environment.demand_by_round:
        with contextlib.suppress(ValueError):
            pieces = env.demand_by_round(instance, draws, 0, 2)
            support = support, [(piece.contexts, piece.weights) for piece in pieces]
    revealed = env.reveal(instance, context, arm, env.noise(draws)) if env.spec.n_revealed else None
    later = (
        (env.react(instance, context, arm, draws), env.recorded(instance)) if reacts(env) else None
    )
    return env.spec, seen, support, shown, available, revealed, later


def _policy_calls(policy: Policy, problem: Problem, draws: Draws) -> Any:
    decision, state, _ = blank_round(policy, problem, policy.init(problem, draws), draws, True)
    reports = policy.prices(problem, state), policy.queue(problem, state), policy.queue_law(problem)
    due = [np.array(x, int) for x in (policy.refit_rounds(problem), policy.replan_rounds(problem))]
    slack = problem.spec.constraints.rates if problem.spec.constraints else None
    budget = Budget(jnp.int32(0), problem.budgets, problem.rate, slack=slack)
    later = policy.replan(problem, policy.refit(problem, state, budget.round), budget)
    return decision, state, later, reports, due, policy.recorded(problem, state)


def notice_env_edits(env: Environment) -> None:
    _notice_edits(_env_calls, env, _DRAWS)


def notice_policy_edits(policy: Policy, problem: Problem) -> None:
    without_derivative(_notice_edits(_policy_calls, policy, problem, _DRAWS))
