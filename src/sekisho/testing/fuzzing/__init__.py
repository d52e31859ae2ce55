"""The fuzzer. `fuzzer.py` has what users see, and `attempt.py` plays one conversation with the user's agent.

An attempt gets its moves from a script (`script.py`) or from the worst model (`worst_model.py`), which writes down a
script as it goes. Only `drawing.py` needs Hypothesis, so a script can be played without it.
"""
