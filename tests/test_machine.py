"""The limits of a container, a Slurm job and a card."""

import os
from types import SimpleNamespace

import pytest

import cbwk_jax as cb
from cbwk_jax.core import checks
from cbwk_jax.core import machine as _machine

QUOTA, PERIOD = "cpu.cfs_quota_us", "cpu.cfs_period_us"
GB = 10**9


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in (files | {"groups": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(_machine, "MEMBERSHIP", tmp_path / "groups")
    monkeypatch.setattr(_machine, "MOUNTS", tmp_path)
    monkeypatch.setattr(
        _machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=9 * GB)
    )
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "50000 100000\n"}, 1),
        ("1:cpu,acct:/", {f"cpu,acct/{QUOTA}": "400\n", f"cpu,acct/{PERIOD}": "100\n"}, 4),
        ("1:cpu:/\n2:memory:/", {f"cpu/{QUOTA}": "-1\n", f"cpu/{PERIOD}": "100\n"}, 6),
        ("0::/", {"cpu.max": "900000 100000"}, 6),
    ],
)  # fmt: skip
def test_cores_stay_within_affinity_and_quota(membership, files, cores, groups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    groups(membership, files)
    assert _machine.usable_cores() == cores


@pytest.mark.parametrize(("granted", "cores"), [("2", 2), ("40", 6)])
def test_cores_stay_within_a_slurm_tasks_share(granted, cores, groups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    assert _machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/job/step", {"job/memory.max": 4 * GB, "job/step/memory.max": "max\n"}, 4),
        ("0::/", {"memory.max": 4 * GB, "memory.current": 3 * GB,
                  "memory.stat": f"anon {GB}\ninactive_file {GB}\nactive_file {GB}\n"}, 3),
        ("4:memory:/slurm", {"memory/slurm/memory.limit_in_bytes": 5 * GB,
                             "memory/slurm/memory.usage_in_bytes": 4 * GB,
                             "memory/slurm/memory.stat": f"total_inactive_file {GB}"}, 2),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 9),
    ],
)  # fmt: skip
def test_memory_stays_within_a_control_group(membership, files, free, groups):
    groups(membership, files)
    assert _machine.free_memory() == free * GB


@pytest.mark.parametrize(
    "job", [{"MEM_PER_NODE": 64}, {"MEM_PER_CPU": 16, "CPUS_ON_NODE": 4}], ids=["node", "cpu"]
)
def test_a_job_too_large_for_its_slurm_request_is_refused(job, groups, monkeypatch):
    env, policy = cb.envs.linear(), cb.policies.aupd(cb.oracles.ridge())
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(ValueError, match="n_trials=100000.*0.0 GB is free"):
        cb.run_trials(env, policy, 100, [5], 100_000)


def device(stats, process=0):
    return SimpleNamespace(memory_stats=lambda: stats, process_index=process)


def test_each_card_needs_room_for_its_own_share_and_cpus_share_the_host(groups):
    def check(devices, on_each):
        checks.fits_in_memory("it", "do less", on_each=on_each * GB, devices=devices)

    cards = [device({"bytes_limit": 20 * GB, "bytes_in_use": used * GB}) for used in (0, 5)]
    check([*cards, device({"bytes_limit": 0}, process=1)], on_each=15)
    with pytest.raises(ValueError, match="16.0 GB of memory on .* 15.0 GB is free"):
        check(cards, on_each=16)
    with pytest.raises(ValueError, match="10.0 GB of memory, and 9.0 GB is free"):
        check([device(None)] * 2, on_each=5)
