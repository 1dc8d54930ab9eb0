"""The kernel on a GPU: the scan, with one launch in place of each segment's rounds.

It has never run on a card, so each block first checks it against the scan's own round.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import Sum, abstract
from cbwk_jax.core.checks import traced
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.keys import keys_as_words, words_as_keys
from cbwk_jax.engine.fused import Run, opening
from cbwk_jax.engine.gpu_scan import GpuBlock
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.results import Outcome, Trace
from cbwk_jax.engine.round import TrialInputs, play_round
from cbwk_jax.engine.scan import Carry
from cbwk_jax.engine.segments import with_settled_types
from cbwk_jax.engine.stages import Stage, cached_like_jit, stacked
from cbwk_jax.kernel import GpuKernel
from cbwk_jax.types import Environment, Policy, Spec

_CHECKED_RUNS, _CHECKED_ROUNDS = 256, (16, 256)  # each round reads the whole state
_MOST_DISPUTED = 0.01  # of checked rounds: rounding can tip a threshold, as it can a tie


def _play_segment(
    carry: Carry, env: Environment, policy: Policy, inputs: TrialInputs, span: Array, rules: Rules
) -> Carry:
    """Without a trace there is room for one row, which keeps the last round's."""

    def step(t: Array, carry: Carry) -> Carry:
        trial, row = play_round(env, policy, inputs, carry[0], t, rules)
        put = partial(lax.dynamic_update_index_in_dim, index=t, axis=0)
        return trial, jax.tree.map(put, carry[1], row)

    is_wanted = carry[0].ledger.live | rules.outlasts_stop(env)
    return lax.fori_loop(span[0], jnp.where(is_wanted, span[1], span[0]), step, carry)


@cached_like_jit
def segment_kernel(run: Run, rules: Rules) -> GpuKernel:
    """For a run of shapes. It raises `Unsupported` unless the round can be a kernel."""
    trial, instance, _ = opening.eval_shape(run, rules)
    inputs = TrialInputs(run.budgets, Draws(run.seed, run.seed, run.seed), instance)
    t, span = abstract((np.int32(0), np.zeros(2, np.int32)))
    after, row = jax.eval_shape(
        partial(play_round, rules=rules), run.env, run.policy, inputs, trial, t
    )
    trial = jax.eval_shape(with_settled_types, trial, after)
    carry = abstract(trial), stacked((rules.horizon if rules.trace else 1,), row)
    arguments = carry, run.env, run.policy, inputs, span
    program = Stage(partial(_play_segment, rules=rules), *arguments).as_kernel().program
    sharing = zip(arguments, (False, True, not rules.stacked, False, True), strict=True)
    return GpuKernel(program, [flag for part, flag in sharing for _ in jax.tree.leaves(part)])  # type: ignore[arg-type]


def _are_close(ours: Any, theirs: Any, tolerance: float) -> Array:
    """For each run. Of a compensated sum only the value counts, the rest being rounding."""

    def is_close(a: Any, b: Any) -> Array:
        a, b = (x.value if isinstance(x, Sum) else x for x in (a, b))
        own = tuple(range(1, a.ndim))
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            return (a == b).all(own)
        size = jnp.where(jnp.isfinite(b), abs(b), 0).max(own, keepdims=True, initial=0.01)
        return jnp.isclose(a, b, 0, tolerance * size, equal_nan=True).all(own)

    flags = jax.tree.map(is_close, ours, theirs, is_leaf=lambda x: isinstance(x, Sum))
    return jnp.stack(jax.tree.leaves(flags)).all(axis=0)


def _is_near_tie(spec: Spec, ours: Trace, theirs: Trace, prices: Array) -> Array:
    worth = jax.vmap(spec.worth)(prices)
    terms = [worth * jnp.c_[row.reward_estimate, row.cost_estimate] for row in (ours, theirs)]
    return abs((terms[0] - terms[1]).sum(axis=1)) <= 1e-4 * abs(terms[1]).sum(axis=1)


class KernelBlock(GpuBlock):
    def ends(self) -> np.ndarray:
        return self.schedule.ends

    def launch(self, carry: Carry, start: Any, end: Any) -> Carry:
        def call(*arguments: Any) -> Carry:
            arguments = keys_as_words(arguments)
            results = self.config.kernel(jax.tree.leaves(arguments))
            return words_as_keys(jax.tree.unflatten(jax.tree.structure(arguments[0]), results))

        span = jnp.stack([start, end]).astype(jnp.int32)
        arguments = carry, self.env, self.policy, self.inputs, span
        return jax.custom_batching.sequential_vmap(call)(*arguments)

    def rounds(self, carry: Carry, start: Array, end: Array) -> Carry:
        trial, trace = carry
        trial, rows = self.launch((trial, trace or self.empty_trace(trial, 1)), start, end)
        return trial, trace and rows

    def disputed_share(self, live: Array) -> Array:
        """Of the first segment's rounds. Both engines start each from the kernel's state, so that
        a near tie parts no paths. One launch over them all must then end in the same place."""
        horizon, first = self.rules.horizon, self.opening(live)
        n = min(int(np.clip(self.schedule.ends[0], *_CHECKED_ROUNDS)), horizon)
        start: Carry = first, self.empty_trace(first, horizon if self.rules.trace else 1)

        def compare(carry: Carry, t: Array) -> tuple[Carry, tuple[Array, Array]]:
            before, after = carry[0], self.launch(carry, t, t + 1)
            row = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, t, 1, False), after[1])
            theirs = self.round(before, t)
            agrees = jnp.where(
                row.action == theirs[1].action,
                _are_close((after[0], row), theirs, 1e-3),
                _is_near_tie(self.env.spec, row, theirs[1], before.prices),
            )
            return after, ((before.ledger.live & ~agrees).sum(), before.ledger.live.sum())

        (stepped, _), (disputed, played) = lax.scan(compare, start, jnp.arange(n, dtype=jnp.int32))
        whole, _ = self.launch(start, 0, n)
        is_same = _are_close(whole.ledger, stepped.ledger, 0) & (
            _are_close(whole, stepped, 0) | ~whole.ledger.live
        )
        return jnp.where(is_same.all(), disputed.sum() / jnp.maximum(played.sum(), 1), 1.0)

    def play(self, live: Array) -> Outcome:
        few = partial(jax.tree.map, lambda x: x[:_CHECKED_RUNS])
        policy = few(self.policy) if self.rules.stacked else self.policy
        share = replace(self, policy=policy, inputs=few(self.inputs)).disputed_share(few(live))
        outcome = super().play(live & (share <= _MOST_DISPUTED))  # a failed check ends it early
        return replace(outcome, disputed=jnp.broadcast_to(share, live.shape))


def raise_if_disputed(share: Any) -> None:
    if traced(share):
        jax.debug.callback(raise_if_disputed, share.max())
    elif share.max() > _MOST_DISPUTED:
        raise RuntimeError(
            f"the GPU kernel differs from the scan in {share.max():.0%} of the rounds that were "
            'compared, so its results were dropped. Use engine="scan", and please report this '
            "with the file from `cbwk doctor --full`"
        )
