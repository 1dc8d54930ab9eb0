"""Running work on the host: on threads, across processes, and from a user's `jit` or `vmap`."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cbwk_jax.core.checks import traced
from cbwk_jax.core.keys import keys_as_words, words_as_keys


def in_threads(
    worker: Callable[[threading.Event], Callable[[Any], None]], tasks: Sequence[Any], n_threads: int
) -> None:
    """Share out the tasks. Each thread calls `worker(cancelled)` once, and the result on each task.

    The caller only waits, so Ctrl-C reaches it at once. It then sets `cancelled`, which long tasks
    should check. With `n_threads` = 0, the caller does the work itself.
    """
    cancelled, waiting = threading.Event(), collections.deque(tasks)

    def serve() -> None:
        work = worker(cancelled)
        while not cancelled.is_set():
            try:
                task = waiting.popleft()
            except IndexError:
                return
            work(task)

    if not n_threads:
        return serve()
    pool = ThreadPoolExecutor(n_threads, "cbwk")
    try:
        futures = [pool.submit(serve) for _ in tasks[:n_threads]]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
    finally:
        cancelled.set()
        pool.shutdown(wait=False)


def across_processes(
    play: Callable[[int, int], Any], n_trials: int, devices: Sequence[Any], axis: int
) -> Any:
    """Each process calls `play(first, n)` for its own trials, and gets everyone's results."""
    ranks = sorted({device.process_index for device in devices})
    if len(ranks) == 1:
        return play(0, n_trials)
    each = -(-n_trials // len(ranks))
    shares = multihost_utils.process_allgather(play(each * ranks.index(jax.process_index()), each))
    return jax.tree.map(
        lambda x: np.concatenate(x[ranks], axis).take(range(n_trials), axis), shares
    )


def is_tracing(*values: Any) -> bool:
    """Whether a value is traced, or a caller's `jit` is active, which traces even a constant."""
    return traced(values, jax.device_put(np.int32(0)))


@dataclass(frozen=True, eq=False)
class Work:
    """A function of a pytree, with one implementation on the host and one in JAX.

    Attributes:
        on_host: Takes NumPy leaves and the sizes of the caller's `vmap`s. Each leaf has a leading
            axis for each `vmap`, of size 1 where the leaf is not mapped.
        in_jax: Takes unbatched leaves. It is used for derivatives, for export and on other devices.
        results: The shapes that `in_jax` returns.
    """

    on_host: Callable[[Any, tuple[int, ...]], Any]
    in_jax: Callable[[Any], Any]
    results: Any

    def __call__(self, inputs: Any) -> Any:
        inputs = keys_as_words(inputs)
        if not is_tracing(inputs):
            arrays = jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), inputs)
            return self.on_host(arrays, ())
        leaves, tree = jax.tree.flatten(inputs)
        made = _work_p.bind(*map(jnp.asarray, leaves), work=self, tree=tree, batch=())
        return jax.tree.unflatten(jax.tree.structure(self.results), made)


def _on_host(*leaves: Any, work: Work, tree: Any, batch: tuple[int, ...]) -> list[np.ndarray]:
    return jax.tree.leaves(work.on_host(tree.unflatten(map(np.asarray, leaves)), batch))


def _in_jax(*leaves: Any, work: Work, tree: Any, batch: tuple[int, ...]) -> list[Any]:
    if not batch:
        return jax.tree.leaves(work.in_jax(words_as_keys(tree.unflatten(leaves))))
    axes = tuple(0 if len(x) == batch[0] else None for x in leaves)
    inner = partial(_in_jax, work=work, tree=tree, batch=batch[1:])
    return jax.vmap(inner, axes)(*(x if len(x) == batch[0] else x[0] for x in leaves))


def _shapes(*leaves: Any, work: Work, tree: Any, batch: tuple[int, ...]) -> list[Any]:
    return [jax.core.ShapedArray(batch + x.shape, x.dtype) for x in jax.tree.leaves(work.results)]


def _called_back(*leaves: Any, **call: Any) -> list[Any]:
    """Call the host from XLA, whose thread may have float64 off, so 64 bits pass as two words."""
    types, results = [x.dtype for x in leaves], _shapes(**call)

    def carrier(dtype: np.dtype) -> np.dtype:
        return np.dtype(np.uint32) if dtype.itemsize == 8 else dtype

    def recast(arrays: Any, dtypes: Any) -> list[Any]:
        pairs = zip(arrays, dtypes, strict=True)
        return [x if x.dtype == t else lax.bitcast_convert_type(x, t) for x, t in pairs]

    sent = recast(leaves, map(carrier, types))
    shapes = jax.eval_shape(lambda xs: recast(xs, (carrier(x.dtype) for x in xs)), results)
    given = [x.shape for x in leaves]

    def callback(*arrays: Any) -> list[np.ndarray]:
        made = _on_host(*map(_viewed, arrays, given, types), **call)
        return [_viewed(x, like.shape, like.dtype) for x, like in zip(made, shapes, strict=True)]

    return recast(jax.pure_callback(callback, shapes, *sent), (x.dtype for x in results))


def _viewed(array: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ravel(np.asarray(array)).view(dtype).reshape(shape)


def _lower_for_cpu(context: Any, *args: Any, **call: Any) -> Any:
    exporting = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_in_jax if exporting else _called_back)(context, *args, **call)


def _batched(leaves: Any, axes: Any, *, batch: tuple[int, ...], **call: Any) -> Any:
    """A `vmap` adds its runs to the same call, so that they fill the kernel's vector lanes."""
    pairs = list(zip(leaves, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    made = _work_p.bind(*leaves, batch=(size, *batch), **call)
    return made, [0] * len(made)


def _derivative(primals: Any, tangents: Any, **call: Any) -> Any:
    return jax.jvp(partial(_in_jax, **call), [*primals], [*map(ad.instantiate_zeros, tangents)])


_work_p = Primitive("cbwk_kernel")
_work_p.multiple_results = True
_work_p.def_impl(lambda *leaves, **call: [*map(jnp.asarray, _on_host(*leaves, **call))])
_work_p.def_abstract_eval(_shapes)
mlir.register_lowering(_work_p, mlir.lower_fun(_in_jax))
mlir.register_lowering(_work_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_work_p] = _batched
ad.primitive_jvps[_work_p] = _derivative
