"""Models, usable with or without an agent."""

from sekisho.models.base import Model, Request
from sekisho.models.errors import ContentFilterError, ContextLengthError, ModelError


def resolve(model: str | Model) -> Model:
    """The model that a string such as "openai:gpt-5" names."""
    if isinstance(model, Model):
        return model
    raise ModelError(f"Unknown model {model!r}.")


__all__ = ["ContentFilterError", "ContextLengthError", "Model", "ModelError", "Request", "resolve"]
