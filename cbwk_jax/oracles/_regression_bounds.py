"""Bounds for any function class that can be fitted by weighted least squares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._least_squares import LeastSquares, Regressor
from cbwk_jax.oracles._prior import with_prior
from cbwk_jax.oracles._rescaled import rescaled
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, State, Task, component, static

_LOG_WEIGHTS = (-25.0, 25.0)
_BISECTIONS = 24


class FunctionClass(ABC):
    """Models of one target, with an exact weighted least-squares fit."""

    @abstractmethod
    def init(self, n_features: int) -> State:
        """The state before any data, as any pytree whose shapes and dtypes then stay fixed."""

    @abstractmethod
    def add(self, state: State, x: Array, y: Array, weight: Array) -> State:
        """The state after one real example: `x` is `[d]`, `y` a number, and `weight` 0 or 1."""

    @abstractmethod
    def fit_with(self, state: State, x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Fit the real examples together with one invented example.

        Args:
            state: The latest.
            x: `[d]`.
            y: One number, which may lie far outside the range.
            weight: One positive number, of any size.

        Returns:
            Two numbers: the prediction at `x`, and the rise in squared loss on the real examples.
        """

    def furthest(self, state: State, x: Array, target: Array, allowance: Array) -> Array:
        """The prediction at `x` furthest towards `target`, within a rise in loss of `allowance`.

        It bisects on the weight of an invented example (x, target). That is exact for a convex
        class, and can fall short for another.
        """

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            light, heavy = bracket
            middle = (light + heavy) / 2
            within = self.fit_with(state, x, target, jnp.exp(middle))[1] <= allowance
            return jnp.where(within, middle, light), jnp.where(within, heavy, middle)

        light, _ = lax.fori_loop(0, _BISECTIONS, halve, tuple(jnp.array(_LOG_WEIGHTS)))
        return self.fit_with(state, x, target, jnp.exp(light))[0]


@component
class LinearClass(FunctionClass):
    reg: Array

    def init(self, n_features: int) -> LeastSquares:
        return LeastSquares.prior(n_features, 1, self.reg)

    def add(self, state: LeastSquares, x: Array, y: Array, weight: Array) -> LeastSquares:
        return state.absorb(weight * x, weight * y[None])

    def fit_with(
        self, state: LeastSquares, x: Array, y: Array, weight: Array
    ) -> tuple[Array, Array]:
        mean, variance = state.means(x[None])[0, 0], state.norms(x[None])[0] ** 2
        pull = weight * (y - mean) / (1 + weight * variance)  # θ moves by pull · V⁻¹x
        return mean + pull * variance, pull**2 * variance


@component
class FiniteClass(FunctionClass):
    """The state is each candidate's squared loss, less the least."""

    candidates: Any
    model: Callable[[Any, Array], Array] = static()

    def _predictions(self, x: Array) -> Array:
        return jax.vmap(self.model, (0, None))(self.candidates, x)

    def init(self, n_features: int) -> Array:
        return jnp.zeros(len(jax.tree.leaves(self.candidates)[0]))

    def add(self, state: Array, x: Array, y: Array, weight: Array) -> Array:
        losses = state + weight * (self._predictions(x) - y) ** 2
        return losses - losses.min()

    def fit_with(self, state: Array, x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        predictions = self._predictions(x)
        best = (state + weight * (predictions - y) ** 2).argmin()
        return predictions[best], state[best]

    def furthest(self, state: Array, x: Array, target: Array, allowance: Array) -> Array:
        """A finite class is not convex, so search all candidates instead of bisecting."""
        predictions = self._predictions(x)
        side = jnp.sign(target - predictions[state.argmin()])
        return side * jnp.where(state <= allowance, side * predictions, -jnp.inf).max()


@component
class RegressionBounds(Regressor):
    name = "regression_bounds"

    functions: FunctionClass
    beta: Array

    def init(self, task: Task, draws: Draws) -> State:
        return jax.vmap(lambda _: self.functions.init(task.n_features))(task.ranges)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        def one(state: State, limits: Array, scale: Array, x: Array) -> Estimate:
            allowance = (self.beta * scale) ** 2
            span = jnp.maximum(limits[1] - limits[0], scale)
            mean = self.functions.fit_with(state, x, limits[0], jnp.zeros(()))[0]
            lower = self.functions.furthest(state, x, limits[0] - span, allowance)
            upper = self.functions.furthest(state, x, limits[1] + span, allowance)
            return Estimate(*(jnp.clip(value, *limits) for value in (mean, lower, upper)))

        every_arm = jax.vmap(one, (None, None, None, 0))
        return jax.vmap(every_arm, (0, 0, 0, None))(
            state, task.ranges, task.scales, observation.features
        )

    def update(self, task: Task, state: State, sample: Sample) -> State:
        add = jax.vmap(self.functions.add, (0, None, 0, None))
        return add(state, sample.features, sample.values, sample.weight)


@factory
def linear_class(*, reg: float = 1.0) -> FunctionClass:
    """θ·x, with reg ‖θ‖² counted in the loss."""
    return LinearClass(checks.number("reg", reg, above=0))


@factory
def finite_class(model: Callable[[Any, Array], Array], candidates: Any) -> FunctionClass:
    """`model(parameters, x)` for each of a list of parameters, with no further structure.

    Args:
        model: Gives one number for one arm's features `[d]`.
        candidates: An array, or a dict or tuple of arrays, with a row for each candidate.
    """
    stacked = jax.tree.map(
        lambda rows: checks.array("candidates", rows),
        candidates,
        is_leaf=lambda x: isinstance(x, list),
    )
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(stacked)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(f"candidates must all have one number of rows, got {sorted(lengths)}")
    return FiniteClass(stacked, model)


@factory
def regression_bounds(
    functions: FunctionClass | None = None,
    *,
    beta: float = 0.3,
    prior: Any = None,
    units: str = "ranges",
) -> Oracle:
    """The extreme predictions among models with squared loss within (beta · scale)² of the best.

    This follows Foster et al. 2018. With `linear_class`, `prior=0` and raw units, it equals `ridge`
    with the same options.

    Args:
        functions: `linear_class()` by default, `finite_class(...)`, or your own `FunctionClass`.
        beta: The root of the allowed rise in loss, as a share of each target's scale.
        prior: As in `arm_mean`.
        units: As in `ridge`, for `linear_class`. A model of your own gets the features as given.
    """
    functions = linear_class() if functions is None else functions
    checks.kind("functions", functions, FunctionClass, "oracles.linear_class()")
    oracle = RegressionBounds(functions, checks.number("beta", beta, at_least=0))
    scaled = rescaled(oracle, units)
    return with_prior(scaled if isinstance(functions, LinearClass) else oracle, prior)
