"""What an agent counts for its constraints, beside the costs that its accounts hold."""

from __future__ import annotations

from dataclasses import dataclass

from cbwk_jax.agent.accounts import UNITS, Accounts


@dataclass(slots=True)
class Tally:
    """The `requests` of one `opening` of the accounts, and the sum of their rewards.

    A reward that has not come counts as its estimate.
    """

    opening: int = 0
    requests: int = 0
    reward: float = 0.0

    def add(self, opening: int, requests: int, reward: float) -> None:
        """News of an earlier period does not count."""
        if opening > self.opening:
            self.opening, self.requests, self.reward = opening, 0, 0.0
        if opening == self.opening:
            self.requests += requests
            self.reward += reward

    def totals(self, accounts: Accounts) -> list[float]:
        """This period's requests, reward and costs."""
        self.add(accounts.opening, 0, 0.0)
        return [self.requests, self.reward, *(x.pending.spent / UNITS for x in accounts.each)]
