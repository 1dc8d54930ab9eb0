"""This checkout beside any commit. Each runs in its own process, and they take turns.

The manual has the tables of `--jobs all` and of `--waits`, so only those are recorded.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.recording import (
    MSLR,
    ROUTING,
    listed,
    record,
)
from experiments.speed.common import (
    LASTING_RATE,
    reference_job,
    reference_table,
    side_by_side,
    timed,
)

ROOT, HORIZON = Path(__file__).parents[2], 2000
SPEED = "Speed, over the other commit's"
HEADLINE = ("reference", "paced", "auto", "agent, auto", "own pacing", "sweep with regret")


def jobs() -> dict[str, Callable[[], Callable[[], Any]]]:
    """For each name, a function that sets the job up."""
    import jax
    import jax.numpy as jnp

    import cbwk_jax as cb
    from cbwk_jax import oracles, policies

    @cb.component
    class LogPrices(policies.Pacing):
        step: float

        def init(self, problem: Any) -> Any:
            return jnp.zeros_like(problem.budgets)

        def prices(self, problem: Any, state: Any) -> Any:
            return jnp.expm1(state)

        def update(self, problem: Any, state: Any, seen: Any, decision: Any, feedback: Any) -> Any:
            target = seen.remaining / (problem.horizon - seen.round)
            return jnp.maximum(state + self.step * (feedback.cost - target), 0)

    @cb.component
    class Thompson(cb.types.Policy):
        """Its state is each arm's successes and failures, from a uniform prior."""

        def init(self, problem: Any, draws: Any) -> Any:
            return jnp.ones((2, problem.spec.n_arms))

        def decide(self, problem: Any, state: Any, seen: Any, draws: Any) -> Any:
            key = jax.random.key(draws.bits("thompson"))  # `draws.key` is not in every commit
            return cb.types.Decision(jax.random.beta(key, *state).argmax(), 0.0, jnp.zeros(1), 1.0)

        def update(self, problem: Any, state: Any, seen: Any, decision: Any, feedback: Any) -> Any:
            return state.at[:, decision.arm].add(jnp.stack([feedback.reward, 1 - feedback.reward]))

    def play(
        env: Any, policy: Any, n: int, budget: float = HORIZON, engine: str = "auto"
    ) -> Callable[[], Any]:
        job = partial(cb.run_trials, env, policy, HORIZON, [budget], n, engine=engine)
        return lambda: np.mean(np.asarray(job().reward))

    def table(n: int, policy: Any = None, engine: str = "auto", **shape: int) -> Callable[[], Any]:
        env, aupd = reference_job(**shape)
        return play(env, policy or aupd, n, HORIZON if shape else LASTING_RATE * HORIZON, engine)

    def linear(policy: Any, n: int, engine: str = "auto") -> Callable[[], Any]:
        return play(cb.envs.linear(null_arm=True, n_resources=2), policy, n, engine=engine)

    def thompson() -> Callable[[], Any]:
        means, noise = np.linspace(0.3, 0.7, 10)[None], ["bernoulli", 0]
        env = cb.envs.table(np.ones((1, 10, 1)), means, np.ones((1, 10, 1)), noise=noise)
        return play(env, Thompson(), 128)

    def embeddings(n: int) -> Callable[[], Any]:
        x, means = (z[:, :4] for z in reference_table(n_features=384))
        env = cb.envs.table(x[:, 0], means[..., 0], means[..., 1:], noise=0.1)
        return play(env, policies.paced(ridge), n)

    def products(d: int) -> Callable[[], Any]:
        arrays = map(np.random.RandomState(0).random_sample, [(500, d), (500, 7), (500, 7, 2)])
        return play(cb.envs.table(*arrays, noise=0.1, null_arm=True), policies.auto(), 32)

    def sweep() -> Callable[[], Any]:
        env, aupd = cb.envs.linear(null_arm=True, n_resources=2), {"aupd": policies.aupd(ridge)}
        job = (env, aupd, HORIZON, [45, 300, 600], 512)
        return lambda: cb.sweep(*job, progress=False).regret.mean().item()

    def agent(policy: Any) -> Callable[[], Any]:
        spec = cb.envs.linear(null_arm=True, n_resources=2).spec
        x = np.random.RandomState(0).dirichlet([0.3] * 8, (HORIZON, 10))
        own = cb.Agent(policy, spec, 1000 * HORIZON, 1000 * HORIZON)

        def requests() -> float:
            for features in x:
                own.learn(own.act(features).id, 0.5, [0.3, 0.2])
            return own.spent[0] / own.rounds

        return requests

    ridge, learners = oracles.ridge(), ("logistic", "neural", "boosted_trees", "regression_bounds")
    return {
        "reference": partial(table, 1024),
        "paced": partial(linear, policies.paced(ridge), 2048),
        "auto": partial(linear, policies.auto(), 512),
        "auto, reference": partial(table, 256, policies.auto()),
        "auto, 7 shared features": partial(products, 7),
        "auto, 8 shared features": partial(products, 8),
        "agent, aupd": partial(agent, policies.aupd(ridge)),
        "agent, auto": partial(agent, policies.auto()),
        "late feedback": lambda: play(
            cb.envs.delayed(cb.envs.linear(null_arm=True), reward=100, cost=50),
            policies.auto(),
            512,
        ),
        "own pacing": partial(linear, policies.compose(ridge, LogPrices(0.05)), 2048),
        "awkward sizes": partial(
            table, 2048, policies.lin_cbwk(ridge), n_arms=13, n_features=7, n_resources=3
        ),
        "sweep with regret": sweep,
        "200 arms": partial(table, 128, n_arms=200),
        "64 features": partial(table, 64, n_features=64),
        "128 features": partial(table, 32, n_features=128),
        "200 arms, 128 features": partial(table, 16, n_arms=200, n_features=128),
        "384 shared features": partial(embeddings, 16),
        "thompson": thompson,
        "reference, scan": partial(table, 512, engine="scan"),
        "paced, scan": partial(linear, policies.paced(ridge), 1024, "scan"),
        "boosted_trees, scan": partial(linear, policies.aupd(oracles.boosted_trees()), 32, "scan"),
        "one trial": partial(table, 1),
        "one trial, 128 features": partial(table, 1, n_features=128),
        "8 trials, 128 features": partial(table, 8, n_features=128),
        **{
            name: partial(linear, getattr(policies, name)(ridge), 1024)
            for name in (
                "pgd_adaptive",
                "square_cbwk",
                "lagrange_cbwlc",
                "mirror_descent",
                "uniform",
            )
        },
        **{
            n: partial(linear, policies.aupd(getattr(oracles, n)()), 1024)
            for n in ("arm_mean", "exact")
        },
        **{n: partial(linear, policies.aupd(getattr(oracles, n)()), 64) for n in learners},
        **{
            name: lambda name=name: play(getattr(cb.envs, name)(), policies.aupd(ridge), 512)
            for name in ("pricing", "deferral", "rideshare")
        },
    }


def serve() -> None:
    """Play each job that is named on the standard input, and answer with its time and result."""
    known, ready = jobs(), {}
    for name in map(str.strip, sys.stdin):
        ready[name] = ready.get(name) or known[name]()
        print(*timed(ready[name]), flush=True)


class Version:
    def __init__(self, source: Path) -> None:
        self.source = source

    def command(self, cache: str, *words: Any) -> dict[str, Any]:
        path = os.pathsep.join(map(str, (self.source, ROOT)))  # the latter for `experiments`
        variables = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": cache}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        return {"args": [sys.executable, *map(str, words)], "env": variables, "cwd": cache}

    def server(self, cache: str) -> subprocess.Popen[str]:
        command = self.command(cache, "-m", "experiments.speed.commits", "HEAD", "--serve")
        return subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def cold_and_warm(self, words: list[Any] | None) -> list[float]:
        """Seconds with the cache empty, then filled: of a command, or of the first call."""
        seconds = []
        with tempfile.TemporaryDirectory() as cache:
            for turn in range(2):
                if words:
                    command = self.command(cache, "-m", "cbwk_jax", *words, "--out", turn)
                    seconds.append(
                        timed(partial(subprocess.run, **command, check=True, capture_output=True))[
                            0
                        ]
                    )
                else:
                    with self.server(cache) as server:
                        seconds.append(ask(server, "reference")[0])
        return seconds


def ask(server: Any, name: str) -> list[float]:
    print(name, file=server.stdin, flush=True)
    return [float(word) for word in server.stdout.readline().split()]


def steady(versions: list[Version], names: list[str], repeats: int) -> pd.DataFrame:
    table = {}
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        servers = [stack.enter_context(version.server(cache)) for version in versions]
        for name in names:
            runs = side_by_side({server: partial(ask, server, name) for server in servers}, repeats)
            old, new = runs.values()
            table[name] = {
                "Seconds": f"{new['seconds']:.3f}",
                SPEED: f"{old['seconds'] / new['seconds']:.2f}",
                "Mean result, here and there": listed([new["result"][1], old["result"][1]]),
            }
    return pd.DataFrame(table).T


def waits(versions: list[Version], data: Path | None, repeats: int) -> pd.DataFrame:
    table, commands = {}, dict[str, Any]({"the first call of `run_trials`": None})
    if data:
        columns = "--context prompt --arm model --reward quality --costs cost_usd"
        settings = f"{columns} --features task prompt_chars --budgets 0.5 2 10".split()
        commands["`cbwk run` on the routing table"] = ["run", data.resolve() / ROUTING, *settings]
        commands["`cbwk paper`"] = ["paper", "--data", data.resolve() / MSLR]
    for name, words in commands.items():
        turns = [[version.cold_and_warm(words) for version in versions] for _ in range(repeats)]
        for cache, old, new in zip(("empty", "filled"), *np.median(turns, axis=0), strict=True):
            table[f"{name}, cache {cache}"] = {"Seconds": new, SPEED: old / new}
    return pd.DataFrame(table).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the one to compare with")
    parser.add_argument("--jobs", nargs="*", default=HEADLINE, help='names, or "all"')
    parser.add_argument("--waits", action="store_true", help="time new processes instead")
    parser.add_argument("--data", type=Path, help="with --waits, the folder of the data sets")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit, "cbwk_jax"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        versions = [Version(Path(earlier)), Version(ROOT)]
        if options.waits:
            return record("speed/waits", "Wait", waits(versions, options.data, options.repeats))
        if options.jobs == ["all"]:
            return record("speed/jobs", "Job", steady(versions, [*jobs()], options.repeats))
        print(steady(versions, options.jobs, options.repeats).to_string())


if __name__ == "__main__":
    main()
