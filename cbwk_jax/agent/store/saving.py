"""A saved agent: a NumPy `.npz` of plain arrays, one of which is a header in JSON."""

from __future__ import annotations

import io
import json
import uuid
import zipfile
from collections import OrderedDict
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from cbwk_jax.agent.accounts.account import Account
from cbwk_jax.agent.accounts.counts import Counts, PeriodTotals
from cbwk_jax.agent.accounts.resources import Accounts
from cbwk_jax.agent.choices import ClosedChoices, KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning.compiled import CompiledPolicy
from cbwk_jax.agent.learning.out_of_range import Outliers
from cbwk_jax.agent.learning.warm_start import learn_from_past
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.starting import compiled_for
from cbwk_jax.agent.timing.calendar import Traffic
from cbwk_jax.agent.timing.forecast import Clock
from cbwk_jax.agent.timing.shared_time import SharedTime
from cbwk_jax.core.description import description
from cbwk_jax.core.files import written_whole
from cbwk_jax.core.program_hashes import digest
from cbwk_jax.data.tables.encoder import Encoder
from cbwk_jax.engine.edits import has_users_code
from cbwk_jax.migrations import agents, former_accounts
from cbwk_jax.runners.cpu.in_place import on_host
from cbwk_jax.storage import identity
from cbwk_jax.storage.database import is_store
from cbwk_jax.storage.events import Event, spec_as_json, spec_from_json
from cbwk_jax.types import Policy, Sample

FORMAT = 9
_HEADER = "cbwk_agent"
Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


def new_position() -> dict[str, Any]:
    """The position in an empty log. The `agent` token tells this agent's lines from others'."""
    return {"agent": uuid.uuid4().hex[:16], "number": 0, "path": None}


def contents(rounds: Rounds, log: Any = None, past: Sample | None = None) -> Contents:
    """The header and arrays to save. They are copies, so the agent can go on during the write."""
    config, compiled = rounds.config, rounds.compiled
    own = {"explore": config.explore, "n_past": config.n_past, "retired": config.retired}
    groups = {"open": rounds.open, "paid": rounds.closed.paid, "unpaid": rounds.closed.unpaid}
    header = {
        "format": FORMAT,
        "policy": description({"policy": compiled.policy}),
        "computation": has_users_code(compiled.policy) and compiled.computation,
        "build": identity.build(),
        "has_first_defaults": compiled.has_first_defaults,
        "config": config.settings() | own,
        "spec": spec_as_json(config.spec),
        "encoder": config.encoder and config.encoder.as_json(),
        "log": log or new_position(),
        **{
            name: asdict(getattr(rounds, name))
            for name in ("accounts", "clock", "counts", "time", "outliers", "tally")
        },
        "arrivals": rounds.arrivals and asdict(rounds.arrivals),
        **{name: [[id, *x.as_json()] for id, x in own.items()] for name, own in groups.items()},
        "has_latest": rounds.latest is not None,
        "next_id": rounds.next_id,
        "reward_correction": rounds.reward_correction,
    }
    examples = {f"past.{i}": x for i, x in enumerate(jax.tree.leaves(past))}
    return header, on_host(compiled.arrays() | examples)


def as_bytes(made: Contents) -> bytes:
    text = np.frombuffer(json.dumps(made[0]).encode(), np.uint8)
    np.savez(file := io.BytesIO(), allow_pickle=False, **{_HEADER: text}, **made[1])
    return file.getvalue()


def _is_an_agent(source: Path | IO[bytes]) -> bool:
    try:
        with zipfile.ZipFile(source) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _refuse_store(path: Path) -> None:
    if is_store(path):
        raise ValueError(f"{path} is a database, not a saved agent; Agent.open joins a store")


def read(path: Path) -> Stored:
    _refuse_store(path)
    return Stored(path.read_bytes(), path)


def write(path: Path, made: Contents) -> None:
    _refuse_store(path)
    if path.is_file() and path.stat().st_size and not _is_an_agent(path):
        raise ValueError(f"{path} holds something other than an agent; name another file")
    with written_whole(path) as file:
        file.write(as_bytes(made))


class Stored:
    """A saved agent of any format. `name` identifies it in error messages."""

    def __init__(self, saved: bytes, name: Any) -> None:
        if not _is_an_agent(io.BytesIO(saved)):
            raise ValueError(f"{name} is not a saved agent, or is cut short")
        try:
            with np.load(io.BytesIO(saved), allow_pickle=False) as file:
                self._arrays = dict(file)
            header = json.loads(self._arrays.pop(_HEADER).tobytes())
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise ValueError(f"{name} is damaged: {error}") from None
        self._name, self._format, self.hash = name, header["format"], digest(saved)
        if self._format > FORMAT:
            raise ValueError(
                f"{name} has format {self._format}, from a later release; upgrade cbwk-jax"
            )
        if self._format < 4:
            header, self._arrays = agents.upgraded_agent(header, self._arrays, self.hash)
        if self._format < 9:
            header = former_accounts.upgraded_header(header)
        self._header, self.log = header, header["log"]
        self.earlier: list[Event] = header.get("earlier", [])

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(f"{self._name} holds another policy: {'; '.join(differences[:3])}")

    def _config(self, explore: float | None) -> AgentConfig:
        header = self._header
        encoder = header["encoder"] and Encoder.from_json(header["encoder"])
        config = AgentConfig(spec_from_json(header["spec"]), encoder=encoder, **header["config"])
        return config if explore is None else replace(config, explore=explore)

    def _rounds(self, config: AgentConfig, compiled: CompiledPolicy) -> Rounds:
        header, accounts = self._header, self._header["accounts"]
        open, *closed = (
            OrderedDict((id, KeptChoice.from_json(*own)) for id, *own in header[name])
            for name in ("open", "paid", "unpaid")
        )
        rounds = Rounds(
            config,
            compiled,
            Accounts([*map(Account.from_json, accounts["each"])], accounts["opening"]),
            Clock(**header["clock"]),
            Counts(**header["counts"]),
            SharedTime(**header["time"]),
            header["arrivals"] and Traffic(**header["arrivals"]),
            Outliers(**header["outliers"]),
            open,
            ClosedChoices(*closed),
            next(reversed(open.values())) if header["has_latest"] else None,
            header["next_id"],
            header["reward_correction"],
            PeriodTotals.from_json(header["tally"]),
        )
        if self._format < 9:
            former_accounts.write_off_what_was_stopped(rounds)
        return rounds

    def _upgraded(self, compiled: CompiledPolicy, config: AgentConfig) -> dict[str, np.ndarray]:
        compiled.start(config.horizon, config.budgets)
        own, first = compiled.arrays(), compiled.agent.state
        return agents.upgraded_arrays(self._arrays, self._format, own, first, config.spec)

    def rounds(self, policy: Policy, explore: float | None = None) -> Rounds:
        """Restore the agent with the policy defaults that it had. Refuse any other policy."""
        header, is_old = self._header, self._format < 3
        if header["has_first_defaults"]:
            policy = agents.first_agent_policy(policy, header["policy"])
        if is_old:
            self._refuse(agents.differences_by_class(header["policy"], {"policy": policy}))
        else:
            stored, now = header["policy"], description({"policy": policy})
            stored = agents.with_todays_beta(stored, now) if self._format < 8 else stored
            self._refuse(identity.differences(stored, now))
        config = self._config(explore)
        compiled = compiled_for(policy, config, header["has_first_defaults"])
        is_compared = header["computation"] and header["build"] == identity.build()
        if is_compared and header["computation"] != compiled.computation:
            self._refuse(["its code, or a value that it reads, has changed"])
        own = compiled.arrays()
        arrays = self._arrays if self._format == FORMAT else self._upgraded(compiled, config)
        stored, given = (
            {k: f"{x.dtype}{list(x.shape)}" for k, x in each.items() if not k.startswith("past.")}
            for each in (arrays, own)
        )
        self._refuse(identity.differences(stored, given))
        for name, array in own.items():
            array[...] = arrays[name]
        rounds = self._rounds(config, compiled)
        if is_old:
            agents.agent_open_choices(rounds, self._arrays)
        return rounds

    def rounds_for_another(self, policy: Policy, explore: float | None) -> Rounds:
        """Restore the accounts and choices under a new policy, which knows only the past data."""
        past: Any = [x for name, x in self._arrays.items() if name.startswith("past.")]
        config = replace(self._config(explore), n_past=len(past[0]) if past else 0)
        rounds = self._rounds(config, compiled := compiled_for(policy, config, False))
        compiled.start(rounds.clock.rounds_left(), rounds.accounts.outlook()[0])
        if past:
            learn_from_past(compiled, on_host(Sample(*past, is_past=True)))
        rounds.latest = None
        for choice in (*rounds.open.values(), *rounds.closed.values()):
            choice.sample = b""
        if rounds.clock.round:
            rounds.expect(rounds.clock.start, rounds.clock.horizon)
        return rounds
