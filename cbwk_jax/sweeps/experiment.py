"""Whether a folder holds the experiment that a call describes: its settings, then its code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.draws import STREAM_VERSION
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.measuring import as_given
from cbwk_jax.identity.code import IN_THIS_PYTHON, comparable, describe_code
from cbwk_jax.identity.edits import recompile_if_changed
from cbwk_jax.storage.identity import SOURCE, are_equal, describe
from cbwk_jax.storage.manifest import Manifest
from cbwk_jax.sweeps import replay
from cbwk_jax.sweeps.dataset import Batch
from cbwk_jax.sweeps.grids import Variant, candidates, stack_alike
from cbwk_jax.sweeps.programs import means_program, policy_program


def _another_experiment(changes: list[str]) -> str:
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    return f"holds a different experiment: {'; '.join(changes[:3])}{more}. Name another folder"


def changes(stored: dict[str, str], wanted: dict[str, str], keys: Any) -> list[str]:
    def change(key: str) -> str:
        if key.endswith((IN_THIS_PYTHON, SOURCE)):
            return f"the code of {key.removesuffix(IN_THIS_PYTHON).removesuffix(SOURCE)} changed"
        return f"{key} was {stored.get(key, 'unset')} and is now {wanted.get(key, 'unset')}"

    return [change(key) for key in keys if not are_equal(stored.get(key), wanted.get(key))]


@dataclass(frozen=True)
class Experiment:
    job: Job
    variants: list[Variant]
    stop: str
    regret: bool

    def described(self, with_code: bool = False) -> dict[str, str]:
        job = self.job
        contents = {
            "seed": job.seed,
            "horizon": job.horizon,
            "budgets": job.budgets,
            "stop": self.stop,
            "periods": job.periods,
            "carry_over": job.carry_over,
            "regret": self.regret,
            "random_stream": STREAM_VERSION,
            "precision": job.budgets.dtype.name,
            "policy names": ", ".join(variant.name for variant in self.variants),
            "env": as_given(job.env),
            "tuning trials": {v.name: v.tuning.n_trials for v in self.variants if v.tuning},
            "policies": {variant.name: variant.policy for variant in candidates(self.variants)},
        }
        return dict(describe("", contents, with_code=with_code))

    def has_settings(self, earlier: Manifest) -> bool:
        return not self._other_settings(earlier["experiment"], self.described())[0]

    def _other_settings(self, stored: Any, now: dict[str, str]) -> tuple[list[str], list[str]]:
        """What differs in the settings, and in the sources that formats 1 and 2 hold among them."""
        keys = {**stored, **now}
        if keys != now:
            now = self.described(with_code=True) | now
        sources = [key for key in keys if key.endswith(SOURCE)]
        settings = (key for key in keys if key not in sources)
        return changes(stored, now, settings), changes(stored, now, sources)

    def computation(self) -> Manifest:
        """The manifest's entries `code` and `programs`."""
        variants = candidates(self.variants)
        firsts = {members[0].name: members[0].policy for members, _ in stack_alike(variants)}
        parts = {"env": as_given(self.job.env)} | {f"policies.{v.name}": v.policy for v in variants}
        code, (leaves, structure) = describe_code(parts), jax.tree.flatten(parts)
        recompile_if_changed(structure, code)
        programs = {repr(n): policy_program(self.job, p, self.stop) for n, p in firsts.items()}
        if self.regret:
            programs["the env"] = means_program(self.job)
        shapes = str(abstract(leaves)), self.job.rules(self.stop), self.regret
        recompile_if_changed((structure, shapes), programs)
        return {"programs": programs, "code": code}

    def edited_sources(self, folder: Path, earlier: Manifest, wanted: Manifest) -> list[str]:
        """Raise ValueError for other settings, or for edits that change what is computed.

        Formats 1 and 2 cannot tell such an edit from a reworded comment, so theirs are returned.
        """
        found, sources = self._other_settings(earlier["experiment"], wanted["experiment"])
        if found:
            raise ValueError(f"{folder} {_another_experiment(found)}")
        programs, code = earlier["programs"], earlier["code"]
        other = [name for name in programs if programs[name] != wanted["programs"].get(name)]
        edits = changes(code, wanted["code"], comparable(code, wanted["code"]))
        if other and edits:
            found = [f"{other[0]} computes something else", *edits]
            raise ValueError(f"{folder} {_another_experiment(found)}")
        return [] if programs else sources


def replayed_difference(
    earlier: Manifest,
    wanted: Manifest,
    edits: list[str],
    stored: list[Batch],
    play: Callable[[Job, int, int], Batch],
    job: Job,
) -> str:
    """Equal traces settle it, unless the user's code may hide something, as in a callback."""
    if not stored or (earlier["programs"] == wanted["programs"] and not wanted["code"]):
        return ""
    found = replay.difference(stored, play, job, wanted["labels"], is_suspect=bool(edits))
    return found and _another_experiment([found, *edits])


def check_engines(folder: Path, earlier: Manifest, wanted: Manifest) -> None:
    for name, engine in earlier["engines"].items():
        if wanted["engines"][name] != engine:
            raise ValueError(
                f'{folder} played {name!r} with engine="{engine}", and rounding differs '
                'between engines. Resume it on that engine, or with engine="auto" on a CPU, '
                "or name another folder"
            )
