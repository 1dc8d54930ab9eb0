"""Running one function in float64, inside a program that may be in float32.

`jax.enable_x64` around the tracing is not enough, because JAX traces some operations again when it
batches, differentiates or lowers them. This primitive turns it on for each of those steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


def in_float64(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)` with float64 on. The result has the working precision."""
    dtype, (arrays, structure) = jnp.result_type(float), jax.tree.flatten(arguments)
    return _bind(lambda *x: [function(*jax.tree.unflatten(structure, x)).astype(dtype)], arrays)[0]


def _bind(function: Callable[..., Sequence[Array]], arrays: Sequence[Array]) -> list[Array]:
    arrays = [*map(jnp.asarray, arrays)]
    with jax.enable_x64():
        jaxpr = jax.make_jaxpr(function)(*arrays)
    return _call_p.bind(*arrays, call_jaxpr=jaxpr)


def _evaluate(*arrays: Array, call_jaxpr: Any) -> list[Array]:
    with jax.enable_x64():
        return jaxpr_as_fun(call_jaxpr)(*arrays)


def _lower(context: Any, *args: Any, call_jaxpr: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_evaluate)(context, *args, call_jaxpr=call_jaxpr)


def _batched(arrays: Any, axes: Any, *, call_jaxpr: Any) -> Any:
    results = _bind(jax.vmap(jaxpr_as_fun(call_jaxpr), tuple(axes)), arrays)
    return results, [0] * len(results)


def _derivative(arrays: Any, tangents: Any, *, call_jaxpr: Any) -> Any:
    def slopes(*both: Array) -> list[Array]:
        return jax.jvp(jaxpr_as_fun(call_jaxpr), both[: len(arrays)], both[len(arrays) :])[1]

    both = [*arrays, *map(ad.instantiate_zeros, tangents)]
    return _call_p.bind(*arrays, call_jaxpr=call_jaxpr), _bind(slopes, both)


_call_p = Primitive("call_in_float64")
_call_p.multiple_results = True
_call_p.def_impl(_evaluate)
_call_p.def_abstract_eval(lambda *_, call_jaxpr: call_jaxpr.out_avals)
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batched
ad.primitive_jvps[_call_p] = _derivative
