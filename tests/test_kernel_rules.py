"""Every rule of the compiler, and random programs made of them, against JAX."""

import functools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from cbwk_jax.core.float64 import in_float64
from cbwk_jax.kernel import Unsupported
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.lowering import primitives
from tests import random_programs
from tests.lanes import (
    ALONE,
    FLOATS,
    IN_GROUPS,
    LANES,
    THREADS,
    assert_like_jax,
    draw,
    in_lanes,
    narrowed,
    program_of,
)

pytestmark = pytest.mark.usefixtures("reference_on_cpu")
COMPARE = "eq ne lt le gt ge max min"
NUMBERS = "add sub mul div rem"
BITS = "bitwise_and bitwise_or bitwise_xor"
SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"
EXACT = "neg abs sign floor ceil round is_finite square stop_gradient"
SMOOTH = "sqrt rsqrt exp exp2 expm1 log log1p tanh logistic erf erfc erf_inv cbrt"
ANGLES = "sin cos tan asin acos atan sinh cosh asinh acosh atanh"
TYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "float32"]


def each(names, *args):
    return {name: getattr(lax, name)(*args) for name in names.split()}


def floats(x, y):
    return (
        each(f"{COMPARE} {NUMBERS}", x, y)
        | each(EXACT, x)
        | {
            "rint": jnp.round(x),
            "clamp": lax.clamp(y, x, jnp.abs(y)),
            "powers": [lax.integer_pow(x, n) for n in (0, 1, 3, -2)],
            "types": [x.astype(t) for t in TYPES],
            "bits": lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"),
            "same": lax.optimization_barrier((jnp.copy(x), jax.device_put(y))),
        }
    )


def functions(x, y):
    angle = jnp.clip(x, -20, 20)
    more = {"log2": jnp.log2(x), "small": lax.log1p(1e-6 * x) + lax.expm1(1e-6 * x)}
    return each(SMOOTH, x) | each(ANGLES, angle) | each("pow atan2", x, y) | more


def integers(x, y):
    signed = each("abs", x) if jnp.issubdtype(x.dtype, jnp.signedinteger) else {}
    return (
        each(f"{COMPARE} {NUMBERS} {BITS} {SHIFTS}", x, y)
        | signed
        | {
            "one": each("neg sign bitwise_not", x),
            "by literals": [x // 3, x % 7, x >> 2, lax.div(x, ~x.dtype.type(0)), x**3],
            "types": [x.astype(t) for t in TYPES],
            "select": lax.select_n((x % 3).astype(jnp.int32), x, y, x + y),
            "folds": [f(x) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.sort)],
            "bits": [f(x, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
        }
    )


def booleans(x, y):
    return each(f"{COMPARE} {BITS}", x, y) | {
        "more": [~x, x.all(), x.any(), x.argmax(), x.sum(), x @ y, jnp.sort(x)],
        "types": [x.astype(t) for t in TYPES],
    }


def shapes(x, y):
    return [
        x.T.reshape(5, 7)[::-1, 1::2],
        lax.reshape(x, (35,), (1, 0))[3:30].reshape(3, 9).T,
        jnp.concatenate([x, y[None], -x]),
        jnp.concatenate([x[:, 0], y]) * 2,
        jnp.stack(jnp.unstack(x)[:3], axis=1),
        jnp.split(x, [2, 3])[2],
        jnp.tile(x[:2], (2, 3)),
        lax.pad(x, y[0], [(2, -1, 0), (-1, 2, 2)]),
        jnp.pad(x, ((0, 0), (0, 1))) + jnp.eye(5, 8),
        jnp.concatenate([x[:0], x]).sum(0) + x[:, :0].sum(),
        jnp.diag(x) + jnp.empty(5) + np.arange(5.0) ** 2,
    ]


def reads(x, i):
    rows = jnp.abs(i[:3, None]) % 5
    return [
        x[i[0]],
        x[i, 2],
        x[:, i[:2]],
        x[i[1], i[2]],
        x[0, :3][i],
        x[::-1, ::-1][i[3]],
        x.reshape(-1)[i],
        jnp.take(x, i, axis=1),
        jnp.take(x, i.astype(jnp.uint8), axis=0, mode="clip"),
        jnp.take_along_axis(x[:3], rows, axis=1),
        [jnp.asarray(np.arange(n) ** 2)[i] for n in (9, 5000)],
        lax.dynamic_slice(x, (i[0], i[1]), (2, 5)),
        lax.dynamic_slice(x, (i[0], i[1]), (5, 2), allow_negative_indices=False),
        lax.dynamic_slice(x, tuple(i[:2].astype(jnp.uint32)), (1, 4)),
        jnp.roll(x[0], i[0] % 7),
        [jnp.searchsorted(jnp.sort(x[0]), x[1], side) for side in ("left", "right")],
    ]


def writes(x, i):
    y = x[0, :6]
    return [
        x.at[i[0]].set(x[1]),
        x.at[i[0], 1:4].set(7.0, mode="clip"),
        [getattr(x.at[i, 1], op)(y) for op in ("add", "subtract", "multiply", "min", "max")],
        x[0, :3].at[i[1]].add(1.0).at[i[2]].set(5.0),
        jnp.zeros(4, bool).at[i].max(y > 0),
        jax.vmap(lambda row, j: row.at[j].add(1.0))(x, i[:5]),
        jnp.asarray(np.arange(5000)).at[i[0]].add(1).sum(),
        jnp.bincount(i % 9, length=7),
        lax.dynamic_update_slice(x, -x[:2, :3], (i[0], i[1])),
    ]


def orders(x, i):
    return [
        [f(x, axis=axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for axis in (0, None)],
        jnp.sort(x, axis=0),
        jnp.argsort(x.reshape(-1)),
        jnp.lexsort((x[0, :6], i % 2)),
        lax.top_k(x, 3),
        [f(x, 1, reverse) for f in (lax.cummax, lax.cummin) for reverse in (False, True)],
        jnp.cumsum(i),
    ]


def sums(x, y):
    long = jnp.outer(jnp.arange(9.0), x.reshape(-1))
    return [
        [x.sum(), x.sum(0), x.prod(1), (x * y).sum(1), long.sum() / 99],
        [x @ y, x.T @ x, x[:, 0] @ x, ((x @ jnp.outer(y, y)) ** 2).sum(1) / 999],
        jnp.einsum("abi,aci->bca", x[:4].reshape(2, 2, 7), x[1:].reshape(2, 2, 7)),
        lax.dot(
            (x > 0).astype(jnp.int8), (y > 0).astype(jnp.int8), preferred_element_type=jnp.int32
        ),
        [x.cumsum(0), lax.cumprod(x, 1, reverse=True), lax.cumlogsumexp(x, 1)],
        lax.reduce(x, 0.0, lambda a, b: abs(a) + abs(b), (1,)),
        jax.grad(lambda y: jax.checkpoint(jax.nn.softplus)(x @ y).sum() + jnp.arcsin(y / 9)[2])(y),
    ]


def matrices(x, y):
    square = x[:, :5] + 4 * jnp.eye(5)[::-1]
    gram, wide = square @ square.T + jnp.eye(5), jnp.abs(x[:3, :3]) + 3 * jnp.eye(3)
    sides = [(x[:3], True, True, False), (x[:3], True, False, True), (x[:, :3], False, True, False)]
    return [
        [jnp.linalg.cholesky(jnp.stack([gram, square])), jnp.linalg.inv(gram)],
        [
            jnp.linalg.solve(gram[::-1], y[:5]),
            lax.linalg.lu(square[:, :4]),
            jnp.linalg.slogdet(gram),
        ],
        [
            lax.linalg.triangular_solve(
                wide, b, left_side=left, lower=lower, transpose_a=flip, unit_diagonal=flip
            )
            for b, left, lower, flip in sides
        ],
    ]


def pairs(x, i):
    z = lax.complex(x, x[::-1] * 2)
    sums = jnp.where(i[0] > 0, z, 0).at[i].add(z[0]).T[1:3] + z[1, 2]
    return sums.real, sums.imag, z[i[1], :2].sum().imag, sums


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, slope: (2 * slope,))


def control(x, i):
    def swap(carry, row):
        a, b, table = carry
        return (b[::-1], a + row, table.at[i[0]].set(a) - table[2]), (a[0], table[1])

    def nested(k, table):
        return lax.fori_loop(0, i[1] % 4, lambda j, t: t.at[j].add(t[k] + x[0]), table)

    return [
        lax.cond(i[0] > 2, lambda x: jnp.sort(x) + 1, lambda x: x, x),
        lax.switch(i[1], [jnp.abs, lambda x: x[::-1], lambda x: x + x[0]], x),
        lax.scan(swap, (x[0], x[1], x), x, reverse=True),
        lax.fori_loop(0, 3, nested, x),
        lax.while_loop(lambda c: c[0] < i[2] % 9, lambda c: (c[0] + 2, c[1].T + 1), (0, x[:, :5])),
        lax.scan(lambda c, row: (c + 1, row), x[0, 0], x[:0]),
        in_float64(lambda x: x.astype(jnp.float64) / 3 + x.argmax(), x[0]),
        lax.platform_dependent(x, tpu=jnp.negative, default=doubled),
    ]


def random_bits(words, i):
    key, r = jax.random.wrap_key_data(words), jax.random
    keys = r.split(r.fold_in(key, i[0]), (2, 3))
    with jax.ensure_compile_time_eval():
        constant = r.key(5)
    picked = [keys.T[i[1] % 3], jnp.where(i[2] > 0, r.key(i[3]), constant), r.clone(key)]
    return [
        [r.key_data(x) for x in (*picked, jax.vmap(r.fold_in, (None, 0))(key, i))],
        [r.bits(key, (3,), t) for t in ("uint8", "uint32")] + [r.bits(r.PRNGKey(i[0]))],
        [jax.vmap(r.uniform)(keys[0]), r.bernoulli(key, 0.3, (5,)), r.randint(key, (4,), -2, 9)],
        [r.permutation(key, i), r.choice(key, 5, (2,), p=jnp.arange(5.0))],
    ]


def distributions(words, x):
    key, r, positive = jax.random.wrap_key_data(words), jax.random, 0.2 + x * x
    return [
        [f(key, (2,)) for f in (r.normal, r.exponential, r.laplace)],
        [r.gamma(key, positive), r.beta(key, positive, 2.0), r.categorical(key, x)],
        [r.truncated_normal(key, -1.0, positive), lax.lgamma(positive + 3)],
        r.poisson(key, 9 * positive[0]) if jax.__version_info__ < (0, 12) else 0,
        lax.nextafter(jnp.append(x, 0.0)[:, None], np.float32([[0, -9, 9]])).view(jnp.int32),
    ]


def pair(dtype):
    return [(dtype, (6,)), (dtype, (6,))]


TABLE, INDICES, ROW = ("float32", (5, 7)), ("int32", (6,)), ("float32", (7,))
WORDS = "uint32", (2,)
GROUPS = {
    **{f"floats {t}": (floats, pair(t)) for t in ("float32", "float64")},
    **{f"functions {t}": (functions, pair(t)) for t in ("float32", "float64")},
    **{f"integers {t}": (integers, pair(t)) for t in ("int32", "uint32", "int8", "uint64")},
    "booleans": (booleans, pair("bool")),
    "shapes": (shapes, [TABLE, ROW]),
    "sums": (sums, [TABLE, ROW]),
    "matrices": (matrices, [TABLE, ROW]),
    **{f.__name__: (f, [TABLE, INDICES]) for f in (reads, writes, orders, pairs, control)},
    "random bits": (random_bits, [WORDS, INDICES]),
    "distributions": (distributions, [WORDS, ROW]),
    "reads float64": (reads, [("float64", (5, 7)), ("int64", (6,))]),
}


EDGES = {"sums": 0.03, "matrices": 0, "distributions": 0}
TOLERANCES = {"functions": (64, 0), "sums": (32, 64), "matrices": (64, 64)}
TOLERANCES["distributions"] = 256, 8


def arguments(name):
    random = np.random.default_rng(0)
    args = [draw(random, *kind, edges=EDGES.get(name, 0.3)) for kind in GROUPS[name][1]]
    # Whether a sum of huge numbers overflows depends on its order.
    return [np.where(np.isfinite(x), x.clip(-3, 3), x) for x in args] if name in EDGES else args


def check(name, **options):
    ulps, atol = TOLERANCES.get(name.split()[0], (2, 0))
    with jax.enable_x64("64" in name):
        assert_like_jax(GROUPS[name][0], arguments(name), ulps=ulps, atol=atol, **options)


@pytest.mark.parametrize("name", GROUPS)
def test_rules_agree_with_jax(name):
    kinds = GROUPS[name][1]
    check(
        name, sharings=[(), (0,), (1,)] if TABLE in kinds else [(), (0, 1)][: 2 - (WORDS in kinds)]
    )


@pytest.mark.thorough
@pytest.mark.parametrize("is_wide", [False, True])
def test_random_bits_follow_jaxs_settings(is_wide):
    with jax.threefry_partitionable(is_wide), jax.enable_x64(is_wide):
        assert_like_jax(random_bits, arguments("random bits"), ulps=0)


def test_every_rule_is_met(monkeypatch):
    met = set()

    def noting(equation, args, apply=primitives._apply_rule):
        met.add(equation.primitive.name)
        return apply(equation, args)

    monkeypatch.setattr(primitives, "_apply_rule", noting)
    for name, (function, _) in GROUPS.items():
        with jax.enable_x64("64" in name):
            program_of(function, arguments(name))
    newer = {"empty", "log2", "one_minus_square"}
    newer = newer if jax.__version_info__ < (0, 11) else set()
    assert set(primitives.RULES) - met <= newer | {
        "call_hi_primitive",
        "empty2",
    }  # of some versions only


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", [None, THREADS])
def test_our_own_series_are_good_to_a_few_roundings(dtype, target):
    random, shape = np.random.default_rng(0), (LANES, 2000)
    wide = 10 ** random.uniform(-30, 30, shape)
    near = random.uniform(-1, 1, shape) * 10 ** random.uniform(-4, 1.9, shape)
    share = np.tanh(near / 11)
    args = [x.astype(dtype) for x in (wide, near, share)]

    def ours(wide, near, share):
        logs = lax.log(wide), lax.log1p(wide), lax.log1p(share)
        return *logs, lax.exp(near), lax.expm1(near), lax.tanh(near), lax.erf_inv(share)

    with jax.enable_x64(dtype == "float64"):
        found = in_lanes(ours, args, target=target)
    wide, near, share = (x.astype(float) for x in args)
    exact = np.log(wide), np.log1p(wide), np.log1p(share), np.exp(near), np.expm1(near)
    exact += np.tanh(near), special.erfinv(share)
    np.testing.assert_allclose(found, exact, rtol=4 * np.finfo(dtype).eps)


def test_powers_are_the_c_librarys_at_every_edge():
    values = np.float32([*FLOATS, -2, 3, -3, 0.3, 1.0001, 2**24 + 2, 37.5])
    x, y = (np.resize(z, (LANES, 13)) for z in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(float), y.astype(float)).astype(np.float32)
    exact[abs(exact) < np.finfo(np.float32).tiny] *= 0
    (found,) = in_lanes(lax.pow, [x, y])
    np.testing.assert_allclose(found, exact, rtol=1.2e-7)
    np.testing.assert_array_equal(*np.signbit([found, exact])[:, ~np.isnan(exact)])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are x86-64's")
@pytest.mark.parametrize("dropped", [("avx512",), ("avx", "fma", "f16c", "vaes", "vpclmul")])
@pytest.mark.parametrize("name", ["floats float32", "reads", "reads float64", "sums", "control"])
@pytest.mark.thorough(name=["reads float64", "control"])
def test_narrower_vectors_agree_too(name, dropped):
    target = narrowed(*dropped)
    assert target.vectors.lanes == (4 if "avx" in dropped else 8)
    check(name, sharings=[(0,)], targets=[target])


def test_sixteen_lanes_agree_on_any_processor(monkeypatch):
    monkeypatch.setattr(native.Target, "vectors", native.Vectors(16, 32, masks=True))
    for name in ("reads", "sums", "writes"):
        check(name, sharings=[(0,)], targets=[None, ALONE])


@pytest.mark.parametrize(
    ("target", "machine", "lanes"),
    [
        (native.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183, 4),
        (native.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512vl"), 62, 16),
    ],
)
def test_other_processors_compile(target, machine, lanes):
    for name in ("functions float32", "reads", "sums", "control"):
        program, outs = program_of(GROUPS[name][0], arguments(name))
        kernel = program.kernel([False] * len(outs) + [True, False], target)
        code = native.machine_code(kernel.render()[0], target)
        assert kernel.lanes == lanes and code[:4] == b"\x7fELF" and code[18] == machine


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.thorough(seed=range(8, 60))
def test_random_programs_agree(seed):
    random_programs.check(seed, length=2 if seed < 50 else 8)


@pytest.mark.parametrize("target", [None, THREADS, IN_GROUPS, ALONE])
def test_each_loop_under_vmap_ends_when_its_own_test_fails(target):
    def count(n):
        return lax.fori_loop(0, n, lambda i, v: v + 1.0, 0.0)

    def counts(t):
        table = t + jnp.arange(10).reshape(2, 5)
        return jax.vmap(count)(t + jnp.array([1, 5, 0])), jax.vmap(jax.vmap(count))(table)

    t = np.arange(LANES, dtype=np.int32) % 4
    few, nested = in_lanes(counts, [t], target=target)
    np.testing.assert_array_equal(few, t[:, None] + [1, 5, 0])
    np.testing.assert_array_equal(nested, t[:, None, None] + np.arange(10).reshape(2, 5))


@pytest.mark.parametrize("function", [lambda v: v, lambda v: np.float32(3)])
def test_a_function_at_indices_is_refused_even_if_it_has_no_operation(function):
    with pytest.raises(Unsupported, match="does not apply a function at indices"):
        program_of(lambda x: x.at[1].apply(function), [np.ones((1, 4), np.float32)])


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        return functools.reduce(lambda x, k: (x ^ k)[::-1], range(400), x)

    assert_like_jax(chain, [draw(np.random.default_rng(0), "int32", (9,))])
