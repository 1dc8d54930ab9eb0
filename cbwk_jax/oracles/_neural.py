"""A network trained by optax, with ridge regression on its last hidden layer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._history import History, Refitting, checked_schedule, fold_chunks
from cbwk_jax.oracles._least_squares import LeastSquares
from cbwk_jax.oracles._prior import with_prior
from cbwk_jax.oracles._rescaled import rescaled
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component, static

if TYPE_CHECKING:
    import optax

Layers = list[tuple[Array, Array]]


def last_hidden(layers: Layers, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.gelu(x @ weights + bias)
    return x


def embed(layers: Layers, x: Array) -> Array:
    """The last hidden layer and a constant, as features `[rows, hidden + 1]` for the ridge head."""
    return jnp.pad(last_hidden(layers, x), ((0, 0), (0, 1)), constant_values=1.0)


def squared_error(layers: Layers, x: Array, y: Array, weights: Array) -> Array:
    errors = last_hidden(layers, x) @ layers[-1][0] + layers[-1][1] - y
    return ((weights[:, None] * errors) ** 2).mean()


@component
class Network:
    history: History
    layers: Layers
    optimiser_state: Any
    head: LeastSquares
    draws: Draws


@component
class Neural(Refitting):
    name = "neural"

    beta: Array
    reg: Array
    learning_rate: Array
    optimiser: Any = static()
    hidden: tuple[int, ...] = static()
    steps: int = static()
    batch_size: int = static()

    def _optimiser(self) -> optax.GradientTransformation:
        import optax

        return self.optimiser or optax.adam(self.learning_rate)

    def init(self, task: Task, draws: Draws) -> Network:
        sizes = itertools.pairwise((task.n_features, *self.hidden, task.n_targets))
        layers = [
            (draws.normal(f"layer {i}", (n_in, n_out)) / n_in**0.5, jnp.zeros(n_out))
            for i, (n_in, n_out) in enumerate(sizes)
        ]
        return Network(
            History.empty(task, self.refit_rounds(task.horizon)),
            layers,
            self._optimiser().init(layers),
            LeastSquares.prior(self.hidden[-1] + 1, task.n_targets, self.reg),
            draws,
        )

    def predict(self, task: Task, state: Network, observation: Observation) -> Estimate:
        features = embed(state.layers, observation.features)
        return state.head.estimate(features, self.beta * task.scales, task.ranges)

    def update(self, task: Task, state: Network, sample: Sample) -> Network:
        features = sample.weight * embed(state.layers, sample.features[None])[0]
        head = state.head.absorb(features, sample.weight * sample.values)
        history = state.history.add(sample, self.refit_rounds(task.horizon))
        return replace(state, history=history, head=head)

    def refit(self, task: Task, state: Network, rounds: Array) -> Network:
        history = state.history
        shares = (history.values - task.usual_ranges[:, 0]) / task.scales
        places = state.draws.at(rounds).uniform("minibatches", (self.steps, self.batch_size))

        def descend(carry: tuple[Layers, Any], rows: Array) -> tuple[tuple[Layers, Any], None]:
            layers, optimiser_state = carry
            batch = (take(x, rows) for x in (history.features, shares, history.weights))
            slope = jax.grad(squared_error)(layers, *batch)
            moves, optimiser_state = self._optimiser().update(slope, optimiser_state, layers)
            return (jax.tree.map(jnp.add, layers, moves), optimiser_state), None

        start = (state.layers, state.optimiser_state)
        (layers, optimiser_state), _ = lax.scan(descend, start, history.filled_rows(places))

        def add(sums: tuple[Array, Array], chunk: History) -> tuple[Array, Array]:
            x = chunk.weights[:, None] * embed(layers, chunk.features)
            return sums[0] + x.T @ x, sums[1] + (chunk.weights * chunk.values.T) @ x

        empty = (self.reg * jnp.eye(self.hidden[-1] + 1), jnp.zeros_like(state.head.coefficients))
        head = LeastSquares.from_moments(*fold_chunks(add, empty, history, rounds))
        return replace(state, layers=layers, optimiser_state=optimiser_state, head=head)


@factory
def neural(
    *,
    hidden: Sequence[int] = (32, 32),
    beta: float = 0.3,
    reg: float = 1.0,
    learning_rate: float = 0.01,
    optimiser: optax.GradientTransformation | None = None,
    steps: int = 100,
    batch_size: int = 32,
    first_refit: int = 32,
    growth: float = 1.5,
    prior: Any = None,
    units: str = "ranges",
) -> Oracle:
    """A network learns features; `ridge` on its last hidden layer gives the means and the widths.

    The ridge head learns in every round. At each refit, training resumes from the last weights.

    Args:
        hidden: The size of each hidden layer.
        beta: As in `ridge`, and so is `reg`.
        learning_rate: For the default optimiser, Adam.
        optimiser: Any optax optimiser that needs only gradients. Each new object compiles anew.
        steps: Gradient steps per refit.
        batch_size: Examples per step.
        first_refit: The number of rounds before the first training.
        growth: Train again whenever the rounds have grown by this factor.
        prior: As in `arm_mean`.
        units: As in `ridge`.
    """
    if not isinstance(hidden, Sequence) or not hidden:
        raise ValueError(f"hidden must list the layers' sizes, like (32, 32), got {hidden!r}")
    if optimiser is not None and not hasattr(optimiser, "update"):
        raise TypeError(f"optimiser must be like optax.adam(0.01), got {optimiser!r}")
    oracle = Neural(
        *checked_schedule(first_refit, growth),
        checks.number("beta", beta, at_least=0),
        checks.number("reg", reg, above=0),
        checks.number("learning_rate", learning_rate, above=0),
        optimiser,
        tuple(checks.count("hidden", size) for size in hidden),
        checks.count("steps", steps),
        checks.count("batch_size", batch_size),
    )
    return with_prior(rescaled(oracle, units), prior)
