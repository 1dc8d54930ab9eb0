"""A saved agent: a NumPy `.npz` of plain arrays, one of which is a header in JSON."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.agent.accounts import Account, Accounts
from cbwk_jax.agent.choices import OpenChoice
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.core.description import description
from cbwk_jax.core.files import written_whole
from cbwk_jax.core.scaling import Scaling
from cbwk_jax.data._encoder import Encoder
from cbwk_jax.engine.edits import has_users_code
from cbwk_jax.engine.in_place import on_host
from cbwk_jax.engine.steps import PendingCosts
from cbwk_jax.storage import identity, migrations
from cbwk_jax.types import Policy, Spec

FORMAT = 3
_HEADER = "cbwk_agent"
_SHAPES = ("n_arms", "n_features", "null_arm", "arm_names", "resource_names", "shared_context")
_SCALING = [field.name for field in fields(Scaling) if field.name != "in_blocks"]
Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


def contents(rounds: Rounds, has_first_defaults: bool) -> Contents:
    """A copy, so that the agent can go on while it is written."""
    config, spec = rounds.config, rounds.config.spec
    settings = asdict(replace(config, spec=None, encoder=None))  # type: ignore[arg-type]
    header = {
        "format": FORMAT,
        "config": settings | {"encoder": config.encoder and config.encoder.as_json()},
        "spec": {name: getattr(spec, name) for name in _SHAPES},
        "in_blocks": spec.scaling and spec.scaling.in_blocks,
        "accounts": asdict(rounds.accounts),
        "clock": asdict(rounds.clock),
        "open": [[id, *choice.fields()] for id, choice in rounds.open.items()],
        "latest": rounds.latest and rounds.clock.round - 1,
        "reward_correction": rounds.reward_correction,
        "has_first_defaults": has_first_defaults,
    }
    arrays = rounds.compiled.arrays() | {"spec.ranges": spec.ranges, "spec.bulk": spec.bulk}
    arrays |= {f"spec.scaling.{name}": getattr(spec.scaling, name, None) for name in _SCALING}
    return header, on_host({name: x for name, x in arrays.items() if x is not None})


def _is_an_agent(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def write(path: Path, policy: Policy, compiled: CompiledPolicy, made: Contents) -> None:
    if path.is_file() and path.stat().st_size and not _is_an_agent(path):
        raise ValueError(f"{path} holds something other than an agent; name another file")
    header, arrays = made[0] | {"policy": description({"policy": policy})}, made[1]
    header["computation"] = has_users_code(policy) and compiled.computation()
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
        self.path, self.is_old = path, version < FORMAT
        if self.is_old:
            self.header = migrations.agent_header(self.header)
            self.arrays = migrations.agent_spec(self.arrays)
        self.has_first_defaults, stored = self.header["has_first_defaults"], self.header["policy"]
        if self.has_first_defaults:
            policy = migrations.first_agent_policy(policy, stored)
        self.policy = policy
        if self.is_old:
            self._refuse(migrations.differences_by_class(stored, {"policy": policy}))
        else:
            self._refuse(identity.differences(stored, description({"policy": policy})))

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(f"{self.path} holds another policy: {'; '.join(differences[:3])}")

    def config(self) -> AgentConfig:
        header, scaling = self.header, None
        if header["in_blocks"] is not None:
            held: Any = {name: self.arrays.get(f"spec.scaling.{name}") for name in _SCALING}
            scaling = Scaling(**held, in_blocks=header["in_blocks"])
        shapes: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in header["spec"].items()}
        ranges, bulk = self.arrays["spec.ranges"], self.arrays.get("spec.bulk")
        spec = Spec(ranges, scaling=scaling, bulk=bulk, **shapes)
        encoder = (text := header["config"]["encoder"]) and Encoder.from_json(text)
        return AgentConfig(**(header["config"] | {"spec": spec, "encoder": encoder}))

    def rounds(self, config: AgentConfig, compiled: CompiledPolicy) -> Rounds:
        header, own = self.header, compiled.arrays()
        is_compared = header["computation"] and header["build"] == identity.build()
        if is_compared and header["computation"] != compiled.computation():
            self._refuse(["its code, or a value that it reads, has changed"])
        arrays = migrations.agent_arrays(self.arrays, own) if self.is_old else self.arrays
        stored, given = (
            {k: f"{x.dtype}{list(x.shape)}" for k, x in each.items() if not k.startswith("spec.")}
            for each in (arrays, own)
        )
        self._refuse(identity.differences(stored, given))
        for name, array in own.items():
            array[...] = arrays[name]
        choices = {id: OpenChoice.of(*own) for id, *own in header["open"]}
        each = (x | {"pending": PendingCosts(**x["pending"])} for x in header["accounts"]["each"])
        accounts = Accounts([Account(**own) for own in each], header["accounts"]["opening"])
        clock, latest = Clock(**header["clock"]), choices.get(header["latest"])
        rounds = Rounds(config, compiled, accounts, clock, choices, latest)
        rounds.reward_correction = header["reward_correction"]
        if self.is_old:
            migrations.agent_open_choices(rounds, self.arrays)
        return rounds
