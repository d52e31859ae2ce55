"""The loop: view, model, gate, repeat."""
