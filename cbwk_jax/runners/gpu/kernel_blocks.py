"""The kernel on a GPU: the scan's blocks, with one launch in place of each segment's rounds.

Inside a caller's `jit`, a primitive at the end of this file lets the scan replace the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.keys import keys_as_words, words_as_keys
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.results import Outcome
from cbwk_jax.engine.round import TrialInputs, play_round
from cbwk_jax.engine.segments import due_rounds
from cbwk_jax.kernel import GpuProgram
from cbwk_jax.runners.cpu.fused import Run, shapes_of
from cbwk_jax.runners.cpu.stages import Stage, cached_like_jit
from cbwk_jax.runners.gpu.scan_blocks import GpuBlock
from cbwk_jax.runners.scan.blocks import Carry
from cbwk_jax.types import Environment, Policy


def _play_segment(
    carry: Carry, env: Environment, policy: Policy, inputs: TrialInputs, span: Array, rules: Rules
) -> Carry:
    def step(t: Array, carry: Carry) -> Carry:
        trial, row = play_round(env, policy, inputs, carry[0], t, rules)
        put = partial(lax.dynamic_update_index_in_dim, index=t, axis=0)
        return trial, carry[1] and jax.tree.map(put, carry[1], row)

    is_wanted = carry[0].ledger.live | rules.outlasts_stop(env)
    return lax.fori_loop(span[0], jnp.where(is_wanted, span[1], span[0]), step, carry)


def _refit_rounds(run: Run, rules: Rules) -> list[int]:
    return [*due_rounds(run.policy, run.problem(rules))[0]]


@dataclass(frozen=True)
class Segment:
    """The rounds from `span[0]` up to `span[1]` of one run, as a program for a GPU.

    Policies with trees are faster on the scan. Runners know no part by name, so `has_trees` is a
    guess: the policy refits, and its round looks up many values at separate positions.
    """

    stage: Stage
    program: GpuProgram
    rules: Rules
    has_trees: bool
    faults: dict[Any, str] = field(default_factory=dict)  # by kernel and card; empty if it passed

    @staticmethod
    @cached_like_jit
    def of(run: Run, rules: Rules) -> Segment:
        """Build it from a run's shapes. Raise `Unsupported` if the round cannot be a kernel."""
        trial, trace, instance, _ = shapes_of(run, rules)
        inputs = TrialInputs(run.budgets, Draws(run.seed, run.seed, run.seed), instance)
        carry, span = (abstract(trial), trace), abstract(np.zeros(2, np.int32))
        arguments = carry, run.env, run.policy, inputs, span
        stage = Stage(partial(_play_segment, rules=rules), *arguments).as_kernel()
        assert stage.program
        sharing = zip(arguments, (False, True, not rules.stacked, False, True), strict=True)
        shared = [flag for part, flag in sharing for _ in jax.tree.leaves(part)]
        refits = jax.eval_shape(partial(_refit_rounds, rules=rules), run)
        has_trees = bool(refits) and stage.program.has_lookups
        return Segment(stage, GpuProgram(stage.program, shared), rules, has_trees)


class KernelBlock(GpuBlock):
    def ends(self) -> np.ndarray:
        return self.schedule.ends

    def rounds(self, carry: Carry, start: Array, end: Array) -> Carry:
        def call(*arguments: Any) -> Carry:
            arguments = keys_as_words(arguments)
            results = self.config.kernel(jax.tree.leaves(arguments))
            return words_as_keys(jax.tree.unflatten(jax.tree.structure(arguments[0]), results))

        span = jnp.stack([start, end]).astype(jnp.int32)
        arguments = carry, self.env, self.policy, self.inputs, span
        return jax.custom_batching.sequential_vmap(call)(*arguments)


class KernelOrScanBlock(KernelBlock):
    """For `"auto"` inside a caller's `jit`: the kernel, or the scan if the call is transformed.

    The kernel cannot be exported or differentiated, and `vmap` would launch it for each element.
    """

    def play(self, live: Array) -> Outcome:
        def play_as(kind: type[GpuBlock], given: Any) -> Outcome:
            env, policy, inputs, live = given
            with jax.default_matmul_precision("highest"):  # the scan is traced later
                outcome = kind(env, policy, inputs, self.rules, self.config).play(live)
            return replace(outcome, by_scan=jnp.full(live.shape, kind is GpuBlock))

        given = self.env, self.policy, self.inputs, live
        return _unless_transformed(partial(play_as, KernelBlock), partial(play_as, GpuBlock), given)


def _unless_transformed(
    usual: Callable[[Any], Any], stand_in: Callable[[Any], Any], inputs: Any
) -> Any:
    """`usual(inputs)`, or `stand_in(inputs)` if a caller maps, differentiates or exports it.

    That need not be known during tracing, as in `vmap(jit(f))`. Both must return the same shapes.
    """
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
