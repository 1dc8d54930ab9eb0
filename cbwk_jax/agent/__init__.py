"""The live agent, which plays a policy on real traffic and keeps an account of each budget.

A call such as `act` or `learn` passes through these layers:

1. `agent.py` checks the arguments (`inputs.py`, `config.py`) and enters the agent's journal.
2. The journal (`store/`) takes a lock. With a database, it also applies other workers' events.
3. `calls.py` does the call's work. For `act`, it first handles expiries and periods (`timing/`).
4. `rounds.py` asks `accounts/` which arms are affordable, lets the policy (`learning/`) choose,
   and holds money for that choice. On an outcome, it books the cost and trains the policy.
5. As the call ends, the journal writes the call's events to the database or log, if there is one.

`store/effects.py` replays events through the same `Rounds`, so all workers reach the same accounts.
`changes.py` has the calls that alter settings, and `opening.py` creates or reopens an agent.
"""
