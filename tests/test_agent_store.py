"""One ledger for all workers, in SQLite and in PostgreSQL."""

import collections
import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.agent.store import effects
from cbwk_jax.agent.store import shared as stores
from cbwk_jax.storage.database import Database
from tests.cases import PLAYERS
from tests.postgres import sql
from tests.test_agent import AUPD, BLIND, ENV, FEATURES, OUTCOMES, agent_of, outcome, play

pytestmark = pytest.mark.filterwarnings(
    "ignore:choices are expiring|os.fork|.*use of fork|this worker runs on|the log cannot answer"
)
NOT_POOLED = pytest.mark.thorough(store=["pgbouncer"])
FORK = multiprocessing.get_context("fork")


def forked(work, *arguments):
    (process := FORK.Process(target=work, args=arguments, daemon=True)).start()
    return process


def arrays(agent):
    return {k: x for k, x in agent._rounds.compiled.arrays().items() if k.startswith("state")}


def test_workers_that_take_turns_are_one_agent(store):
    options = {"expire_after": 9, "default_reward": 0.2, "explore": 0.2}
    alone, workers = agent_of(**options), [agent_of(store=store, **options) for _ in range(3)]
    arms = [arm for t in range(90) for arm in play(workers[t % 3], t + 1, lag=2)]
    assert arms == play(alone, 90, lag=2) and None in arms and len(set(arms)) > 3
    for worker in [*workers, cb.Agent.open(store, AUPD)]:
        assert worker.status() == alone.status()
        np.testing.assert_equal(arrays(worker), arrays(alone))


def patiently(call, *arguments, **named):
    for _ in range(3000):
        with contextlib.suppress(OSError):
            return call(*arguments, **named)
        time.sleep(0.02)
    return call(*arguments, **named)


def work_until_killed(store, path, seed):
    """It notes each call that has returned. Half of its ids are its own."""
    draws, waiting = random.Random(seed), []

    agent = patiently(
        agent_of, BLIND["uniform"], 200, store=store, greatest_cost=1, expire_after=3000
    )
    with open(path, "a", buffering=1) as notes:
        for n in itertools.count():
            choice = patiently(agent.act, FEATURES[n % 30], id=f"{seed}-{n}" if n % 2 else None)
            kind = "refusal" if choice.arm is None else "choice"
            print(json.dumps([kind, choice.id, str(choice.arm)]), file=notes)
            if choice.arm is not None:
                waiting.append(choice)
            if len(waiting) > 50 or (waiting and choice.arm is None):
                id, arm, _ = waiting.pop(draws.randrange(len(waiting)))
                cost = draws.choice([0.25, 1.0]) * (arm < 4)  # the null arm is free
                patiently(agent.learn, id, 0.5, [cost, 0.0])
                print(json.dumps(["outcome", id, cost]), file=notes)


def assert_never_overspent(events):
    """Add up the greatest cost of each choice, until its own is known. Return the final sum."""
    budget, owed, total, closest = 200, {}, 0.0, 200
    for kind, id, data in events:
        if kind == "settings":
            budget = data["settings"]["budgets"][0]
        elif kind == "choice":
            assert id not in owed
            owed[id] = float(data["arm"] != "(null)")
            total += owed[id]
            closest = min(closest, budget - total)
        elif "cost" in data:
            total, owed[id] = total + data["cost"][0] - owed[id], data["cost"][0]
    assert 0 <= closest < 1
    return total


@pytest.mark.thorough(n_kills=[50])
@pytest.mark.parametrize("n_kills", [5, 50])
@pytest.mark.thorough(store=["pgbouncer"])
def test_killed_workers_lose_nothing_and_never_overspend(store, n_kills, tmp_path, request):
    draws, seeds, notes = random.Random(0), itertools.count(), tmp_path / "notes"
    notes.touch()
    agent_of(BLIND["uniform"])  # compiled here once, for all the children
    workers = [forked(work_until_killed, store, notes, next(seeds)) for _ in range(4)]
    for kill in range(n_kills):
        size, deadline = notes.stat().st_size, time.monotonic() + 60
        while notes.stat().st_size == size:
            assert time.monotonic() < deadline and all(x.is_alive() for x in workers)
            time.sleep(0.01)
        time.sleep(draws.uniform(0, 0.15))
        workers[i := draws.randrange(4)].kill()
        workers[i].join()
        if "://" in store and kill % 10 == 2:
            request.getfixturevalue("server").crash()
            request.getfixturevalue("server").start()
        workers[i] = forked(work_until_killed, store, notes, next(seeds))
        agent = patiently(cb.Agent.open, store, BLIND["uniform"])
        patiently(agent.revise, budgets=200 + 100 * (kill + 1))
    while agent.remaining[0] >= 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert all(worker.is_alive() for worker in workers)
    for worker in workers:
        worker.kill()
        worker.join()
    rows = sql(store, "SELECT kind, id, data FROM cbwk_events ORDER BY number")
    events = [(kind, id and json.loads(id), json.loads(data)) for kind, id, data in rows]
    chosen = {id: data["arm"].replace("(null)", "4") for k, id, data in events if k == "choice"}
    costs = [(id, data["cost"][0]) for _, id, data in events if "cost" in data]
    noted = collections.defaultdict(list)
    for kind, *note in map(json.loads, notes.read_text().splitlines()):
        noted[kind].append(tuple(note))
    assert len(dict(noted["choice"])) == len(noted["choice"]) > 200
    assert set(noted["choice"]) <= chosen.items() and set(noted["outcome"]) <= set(costs)
    assert len(dict(costs)) == len(costs)
    agent, total = cb.Agent.open(store, AUPD), assert_never_overspent(events)
    assert agent.spent[0] + agent.held[0] == total
    print(f"{len(noted['choice'])} choices and {len(noted['outcome'])} outcomes acknowledged")


@NOT_POOLED
def test_forked_workers_share_a_store_and_are_refused_without_one(store):
    results = FORK.SimpleQueue()

    def spend(agent):
        try:
            results.put(sum(agent.act(FEATURES[0]).arm is not None for _ in range(20)))
        except RuntimeError as error:
            results.put(str(error))

    for place in (store, None):
        agent = agent_of(PLAYERS["fixed"], 10, greatest_cost=1, store=place)
        found = [results.get() for _ in [forked(spend, agent) for _ in range(3)]]
        if place:
            assert sum(found) == 10 and (agent.held, agent.rounds) == ([10, 10], 60)
    assert all("give it a store=" in message for message in found)


def test_a_fork_that_runs_no_hooks_opens_its_own_connection(server):
    agent, backend = agent_of(store=server.database()), "SELECT pg_backend_pid()"
    parents = agent._journal._database.connection.run(backend, ())
    if not (child := ctypes.PyDLL(None).fork()):
        is_own = False
        try:
            agent.act(FEATURES[0], id="child")
            is_own = agent._journal._database.connection.run(backend, ()) != parents
        finally:
            os._exit(not is_own)
    assert os.waitpid(child, 0)[1] == 0 and agent.open_ids == ["child"]
    assert agent._journal._database.connection.run(backend, ()) == parents


def test_a_full_disk_is_named_and_a_retry_books_once(tmp_path):
    agent = agent_of(budgets=1e6, store=tmp_path / "a.db", greatest_cost=1)
    agent._journal._database.connection.run(
        "PRAGMA max_page_count = 1"
    )  # it cannot shrink, only not grow
    with pytest.raises(OSError, match="could not use the store .*a.db: database or disk is full"):
        for n in range(999):
            agent.act(FEATURES[0], id=str(n))
    assert agent.open_ids == [*map(str, range(n))]
    assert agent.act(FEATURES[0], id=str(n)) == agent.act(FEATURES[0], id=str(n))
    assert agent.rounds == n + 1


@pytest.mark.parametrize("is_written", [False, True])
def test_a_commit_whose_answer_is_lost_is_booked_once(store, is_written, monkeypatch):
    agent, commit = agent_of(PLAYERS["fixed"], store=store, greatest_cost=1), Database.commit

    def lost(database, *events):
        monkeypatch.undo()
        commit(database, *events) if is_written else None
        raise OSError("lost")

    for call in [lambda: agent.act(FEATURES[0], id="a"), lambda: agent.learn("a", 1, [0.5, 0.25])]:
        monkeypatch.setattr(Database, "commit", lost)
        with pytest.raises(OSError, match="lost"):
            call()
        call()
    assert (agent.rounds, agent.spent, agent.held) == (1, [0.5, 0.25], [0, 0])


def test_a_lost_server_is_named_without_its_password_and_the_agent_goes_on(server):
    agent = agent_of(store=server.database())
    choice = agent.act(FEATURES[0], id="a")
    server.crash()
    try:
        with pytest.raises(
            OSError, match=r"could not use the store postgresql://.*connect"
        ) as found:
            agent.learn("a", 1, [0.5, 0.25])
    finally:
        server.start()
    assert "secret" not in str(found.value) and agent.act(FEATURES[0], id="a") == choice
    sql(
        server.url("postgres"),
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 'agent%'",
    )
    agent.learn("a", 1, [0.5, 0.25])  # a connection that was lost while idle is no error
    assert agent.spent == [0.5, 0.25]


@NOT_POOLED
def test_a_snapshot_is_only_a_cache(store, monkeypatch):
    monkeypatch.setattr(stores, "SNAPSHOT_GAP", 40)
    past = FEATURES, np.arange(30) % 4, OUTCOMES[:, 0, 0], OUTCOMES[:, 0, 1:]
    agent, applied, apply = agent_of(budgets=999, store=store, past=past), [], effects.apply
    play(agent, 100, lag=2)
    monkeypatch.setattr(effects, "apply", lambda *x: (applied.append(x), apply(*x)))
    for damage, fewest, most in [
        ("SELECT 1", 0, 60),
        ("UPDATE cbwk_snapshots SET agent = ''", 250, 300),
    ]:
        sql(store, damage.replace("''", "''" if "://" in store else "x''"))
        applied.clear()
        opened = cb.Agent.open(store, AUPD)
        assert fewest <= len(applied) <= most and opened.status() == agent.status()
        np.testing.assert_equal(arrays(opened), arrays(agent))
    other = cb.Agent.open(store, BLIND["paced"])
    assert other.status() == agent.status()
    # Both policies have the same oracle, which has now seen the same past and outcomes.
    learned = (x._rounds.compiled.agent.state.learned for x in (other, agent))
    np.testing.assert_equal(*(jax.tree.leaves(x) for x in learned))


@NOT_POOLED
def test_ids_are_remembered_for_ever_and_never_repeat_after_a_backup_is_put_back(
    store, monkeypatch
):
    monkeypatch.setattr("cbwk_jax.agent.choices.REMEMBERED", 0)
    agent = agent_of(PLAYERS["fixed"], store=store, greatest_cost=1, expire_after=2)
    first = agent.act(FEATURES[0], id="paid")
    agent.learn("paid", 1, [0.5, 0.5])
    ids = [agent.act(FEATURES[0]).id for _ in range(4)]
    assert agent.act(FEATURES[0], id="paid") == first and agent.spent == [2.5, 2.5]
    for _ in range(2):
        agent.learn("paid", 1, [0.5, 0.5])
        agent.learn(ids[0], cost=[0.25, 0])
        agent.cancel(ids[1])
    assert agent.spent == cb.Agent.open(store, PLAYERS["fixed"]).spent == [0.75, 0.5]
    with pytest.raises(ValueError, match="has the cost .0.25, 0.0. already"):
        agent.learn(ids[0], cost=[0.3, 0])
    sql(store, "DELETE FROM cbwk_events WHERE number > 2")
    assert agent.act(FEATURES[0]).id > max(ids) and agent.rounds == 2


@NOT_POOLED
def test_a_worker_joins_with_any_settings_that_the_store_has_had(store, recwarn):
    agent = agent_of(store=store)
    agent.revise(budgets=[40, 50], greatest_cost=2)
    assert agent_of(budgets=[40, 50], greatest_cost=2, store=store).act(FEATURES[0]).arm < 4
    assert agent.held == [2, 2] and not [x for x in recwarn if "settings" in str(x.message)]
    agent.revise(budgets=5)
    for given in ({}, {"budgets": [40, 50], "greatest_cost": 2}):
        with pytest.warns(match=r"runs on the latest settings of .*budgets=\[5.0, 5.0\], and"):
            assert agent_of(store=store, **given).remaining == [3, 3]
    with pytest.raises(ValueError, match=r"has budgets=\[5.0, 5.0\], and this call has \[1"):
        agent_of(budgets=100, store=store)


def test_names_keep_agents_apart(store):
    names = ["search", "Search", "a'; DROP TABLE x; --", "é" * 99]
    for n, name in enumerate(names, 1):
        play(agent_of(store=store, name=name), n)
    with pytest.raises(ValueError, match="no agent's store; pass name= as one of .*'search'"):
        cb.Agent.open(store, AUPD)
    assert agent_of(store=store).rounds == 0
    for n, name in enumerate(names, 1):
        assert cb.Agent.open(store, AUPD, name=name).rounds == n
        assert agent_of(store=store, name=name).rounds == len(cb.read_log(store, name=name).arms)


@NOT_POOLED
def test_an_id_of_half_a_surrogate_pair_is_read_back(store):
    agent = agent_of(store=store)
    agent.learn(agent.act(FEATURES[0], id="cut \ud83d").id, 0, [0, 0])
    assert cb.read_log(store).others.id.tolist() == ["cut \ud83d"]
    assert len(cb.evaluate(store, {"rule": lambda row: "0"}, method="direct")) == 1


@NOT_POOLED
def test_a_store_is_a_log(store):
    agent = agent_of(PLAYERS["uniform"], 999, store=store)
    masks = np.random.default_rng(0).random((40, 4)) < 0.6
    choices = [agent.act(FEATURES[t % 30], available=mask) for t, mask in enumerate(masks)]
    for t, choice in enumerate(choices):
        agent.learn(choice.id, **outcome(t, choice.arm)) if t else agent.cancel(choice.id)
    log, rows = cb.read_log(store), np.arange(1, 40) % 30
    assert log.arms.tolist() == [x.arm for x in choices[1:]] and (log.available == masks[1:]).all()
    np.testing.assert_allclose(log.probabilities, 1 / (1 + masks[1:].sum(axis=1)), 1e-6)
    np.testing.assert_allclose(log.features, FEATURES[rows], 1e-6)
    np.testing.assert_equal(
        log.outcomes, np.pad(OUTCOMES, ((0, 0), (0, 1), (0, 0)))[rows, log.arms]
    )
    np.testing.assert_equal(log.spec.scaling.centre, ENV.spec.scaling.centre)


def test_what_is_no_store_is_refused_and_left_alone(tmp_path):
    (other := tmp_path / "notes.txt").write_text("keep\n" * 99)
    with pytest.raises(OSError, match="notes.txt: file is not a database"):
        agent_of(store=other)
    with pytest.raises(ValueError, match="holds no agent's store"):
        cb.Agent.open(tmp_path / "absent.db", AUPD)
    with pytest.raises(ValueError, match="got one for 'mysql'"):
        agent_of(store="mysql://me:secret@host/db")
    with pytest.raises(ValueError, match="a store is its own log"):
        agent_of(store=tmp_path / "a.db", log=tmp_path / "a.jsonl")
    assert os.listdir(tmp_path) == ["notes.txt"] and other.read_text() == "keep\n" * 99
    agent_of(store=tmp_path / "a.db").save(tmp_path / "copy")
    with pytest.raises(ValueError, match="holds another agent than"):
        cb.Agent.load(tmp_path / "copy", AUPD, store=tmp_path / "a.db")


def test_reading_a_store_does_not_drop_the_locks_that_keep_it_whole(tmp_path):
    """Closing any plain handle on a file drops the process's locks. Another process would then
    take itself for the last user, and delete the write-ahead log."""
    agent = agent_of(store=(path := tmp_path / "a.db"))
    play(agent, 3)
    cb.read_log(path)
    for mistake in (agent.save, lambda path: cb.Agent.load(path, AUPD)):
        with pytest.raises(ValueError, match="is a database"):
            mistake(path)
    count = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]))"
    command = [sys.executable, "-c", count, path, "SELECT count(*) FROM cbwk_events"]
    for n in (3, 6):
        play(agent, n)
        assert subprocess.check_output(command, text=True).strip() == f"({1 + 3 * n},)"
