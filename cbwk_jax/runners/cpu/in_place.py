"""One run's arrays on the host, and compiled steps that update them in place.

The agent and the replay of logs use these, since a call through `jit` costs more than a round.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.core.arrays import abstract, cast_like
from cbwk_jax.core.keys import keys_as_words
from cbwk_jax.kernel import KernelCall
from cbwk_jax.runners.cpu.arguments import Column, aligned_bytes
from cbwk_jax.runners.cpu.stages import Stage, cached_like_jit

_ONLY_RUN = np.zeros(1, int)


class PackedBuffer:
    """A small pytree's `arrays`, side by side in `memory`, so that one call moves them all."""

    def __init__(self, shapes: Any) -> None:
        leaves, structure = jax.tree.flatten(keys_as_words(abstract(shapes)))
        codes = [f"{x.size}{x.dtype.char}" for x in leaves]
        layout = struct.Struct("".join(codes))
        self.memory = aligned_bytes(layout.size).data
        self.memory[:] = bytes(layout.size)
        arrays = []
        for i, x in enumerate(leaves):
            start = struct.calcsize("".join(codes[:i]) + f"0{x.dtype.char}")
            arrays.append(np.ndarray(x.shape, x.dtype, self.memory, start))
        self.arrays = jax.tree.unflatten(structure, arrays)
        self.write = functools.partial(layout.pack_into, self.memory, 0)
        self.read = functools.partial(layout.unpack_from, self.memory)


def on_host(tree: Any) -> Any:
    """A writable NumPy copy, in the working precision."""
    return jax.tree.map(lambda x: np.array(x, jnp.result_type(x), order="C"), keys_as_words(tree))


def blank(shapes: Any) -> Any:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), keys_as_words(shapes))


@cached_like_jit
def stage_of(shapes: Any, step: Callable[[Any], Any]) -> Stage:
    return Stage(lambda before: cast_like(step(before), before), shapes)


def bound(step: Callable[[Any], Any], arrays: Any) -> Callable[[], None]:
    """A function that overwrites `arrays` with `step(arrays)`, by a kernel or else by XLA."""
    columns = jax.tree.map(lambda x: Column(x[None], _ONLY_RUN), arrays)
    run = stage_of(abstract(arrays), step).bind(columns, lanes=1)
    if isinstance(run, KernelCall):
        return run.prepared(_ONLY_RUN)
    return functools.partial(run, _ONLY_RUN)
