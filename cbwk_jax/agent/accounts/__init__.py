"""An agent's bookkeeping: what it has spent, what it holds for open choices, and its counts."""
