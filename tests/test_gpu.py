"""The engines on a GPU, run on the CPU where there is no card. `--as-gpu` runs all tests so."""

import re
import warnings
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params

import cbwk_jax as cb
from cbwk_jax.engine.job import checked_job
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.kernel import GpuKernel, GpuProgram
from cbwk_jax.kernel.gpu import launch, layouts
from cbwk_jax.runners import choice, devices
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.runners.devices import compiler_options
from cbwk_jax.runners.gpu import card_check
from cbwk_jax.runners.gpu.scan_blocks import refit_together, with_few_lengths
from tests import gpu
from tests.cases import NAMES, PLAYERS, case, feature_cases, run
from tests.helpers import linear_table, one_context
from tests.test_contract import assert_replays_in_float64
from tests.test_engine import Faulty
from tests.test_guards import pacing
from tests.test_release import assert_pinned_totals, released_case

AUPD, CAPABILITY = PLAYERS["aupd"], launch.compute_capability


@pytest.mark.thorough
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


def on_a_card(jaxpr):
    """Its equations and those inside them, without the branches that are for other platforms."""
    for equation in jaxpr.eqns:
        inner = [*jaxprs_in_params(equation.params)]
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[platforms.index(None)]]
        yield equation
        yield from (x for each in inner for x in on_a_card(each))


@pytest.mark.parametrize("name", ["aupd", "boosted_trees", "neural"])
@pytest.mark.thorough(name=["boosted_trees", "neural"])
def test_no_loop_has_a_length_that_the_host_must_fetch(name, as_gpu):
    job = linear_table(), PLAYERS[name], 900, [9], 2
    equations = [*on_a_card(jax.make_jaxpr(lambda: cb.run_trials(*job, engine="scan"))().jaxpr)]
    names = {equation.primitive.name for equation in equations}
    assert "scan" in names and "while" not in names
    scatters = (x for x in equations if x.primitive.name.startswith("scatter"))
    assert all(x.outvars[0].aval.dtype != np.complex64 for x in scatters)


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
@pytest.mark.thorough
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


def runner_of(env, policy, n_trials=1, engine="auto", budget=40, **rules):
    stop = rules.pop("stop", "strict")
    job = checked_job(env, 70, [budget], n_trials, 0, 0, **rules)
    return choose_runner(engine, job, policy, job.rules(stop), tuple(jax.devices()[:1]))


CASES = {name: (*case(name), {}) for name in NAMES} | feature_cases()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough(name=set(CASES) - {"aupd", "boosted_trees", "late network", "logistic"})
def test_auto_takes_the_kernel_unless_it_refits_trees(name, as_gpu):
    """With `--thorough` each kernel must also pass its check."""
    env, policy, rules = CASES[name]
    with warnings.catch_warnings(action="error"):
        engine = runner_of(env, policy, **rules).engine
    assert engine == ("scan" if name == "boosted_trees" else "kernel")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough
def test_no_bit_depends_on_the_layout_or_the_neighbours(name, as_gpu, monkeypatch):
    def played(group, n_trials, first=0):
        monkeypatch.setattr(GpuProgram, "kernel", lambda program, n: program.layouts[group])
        options = {"trace": True, "engine": "kernel", "devices": jax.devices()[:1]} | rules
        trials = cb.run_trials(env, policy, 70, [12, 400], n_trials, first_trial=first, **options)
        assert trials.finite.all() and trials.rounds.max() > 40
        kept = jax.tree.leaves((trials.curve.prices, trials.curve.reward, trials.trace))
        return [np.asarray(x)[:, 3 - first : 5 - first].tobytes() for x in kept]

    env, policy, rules = CASES[name]
    is_trained = name in ("neural", "late network")  # by XLA, whose rounding follows the batch
    others = (19, 0) if is_trained else (2, 3)
    assert played(1, 19) == played(8, 19) == played(32, *others)


@pytest.mark.thorough
def test_a_sweeps_layout_suits_its_batches(as_gpu, monkeypatch):
    def layout(**options):
        with pytest.raises(LookupError) as stopped:
            options |= {"regret": False, "progress": False, "devices": jax.devices()[:1]}
            cb.sweep(linear_table(), {"aupd": AUPD}, 9, [9, 20], 5000, **options)
        return stopped.value.args[0]

    def launched(kernel, operands, far):
        raise LookupError((kernel.group, far.shape[0]))

    monkeypatch.setattr(GpuKernel, "launch", launched)
    monkeypatch.setattr(choice, "verify_on_card", lambda *_: None)
    assert layout() == (1, -(-2 * 5000 // 32))
    assert layout(batch_size=layouts.MANY_RUNS // 2) == (1, 64)
    assert layout(batch_size=50) == (32, 100)


@pytest.fixture
def new_process(tmp_path, monkeypatch, compared_with_jax):
    """It empties the cache. Calling it forgets what a process would know of the small job."""

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gpu.pretend(monkeypatch)
    segments, verify = [], card_check.verify_on_card
    monkeypatch.setattr(
        choice, "verify_on_card", lambda *args: segments.append(args[0]) or verify(*args)
    )

    def forget():
        for segment in segments:
            segment.faults.clear()

    yield forget
    forget()


@pytest.mark.thorough
def test_a_kernel_is_checked_once_for_each_card_and_driver(on_cpu, new_process, monkeypatch):
    def n_checks(n_trials=1):
        new_process()
        assert runner_of(linear_table(), AUPD, n_trials).engine == "kernel"
        return len(checks)

    checks, check = [], card_check._fault
    monkeypatch.setattr(card_check, "_fault", lambda *x: checks.append(1) or check(*x))
    n_checks()  # this process may still hold an earlier test's verdict
    assert [n_checks(), n_checks(), n_checks(9), n_checks(layouts.MANY_RUNS)] == [1, 1, 1, 2]
    monkeypatch.setattr(launch, "card_and_driver", lambda device: "another")
    assert n_checks() == 3


FAULTS = {
    "every run": "differs from JAX in 100%",
    "one thread": "different results for copies",
    "a long launch": "in one launch than in several",
    "the launch": "failed to compile or launch.*no such target",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.thorough(fault=set(FAULTS) - {"one thread"})
def test_a_faulty_kernel_sends_auto_to_the_scan(fault, on_cpu, new_process, monkeypatch):
    def faulty(kernel, operands, far):
        if fault == "the launch":
            raise RuntimeError("no such target")
        span = next(x for x in operands if x.shape == (2,) and x.dtype == np.int32)
        rows, is_hit = 40 if fault == "one thread" else slice(None), True
        is_hit = span[1] - span[0] > 30 if fault == "a long launch" else is_hit
        return [
            x.at[rows].multiply(1 + 0.01 * is_hit) if x.shape[1:] == (3, 3) else x
            for x in gpu.launch(kernel, operands, far)
        ]

    monkeypatch.setattr(GpuKernel, "launch", faulty)
    with pytest.warns(UserWarning, match=f"{FAULTS[fault]}.*the scan plays"):
        assert runner_of(linear_table(), AUPD, budget=1e-3).engine == "scan"  # it stops at once
    with pytest.raises(ValueError, match=FAULTS[fault]):
        runner_of(linear_table(), AUPD, engine="kernel")

    # A wrong result is remembered, but a launch may succeed another time.
    monkeypatch.setattr(GpuKernel, "launch", gpu.launch)
    new_process()
    with warnings.catch_warnings(action="ignore"):
        engine = runner_of(linear_table(), AUPD).engine
    assert engine == ("kernel" if fault == "the launch" else "scan")


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_an_old_card_gets_the_scan_with_a_warning(capability, on_cpu, new_process, monkeypatch):
    card = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(launch, "compute_capability", lambda _: CAPABILITY(card))
    with pytest.warns(UserWarning, match="8.0 or more.*The scan plays"):
        assert runner_of(linear_table(), AUPD).engine == "scan"
    assert CAPABILITY(SimpleNamespace(compute_capability="12.0")) == 12


def test_so_does_a_function_of_the_c_library(as_gpu):
    with pytest.warns(UserWarning, match="no `sinf` on a GPU.*The scan plays"):
        assert runner_of(one_context([1.0], [1.0]), pacing(jnp.sin)).engine == "scan"


@pytest.mark.thorough
def test_the_scan_stands_in_where_a_caller_transforms_the_kernel(as_gpu):
    def play(reward):
        env = cb.envs.table([[[1.0]]], reward[None, None], [[[1.0]]])
        return cb.run_trials(env, cb.policies.fixed(0), 10, [4], devices=jax.devices()[:1])

    def total(reward):
        return jitted(reward).reward.sum()

    jitted, half = jax.jit(play), jnp.float32(0.5)
    plain, mapped = jitted(half), jax.vmap(jitted)(jnp.float32([0.5, 2]))
    assert (plain.engine, plain.reward.item()) == ("kernel", 2)
    assert (mapped.engine, mapped.reward.ravel().tolist()) == ("scan", [2, 8])
    assert jax.jacfwd(total)(half) == 4
    assert jax.export.export(jax.jit(total))(half).call(half) == 2


def test_xla_is_asked_for_one_pointer_for_each_of_the_ptxs(on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda devices: False)
    monkeypatch.setattr(choice, "verify_on_card", lambda *_: None)
    played = jax.jit(lambda: run(linear_table(), AUPD, trace=False).reward)
    text = played.trace().lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "xla.gpu.ptx" in line)
    operands, results = (part.count("tensor<") for part in call.rpartition(" : (")[2].split("->"))
    assert operands + results == call.count(".param .u64") > 30
    assert call.count("stablehlo.output_operand_alias<") == results - 1
    assert "grid_x = 8," in call


@pytest.mark.parametrize("engine", ["scan", "kernel"])
@pytest.mark.thorough
def test_auto_resumes_a_sweep_on_the_engine_that_began_it(engine, tmp_path, as_gpu):
    swept = partial(cb.sweep, linear_table(), {"aupd": AUPD}, 9, [4], regret=False, batch_size=3)
    swept(3, out=tmp_path, engine=engine, progress=False)
    resumed = swept(6, out=tmp_path, progress=False)
    assert resumed.engine == engine
    xr.testing.assert_equal(resumed, swept(6, engine=engine, progress=False))
