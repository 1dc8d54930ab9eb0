"""What crosses a boundary in a round, and the three protocols.

Component code is written for one trial; the engine batches it. Arrays that cover reward
and costs together have a *target* axis of length 1 + K: reward first, then each resource.
`n_arms` leaves out the null arm, and `n_actions` counts it, as the last.
"""

from cbwk_jax.core.component import State, component, static
from cbwk_jax.core.protocols.auction import Auction
from cbwk_jax.core.protocols.constraints import Constraint, Constraints
from cbwk_jax.core.protocols.delays import Delay, Delays
from cbwk_jax.core.protocols.environment import Demand, Environment, EnvironmentWrapper
from cbwk_jax.core.protocols.messages import (
    Budget,
    Decision,
    EarlyFeedback,
    Estimate,
    Feedback,
    Observation,
    QueueLaw,
    Refusal,
    Sample,
)
from cbwk_jax.core.protocols.oracle import Oracle, OracleWrapper
from cbwk_jax.core.protocols.policy import Policy, PolicyWrapper
from cbwk_jax.core.protocols.scaling import Scaling
from cbwk_jax.core.protocols.specs import Problem, Spec, Task, span

__all__ = [
    "Auction",
    "Budget",
    "Constraint",
    "Constraints",
    "Decision",
    "Delay",
    "Delays",
    "Demand",
    "EarlyFeedback",
    "Environment",
    "EnvironmentWrapper",
    "Estimate",
    "Feedback",
    "Observation",
    "Oracle",
    "OracleWrapper",
    "Policy",
    "PolicyWrapper",
    "Problem",
    "QueueLaw",
    "Refusal",
    "Sample",
    "Scaling",
    "Spec",
    "State",
    "Task",
    "component",
    "span",
    "static",
]
