"""Testing a GPU's kernel on the card before a job relies on it.

Copies of a few runs fill more than two warps. All copies of a run must give the same bits, in one
launch or in many, and some rounds are compared with the scan's round on that card. The verdict is
cached for this kernel, card and driver.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np

from cbwk_jax.core.keys import keys_as_words, words_as_keys
from cbwk_jax.engine.job import Job, Rules
from cbwk_jax.kernel import GpuKernel, KernelFault, Unsupported
from cbwk_jax.kernel.cache import cached
from cbwk_jax.kernel.gpu import launch
from cbwk_jax.runners.cpu.fused import Run, opening
from cbwk_jax.runners.cpu.verification import ROUNDS, RUNS, Reference, as_fault, outside_any_trace
from cbwk_jax.runners.devices import compiler_options
from cbwk_jax.runners.gpu.kernel_blocks import Segment
from cbwk_jax.types import Policy

_COPIES = 70  # runs in all, chosen so that the last warp is not full


@partial(jax.jit, static_argnums=1)
def _first_arguments(run: Run, rules: Rules) -> Any:
    trial, instance, _ = opening(run := words_as_keys(run), rules)
    return keys_as_words((trial, run.inputs(instance)))


def _arguments(segment: Segment, job: Job, policy: Policy, n: int) -> list[Any]:
    """The kernel's arguments, without the span, for n runs that repeat the first `RUNS`."""
    env, rules, runs = jax.device_put(job.env), segment.rules, []
    trace = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), segment.stage.results[1])
    for i in range(min(RUNS, n)):
        own = jax.tree.map(lambda x, i=i: x[i % len(x)], policy) if rules.stacked else policy
        # The verdict will serve other budgets too, so some runs must not stop early.
        budgets = job.budgets.max(axis=0) + (np.inf if i % 2 else 0)
        run = Run(env, own, budgets, job.seed, np.uint32(i))  # type: ignore[arg-type]
        trial, inputs = jax.device_get(_first_arguments(run, rules))
        runs.append(jax.tree.leaves(((trial, trace), env, own, inputs)))
    columns = zip(*runs, strict=True)
    kinds = zip(columns, segment.program.shared, segment.stage.jaxpr.in_avals, strict=False)
    return [
        each[0] if is_shared else np.array(each, like.dtype)[np.arange(n) % RUNS]
        for each, is_shared, like in kinds
    ]


def _have_the_same_bits(first: list[np.ndarray], second: list[np.ndarray], rows: Any) -> bool:
    return all(a[rows].tobytes() == b[rows].tobytes() for a, b in zip(first, second, strict=True))


def _fault(segment: Segment, kernel: GpuKernel, card: Any, n: int, given: Any) -> str:
    """What is wrong with the kernel, if anything."""
    arguments, options = _arguments(segment, given[0], given[1], n), compiler_options(card)
    reference = Reference(segment.stage, options)
    launched = jax.jit(partial(kernel), compiler_options=options)  # a new function: not cached
    n_carried = len(jax.tree.leaves(segment.stage.results))
    first, fixed = arguments[:n_carried], arguments[n_carried:]

    def play(carry: list[np.ndarray], start: int, end: int) -> list[np.ndarray]:
        return jax.device_get(launched([*carry, *fixed, np.array([start, end], np.int32)]))

    def trials(carry: list[np.ndarray]) -> Any:
        return reference.form.unflatten(carry[: reference.n_leaves])

    # Both start each round from the kernel's state, so that rounding cannot add up.
    carry, now, disputed = first, 0, list[bool]()
    for t in (t for t in ROUNDS if t < segment.rules.horizon):
        before = play(carry, now, t)
        carry = play(before, t, now := t + 1)
        for run in np.flatnonzero(trials(before).ledger.live[:RUNS]):
            pairs = zip([*before, *fixed], kernel.shared, strict=False)
            own = [x if is_shared else x[run] for x, is_shared in pairs]
            ours = trials([x[run] for x in carry])
            disputed.append(reference.disputes([*own, np.array([t, now], np.int32)], ours))

    if disputed and (fault := as_fault(float(np.mean(disputed)))):
        return fault
    if not _have_the_same_bits(carry, [x[np.arange(n) % RUNS] for x in carry], slice(None)):
        return "the kernel gave different results for copies of one run"
    # A run that has stopped is left alone from the next launch on.
    if not _have_the_same_bits(carry, play(first, 0, now), trials(carry).ledger.live):
        return "the kernel gave other results in one launch than in several"
    return ""


def verify_on_card(
    segment: Segment, kernel: GpuKernel, job: Job, policy: Policy, card: Any, most_runs: int
) -> None:
    """Raise `Unsupported` if the kernel is not to be used. `most_runs` fit the card's memory."""

    def verdict() -> bytes:
        check = partial(_fault, segment, kernel, card, min(_COPIES, most_runs))
        return outside_any_trace(check, (job, policy), card).encode()

    if (kernel, card) not in segment.faults:
        try:
            kernel.check(card)
            key = "verdict", jax.__version__, launch.card_and_driver(card), kernel.key
            segment.faults[kernel, card] = cached(key, verdict).decode()
        except Unsupported:
            raise
        except Exception as error:  # the cause may be temporary, so it is not cached on disk
            segment.faults[kernel, card] = f"the kernel failed to compile or launch: {error!r:.500}"
    if fault := segment.faults[kernel, card]:
        raise KernelFault(fault)
