"""Whether a folder holds the experiment that a call describes: its settings, then its traces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.benchmarks.kinds import BenchmarkSpec
from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.description import description
from cbwk_jax.core.draws import STREAM_VERSION, Draws
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.program_hashes import traced_hash
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.edits import has_users_code, recompile_if_changed
from cbwk_jax.engine.job import Job, as_given
from cbwk_jax.engine.reacting import fixed_instance
from cbwk_jax.engine.round import TrialInputs, begin_in, play_round
from cbwk_jax.engine.segments import between_rounds, schedule
from cbwk_jax.migrations.sweeps import in_todays_terms
from cbwk_jax.storage import identity
from cbwk_jax.sweeps.grids import Variant, candidates, stack_alike
from cbwk_jax.sweeps.manifest import Manifest
from cbwk_jax.types import Environment, Policy


def another_experiment(changes: list[str]) -> str:
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    return f"holds a different experiment: {'; '.join(changes[:3])}{more}"


def _policy_program(job: Job, policy: Policy, stop: str) -> str:
    rules = job.rules(stop)

    def run(env: Environment, policy: Policy, budgets: Any, draws: Draws, t: Any) -> Any:
        problem = rules.problem(env, budgets)
        first = begin_in(env, policy, problem, draws, jnp.bool_(True))
        inputs = TrialInputs(budgets, draws, fixed_instance(env, draws))
        later, row = play_round(env, policy, inputs, first, t, rules)
        pauses = np.array(schedule(policy, problem).pauses, int)
        return later, row, pauses, between_rounds(policy, problem, later.state, later, t, stop)

    draws = Draws(job.seed, job.seed, job.seed)
    return traced_hash(run, job.env, policy, job.budgets[0], draws, np.int32(0))


def _means_program(job: Job, kind: str) -> str:
    """The hash of the trace of the means that the benchmark is solved from."""
    draws = Draws(job.seed, job.seed, job.seed)
    return traced_hash(BenchmarkSpec(kind, job.horizon).table, job.env, draws)


@dataclass(frozen=True)
class Experiment:
    job: Job
    variants: list[Variant]
    stop: str
    benchmark: str | None

    def _contents(self) -> dict[str, Any]:
        job, spec = self.job, self.job.env.spec
        stated = spec.constraints.labels(resource_labels(spec)) if spec.constraints else {}
        return stated | {
            "seed": job.seed,
            "horizon": job.horizon,
            "budgets": job.budgets,
            "stop": self.stop,
            "periods": job.periods,
            "carry_over": job.carry_over,
            "regret": "hindsight" if self.benchmark == "hindsight" else bool(self.benchmark),
            "random_stream": STREAM_VERSION,
            "precision": job.budgets.dtype.name,
            "policy names": ", ".join(variant.name for variant in self.variants),
            "env": as_given(job.env),
            "tuning trials": {v.name: v.tuning.n_trials for v in self.variants if v.tuning},
            "policies": {variant.name: variant.policy for variant in candidates(self.variants)},
        }

    @property
    def has_users_code(self) -> bool:
        return has_users_code(self._contents())

    def described(self) -> dict[str, str]:
        """The settings, and the facts of the spec that reports and figures read."""
        facts = ("ranges", "null_arm", "shared_context", "restricts_arms", "arm_names")
        spec = {name: getattr(self.job.env.spec, name) for name in facts}
        return description(self._contents() | {"env.spec": spec})

    def other_settings(self, earlier: Manifest) -> list[str]:
        now = self.described()
        return identity.differences(in_todays_terms(earlier, now, self.job.env.spec), now)

    def programs(self) -> dict[str, str]:
        """The hash of a round's trace for each kind of policy, and of the env's means."""
        firsts = {
            group[0].name: group[0].policy for group, _ in stack_alike(candidates(self.variants))
        }
        programs = {repr(n): _policy_program(self.job, p, self.stop) for n, p in firsts.items()}
        if self.benchmark and not reacts(self.job.env):
            programs["the env"] = _means_program(self.job, self.benchmark)
        leaves, structure = jax.tree.flatten((self.job.env, firsts))
        key = structure, str(abstract(leaves)), self.job.rules(self.stop), self.benchmark
        recompile_if_changed(key, programs)
        return programs

    def edits(self, earlier: Manifest, programs: dict[str, str]) -> list[str]:
        """The traces that the user's edits changed. After an upgrade only a replay can tell."""
        if earlier["build"] != identity.build() or not self.has_users_code:
            return []
        return [
            f"{name} computes something else, so its code or a value that it reads has changed"
            for name, stored in earlier["programs"].items()
            if stored != programs.get(name)
        ]
