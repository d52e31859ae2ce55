"""Naming a model, and where its address, key and settings come from."""

import json

import pytest

from sekisho.errors import DefinitionError
from sekisho.models import (
    Anthropic,
    AuthenticationError,
    AzureOpenAI,
    ContentFilterError,
    ContextLengthError,
    Fallback,
    ModelError,
    OpenAIChat,
    Prices,
    UnavailableError,
    resolve,
    transport,
)
from sekisho.transcript import Usage
from tests.models.server import KEY, Raw, failure, sse
from tests.models.talk import HELLO, LOOKUP
from tests.models.test_faults import chunk

BEARER = ("Authorization", f"Bearer {KEY}")
DATED = "api-version=2025-04-01-preview"


@pytest.fixture
def offline(server, monkeypatch):
    """For models at their vendors' real addresses: an attempt ends, before any connection, in its URL and headers."""

    async def send(attempt, headers, body):
        raise InterruptedError(attempt.route.shown, headers)

    monkeypatch.setattr(transport.Attempt, "send", send)


@pytest.mark.parametrize(
    ("name", "address", "key", "path", "header"),
    [
        ("openai:gpt-5", "OPENAI_BASE_URL={}/v1/", "OPENAI_API_KEY", "/v1/responses", BEARER),
        ("chat:org/model:free", "OPENAI_BASE_URL={}/v1", "OPENAI_API_KEY", "/v1/chat/completions", BEARER),
        ("anthropic:claude-opus-5-5", "ANTHROPIC_BASE_URL={}", "ANTHROPIC_API_KEY", "/v1/messages", ("x-api-key", KEY)),
        ("anthropic:claude-opus-5-5", "ANTHROPIC_BASE_URL={}/v1", "ANTHROPIC_AUTH_TOKEN", "/v1/messages", BEARER),
        ("azure:prod", "AZURE_OPENAI_ENDPOINT={}/", "AZURE_OPENAI_API_KEY", "/openai/v1/responses", ("api-key", KEY)),
        ("azure:prod", "AZURE_OPENAI_ENDPOINT={}/openai/v1", "AZURE_OPENAI_AD_TOKEN", "/openai/v1/responses", BEARER),
        ("ollama:qwen3:4b", "OLLAMA_HOST={}", "OPENAI_API_KEY", "/v1/chat/completions", ("Authorization", None)),
    ],
)
def test_a_string_and_the_usual_variables_are_enough(server, monkeypatch, name, address, key, path, header):
    monkeypatch.setenv(*address.format(server.url.removesuffix("/v1")).split("="))
    monkeypatch.setenv(key, f"{KEY}\n")
    assert resolve(name).complete(HELLO).text == "OK"
    assert (server.requests[0].path, server.bodies[0]["model"]) == (path, name.partition(":")[2])
    assert server.requests[0].headers.get(header[0]) == header[1]


@pytest.mark.parametrize("name", ["gpt-5", "openai:", "opnai:gpt-5", "", None])
def test_an_unknown_name_lists_the_known_forms(name):
    with pytest.raises(ModelError, match="openai:NAME"):
        resolve(name)


@pytest.mark.parametrize(
    ("make", "variable"),
    [
        (lambda: resolve("openai:gpt-5"), "OPENAI_API_KEY"),
        (lambda: resolve("anthropic:claude-opus-5-5"), "ANTHROPIC_API_KEY"),
        (lambda: AzureOpenAI("prod", endpoint="http://127.0.0.1"), "AZURE_OPENAI_API_KEY"),
        (lambda: resolve("azure:prod"), "AZURE_OPENAI_ENDPOINT"),
        (lambda: OpenAIChat("gpt-5", api_key="two\nlines"), "OPENAI_API_KEY"),
    ],
)
async def test_a_missing_key_names_the_variable_to_set(offline, make, variable):
    with pytest.raises((AuthenticationError, DefinitionError), match=f"Set {variable}"):
        await make().acomplete(HELLO)


@pytest.mark.parametrize(
    ("vendor", "url"),
    [
        ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai"),
        ("groq", "https://api.groq.com/openai/v1"),
        ("deepseek", "https://api.deepseek.com/v1"),
        ("mistral", "https://api.mistral.ai/v1"),
        ("openrouter", "https://openrouter.ai/api/v1"),
    ],
)
async def test_a_vendors_string_uses_its_own_address_and_key(offline, monkeypatch, vendor, url):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", KEY)
    with pytest.raises(InterruptedError) as caught:
        await resolve(f"{vendor}:org/model:free").acomplete(HELLO)
    assert (caught.value.args[0], caught.value.args[1]["authorization"]) == (f"{url}/chat/completions", BEARER[1])


async def test_openais_key_does_not_go_to_another_vendor(offline, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(AuthenticationError, match="Set GROQ_API_KEY"):
        await OpenAIChat("llama", base_url="https://api.groq.com/openai/v1").acomplete(HELLO)
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")
    with pytest.raises(InterruptedError) as caught:
        await resolve("openai:gpt-5").acomplete(HELLO)
    url, headers = caught.value.args
    assert (url, headers["openai-project"]) == ("https://api.openai.com/v1/responses", "proj_1")


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"api": "chat"}, "/openai/v1/chat/completions"),
        ({"api_version": "2025-04-01-preview"}, f"/openai/deployments/prod/chat/completions?{DATED}"),
        ({"api_version": "2025-04-01-preview", "api": "responses"}, f"/openai/responses?{DATED}"),
    ],
)
async def test_azures_routes_and_a_fresh_token_for_each_request(server, options, path):
    tokens = iter(["first", "second"])
    model = AzureOpenAI("prod", endpoint=server.url, token=lambda: next(tokens), **options)
    for _ in range(2):
        await model.acomplete(HELLO)
    sent = [(request.path_qs, request.headers["Authorization"]) for request in server.requests]
    assert sent == [(path, "Bearer first"), (path, "Bearer second")]


async def test_an_azure_deployment_is_priced_as_the_model_behind_it(server):
    usage = {"input_tokens": 100, "output_tokens": 10}
    server.will(Raw({"model": "gpt-5", "output": [], "usage": usage}))
    unnamed, named = (AzureOpenAI("prod", endpoint=server.url, api_key=KEY, model=name) for name in (None, "gpt-5"))
    reply = await unnamed.acomplete(HELLO)
    assert unnamed.price(reply.usage) is None and reply.usage.usd == named.price(reply.usage) > 0


@pytest.mark.parametrize(
    ("kind", "settings", "fields"),
    [
        (
            "chat",
            {"temperature": 0, "seed": 1, "stop": ["."], "reasoning_effort": "low", "extra": {"user": "me"}},
            {"temperature": 0, "seed": 1, "stop": ["."], "reasoning_effort": "low", "user": "me"},
        ),
        (
            "responses",
            {"top_p": 0.5, "reasoning_effort": "low", "extra": {"reasoning": {"summary": "auto"}}},
            {"top_p": 0.5, "reasoning": {"effort": "low", "summary": "auto"}},
        ),
        (
            "anthropic",
            {"stop": ["."], "reasoning_effort": "low", "extra": {"metadata": {"user_id": "me"}}},
            {"stop_sequences": ["."], "output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}},
        ),
    ],
)
async def test_settings_take_their_names_on_the_wire(server, kind, settings, fields):
    await server.model(kind, headers={"X-Team": "finance"}, **settings).acomplete(HELLO)
    assert server.bodies[0].items() >= fields.items() and server.requests[0].headers["X-Team"] == "finance"


async def test_the_hosted_code_interpreter_is_opt_in(server):
    await server.model("responses").acomplete(HELLO, tools=[LOOKUP])
    await server.model("responses", code_interpreter=True).acomplete(HELLO, tools=[LOOKUP])
    assert "code_interpreter" not in json.dumps(server.bodies[0])
    assert [tool["type"] for tool in server.bodies[1]["tools"]] == ["function", "code_interpreter"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temprature": 0}, "no setting 'temprature'"),
        ({"thinking": 100}, "at least 1024"),
        ({"thinking": 2000, "max_tokens": 2000}, "under max_tokens"),
        ({"thinking": True, "temperature": 0}, "Leave one"),
        ({"version": "2026-10-21", "top_p": 0.5}, "takes no temperature"),
        ({"base_url": "localhost:8000"}, "https://host/v1"),
    ],
)
def test_settings_that_cannot_work_fail_at_definition(settings, message):
    with pytest.raises(DefinitionError, match=message):
        Anthropic("claude-opus-5-5", **settings)


async def test_a_fallback_list_moves_on_and_the_reply_names_who_gave_it(server):
    server.will(failure(503), failure(401))
    models = resolve([server.model(kind, retries=0) for kind in ("chat", "responses", "anthropic")])
    reply = await models.acomplete(HELLO)
    assert (reply.text, reply.model, reply.provider) == ("OK", "claude-opus-5-5", "anthropic")


@pytest.mark.parametrize(
    ("answer", "error", "asked"),
    [
        (failure(400, code="content_filter"), ContentFilterError, 1),
        (sse(chunk(content="Half"), 0.05, None), UnavailableError, 1),
        (failure(400, code="context_length_exceeded"), ContextLengthError, 2),
    ],
)
async def test_how_a_fallback_list_fails(server, answer, error, asked):
    server.will(answer, failure(400, "The second's reason."))
    with pytest.raises(error) as caught:
        [event async for event in Fallback(server.model(), server.model()).stream(HELLO)]
    assert len(server.bodies) == asked and ("The second's reason." in str(caught.value)) == (asked == 2)


def test_a_fallback_list_plans_for_the_worst_of_its_models(server):
    dear = server.model(prices=Prices(9, 1), context_window=1000, max_tokens=500)
    small = server.model(prices=Prices(1, 1), context_window=2000, max_tokens=100)
    both, usage = Fallback(dear, small), Usage(1, 1_000_000)
    assert (both.price(usage), both.context_window, both.max_output_tokens) == (9, 1000, 100)
    assert Fallback(dear, server.model(name="unlisted")).price(usage) is None
