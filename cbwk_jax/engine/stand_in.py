"""A function with a second form, which stands in where a caller maps, differentiates or exports it.

None of these need be known when the function is traced, as in `vmap(jit(f))`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


def unless_transformed(
    usual: Callable[[Any], Any], stand_in: Callable[[Any], Any], inputs: Any
) -> Any:
    """`usual(inputs)`. Both take a pytree, and give results of the same shapes."""
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, inputs))
    jaxpr, results = jax.make_jaxpr(usual, return_shape=True)(jax.tree.unflatten(tree, leaves))

    def on_leaves(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(stand_in(jax.tree.unflatten(tree, leaves)))

    made = _either_p.bind(*leaves, usual=jaxpr, stand_in=on_leaves)
    return jax.tree.unflatten(jax.tree.structure(results), made)


def _lower(context: Any, *args: Any, usual: Any, stand_in: Any) -> Any:
    exporting = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(stand_in if exporting else jaxpr_as_fun(usual))(context, *args)


def _batched(leaves: Any, axes: Any, *, usual: Any, stand_in: Any) -> Any:
    return jax.vmap(stand_in, tuple(axes))(*leaves), [0] * len(usual.out_avals)


def _derivative(primals: Any, tangents: Any, *, usual: Any, stand_in: Any) -> Any:
    return jax.jvp(stand_in, [*primals], [*map(ad.instantiate_zeros, tangents)])


_either_p = Primitive("cbwk_unless_transformed")
_either_p.multiple_results = True
_either_p.def_impl(lambda *leaves, usual, stand_in: jaxpr_as_fun(usual)(*leaves))
_either_p.def_abstract_eval(lambda *_, usual, stand_in: usual.out_avals)
mlir.register_lowering(_either_p, _lower)
batching.primitive_batchers[_either_p] = _batched
ad.primitive_jvps[_either_p] = _derivative
