"""Seeded random programs, run on the kernel's four targets beside XLA.

`python -m tests.random_programs START STOP` checks those seeds, and prints each that fails.

Values are int32 arrays of any shape. Integers wrap, so long programs agree exactly.
"""

import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from cbwk_jax.kernel import Program
from cbwk_jax.kernel.gpu.layouts import GROUPS
from tests.lanes import ALONE, LANES, THREADS, draw, run_program

SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 10, 32]  # these suit each way to keep an array
LARGEST = 400  # elements; a larger value is cut down
DEEPEST = 3
MODES = ["clip", "fill"]


def fitted(x, shape):
    """Any array, made to have this shape."""
    shape = tuple(shape)
    if x.shape == shape[len(shape) - x.ndim :]:
        return jnp.broadcast_to(x, shape)
    return jnp.resize(x, shape) if x.size else jnp.zeros(shape, x.dtype)


class Writer:
    """Each method in `SIMPLE` and `NESTED` traces one step, on the `values` made so far."""

    def __init__(self, seed, depth, values):
        self.random, self.depth, self.values = np.random.default_rng(seed), depth, list(values)

    def below(self, n):
        return int(self.random.integers(n))

    def one_of(self, options):
        return options[self.below(len(options))]

    def shape(self, rank):
        return tuple(self.one_of(SIZES[: -2 if rank > 1 else None]) for _ in range(rank))

    def any(self, shape=None):
        x = self.one_of(self.values)
        return x if shape is None else fitted(x, shape)

    def latest(self, rank=0):
        x = self.values[-1]
        return x if x.ndim >= rank and x.size else fitted(x, self.shape(rank))

    def indices(self, shape, n):
        """Some are out of range, on either side."""
        return (self.any(shape) % (n + 3) - 1).astype(self.one_of(["int32", "int32", "int8"]))

    def block(self):
        """A function of any arrays. JAX may trace it twice, so it has its own seed."""
        seed, length, outer = self.below(2**31), 1 + self.below(2), self.any()
        return lambda *args: Writer(seed, self.depth + 1, [outer, *args]).steps(length)

    def steps(self, length):
        for _ in range(length):
            nests = self.depth < DEEPEST and self.random.random() < 0.5 / (1 + self.depth / 2)
            x = getattr(self, self.one_of(NESTED if nests else SIMPLE))().astype(jnp.int32)
            self.values.append(x.ravel()[-LARGEST // 8 :] if x.size > LARGEST or x.ndim > 4 else x)
        return self.values[-1]

    def elementwise(self):
        x = self.latest()
        y = self.any(x.shape[self.below(x.ndim + 1) :])
        choose = [jnp.add, jnp.multiply, jnp.bitwise_xor, jnp.maximum, lambda x, y: (x > y) + x]
        return self.one_of([*choose, lambda x, y: jnp.where(x > y, y, x - 1)])(x, y)

    def rearrange(self):
        x = self.latest(1)
        axis = self.below(x.ndim)
        pads = [(self.below(3), self.below(3) - 1, self.below(2)) for _ in x.shape]
        return self.one_of(
            [
                lambda: x.transpose(self.random.permutation(x.ndim)),
                lambda: jnp.flip(x, axis).T.reshape(x.shape),
                lambda: jnp.concatenate([x, self.any(x.shape)], axis),
                lambda: jnp.stack([x, self.any(x.shape), -x], axis),
                lambda: lax.slice_in_dim(x, self.below(2), None, 1 + self.below(2), axis),
                lambda: lax.pad(x, self.any(()), pads),
            ]
        )()

    def along_an_axis(self):
        x = self.latest(1)
        axis = self.below(x.ndim)
        other = (x.shape[axis], *self.shape(self.below(2)))
        return self.one_of(
            [
                lambda: self.one_of([jnp.sum, jnp.max, jnp.argmin, jnp.any])(x, axis),
                lambda: self.one_of([lax.cumsum, lax.cummax])(x, axis, bool(self.below(2))),
                lambda: self.one_of([jnp.sort, jnp.argsort])(x, axis),
                lambda: lax.top_k(x, 1 + self.below(x.shape[-1]))[self.below(2)],
                lambda: jnp.tensordot(x, self.any(other), (axis, 0)),
                lambda: lax.reduce(x, 0, lax.bitwise_xor, (axis,)),
            ]
        )()

    def _key(self, x, each):
        """NumPy's fancy indexing, by index arrays of the shape `each`."""
        return tuple(
            self.one_of([self.indices(each, n), slice(None), slice(n // 2, None), n - 1])
            for n in x.shape[: 1 + self.below(x.ndim)]
        )

    def gather(self):
        x, each = self.latest(1 + self.below(2)), self.shape(self.below(3))
        sizes, axis = [1 + self.below(n) for n in x.shape], self.below(x.ndim)
        along = (*x.shape[:axis], *self.shape(1), *x.shape[axis + 1 :])
        return self.one_of(
            [
                lambda: x.at[self._key(x, each)].get(mode=self.one_of(MODES), fill_value=7),
                lambda: lax.dynamic_slice(x, [self.any(()) % 9 - 2 for _ in x.shape], sizes),
                lambda: jnp.take_along_axis(x, self.indices(along, x.shape[axis]), axis, "fill"),
            ]
        )()

    def scatter(self):
        x, how = self.latest(1 + self.below(2)), self.one_of(UPDATES)
        if how == "slice":
            patch = self.any([1 + self.below(n) for n in x.shape])
            return lax.dynamic_update_slice(x, patch, [self.any(()) % 9 - 2 for _ in x.shape])
        # Where two indices meet, the order of `set` is not defined.
        place = x.at[self._key(x, self.shape(0 if how == "set" else self.below(3)))]
        values = self.any(jax.eval_shape(place.get).shape)
        return getattr(place, how)(values, mode=self.one_of(MODES))

    def grad(self):
        """Of small whole numbers, so that floats are exact too."""
        x = (self.latest(1) % 3).astype(float)
        w, key, n = (self.any(x.shape) % 3).astype(float), self._key(x, self.shape(1)), self.any(())
        function = self.one_of(
            [
                lambda x: (x * w).at[key].get(mode="fill", fill_value=0) ** 2,
                lambda x: x.at[key].add(2.0, mode="drop") * w * x,
                lambda x: jnp.sort(x) * jnp.cumsum(x * w, 0),
                lambda x: lax.scan(lambda c, row: (c + row, c * row), w[0], x, reverse=True)[1],
                lambda x: lax.cond(n % 2 == 0, lambda x: x * x[::-1], lambda x: w * x, x),
                lambda x: jnp.tensordot(x, x * w, (0, 0)),
            ]
        )
        return jax.grad(lambda x: function(x).sum())(x)

    def vmap(self):
        x, inner = self.latest(1), self.block()
        axis = self.below(x.ndim)
        mapped = self.any((x.shape[axis], *self.shape(self.below(2)))) + self.below(3)
        return jax.vmap(inner, (0, None, axis), -self.below(2))(mapped, self.any(), x)

    def while_loop(self):
        x, y, inner = self.latest(), self.any(), self.block()
        passes = self.one_of([x, y]).sum() % 4

        def step(carry):
            i, x, y = carry
            return i + 1 + y.sum() % 2, fitted(inner(i, y, x), x.shape), fitted(x, y.shape)

        i, x, y = lax.while_loop(lambda carry: carry[0] < passes, step, (0, x, y))
        return x + i + y.sum()

    def fori_loop(self):
        x, inner = self.latest(), self.block()
        passes = self.one_of([3, x.sum() % 3, self.any(()) % 3])
        return lax.fori_loop(0, passes, lambda i, x: fitted(inner(i, x), x.shape) + 1, x)

    def cond(self):
        x, blocks = self.latest(), [self.block() for _ in range(2 + self.below(2))]
        branches = [lambda y, x, f=f: fitted(f(y, x), x.shape) for f in blocks]
        return lax.switch(self.one_of([x, self.any()]).sum() % 5 - 1, branches, self.any(), x)

    def scan(self):
        rows, first, inner = self.latest(1), self.any(), self.block()

        def step(carry, row):
            made = inner(carry, row)
            return fitted(made, carry.shape) + carry, made

        last, stacked = lax.scan(step, first, rows, reverse=bool(self.below(2)))
        return stacked + last.sum()


SIMPLE = ["elementwise", "rearrange", "along_an_axis", "gather", "scatter", "grad"]
NESTED = ["vmap", "vmap", "vmap", "while_loop", "fori_loop", "cond", "scan"]
UPDATES = ["slice", "set", "add", "subtract", "multiply", "min", "max"]


def random_case(seed, length):
    """A jaxpr whose results replace its first arguments, as the engine has it; and arguments."""
    top = Writer(seed, 0, [])
    shapes = [top.shape(top.below(3)), top.shape(2), (), top.shape(1), top.shape(2)]

    def program(*args):
        writer = Writer([seed, 1], 0, args[::-1] if seed % 2 else args)
        last = writer.steps(length)
        # No element of a result may go unchecked, so each is also folded into a sum.
        checksum = (last.ravel() * jnp.arange(1, 2 * last.size, 2)).sum()
        return writer.any(shapes[0]), fitted(last, shapes[1]), checksum

    args = [draw(top.random, "int32", shape, 0.1) for shape in shapes]
    shared = [False] * 3 + (top.random.random(2) < 0.5).tolist()
    return jax.make_jaxpr(program)(*(x[0] for x in args)), args, shared


def _by_xla(jaxpr, args, shared):
    """XLA's simplifier aborts the process on a few programs, and a few others need it."""
    lanes = [
        [x if same else x[lane] for x, same in zip(args, shared, strict=True)]
        for lane in range(LANES)
    ]
    lowered = jax.jit(jaxpr_as_fun(jaxpr)).lower(*lanes[0])
    quick = {"xla_backend_optimization_level": 0}
    try:
        compiled = lowered.compile(quick | {"xla_disable_hlo_passes": "algsimp"})
    except jax.errors.JaxRuntimeError:
        compiled = lowered.compile(quick)
    return [compiled(*lane) for lane in lanes]


def check(seed, length=2):
    jaxpr, args, shared = random_case(seed, length)
    args = [np.array(x[0]) if same else x for x, same in zip(args, shared, strict=True)]
    each = _by_xla(jaxpr, args, shared)
    program = Program(jaxpr)
    for target in (None, ALONE, THREADS, GROUPS[1 + seed % (len(GROUPS) - 1)]):
        found = run_program(program, [x.copy() for x in args], shared, target)
        for i, expected in enumerate(zip(*each, strict=True)):
            np.testing.assert_array_equal(found[i], expected, f"result {i}, target {target}")


if __name__ == "__main__":
    gc.set_threshold(50_000)  # tracing makes many objects, and little garbage
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
        if seed % 1000 == 999:
            jax.clear_caches()
