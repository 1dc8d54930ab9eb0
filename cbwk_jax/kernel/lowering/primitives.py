"""Lowering a jaxpr to the graph, with one table from primitives to rules.

A rule takes nodes, and the primitive's parameters as keywords. A parameter that the rule does not
name, and that is not listed as harmless, makes the program unsupported.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import Graph, Node, Unsupported
from cbwk_jax.kernel.lowering import indexing, linalg, maths, random, whole_arrays
from cbwk_jax.kernel.planning.plan import SMALL

_DTYPES = {
    "bool",
    "float32",
    "float64",
    "complex64",
    random.KEY,
    *(f"{u}int{8 << i}" for u in ("", "u") for i in range(4)),
}
_PLATFORMS = {"cpu", "cbwk_kernel"}  # for `lax.platform_dependent`
# Hints on placement, speed or derivatives. None of them changes a value here.
_HARMLESS = {
    "accuracy", "sharding", "out_sharding", "weak_type", "indices_are_sorted", "unique_indices",
    "unroll", "name", "inline", "keep_unused", "donated_invars", "in_shardings", "out_shardings",
    "in_layouts", "out_layouts", "ctx_mesh", "compiler_options_kvs", "branches_platforms",
    "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "symbolic_zeros", "prevent_cse",
    "differentiated", "policy", "computation", "devices", "srcs", "copy_semantics",
    "out_dtype",  # every result's type is checked
}  # fmt: skip


def lower(jaxpr: Any) -> Graph:
    """The graph of a function whose results replace its first arguments."""
    graph = Graph()
    with graph.building():
        for i, aval in enumerate(jaxpr.in_avals):
            graph.main.starts.append(g.pinned("input", aval.shape, _dtype(aval), (), i))
        g.finish(graph.main, evaluate(jaxpr, *graph.main.starts))
    return graph


def evaluate(closed: Any, *args: Node) -> list[Node]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, args, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        values[var] = _constant(value, var.aval)

    def value_of(var: Any) -> Node:
        return _constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        try:
            results = _apply_rule(equation, [value_of(var) for var in equation.invars])
        except Unsupported as error:
            raise _located(error, equation) from None
        values.update(zip(equation.outvars, results, strict=True))
    return [value_of(var) for var in jaxpr.outvars]


def _constant(value: Any, aval: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise Unsupported("a function closes over a value that is being traced")
    dtype = _dtype(aval)
    if _name(aval.dtype) == random.KEY:
        with jax.ensure_compile_time_eval():
            return random.wrap(g.const(jax.random.key_data(value)))
    return g.const(value, dtype)


def _dtype(aval: Any) -> Any:
    """The dtype in the graph, where a random key is a uint64."""
    dtype = getattr(aval, "dtype", aval)
    if (name := _name(dtype)) not in _DTYPES:
        raise Unsupported(f"it has no type {name}")
    if math.prod(aval.shape) >= 2**31:
        raise Unsupported(f"an array of shape {list(aval.shape)} is too large to index")
    return np.dtype(np.uint64) if name == random.KEY else dtype


_name = functools.cache(str)  # NumPy works out a dtype's name anew each time


@functools.cache
def _parameters(name: str) -> dict[str, bool]:
    """The keyword parameters of a primitive's rule, and whether each is required."""
    named = inspect.signature(RULES[name]).parameters.values()
    return {p.name: p.default is p.empty for p in named if p.kind is p.KEYWORD_ONLY}


def _apply_rule(equation: Any, args: list[Node]) -> Sequence[Node]:
    name, given = equation.primitive.name, equation.params
    if name not in RULES:
        raise Unsupported("it has no rule for it")
    known = _parameters(name)
    for key in given:
        if key not in known and key not in _HARMLESS:
            raise Unsupported(f"it does not know the parameter {key}")
    if missing := [key for key, needed in known.items() if needed and key not in given]:
        raise Unsupported(f"it expects the parameter {missing[0]}")
    expected = [(_dtype(var.aval), var.aval.shape) for var in equation.outvars]
    made = RULES[name](*args, **{key: given[key] for key in known if key in given})
    results = [made] if isinstance(made, Node) else made
    if [(x.dtype, x.shape) for x in results] != expected:
        raise Unsupported("its rule gives another shape or type than JAX")
    return results


class _Located(Unsupported):
    def __init__(self, operation: str, reason: str, equation: Any) -> None:
        frames = getattr(equation.source_info.traceback, "frames", ())
        lines = [f" at {f.file_name}:{f.line_num}" for f in frames if not _is_library(f.file_name)]
        super().__init__(f"the kernel cannot compile `{operation}`{''.join(lines[:1])}: {reason}")
        self.operation, self.reason = operation, reason


def _is_library(file: str) -> bool:
    return file.startswith((*map(sysconfig.get_path, ("stdlib", "purelib")), *jax.__path__))


def _located(error: Unsupported, equation: Any) -> Unsupported:
    """The error with the operation's name, and the innermost source line outside any library."""
    if not isinstance(error, _Located):
        return _Located(equation.primitive.name, str(error), equation)
    # JAX caches a library function's jaxpr with its first caller's lines, so use this call's.
    if equation.primitive.name == "jit":
        source = equation.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
        if source.partition(" at ")[2].startswith(tuple(jax.__path__)):
            return _Located(error.operation, error.reason, equation)
    return error


def _while(
    *args: Node, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Node]:
    """Under `vmap` the condition is an array, whose axes are the leading axes of every value."""
    n = cond_nconsts + body_nconsts

    def test(values: Sequence[Node]) -> Node:
        return evaluate(cond_jaxpr, *args[:cond_nconsts], *values)[0]

    def step(*values: Node) -> list[Node]:
        after = evaluate(body_jaxpr, *args[cond_nconsts:n], *values)
        return [test(after), *after]

    def any_of(going: Node) -> Node:
        return whole_arrays.reduce("or", going, axes=range(len(going.shape)))

    def batched_step(going: Node, *values: Node) -> list[Node]:
        lead = range(len(going.shape))
        pairs = zip(evaluate(body_jaxpr, *args[cond_nconsts:n], *values), values, strict=True)
        after = [g.where(g.broadcast(going, old.shape, lead), new, old) for new, old in pairs]
        return [any_of(going := test(after)), going, *after]

    if (going := test(args[n:])).shape:
        return g.loop(batched_step, any_of(going), [going, *args[n:]])[1:]
    return g.loop(step, going, args[n:])


def _scan(
    *args: Node,
    jaxpr: Any,
    length: int,
    reverse: bool,
    num_consts: int = 0,
    num_carry: int = 0,
    ft_in: Any = None,
    ft_out: Any = None,
) -> list[Node]:
    if ft_in is not None:  # from jax 0.11
        num_consts, num_carry, _ = map(len, ft_in.unpack())
    n = num_consts + num_carry
    stacks = [g.full((length, *y.shape), 0, y.dtype) for y in jaxpr.out_avals[num_carry:]]
    step = partial(evaluate, jaxpr, *args[:num_consts])
    return whole_arrays.scan(step, args[num_consts:n], args[n:], stacks, length, reverse)


def _cond(index: Node, *args: Node, branches: Sequence[Any]) -> list[Node]:
    """The shortest branch always runs. Each other is a one-pass loop for the lanes that take it."""
    index = maths.clamp(0, index, len(branches) - 1)
    if (known := g.literal(index)) is not None:
        return evaluate(branches[known], *args)

    def one_pass(branch: Any, *_: Node) -> list[Node]:
        # Pin the arguments, or the branch would be hoisted out of its loop and always run.
        held = [g.pinned("view", x.shape, x.dtype, (x,), g.same_axes(x)) for x in args]
        return [g.const(False), *evaluate(branch, *held)]

    shortest, *others = sorted(range(len(branches)), key=lambda i: len(branches[i].eqns))
    results = evaluate(branches[shortest], *args)
    for i in others:
        results = g.loop(partial(one_pass, branches[i]), g.apply("eq", index, i), results)
    return results


def _reduce(*args: Node, jaxpr: Any, dimensions: Sequence[int]) -> list[Node]:
    """`lax.reduce` with any function: an outer scan over the results, and an inner one for each."""
    n = len(args) // 2
    tables = [whole_arrays.as_last_axis(x, dimensions) for x in args[:n]]
    *shape, length = tables[0].shape
    size = math.prod(shape)

    def reduce_row(*rows: Node) -> list[Node]:
        return whole_arrays.scan(partial(evaluate, jaxpr), args[n:], rows, [], length)

    flat = [g.reshape(x, (size, length)) for x in tables]
    stacks = [g.full((size,), 0, x.dtype) for x in tables]
    results = whole_arrays.scan(reduce_row, [], flat, stacks, size)
    return [g.reshape(x, tuple(shape)) for x in results]


def _expand(*args: Node, _prim: Any) -> list[Node]:
    """From jax 0.11, an operation such as `searchsorted` is lowered through its `expand` method."""
    shapes = _prim.in_tree.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args])
    return evaluate(jax.make_jaxpr(_prim.expand)(*shapes), *args)


def _for_each_matrix(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule from a JAX function of single matrices, whose signature names the parameters."""

    @functools.wraps(function)
    def rule(*args: Node, **parameters: Any) -> Any:
        return _traced(partial(function, **parameters), *args, batch=len(args[0].shape) - 2)

    return rule


def _traced(function: Any, *args: Node, batch: int = 0, is_wide: bool = False) -> Any:
    """Apply a JAX function to nodes, mapped over `batch` leading axes."""
    for _ in range(batch):
        function = jax.vmap(function)
    with jax.enable_x64(is_wide or any(x.dtype.itemsize == 8 for x in args)):
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args))
    results = evaluate(jaxpr, *args)
    return results if len(results) > 1 else results[0]


def _linear_solve(*args: Node, const_lengths: Any, jaxprs: Any) -> list[Node]:
    first = const_lengths.matvec + const_lengths.vecmat
    own = args[first : first + const_lengths.solve]
    return evaluate(jaxprs.solve, *own, *args[sum(const_lengths) :])


def _select_n(which: Node, *cases: Node) -> Node:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = g.where(which if which.dtype == bool else which >= i, case, chosen)
    return chosen


def _platform_index(*, platforms: Sequence[Any]) -> Node:
    fits = (p is None or not _PLATFORMS.isdisjoint(p) for p in platforms)
    return g.const(next(i for i, is_ours in enumerate(fits) if is_ours), g.INT)


def _reshape(x: Node, *, new_sizes: g.Shape, dimensions: Any) -> Node:
    return g.reshape(x if dimensions is None else g.transpose(x, dimensions), new_sizes)


def _call(*args: Node, call_jaxpr: Any, num_consts: int = 0) -> list[Node]:
    return evaluate(call_jaxpr, *args)


_IN_LIBM = (
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh atan2 erf erfc cbrt exp2 log2 lgamma"
)
_COMBINING = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_DIRECT = f"add sub mul max min and or xor eq ne lt le sqrt floor ceil {_IN_LIBM}"

RULES: dict[str, Callable[..., Any]] = {
    # Each element
    **{name: partial(g.apply, name) for name in _DIRECT.split()},
    "add_any": operator.add,
    "neg": operator.neg,
    "abs": operator.abs,
    "not": operator.invert,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt_to": lambda x, y: maths.total_order(x) < maths.total_order(y),
    "le_to": lambda x, y: maths.total_order(x) <= maths.total_order(y),
    "div": partial(maths.divide, "div"),
    "rem": partial(maths.divide, "rem"),
    "shift_left": partial(maths.shift, "shl"),
    "shift_right_logical": partial(maths.shift, "lshr"),
    "shift_right_arithmetic": partial(maths.shift, "ashr"),
    "sign": maths.sign,
    "clamp": maths.clamp,
    "round": lambda x, *, rounding_method: g.apply("rint" if rounding_method else "round", x),
    "is_finite": lambda x: abs(x) < math.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "integer_pow": maths.integer_pow,
    "pow": maths.power,
    "rsqrt": lambda x: 1 / g.apply("sqrt", x),
    "exp": maths.exp,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "logistic": lambda x: 1 / (1 + maths.exp(-x)),
    "erf_inv": maths.erf_inv,
    "nextafter": maths.next_after,
    "complex": maths.pair,
    "real": partial(maths.half, 0),
    "imag": partial(maths.half, 1),
    "select_n": _select_n,
    "convert_element_type": lambda x, *, new_dtype: g.convert(x, new_dtype),
    "bitcast_convert_type": lambda x, *, new_dtype: g.bitcast(x, new_dtype),
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "optimization_barrier": lambda *args: [g.copy(x) if x.size > SMALL else x for x in args],
    "device_put": lambda *args: args,
    # Shapes
    "iota": lambda *, dtype, shape, dimension: g.convert(g.iota(shape, dimension), dtype),
    "empty": lambda *, shape, dtype: g.full(shape, 0, dtype),
    "empty2": lambda *, dtype, memory_space: g.const(0, dtype),
    "broadcast_in_dim": lambda x, *, shape, broadcast_dimensions: g.broadcast(
        x, shape, broadcast_dimensions
    ),
    "reshape": _reshape,
    "transpose": lambda x, *, permutation: g.transpose(x, permutation),
    "concatenate": lambda *pieces, dimension: g.concat(pieces, dimension),
    "squeeze": whole_arrays.squeeze,
    "slice": whole_arrays.strided,
    "rev": whole_arrays.reverse,
    "split": whole_arrays.split,
    "stack": whole_arrays.stack,
    "unstack": whole_arrays.unstack,
    "tile": whole_arrays.tile,
    "pad": whole_arrays.pad,
    # Indexing
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "scatter": partial(indexing.scatter, None),
    **{f"scatter-{op}": partial(indexing.scatter, op) for op in ("sub", *_COMBINING.values())},
    # Along an axis
    **{f"reduce_{name}": partial(whole_arrays.reduce, op) for name, op in _COMBINING.items()},
    **{f"reduce_{op}": partial(whole_arrays.reduce, op) for op in ("and", "or", "xor")},
    **{f"arg{op}": partial(whole_arrays.arg_extreme, op) for op in ("max", "min")},
    **{
        f"cum{n}": partial(whole_arrays.cumulative, partial(g.apply, op))
        for n, op in _COMBINING.items()
    },
    "cumlogsumexp": partial(whole_arrays.cumulative, maths.log_add_exp),
    "reduce": _reduce,
    "dot_general": whole_arrays.dot_general,
    "sort": whole_arrays.sort,
    "top_k": whole_arrays.top_k,
    # Matrices
    "cholesky": _for_each_matrix(linalg.cholesky),
    "lu": _for_each_matrix(linalg.lu),
    "triangular_solve": _for_each_matrix(linalg.triangular_solve),
    "custom_linear_solve": _linear_solve,
    # Random numbers
    **random.rules(_traced),
    # Control
    "jit": lambda *args, jaxpr: evaluate(jaxpr, *args),
    "remat2": lambda *args, jaxpr: evaluate(jaxpr, *args),
    "call_in_float64": _call,
    "custom_jvp_call": _call,
    "custom_vjp_call": _call,
    "call_hi_primitive": _expand,
    "platform_index": _platform_index,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
