"""A saved agent: a NumPy `.npz` of plain arrays, one of which is a header in JSON."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.agent.accounts import Account, Accounts
from cbwk_jax.agent.choices import Open
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.core.files import written_whole
from cbwk_jax.core.scaling import Scaling
from cbwk_jax.data._encoder import Encoder
from cbwk_jax.engine.edits import has_users_code
from cbwk_jax.oracles._forgetting import checked_memory
from cbwk_jax.policies._auto import Auto
from cbwk_jax.storage import identity, migrations
from cbwk_jax.types import Policy, Spec

FORMAT = 2
_HEADER = "cbwk_agent"
_SHAPES = ("n_arms", "n_features", "null_arm", "arm_names", "resource_names", "shared_context")
_SPEC = "desk.problem.spec."
Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


def contents(rounds: Rounds, has_first_defaults: bool) -> Contents:
    """A copy, so that the agent can go on while it is written."""
    terms, spec = rounds.terms, rounds.terms.spec
    settings = asdict(replace(terms, spec=None, encoder=None))  # type: ignore[arg-type]
    header = {
        "format": FORMAT,
        "terms": settings | {"encoder": terms.encoder and terms.encoder.as_json()},
        "spec": {name: getattr(spec, name) for name in _SHAPES},
        "in_blocks": spec.scaling and spec.scaling.in_blocks,
        "books": asdict(rounds.books),
        "clock": asdict(rounds.clock),
        "open": [[id, *choice.fields()] for id, choice in rounds.open.items()],
        "has_first_defaults": has_first_defaults,
        "latest": rounds.latest and rounds.clock.round - 1,
    }
    return header, {name: array.copy() for name, array in rounds.seat.changing().items()}


def _is_an_agent(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def write(path: Path, policy: Policy, seat: CompiledPolicy, made: Contents) -> None:
    if path.is_file() and path.stat().st_size and not _is_an_agent(path):
        raise ValueError(f"{path} holds something other than an agent; name another file")
    header, arrays = (
        made[0] | {"policy": migrations.described_by_class({"policy": policy})},
        made[1],
    )
    header["computation"] = has_users_code(policy) and seat.computation()
    header["build"] = identity.build()
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with written_whole(path) as file:
        np.savez(file, allow_pickle=False, **{_HEADER: text}, **arrays)


class Stored:
    """A file that was saved with this call's policy. It carries on with the `policy` of its day."""

    def __init__(self, path: Path, policy: Policy) -> None:
        if not _is_an_agent(path):
            raise ValueError(f"{path} is not a saved agent, or is cut short")
        try:
            with np.load(path, allow_pickle=False) as file:
                self.arrays = dict(file)
            self.header = json.loads(self.arrays.pop(_HEADER).tobytes())
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if (version := self.header["format"]) > FORMAT:
            raise ValueError(f"{path} has format {version}, from a later release; upgrade cbwk-jax")
        self.has_first_defaults = self.header.get("has_first_defaults", True)
        self.path, self.policy = path, self._migrated(policy) if self.has_first_defaults else policy
        self._refuse(
            migrations.differences_by_class(self.header["policy"], {"policy": self.policy})
        )

    def _migrated(self, policy: Policy) -> Policy:
        """`auto` once took a memory for its prices alone, where its oracle could not forget."""
        memory = self.header["policy"].get("policy.memory")
        if isinstance(policy, Auto) and policy.memory is None and memory:
            policy = replace(policy, memory=checked_memory(float(memory)))
        return migrations.with_first_defaults(policy)

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(f"{self.path} holds another policy: {'; '.join(differences[:3])}")

    def terms(self) -> AgentConfig:
        header, scaling = self.header, None
        if header["in_blocks"] is not None:
            names = (field.name for field in fields(Scaling) if field.name != "in_blocks")
            held: Any = {name: self.arrays.get(f"{_SPEC}scaling.{name}") for name in names}
            scaling = Scaling(**held, in_blocks=header["in_blocks"])
        shapes: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in header["spec"].items()}
        ranges, bulk = self.arrays[f"{_SPEC}ranges"], self.arrays.get(f"{_SPEC}bulk")
        spec = Spec(ranges, scaling=scaling, bulk=bulk, **shapes)
        encoder = (text := header["terms"]["encoder"]) and Encoder.from_json(text)
        return AgentConfig(**(header["terms"] | {"spec": spec, "encoder": encoder}))

    def rounds(self, terms: AgentConfig, seat: CompiledPolicy) -> Rounds:
        """As in a sweep, an edit to the user's code counts only if it changes what is computed."""
        header, own = self.header, seat.changing()
        is_compared = header["computation"] and header.get("build") == identity.build()
        if is_compared and header["computation"] != seat.computation():
            self._refuse(["its code, or a value that it reads, has changed"])
        stored, given = (
            {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}
            for arrays in (self.arrays, own)
        )
        self._refuse(identity.differences(stored, given))
        for name, array in own.items():
            array[...] = self.arrays[name]
        choices = {id: Open.of(*own) for id, *own in header["open"]}
        accounts = [Account(**own) for own in header["books"]["accounts"]]
        books, clock = Accounts(accounts, header["books"]["opening"]), Clock(**header["clock"])
        return Rounds(terms, seat, books, clock, choices, choices.get(header["latest"]))
