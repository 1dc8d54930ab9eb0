"""Deciding which nodes are stored, in what order they are computed, and which share memory.

Most nodes are never stored: their elements are computed inside the loops of the nodes that are. The
stored nodes, or *steps*, go to registers if they are small, and otherwise to a buffer.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cbwk_jax.kernel.graph import Body, Graph, Node
from cbwk_jax.kernel.planning.fusion import Fused, fuse

SMALL = 4  # an array of up to this many elements is kept in registers
_PASSES = 16  # a guess at how often any loop runs
_MOST_COPIES = 4  # a node whose code would be repeated more often is stored
_LONGEST_CHAIN = 100  # of nodes that are not stored, since they are rendered by recursion
_IN_CODE = 4096  # a constant with more elements is passed in like an input
_GIVEN = ("input", "const", "carry", "result")

# A step that reads a node, and the views and folds in between. With none, it reads elementwise.
Use = tuple[Node, tuple[Any, ...]]
Target = Literal["lanes", "threads", "elements"]


@dataclass(eq=False)
class Buffer:
    """Memory that several nodes use in turn. `holder` is the latest; `traffic` counts accesses."""

    holder: Node
    traffic: float = 0


class Plan:
    """A graph's steps and buffers. `varying` nodes differ between lanes; `shared` inputs do not.

    `target` says what runs in parallel:

    - `"lanes"` of a vector stay in a loop until the last is done, and large steps are `fused`.
    - `"threads"` also have fused steps, but each leaves a loop by itself.
    - The `"elements"` of one run need sums and concatenations to be separate steps, so that each
      can run in parallel along the axis that suits it.
    """

    def __init__(self, graph: Graph, shared: Sequence[bool], target: Target) -> None:
        main, self.main, self._is_fused = graph.main, graph.main, target != "elements"
        pairs = zip(main.starts, main.ends, strict=False)
        self.written = {start: end for start, end in pairs if end.args[0] is not start}
        self.nodes = self._needed(graph)
        inputs = [x for x in self.nodes if x.kind == "input"]
        self.varying = {x for x in inputs if not shared[x.detail]} | {*self.written.values()}
        self.inputs = inputs + [x for x in self.nodes if x.kind == "const" and x.size > _IN_CODE]
        self.masks: dict[Node, tuple[Node, ...]] = {}
        self._find_varying()
        if target == "lanes":
            self._mask_loops()

        self.uses: dict[Node, dict[Use, float]] = defaultdict(dict)
        self.kept: set[Node] = set()
        self._choose_steps()
        self.steps: dict[Body, list[Node]] = defaultdict(list)
        self.folds: dict[Node, int] = {}  # how deeply folds nest in the code of a node
        for x in self.nodes:
            if x in self.kept and x.kind not in _GIVEN and x.size:
                self.steps[x.body].append(x)
            inner = (self.folds[arg] for arg in x.args if arg not in self.kept)
            self.folds[x] = max(inner, default=0) + (x.kind == "fold")

        self.fused: dict[Node, Fused] = {}
        for steps in self.steps.values():
            steps[:] = _interleaved(steps, self.uses)
            if self._is_fused:
                users = {x: {step for step, _ in self.uses[x]} for x in steps}
                self.fused |= fuse(steps, self.kept, users)
        time = {x: t for t, x in enumerate(self._in_order(self.main))}
        self.time = time | {x: time[loop.first] for x, loop in self.fused.items()}
        self.results = {(x.args[0], x.detail): x for x in self.nodes if x.kind == "result"}
        self.buffers: dict[Node, Buffer] = {}
        for x in self.inputs:
            self._keep_in(Buffer(x), x)
        self._assign_buffers(self.main)

    def args(self, x: Node) -> tuple[Node, ...]:
        """In a loop that lanes leave at different times, an end is `select(go, new, old)`."""
        return self.masks.get(x, x.args)

    def _needed(self, graph: Graph) -> list[Node]:
        needed = {*self.written, *self.written.values()}
        for x in reversed(graph.nodes):
            if x in needed:
                needed.update(x.args)
                if x.kind == "loop":
                    needed.update(x.detail.starts, x.detail.ends)
        return [x for x in graph.nodes if x in needed]

    def _find_varying(self) -> None:
        loops = [x for x in self.nodes if x.kind == "loop"]
        sources: dict[Node, tuple[Node, ...]] = {}
        for loop in loops:
            body = loop.detail
            for first, start, end in zip(loop.args, body.starts, body.ends, strict=True):
                sources[start] = first, end, body.starts[0]
                sources[first], sources[end] = (*first.args, start), (*end.args, start)
        for x in self.nodes:
            if x.kind == "result":
                sources[x] = (x.args[0].detail.starts[x.detail],)
        while True:
            before = len(self.varying)
            for x in self.nodes:
                if not self.varying.isdisjoint(sources.get(x, x.args)):
                    self.varying.add(x)
            if len(self.varying) == before:
                break

    def _mask_loops(self) -> None:
        bodies = (x.detail for x in self.nodes if x.kind == "loop")
        for body in (body for body in bodies if body.starts[0] in self.varying):
            for start, end in zip(body.starts, body.ends, strict=True):
                self.masks[end] = body.starts[0], end.args[0], start

    def _choose_steps(self) -> None:
        updated = {x.args[0] for x in self.nodes if x.kind == "update"}
        chain: dict[Node, int] = defaultdict(int)
        for x in reversed(self.nodes):
            # Deferred to its user, this read could come after an update, which would force a copy.
            early = x.kind == "view" and len(x.args) > 1 and x.args[0] in updated
            if early or self._worth_keeping(x, chain[x]):
                self.kept.add(x)
                uses, chain[x] = {(x, ()): x.size * float(_PASSES) ** x.body.depth}, 0
            else:
                uses = self.uses[x]
            for position, arg in enumerate(self.args(x)):
                chain[arg] = max(chain[arg], chain[x] + 1)
                via, factor = _access(x, position, arg)
                for (step, path), count in uses.items():
                    self.uses[arg][step, path + via] = count * factor

    def _worth_keeping(self, x: Node, chain: int) -> bool:
        if x.kind in (*_GIVEN, "update", "loop") or (x.kind, x.detail) == ("map", "copy"):
            return True
        if x.kind == "iota":
            return False
        uses = self.uses[x]
        if chain > _LONGEST_CHAIN:
            return True
        reads = sum(uses.values()) / (x.size * _PASSES**x.body.depth or 1)  # of each element
        if x.kind in ("view", "reshape") and len(x.args) == 1:
            # Store a table's flat row after it is reshaped, since it then has rows to fuse.
            is_row = x.kind == "reshape" and self._is_fused and _is_gathered(x)
            return is_row and reads > 1.001
        if x.size <= SMALL or reads > 1.001 or len(uses) > _MOST_COPIES:
            return True
        if not self._is_fused and x.kind in ("fold", "concat") and reads > 0.5:
            return True
        if x.kind == "fold":  # a fold's code is long, and is fast only over a whole tile
            # Nested folds need every register, so their users' constants would make them spill.
            is_nested = any(map(_is_folded, x.args))
            return is_nested or len(uses) > 1 or any("concat" in path for _, path in uses)
        return x.kind == "concat" and len(x.args) > 2

    def _in_order(self, body: Body) -> Iterator[Node]:
        for x in self.steps[body]:
            if x.kind == "loop":
                yield from self._in_order(x.detail)
            yield x

    def _keep_in(self, buffer: Buffer, x: Node) -> None:
        buffer.holder, self.buffers[x] = x, buffer
        buffer.traffic += sum(self.uses[x].values())

    def _is_free(self, buffer: Buffer, x: Node) -> bool:
        """Whether `x` may overwrite the buffer: all other readers of its holder came earlier."""
        holder = buffer.holder
        if holder.body is not x.body or (holder in self.varying) != (x in self.varying):
            return False
        if holder.kind in ("input", "const") and holder not in self.written:
            return False
        return all(
            not path if step is x else self.time.get(step, -1) < self.time[x]
            for step, path in self.uses[holder]
        )

    def _assign_buffers(self, body: Body) -> None:
        targets = dict(zip(body.ends, body.starts, strict=False))
        for x in self.steps[body]:
            if x.kind == "loop":
                self._assign_loop(x)
            elif x.size > SMALL or x.kind == "update" or (x in targets and body is self.main):
                overwrites = x.kind == "update" or x.detail == "copy"
                buffer = self.buffers.get(targets.get(x, x.args[0])) if overwrites else None
                is_successor = buffer and (x in targets or buffer.holder is x.args[0])
                if not (buffer and is_successor and self._is_free(buffer, x)):
                    self._keep_in(Buffer(x), x)
                    continue
                if buffer.holder is x.args[0] and x not in self.masks:  # nothing has to move
                    buffer.traffic -= self.uses[buffer.holder][x, ()]
                self._keep_in(buffer, x)

    def _assign_loop(self, loop: Node) -> None:
        body = loop.detail
        held = [(i, self.buffers[x]) for i, x in enumerate(loop.args) if x in self.buffers]
        for i, buffer in held:
            buffer.traffic -= self.uses[loop.args[i]][loop, ()]
            self._keep_in(buffer, body.starts[i])
        self._assign_buffers(body)
        for i, buffer in held:
            self._keep_in(buffer, self.results.get((loop, i), loop.args[i]))


def lifetimes(plan: Plan) -> dict[Buffer, tuple[float, float]]:
    """The times of the first and the last step at which each buffer is in use."""
    loops = {x.detail: x for x in plan.nodes if x.kind == "loop"}
    times: dict[Buffer, list[float]] = defaultdict(list)
    for x in plan.inputs:
        times[plan.buffers[x]] += -math.inf, math.inf
    for x, buffer in plan.buffers.items():
        steps = [x]
        for step, _ in plan.uses[x]:
            while step.body.depth > x.body.depth:  # a later pass of that loop reads it again
                step = loops[step.body]
            steps.append(step)
        times[buffer] += (plan.time[step] for step in steps if step in plan.time)
        if x in x.body.ends:
            times[buffer].append(plan.time[loops[x.body]] if x.body in loops else math.inf)
    return {buffer: (min(each), max(each)) for buffer, each in times.items()}


def overlaid(
    sizes: dict[Buffer, int], lives: dict[Buffer, tuple[float, float]]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in one area, and its size. Buffers with disjoint lives may overlap."""
    starts: dict[Buffer, int] = {}
    for buffer in sorted(sizes, key=lambda b: (lives[b][1] < math.inf, -sizes[b])):
        (born, dead), start = lives[buffer], 0
        rivals = (b for b in starts if lives[b][0] <= dead and born <= lives[b][1])
        for taken, n in sorted((starts[b], sizes[b]) for b in rivals):
            if taken < start + sizes[buffer]:
                start = max(start, taken + n)
                start += -start % buffer.holder.dtype.itemsize
        starts[buffer] = start
    return starts, max((starts[buffer] + n for buffer, n in sizes.items()), default=0)


def rounded_up(n: int, unit: int) -> int:
    return n + -n % unit


def _is_gathered(x: Node) -> bool:
    return x.kind in ("view", "reshape") and (len(x.args) > 1 or _is_gathered(x.args[0]))


def _is_folded(x: Node) -> bool:
    """Whether `x` is a fold, a view of a fold, or the square of one."""
    if x.kind in ("view", "reshape"):
        return _is_folded(x.args[0])
    is_square = (x.kind, x.detail) == ("map", "mul") and x.args[0] is x.args[1]
    return x.kind == "fold" or (is_square and _is_folded(x.args[0]))


def _access(x: Node, position: int, arg: Node) -> tuple[tuple[Any, ...], float]:
    """How `x` reads an argument: its part of a `Use`'s path, and the reads per element of `x`."""
    if x.kind in ("map", "loop", "result"):
        return (), 1
    if x.kind == "fold":
        return (x,), arg.shape[-1]
    if x.kind == "concat":
        return (x, position, "concat"), arg.size / x.size
    if x.kind == "update" and position:
        return (x,), x.args[1].size / x.size
    if x.kind == "update":
        return (), 1
    return (x, position), 1


def _interleaved(steps: list[Node], uses: dict[Node, dict[Use, float]]) -> list[Node]:
    """Interleave independent chains of small steps, so that their latencies overlap."""
    ordered: list[Node] = []
    for is_small, run in itertools.groupby(
        steps,
        lambda x: x.size <= SMALL and x.kind in ("map", "view", "concat") and x.detail != "copy",
    ):
        depth = dict.fromkeys(run, 0)
        for x in depth if is_small else ():
            for user, _ in uses[x]:
                if user in depth:
                    depth[user] = max(depth[user], depth[x] + 1)
        ordered += sorted(depth, key=depth.__getitem__)
    return ordered
