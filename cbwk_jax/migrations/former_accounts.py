"""Agent formats up to 8, which lack sampled grades, counts by arm and the checks of the clock."""

from __future__ import annotations

from typing import Any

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
