"""Stores, logs and saved agents with a calendar, carry-over and a floor, in each format.

`python -m tests.test_former_accounts STORE AGENT` stores the samples, under those formats' numbers.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import cbwk_jax as cb
from tests.postgres import sql

SAMPLES, DAY, AUTO = Path(__file__).parent / "samples", 86_400, cb.policies.auto()
SPEC = cb.envs.table(None, [[0.25, 1]], [[[0.125], [1]]], arm_names=["a", "b"]).spec
OPTIONS = {"every": "day", "carry_over": True, "greatest_cost": 1, "expire_after": 4}
OPTIONS["constraints"] = [cb.at_least("reward", 0.5)]
pytestmark = pytest.mark.filterwarnings("ignore:choices are expiring|the clocks|this worker runs")


def live(agent, now, has_new_calls):
    """Two days' budgets of 10 pay 0.25, 0.5, 0.75 late, 1 for an expiry, and 1/8 for each of b."""
    for n in range(9):
        agent.act(id=str(n), available={"a": n < 5, "b": n >= 5})
        if n in (0, 1):
            agent.learn(str(n), 1 - n, 0.25 * (n + 1))
        elif n >= 5:
            agent.learn(str(n), cost=0.125)
    agent.learn("2", 1, 0.75)
    agent.cancel("3")
    now[0] += DAY
    agent.add_arm("c", greatest_cost=2)
    agent.act(id="open", available={"a": False, "b": False})
    if has_new_calls:
        agent.retire_arm("a")
        agent.correct("0", cost=0.5)
        agent.correct("0", cost=0.25)
        agent.revise(constraints=[cb.at_least("reward", 0.75)], default_cost=0)
        agent.act(id="stated", greatest_cost={"b": 0, "c": 0})
    now[0] += 365 * DAY
    agent.status()


@pytest.mark.parametrize(("version", "saved"), [(1, 7), (2, 9)])
@pytest.mark.parametrize("kind", [".db", ".jsonl", "saved"])
def test_each_opens_whole_and_mends_a_jump_of_the_clock(version, saved, kind, tmp_path):
    clock, sample = lambda: DAY + 9.0, SAMPLES / f"store-format-{version}-daily{kind}"
    if kind == "saved":  # before the jump was undone, so with all that it gave
        path = SAMPLES / f"agent-format-{saved}-daily"
        agent, budget = cb.Agent.load(path, AUTO, clock=lambda: 366.5 * DAY), 3670
    else:
        path, budget = shutil.copy(sample, tmp_path), 20
        assert cb.read_log(path, default_reward=0).outcomes[:4, 1].tolist() == [0.25, 0.5, 0.75, 1]
        place = {"store" if kind == ".db" else "log": path}
        agent = cb.Agent(AUTO, SPEC, 100, 10, clock=clock, **OPTIONS, **place)
    then = json.loads((SAMPLES / f"store-format-{version}-daily.json").read_text())
    status = agent.status()
    for key in ("spent", "held", "requests", "plays", "open", "expiries", "cancellations"):
        assert status[key] == then[key]
    assert (agent.spent, agent.remaining) == ([3], [budget - 3 - 2])
    agent.learn("open", 1, 0.5)
    agent.learn("4", 1, 0.5)
    assert agent.remaining == [budget - 3] and agent.status()["late_rewards"] >= 1
    assert np.isfinite([x["value"] for x in agent.status()["constraints"].values()]).all()
    assert agent.act().arm is not None


def test_earlier_workers_meet_an_event_that_stops_them_before_any_new_one(tmp_path):
    path = str(shutil.copy(SAMPLES / "store-format-1-daily.db", tmp_path))
    n = len(sql(path, "SELECT 1 FROM cbwk_events"))
    workers = [cb.Agent.open(path, AUTO, clock=lambda: 367.5 * DAY) for _ in range(2)]

    def added():
        query = f"SELECT kind FROM cbwk_events WHERE number >= {n} AND kind != 'forecast'"
        return [kind for (kind,) in sql(path, query)]

    assert workers[0].status() and added() == ["period"]  # a look at it stops nobody
    for worker in workers:
        worker.revise(default_cost=0)
    assert added() == ["period", "upgrade", "settings", "settings"]
    sql(path, """UPDATE cbwk_events SET data = replace(data, '"format": 2', '"format": 3')""")
    for call in (lambda: cb.Agent.open(path, cb.policies.fixed(0)), lambda: cb.read_log(path)):
        with pytest.raises(ValueError, match="from a later release"):
            call()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stem = SAMPLES / f"store-format-{sys.argv[1]}-daily"
    for place in ({"store": f"{stem}.db"}, {"log": f"{stem}.jsonl"}, {}):
        now = [9.0]
        agent = cb.Agent(AUTO, SPEC, 100, 10, clock=lambda x=now: x[0], **OPTIONS, **place)
        live(agent, now, sys.argv[1] != "1")
        agent.close()
    agent.save(SAMPLES / f"agent-format-{sys.argv[2]}-daily")
    stem.with_suffix(".json").write_text(json.dumps(agent.status()) + "\n")
