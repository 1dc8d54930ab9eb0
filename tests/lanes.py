"""Running any JAX function through the kernel, beside `jax.vmap` of the same."""

import contextlib
import functools

import jax
import numpy as np

from cbwk_jax.kernel import GpuKernel, KernelCall, Program, Refused
from cbwk_jax.kernel.cpu import native
from tests import gpu

LANES = 35  # never a whole number of vectors, or of warps
# A target is None for lanes, the code for one run, or the threads that a GPU gives each run.
ALONE, THREADS, IN_GROUPS = "alone", 1, 8
TARGETS = [None, THREADS]  # `--thorough` adds the others
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1.5, np.nan, np.inf, -np.inf, 3e38, -3e9, 1e-30, 100.0]


def narrowed(*dropped):
    """This processor without the features whose names start like these."""
    host = native.host()
    features = [f"-{f[1:]}" if f[1:].startswith(dropped) else f for f in host.features.split(",")]
    return host._replace(features=",".join(features))


def draw(random, dtype, shape, edges=0.3):
    """Seeded values, of which a share are the awkward ones."""
    dtype, shape = np.dtype(dtype), (LANES, *shape)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        usual, awkward = random.normal(size=shape), np.array(FLOATS)
    else:
        info = np.iinfo(dtype)
        usual = random.integers(-7 * (dtype.kind == "i"), 12, shape).astype(dtype)
        awkward = np.array(
            [info.min, info.max, info.max - 1, info.min and -1, 0, 31, 32, 64], dtype
        )
    return np.where(random.random(shape) < edges, random.choice(awkward, shape), usual).astype(
        dtype
    )


def program_of(function, args):
    one = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in args]
    outs = jax.tree.leaves(jax.eval_shape(function, *one))
    jaxpr = jax.make_jaxpr(lambda _, args: function(*args))(outs, one)
    return Program(jaxpr), outs


def in_warps(program, shared, arrays, group):
    """On a card if there is one, and if the program calls nothing in the C library."""
    kernel, card = GpuKernel(program, shared, group), jax.devices()[0]
    with contextlib.suppress(Refused):
        kernel.check(card)
        return jax.device_get(jax.jit(kernel)(jax.device_put(arrays, card)))
    kernel.launch = functools.partial(gpu.launch, kernel)
    return kernel(arrays)


def run_program(program, arrays, shared, target):
    """Its results. On a CPU's targets they overwrite the first arrays."""
    rows = [None if same else np.arange(LANES) for same in shared]
    if isinstance(target, int):
        return in_warps(program, shared, arrays, target)
    if target == ALONE:
        call = KernelCall(program.kernel(shared, lanes=1), arrays, rows)
        for lane in range(LANES):
            call(np.array([lane]))
    else:
        KernelCall(program.kernel(shared, target), arrays, rows)(np.arange(LANES))
    return arrays[: len(program.graph.main.ends)]


def in_lanes(function, args, shared=(), target=None):
    """Arguments at the positions `shared` are taken from the first lane."""
    program, outs = program_of(function, args)
    outs = [np.zeros((LANES, *out.shape), out.dtype) for out in outs]
    same = [False] * len(outs) + [i in shared for i in range(len(args))]
    arrays = [np.array(x[0]) if s else x.copy() for x, s in zip([*outs, *args], same, strict=True)]
    results = run_program(program, arrays, same, target)
    for i, arg in enumerate(args):
        np.testing.assert_array_equal(arrays[len(outs) + i], arg[0] if i in shared else arg)
    return results


def assert_like_jax(function, args, sharings=((),), targets=None, ulps=8, atol=0.0):
    targets = targets or TARGETS
    # One lane at a time, since JAX's own batching changes what some indices out of range do.
    reference = jax.jit(lambda args: jax.lax.map(lambda one: function(*one), args))
    for shared in sharings:
        seen = [x[[0] * LANES] if i in shared else x for i, x in enumerate(args)]
        expected = jax.tree_util.tree_leaves_with_path(reference(seen))
        found = [x for target in targets for x in in_lanes(function, args, shared, target)]
        for i, (ours, (path, theirs)) in enumerate(
            zip(found, expected * len(targets), strict=True)
        ):
            name = f"{jax.tree_util.keystr(path)}, sharing {shared}, {targets[i // len(expected)]}"
            if ours.dtype.kind == "f":
                eps = np.finfo(ours.dtype).eps
                np.testing.assert_allclose(ours, theirs, ulps * eps, atol * eps, err_msg=name)
            else:
                np.testing.assert_array_equal(ours, theirs, name, strict=True)
    return found[: len(expected)]
