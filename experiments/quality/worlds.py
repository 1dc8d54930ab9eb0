"""`auto` when a model fails and when feedback is late; and the time that each change takes."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from experiments.quality.auto_checks import arms, shown
from experiments.speed.common import LASTING_RATE, NOISE, machine, reference_table, side_by_side
from experiments.quality.leaderboard_cells import routing
from experiments.quality.routing_protocol import prompts

import cbwk_jax as cb

DOLLARS, PHASE, FAILED_QUALITY, N_ORDERS = 3e-4, 608, 0.75, 20


def failing_model(path: Path, seed: int) -> None:
    """Learn through `val`; then test prompts, others while Mistral fails, and the first again."""
    val, test, features, quality, costs = prompts(path)
    failed = np.where(np.arange(3) == 1, FAILED_QUALITY, quality)
    random, horizon, found = np.random.RandomState(seed), len(val) + 3 * PHASE, {}
    for order in range(N_ORDERS):
        first, second = random.permutation(test).reshape(3, PHASE)[:2]
        rows = np.concatenate([random.permutation(val), first, second, first])
        well, ill = (
            cb.envs.table(features[rows], x[rows], costs[rows, :, None], order="given")
            for x in (quality, failed)
        )
        env = cb.envs.phases([well, ill, well], [0, len(val) + PHASE, len(val) + 2 * PHASE])
        policies = {f"auto, memory {m}": cb.policies.auto(memory=m) for m in (None, 1000, 300, 100)}
        policies |= {
            "best mix (knows the means)": cb.policies.best_mix(env),
            "Llama": cb.policies.fixed(0),
        }
        for name, policy in policies.items():
            run = cb.run_trials(env, policy, horizon, [DOLLARS * horizon], 1, order, trace=True)
            phases = np.asarray(run.trace.reward_mean)[0, 0, len(val) :].reshape(3, -1).mean(axis=1)
            spent = np.asarray(run.trace.cost_seen)[0, 0, len(val) :].mean() / DOLLARS
            row = [*phases, phases.mean(), spent, run.rounds.item() / horizon]
            found.setdefault(name, []).append(row)
    print("before, during, after, all three, their spending over their share, answered")
    for name, rows in found.items():
        print(name, *map(shown, np.transpose(rows)), sep="; ")


def late_feedback(path: Path, n: int, seed: int) -> None:
    horizon, coins = 5000, partial(arms, [0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli")
    generated = [horizon**0.5, 0.1 * horizon, 0.3 * horizon]
    problems = {
        "3 Bernoulli arms": (coins(null_arm=True), generated),
        "3 Bernoulli arms, no null arm": (coins(), generated),
        "linear": (cb.envs.linear(null_arm=True, seed=seed), generated),
        "linear, no null arm": (cb.envs.linear(seed=seed), generated),
        "routing": (routing(path), [0.5, 2, 10]),
    }
    print("regret in % of the fluid value, and rounds played: at once, rewards late, both late")
    for name, (env, budgets) in problems.items():
        job = horizon, budgets, n, seed
        value, columns = np.asarray(cb.fluid_value(env, *job)).mean(axis=1), []
        for reward, cost in [(0, 0), (100, 0), (100, 100)]:
            late = cb.envs.delayed(env, reward=reward, cost=cost)
            run = cb.run_trials(late, cb.policies.auto(), *job)
            regrets = 100 * (1 - np.asarray(run.reward).mean(axis=1) / value)
            columns.append(map("{:.1f} ({:.0f})".format, regrets, run.rounds.mean(axis=1)))
        mix = np.asarray(cb.run_trials(env, cb.policies.best_mix(env), *job).reward).mean(axis=1)
        for budget, fixed, *cells in zip(budgets, 100 * (1 - mix / value), *columns, strict=True):
            print(
                f"{name}, B = {budget:.3g}",
                *cells,
                f"best mix (knows the means) {fixed:.1f}",
                sep="; ",
                flush=True,
            )


def speed(repeats: int, engine: str) -> None:
    """The reference job, with its rows twice over so that an order lasts the horizon."""
    horizon, random = 2000, np.random.RandomState(0)
    features, means = (np.concatenate([x, x]) for x in reference_table())

    def table(means: np.ndarray = means, **options: Any) -> Any:
        options |= {"noise": NOISE, "reward_range": (0, 1), "cost_range": (0, 1)}
        return cb.envs.table(features, means[..., 0], means[..., 1:], **options)

    def job(env: Any, memory: int | None = None, **rules: Any) -> Any:
        policy = cb.policies.aupd(
            cb.oracles.ridge(memory=memory, units="raw", prior=0), units="raw"
        )
        run = partial(cb.run_trials, env, policy, horizon, [LASTING_RATE * horizon], 1024)
        return lambda: np.asarray(run(engine=engine, **rules).rounds).mean()

    plain, late = table(), partial(cb.envs.delayed, table())
    jobs = {
        "plain": job(plain),
        "given order": job(table(order="given")),
        "shuffled": job(table(order="shuffled")),
        "demand by round": job(table(weights=random.uniform(size=(horizon, len(means))))),
        "phases": job(cb.envs.phases([plain, table(0.9 * means)], [0, horizon // 2])),
        "memory": job(plain, memory=300),
        "available arms": job(table(available=random.uniform(size=means.shape[:2]) < 0.8)),
        "both late": job(late(reward=100, cost=100)),
        "rewards late": job(late(reward=100)),
        "rewards late at random": job(late(reward=range(201))),
        "both late at random": job(late(reward=range(201), cost=range(201))),
        "skip": job(plain, stop="skip"),
        "periods": job(plain, periods=7),
        "carry-over": job(plain, periods=7, carry_over=True),
    }
    print(machine())
    for name, found in (timings := side_by_side(jobs, repeats)).items():
        ratio = found["seconds"] / timings["plain"]["seconds"]
        print(f"{name}: {ratio:.2f} times as long, {found['result']:.0f} rounds paid")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("failure", "delay", "speed"))
    parser.add_argument("--data", type=Path, help="the folder of the two routing files")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--engine", default="auto")
    options = parser.parse_args()
    if options.part == "speed":
        speed(options.repeats, options.engine)
    elif options.data is None:
        parser.error(f"{options.part} needs --data")
    elif options.part == "failure":
        failing_model(options.data / "llm-routing-prompts.parquet", options.seed)
    else:
        late_feedback(options.data / "llm-routing.csv", options.trials, options.seed)


if __name__ == "__main__":
    main()
