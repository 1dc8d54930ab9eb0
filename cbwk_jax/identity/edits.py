"""Noticing that a user's code, or a value that it reads, has changed since JAX compiled it.

JAX keys what it has compiled on a part's class and shapes, so it would go on with the old one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.checks import traced
from cbwk_jax.core.traces import program_hash
from cbwk_jax.identity.code import describe_code

_LAST_SEEN: dict[Any, Any] = {}


def recompile_if_changed(key: Any, now: Any) -> None:
    if _LAST_SEEN.setdefault(key, now) != now:
        jax.clear_caches()
        _LAST_SEEN[key] = now


def has_users_code(*parts: Any) -> bool:
    return bool(describe_code({"parts": parts}))


def notice_edits(calls: Callable[..., Any], part: Any, *others: Any) -> list[Any]:
    """`calls(part, *others)` uses each of the part's methods. A built-in part is not traced.

    The trace shows a value wherever it comes from. The code shows one that a helper reads, even if
    JAX has kept that helper's trace. It returns the traced values that the part closes over.
    """
    if not (code := describe_code({"part": part})):
        return []
    recompile_if_changed(jax.tree.structure(part), code)
    leaves, structure = jax.tree.flatten(shapes := abstract((part, *others)))
    try:
        jaxpr = jax.make_jaxpr(lambda *args: calls(*args))(*shapes)  # new, so it is not cached
    except Exception:  # the run meets it again, and says more about it
        return []
    if not traced(jaxpr.consts):
        recompile_if_changed((structure, *leaves), program_hash(jaxpr))
    return [value for value in jaxpr.consts if traced(value)]
