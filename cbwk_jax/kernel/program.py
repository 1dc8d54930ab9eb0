"""A JAX function for one lane, run natively over rows of NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cbwk_jax.kernel import native
from cbwk_jax.kernel.plan import Plan
from cbwk_jax.kernel.render import Renderer
from cbwk_jax.kernel.rules import lower

_ALIGNMENT = 64


class Kernel:
    """Native code for a `Program`, given which of its arguments all lanes share."""

    def __init__(self, program: Program, shared: Sequence[bool], target: native.Target) -> None:
        renderer = Renderer(Plan(program.graph, shared), target.vectors)
        self.source = renderer.module()
        self.used = [x.detail for x in renderer.plan.inputs]
        self.program, self.shared, self.target = program, shared, target
        self.lanes, self.scratch_bytes = renderer.lanes, renderer.scratch_bytes
        self._function: Callable[[int, int, int], None] | None = None

    def compile(self) -> None:
        if self._function is None:
            self._function = native.load(native.cached_machine_code(self.source, self.target))

    def bind(self, arrays: Sequence[np.ndarray], rows: Sequence[np.ndarray | None]) -> Call:
        """Lane j takes row `rows[i][j]` of `arrays[i]`, or all of it where `rows[i]` is None."""
        self.compile()
        n = max(len(picked) for picked in rows if picked is not None)
        addresses = np.empty((len(arrays), n), np.int64)
        arguments = zip(self.program.graph.main.starts, self.shared, arrays, rows, strict=True)
        for i, (wanted, shared, array, picked) in enumerate(arguments):
            # The code trusts these addresses, so a mistake must stop here.
            if (
                (array.shape[not shared :], array.dtype) != (wanted.shape, wanted.dtype)
                or shared != (picked is None)
                or not (array.flags.c_contiguous and array.flags.aligned)
                or (picked is not None and not 0 <= picked.min() <= picked.max() < len(array))
            ):
                raise TypeError(f"argument {i}, {array.dtype}{list(array.shape)}, does not fit")
            step = wanted.size * wanted.dtype.itemsize
            addresses[i] = array.ctypes.data + (0 if picked is None else step * picked)
        return Call(self, addresses[self.used], arrays)


class Call:
    """A kernel with its arguments, for one thread at a time. It writes its results in place."""

    def __init__(self, kernel: Kernel, addresses: np.ndarray, arrays: Any) -> None:
        self.kernel, self.addresses, self._keep_alive = kernel, addresses, arrays
        self._scratch = np.empty(kernel.scratch_bytes + _ALIGNMENT, np.uint8)

    def __call__(self, lanes: np.ndarray) -> None:
        """Run these lanes. Copies of the last fill up its vector, and write what it writes."""
        padded = lanes.take(np.arange(len(lanes) + -len(lanes) % self.kernel.lanes), mode="clip")
        table, scratch = self.addresses.take(padded, axis=1), self._scratch.ctypes.data
        if len(padded):
            self.kernel._function(table.ctypes.data, len(padded), scratch + -scratch % _ALIGNMENT)  # type: ignore[misc]


class Program:
    """A jaxpr whose results replace its first arguments. It raises `Unsupported` if it cannot."""

    def __init__(self, jaxpr: Any) -> None:
        native.host()
        self.graph = lower(jaxpr)
        main = self.graph.main
        for start, end in zip(main.starts, main.ends, strict=False):
            if (start.shape, start.dtype) != (end.shape, end.dtype):
                raise TypeError(f"result {start.detail} is not like the argument that it replaces")
        self._kernels: dict[Any, Kernel] = {}

    @functools.cached_property
    def products(self) -> int:
        """The multiply-adds in its matrix products, with each loop counted once."""
        return sum(x.args[0].size for x in self.graph.nodes if x.kind == "fold" and x.args[1:])

    def kernel(self, shared: Sequence[bool], target: native.Target | None = None) -> Kernel:
        key = tuple(shared), target or native.host()
        if key not in self._kernels:
            self._kernels[key] = Kernel(self, *key)
        return self._kernels[key]
