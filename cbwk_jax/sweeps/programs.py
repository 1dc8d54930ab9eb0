"""A hash of what a policy and an environment compute, from their traces.

Comments, names, the order of statements and dead code leave it as it is. Another release of JAX
or of this package may not.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from cbwk_jax.benchmarks.questions import Question
from cbwk_jax.draws import Draws
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.round import Setting, begin, play_round
from cbwk_jax.engine.stages import abstract
from cbwk_jax.engine.stretches import schedule
from cbwk_jax.sweeps.fingerprint import as_numpy, digest
from cbwk_jax.types import Environment, Policy


def _joined(*words: Any) -> str:
    return digest(repr(words).encode())


def _constant(value: Any, aval: Any) -> str:
    return _joined(aval.shape, str(aval.dtype), as_numpy(value).tobytes())


def _parameter(value: Any) -> Any:
    if hasattr(value, "eqns"):
        inputs = getattr(value, "jaxpr", value).invars
        return _results(value, [_joined(i, str(var.aval)) for i, var in enumerate(inputs)])
    if isinstance(value, tuple | list):
        return list(map(_parameter, value))
    return None if callable(value) else re.sub("0x[0-9a-f]+", "", repr(value))


def _results(closed: Any, args: Sequence[str]) -> list[str]:
    """Each value's hash is that of its operation and of its operands' hashes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, args, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[var] = _constant(value, var.aval)

    def hashes(variables: Any) -> list[str]:
        return [_constant(v.val, v.aval) if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, hashes(equation.invars)
        if name == "jit":
            made = _results(equation.params["jaxpr"], operands)
        else:
            parameters = [(key, _parameter(x)) for key, x in sorted(equation.params.items())]
            whole = _joined(name, parameters, operands)
            made = [f"{whole}.{i}" for i in range(len(equation.outvars))]
        known.update(zip(equation.outvars, made, strict=True))
    return hashes(jaxpr.outvars)


def program_hash(jaxpr: Any) -> str:
    return _joined(_parameter(jaxpr))


def _traced(function: Any, *args: Any) -> str:
    return program_hash(jax.make_jaxpr(function)(*abstract(args)))


def policy_program(job: Job, policy: Policy, stop: str) -> str:
    rules = job.rules(stop)

    def run(env: Environment, policy: Policy, budgets: Any, draws: Draws, t: Any) -> Any:
        problem = rules.problem(env, budgets)
        first = begin(policy, problem, draws, stop, jnp.bool_(True))
        setting = Setting(budgets, draws, env.instance(draws))
        later, row = play_round(env, policy, setting, first, t, rules)
        refits = np.array(schedule(policy, problem).refits, int)
        return later, row, refits, len(refits) and policy.refit(problem, later.state, t)

    draws = Draws(job.seed, job.seed, job.seed)
    return _traced(run, job.env, policy, job.budgets[0], draws, np.int32(0))


def means_program(job: Job) -> str:
    """What the fluid value is solved from."""
    draws = Draws(job.seed, job.seed, job.seed)
    return _traced(Question("fluid", job.horizon).table, job.env, draws)
