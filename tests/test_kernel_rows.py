"""The kernel's ways with large arrays: fused loops, vectors within one run, and gathers."""

import jax.numpy as jnp
import numpy as np
import pytest

from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.planning.plan import Plan
from tests.lanes import ALONE, IN_GROUPS, LANES, THREADS, assert_like_jax, in_lanes, program_of

pytestmark = pytest.mark.usefixtures("reference_on_cpu")
N, D = 23, 28  # neither is a whole number of vectors, or of a fused loop's passes


def by_rows(table, row, matrix):
    x = table[row].reshape(N, D)
    norms, scale = ((x[:, :17] @ matrix[:17]) ** 2).sum(1), jnp.sqrt(abs(matrix)).sum()
    cubes = jnp.concatenate([x, 2 * x], 1).reshape(N, 7, 8)[:, ::2].max(2)
    return [y / y.max() for y in (matrix.T @ x.T, norms * scale + x[:, 3], norms[::-1], cubes)]


def square(table, row, matrix):
    x = table[row, : N * N].reshape(N, N)
    return [y / y.max() for y in (x @ x, x + 2 * x.T)]


def across_rows(table, row, matrix):
    x = jnp.sin(table[row].reshape(N, D)[:, :N])
    patched = matrix.at[row % 3, 2:].add(x[0, :17]).at[row + jnp.arange(9) // 2, 0].add(x[1, :9])
    total = matrix[0, :1].at[jnp.zeros(9, int) + row % 2].add(x[2, :9], mode="clip")
    return total, x @ x, x + x.T, x - x.mean(0), x > 0.5, matrix @ x[0, :19], patched


def arguments():
    random = np.random.default_rng(0)
    table, matrix = (random.random((LANES, *x), np.float32) for x in [(9, N * D), (D, 19)])
    return [table, random.integers(9, size=LANES, dtype=np.int32), matrix]


@pytest.mark.parametrize("function", [by_rows, square, across_rows])
def test_every_target_has_the_same_bits_and_they_are_right(function, monkeypatch):
    first = assert_like_jax(function, arguments(), [(0,)], [None], ulps=32, atol=40)
    for vectors in (16, 32, True, True), (8, 16):
        monkeypatch.setattr(native.Target, "vectors", native.Vectors(*vectors))
        for target in None, ALONE:
            np.testing.assert_equal(in_lanes(function, arguments(), (0,), target), first)


@pytest.mark.parametrize("function", [by_rows, square, across_rows])
def test_so_have_a_gpus_layouts(function):
    first = assert_like_jax(function, arguments(), [(0,)], [THREADS], ulps=32, atol=40)
    np.testing.assert_equal(in_lanes(function, arguments(), (0,), IN_GROUPS), first)


@pytest.mark.parametrize(("function", "is_whole"), [(by_rows, False), (across_rows, True)])
def test_a_tables_row_is_never_whole_if_all_its_users_go_by_rows(function, is_whole):
    program, outs = program_of(function, arguments())
    plan = Plan(program.graph, [False] * len(outs) + [True, False, False], "lanes")
    local = {x.shape for loop in plan.fused.values() for x in loop.local}
    assert local.isdisjoint({(N, D), (N, N)}) == is_whole
