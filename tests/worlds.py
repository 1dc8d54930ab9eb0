"""Worlds that change, with a float64 player and a linear program that share no code with them."""

from dataclasses import dataclass, field

import numpy as np
from scipy import optimize, sparse

import cbwk_jax as cb
from tests.helpers import linear_arrays

T, X, A, K = 60, 70, 4, 2
NOISE = 0.1


@dataclass
class World:
    order: str = "random"
    by_round: bool = False
    starts: tuple = (0,)
    masked: bool = False
    reward_delay: object = 0
    cost_delay: object = 0
    null_arm: bool = False
    noise: float = NOISE
    rules: dict = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self):
        random, n = np.random.default_rng(self.seed), len(self.starts)
        self.features = linear_arrays(self.seed, X)[0]
        self.means = np.einsum("xad,pdm->pxam", self.features, random.uniform(size=(n, 3, 1 + K)))
        self.means[1:, ..., 0] *= 0.3
        self.masks = (random.uniform(size=(n, X, A)) < 0.55) | (not self.masked)
        self.weights = random.dirichlet(np.full(X, 0.05), T) if self.by_round else None
        self.phase = np.searchsorted(self.starts, np.arange(T), "right") - 1
        periods = self.rules.get("periods", 1)
        self.edges = [i * T // periods for i in range(periods + 1)]
        self.period = np.searchsorted(self.edges, np.arange(T), "right") - 1

    @property
    def env(self):
        tables = [
            cb.envs.table(
                self.features,
                means[..., 0],
                means[..., 1:],
                noise=self.noise,
                null_arm=self.null_arm,
                reward_range=(0, 1),
                cost_range=(0, 1),
                order=self.order,
                weights=self.weights,
                available=mask if self.masked else None,
            )
            for means, mask in zip(self.means, self.masks, strict=True)
        ]
        env = cb.envs.phases(tables, self.starts) if len(tables) > 1 else tables[0]
        return cb.envs.delayed(env, reward=self.reward_delay, cost=self.cost_delay)

    def luck(self, trial):
        """Each round's noise `[T, 1 + K]`, and the rounds in which its reward and costs arrive."""
        one = cb.Draws.for_trial(0, trial)
        draws = one.at(np.arange(T))
        noise = self.noise * np.stack([draws.normal(f"noise {m}") for m in range(1 + K)], 1)
        delays = {"reward": self.reward_delay, "cost": self.cost_delay}
        each = [
            np.ravel(given)[np.asarray(draws.integers(f"{part} delay", np.size(given)))]
            for part, given in delays.items()
        ]
        return noise.astype(float), *(np.arange(T) + delay for delay in each)

    def chances(self):
        """`[T, X]`."""
        if self.order == "given":
            return np.eye(T, X)
        return self.weights if self.by_round else np.full((T, X), 1 / X)


def ridge_estimates(x, heard, memory):
    """Means and widths from the examples in the order heard, each `(round, features, values)`."""
    d, kept = x.shape[1], 1 - 1 / memory if memory else 1
    gram, moments = np.eye(d), 0
    for t, features, values in heard:
        gram = kept * gram + np.outer(features, features)
        gram[t % d, t % d] += 1 - kept**d
        moments = kept * moments + np.outer(features, values)
    means = x @ np.linalg.solve(gram, moments) if heard else np.zeros((len(x), 1))
    return means, 0.3 * np.sqrt(np.einsum("ad,da->a", x, np.linalg.solve(gram, x.T)))[:, None]


def replay(world, budgets, trace, trial, memory=None):
    """AUPD with `ridge`, on the trace's contexts. It follows the trace's arm only in a near tie."""
    stop, carries = world.rules.get("stop", "strict"), world.rules.get("carry_over")
    periods, rate = len(world.edges) - 1, np.asarray(budgets) / T
    noise, reward_due, cost_due = world.luck(trial)
    gain, v = min(budgets) / np.asarray(budgets), rate.min() * np.sqrt(np.ceil(T / periods))
    queue, paid, seen, true = np.zeros(K), np.zeros(T, bool), *np.zeros((2, T, 1 + K))
    played, held = np.zeros((T, 3)), np.zeros((T, K))
    rows = {name: [] for name in ("action", "reward_estimate", "queue", "remaining")}
    for t, context in enumerate(trace.context):
        period = world.period[t]
        counted = (np.arange(T) < t) & (carries or world.period == period)
        limit = np.asarray(budgets) / periods * (period + 1 if carries else 1)
        if t in world.edges:
            is_open, debt = True, np.zeros(K)
        if stop == "paper" and (true[counted, 1:].sum(axis=0) >= limit).any():
            is_open = False

        def heard(due, part, t=t):
            sent = sorted(np.flatnonzero(due < t), key=lambda s: (due[s], -s))
            # Until the first one is due, a fixed delay hands over empty rounds.
            blanks = range(min(due[0], t)) if np.ptp(due - np.arange(T)) == 0 else []
            return [(s, np.zeros(3), 0 * seen[s, part]) for s in blanks] + [
                (s, played[s], seen[s, part]) for s in sent
            ]

        x, mask = world.features[context], world.masks[world.phase[t], context]
        upper = np.add(*ridge_estimates(x, heard(reward_due, slice(1)), memory))[:, 0].clip(0, 1)
        lower = np.subtract(*ridge_estimates(x, heard(cost_due, slice(1, None)), memory)).clip(0, 1)
        upper, lower = np.append(upper, 0), np.vstack([lower * np.ones(K), np.zeros(K)])
        scores = np.where(
            np.append(mask, world.null_arm), upper - lower @ (gain * queue / v), -np.inf
        )
        arm = scores.argmax()
        if trace.action[t] >= 0 and scores[trace.action[t]] > scores[arm] - 1e-4:
            arm = trace.action[t]
        known = np.where(((cost_due < t) | ~paid)[:, None], seen[:, 1:], held)
        rows["remaining"].append(limit - known[counted].sum(axis=0))

        mean = world.means[world.phase[t], context, arm] if arm < A else np.zeros(1 + K)
        outcome = mean + noise[t] * (arm < A)
        left = limit - seen[counted, 1:].sum(axis=0)
        if stop == "skip" and np.isfinite(scores[arm]) and (mean[1:] <= left + 1e-9).all():
            owed = np.where(left > 1e-9, outcome[1:], mean[1:]) + debt
            paid[t] = ((owed <= left) | (left <= 1e-9)).all()
            outcome[1:] = seen[t, 1:] = np.minimum(owed, left)
            debt = owed - outcome[1:]
        elif stop != "skip" and is_open and np.isfinite(scores[arm]):
            is_open = paid[t] = stop != "strict" or (outcome[1:] <= left).all()
        if paid[t]:
            seen[t], true[t], held[t] = outcome, mean, lower[arm]
            played[t] = x[arm] if arm < A else 0
            queue = np.maximum(queue + gain * (lower[arm] - rate), 0)
        rows["action"].append(arm if paid[t] else -1)
        rows["reward_estimate"].append(upper[arm] * paid[t])
        rows["queue"].append(queue)
    return {name: np.array(values) for name, values in rows.items()} | {
        "cost_estimate": held,
        "cost_seen": seen[:, 1:],
        "reward_mean": true[:, 0],
    }


def highs_value(world, budgets, chances):
    """Over π(t, x, a) and the chance f(t) of playing round t, which only falls within a period."""
    t, x = np.nonzero(chances)
    means, masks, n = world.means[world.phase[t], x], world.masks[world.phase[t], x], len(t)
    passes = ~masks.any(axis=1) | world.null_arm | (world.rules.get("stop") == "skip")
    means = np.pad(chances[t, x, None, None] * means, ((0, 0), (0, 1), (0, 0))).reshape(-1, 1 + K)
    periods, own = len(world.edges) - 1, world.period[t].repeat(A + 1)
    carries = world.rules.get("carry_over", False)
    counted = [own <= i if carries else own == i for i in range(periods)]
    spending = np.vstack([means[:, 1:].T * each for each in counted])
    limits = np.outer(np.arange(1, periods + 1) ** carries, budgets).ravel() / periods
    falls = (np.eye(T, k=1) - np.eye(T))[np.flatnonzero(np.diff(world.period) == 0)]
    solved = optimize.linprog(
        np.append(-means[:, 0], np.zeros(T)),
        A_ub=sparse.block_diag([spending, falls]),
        b_ub=np.append(limits, np.zeros(len(falls))),
        A_eq=sparse.hstack([sparse.kron(sparse.eye(n), np.ones(A + 1)), -np.eye(T)[t]]),
        b_eq=np.zeros(n),
        bounds=[(0, top) for top in [*np.column_stack([masks, passes]).ravel() * 1, *[1] * T]],
    )
    assert solved.status == 0
    return -solved.fun
