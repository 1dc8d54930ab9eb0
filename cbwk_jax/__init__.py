"""Contextual bandits with knapsacks, simulated in JAX."""

from cbwk_jax import data, envs, invariants, oracles, plots, policies, types
from cbwk_jax.agent.agent import Agent
from cbwk_jax.agent.choices import Choice
from cbwk_jax.analysis.components import check_component
from cbwk_jax.analysis.growth import growth
from cbwk_jax.analysis.summaries import compare, summary
from cbwk_jax.benchmarks.fluid import fluid_prices, fluid_value, hindsight_value, slater_margin
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.constraints import at_least, at_most
from cbwk_jax.core.version import VERSION as __version__
from cbwk_jax.data.logs.log import Log, read_log
from cbwk_jax.engine.results import Curve, Rivals, Trace, Trials
from cbwk_jax.engine.stepping import Simulator, SimulatorState, simulator
from cbwk_jax.envs._rivals import Bidder
from cbwk_jax.offline.evaluation import evaluate
from cbwk_jax.runners.devices import use_all_cores
from cbwk_jax.runners.run_trials import run_trials
from cbwk_jax.sweeps.fitting import Fit, Tuned, tune
from cbwk_jax.sweeps.grids import grid
from cbwk_jax.sweeps.spaces import log_range, space
from cbwk_jax.sweeps.study import study
from cbwk_jax.sweeps.sweep import load, sweep
from cbwk_jax.types import component, static

__all__ = [
    "Agent",
    "Bidder",
    "Choice",
    "Curve",
    "Draws",
    "Fit",
    "Log",
    "Rivals",
    "Simulator",
    "SimulatorState",
    "Trace",
    "Trials",
    "Tuned",
    "__version__",
    "at_least",
    "at_most",
    "check_component",
    "compare",
    "component",
    "data",
    "envs",
    "evaluate",
    "fluid_prices",
    "fluid_value",
    "grid",
    "growth",
    "hindsight_value",
    "invariants",
    "load",
    "log_range",
    "oracles",
    "plots",
    "policies",
    "read_log",
    "run_trials",
    "simulator",
    "slater_margin",
    "space",
    "static",
    "study",
    "summary",
    "sweep",
    "tune",
    "types",
    "use_all_cores",
]
