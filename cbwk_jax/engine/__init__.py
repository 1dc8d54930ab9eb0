"""What a run is, whichever runner plays it. No particular policy or environment appears here.

`job` checks the arguments, helped by `measuring`, `empty_budgets`, `derivatives` and `edits`.
`round` plays one round of one trial, and is the place to start reading. It calls the policy through
`steps`, pays from the `ledger`, holds late feedback in `delays`, and tracks constraints in `tally`
and `grades`. `segments` refits, replans and records between stretches of rounds, and `results`
defines what comes back. `stepping` offers the same round to a user's own loop.
"""
