"""Generated data in the shape of real data, for running without a download."""

from __future__ import annotations

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.ranking.queries import RankingData

# The cumulative shares of MSLR's labels 0 to 3.
_LABEL_QUANTILES = (0.52, 0.84, 0.97, 0.99)


def ranking_stand_in(*, n_queries: int = 200, n_arms: int = 20, seed: int = 0) -> RankingData:
    """Made-up queries with MSLR's 136 features and its shares of labels. They are not MSLR."""
    shape = (checks.count("n_queries", n_queries), checks.count("n_arms", n_arms))
    random = np.random.RandomState(checks.word("seed", seed))
    signal = random.standard_normal((*shape, 136)).astype(np.float32)
    merit = signal[..., :4].sum(axis=2) / 2 + signal[..., 0] * (signal[..., 4] > 0)
    merit += 1.5 * random.standard_normal(shape)
    labels = np.digitize(merit, np.quantile(merit, _LABEL_QUANTILES))
    return RankingData(np.exp(signal), labels.astype(np.float32), np.arange(n_queries))


def routing_stand_in(*, n_prompts: int = 1000, seed: int = 0) -> pd.DataFrame:
    """A made-up table of prompts and four language models, for `envs.from_frame`.

    Its columns are prompt, task, prompt_chars, model, quality and cost_usd. No model was run.
    """
    n = checks.count("n_prompts", n_prompts)
    random = np.random.RandomState(checks.word("seed", seed))
    task, chars = random.randint(3, size=n), random.lognormal(5, 0.7, n).round()
    hardness = np.array([-1.0, 0.0, 1.5])[task] + random.normal(0, 0.7, n)
    models = {"tiny": (0.0, 3e-5), "small": (1.2, 5e-4), "large": (2.0, 3e-3), "huge": (3.2, 2e-2)}
    parts = [
        pd.DataFrame(
            {
                "prompt": np.arange(n),
                "task": np.array(["chat", "code", "proof"])[task],
                "prompt_chars": chars,
                "model": name,
                "quality": 1 / (1 + np.exp(hardness - skill)),
                "cost_usd": price * (chars / 150) ** 0.5 * random.lognormal(0, 0.3, n),
            }
        )
        for name, (skill, price) in models.items()
    ]
    return pd.concat(parts).sort_values("prompt", kind="stable", ignore_index=True)
