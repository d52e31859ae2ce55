"""The gate: the only code that calls a tool's function.

Calls from a model, a workflow, sandboxed code and a sub-agent all enter by `batch.pass_calls`, and go through:

1. `admit.py`, which decides by a call's phase what it needs next, and puts questions to the approver. It turns to
   `judge.py` for the rules' verdict, and to `recovery.py` for a write that may already have happened.
2. `execute.py`, which records the start and calls the function.
3. `outcome.py`, which says without any I/O what became of the call, and which entries record that.
4. `deliver.py`, which passes what the tool returned through the hooks, and makes it the result.

The phases of a call, and all the ways between them, are the table in `run/calls.py`.
"""
