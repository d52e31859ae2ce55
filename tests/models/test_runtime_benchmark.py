"""The runtime benchmark's own checks: its server notices skipped work, and Sekisho's gate is really on."""

import pytest

from benchmarks.runtime import server as stand_in
from benchmarks.runtime import work
from benchmarks.runtime.contenders.sekisho import build
from sekisho import Agent
from sekisho.context import Window
from sekisho.models import ModelError, OpenAIChat


@pytest.fixture
async def served():
    server = stand_in.Server()
    yield server, await server.start()
    await server.stop()


@pytest.mark.parametrize("kind", [{}, {"stream": True}, {"responses": True}, {"blocking": True}, {"journal": True}])
async def test_a_job_passes_only_once_it_is_done(served, kind, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    server, url = served
    server.expect(job := work.Job(4, **kind))
    with pytest.raises(RuntimeError, match="every step"):
        server.check()
    assert await build(url, job)(work.prompt(0, 4)) == work.ANSWER
    server.check()


async def test_a_trimmed_history_is_refused(served):
    server, url = served
    server.expect(job := work.Job(6))
    agent = Agent(OpenAIChat(work.MODEL, base_url=url), tools=work.functions(job), context=[Window(messages=4)])
    with pytest.raises(ModelError, match="not sent whole"):
        await agent.arun(work.prompt(0, 6))


async def test_the_guards_are_asked(served, monkeypatch):
    monkeypatch.setattr(stand_in, "LIMIT", 101)
    server, url = served
    server.expect(job := work.Job(2))
    with pytest.raises(ModelError):
        await build(url, job)(work.prompt(0, 2))
    assert server.problems == ["At step 2, the history was not sent whole."]
