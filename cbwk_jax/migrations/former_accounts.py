"""Agent formats up to 8, which lack sampled grades, counts by arm and the checks of the clock."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.oracles._kaplan_meier import PriceCounts
from cbwk_jax.policies._auto.awaited import Awaited
from cbwk_jax.policies._auto.rule import AutoState

_UNITS = 2.0**150
_ARM, _OPENING, _TIME, _REWARD = 1, 4, 7, 8  # places in a stored choice, which begins with its id


def _tally(header: dict[str, Any]) -> dict[str, Any]:
    """The period's totals. Only an agent with constraints stored them; others count from here."""
    old, accounts = header.get("tally"), header["accounts"]
    waiting = (
        x for x in header["open"] if x[_REWARD] is None and x[_ARM] < header["spec"]["n_arms"]
    )
    grades = {"asked": sum(x[_OPENING] == accounts["opening"] for x in waiting)}
    if not old:
        return {"grades": {}, "costs_before": [x["pending"]["spent"] for x in accounts["each"]]}
    if old["opening"] != accounts["opening"]:
        return {"grades": {}}
    return {"requests": old["requests"], "reward": old["reward"], "grades": grades}


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    """Upgrade to format 9. Spending and rewards by arm count from the time of loading."""
    config, accounts, counts = header["config"], header["accounts"], header["counts"]
    shares = (int(amount * _UNITS) // config["periods"] for amount in config["budgets"])
    each = [
        account | {"granted": share if config["carry_over"] else account["limit"]}
        for account, share in zip(accounts["each"], shares, strict=True)
    ]
    for account in each:
        account["spent_otherwise"] = account.pop("spent")
    times = [x[_TIME] for name in ("open", "paid", "unpaid") for x in header[name]]
    zeros = {name: [0] * len(counts["plays"]) for name in ("rewards", "reward_sums")}
    start = header["arrivals"]["start"] if header["arrivals"] else 0.0
    return header | {
        "accounts": accounts | {"each": each},
        "counts": counts | zeros,
        "time": {"latest": max([start, *times])},
        "tally": _tally(header),
    }


def write_off_what_was_stopped(rounds: Any) -> None:
    """Drop the savings that carry-over once kept for a budget of 0 or infinity."""
    config = rounds.config
    for k, account in enumerate(rounds.accounts.each if config.carry_over else ()):
        is_stopped = not account.granted and (config.every or config.periods > 1)
        if is_stopped or config.is_unlimited(k, account.limit):
            account.write_off(rounds.clock.round)
            account.add(account.granted)


def _has_changed(part: Any) -> bool:
    return isinstance(part, PriceCounts | AutoState)


def without_newer_parts(state: Any) -> Any:
    """The state as format 8 had it."""

    def former(part: Any) -> Any:
        if isinstance(part, AutoState):
            counts = np.zeros((1 + len(part.prices), len(part.plays)), part.plays.dtype)
            awaited: Any = part.awaited and (counts, part.awaited.guesses, part.awaited.settled)
            return replace(part, learned=without_newer_parts(part.learned), awaited=awaited)
        return replace(part, won=None) if isinstance(part, PriceCounts) else part  # type: ignore[arg-type]

    return jax.tree.map(former, state, is_leaf=_has_changed)


def with_newer_parts(old: Any, first: Any) -> Any:
    """Upgrade a state to format 9. Each reward that `auto` was not awaiting counts as received."""

    def upgraded(new: Any, old: Any) -> Any:
        if isinstance(old, AutoState):
            awaited: Any = old.awaited
            if awaited is not None:
                (rewards, costs, *_), guesses, settled = awaited
                awaited = Awaited(costs, guesses, settled, (old.plays - rewards).clip(0))
            return replace(old, learned=with_newer_parts(old.learned, new.learned), awaited=awaited)
        return replace(old, won=new.won) if isinstance(old, PriceCounts) else old

    return jax.tree.map(upgraded, first, old, is_leaf=_has_changed)
