"""Models, usable with or without an agent."""

import importlib
from typing import TYPE_CHECKING, Any

from sekisho.models.base import Model, Request
from sekisho.models.errors import (
    AuthenticationError,
    ContentFilterError,
    ContextLengthError,
    ModelError,
    QuotaError,
    RateLimitError,
    UnavailableError,
)
from sekisho.models.names import resolve

if TYPE_CHECKING:
    from sekisho.models.fallback import Fallback
    from sekisho.models.local import Local
    from sekisho.models.ollama import Ollama
    from sekisho.models.prices import Prices
    from sekisho.models.providers import Anthropic, AzureOpenAI, OpenAIChat, OpenAIResponses
    from sekisho.models.quirks import ProviderQuirks

_LOADED_ON_USE = {
    "Anthropic": "providers",
    "AzureOpenAI": "providers",
    "Fallback": "fallback",
    "Local": "local",
    "Ollama": "ollama",
    "OpenAIChat": "providers",
    "OpenAIResponses": "providers",
    "Prices": "prices",
    "ProviderQuirks": "quirks",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)


__all__ = [
    "Anthropic",
    "AuthenticationError",
    "AzureOpenAI",
    "ContentFilterError",
    "ContextLengthError",
    "Fallback",
    "Local",
    "Model",
    "ModelError",
    "Ollama",
    "OpenAIChat",
    "OpenAIResponses",
    "Prices",
    "ProviderQuirks",
    "QuotaError",
    "RateLimitError",
    "Request",
    "UnavailableError",
    "resolve",
]
