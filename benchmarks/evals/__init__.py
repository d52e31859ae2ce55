"""What the runtime adds to a model. Run it as `python -m benchmarks.evals`; docs/evaluations.md has the method."""
