"""What the caller of `sweep`, `study` or `load` should know about the results."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from cbwk_jax.core.summaries import flagged

if TYPE_CHECKING:
    import xarray as xr


def warn_of_flags(results: xr.Dataset) -> None:
    if n_flagged := int(flagged(results).sum()):
        warnings.warn(
            f"{n_flagged} of {results.finite.size} runs went non-finite; `finite` flags them, "
            "their reward is NaN, and the mean curves leave them out",
            stacklevel=3,
        )


def warn_of_edges(results: xr.Dataset) -> None:
    if results.get("on_edge") is None or results.get("choice") is None:
        return
    for name in results.policy.values.tolist():
        own = results.sel(policy=name)
        if len(choices := own.choice.values[own.on_edge.values != ""]):
            warnings.warn(
                f"tune chose the edge of the grid for {name!r} in {len(choices)} of "
                f"{own.choice.size} cells, as with {choices[0]}; a wider grid may do better. "
                "`on_edge` names the parameters",
                stacklevel=3,
            )
