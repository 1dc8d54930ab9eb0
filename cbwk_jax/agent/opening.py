"""Building an agent's journal: for a new agent, or from a store, a log or a saved file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from cbwk_jax.agent import joining
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning.warm_start import checked_past
from cbwk_jax.agent.starting import new_rounds
from cbwk_jax.agent.store import log_file, saving, shared
from cbwk_jax.agent.store.journal import Journal, Now, fresh_id
from cbwk_jax.agent.store.log_file import LogFile
from cbwk_jax.core.labels import arm_labels
from cbwk_jax.storage.database import Database
from cbwk_jax.storage.events import as_written, check_format, from_line, spec_from_json
from cbwk_jax.types import Policy, Sample, Scaling


def _with_past(config: AgentConfig, past: Any) -> tuple[AgentConfig, Sample | None]:
    if past is None or (samples := checked_past(past, config.spec)) is None:
        return config, None
    scaling = config.spec.scaling or Scaling.of(samples.features[:, None])
    spec = replace(config.spec, scaling=scaling)
    return replace(config, spec=spec, n_past=len(samples.arm)), samples


def in_memory(policy: Policy, config: AgentConfig, past: Any, now: Now) -> Journal:
    return Journal(now, new_rounds(policy, *_with_past(config, past), now()))


def with_store(
    policy: Policy, config: AgentConfig, past: Any, now: Now, database: Database
) -> Journal:
    config, samples = _with_past(config, past)
    if database.find_start() is None:
        shared.create(database, new_rounds(policy, config, samples, now()), now(), samples)
    joined = shared.Store(database, policy, config.explore, now)
    try:
        what = f"the store {database.name}"
        joining.check_settings(what, config, joined.rounds.config, database.changes)
    finally:
        joined.close()  # a server may fork next
    return joined


def with_log(
    policy: Policy, config: AgentConfig, past: Any, now: Now, path: Path, full_sync: bool
) -> Journal:
    """Resume the log's latest agent if it has one, since a restart must not bring a new budget."""
    size, position = path.stat().st_size, saving.new_position()
    if (line := log_file.latest_start(path)) is None:
        rounds = new_rounds(policy, *_with_past(config, past), now())
        return LogFile(rounds, now, path, position, size, full_sync)
    start, position["agent"] = from_line(line), line["agent"]
    with as_written(path):
        check_format(path, start.data)
        spec = spec_from_json(start.data["spec"])
        encoder = config.encoder and replace(config.encoder, arms=arm_labels(spec))
        settings: Any = {"default_cost": None, "retired": start.data.get("retired", ())}
        settings |= start.data["settings"]
        first = replace(config, spec=spec, encoder=encoder, **settings)
    rounds = new_rounds(policy, *_with_past(first, past), start.time)
    changes = [start, *log_file.recover(rounds, path, position)]
    joining.check_settings(f"the log {path}", config, rounds.config, lambda: changes)
    rounds.next_id = max(rounds.next_id, fresh_id())
    return LogFile(rounds, now, path, position, size, full_sync)


def from_saved(
    path: Path,
    policy: Policy,
    now: Now,
    log: Path | None,
    database: Database | None,
    full_sync: bool,
) -> Journal:
    stored, size = saving.read(path), log.stat().st_size if log else 0
    if database is None or database.find_start() is None:
        rounds, position = stored.rounds(policy), dict(stored.log)
        logs = dict.fromkeys(Path(each) for each in (position["path"], log) if each)
        for each in logs:
            log_file.recover(rounds, each, position)
        for each in logs:  # only now, since one log may hold the lines that the other has lost
            log_file.check_rotation(each, position)
        rounds.next_id = max(rounds.next_id, fresh_id())
        if database is not None:
            shared.create(database, rounds, now(), origin=stored.hash, earlier=stored.earlier)
        elif log is not None:
            earlier = [] if position["number"] else stored.earlier
            return LogFile(rounds, now, log, position, size, full_sync, earlier)
        else:
            return Journal(now, rounds)
    if database.start().data["origin"] != stored.hash:
        raise ValueError(f"the store {database.name} holds another agent than {path}")
    return shared.Store(database, policy, None, now)
