"""Raising an error for a derivative that would otherwise be a misleading 0."""

from __future__ import annotations

from typing import Any

import jax

from cbwk_jax.core.checks import traced


@jax.custom_jvp
def _step_input(value: Any) -> Any:
    return value


@_step_input.defjvp
def _no_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "run_trials has no derivative in a policy's parameters or in the budgets. They act only "
        "through which arm is played and when a run stops, so each trial's reward is a step "
        "function of them, whose slope is 0. Compare values on the same draws, with grid or tune"
    )


def without_derivative(tree: Any) -> Any:
    """The same values, which raise TypeError under any kind of differentiation."""
    return jax.tree.map(lambda x: _step_input(x) if traced(x) else x, tree)
