"""How a function's results depend on the round: directly, or only through random numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

ROUND, RANDOM = "round", "random"
Sources = frozenset[str]
_NONE: Sources = frozenset()


def _is_generator(equation: Any) -> bool:
    """Whether the equation draws random numbers, with `Draws` or with `jax.random`."""
    name = equation.primitive.name
    return equation.params.get("name") == "threefry" or name.startswith(("random_", "threefry"))


def _through(equation: Any, operands: list[Sources]) -> list[Sources]:
    n, inner = len(equation.outvars), list(jaxprs_in_params(equation.params))
    if _is_generator(equation):
        return [frozenset([RANDOM]) if any(operands) else _NONE] * n
    if equation.primitive.name == "jit":
        return _results(inner[0], operands)
    if equation.primitive.name in ("cond", "scan", "while"):
        bodies = [equation.params["body_jaxpr"]] if "body_jaxpr" in equation.params else inner
        bodies = [getattr(body, "jaxpr", body) for body in bodies]
        own = len(operands) - len(bodies[0].invars)  # these choose the branch, or end the loop
        operands = operands[:own] + [x for body in bodies for x in _results(body, operands[own:])]
    return [_NONE.union(*operands)] * n


def _results(jaxpr: Any, given: list[Sources]) -> list[Sources]:
    known = dict(zip(jaxpr.invars, given, strict=True))

    def of(variables: Any) -> list[Sources]:
        return [_NONE if isinstance(v, Literal) else known.get(v, _NONE) for v in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _through(equation, of(equation.invars)), strict=True))
    return of(jaxpr.outvars)


def sources(function: Callable[..., Any], *others: Any) -> Sources:
    """How the results of `function(round, *others)` depend on the round, from its trace."""
    with jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(function)(np.uint32(0), *others).jaxpr
    given = [frozenset([ROUND])] + [_NONE] * (len(jaxpr.invars) - 1)
    return _NONE.union(*_results(jaxpr, given))
