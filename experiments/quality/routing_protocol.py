"""`Agent(auto())` on ParetoBandit's routing protocol, from a cold start and on a hard budget."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    PROMPTS,
    parser_with_data,
    record,
    with_interval,
)

MODELS = ("llama-3.1-8b-instruct", "mistral-large-2512", "gemini-2.5-pro")
PUBLISHED = {8.3e-5: 0.813, 2.3e-4: 0.859, 6.6e-4: 0.898, 1.9e-3: 0.917}  # by dollars a request
N_ORDERS, TEST_SHARE = 20, 1.05  # the test part may spend so many times its share


def prompts(path: Path) -> tuple[np.ndarray, ...]:
    """The rows of `val` and `test`; 25 components fitted on `val`; and quality and cost."""
    frame = pd.read_parquet(path)
    val, test = (np.flatnonzero(frame.split == name) for name in ("val", "test"))
    embeddings = np.stack(frame.embedding)
    embeddings = embeddings - embeddings[val].mean(axis=0)
    features = embeddings @ np.linalg.svd(embeddings[val], full_matrices=False)[2][:25].T
    quality, costs = (frame[[f"{m}|{x}" for m in MODELS]].values for x in ("quality", "cost_usd"))
    return val, test, features, quality, costs


def play(agent: cb.Agent, rows: np.ndarray, table: tuple[np.ndarray, ...]) -> np.ndarray:
    """The mean quality and cost, and the share answered."""
    (features, quality, costs), found = table, np.zeros((len(rows), 3))
    for t, x in enumerate(rows):
        if (choice := agent.act(features[x])).arm is not None:
            found[t] = quality[x, choice.arm], costs[x, choice.arm], 1
            agent.learn(choice.id, *found[t, :2])
    return found.mean(axis=0)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    val, test, *table = prompts(options.data / PROMPTS)
    features, quality, costs = table
    env, horizon = cb.envs.table(features, quality, costs[..., None]), len(val) + len(test)
    agents = {
        "`Agent(auto())`": (cb.policies.auto(), True),
        "the same, with no greatest cost and no cap": (cb.policies.auto(), False),
        "the best mix, knowing the means": (cb.policies.best_mix(env), True),
    }
    results = {}
    for rate, published in PUBLISHED.items():
        column = results[f"{rate:.6f}".rstrip("0")] = {"the published router": published}
        for name, (policy, is_capped) in agents.items():
            random, budget, found = np.random.RandomState(options.seed), rate * horizon, []
            for order in range(N_ORDERS):
                greatest = costs.max(axis=0) if is_capped else None
                agent = cb.Agent(policy, env.spec, horizon, [budget], order, greatest_cost=greatest)
                play(agent, random.permutation(val), table)
                if is_capped:
                    cap = TEST_SHARE * rate * len(test)
                    agent.refill(min(*agent.remaining, cap), horizon=len(test))
                mean, cost, answered = play(agent, random.permutation(test), table)
                found.append([mean, answered, cost / rate, agent.spent[0] / budget])
            quality, answered, share, spent = np.transpose(found)
            column[name] = with_interval(quality, 4)
            if name.startswith("the same"):
                column["its scored part's spending, over its share"] = f"{share.mean():.2f}"
            if "mix" not in name:
                assert spent.max() <= 1, f"{name} overspends"
                column[name] += f" ({answered.mean():.2%} answered)" * bool(answered.min() < 1)
    record("agent/routing", "Mean quality, at dollars a request", pd.DataFrame(results), "{:.3f}")


if __name__ == "__main__":
    main()
