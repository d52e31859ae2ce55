"""The files of a message, in each protocol's own form."""

import base64
import contextlib

import pytest

from sekisho import Agent
from sekisho.testing import ScriptedModel, call
from tests.sandbox.conftest import local

PATHS = ["/ag-ui", "/api/chat", "/v1/chat/completions", "/api/runs"]
PNG = b"\x89PNG\r\n\x1a\n"


async def send(desk, path, text, name, media_type, data):
    encoded = base64.b64encode(data).decode()
    url, words = f"data:{media_type};base64,{encoded}", {"type": "text", "text": text}
    source = {"type": "data", "value": encoded, "mimeType": media_type}
    document = {"type": "document", "source": source, "metadata": {"filename": name}}
    part = {"type": "file", "file": {"file_data": url, "filename": name}}
    if not name:
        part = {"type": "image_url", "image_url": {"url": url}}
    parts = [words, {"type": "file", "url": url, "filename": name}]
    bodies = [
        {"threadId": "t", "runId": "r", "messages": [{"role": "user", "content": [words, document]}]},
        {"id": "t", "messages": [{"role": "user", "parts": parts}]},
        {"messages": [{"role": "user", "content": [words, part]}]},
        {"thread": "t", "prompt": text, "files": [{"name": name or "image.png", "data": encoded}]},
    ]
    status, body = await desk.ask("ann", path, bodies[PATHS.index(path)], {"sekisho-thread": "t"})
    if status == 202:
        await desk.events("ann", body["run_id"])
    return status, body


@pytest.mark.parametrize("path", PATHS)
async def test_every_upload_of_a_thread_reaches_the_sandbox_under_its_own_name(serve, path):
    uploads = [
        (None, "image/png", PNG + b"1"),
        (None, "image/png", PNG + b"2"),
        ("売上.csv", "text/csv;charset=utf-8", b"January"),
        ("../売上.csv", "text/csv", b"February"),
        ("長" * 300 + "\0.pdf", "application/pdf", b"%PDF-1.7"),
    ]
    listing = "import os; print(sorted((name[9:], open(name, 'rb').read()) for name in os.listdir()))"
    model = ScriptedModel(*[step for _ in uploads for step in (call("python", code=listing), "Done.")])
    with contextlib.closing(local("python")) as engine:
        desk = await serve(Agent(model, tools=[engine]))
        for each in uploads:
            assert (await send(desk, path, "Look.", *each))[0] < 300
    names = ["image.png", "image.png", "売上.csv", "売上.csv", "長" * 55 + "_.pdf"]
    assert str(sorted(zip(names, (data for *_, data in uploads), strict=True))) in model.requests[-1].messages[-1].text


@pytest.mark.parametrize("path", PATHS)
async def test_a_file_that_the_agent_cannot_read_is_refused(desk, shop, path):
    status, body = await send(desk, path, "Sum it.", "sales.csv", "text/csv", b"1")
    assert status == 400 and "cannot read sales.csv" in body["error"]["message"] and not shop.model.requests


async def test_too_many_files_and_bad_base64_are_refused(desk):
    for data, count, refusal in ("AA==", 101, (413, "too_large")), ("é", 1, (400, "invalid")):
        body = {"prompt": "Look.", "files": [{"name": "a.png", "data": data}] * count}
        assert await desk.refusal("ann", "/api/runs", body) == refusal


async def test_an_earlier_message_that_is_only_a_file_is_kept(desk, shop):
    part = {"type": "file", "file": {"file_data": base64.b64encode(PNG).decode(), "filename": "a.png"}}
    messages = [("user", [part]), ("assistant", "I see it."), ("user", "What is it?")]
    await desk.ok("ann", PATHS[2], {"messages": [{"role": role, "content": said} for role, said in messages]})
    assert [file.data for file in shop.model.requests[0].messages[0].files] == [PNG]
