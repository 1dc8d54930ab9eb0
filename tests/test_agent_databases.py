"""The store, against what SQLite, PostgreSQL and PgBouncer say of themselves."""

import contextlib
import itertools
import os
import sqlite3
import traceback
from pathlib import Path

import psycopg
import pytest

import cbwk_jax as cb
from cbwk_jax.agent.store.shared import Store
from cbwk_jax.storage import connections
from tests.postgres import sql
from tests.test_agent import AUPD, FEATURES, agent_of, play

NOWHERE = "host=/no/such/folder"


def connection_of(agent):
    return agent._journal._database.connection


@pytest.mark.parametrize(
    "text",
    [
        ":memory:",
        "sqlite:///:memory:",
        "sqlite://",
        "file::memory:?cache=shared",
        "file:a.db?mode=ro",
        "Server=db;Database=x;Password=s3cret",
        f"{NOWHERE} dbname=x password=s3cret",
        f"sslmode=disable {NOWHERE} password='s3cret s3cret'",
        f"{NOWHERE} password=s3cret s3cret",
        f"postgresql://me:s3cret@s3cret/s3cret?#%@/x?{NOWHERE}",
        f"postgresql://me@/x?{NOWHERE}&password=s3cret@s3cret",
        "postgresql://me:s3cret?s3cret=@db/x",
        "postgresql://me:s3cret/x",
        '"postgresql://me:s3cret@db/x"',
        "jdbc:postgresql://db/x?password=s3cret",
        "me:s3cret@db:5432/x",
        "db:5432/x",
    ],
)
def test_an_address_never_becomes_a_file_and_its_password_is_never_shown(
    text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    calls = [
        lambda place: agent_of(store=place),
        lambda place: agent_of(log=place),
        lambda place: agent_of().save(place),
        lambda place: cb.Agent.load(place, AUPD),
        lambda place: cb.Agent.open(place, AUPD),
        cb.read_log,
    ]
    for call, place in itertools.product(calls, [text, Path(text), text.encode()]):
        with pytest.raises((ValueError, OSError, TypeError)) as found:
            call(place)
        assert "s3cret" not in "".join(traceback.format_exception(found.value))
    assert not os.listdir()


@pytest.mark.parametrize("name", ["lr=0.1.db", "2026-12-31T10:00.db", "me@work.db", "a b?.db"])
def test_an_odd_name_is_still_a_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent_of(store=name).close()
    assert os.listdir() == [name]


def test_each_way_to_write_an_address_reaches_the_same_agent(server):
    url = server.database()
    name, folder = url.split("/")[3].partition("?")[0], str(server.folder)
    hosts = ",".join(x.replace("/", "%2F") + ":5432" for x in ("/no/such/folder", folder))
    for n, place in enumerate(
        [
            url,
            f"host={folder} dbname={name} user=postgres",
            f"postgres://postgres:p@ss/w?rd@{hosts}/{name}?target_session_attrs=read-write",
            url.replace("postgresql", "postgresql+psycopg2", 1),
        ]
    ):
        play(agent := agent_of(store=place), n + 1)
        assert sql(url, "SELECT count(*) FROM cbwk_events WHERE kind = 'choice'") == [(n + 1,)]
        agent.close()


def test_nothing_stays_in_a_pooled_session(server, pooler):
    url = f"{server.database()}&port={pooler}"
    workers = [agent_of(store=url) for _ in range(3)]
    for t in range(30):
        play(workers[t % 3], t + 1)
    left = (
        "SELECT (SELECT count(*) FROM pg_prepared_statements), current_setting('lock_timeout'), "
        "current_setting('idle_in_transaction_session_timeout'), "
        "(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')"
    )
    assert sql(url, left) == [(0, "0", "0", 0)]


def test_a_hosted_server_with_its_own_settings_and_few_privileges(server, monkeypatch):
    """It rounds times in text, does not wait for the disk, and has no encoding."""
    for statement in [
        "CREATE DATABASE hosted ENCODING 'SQL_ASCII' TEMPLATE template0 LOCALE 'C'",
        "ALTER DATABASE hosted SET extra_float_digits = 0",
        "ALTER DATABASE hosted SET synchronous_commit = off",
        "CREATE ROLE worker LOGIN",
    ]:
        sql(server.url("postgres"), statement)
    times = itertools.count(1.8e9, 0.1234567)
    owner = agent_of(store=(url := server.url("hosted")), clock=times.__next__)
    sql(url, "GRANT SELECT, INSERT ON cbwk_events, cbwk_snapshots TO worker")
    worker = agent_of(store=url.replace("postgres:", "worker:"), clock=times.__next__)
    monkeypatch.setattr(Store, "_restore", None)  # which would replay the store
    for t in range(20):
        play([owner, worker][t % 2], t + 1)
    assert worker.act(FEATURES[0], id="é").id == owner.open_ids[0]
    with worker._journal:
        assert connection_of(worker).run("SHOW synchronous_commit", ()) == [("on",)]


def test_the_wait_for_the_lock_is_one_and_not_two(server, monkeypatch):
    monkeypatch.setattr(connections, "WAIT", 0.1)
    first, second = (agent_of(store=url) for url in [server.database()] * 2)
    play(second, 1)
    tries, execute = [], psycopg.Cursor.execute

    def counted(cursor, statement, *values, **named):
        tries.append("advisory" in statement)
        return execute(cursor, statement, *values, **named)

    with first._journal:
        connection_of(first).run("SET LOCAL idle_in_transaction_session_timeout = 0")
        monkeypatch.setattr(psycopg.Cursor, "execute", counted)
        with pytest.raises(OSError, match="lock timeout"):
            second.act(FEATURES[0])
    assert sum(tries) == 1


@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"full_sync": False}, 1)])
def test_sqlite_waits_for_the_disk_and_a_backup_gets_its_log_back(options, level, tmp_path):
    play(agent := agent_of(store=tmp_path / "a.db", **options), 5)
    sql(str(tmp_path / "a.db"), f"VACUUM INTO '{tmp_path / 'copy.db'}'")
    copy = cb.Agent.open(tmp_path / "copy.db", AUPD, **options)
    assert copy.status() == agent.status()
    for each in map(connection_of, (agent, copy)):
        found = [each.run(f"PRAGMA {x}", ())[0][0] for x in ("synchronous", "journal_mode")]
        assert found == [level, "wal"]


def test_sqlite_checkpoints_only_while_nobody_can_commit(tmp_path, monkeypatch):
    path, locked, connect = tmp_path / "a.db", [], connections.SQLite._connect

    def note(statement):
        if "wal_checkpoint" in statement:
            with contextlib.closing(sqlite3.connect(path, 0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError:
                    return locked.append(True)
            locked.append(False)

    def watched(self):
        (made := connect(self)).set_trace_callback(note)
        return made

    monkeypatch.setattr(connections.SQLite, "_connect", watched)
    play(agent := agent_of(budgets=1e6, store=path, full_sync=False), 700)
    assert connection_of(agent).run("PRAGMA wal_autocheckpoint", ()) == [(0,)]
    assert locked == [True] * 8 and os.path.getsize(f"{path}-wal") < 4e6
