"""Applying an estimation method to one log, and choosing the default method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.data.logs.log import Log
from cbwk_jax.offline import bootstrap, replay, rules, scores
from cbwk_jax.offline.drawn_runs import Mask
from cbwk_jax.offline.estimates import (
    Answer,
    Chances,
    Contexts,
    Question,
    UnanswerableError,
    padded,
    reward_spread,
)
from cbwk_jax.offline.runs import Replayer
from cbwk_jax.offline.totals import totals
from cbwk_jax.offline.weights import Weights
from cbwk_jax.runners.cpu.in_place import on_host
from cbwk_jax.types import Policy

METHODS = (*scores.METHODS, "replay", "bootstrap")
Candidate = Policy | Chances  # a function or a table is held as its `Chances`
_AMPLE_RUNS = 10  # replay is the default if the log holds this many separate runs
_KEPT_PHASES = 4
_UNCHECKED_MODEL = (
    "the log cannot check the linear model here, and the interval leaves out its error"
)


class Estimator:
    def __init__(self, log: Log, seed: int) -> None:
        self._log, self._seed, self.weights = log, seed, Weights(log)
        self._scorer = scores.Scorer(log, self.weights, seed)
        self._spread = reward_spread(log)
        self._latest: Any = None, None, None

    @functools.cached_property
    def _contexts(self) -> Contexts:
        return on_host(Contexts.of(self._log))

    def is_rule(self, policy: Candidate, question: Question) -> bool:
        return not isinstance(policy, Policy) or rules.is_rule(
            policy, question.problem, self._contexts
        )

    def usual_method(self, policy: Candidate, question: Question) -> str:
        if self.is_rule(policy, question):
            return "doubly_robust"
        is_ample = replay.accepted_rows(self.weights) >= _AMPLE_RUNS * question.problem.horizon
        return "replay" if is_ample else "bootstrap"

    def usual_horizon(self, is_replayed: bool) -> int:
        """The default horizon: about the longest run that the log holds without reusing rows."""
        if is_replayed:
            return max(replay.accepted_rows(self.weights) // 3, 1)
        return max(round(np.median(self.weights.rows)), 1)

    def __call__(self, method: str, policy: Candidate, question: Question) -> Answer:
        """The estimate. If the log cannot give one, the numbers are NaN and the note says why."""
        estimate = self._by_scores if method in scores.METHODS else self._by_runs
        try:
            if self.weights.bias:
                raise UnanswerableError(self.weights.bias)
            return estimate(method, policy, question)
        except UnanswerableError as refusal:
            nothing = np.full(question.problem.spec.n_resources, np.nan)
            return Answer(np.nan, np.nan, nothing, np.nan, np.nan, note=str(refusal))

    def _rule(self, policy: Candidate, question: Question) -> Callable[[Mask], Chances]:
        """The policy as a rule. The latest is cached, since several methods may ask for it."""
        if self._latest[0] is not policy or self._latest[1] is not question:
            if isinstance(policy, Policy):
                rule = rules.policy_rule(
                    policy, question.problem, self._log, self._contexts, self._seed
                )
            else:
                rule = rules.table_rule(policy, self._log)
            kept = functools.lru_cache(_KEPT_PHASES)(lambda mask: rule(np.array(mask)))
            self._latest = policy, question, kept
        return self._latest[2]

    def _by_scores(self, method: str, policy: Candidate, question: Question) -> Answer:
        if not self.is_rule(policy, question):
            raise UnanswerableError(
                f"it learns or paces, which {method} cannot follow; use replay or bootstrap"
            )
        rule = self._rule(policy, question)

        def by(method: str) -> Answer:
            scored: dict[str, scores.OneRound] = {}

            @functools.cache
            def round_of(mask: Mask) -> scores.OneRound:
                """Most masks leave the probabilities unchanged, so equal ones are scored once."""
                if (key := (chances := rule(mask)).hash) not in scored:
                    scored[key] = self._scorer(method, chances)
                return scored[key]

            return totals(question, round_of, self._spread, self._seed)

        answer = by(method)
        if method != "direct":
            return answer
        try:  # the direct interval omits the model's error, so it must span the doubly robust one
            check = by("doubly_robust")
        except UnanswerableError:
            return answer._replace(note=_UNCHECKED_MODEL)
        half = abs(answer.reward - check.reward) + check.half_width
        return answer._replace(half_width=max(answer.half_width, half), rows=check.rows)

    def _by_runs(self, method: str, policy: Candidate, question: Question) -> Answer:
        log, weights, problem = self._log, self.weights, question.problem
        if not isinstance(policy, Policy):
            policy = rules.Tabled(padded(policy.table), padded(policy.places), log.spec.null_arm)  # type: ignore[arg-type]
            problem = replace(problem, spec=replace(problem.spec, null_arm=True))
        is_replay = method == "replay"
        sizes = [len(log.arms)] if is_replay else [bootstrap.capacity(weights, problem.horizon)] * 2
        own = question._replace(problem=problem)
        runner = Replayer(policy, own, log, weights, self._contexts, sizes, self._seed)
        estimate = replay.replay if is_replay else bootstrap.bootstrap
        return estimate(runner, weights, self._spread, self._seed)
