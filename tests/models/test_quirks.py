"""Quirks as settings, workarounds that last for one request, and the rules of particular providers."""

import json
import logging

import pytest

from sekisho import Agent, Tool
from sekisho.errors import DefinitionError
from sekisho.models import AzureOpenAI, ContextLengthError, ModelError, ProviderQuirks, Request
from sekisho.transcript import System, ToolSpec, User
from tests.models.server import KEY, failure
from tests.models.talk import CLOCK, HELLO, PICTURE, step
from tests.models.turns import Turn

NO_TOOLS_WITH_REASONING = (
    "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


async def test_quirks_can_be_seen_and_set(server):
    known = server.model("mistral").quirks
    changed = server.model("mistral", quirks={"system_messages": "never"})
    assert not known.user_after_tool and changed.quirks == known.replace(system_messages="never")
    assert server.model("mistral", quirks=ProviderQuirks()).quirks == ProviderQuirks()
    await changed.acomplete([System("Be brief."), *HELLO])
    assert server.bodies[0]["messages"] == [{"role": "user", "content": "Be brief.\n\nHello"}]


@pytest.mark.parametrize(
    ("quirks", "message"),
    [
        ({"image": False}, "no quirk 'image'"),
        ({"stream": True}, "stream"),
        ({"call_id_pattern": "["}, "not allowed"),
        ({"max_tools": 0}, "1 or more"),
        ("mistral", "takes a dict"),
    ],
)
def test_a_mistaken_quirk_fails_at_definition(server, quirks, message):
    with pytest.raises(DefinitionError, match=message):
        server.model(quirks=quirks)


@pytest.mark.parametrize(
    ("complaint", "gone"),
    [
        ("Unsupported value: 'messages[0].role' does not support 'system' with this model.", '"system"'),
        ("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", '"max_tokens"'),
        ("Extra inputs are not permitted: stream_options", "stream_options"),
        ("Your organization must be verified to stream this model.", '"stream"'),
        ("image input is not supported", "image_url"),
        ("Could not process image", "image_url"),
        ("This response_format type is unavailable now", "response_format"),
    ],
)
async def test_a_complaint_changes_one_request_and_names_the_setting(server, caplog, complaint, gone):
    async def ask(model):
        messages, output = [System("Hi."), User("Look.", (PICTURE,))], {"type": "object", "properties": {}}
        assert [event async for event in model.stream(messages, output=output)][-1].text == "OK"

    server.will(failure(400, complaint), Turn("OK"), failure(400, complaint))
    model = server.model("llama", max_tokens=50, retries=0)
    before = model.quirks
    for _ in range(3):
        await ask(model)
    assert [gone in json.dumps(body) for body in server.bodies] == [True, False, True, False, True]
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    advised = eval(warning.partition("quirks=")[2].partition(". ")[0])
    await ask(server.model("llama", max_tokens=50, quirks=advised))
    assert model.quirks == before and server.bodies[-1] == server.bodies[1]


@pytest.mark.parametrize("settings", [{"quirks": {"images": True}}, {"images": True}])
async def test_a_quirk_that_the_user_set_is_never_worked_around(server, settings):
    server.will(failure(400, "Could not process image"))
    with pytest.raises(ModelError, match="Could not process"):
        await server.model(**settings).acomplete([User("Look.", (PICTURE,))])


async def test_complaints_that_contradict_each_other_end(server):
    server.will(*[failure(400, "Use 'max_completion_tokens'."), failure(400, "Unknown: max_completion_tokens")] * 3)
    with pytest.raises(ModelError, match="Unknown"):
        await server.model("llama", max_tokens=50).acomplete(HELLO)


@pytest.mark.parametrize(
    "complaint",
    [
        "max_tokens is too large: 16384. This model supports at most 8192 completion tokens, whereas you gave 16384.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: 16384 > 8192, which is the maximum allowed number of output tokens",
    ],
)
async def test_a_limit_above_the_models_own_is_lowered_to_it(server, complaint):
    server.will(failure(400, complaint))
    await server.model("llama").respond(Request(HELLO, max_tokens=16384))
    assert [body["max_tokens"] for body in server.bodies] == [16384, 8192]


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "deepseek-v4-pro", "openai/gpt-oss-120b", "gpt-oss:20b"])
def test_a_thinking_model_has_room_to_think(server, name):
    assert server.model(name=name).max_output_tokens == 16384


async def test_deepseek_gets_its_reasoning_back_on_turns_without_calls(server):
    server.will(Turn("One.", thought="Elsewhere."), Turn("Two.", thought="Mine."))
    messages = []
    for kind in ("llama", "deepseek", "deepseek"):
        messages += HELLO
        await step(server.model(kind), messages, tools=(CLOCK,))
    assert [each["reasoning_content"] for each in server.bodies[-1]["messages"][1::2]] == ["", "Mine."]


@pytest.mark.parametrize(
    ("field", "required", "most"),
    [
        ({"type": "string"}, False, 24),
        ({"type": ["string", "null"]}, True, 16),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, True, 16),
    ],
)
async def test_a_schema_beyond_anthropics_strict_limits_goes_into_the_prompt(server, field, required, most):
    def schema(count):
        names = [f"field{n}" for n in range(count)]
        return {"type": "object", "properties": dict.fromkeys(names, field), "required": names if required else []}

    for count in (most, most + 1):
        nested = {"type": "object", "properties": {"a": schema(9), "b": schema(count - 9)}, "required": ["a", "b"]}
        await server.model("anthropic").acomplete(HELLO, output=nested)
    assert [("output_config" in body, "system" in body) for body in server.bodies] == [(True, False), (False, True)]


async def test_parameter_names_that_anthropic_rejects_are_changed_on_the_wire_alone(server):
    inner = {"type": "object", "properties": {"a b": {"type": "string"}}, "required": ["a b"]}
    text, long = {"type": "string"}, "x" * 65
    fields = {"$filter": text, "filter": text, "都市": text, "国": text, long: text, "properties": inner, "free": {}}
    got = []
    schema = {"type": "object", "properties": fields, "required": ["都市"]}
    find = Tool.from_schema(name="find", summary="Find.", schema=schema, handler=lambda **given: got.append(given))

    async def calls():
        shown = server.bodies[-1]["tools"][0]["input_schema"]
        names = list(shown["properties"])
        assert shown["required"] == [names[2]] and shown["properties"][names[2]]["description"] == "都市"
        values = [*"12345", {shown["properties"]["properties"]["required"][0]: "6"}, {"東京": 7}]
        made.update(zip(names, values, strict=True))
        return Turn(calls=[("find", made)], thought="Hm.")

    made = {}
    server.will(calls)
    assert (await Agent(server.model("anthropic"), tools=[find]).arun("Go.")).output == "OK"
    assert got == [dict(zip(fields, [*"12345", {"a b": "6"}, {"東京": 7}], strict=True))]
    thinking, use = server.bodies[1]["messages"][1]["content"]
    assert thinking["thinking"] == "Hm." and use["input"] == made


async def test_more_tools_than_chat_takes_are_refused_with_the_remedy(server):
    tools = [ToolSpec(f"tool{n}", "A tool.", CLOCK.schema) for n in range(129)]
    with pytest.raises(ModelError, match=r"at most 128 tools.*ToolSearch"):
        await server.model("chat").acomplete(HELLO, tools=tools)
    await server.model("chat").acomplete(HELLO, tools=tools[:128])
    await server.model("responses").acomplete(HELLO, tools=tools)
    assert [len(body["tools"]) for body in server.bodies] == [128, 129]


async def test_a_request_above_the_tokens_per_minute_is_too_long_and_not_retried(server):
    message = "Request too large for gpt-5 in organization o on tokens per min (TPM): Limit 30000, Requested 30601."
    server.will(failure(429, message, "rate_limit_exceeded"))
    with pytest.raises(ContextLengthError):
        await server.model().acomplete(HELLO)
    assert len(server.bodies) == 1


async def test_gpt_5_6_on_chat_uses_tools_without_reasoning_and_never_drops_an_effort_in_silence(server):
    await server.model(name="gpt-5.6").acomplete(HELLO)
    await server.model(name="gpt-5.6").acomplete(HELLO, tools=[CLOCK])
    assert [body.get("reasoning_effort") for body in server.bodies] == [None, "none"]
    with pytest.raises(ModelError, match="Use the Responses API"):
        await server.model(name="gpt-5.6", reasoning_effort="high").acomplete(HELLO, tools=[CLOCK])


@pytest.mark.parametrize(
    ("version", "options", "path"),
    [
        ("2025-04-01-preview", {"model": "gpt-5.6-terra"}, "/openai/responses"),
        ("2024-10-21", {"model": "gpt-5.6"}, "/openai/v1/responses"),
        ("2024-10-21", {"model": "gpt-4o"}, "/openai/deployments/prod/chat/completions"),
        ("2024-10-21", {"model": "gpt-5.6", "api": "chat"}, "/openai/deployments/prod/chat/completions"),
    ],
)
async def test_an_api_version_does_not_send_gpt_5_6_on_azure_to_chat(server, monkeypatch, version, options, path):
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    await AzureOpenAI("prod", endpoint=server.url, api_key=KEY, **options).acomplete(HELLO, tools=[CLOCK])
    assert [request.path for request in server.requests] == [path]


async def test_an_unnamed_azure_deployment_that_refuses_tools_on_chat_keeps_its_reasoning(server):
    server.will(failure(400, NO_TOOLS_WITH_REASONING))
    model = AzureOpenAI("prod", endpoint=server.url, api_key=KEY, api_version="2024-10-21", reasoning_effort="high")
    assert (await model.acomplete(HELLO, tools=[CLOCK])).text == "OK"
    assert (server.requests[1].path, server.bodies[1]["reasoning"]) == ("/openai/v1/responses", {"effort": "high"})
