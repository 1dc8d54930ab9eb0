"""Compiling a JAX function of one lane for a CPU, and calling it on rows of NumPy arrays."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cbwk_jax.kernel.cache import cached, graph_hash
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.cpu.alone import Alone
from cbwk_jax.kernel.cpu.lanes import InLanes
from cbwk_jax.kernel.graph import Node
from cbwk_jax.kernel.lowering.primitives import lower
from cbwk_jax.kernel.planning.plan import Plan

_ALIGNMENT = 64


class Kernel:
    """Native code for a `Program`, given which of its arguments all lanes share."""

    def __init__(
        self, program: Program, shared: Sequence[bool], target: native.Target, lanes: int
    ) -> None:
        self._graph, self.shared, self.target, self.lanes = program.graph, shared, target, lanes
        self.key = program.hash, shared, lanes, *native.settings(target)

    def render(self) -> tuple[str, dict[str, Any]]:
        """The LLVM IR, and what a caller needs: the inputs' node numbers and the scratch size."""
        plan = Plan(self._graph, self.shared, "lanes" if self.lanes > 1 else "elements")
        vectors = self.target.vectors
        in_lanes = vectors._replace(lanes=self.lanes)
        renderer = InLanes(plan, in_lanes) if self.lanes > 1 else Alone(plan, vectors)
        places = {x: i for i, x in enumerate(self._graph.nodes)}
        needs = {"inputs": [places[x] for x in plan.inputs], "scratch": renderer.scratch_bytes}
        return renderer.module(), needs

    def _compile(self) -> bytes:
        source, needs = self.render()
        return json.dumps(needs).encode() + b"\n" + native.machine_code(source, self.target)

    @functools.cached_property
    def loaded(self) -> tuple[Callable[[int, int, int], None], list[Node], int]:
        """The native function, the inputs that it takes, and its bytes of scratch memory."""
        header, _, code = cached(self.key, self._compile).partition(b"\n")
        needs = json.loads(header)
        inputs = [self._graph.nodes[i] for i in needs["inputs"]]
        return native.load(code), inputs, needs["scratch"]


def _checked(x: Node, shared: Sequence[bool], arrays: Any, rows: Any) -> tuple[np.ndarray, Any]:
    """An input's array and rows, validated here because native code does not check addresses."""
    if x.kind == "const":
        return np.frombuffer(x.detail, x.dtype), None
    array, picked = arrays[x.detail], rows[x.detail]
    if (
        shared[x.detail] != (picked is None)
        or (array.shape[picked is not None :], array.dtype) != (x.shape, x.dtype)
        or not (array.flags.c_contiguous and array.flags.aligned)
        or not (picked is None or 0 <= picked.min() <= picked.max() < len(array))
    ):
        raise TypeError(f"argument {x.detail}, {array.dtype}{list(array.shape)}, does not fit")
    return array, picked


class KernelCall:
    """A kernel bound to its arguments, for use by one thread. It writes its results in place.

    Lane j takes row `rows[i][j]` of `arrays[i]`, or the whole array where `rows[i]` is None.
    """

    def __init__(self, kernel: Kernel, arrays: Sequence[np.ndarray], rows: Sequence[Any]) -> None:
        self._function, inputs, scratch_bytes = kernel.loaded
        self._lanes, self.key = kernel.lanes, kernel.key
        self._scratch = np.empty(scratch_bytes + _ALIGNMENT, np.uint8)
        used = [_checked(x, kernel.shared, arrays, rows) for x in inputs]
        self._keep_alive = self._function, self._scratch, used
        self._last: tuple[Any, Any] = None, None
        distinct = {id(picked): picked for _, picked in used if picked is not None}
        self._rows = list(distinct.values())
        self._which = [0 if r is None else list(distinct).index(id(r)) for _, r in used]
        self._bases = np.array([[a.ctypes.data] for a, _ in used], np.int64)
        self._steps = np.array([[0 if r is None else a[:1].nbytes] for a, r in used], np.int64)

    def __call__(self, lanes: np.ndarray) -> None:
        if not np.array_equal(lanes, self._last[0]):  # they seldom change between chunks
            self._last = lanes.copy(), self.prepared(lanes)
        self._last[1]()

    def prepared(self, lanes: np.ndarray) -> Callable[[], None]:
        """A function that runs these lanes. The last lane is repeated to fill a whole vector."""
        if not (len(lanes) and self._rows):
            return lambda: None
        n, scratch = len(lanes) + -len(lanes) % self._lanes, self._scratch.ctypes.data
        lanes = lanes.take(np.arange(n), mode="clip")
        rows = np.array([picked[lanes] for picked in self._rows]).take(self._which, axis=0)
        addresses = self._bases + self._steps * rows
        scratch += -scratch % _ALIGNMENT
        run = native.with_arguments(self._function, addresses.ctypes.data, n, scratch)
        run.keep_alive = self._keep_alive, addresses  # type: ignore[attr-defined]
        return run


class Program:
    """A lowered jaxpr whose results replace its first arguments. It may raise `Unsupported`."""

    def __init__(self, jaxpr: Any) -> None:
        native.host()
        self.graph = lower(jaxpr)
        main = self.graph.main
        for start, end in zip(main.starts, main.ends, strict=False):
            if (start.shape, start.dtype) != (end.shape, end.dtype):
                raise TypeError(f"result {start.detail} is not like the argument that it replaces")
        self._products = [x for x in self.graph.nodes if x.kind == "fold" and x.args[1:]]
        self._kernels: dict[Any, Kernel] = {}

    @functools.cached_property
    def hash(self) -> str:
        return graph_hash(self.graph)

    @functools.cached_property
    def products(self) -> int:
        """The multiply-adds in its matrix products, with each loop counted once."""
        return sum(x.args[0].size for x in self._products)

    @functools.cached_property
    def matrix_bytes(self) -> int:
        """The bytes of the arguments and loop state that its matrix products read in place."""

        def source(x: Node) -> Node:
            return source(x.args[0]) if x.kind in ("view", "reshape") and len(x.args) == 1 else x

        factors = {source(y) for x in self._products for y in x.args}
        return sum(x.size * x.dtype.itemsize for x in factors if x.kind in ("input", "carry"))

    @functools.cached_property
    def has_lookups(self) -> bool:
        """Whether it reads an array at a whole array of computed positions."""
        views = (x for x in self.graph.nodes if x.kind == "view")
        return any(offset.size > 1 for x in views for offset in x.args[1:])

    def kernel(
        self, shared: Sequence[bool], target: native.Target | None = None, lanes: int | None = None
    ) -> Kernel:
        """The kernel for a target. The default is this processor, with its widest vectors."""
        target = target or native.host()
        key = tuple(shared), target, lanes or target.vectors.lanes
        if key not in self._kernels:
            self._kernels[key] = Kernel(self, *key)
        return self._kernels[key]
