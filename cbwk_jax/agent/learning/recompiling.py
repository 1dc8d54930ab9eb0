"""Recompiling a running agent for another arm or other constraints, keeping what it learned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning.compiled import CompiledPolicy
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.starting import arm_costs, compiled_for
from cbwk_jax.core.labels import arm_labels
from cbwk_jax.oracles._root import Root
from cbwk_jax.types import Spec

_ADVICE = "make a new agent, with this one's log as past"


def spec_with_arm(config: AgentConfig, name: str) -> Spec:
    spec = config.spec
    if spec.auction:
        raise ValueError(f"an auction's bids are fixed; {_ADVICE}")
    if config.encoder and config.encoder.form == "indicators":
        raise ValueError(f"features that were read with per_arm=False fix the arms; {_ADVICE}")
    block = len(spec.scaling.centre) if spec.scaling and spec.scaling.in_blocks else 0
    one_more_arm = (0, 0), (0, 1), (0, 0)
    known: Any = None if spec.arm_costs is None else np.pad(spec.arm_costs, one_more_arm)
    sizes: Any = {"n_arms": spec.n_arms + 1, "n_features": spec.n_features + block}
    return replace(spec, arm_names=(*arm_labels(spec), name), arm_costs=known, **sizes)


def _places(old: int, new: int, before: Spec, after: Spec) -> np.ndarray:
    """The new index of each entry of an axis that grows with the arms. The null arm stays last."""
    places = np.arange(old)
    if (old, new) == (before.n_actions, after.n_actions):
        return places + (places == before.n_arms)
    known = [(old, old), (before.n_arms, after.n_arms), (before.n_features, after.n_features)]
    if (old, new) not in known:
        raise ValueError(f"this policy's state cannot take another arm; {_ADVICE}")
    return places


def _copy_into(new: Any, old: Any, before: Spec, after: Spec) -> None:
    parts = (jax.tree.leaves(tree, lambda part: isinstance(part, Root)) for tree in (new, old))
    for target, source in zip(*parts, strict=True):
        if isinstance(target, Root):  # its blocks depend on the number of features
            _copy_into(whole := target.whole(), source.whole(), before, after)
            _copy_into(target.blocks, target.like(whole).blocks, before, after)
            continue
        sizes = zip(source.shape, target.shape, strict=True)
        target[np.ix_(*(_places(*pair, before, after) for pair in sizes))] = source


def recompiled(rounds: Rounds, config: AgentConfig) -> CompiledPolicy:
    """Compile a fresh policy for `config`, or raise ValueError. `rounds` is left unchanged."""
    new = compiled_for(rounds.compiled.policy, config, rounds.compiled.has_first_defaults)
    new.start(rounds.clock.rounds_left(), rounds.accounts.outlook()[0])
    return new


def _switch(
    rounds: Rounds, config: AgentConfig, new: CompiledPolicy, copy: Callable[[Any, Any], None]
) -> None:
    def kept(compiled: CompiledPolicy) -> Any:
        return compiled.agent.state, compiled.agent.problem.budgets, compiled.agent.change

    old = rounds.compiled
    copy(kept(new), kept(old))
    if len(new.sample.memory) != len(old.sample.memory):
        for choice in (x for x in (*rounds.open.values(), *rounds.closed.values()) if x.sample):
            old.sample.memory[:] = choice.sample
            copy(new.sample.arrays, old.sample.arrays)
            choice.sample = new.sample.memory.tobytes()
    rounds.config, rounds.compiled = config, new


def _copy_what_fits(new: Any, old: Any) -> None:
    """Copy the arrays whose shapes match. The others, such as constraints' queues, start afresh."""
    sources = dict(jax.tree.leaves_with_path(old))
    for path, target in jax.tree.leaves_with_path(new):
        if path in sources and sources[path].shape == target.shape:
            target[...] = sources[path]


def change_constraints(rounds: Rounds, config: AgentConfig) -> None:
    new = recompiled(rounds, config)
    rounds.end()
    _switch(rounds, config, new, _copy_what_fits)


def with_arm(rounds: Rounds, spec: Spec, greatest: Any) -> tuple[AgentConfig, CompiledPolicy]:
    """The config and policy with one more arm, or a ValueError. `rounds` is left unchanged."""
    before, old = rounds.config, rounds.compiled
    encoder = before.encoder and replace(before.encoder, arms=arm_labels(spec))
    stated = before.greatest_cost and [*before.greatest_cost, greatest]
    config = replace(before, spec=spec, encoder=encoder, greatest_cost=stated)
    new = recompiled(rounds, config)
    for name in ("state", "sample"):
        _copy_into(getattr(new.agent, name), getattr(old.agent, name), before.spec, spec)
    return config, new


def add_arm(rounds: Rounds, spec: Spec, greatest: Any) -> None:
    (config, new), before = with_arm(rounds, spec, greatest), rounds.config.spec
    rounds.end()
    # Pending samples may hold the null arm's old index, so close its choices with outcomes of 0.
    for id, choice in [x for x in rounds.open.items() if x[1].arm == before.n_arms]:
        zeros = None if choice.cost else [0.0] * before.n_resources
        rounds.take_outcome(id, 0.0 if choice.reward is None else None, zeros)
    for choice in (x for x in rounds.closed.values() if x.arm == before.n_arms):
        choice.arm, choice.sample = choice.arm + 1, b""
    _switch(rounds, config, new, lambda new, old: _copy_into(new, old, before, spec))
    rounds.counts.add_arm(before.n_arms)
    each = zip(rounds.accounts.each, arm_costs(spec), config.stated, strict=True)
    for account, costs, stated in each:
        account.arms.append(costs[-1])
        account.set_stated(stated)
