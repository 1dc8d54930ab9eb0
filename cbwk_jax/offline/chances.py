"""A policy's probabilities in every row of a log. Rows that have the same ones can share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cbwk_jax.core.program_hashes import digest


class Chances(NamedTuple):
    """Row i has the probabilities `table[places[i]]`, `[A + 1]` with the null arm last.

    If they sum to less than 1, the rest is the probability that the request is refused.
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
        """The arms that have a positive probability in some row."""
        return np.flatnonzero(self.shares[:-1]).tolist()

    def of(self, actions: np.ndarray | int) -> np.ndarray:
        """Each row's probability `[n]` of one action, or of that row's entry in `actions`."""
        return self.table[self.places, actions]

    def of_any(self, arms: np.ndarray) -> np.ndarray:
        """Each row's total probability `[n]` of the arms in a boolean mask."""
        return (self.table[:, :-1] @ arms)[self.places]
