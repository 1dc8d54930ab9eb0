"""A function of one run, applied on the host to many runs: as a kernel, or else by XLA."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from cbwk_jax.core.checks import traced
from cbwk_jax.core.keys import keys_as_words, words_as_keys
from cbwk_jax.core.machine import free_memory, usable_cores
from cbwk_jax.kernel import KernelCall, KernelFault, Program, Refused, Unsupported
from cbwk_jax.kernel.cpu import native
from cbwk_jax.runners.devices import compiler_options

FEW = 16  # runs that go to XLA in one call
_T = TypeVar("_T")


def threads_for(bytes_per_run: int) -> int:
    """One thread for each core, or fewer if their runs would not fit in memory."""
    each, cores = 2 * bytes_per_run * native.host().vectors.lanes, usable_cores()
    return max(min(cores, free_memory(cores * each) // each), 1)


def in_blocks(
    runs: np.ndarray, most: int, n_threads: int, lanes: int | None = None
) -> list[np.ndarray]:
    """Blocks of whole vectors, which shrink towards the end so that threads finish together."""
    lanes, n_threads = lanes or native.host().vectors.lanes, max(n_threads, 1)
    fewest, blocks = min(2 * lanes, len(runs) / n_threads), []
    while len(runs):
        size = lanes * math.ceil(min(max(len(runs) / n_threads / 2, fewest), max(most, 1)) / lanes)
        blocks.append(runs[:size])
        runs = runs[size:]
    return blocks


def stacked(lead: tuple[int, ...], shapes: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype), shapes)


def cached_like_jit(make: Callable[[Any, Any], _T]) -> Callable[[Any, Any], _T]:
    """Cache `make(shapes, options)`, or its `Unsupported`, as long as `jit` would cache a trace."""
    probe = jax.jit(lambda shapes, options: None, static_argnums=1)
    made: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @functools.wraps(make)
    def cached(shapes: Any, options: Any) -> _T:
        key = probe.trace(shapes, options).jaxpr
        if key not in made:
            try:
                with jax.default_matmul_precision("highest"):
                    made[key] = make(shapes, options)
            except Unsupported as error:
                made[key] = copy.copy(error)  # without its traceback, which holds the key
        if isinstance(made[key], Unsupported):
            raise copy.copy(made[key])
        return made[key]

    return cached


class Stage:
    """A traced function whose results overwrite its first argument.

    If it cannot be a kernel, `refusal` says why. Random keys pass in and out as 32-bit words.
    """

    def __init__(self, function: Callable[..., Any], *shapes: Any) -> None:
        def on_words(*args: Any) -> Any:
            return keys_as_words(function(*words_as_keys(args)))

        traced_function = jax.make_jaxpr(on_words, return_shape=True)
        self.jaxpr, self.results = traced_function(*keys_as_words(shapes))
        if traced(self.jaxpr.consts):
            raise Unsupported("the kernel cannot take a function that closes over a traced value")
        self._x64, self._lock = jax.enable_x64.value, threading.Lock()
        self.program: Program | None = None
        self.refusal: Unsupported | None = None
        with self._or_refused():
            self.program = Program(self.jaxpr)

    @contextlib.contextmanager
    def _or_refused(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.refusal = Refused(str(error))
        except Exception as error:
            self.refusal = KernelFault(f"the kernel's compiler failed with {error!r}")

    def as_kernel(self) -> Stage:
        if self.refusal:
            raise copy.copy(self.refusal)
        return self

    def bind(self, *columns: Any, lanes: int | None = None) -> Callable[[np.ndarray], None]:
        """A function that runs the stage, in place, for the runs that it is given."""
        leaves = jax.tree.leaves(columns)
        arrays, rows = [c.array for c in leaves], [c.rows for c in leaves]
        with self._lock:
            if self.program and not self.refusal:
                with self._or_refused():
                    kernel = self.program.kernel([r is None for r in rows], lanes=lanes)
                    _ = kernel.loaded  # this compiles and links it
            if self.refusal:
                return functools.partial(self._run_by_xla, self._by_xla, arrays, rows)
            return KernelCall(kernel, arrays, rows)

    @functools.cached_property
    def _by_xla(self) -> Any:
        def in_turn(arrays: list[Array], rows: list[Array | None], n: Array) -> dict[int, Array]:
            closed: Any = self.jaxpr
            pairs = zip(closed.jaxpr.invars, closed.jaxpr.outvars, closed.out_avals, strict=False)
            changed = {
                i: jnp.zeros((FEW, *like.shape), like.dtype)
                for i, (old, new, like) in enumerate(pairs)
                if old is not new
            }

            def one(j: Array, changed: dict[int, Array]) -> dict[int, Array]:
                own = (x if r is None else x[r[j]] for x, r in zip(arrays, rows, strict=True))
                results = jaxpr_as_fun(closed)(*own)
                return {i: all.at[j].set(results[i]) for i, all in changed.items()}

            return lax.fori_loop(0, n, one, changed)

        return jax.jit(in_turn, compiler_options=compiler_options(_cpu()))

    def _run_by_xla(self, jitted: Any, arrays: Any, rows: Any, runs: np.ndarray) -> None:
        for start in range(0, len(runs), FEW):
            few = runs[start : start + FEW]
            picked = [None if r is None else np.resize(r[few], FEW) for r in rows]
            with jax.enable_x64(self._x64), jax.default_device(_cpu()):  # both are per thread
                changed = jax.device_get(jitted(arrays, picked, len(few)))
            for i, values in changed.items():
                arrays[i][rows[i][few]] = values[: len(few)]


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]
