"""What a transcript adds up to, and a run's lifecycle.

If a verdict depends on something, it is in the transcript, and `ledger.py` folds it. So a pause or a crash cannot
change an outcome. `calls.py` has the states of a call, and `lifecycle.py` starts, answers, resumes and cancels runs.
"""
