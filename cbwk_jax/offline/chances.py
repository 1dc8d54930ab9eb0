"""A rule's probabilities in all of a log's rows, kept once for the rows that share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cbwk_jax.core.program_hashes import digest


class Chances(NamedTuple):
    """Row i has the probabilities `table[places[i]]`, `[A + 1]` with the null arm last.

    What they leave of 1 is refused.
    """

    table: np.ndarray
    places: np.ndarray

    @staticmethod
    def each(table: np.ndarray) -> Chances:
        return Chances(table, np.arange(len(table)))

    @property
    def hash(self) -> str:
        return digest(self.table.tobytes() + self.places.tobytes())

    @property
    def shares(self) -> np.ndarray:
        """Each action's mean probability."""
        return np.bincount(self.places, minlength=len(self.table)) @ self.table / len(self.places)

    @property
    def arms(self) -> list[int]:
        """Those that some row may play."""
        return np.flatnonzero(self.shares[:-1]).tolist()

    def of(self, actions: np.ndarray | int) -> np.ndarray:
        """`[n]`, for one action or one in each row."""
        return self.table[self.places, actions]

    def of_any(self, arms: np.ndarray) -> np.ndarray:
        """`[n]`, for the arms that these booleans mark."""
        return (self.table[:, :-1] @ arms)[self.places]
