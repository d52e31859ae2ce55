"""The hosted models that users name: where each one lives, and how it wants its key."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlsplit

from sekisho.errors import DefinitionError
from sekisho.models.anthropic import MIN_THINKING_TOKENS, AnthropicCodec
from sekisho.models.base import OnDelta, Request
from sekisho.models.chat import ChatCodec
from sekisho.models.codec import Codec
from sekisho.models.complaints import REFUSES_REASONING_WITH_TOOLS
from sekisho.models.errors import ModelError
from sekisho.models.hosted import HostedModel, Key, Settings, checked
from sekisho.models.prices import listing
from sekisho.models.quirks import known_quirks
from sekisho.models.responses import ResponsesCodec
from sekisho.models.wire import Body
from sekisho.transcript import Reply

_KEY_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}
_FIRST_AZURE_RESPONSES = "2025-03-01"
_EARLY_AZURE = {"max_tokens_field": "max_tokens", "stream_options": False, "native_output": "never"}


class OpenAISettings(Settings, total=False):
    strict_tools: bool


class ChatSettings(OpenAISettings, total=False):
    stop: Sequence[str]
    seed: int


class ResponsesSettings(OpenAISettings, total=False):
    store: bool
    reasoning_summary: Literal["auto", "concise", "detailed"]
    code_interpreter: bool


class AzureSettings(ChatSettings, ResponsesSettings, total=False):
    """Those of whichever API is used."""


class AnthropicSettings(Settings, total=False):
    stop: Sequence[str]
    thinking: bool | int
    cache: Literal["5m", "1h", False]


class _OpenAIStyle(HostedModel):
    def __init__(
        self, name: str, codec: type[Codec], base_url: str | None, api_key: Key | None, settings: Mapping[str, Any]
    ) -> None:
        url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        own = _KEY_VARIABLES.get(urlsplit(url).hostname or "")
        variables = [own] if own else []
        # A known vendor that `base_url` names never gets OpenAI's key. Any other server does, as with OpenAI's SDK.
        if not (own and base_url):
            variables.append("OPENAI_API_KEY")
        super().__init__(name, codec, url, settings, api_key=api_key, key_variables=variables, needs_key=bool(own))

    def _key_headers(self, key: str) -> dict[str, str]:
        if self._host != "api.openai.com":
            return super()._key_headers(key)
        billing = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
        chosen = {header: os.environ[variable] for header, variable in billing.items() if os.environ.get(variable)}
        return super()._key_headers(key) | chosen


class OpenAIResponses(_OpenAIStyle):
    """A model on OpenAI's Responses API. OpenAI stores nothing of it unless `store` is set."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        **settings: Unpack[ResponsesSettings],
    ) -> None:
        super().__init__(name, ResponsesCodec, base_url, api_key, checked(settings, ResponsesSettings, self))


class OpenAIChat(_OpenAIStyle):
    """A model on any Chat Completions server: OpenAI, vLLM, llama.cpp, Groq, DeepSeek, Mistral, Gemini, OpenRouter."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: Key | None = None, **settings: Unpack[ChatSettings]
    ) -> None:
        super().__init__(name, ChatCodec, base_url, api_key, checked(settings, ChatSettings, self))


class AzureOpenAI(HostedModel):
    """A deployment on Azure OpenAI, reached by a key or by an Entra `token`.

    Without an `api_version` it uses the v1 route and the Responses API; with one, the dated route and Chat
    Completions, unless the model can use tools there only without reasoning. `model` names what is deployed, for its
    price, window and quirks, where the deployment's name does not.
    """

    def __init__(
        self,
        deployment: str,
        *,
        endpoint: str | None = None,
        api_key: Key | None = None,
        token: Key | None = None,
        api_version: str | None = None,
        api: Literal["responses", "chat"] | None = None,
        model: str | None = None,
        **settings: Unpack[AzureSettings],
    ) -> None:
        if not (endpoint := endpoint or os.environ.get("AZURE_OPENAI_ENDPOINT")):
            raise DefinitionError("Azure needs its address. Set AZURE_OPENAI_ENDPOINT, or pass endpoint=.")
        version = api_version or os.environ.get("OPENAI_API_VERSION") or "v1"
        is_chat = api == "chat" if api else version[0].isdigit()
        may_switch = is_chat and not api and not settings.keys() & {"stop", "seed"}  # Responses has neither.
        if may_switch and not known_quirks(ChatCodec.provider, "", model or deployment).reasoning_with_tools:
            is_chat = may_switch = False
        if not (is_chat or api) and version < _FIRST_AZURE_RESPONSES:
            version = "v1"
        if not (token or api_key or os.environ.get("AZURE_OPENAI_API_KEY")):
            token = os.environ.get("AZURE_OPENAI_AD_TOKEN")
        self._uses_token = bool(token)
        given = checked(settings, ChatSettings if is_chat else ResponsesSettings, self)
        super().__init__(
            deployment,
            ChatCodec if is_chat else ResponsesCodec,
            _azure_url(endpoint, deployment, version, is_chat),
            given,
            api_key=token or api_key,
            key_variables=["AZURE_OPENAI_API_KEY"],
            needs_key=True,
            quirks=_EARLY_AZURE if version < "2024-09" else None,
            listed_as=model,
        )
        self._on_responses: AzureOpenAI | None = None
        if may_switch:  # A deployment's name need not say what is behind it.
            self._chosen.setdefault("reasoning_with_tools", True)
            given = given | {"endpoint": endpoint, "api_key": api_key, "token": token, "model": model}
            self._on_responses = AzureOpenAI(deployment, api_version="v1", **given)

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        try:
            return await super().respond(request, on_delta)
        except ModelError as error:
            if not (self._on_responses and re.search(REFUSES_REASONING_WITH_TOOLS, str(error))):
                raise
            self._warn('Trying this request on the Responses API. Set api="responses" to avoid the retry.', error)
        return await self._on_responses.respond(request, on_delta)

    def _key_headers(self, key: str) -> dict[str, str]:
        return super()._key_headers(key) if self._uses_token else {"api-key": key}

    def _cost(self, reply: Reply) -> float | None:
        price = self.price(reply.usage)
        return listing(reply.model, self._host).cost(reply.usage) if price is None else price


def _azure_url(endpoint: str, deployment: str, version: str, is_chat: bool) -> str:
    url = endpoint.strip().rstrip("/").removesuffix("/v1").removesuffix("/openai") + "/openai"
    if not version[0].isdigit():
        return f"{url}/v1"
    route = f"/deployments/{quote(deployment, safe='')}" if is_chat else ""
    return f"{url}{route}?api-version={quote(version)}"


class Anthropic(HostedModel):
    """A model on Anthropic's Messages API. `thinking` is True, or a budget of tokens for models that take one."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        version: str = "2023-06-01",
        **settings: Unpack[AnthropicSettings],
    ) -> None:
        given = checked(settings, AnthropicSettings, self)
        thinking = given.get("thinking", False)
        is_budget = not isinstance(thinking, bool)
        if is_budget and not MIN_THINKING_TOKENS <= thinking < given.setdefault("max_tokens", thinking + 8192):
            raise DefinitionError(f"A thinking budget must be at least {MIN_THINKING_TOKENS} and under max_tokens.")
        if "temperature" in given and thinking:
            raise DefinitionError("Anthropic takes no temperature together with thinking. Leave one of them out.")
        if given.keys() & {"temperature", "top_p"} and version >= "2026-10-21":
            raise DefinitionError(f"Version {version} of Anthropic's API takes no temperature or top_p.")
        url = (base_url or os.environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com").strip()
        self._version = version
        self._uses_token = not (api_key or os.environ.get("ANTHROPIC_API_KEY"))
        super().__init__(
            name,
            AnthropicCodec,
            url.rstrip("/").removesuffix("/v1") + "/v1",
            given,
            api_key=api_key,
            key_variables=["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
            needs_key=urlsplit(url).hostname == "api.anthropic.com",
        )

    def _key_headers(self, key: str) -> dict[str, str]:
        return super()._key_headers(key) if self._uses_token else {"x-api-key": key}

    def _headers(self, key: str, body: Body | None) -> dict[str, str]:
        return {"anthropic-version": self._version} | super()._headers(key, body)
