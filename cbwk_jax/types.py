"""The protocols of environments, oracles and policies, and the objects that their methods pass.

Write a component for one trial; the engine batches it. Arrays that cover reward and costs together
have a *target* axis of length 1 + K: the reward first, then each of the K resources. `n_arms`
leaves out the null arm. `n_actions` counts it, and it is the last action.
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
