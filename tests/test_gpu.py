"""What only a GPU does, run on the CPU, and its kernel's PTX. `--as-gpu` runs all tests so."""

import re
import shutil
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cbwk_jax as cb
from cbwk_jax.cli.doctor.reference import reference_job
from cbwk_jax.engine import choice, devices
from cbwk_jax.engine.compiling import compiler_options
from cbwk_jax.engine.gpu_scan import with_few_lengths
from cbwk_jax.engine.refits import refit_together
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.kernel import GpuKernel, Unsupported
from cbwk_jax.kernel.threads import WARP
from experiments.assemble_kernels import SHARED, assembled, kernel_of
from tests import gpu
from tests.cases import PLAYERS, run
from tests.helpers import linear_table, one_context
from tests.lanes import THREADS, assert_like_jax, program_of
from tests.test_contract import assert_replays_in_float64
from tests.test_engine import Faulty
from tests.test_release import assert_pinned_totals, released_case
from tests.test_sweep import sample, sample_sweep

AUPD = PLAYERS["aupd"]


def test_a_gpus_engines_play_what_the_cpus_kernel_plays(on_cpu, monkeypatch):
    trees = cb.oracles.boosted_trees(n_trees=2, depth=2, n_bins=4, first_refit=30, growth=1.7)
    policy = cb.policies.aupd(trees, cost_oracle=cb.oracles.ridge())
    job = linear_table(null_arm=False), policy, 450, [9, 900], 20

    expected = cb.run_trials(*job, engine="kernel", devices=jax.devices()[:1])
    gpu.pretend(monkeypatch)
    monkeypatch.setattr(devices, "card_room", lambda _: 2**20)  # several groups to a refit
    for engine, name in [("auto", "scan"), ("kernel", "kernel")]:
        trials = cb.run_trials(*job, engine=engine, devices=jax.devices()[:1])
        assert trials.engine == name and trials.rounds.min() < 30
        same = np.isclose(trials.curve.reward, expected.curve.reward, rtol=1e-5).all(axis=2)
        assert same.mean() > 0.9 and (trials.rounds == expected.rounds)[same].all()


def test_its_kernels_trace_is_the_releases_and_float64s(as_gpu):
    env, policy = released_case("paced")
    kernel = run(env, policy, engine="kernel")
    assert cb.invariants.check(kernel)
    assert_pinned_totals("paced", kernel)
    assert_replays_in_float64(env, policy, kernel)


@given(st.integers(1, 10**6), st.lists(st.floats(0, 1), max_size=30))
def test_segments_are_cut_into_few_lengths_and_keep_their_ends(horizon, shares):
    points = curve_rounds(horizon)
    ends = np.union1d(points, [1 + int(share * (horizon - 1)) for share in shares])
    cut = with_few_lengths(ends, points)
    lengths = np.diff(cut, prepend=0)
    assert set(ends) <= set(cut) and cut[-1] == horizon and lengths.min() > 0
    assert len(set(lengths)) <= 7 and len(cut) <= 100 + 70 * len(shares)


@pytest.mark.parametrize("name", ["aupd", "boosted_trees", "neural"])
def test_no_loop_has_a_length_that_the_host_must_fetch(name, as_gpu):
    text = str(jax.make_jaxpr(lambda: cb.run_trials(linear_table(), PLAYERS[name], 900, [9], 2))())
    assert "scan[" in text and "while[" not in text
    assert not re.search(r"c64\[[\d,]*\] = scatter", text)


@pytest.mark.parametrize("room", [1, 3000, 2**30])
def test_a_block_is_refitted_in_groups_that_fit(room):
    def refit(scale, state):
        return state[0], scale * (state[0][:, None] * state[0]).sum()

    states, scales = (jnp.arange(56.0).reshape(7, 8), jnp.zeros(7)), jnp.arange(7.0)
    refitted = jax.jit(lambda waiting: refit_together(refit, scales, states, waiting, room))
    expected = scales * states[0].sum(axis=1) ** 2
    chex.assert_trees_all_close(refitted(np.arange(7) == 3), (states[0], expected))
    chex.assert_trees_all_close(refitted(np.zeros(7, bool)), states)
    at_once = re.search(r"tensor<(\d+)x8x8xf32>", refitted.lower(np.zeros(7, bool)).as_text())[1]
    assert int(at_once) == {1: 1, 3000: 2, 2**30: 7}[room]


def test_a_block_follows_the_cards_free_memory_and_xla_times_nothing():
    def card(free):
        stats = {"bytes_limit": 2**36, "bytes_in_use": 2**36 - free}
        return SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)

    assert devices.largest_block(2**21, [card(2**36)]) == 2**13
    assert devices.largest_block(2**21, [card(2**36), card(5 * 2**30)]) == 2**9
    assert devices.largest_block(2**10, [card(2**36)]) == 2**15
    assert compiler_options.__wrapped__(card(1))["xla_gpu_autotune_level"] == 0


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_curves_summed_on_the_devices_are_the_hosts(on_cpu, monkeypatch, tmp_path):
    def swept(name):
        env = one_context([1000.0, 1000.001], [1.0, 1.0])  # a spread far below float32's squares
        policies = {"f": cb.grid(lambda v: cb.policies.uniform(Faulty()), v=[1])}
        options = {"batch_size": 12, "progress": False, "out": tmp_path / name}
        results = cb.sweep(env, policies, 20, [9, 99], 19, **options, engine="scan")
        return results, [np.load(path)["reference"] for path in sorted(options["out"].glob("t*"))]

    expected, witnesses = swept("host")
    gpu.pretend(monkeypatch)
    found, ours = swept("device")
    assert 0 < expected.finite.mean() < 1 and expected.curve_reward_std.max() > 0
    xr.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-3)
    np.testing.assert_allclose(found.curve_reward_std, expected.curve_reward_std, atol=3e-4)
    np.testing.assert_allclose(*(np.concatenate(w, axis=2) for w in (ours, witnesses)), rtol=1e-6)


@pytest.mark.parametrize("fault", ["one thread's numbers", "a later round"])
def test_a_kernel_that_differs_from_the_scan_raises(fault, on_cpu, monkeypatch):
    def faulty(kernel, operands, far):
        span = next(x for x in operands if x.shape == (2,) and x.dtype == np.int32)
        is_hit = span[1] - span[0] > 1 if fault == "a later round" else True
        return [
            x.at[5].multiply(1 + 0.01 * is_hit) if x.shape[1:] == (3, 3) else x
            for x in gpu.launch(kernel, operands, far)
        ]

    gpu.pretend(monkeypatch)
    monkeypatch.setattr(GpuKernel, "launch", faulty)
    horizon = 20 + len(fault)  # a shape of its own, so that no other test meets this program
    with pytest.raises(RuntimeError, match='differs from the scan.*engine="scan"'):
        cb.run_trials(
            linear_table(), AUPD, horizon, [99], 8, engine="kernel", devices=jax.devices()[:1]
        )


def roomy(x, i):
    """Its arrays are too many for shared memory, and of three sizes of number."""
    outer = lax.fori_loop(0, 3, lambda _, y: y[::-1] @ y % 7, x[:, None] * x)
    return outer.at[i].add(1).astype(jnp.int8).cumsum(0), (outer > 2).T.cumsum(1), x.sort()


def test_a_thread_keeps_to_its_own_column_of_either_memory(on_cpu):
    args = [
        np.random.default_rng(0).integers(9, size=shape, dtype=np.int32) for shape in [(35, 20), 35]
    ]
    assert_like_jax(roomy, args, targets=[THREADS])
    program, outs = program_of(roomy, args)
    kernel = GpuKernel(program, [False] * 5)
    arrays = [np.zeros((1, *out.shape), out.dtype) for out in outs] + [x[:1] for x in args]
    operands = [np.int32(1), *(arrays[x.detail] for x in (*kernel.reads, *kernel.writes))]
    near, *_, far = gpu.run_threads(kernel, operands, 1)
    for area in (near, far):
        touched = (area.reshape(-1, WARP, 4) != gpu.POISON).any(axis=(0, 2))
        assert touched.tolist() == [True] + [False] * (WARP - 1)


def test_an_old_card_and_the_c_library_are_refused(on_cpu):
    def card(capability):
        return SimpleNamespace(compute_capability=capability, device_kind="Tesla T4")

    args = [np.ones((1, 3), np.float32)]
    cube, sine = (
        GpuKernel(program_of(f, args)[0], [False] * 2) for f in (lambda x: x**0.3, jnp.sin)
    )
    cube.check(card("12.0"))
    for capability in ("7.5", "gfx942"):
        with pytest.raises(Unsupported, match="8.0 or more.*Tesla T4"):
            cube.check(card(capability))
    with pytest.raises(Unsupported, match="no `sinf` on a GPU"):
        sine.check(card("9.0"))


def test_xla_is_asked_for_one_pointer_for_each_of_the_ptxs(on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda devices: False)
    monkeypatch.setattr(GpuKernel, "check", lambda *_: None)
    monkeypatch.setattr(
        choice, "raise_if_disputed", lambda share: None
    )  # its callback needs a card
    played = jax.jit(lambda: run(linear_table(), AUPD, engine="kernel", trace=False).reward)
    text = played.trace().lower(lowering_platforms=("cuda",)).as_text()
    call = next(line for line in text.splitlines() if "xla.gpu.ptx" in line)
    operands, results = (part.count("tensor<") for part in call.rpartition(" : (")[2].split("->"))
    assert operands + results == call.count(".param .u64") > 30
    assert call.count("stablehlo.output_operand_alias<") == results - 1


@pytest.mark.skipif(not shutil.which("ptxas"), reason="NVIDIA's assembler is absent")
@pytest.mark.parametrize("name", ["reference", "linear"])
def test_the_ptx_assembles_and_spills_nothing(name):
    kernel = kernel_of(*reference_job() if name == "reference" else (cb.envs.linear(), AUPD))
    assert not kernel.far_bytes and not re.search(r"\b(add|mul)\.(ftz\.)?f32|approx", kernel.ptx)
    for card in SHARED:
        usage = assembled(kernel, card)
        assert usage.spilled == usage.stack == 0 and usage.warps >= 1


def test_auto_does_not_resume_on_a_gpus_kernel(tmp_path, as_gpu):
    with pytest.raises(ValueError, match='with engine="kernel".*"auto" on a CPU'):
        sample_sweep(sample("format-3", tmp_path), 4)
