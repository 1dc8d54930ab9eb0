"""Sweeps in other processes: killed and resumed, and spread over two."""

import socket
import subprocess
import sys
import time

import pytest
import xarray as xr

import cbwk_jax as cb

SCRIPT = """
import sys, jax
out, cache, engine, n_devices, *cluster = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(n_devices))
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    jax.distributed.initialize(
        address, 2, int(cluster[1]), coordinator_bind_address=address,
        cluster_detection_method="deactivate", initialization_timeout=100,
    )
else:
    jax.config.update("jax_compilation_cache_dir", cache)
import cbwk_jax as cb
env = cb.envs.linear(n_arms=4, n_features=3, n_contexts=20, n_resources=2, null_arm=True)
policies = {"aupd": cb.policies.aupd(cb.oracles.ridge())}
options = {"batch_size": 8, "progress": False, "engine": engine}
results = cb.sweep(env, policies, 2000, [60, 900], 235, out=out, **options)
print(float(results.reward.sum()))
"""


@pytest.fixture(scope="module", params=["kernel", "scan"])
def start(tmp_path_factory, request):
    cache, started = tmp_path_factory.mktemp("compiled"), []

    def launch(out, *arguments):
        command = [sys.executable, "-c", SCRIPT, *map(str, (out, cache, request.param, *arguments))]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert start(out, 2).wait(300) == 0
    return cb.load(out)


@pytest.mark.thorough
def test_killed_and_resumed_equals_unbroken_bit_for_bit(start, unbroken, tmp_path):
    for pattern, n in [("experiment.json", 1), ("trials-*", 7)]:
        process = start(tmp_path, 2)
        while len(list(tmp_path.glob(pattern))) < n:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
        process.wait()
    with pytest.warns(UserWarning, match="unfinished"):
        cb.load(tmp_path)
    assert start(tmp_path, 2).wait(300) == 0
    xr.testing.assert_identical(cb.load(tmp_path), unbroken)


@pytest.mark.thorough
def test_two_processes_equal_one_bit_for_bit(start, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [start(tmp_path, 1, port, rank) for rank in (0, 1)]
    for process in processes:
        assert process.wait(300) == 0
        assert float(process.stdout.read().split()[-1]) == float(unbroken.reward.sum())
    xr.testing.assert_identical(cb.load(tmp_path), unbroken)
