"""The hosted models that users name: where each one lives, and how it wants its key."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack
from urllib.parse import urlsplit

from sekisho.models.chat import ChatCodec
from sekisho.models.codec import Codec
from sekisho.models.hosted import HostedModel, Key, Settings, checked
from sekisho.models.prices import Prices

_KEY_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}


class OpenAISettings(Settings, total=False):
    strict_tools: bool


class ChatSettings(OpenAISettings, total=False):
    stop: Sequence[str]
    seed: int


class _OpenAIStyle(HostedModel):
    def __init__(
        self, name: str, codec: type[Codec], base_url: str | None, api_key: Key | None, settings: Mapping[str, Any]
    ) -> None:
        url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        own = _KEY_VARIABLES.get(urlsplit(url).hostname or "")
        variables = [own] if own else []
        if not (own and base_url):  # OpenAI's key goes to another vendor only where OPENAI_BASE_URL points there.
            variables.append("OPENAI_API_KEY")
        super().__init__(name, codec, url, settings, api_key=api_key, key_variables=variables, needs_key=bool(own))


class OpenAIChat(_OpenAIStyle):
    """A model on any Chat Completions server: OpenAI, vLLM, llama.cpp, Groq, DeepSeek, Mistral, Gemini, OpenRouter."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: Key | None = None, **settings: Unpack[ChatSettings]
    ) -> None:
        super().__init__(name, ChatCodec, base_url, api_key, checked(settings, ChatSettings, self))


class Ollama(HostedModel):
    """A model on the Ollama server that OLLAMA_HOST names. It is free, and its window is the server's to set."""

    def __init__(self, name: str) -> None:
        host = os.environ.get("OLLAMA_HOST", "").strip() or "127.0.0.1"
        address = urlsplit(host if "://" in host else f"http://{host}")
        if "://" not in host and address.port is None:
            address = address._replace(netloc=f"{address.netloc}:11434")
        url = address.geturl().rstrip("/").removesuffix("/v1") + "/v1"
        settings = {"prices": Prices(0, 0)}
        super().__init__(
            name, ChatCodec, url, settings, api_key=None, key_variables=["OLLAMA_API_KEY"], needs_key=False
        )

    @property
    def context_window(self) -> None:
        return None
