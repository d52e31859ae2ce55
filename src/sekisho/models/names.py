"""From a string such as "openai:gpt-5" to a model."""

import importlib
from collections.abc import Callable, Sequence

from sekisho.models.base import Model
from sekisho.models.errors import UnknownModelError

_CLASSES = {
    "openai": ("providers", "OpenAIResponses"),
    "chat": ("providers", "OpenAIChat"),
    "azure": ("providers", "AzureOpenAI"),
    "anthropic": ("providers", "Anthropic"),
    "ollama": ("ollama", "Ollama"),
    "local": ("local", "Local"),
}
_CHAT_VENDORS = {
    "deepseek": "https://api.deepseek.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}


def resolve(model: str | Model | Sequence[str | Model]) -> Model:
    """The model that a string such as "openai:gpt-5" names. A list names models to try in turn."""
    if isinstance(model, Model):
        return model
    if isinstance(model, list | tuple):
        return _load("fallback", "Fallback")(*model)
    if isinstance(model, str):
        provider, _, name = model.strip().partition(":")
        if provider in _CLASSES and name:
            return _load(*_CLASSES[provider])(name)
        if provider in _CHAT_VENDORS and name:
            return _load(*_CLASSES["chat"])(name, base_url=_CHAT_VENDORS[provider])
        if provider == "local":
            return _load(*_CLASSES[provider])()
    raise UnknownModelError(
        f"Unknown model {model!r}. Write openai:NAME, anthropic:NAME, azure:DEPLOYMENT, gemini:NAME, groq:NAME, "
        "deepseek:NAME, mistral:NAME, openrouter:NAME, chat:NAME, ollama:NAME, local or local:REPO_OR_PATH, "
        "or pass a Model."
    )


def _load(module: str, name: str) -> Callable[..., Model]:
    return getattr(importlib.import_module(f"sekisho.models.{module}"), name)  # type: ignore[no-any-return]
