"""Sekisho: the model decides, code enforces."""
