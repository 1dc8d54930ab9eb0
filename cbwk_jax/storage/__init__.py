"""Shared means of storage: an agent's events and databases, identities of parts, and locks."""
