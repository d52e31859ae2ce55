"""The ways a model call fails."""

from sekisho.errors import SekishoError


class ModelError(SekishoError):
    """A model gave no reply."""


class ContextLengthError(ModelError):
    """The request does not fit the model's window."""


class ContentFilterError(ModelError):
    """The provider's filter refused the request."""
