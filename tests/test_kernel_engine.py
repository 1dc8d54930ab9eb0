"""The kernel as an engine: choosing it, users' parts, threads, Ctrl-C and its cache."""

import inspect
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cbwk_jax as cb
from cbwk_jax.core.arrays import abstract
from cbwk_jax.engine.job import Rules
from cbwk_jax.kernel import Program, Unsupported, cache, program
from cbwk_jax.kernel.cpu import native
from cbwk_jax.runners.cpu import chunks, stages
from cbwk_jax.runners.cpu.fused import Run, Stages
from cbwk_jax.types import Decision, Estimate
from tests.helpers import linear_table, one_context
from tests.lanes import LANES, in_lanes

pytestmark = pytest.mark.usefixtures("on_cpu")
AUPD = cb.policies.aupd(cb.oracles.ridge())


@cb.component
class Free(cb.policies.Pacing):
    def init(self, problem):
        return 0  # a plain integer, which the first round turns into a float

    def prices(self, problem, state):
        return jnp.zeros_like(problem.budgets)

    def update(self, problem, state, observation, decision, feedback):
        return state + feedback.reward


@cb.component
class Printing(Free):
    def update(self, problem, state, observation, decision, feedback):
        jax.debug.print("round {}", observation.round)
        return state + feedback.reward


@cb.component
class Spectral(Free):
    def update(self, problem, state, observation, decision, feedback):
        return jnp.linalg.eigvalsh(jnp.eye(2) * feedback.reward)[0]


@cb.component
class Descending(cb.types.Oracle):
    """Gradient descent in the round. Its start and its refit use what only XLA has."""

    def init(self, task, draws):
        start = draws.normal("start", (task.n_targets, task.n_features))
        return 0.1 * start / jnp.linalg.svd(start, compute_uv=False)[0]

    def predict(self, task, state, observation):
        return Estimate.around(state @ observation.features.T, 0.1, task.ranges)

    def update(self, task, state, sample):
        slope = jax.grad(lambda w: ((w @ sample.features - sample.values) ** 2).sum())(state)
        return state - 0.2 * sample.weight * slope

    def refit_rounds(self, horizon):
        return (7, 40)

    def refit(self, task, state, rounds):
        return state / jnp.linalg.svd(state, compute_uv=False)[0] * (1 + 1 / rounds)


def composed(pacing):
    return cb.policies.compose(cb.oracles.exact(), pacing)


def assert_identical(first, second):
    chex.assert_trees_all_equal(*jax.device_get((first, second)))


def test_draws_are_the_scans():
    def drawn(trial, t):
        draws = cb.Draws.for_trial(9, trial).at(t)
        exact = draws.bits("a", (300,)), draws.uniform("b", (300,)), draws.integers("c", 77, (300,))
        return *exact, draws.integers("c", trial + 1), draws.normal("d", (3000,))

    args = [np.arange(LANES, dtype=np.uint32) * 200_000_033, np.arange(LANES, dtype=np.int32)]
    (*ours, normal), (*theirs, expected) = in_lanes(drawn, args), jax.jit(jax.vmap(drawn))(*args)
    assert_identical(ours, theirs)
    np.testing.assert_allclose(normal, expected, rtol=1e-5)


@pytest.mark.parametrize(("pacing", "operation"), [(Printing, "debug_print"), (Spectral, "eigh")])
def test_what_it_cannot_take_is_named_with_the_users_line_and_auto_scans(pacing, operation, capfd):
    job = one_context([1.0], [1.0]), composed(pacing()), 3, [9]
    line = inspect.getsourcelines(pacing.update)[1] + 1
    with pytest.raises(ValueError, match=f"`{operation}` at {__file__}:{line}:"):
        cb.run_trials(*job, engine="kernel")
    with pytest.warns(match=f"`{operation}` at {__file__}:{line}:.*The scan plays") as said:
        trials = cb.run_trials(*job)
    jax.effects_barrier()
    assert len(said) == 1 and trials.engine == "scan" and trials.reward == 3
    assert ("round 2" in capfd.readouterr().out) == (pacing is Printing)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(jnp.bfloat16).astype(float), "no type bfloat16"),
        (lambda x: (lax.complex(x, x) ** 2).real, "only move and add complex"),
        (lambda x: x.at[x.argmax()].apply(jnp.sin), "does not apply a function"),
        (lambda x: x + lax.dot(x, x, precision=lax.DotAlgorithmPreset.BF16_BF16_F32), "precision"),
        (lambda x: x.view(jnp.uint8)[:3] + x, "another shape or type"),
    ],
)
def test_a_variant_that_it_does_not_know_is_refused(function, message):
    with pytest.raises(Unsupported, match=message):
        Program(jax.make_jaxpr(function)(jnp.ones(3)))


def test_a_parameter_that_a_new_jax_adds_or_drops_is_refused():
    jaxpr = jax.make_jaxpr(lambda x: lax.cumsum(x))(jnp.ones(3))
    parameters = jaxpr.eqns[0].params
    parameters["exclusive"] = True
    with pytest.raises(Unsupported, match="`cumsum`.*does not know the parameter exclusive"):
        Program(jaxpr)
    del parameters["exclusive"], parameters["reverse"]
    with pytest.raises(Unsupported, match="expects the parameter reverse"):
        Program(jaxpr)


def test_xla_starts_and_refits_where_the_kernel_cannot():
    def play(seed, engine):
        policy = cb.policies.aupd(Descending())
        return cb.run_trials(linear_table(), policy, 60, [4, 30], 21, seed, engine=engine)

    kernel, scan = play(0, "auto"), play(0, "scan")
    assert kernel.engine == "kernel" and kernel.rounds.min() < 40 < kernel.rounds.max()
    chex.assert_trees_all_close(replace(kernel, engine="scan"), scan, rtol=1e-4, atol=1e-4)
    assert_identical(jax.jit(play, static_argnums=1)(0, "kernel"), kernel)
    assert jax.eval_shape(lambda: play(0, "auto")).engine == "scan"


def test_results_depend_on_no_thread_lane_width_or_chunk(monkeypatch):
    env, policy = linear_table(), cb.policies.paced(cb.oracles.logistic(growth=2))

    def play(n, first=0):
        return cb.run_trials(env, policy, 230, [3, 20, 500], n, first_trial=first, stop="paper")

    whole = play(45)
    assert whole.engine == "kernel" and len(np.unique(whole.rounds)) > 3
    monkeypatch.setattr(chunks, "_LARGE_ROUND", 0)  # so that many threads play runs one at a time
    for threads, seconds in [(1, 0.1), (5, 0), (40, 0.1)]:
        monkeypatch.setattr(stages, "usable_cores", lambda n=threads: n)
        monkeypatch.setattr(chunks, "_CHUNK_SECONDS", seconds)
        assert_identical(play(45), whole)
    few = play(3, first=37)
    assert_identical(
        (few.curve.prices, few.pulls), (whole.curve.prices[:, 37:40], whole.pulls[:, 37:40])
    )


def test_stopped_runs_give_up_their_lanes(monkeypatch):
    played, play_chunk = [], chunks.Worker._play_chunk

    def counted(self, runs, t, pause):
        end = play_chunk(self, runs, t, pause)
        played.append(len(runs) * (end - t))
        return end

    monkeypatch.setattr(chunks.Worker, "_play_chunk", counted)
    trials = cb.run_trials(one_context([1.0], [1.0]), composed(Free()), 9000, [50, 700, 9000], 40)
    assert 40 * 9750 == trials.rounds.sum() <= sum(played) < 40 * (9000 + 1.25 * 700 + 50 + 34)


def test_a_users_vmaps_add_lanes_and_change_no_bit():
    def play(seed, beta, pool):
        env, policy = (
            replace(linear_table(), pool=pool),
            cb.policies.aupd(cb.oracles.ridge(beta=beta)),
        )
        return cb.run_trials(env, policy, 40, [5, 9], 3, seed, trace=True)

    pool, betas = linear_table().pool, np.float32([0.1, 0.5])
    inner = jax.vmap(play, (None, 0, 2))
    both = jax.jit(jax.vmap(inner, (0, None, None)))(
        np.arange(3), betas, jnp.dstack([pool, pool**2])
    )
    assert both.engine == "kernel"
    assert_identical(jax.tree.map(lambda x: x[2, 1], both), play(2, 0.5, pool**2))


def test_float64_holds_inside_a_users_jit():
    def play(large):  # XLA waits for a pending input on a thread of its own
        return cb.run_trials(env, composed(Free()), 9, (large @ large @ large).mean()[None])

    with jax.enable_x64():
        env = one_context([1 / 3], [0.1])
        jitted, large = jax.jit(play), jnp.ones((500, 500))
        trials = [jitted(large @ large) for _ in range(3)][-1]
    assert trials.engine == "kernel" and abs(trials.reward.item() - 3) < 1e-15


def test_inside_a_users_shard_map():
    def total(seeds):
        return cb.run_trials(env, AUPD, 40, [5], 3, seeds[0], devices=jax.devices()[:1]).reward

    env, split = linear_table(), jax.P("seeds")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "seeds")
    mapped = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=split, out_specs=split))
    n = jax.device_count()
    assert_identical(mapped(np.arange(n)), np.vstack([total([seed]) for seed in range(n)]))


@pytest.mark.thorough
def test_derivatives_export_and_closures_fall_back_to_the_scan():
    def play(reward, engine="auto"):
        env = cb.envs.table([[[1.0]]], reward[None, None], [[[1.0]]])
        return cb.run_trials(
            env, composed(Free()), 10, [4], engine=engine, devices=jax.devices()[:1]
        )

    def total(reward):
        return play(reward).reward.sum()

    def closing(slope):
        models = cb.oracles.finite_class(lambda p, x: p * slope, [1.0])
        policy = cb.policies.greedy(cb.oracles.regression_bounds(models))
        return cb.run_trials(one_context([1.0], [1.0]), policy, 10, [4], devices=jax.devices()[:1])

    half = jnp.float32(0.5)
    assert jax.jvp(play, [half], [half])[0].engine == "scan"
    assert jax.jacfwd(total)(half) == 4 == jax.vmap(jax.jacfwd(jax.jit(total)))(half[None])
    assert jax.export.export(jax.jit(total))(half).call(half) == 2
    with pytest.raises(ValueError, match="no derivatives"):
        jax.jvp(lambda x: play(x, "kernel"), [half], [half])
    assert jax.eval_shape(closing, half).engine == "scan"
    with jax.disable_jit():
        assert play(half).engine == "scan"


@pytest.mark.parametrize(
    ("d", "n_runs", "is_alone"), [(8, 1, False), (64, 2, True), (64, 99, False), (400, 99, True)]
)
def test_large_runs_play_alone_if_few_or_too_large_for_the_cache(d, n_runs, is_alone):
    env, word = cb.envs.linear(n_arms=20, n_features=d, n_contexts=2), np.uint32(0)
    run = abstract(Run(env, AUPD, np.ones(env.spec.n_resources), word, word))
    assert (chunks.lanes_for(Stages.of(run, Rules(9, "strict")), n_runs, 2) == 1) == is_alone


@pytest.mark.thorough
def test_clearing_jaxs_caches_compiles_a_changed_part_again():
    @cb.component
    class Fixed(cb.types.Policy):
        def init(self, problem, draws):
            return None

        def decide(self, problem, state, observation, draws):
            return Decision(arm, 0.0, jnp.zeros(1), 1.0)

        def update(self, *args):
            return None

    for arm in (0, 1):
        assert (
            cb.run_trials(one_context([1.0, 2.0], [1.0, 1.0]), Fixed(), 5, [9]).pulls[0, 0, arm]
            == 5
        )
        jax.clear_caches()


@pytest.mark.thorough
def test_ctrl_c_ends_a_run_that_would_take_days():
    script = """
import signal
import cbwk_jax as cb
from cbwk_jax.runners.cpu.chunks import Worker
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
drop = Worker._drop_stopped
Worker._drop_stopped = lambda self, runs, t: (t > 1000 and print(flush=True)) or drop(self, runs, t)
cb.run_trials(cb.envs.linear(), cb.policies.aupd(cb.oracles.ridge()), 2 * 10**9, [1e12], 4000)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.parametrize("trouble", [None, "cut", "flipped", "swapped", "shared", "no folder"])
def test_a_troubled_cache_costs_only_time(trouble, tmp_path, monkeypatch):
    def doubles():
        return in_lanes(lambda x: 2 * x, [np.arange(LANES, dtype=np.int32)])[0][3] == 6

    compiled, compile = [], native.machine_code
    monkeypatch.setattr(native, "machine_code", lambda *args: compiled.append(1) or compile(*args))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert doubles()
    (entry,) = tmp_path.glob("cbwk-jax/kernels/*")
    in_lanes(lambda x: 3 * x, [np.arange(LANES, dtype=np.int32)])
    (other,), data = set(entry.parent.iterdir()) - {entry}, entry.read_bytes()
    damage = {
        "cut": data[:-9],
        "flipped": data[:200] + b"!" + data[201:],
        "swapped": other.read_bytes(),
    }
    entry.write_bytes(damage.get(trouble, data))
    if trouble == "shared":
        entry.chmod(0o666)
    if trouble == "no folder":
        entry.parent.rename(tmp_path / "moved")
        entry.parent.touch()
    assert doubles() and doubles()
    assert len(compiled) == 2 + {None: 0, "no folder": 2}.get(trouble, 1)


def test_the_cache_spares_planning_and_sees_each_constant(tmp_path, monkeypatch):
    def last(table):
        return in_lanes(lambda i: jnp.asarray(table)[i], [np.full(LANES, 4999, np.int32)])[0][0]

    planned, plan = [], program.Plan
    monkeypatch.setattr(program, "Plan", lambda *args: planned.append(1) or plan(*args))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tables = [np.append(np.zeros(n - 1), x) for n in (2000, 5000) for x in (3, 4, 3)]
    assert [*map(last, tables)] == [3, 4, 3] * 2 and len(planned) == 4


def test_a_full_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    def made(name):
        fresh = []
        cache.cached((name,), lambda: fresh.append(1) or bytes(68))
        for entry in tmp_path.glob("*/*/*"):
            os.utime(entry, (0, entry.stat().st_mtime - 9))  # the clock may tick coarsely
        return name * len(fresh)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    assert "".join(map(made, "abacab")) == "abcb" and len([*tmp_path.glob("*/*/*")]) == 2


def test_half_a_vector_plays_where_a_whole_one_outgrows_the_cache(monkeypatch, on_cpu):
    env, lanes = cb.envs.linear(n_arms=3, n_features=8, n_contexts=5), native.host().vectors.lanes
    run = abstract(Run(env, AUPD, np.ones(1), np.uint32(0), np.uint32(0)))
    own, whole = Stages.of(run, Rules(9, "strict")), cb.run_trials(env, AUPD, 9, [3], 21)
    monkeypatch.setattr(chunks, "CORE_CACHE", lanes * own.advance.program.matrix_bytes - 1)
    assert chunks.lanes_for(own, 21, 1) == (lanes // 2 if lanes > 4 else 1)
    np.testing.assert_array_equal(cb.run_trials(env, AUPD, 9, [3], 21).spent, whole.spent)
