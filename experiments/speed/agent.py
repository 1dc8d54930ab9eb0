"""One `act` and `learn`, beside bandit libraries called from Python; and memory over many.

It starts its own PostgreSQL and PgBouncer, as the tests do, so both must be installed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
import psutil

import cbwk_jax as cb
from experiments.recording import (
    listed,
    record,
)
from experiments.speed.common import BETA, REG, reference_table, side_by_side, timed
from tests import postgres

Job = Callable[[], float]


def shared_table(n_arms: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.RandomState(0)
    features = random.dirichlet([0.3] * n_features, 1000)
    means = np.einsum("xd,dam->xam", features, random.uniform(size=(n_features, n_arms, 2)))
    return features.astype(np.float32), means.astype(np.float32)


def new_agent(policy: Any, features: np.ndarray, means: np.ndarray, **options: Any) -> cb.Agent:
    spec, horizon = cb.envs.table(features, means[..., 0], means[..., 1:]).spec, 10**6
    return cb.Agent(policy, spec, horizon, 0.6 * horizon, **options)


def ours(policy: Any, features: np.ndarray, means: np.ndarray, **options: Any) -> Job:
    agent, outcomes = new_agent(policy, features, means, **options), means.tolist()

    def play() -> float:
        total = 0.0
        for x, own in zip(features, outcomes, strict=True):
            choice = agent.act(x)
            reward, *cost = own[choice.arm]
            agent.learn(choice.id, reward, cost)
            total += reward
        return total / len(features)

    return play


def vowpal_wabbit(features: np.ndarray, means: np.ndarray) -> Job:
    """ε-greedy. A shared context takes its fastest mode, which has no features for each arm."""
    import vowpalwabbit

    is_shared, rewards, arms = features.ndim == 2, means[..., 0].tolist(), range(means.shape[1])
    mode = f"--cb_explore {len(arms)} --cb_force_legacy" if is_shared else "--cb_explore_adf"
    learner, draws = vowpalwabbit.Workspace(f"{mode} --epsilon 0.05 --quiet"), Random(0)
    line = "| " + " ".join(f"{j}:%.5f" for j in range(features.shape[-1]))

    def play() -> float:
        total = 0.0
        for x, own in zip(features, rewards, strict=True):
            lines = line % (*x.tolist(),) if is_shared else [line % (*y,) for y in x.tolist()]
            chances = learner.predict(lines)
            (arm,) = draws.choices(arms, chances)
            label = f"{arm + 1 if is_shared else 0}:{-own[arm]}:{chances[arm]} "
            if is_shared:
                learner.learn(label + lines)
            else:
                learner.learn([*lines[:arm], label + lines[arm], *lines[arm + 1 :]])
            total += own[arm]
        return total / len(features)

    return play


def mabwiser(features: np.ndarray, means: np.ndarray) -> Job:
    """LinUCB. It has no features per arm, so there one model scores each arm's row."""
    from mabwiser.mab import MAB, LearningPolicy

    is_shared = features.ndim == 2
    arms = list(range(means.shape[1] if is_shared else 1))
    learner = MAB(arms, LearningPolicy.LinUCB(alpha=BETA, l2_lambda=REG))
    learner.fit([0], [0.0], np.zeros((1, features.shape[-1])))

    def play() -> float:
        total = 0.0
        for x, own in zip(features, means[..., 0], strict=True):
            if is_shared:
                arm = learner.predict(x[None])
                learner.partial_fit([arm], [own[arm]], x[None])
            else:
                arm = np.argmax([row[0] for row in learner.predict_expectations(x)])
                learner.partial_fit([0], [own[arm]], x[arm][None])
            total += own[arm]
        return total / len(features)

    return play


def together(job: Job, n_requests: int) -> float:
    """The requests a second of four forked workers, each of which plays the job once."""
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=job) for _ in range(4)]
    seconds = timed(lambda: [[x.start() for x in workers], [x.join() for x in workers]])[0]
    assert not any(worker.exitcode for worker in workers)
    return 4 * n_requests / seconds


def speed(repeats: int, folder: Path, servers: dict[str, str]) -> None:
    tables = {
        "20 arms with 16 features each": reference_table(),
        "4 arms that share 10 features": shared_table(4, 10),
        "3 arms that share 25 features": shared_table(3, 25),
    }
    times: dict[str, dict[str, float]] = {}
    for i, (name, table) in enumerate(tables.items()):
        jobs = {
            "`aupd`": ours(cb.policies.aupd(cb.oracles.ridge()), *table),
            "`auto`": ours(cb.policies.auto(), *table),
            "Vowpal Wabbit": vowpal_wabbit(*table),
            "MABWiser": mabwiser(*table),
        }
        for full_sync, own in [(True, "synced"), (False, "unsynced")]:
            places: dict[str, Any] = {
                "with a log": {"log": folder / f"{i}-{own}.jsonl"},
                "on SQLite": {"store": folder / f"{i}-{own}.db"},
                **{f"on {x}": {"store": url, "name": own} for x, url in servers.items() if not i},
            }
            for where, place in places.items():
                jobs[f"`auto` {where}" + ", `full_sync=False`" * (not full_sync)] = ours(
                    cb.policies.auto(), *table, full_sync=full_sync, **place
                )
        found = side_by_side(jobs, repeats)
        times[name] = {peer: 1e6 * x["seconds"] / len(table[0]) for peer, x in found.items()}
        if not i:
            stores = {peer: job for peer, job in jobs.items() if " on " in peer}
            rates = {peer: together(job, len(table[0])) for peer, job in stores.items()}
    record("agent/time", "Microseconds", pd.DataFrame(times), "{:,.0f}")
    record("agent/workers", "Four workers", pd.DataFrame({"Requests a second": rates}), "{:,.0f}")


def memory(store: Any) -> dict[str, str]:
    """After 200,000 requests and after a million. A tenth of the outcomes never come."""
    features, means = shared_table(4, 10)
    agent = new_agent(cb.policies.auto(), features, means, store=store, full_sync=False)
    times, found = np.zeros(10**5), []
    for t in range(1, 10**6 + 1):
        start, choice = time.perf_counter(), agent.act(features[t % 1000])
        if t % 10 and choice.arm is not None:
            agent.learn(choice.id, *means[t % 1000, choice.arm].tolist())
        times[t % len(times)] = time.perf_counter() - start
        if t in (2 * 10**5, 10**6):
            used = psutil.Process().memory_info().rss
            found.append([used / 2**20, 1e6 * times.mean(), 1e3 * times.max()])
    names = "Memory, MB", "Mean time, µs", "Longest wait, ms"
    row = {k: listed(x, "{:.0f}") for k, x in zip(names, np.transpose(found), strict=True)}
    if store:
        policies = cb.policies.auto(), cb.policies.paced(cb.oracles.ridge())
        seconds = [timed(partial(cb.Agent.open, store, policy))[0] for policy in policies]
        row["Seconds to open, with the same policy and with a new one"] = listed(seconds)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="play a million requests instead")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "choices are expiring|os.fork")
    with tempfile.TemporaryDirectory() as folder:
        if options.memory:
            stores = {"without a store": None, "on SQLite": Path(folder, "a.db")}
            return record("agent/memory", "`auto`", {k: memory(x) for k, x in stores.items()})
        with postgres.running() as server, postgres.pooling(server) as port:
            pooled = f"{server.database()}&port={port}"
            servers = {"PostgreSQL": server.database(), "PostgreSQL behind PgBouncer": pooled}
            speed(options.repeats, Path(folder), servers)


if __name__ == "__main__":
    main()
