"""Features in which each arm has a block of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from cbwk_jax.core.scaling import Scaling


def into_blocks(rows: np.ndarray, n_arms: int) -> np.ndarray:
    """`[X, A, Ad]` from `[X, A, d]` or `[X, 1, d]`: each arm's row in a block of its own."""
    blocks = np.eye(n_arms, dtype=np.float32)[..., None] * rows.astype(np.float32)[:, :, None]
    return blocks.reshape(len(rows), n_arms, -1)


def block_scaling(features: Any, a: int) -> Scaling:
    blocks = np.asarray(features).reshape(len(features), a, a, -1)[:, range(a), range(a)]
    return Scaling.of(blocks, in_blocks=True)
