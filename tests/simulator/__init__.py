"""A deterministic simulator: one seed gives one agent, one thread of runs and one set of faults, in simulated time.

    python -m tests.simulator SEED [--shrink]

A scenario is played twice. In the calm run nothing is injected and an approver answers in place. In the disturbed run
it pauses, crashes and moves between processes. The oracle checks each run, and then compares the two.

| To add | Change |
|---|---|
| A feature of agents | A field in `scenario.py`, its odds in `generate.py`, and its use in `agent.py` or `tools.py` |
| A kind of rule | `RULES` in `generate.py`, and `rules.py` |
| A kind of question | `people.py` |
| A fault | `Process._strike` in `world.py` or, for one at a pause, `reactions.py` |
| A promise | An event in `record.py`, and a check in `oracle/` |

It has no threads, real sandboxes, databases, network or second interpreter. Their tests are beside their code.
"""
