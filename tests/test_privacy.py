"""Guarantee 10, from end to end. The sandbox's part of it is in tests/sandbox/test_guards.py."""

import contextlib
import logging
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sekisho import Agent
from sekisho.models import ModelError
from sekisho.otel import Tracing
from tests.models.server import FORMATS, Server, failure
from tests.models.turns import Turn


@pytest.fixture(scope="module")
def server():
    return Server()


@settings(max_examples=30)
@given(
    kind=st.sampled_from(FORMATS),
    key=st.from_regex(r"sk-[a-zA-Z0-9_+/=-]{16,40}", fullmatch=True),
    statuses=st.lists(st.sampled_from([200, 400, 401, 403, 404, 429, 500]), min_size=1, max_size=3),
)
def test_a_key_reaches_no_log_journal_or_trace_even_when_a_server_echoes_it(server, caplog, kind, key, statuses):
    caplog.set_level(logging.DEBUG, "sekisho")
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    agent = Agent(server.model(kind, "any", api_key=key, retries=0), observers=[Tracing(provider, content=True)])
    server.reset()
    for status in statuses:
        server.will(Turn("Hello.") if status == 200 else failure(status, f"Bad key {key}."))
        with contextlib.suppress(ModelError):
            agent.run("Hi.", thread="t")
    kept = agent.journal.export(thread="t").decode()
    assert key in str(server.requests[0].headers) and ("Bad key" in kept) == (set(statuses) != {200})
    assert key not in kept + caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())


WATCHED = """
import sys
reached = set()
sys.addaudithook(lambda event, args: reached.add(str(args[1])) if event in ("socket.connect", "socket.sendto") else 0)
sys.addaudithook(lambda event, args: reached.add(str(args[:2])) if event == "socket.getaddrinfo" else 0)

from sekisho import Agent, Budget
from sekisho.models import OpenAIChat

model = OpenAIChat("gpt-5", base_url=sys.argv[1], api_key="key")
assert Agent(model, budget=Budget(usd=1), journal="runs.db").run("Hi.").usage.usd > 0
print(*reached)
"""


def test_a_priced_and_journalled_run_reaches_only_its_model(server, tmp_path):
    server.reset()
    command, fresh = [sys.executable, "-c", WATCHED, server.url], {"XDG_CACHE_HOME": str(tmp_path)}
    assert subprocess.check_output(command, cwd=tmp_path, env=fresh, text=True) == f"('127.0.0.1', {server.port})\n"
