"""A hash of what a function computes, from its trace.

Comments, names, the order of statements and dead code do not affect the hash. Another release of
JAX or of this package may change it.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.keys import is_key


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def as_numpy(value: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(value) if is_key(value) else value, order="C")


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


def traced_hash(function: Any, *args: Any) -> str:
    return program_hash(jax.make_jaxpr(function)(*abstract(args)))
