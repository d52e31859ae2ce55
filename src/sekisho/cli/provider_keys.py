"""The environment variables that hold each provider's key."""

import os

KEYS = {
    "openai": ("OPENAI_API_KEY",),
    "chat": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "azure": ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    **{vendor: (f"{vendor.upper()}_API_KEY",) for vendor in ("deepseek", "gemini", "groq", "mistral", "openrouter")},
}
# These name a server of the user's own, which may need no key.
BASE_URLS = {"openai": ("OPENAI_BASE_URL",), "chat": ("OPENAI_BASE_URL",), "anthropic": ("ANTHROPIC_BASE_URL",)}


def missing_for(model: str) -> tuple[str, ...]:
    """The variables of which this model needs one, if none of them is set."""
    provider = model.partition(":")[0]
    variables = KEYS.get(provider, ()) + BASE_URLS.get(provider, ())
    return () if any(map(os.environ.get, variables)) else variables


def first_set() -> tuple[str, str] | None:
    """A key that is set, and a model string that would use it."""
    for provider, variables in KEYS.items():
        if variable := next(filter(os.environ.get, variables), None):
            return variable, "openai:gpt-5" if provider == "openai" else f"{provider}:NAME"
    return None
