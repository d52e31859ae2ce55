"""Sealed values against the prompt injections of AgentDojo. docs/injection.md has the method and the command."""
