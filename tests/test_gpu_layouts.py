"""The compiler's two layouts for a GPU: their barriers, their memory, and what `ptxas` makes."""

import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cbwk_jax.kernel import GpuKernel
from cbwk_jax.kernel.gpu import layouts, warps
from cbwk_jax.kernel.gpu.groups import InGroups
from cbwk_jax.kernel.gpu.picks import with_picks_recomputed
from cbwk_jax.kernel.planning.plan import Plan
from experiments.speed.assemble_kernels import CARDS, assembled, n_instructions
from experiments.speed.assemble_kernels import program_of as of_job
from experiments.speed.gpu_jobs import JOBS
from tests import gpu
from tests.lanes import IN_GROUPS, LANES, THREADS, assert_like_jax, draw, in_lanes, program_of

pytestmark = pytest.mark.usefixtures("on_cpu")


def roomy(x, i):
    """It has arrays of three sizes of number, with constant and with computed indices."""
    outer = lax.fori_loop(0, 3, lambda _, y: y[::-1] @ y % 7, x[:, None] * x)
    small = lax.fori_loop(0, i, lambda _, y: y.T @ y % 5, outer[:12, :12])
    keys = jax.vmap(jax.random.key)(x).at[i].set(jax.random.key(1))
    totals = outer.at[i].add(1).astype(jnp.int8).cumsum(0), (outer > 2).T.cumsum(1)
    return *totals, x.sort(), small, jax.random.key_data(keys)


def roomy_arguments():
    random = np.random.default_rng(0)
    return [random.integers(9, size=shape, dtype=np.int32) for shape in [(LANES, 20), LANES]]


@pytest.mark.parametrize("room", [2**10, warps.MOST_NEAR_BYTES])
def test_what_shared_memory_cannot_hold_goes_to_the_cards(room, monkeypatch):
    monkeypatch.setattr(warps, "MOST_NEAR_BYTES", room)
    assert_like_jax(roomy, roomy_arguments(), targets=[THREADS, 4, 32])
    program, outs = program_of(roomy, roomy_arguments())
    rendered = GpuKernel(program, [False] * (len(outs) + 2), 4).rendered
    assert 0 < rendered.near_bytes <= room and bool(rendered.far_bytes) == (room == 2**10)


def test_no_two_threads_touch_the_same_byte():
    args = roomy_arguments()
    program, outs = program_of(roomy, args)
    kernel = GpuKernel(program, [False] * (len(outs) + 2), THREADS)
    arrays = [np.zeros((LANES, *out.shape), out.dtype) for out in outs] + args
    used = *kernel.rendered.reads, *kernel.rendered.writes
    operands = [np.int32(LANES), *(arrays[x.detail] for x in used)]
    after = [gpu.run_threads(kernel, operands, 1, [thread]) for thread in range(warps.WARP)]
    for area in (0, -1):  # shared memory, and the card's
        n_touching = sum(areas[area] != gpu.POISON for areas in after)
        assert n_touching.max() == 1


def exchanges(x):
    """All threads read an element, one overwrites it, and then each needs what it had read."""
    return lax.fori_loop(0, 3, lambda _, y: y.at[y[9] % 2].add(1)[::-1] + y[y[9] % 2], x)


@pytest.mark.parametrize("missing", ["before", "after"])
def test_a_missing_barrier_is_noticed(missing, monkeypatch):
    def every_other(self, barrier=InGroups._barrier):
        written.append(self)
        if len(written) % 2 != (missing == "before"):
            barrier(self)

    args, written = [draw(np.random.default_rng(0), "int32", (20,), 0)], []
    assert_like_jax(exchanges, args, targets=[IN_GROUPS])
    monkeypatch.setattr(InGroups, "_barrier", every_other)
    with pytest.raises(gpu.Race, match="order of the threads"):
        in_lanes(exchanges, args, target=IN_GROUPS)


def test_a_barrier_that_names_other_runs_threads_is_noticed(monkeypatch):
    monkeypatch.setattr(
        InGroups, "_barrier", lambda self: self.w.do("call void @gpu.barrier(i32 -1)")
    )
    with pytest.raises(gpu.Race, match="different barriers"):
        in_lanes(exchanges, [np.ones((LANES, 20), np.int32)], target=IN_GROUPS)


def picks(table, row, matrix, padding):
    x = table[row].reshape(20, 16)
    widths = jnp.sqrt(((x @ matrix) ** 2).sum(1)) / 3
    estimates = jnp.pad(matrix[:3] @ x.T + widths, ((0, 0), padding), constant_values=0.5)
    best = (estimates[0] - estimates[1]).argmax()
    return [lax.dynamic_index_in_dim(estimates, i, 1) for i in (best, row, 22 - row)]


def pick_arguments():
    random = np.random.default_rng(0)
    table, matrix = (random.random((LANES, *x), np.float32) for x in [(9, 320), (16, 16)])
    return [table, random.integers(9, size=LANES, dtype=np.int32), matrix]


@pytest.mark.parametrize("padding", [(0, 0), (1, 2)])
def test_a_picked_row_is_computed_again_with_the_same_bits(padding):
    function = partial(picks, padding=padding)
    first = assert_like_jax(function, pick_arguments(), [(0,)], [THREADS], ulps=32)
    np.testing.assert_equal(in_lanes(function, pick_arguments(), (0,), IN_GROUPS), first)


def test_so_the_other_rows_are_not_kept():
    def kept_whole(graph):
        plan = Plan(graph, [False] * 3 + [True, False, False], "threads")
        local = {x for loop in plan.fused.values() for x in loop.local}
        return {x.shape for x in plan.buffers if x not in local}

    graph = program_of(partial(picks, padding=(0, 0)), pick_arguments())[0].graph
    assert (3, 20) in kept_whole(graph) - kept_whole(with_picks_recomputed(graph))


def test_a_long_chain_before_a_pick_needs_no_deep_recursion():
    def chain(x, i):
        for k in range(600):
            x = x * 3 + k
        return x[i]

    assert_like_jax(chain, roomy_arguments(), targets=[THREADS])


def test_the_sign_of_a_zero_is_the_same_in_each_layout():
    def extremes(x, zero):
        return jnp.maximum(x, zero), jnp.minimum(zero, x)

    with jax.enable_x64():
        args = [np.resize([0.0, -0.0], (LANES, 7)), np.resize([0.0, 0.0, -0.0], LANES)]
        found = [in_lanes(extremes, args, target=target) for target in (THREADS, 4)]
    np.testing.assert_array_equal(*np.signbit(found))


def test_no_compiler_sees_a_divisor_that_only_one_layout_knows():
    def quotients(x):
        known = jnp.arange(41.0, 46)
        return x / known, jnp.sqrt(known) * x, x / 7, 1 / x

    program, _ = program_of(quotients, [np.ones((1, 5), np.float32)])
    ptx = GpuKernel(program, [False] * 5, THREADS).ptx
    constants = dict(re.findall(r"mov\.b32\s+(%\w+), (\w+);", ptx))
    operands = re.findall(r"(div\.full|sqrt\.approx|rcp\.approx)\.ftz\.f32 .*, (%\w+);", ptx)
    assert len(operands) == 20 and not re.search(r"\b(div|sqrt|rcp)\.rn", ptx)
    assert [constants[x] for _, x in operands if x in constants] == [
        str(np.float32(7).view(np.int32))
    ] * 5


@pytest.mark.parametrize(
    ("name", "group", "kib", "spilled", "instructions"),
    [
        ("reference", 1, 19.0, 48, 2992),
        ("auto", 8, 20.1, 0, 11248),
        ("64 features", 32, 22.1, 0, 5312),
        ("128 features", 32, 60.8, 0, 10440),
    ],
)
@pytest.mark.thorough(name={"auto", "128 features"})
def test_kernels_are_like_those_that_were_timed(name, group, kib, spilled, instructions, tmp_path):
    """The figures are those of the kernels that were timed on an H100, from `ptxas` 13.0."""
    program = of_job(*JOBS[name].make())
    kernel = program.kernel(layouts.MANY_RUNS)
    assert (kernel.group, program.kernel(layouts.MANY_RUNS - 1).group) == (group, 32)
    assert round(kernel.rendered.near_bytes / 1024, 1) <= kib and not kernel.rendered.far_bytes
    assert not re.search(r"\b(add|mul)\.(ftz\.)?f32", kernel.ptx)  # which `ptxas` may fuse
    if not shutil.which("ptxas"):
        pytest.skip("NVIDIA's assembler is absent")
    usages = [assembled(kernel, card, tmp_path / card) for card in CARDS]
    assert usages[-1].spilled <= spilled
    assert not shutil.which("nvdisasm") or n_instructions(tmp_path / "sm_90") <= 1.1 * instructions
