import asyncio
import contextlib
import email.utils
import json
import logging
import re
import socket
import ssl
import subprocess
import sys
import time
import traceback

import pytest
import truststore
from hypothesis import given
from hypothesis import strategies as st

from sekisho.models import (
    AuthenticationError,
    ContentFilterError,
    ContextLengthError,
    ModelError,
    OpenAIChat,
    QuotaError,
    RateLimitError,
    Request,
    UnavailableError,
    transport,
)
from sekisho.models.sse import EventStream
from sekisho.transcript import Reply, User
from tests.models.server import FORMATS, KEY, Raw, failure, self_signed, sse
from tests.models.talk import HELLO
from tests.models.test_faults import chunk, fragment
from tests.models.turns import WRITERS, Turn


@pytest.fixture
def waits(monkeypatch):
    """The delays between attempts, which are noted instead of taken."""
    noted, delay = [], transport.Attempt.delay

    def note(*args):
        noted.append(seconds := delay(*args))
        return None if seconds is None else 0

    monkeypatch.setattr(transport.Attempt, "delay", note)
    return noted


@contextlib.asynccontextmanager
async def raw_server(handle, context=None):
    """`handle` gets each connection once a request's head has been read, and the length of its body."""
    connections = []

    async def serve(reader, writer):
        connections.append((asyncio.current_task(), writer))
        head = await reader.readuntil(b"\r\n\r\n")
        with contextlib.suppress(asyncio.CancelledError):
            await handle(reader, writer, int(re.search(rb"content-length: (\d+)", head, re.I)[1]))

    listening = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    listening.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)  # Or it may grow to hold a request.
    try:
        yield listening.sockets[0].getsockname()[1]
    finally:
        listening.close()
        for task, writer in connections:
            task.cancel()
            writer.transport.abort()


def http(status, body):
    text = json.dumps(body)
    return f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


async def streamed(model):
    return [event async for event in model.stream(HELLO)]


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
async def test_a_passing_failure_is_retried_with_growing_waits(server, waits, status):
    server.will(failure(status), Raw("<html>Bad gateway</html>", status, content_type="text/html"))
    assert (await server.model().acomplete(HELLO)).text == "OK"
    assert 0.375 <= waits[0] <= 0.5 and 0.75 <= waits[1] <= 1


async def test_the_servers_own_delay_is_taken(server, waits):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    asked = [{"retry_after_ms": "250", "retry_after": "9"}, {"retry_after": "1.5"}, {"retry_after": date}]
    server.will(*(failure(429, **headers) for headers in asked), failure(429, retry_after="soon"))
    await server.model(retries=4).acomplete(HELLO)
    assert waits[:2] == [0.25, 1.5] and 20 < waits[2] <= 100 and 3 <= waits[3] <= 4


async def test_geminis_delay_is_read_from_the_body(server, waits):
    def busy(delay):
        details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
        return Raw(json.dumps([{"error": {"code": 429, "message": "Slow down.", "details": details}}]), 429)

    server.will(busy("21s"), busy("0.5s"), busy("78413s"))
    with pytest.raises(RateLimitError):
        await server.model("gemini", retries=5).acomplete(HELLO)
    assert waits == [21, 0.5, None]


async def test_a_delay_is_really_waited(server):
    server.will(failure(429, retry_after_ms="150"))
    started = time.monotonic()
    await server.model().acomplete(HELLO)
    assert time.monotonic() - started >= 0.15


@pytest.mark.parametrize(
    ("answer", "attempts"),
    [
        (failure(400), 1),
        (failure(500), 3),
        (failure(500, x_should_retry="false"), 1),
        (failure(400, x_should_retry="true"), 3),
        (failure(429, retry_after="3600"), 1),
        (Raw("", 307, {"Location": "/elsewhere/chat/completions"}), 1),
    ],
)
async def test_what_is_retried(server, waits, answer, attempts):
    server.will(*[answer] * 3)
    with pytest.raises(ModelError):
        await server.model().acomplete(HELLO)
    assert len(server.bodies) == attempts


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (401, {"error": {"message": "Because."}}, AuthenticationError),
        (400, [{"error": {"code": 400, "message": "Because. API key not valid."}}], AuthenticationError),
        (402, {"error": {"code": 402, "message": "Because."}}, QuotaError),
        (400, {"error": {"message": "Because. Your credit balance is too low."}}, QuotaError),
        (429, {"object": "error", "message": "Because.", "code": "1300"}, RateLimitError),
        (400, {"error": {"code": "context_length_exceeded", "message": "Because."}}, ContextLengthError),
        (
            400,
            {"error": {"type": "invalid_request_error", "message": "Because. prompt is too long"}},
            ContextLengthError,
        ),
        (413, {"error": {"code": "rate_limit_exceeded", "message": "Because."}}, ContextLengthError),
        (400, {"error": {"code": "content_filter", "message": "Because."}}, ContentFilterError),
        (200, {"error": {"code": 429, "message": "Because."}}, RateLimitError),
        (404, {"error": "Because."}, ModelError),
        (422, {"detail": [{"msg": "Because."}]}, ModelError),
        (502, "Because.", UnavailableError),
        (200, "<html>Because.</html>", UnavailableError),
        (200, {"unexpected": "Because."}, ModelError),
        (200, {"choices": "Because.", "output": "Because.", "content": "Because."}, ModelError),
    ],
)
async def test_errors_are_typed_and_carry_the_providers_message(server, status, body, kind):
    for dialect in FORMATS:
        server.will(Raw(json.dumps(body) if isinstance(body, list) else body, status))
        with pytest.raises(ModelError, match="Because") as caught:
            await server.model(dialect, retries=0).acomplete(HELLO)
        assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("kind", "event"),
    [
        ("chat", {"error": {"code": 502, "message": "Busy."}}),
        ("responses", {"type": "error", "code": "server_error", "message": "Busy."}),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}),
    ],
)
async def test_an_error_at_the_start_of_a_stream_is_retried(server, waits, kind, event):
    server.will(sse(event))
    assert (await streamed(server.model(kind)))[-1].text == "OK"


async def test_a_cut_stream_is_retried_only_while_nothing_has_been_shown(server, waits):
    server.will(sse(chunk(role="assistant"), None), sse(chunk(content="Half"), 0.05, None))
    with pytest.raises(UnavailableError):
        await streamed(server.model())
    assert len(server.bodies) == 2


@pytest.mark.parametrize("filler", [[60.0], [0.02, b": alive\n\n", {"type": "ping"}] * 3000])
async def test_a_stalled_stream_times_out(server, filler):
    server.will(sse(chunk(content="Half"), *filler))
    with pytest.raises(UnavailableError, match=r"no progress for 0\.2 s"):
        await streamed(server.model(timeout=0.2, retries=0))


@pytest.mark.parametrize(
    ("kind", "opening", "empty"),
    [
        ("chat", [], [chunk(), chunk(content=""), chunk(role="assistant"), {"choices": []}]),
        ("chat", [fragment("clock", "{", id="a")], [fragment("clock", "", id="a")]),
        ("responses", [], [{"type": "response.output_text.delta", "delta": ""}, {"type": "response.in_progress"}]),
        (
            "anthropic",
            [{"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}],
            [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ""}}],
        ),
    ],
)
async def test_empty_deltas_are_no_progress(server, kind, opening, empty):
    server.will(sse(*opening, *[0.02, *empty] * 500))
    with pytest.raises(UnavailableError, match="no progress"):
        await streamed(server.model(kind, timeout=0.2, retries=0))


@pytest.mark.parametrize("kind", ["chat", "responses", "anthropic"])
async def test_a_calls_arguments_are_progress(server, kind):
    async def slowly():
        _, events = WRITERS[kind](Turn(calls=[("clock", {})]), server.bodies[0], {})
        spaces = {
            "chat": fragment(arguments=" ", index=0),
            "responses": {"type": "response.function_call_arguments.delta", "delta": " "},
            "anthropic": {"type": "content_block_delta", "index": 0, "delta": {"partial_json": " "}},
        }
        before = {"chat": 2, "responses": 0, "anthropic": 3}[kind]
        return sse(*events[:before], *[spaces[kind], 0.05] * 30, *events[before:])

    server.will(slowly)
    assert (await server.model(kind, timeout=1, retries=0).acomplete(HELLO)).calls[0].name == "clock"


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_request_that_may_outlast_the_timeout_is_streamed(server, kind):
    for limit, settings in (
        (21_000, {}),
        (22_000, {}),
        (1000, {"timeout": 20}),
        (22_000, {"quirks": {"stream": "never"}}),
    ):
        reply = await server.model(kind, **settings).respond(Request(HELLO, max_tokens=limit))
        assert (reply.text, reply.usage.total_tokens) == ("OK", 120)
    assert [body.get("stream", False) for body in server.bodies] == [False, True, True, False]


async def test_a_request_that_timed_out_is_streamed_the_next_time(server, waits):
    server.will(Raw([60.0]))
    await server.model("llama", timeout=1, max_tokens=20).acomplete(HELLO)
    assert [body.get("stream", False) for body in server.bodies[:2]] == [False, True]


@pytest.mark.parametrize(
    ("answer", "billed"),
    [
        (Raw([60.0]), True),
        (Raw([b'{"choi', None]), True),
        (sse(chunk(content="Half")), True),
        (sse(chunk(content="Half"), b"data: {garbled\n\n"), True),
        (failure(504), True),
        (failure(500), False),
        (failure(429), False),
        (sse({"error": {"code": 502, "message": "Busy."}}), False),
    ],
)
async def test_an_attempt_that_the_server_may_have_worked_on_is_possibly_billed(server, answer, billed):
    server.will(answer)
    with pytest.raises(ModelError) as caught:
        await server.model("llama", timeout=1, retries=0).acomplete(HELLO)
    assert caught.value.possibly_billed is billed


async def test_a_stream_that_progresses_may_outlast_the_timeout(server):
    server.will(sse(*[chunk(content="."), 0.05] * 40, "[DONE]", 60.0))
    assert (await streamed(server.model(timeout=1.5)))[-1].text == "." * 40


async def test_an_unreachable_server_is_named(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(UnavailableError, match=url) as caught:
            await server.model(base_url=url, retries=0).acomplete(HELLO)
    assert not caught.value.possibly_billed


async def test_large_requests_and_lines_pass_up_to_the_limit(server, monkeypatch):
    answer = sse(chunk("stop", content="x" * 3_000_000), "[DONE]")
    server.will(answer, answer)
    assert len((await server.model().acomplete([User("y" * 3_000_000)])).text) == 3_000_000
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 1 << 20)
    with pytest.raises(ModelError, match="larger than 1 MiB"):
        await server.model().acomplete(HELLO)


@pytest.mark.parametrize("kind", ["chat", "responses", "anthropic"])
async def test_a_large_request_arrives_whole_with_its_length_and_again_after_a_failure(server, kind):
    texts = [f"<{number}>" + "x" * size for number, size in enumerate([5, 700_000, 700_000, 9, 2_500_000, 1, 40])]
    server.will(failure(503, retry_after="0"))
    await server.model(kind).acomplete([(Reply if n % 2 else User)(text) for n, text in enumerate(texts)])
    first, second = server.bodies
    assert first == second and re.findall(r"<\d>x*", json.dumps(second)) == texts
    assert all(each.content_length and "Transfer-Encoding" not in each.headers for each in server.requests)


async def test_a_slow_upload_is_progress():
    """It takes at least 5 seconds, of which the sockets' buffers can hide about one."""

    async def slowly(reader, writer, length):
        for _ in range(length >> 20):
            await reader.readexactly(1 << 20)
            await asyncio.sleep(0.1)
        await reader.readexactly(length % (1 << 20))
        writer.write(http(200, {"choices": [{"message": {"content": "OK"}}]}))

    async with raw_server(slowly) as port:
        model = OpenAIChat("qwen3", base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, timeout=4, retries=0)
        assert (await model.acomplete([User("x" * (50 << 20))])).text == "OK"


@pytest.mark.parametrize("size", [500_000, 2_000_000, 20_000_000])
async def test_a_connection_on_which_a_request_was_refused_unread_is_not_used_again(tmp_path, monkeypatch, size):
    certificate, context = self_signed(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    refused = []

    async def refuse_the_first(reader, writer, length):
        if refused:
            await reader.readexactly(length)
            writer.write(http(200, {"choices": [{"message": {"content": "OK"}}]}))
        else:
            refused.append(writer)
            await asyncio.sleep(0.2)
            writer.write(http(429, {"error": {"message": "Slow down."}}))

    async with raw_server(refuse_the_first, context) as port:
        model = OpenAIChat("qwen3", base_url=f"https://127.0.0.1:{port}/v1", api_key=KEY, timeout=30, retries=1)
        assert (await model.acomplete([User("x" * size)])).text == "OK"


async def test_half_a_character_does_not_cost_the_reply(server):
    server.will(sse(json.dumps(chunk("stop", content="Smile \ud83d")), "[DONE]"))
    assert (await server.model().acomplete(HELLO)).text == "Smile ?"


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(1, 80), unique=True))
def test_events_survive_any_split_and_line_ending(newline, cuts):
    body = "\ufeffdata: 関\u2028所\n\n: note\nevent: x\ndata:a\ndata: b\n\n\nid: 1\n\ndata: last".encode()
    body, stream, cuts = body.replace(b"\n", newline), EventStream(), sorted(cuts)
    pieces = filter(None, (body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))
    events = [event for piece in pieces for event in stream.feed(piece)] + stream.close()
    assert events == ["関\u2028所".encode(), b"a\nb", b"last"]


@pytest.mark.parametrize("kind", ["responses", "anthropic"])
async def test_reasoning_that_the_server_disowns_is_dropped(server, kind):
    server.will(Turn("Hi.", thought="Private."), failure(400, "Invalid `signature`, or bad encrypted content."))
    model = server.model(kind)
    await model.acomplete([*HELLO, await model.acomplete(HELLO), *HELLO])
    assert ["Private." in json.dumps(body) for body in server.bodies] == [False, True, False]


async def test_keys_reach_no_log_error_repr_or_reply(server, waits, caplog):
    caplog.set_level(logging.DEBUG, "sekisho.models")
    echo = f"Bad {KEY}, gateway-secret and query-secret."
    model = server.model(base_url=f"{server.url}?key=query-secret", headers={"X-Auth": "Bearer gateway-secret"})
    server.will(sse(chunk(content="Hi"), {"error": {"message": echo}}), failure(500, echo), failure(401, echo))
    reply = await model.acomplete(HELLO)
    with pytest.raises(AuthenticationError) as caught:
        await model.acomplete(HELLO)
    assert caught.value.__context__ is None
    seen = f"{caplog.text} {reply!r} {model!r} {traceback.format_exception(caught.value)} {vars(caught.value)}"
    assert "Hello" in seen and "Bad [redacted]" in seen and KEY not in seen and "-secret" not in seen


async def test_proxies_come_from_the_environment(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("HTTP_PROXY", f"http://me:word@127.0.0.1:{server.port}")
        await server.model(base_url=f"http://{nowhere}/v1").acomplete(HELLO)
        assert server.requests[0].headers["Host"] == nowhere and "Proxy-Authorization" in server.requests[0].headers
        monkeypatch.setenv("HTTP_PROXY", nowhere)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await server.model().acomplete(HELLO)).text == "OK"


async def test_a_private_authority_is_trusted_through_the_environment(server, monkeypatch, tmp_path):
    certificate, context = self_signed(tmp_path)
    url = f"https://127.0.0.1:{server.call(server.listen(context))}/v1"
    with pytest.raises(ModelError, match="SSL_CERT_FILE"):
        await server.model(base_url=url).acomplete(HELLO)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert (await server.model(base_url=url).acomplete(HELLO)).text == "OK"


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_systems_own_certificates_are_used_where_openssl_does_not_read_them(monkeypatch, platform):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        context = transport.Route("https://127.0.0.1/v1").ssl
    assert isinstance(context, truststore.SSLContext) and context.check_hostname
    assert context.verify_mode == ssl.CERT_REQUIRED


async def test_models_share_connections_and_there_is_no_cap_on_them(server):
    for kind in FORMATS:
        await server.model(kind).acomplete(HELLO)
    assert len({request.protocol for request in server.requests}) == 1
    everyone = asyncio.Barrier(110)

    async def together():
        await everyone.wait()
        return Raw({"choices": [{"message": {"content": "All here."}}]})

    server.will(*[together] * 110)
    model = server.model("llama", timeout=60, retries=0)
    assert {reply.text for reply in await asyncio.gather(*(model.acomplete(HELLO) for _ in range(110)))} == {
        "All here."
    }


async def test_closing_a_stream_hangs_up(server):
    server.will(sse(chunk(content="Hi"), 60.0))
    events = server.model().stream(HELLO)
    await anext(events)
    await events.aclose()
    async with asyncio.timeout(30):
        while server.requests[0].transport:
            await asyncio.sleep(0.01)


def test_a_process_loads_little_and_ends_without_warnings(server):
    server.model().complete(HELLO)  # Puts the price in the cache.
    script = f"""
import asyncio, sys
from sekisho.models import OpenAIChat
from sekisho.transcript import Reply, User
model = OpenAIChat("gpt-5", base_url="{server.url}")
assert not sys.modules.keys() & {{"aiohttp", "genai_prices"}}
assert asyncio.run(model.acomplete([User("Hi")])).usage.usd == model.complete([User("Hi")]).usage.usd > 0
assert model.context_window and "genai_prices" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
