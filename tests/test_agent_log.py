"""Without a store: the log, and what it recovers."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cbwk_jax as cb
from tests.test_agent import AUPD, BLIND, ENV, FEATURES, SAMPLE, agent_of, outcome, play

pytestmark = pytest.mark.filterwarnings("ignore:choices are expiring")


@pytest.fixture
def files(tmp_path):
    return tmp_path / "agent", tmp_path / "log.jsonl"


def test_load_recovers_all_that_was_logged_since_the_save(files):
    (saved, log), options = files, {"expire_after": 9, "default_reward": 0.0}
    agent, unbroken = agent_of(log=log, **options), agent_of(**options)
    play(agent, 10, lag=2)
    agent.save(saved)
    for until in (25, 40, 55):
        for each in (agent, unbroken):
            play(each, until, lag=2)
            each.refill([9, 9])
        assert cb.Agent.load(saved, AUPD).status() == unbroken.status()  # it knows its log
        agent = cb.Agent.load(saved, AUPD, log=log)
    assert play(agent, 70, lag=2) == play(unbroken, 70, lag=2) and agent.spent == unbroken.spent


def test_no_id_is_given_twice_after_a_load(files):
    (agent := agent_of(budgets=999)).save(files[0])
    agents = [agent, None, None]
    ids = []
    for agent in (x or cb.Agent.load(files[0], AUPD) for x in agents):
        ids += [agent.act(FEATURES[0]).id for _ in range(50)]
    assert len(set(ids)) == 150 and max(ids) < 2**53
    with pytest.raises(ValueError, match="no choice has the id 3"):
        agent.learn(3, 1)


@pytest.mark.parametrize("kept", [3, 30, -1])
def test_a_torn_last_line_costs_that_line_only(files, kept):
    saved, log = files
    (agent := agent_of(log=log, greatest_cost=1)).save(saved)
    play(agent, 5)
    spent, choice = agent.spent, agent.act(FEATURES[0])
    agent.learn(choice.id, 1, [0.5, 0.5])
    *whole, last = log.read_text().splitlines()
    log.write_text("\n".join([*whole, last[:kept]]))
    assert len(cb.read_log(log).arms) == 5
    agent = cb.Agent.load(saved, AUPD, log=log)
    assert (agent.spent, agent.held, agent.open_ids) == (spent, [1, 1], [choice.id])
    agent.learn(choice.id, 1, [0.5, 0.5])
    assert len(cb.read_log(log).arms) == 6 and cb.Agent.load(saved, AUPD).held == [0, 0]


def test_a_log_that_lacks_events_is_refused(files):
    saved, log = files
    (agent := agent_of(log=log)).save(saved)
    play(agent, 3)
    log.unlink()
    play(agent, 6)
    with pytest.raises(ValueError, match="lacks this agent's events 2 to 10"):
        cb.Agent.load(saved, AUPD, log=log)
    assert len(cb.read_log(log, spec=ENV.spec).arms) == 3
    log.write_text(log.read_text().replace('"arm"', '"model"'))
    with pytest.raises(ValueError, match="not as the agent wrote it: KeyError.'arm'"):
        cb.read_log(log)


def test_a_full_disk_is_named_and_a_retry_books_once(files, monkeypatch):
    saved, log = files
    (agent := agent_of(log=log, greatest_cost=1)).save(saved)

    def full(*given, **named):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        for id in "ab":
            with pytest.raises(OSError, match="could not write .*log.jsonl: No space left"):
                agent.act(FEATURES[0], id=id)
    agent.act(FEATURES[0], id="a")
    assert agent.open_ids == cb.Agent.load(saved, AUPD).open_ids == ["a"]


def test_the_releases_log_goes_on_with_its_open_choices(files):
    """The release wrote both after `play(agent, 12, lag=2)`."""
    log, saved = files[1], SAMPLE.with_name("agent-format-1-logging")
    text = saved.with_suffix(".jsonl").read_text()
    old, policy = list(map(json.loads, text.splitlines())), BLIND["uniform"]
    log.write_text(text + text[:40])
    assert cb.read_log(log, spec=ENV.spec).outcomes[:, 0].tolist() == [x["reward"] for x in old]
    for _ in range(2):
        agent = cb.Agent.load(saved, policy, log=log)
    open = {id: choice.arm for id, choice in agent._rounds.open.items()}
    for id, arm in open.items():
        agent.learn(id, **outcome(id, arm))
    ids, found = [*(x["id"] for x in old), *open], cb.read_log(log)
    assert sorted(ids) == list(range(12))
    np.testing.assert_allclose(found.features, FEATURES[ids], 1e-6)
    wanted = [outcome(id, arm)["cost"] for id, arm in zip(ids, found.arms, strict=True)]
    np.testing.assert_allclose(found.outcomes[:, 1:], wanted)


def test_the_same_call_carries_on_from_the_log(files):
    options = {"log": files[1], "every": "day", "greatest_cost": 1, "clock": lambda: 5.0}
    for restart, bought in enumerate([10, 0, 0]):
        agent = agent_of(BLIND["fixed"], 10, **options)
        assert sum(agent.act(FEATURES[0]).arm is not None for _ in range(20)) == bought
        assert agent.rounds == 20 * (restart + 1)
    agent.revise(budgets=12)
    with pytest.warns(match=r"runs on the latest settings of the log .*budgets=\[12"):
        assert agent_of(BLIND["fixed"], 10, **options).remaining == [2, 2]
    with pytest.raises(ValueError, match=r"has budgets=\[12.0, 12.0\], and this call has \[99"):
        agent_of(BLIND["fixed"], 99, **options)
    files[1].unlink()  # as when it is rotated
    agent.act(FEATURES[0])
    with pytest.raises(ValueError, match="Carry on with Agent.load"):
        agent_of(BLIND["fixed"], 10, **options)


@pytest.mark.parametrize("rotation", ["moved", "truncated"])
def test_a_rotated_log_brings_no_new_budget(files, rotation):
    saved, log = files
    log.touch()  # an empty file that never held an agent starts one
    agent = agent_of(BLIND["fixed"], 10, log=log, greatest_cost=1)
    agent.learn(agent.act(FEATURES[0]).id, 1, [1, 1])
    if rotation == "moved":
        log.rename(log.with_suffix(".1"))
    else:
        log.write_text("")
    agent.save(saved)
    with pytest.raises(ValueError, match=r"Agent.load.*delete .*\.log\.jsonl\.used"):
        agent_of(BLIND["fixed"], 10, log=log, greatest_cost=1)
    agent = cb.Agent.load(saved, BLIND["fixed"], log=log)
    agent.learn(agent.act(FEATURES[0]).id, 1, [1, 1])
    assert cb.Agent.load(saved, BLIND["fixed"]).remaining == [8, 8]
    log.unlink()
    log.with_name(".log.jsonl.used").unlink()
    assert agent_of(BLIND["fixed"], 10, log=log, greatest_cost=1).remaining == [10, 10]


@pytest.mark.parametrize("rotation", ["moved", "truncated"])
def test_an_older_save_is_refused_after_a_rotation(files, rotation):
    (older, log), latest = files, files[0].with_name("latest")
    (agent := agent_of(BLIND["fixed"], 10, log=log, greatest_cost=1)).save(older)
    agent.learn(agent.act(FEATURES[0]).id, 1, [1, 1])
    agent.save(latest)
    part = shutil.copy(log, log.with_name("part.jsonl"))
    log.unlink() if rotation == "moved" else log.write_text("")
    for place in ({}, {"log": log}, {"store": log.with_suffix(".db")}):
        with pytest.raises(ValueError, match="lacks this agent's events 2 to 3"):
            cb.Agent.load(older, BLIND["fixed"], **place)
    assert cb.Agent.load(latest, BLIND["fixed"]).remaining == [9, 9]
    assert cb.Agent.load(older, BLIND["fixed"], log=part).remaining == [9, 9]
    for text in ("", "\0\0", "another 99\n"):
        log.with_name(".log.jsonl.used").write_text(text)
        assert cb.Agent.load(older, BLIND["fixed"]).remaining == [10, 10]


def test_no_call_proceeds_while_the_marker_cannot_be_written(files):
    log, marker = files[1], files[1].with_name(".log.jsonl.used")
    marker.touch()  # as in a folder where the agent may not create files
    agent = agent_of(log=log)
    marker.unlink()
    marker.mkdir()
    for call in [lambda: agent.act(FEATURES[0])] * 2 + [lambda: agent_of(log=log)]:
        with pytest.raises(OSError, match=r"could not write .*\.log\.jsonl\.used"):
            call()
    marker.rmdir()  # as for a log from an earlier release
    assert agent_of(log=log).rounds == 1 and marker.read_text().endswith(" 2\n")


def test_only_the_first_of_two_writers_goes_on(files):
    first = agent_of(log=files[1], greatest_cost=1)
    second = agent_of(log=files[1], greatest_cost=1)
    assert second.status() == first.status()
    first.act(FEATURES[0])
    with pytest.raises(RuntimeError, match="another agent writes to .*give workers a store="):
        second.act(FEATURES[0])
    assert first.act(FEATURES[0]).arm is not None and first.held == [2, 2]


@pytest.mark.parametrize("full_sync", [True, False])
def test_each_call_waits_for_the_disk(files, full_sync, monkeypatch):
    agent, sizes = agent_of(log=files[1], **{} if full_sync else {"full_sync": False}), []
    monkeypatch.setattr(os, "fsync", lambda file: sizes.append(os.fstat(file).st_size))
    agent.act(FEATURES[0])
    assert sizes == [files[1].stat().st_size] * full_sync


@pytest.mark.parametrize("suffix", [".db", ".jsonl"])
def test_the_stored_sample_of_each_kind_of_event_opens(suffix, tmp_path):
    """After a refill, a paid 0.5 late, b paid 0.25, c was cancelled, and an arm was added."""
    path = shutil.copy(SAMPLE.with_name(f"store-format-1{suffix}"), tmp_path)
    assert cb.read_log(path).outcomes.tolist() == [[1, 0.5, 0.25], [0.5, 0.25, 0.125], [0, 0, 0]]
    if suffix == ".db":
        agents = [cb.Agent.open(path, BLIND[name]) for name in ("paced", "aupd")]
    else:
        agents = [cb.Agent.load(SAMPLE.with_name("agent-format-4"), BLIND["paced"], log=path)]
    for agent in agents:
        assert (agent.remaining, agent.spec.arm_names[4]) == ([8.25, 3.125], "new")
        agent.learn("b", cost=[0.25, 0.125])
        assert [agent.status()[x] for x in ("requests", "refusals", "cancellations")] == [36, 2, 1]
