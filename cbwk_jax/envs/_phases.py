"""An environment that switches between others at given rounds."""

from __future__ import annotations

import functools
import itertools
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.outliers import with_ranges
from cbwk_jax.envs._pool import Pool
from cbwk_jax.types import Demand, Environment, Spec, State, component, static

Context = tuple[Array, State]  # the phase, and the context that its environment drew


@component
class Phases(Environment):
    spec: Spec
    envs: tuple[Environment, ...]
    starts: tuple[int, ...] = static()

    def _phase(self, draws: Draws) -> Array:
        return (draws.round >= np.array(self.starts[1:], np.uint32)).sum(dtype=jnp.int32)

    def _in(self, phase: Array, function: Callable[..., Any], instance: State = None) -> Any:
        """`function(env, instance)` for this phase. A GPU runs all, as a branch would stall it."""
        pairs = zip(self.envs, instance or [None] * len(self.envs), strict=True)
        branches = [functools.partial(function, *pair) for pair in pairs]
        return lax.platform_dependent(
            cpu=lambda: lax.switch(phase, branches),
            default=lambda: jax.tree.map(
                lambda *each: jnp.stack(each)[phase], *(branch() for branch in branches)
            ),
        )

    def _spans(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The index, start and end of each phase's overlap with these rounds."""
        for i, (first, last) in enumerate(itertools.pairwise((*self.starts, end))):
            if max(first, start) < min(last, end):
                yield i, max(first, start), min(last, end)

    def check_horizon(self, horizon: int) -> None:
        for i, _, end in self._spans(0, horizon):
            self.envs[i].check_horizon(end)

    def instance(self, draws: Draws) -> State:
        each = [env.instance(draws) for env in self.envs]
        return None if all(instance is None for instance in each) else each

    def context(self, instance: State, draws: Draws) -> Context:
        phase = self._phase(draws)
        return phase, self._in(phase, lambda env, own: env.context(own, draws), instance)

    def features(self, instance: State, context: Context) -> Array:
        return self._in(context[0], lambda env, own: env.features(own, context[1]), instance)

    def available_arms(self, instance: State, context: Context) -> Array:
        def mask(env: Environment, own: State) -> Array:
            if env.spec.restricts_arms:
                return env.available_arms(own, context[1])
            return jnp.ones(self.spec.n_arms, bool)

        return self._in(context[0], mask, instance)

    def mean(self, instance: State, context: Context, arm: Array) -> Array:
        return self._in(context[0], lambda env, own: env.mean(own, context[1], arm), instance)

    def means(self, instance: State, context: Context) -> Array:
        return self._in(context[0], lambda env, own: env.means(own, context[1]), instance)

    def noise(self, draws: Draws) -> Draws:
        """Each phase has its own kind of noise, so pass the draws on for `observe` to use."""
        return draws

    def observe(self, mean: Array, arm: Array, noise: Draws) -> Array:
        return self._in(self._phase(noise), lambda env, _: env.observe(mean, arm, env.noise(noise)))

    def reveal(self, instance: State, context: Context, arm: Array, noise: Draws) -> Array:
        def of(env: Environment, own: State) -> Array:
            return env.reveal(own, context[1], arm, env.noise(noise))

        return self._in(context[0], of, instance)

    def row(self, context: Context) -> Array:
        return self._in(context[0], lambda env, _: jnp.asarray(env.row(context[1]), jnp.int32))

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        return [
            replace(
                piece, outer_contexts=(jnp.full(piece.size, i, jnp.int32), piece.drawn_contexts)
            )
            for i, *span in self._spans(start, end)
            for piece in self.envs[i].demand_by_round(instance and instance[i], draws, *span)
        ]


def _values(part: Any) -> list[Any]:
    return [np.asarray(x).tolist() for x in vars(part).values()]


def _traits(env: Environment) -> dict[str, Any]:
    """What all phases must share."""
    spec, draws = env.spec, Draws.for_trial(0, 0)
    context = jax.eval_shape(lambda env: env.context(env.instance(draws), draws), env)
    delays = spec.delays and [_values(each) for each in vars(spec.delays).values()]
    return {
        "arms": spec.n_arms,
        "features": spec.n_features,
        "resources": spec.n_resources,
        "null_arm": spec.null_arm,
        "a shared context": bool(spec.shared_context),
        "rows": len(env.pool) if isinstance(env, Pool) else None,
        "arm_names": spec.arm_names,
        "resource_names": spec.resource_names,
        "the shape of a context": jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", context),
        "delays": delays or "none",
        "n_revealed": spec.n_revealed,
        "the auction's bids and rule": _values(spec.auction) if spec.auction else "none",
    }


def _checked_starts(starts: Any, n: int) -> tuple[int, ...]:
    rounds = [checks.count("each of starts", t, at_least=0) for t in np.atleast_1d(starts)]
    if len(rounds) != n or rounds[0] != 0 or rounds != sorted(set(rounds)):
        raise ValueError(
            f"starts must be {n} rising rounds, one per env and from 0; got {starts!r}"
        )
    return tuple(rounds)


def _enclosing(ranges: list[Array]) -> Array:
    xp = jnp if checks.traced(ranges) else np
    low, high = xp.stack(ranges).T
    return xp.stack([low.min(axis=1), high.max(axis=1)], axis=1)


@factory
def phases(envs: Sequence[Environment], starts: Sequence[int]) -> Environment:
    """Play each environment from its start until the next one's. Policies are not told of changes.

    Every environment counts rounds from the run's start, so a table in a given or shuffled order
    continues at the same place. They may differ in means, noise, demand and available arms. The
    result's ranges enclose all of theirs.

    Args:
        envs: With the same arms, features, resources and number of rows.
        starts: The first round of each, from 0.
    """
    if not isinstance(envs, Sequence) or not envs:
        raise TypeError(f"envs must be a list like [before, after], got {reprlib.repr(envs)}")
    worlds = tuple(checks.kind("each of envs", env, Environment, "envs.linear()") for env in envs)
    rounds, shared = _checked_starts(starts, len(worlds)), dict[str, Any]()
    for i, traits in enumerate(map(_traits, worlds)):
        for name, value in traits.items():
            if value is not None and shared.setdefault(name, value) != value:
                raise ValueError(
                    f"phases must agree in {name}, but envs[{i}] has {reprlib.repr(value)} and an "
                    f"earlier one {reprlib.repr(shared[name])}"
                )
    ranges = _enclosing([env.spec.ranges for env in worlds])
    spec = replace(
        with_ranges(worlds[0].spec, ranges, _enclosing([env.spec.usual_ranges for env in worlds])),
        arm_costs=None,
        arm_names=shared.get("arm_names"),
        resource_names=shared.get("resource_names"),
        restricts_arms=any(env.spec.restricts_arms for env in worlds),
    )
    return Phases(spec, worlds, rounds)
