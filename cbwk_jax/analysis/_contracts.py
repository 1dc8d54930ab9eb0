"""What each protocol's methods must return, and a copy of a part that checks its own results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.oracles import FunctionClass
from cbwk_jax.policies import Pacing, Selection
from cbwk_jax.types import Decision, Environment, Estimate, Oracle, Policy, Spec, component

Contract = Callable[[Any, tuple[Any, ...]], None]  # takes a method's result and its arguments


class ContractError(ValueError):
    """A method broke its contract."""


class _LocatedError(ContractError):
    """A `ContractError` whose message begins with the method's name."""


def _holds(demand: str, assertion: str, *arguments: Any) -> None:
    """Apply one of chex's assertions, and put the `demand` before its message."""
    import chex

    try:
        getattr(chex, assertion)(*arguments)
    except AssertionError as error:
        raise ContractError(f"{demand}. {' '.join(str(error).split())}") from None


def _shaped(value: Any, expected: dict[str, int], what: str = "its result") -> None:
    if value is None or not jax.tree_util.all_leaves([value]):
        raise ContractError(f"{what} must be an array, got {type(value).__name__}")
    meaning = f"have the shape [{', '.join(expected)}]" if expected else "be one number"
    _holds(f"{what} must {meaning}", "assert_shape", jnp.asarray(value), tuple(expected.values()))


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ContractError(
            f"its result must be of type {kind.__name__}, got {type(value).__name__}"
        )
    return value


def _pair(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ContractError(f"its result must be a pair, got {type(value).__name__}")
    return value[0], value[1]


def _anything(result: Any, args: Any) -> None:
    """Any pytree will do."""


def _like_state(position: int) -> Contract:
    def check(new: Any, args: tuple[Any, ...]) -> None:
        old = args[position]
        _holds(
            "its result must be a state like the last", "assert_trees_all_equal_structs", old, new
        )
        old, new = jax.tree.map(jnp.asarray, (old, new))
        _holds("the state must keep its shapes", "assert_trees_all_equal_shapes", old, new)
        # As in a scan, a plain number may take on any type.
        new = jax.tree.map(
            lambda a, b: a if jax.typeof(a).weak_type or jax.typeof(b).weak_type else b, old, new
        )
        _holds("the state must keep its dtypes", "assert_trees_all_equal_dtypes", old, new)

    return check


def _arm(arm: Any, spec: Spec) -> None:
    _shaped(arm, {}, "its arm")
    if not checks.traced(arm) and np.asarray(arm).item() not in range(spec.n_actions):
        raise ContractError(
            f"its arm must be a whole number from 0 to {spec.n_actions - 1}, got {arm}"
        )


def contracts(spec: Spec) -> dict[type, dict[str, Contract]]:
    arms, actions = {"arms": spec.n_arms}, {"actions": spec.n_actions}
    resources, targets = {"resources": spec.n_resources}, {"targets": 1 + spec.n_resources}

    def array(shape: dict[str, int]) -> Contract:
        return lambda result, _: _shaped(result, shape)

    def estimate(result: Any, args: Any) -> None:
        shape = {"targets": args[0].n_targets, "arms": args[0].n_arms}
        for name, value in vars(_typed(result, Estimate)).items():
            if value is not None or name in ("mean", "lower", "upper"):
                _shaped(value, shape, f"its {name}")

    def decision(result: Any, _: Any) -> None:
        _arm(_typed(result, Decision).arm, spec)
        for name, shape in {
            "reward_estimate": {},
            "cost_estimate": resources,
            "probability": {},
        }.items():
            _shaped(getattr(result, name), shape, f"its {name}")

    def outlook(result: Any, _: Any) -> None:
        _shaped(_pair(result)[0], actions, "its reward")
        _shaped(result[1], resources | actions, "its costs")

    def choice(result: Any, _: Any) -> None:
        _arm(_pair(result)[0], spec)
        _shaped(result[1], {}, "its probability")

    def fit(result: Any, _: Any) -> None:
        for value, name in zip(_pair(result), ("prediction", "rise in loss"), strict=True):
            _shaped(value, {}, f"its {name}")

    def support(result: Any, _: Any) -> None:
        contexts, weights = _pair(result)
        for leaf in jax.tree.leaves(contexts):
            _shaped(weights, {"contexts": len(leaf)}, "its probabilities")
        if (
            not checks.traced(weights)
            and abs((total := np.sum(np.asarray(weights, float))) - 1) > 1e-3
        ):
            raise ContractError(f"its probabilities must sum to 1, got {total:g}")

    def advanced(result: Any, args: Any) -> None:
        state(_pair(result)[0], args)

    state = _like_state(1)
    learning = {"init": _anything, "update": state}
    priced = learning | {"prices": array(resources), "queue": array(resources), "replan": state}
    priced["recorded"] = lambda result, _: _typed(result, dict)
    return {
        Policy: priced | {"decide": decision, "advance": advanced, "learn": state, "refit": state},
        Oracle: learning | {"predict": estimate, "refit": state, "forget": _anything},
        Pacing: priced | {"outlook": outlook},
        Selection: {"choose": choice},
        FunctionClass: {"init": _anything, "add": _like_state(0), "fit_with": fit},
        Environment: dict.fromkeys(["instance", "context", "noise"], _anything)
        | {"features": array(arms | {"features": spec.n_features}), "support": support}
        | {"mean": array(targets), "observe": array(targets), "available_arms": array(arms)}
        | {"reveal": array({"n_revealed": spec.n_revealed}), "react": _like_state(0)}
        | {"recorded": priced["recorded"]},
    }


def _refuse_nan(result: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(result):
        if not checks.traced(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            for index in np.argwhere(np.isnan(leaf)).tolist():
                raise ContractError(f"its result{jax.tree_util.keystr(path)}{index or ''} is NaN")


def _watching(owner: type, name: str, contract: Contract) -> Callable[..., Any]:
    where = f"{owner.__name__}.{name}"

    def method(self: Any, *args: Any, **named: Any) -> Any:
        try:
            result = getattr(super(self._watcher, self), name)(*args, **named)
            if not named:  # the engine passes every argument by position
                contract(result, args)
            _refuse_nan(result)
        except _LocatedError:  # from another watched method, which this one called
            raise
        except ContractError as error:
            raise _LocatedError(f"{where}: {error}") from None
        except Exception as error:
            said = str(error).strip().partition("\n")[0]
            raise _LocatedError(f"{where}: it raised {type(error).__name__}: {said}") from error
        return result

    return method


def watched(part: Any, promises: dict[str, Contract]) -> Any:
    """A copy of the part whose methods raise `ContractError` if they break their contracts."""
    owner = type(part)
    methods = {name: _watching(owner, name, contract) for name, contract in promises.items()}
    watcher: Any = component(type(owner.__name__, (owner,), methods))
    watcher._watcher = watcher
    copy = object.__new__(watcher)
    vars(copy).update(vars(part))
    return copy
