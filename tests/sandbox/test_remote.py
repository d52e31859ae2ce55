"""What is particular to the remote engines, against loopback servers."""

import base64
import time
import traceback
import types

import pytest
from aiohttp import web

from sekisho import File
from sekisho.sandbox import AzureSessions, Judge0, SandboxError


@pytest.fixture
def judge0(judge0_server):
    return lambda **options: Judge0(judge0_server.url, **{"api_key": judge0_server.KEY} | options)


@pytest.fixture
def azure(azure_server):
    return lambda **options: AzureSessions(azure_server.url, **{"credential": lambda: azure_server.TOKEN} | options)


def finished(number, description, **fields):
    encoded = {
        key: base64.b64encode(each).decode() if isinstance(each, bytes) else each for key, each in fields.items()
    }
    return [web.json_response({"status": {"id": number, "description": description}, **encoded})]


def test_there_is_no_default_server(monkeypatch):
    for engine, variable in (Judge0, "JUDGE0_URL"), (AzureSessions, "AZURE_SESSIONS_ENDPOINT"):
        monkeypatch.delenv(variable, raising=False)
        with pytest.raises(ValueError, match=variable):
            engine()


def test_judge0_picks_the_newest_version_once_and_asks_for_no_network(judge0, judge0_server):
    engine = judge0()
    assert engine.execute("import sys; _ = sys.stdout.buffer.write(b'\\xff')").stdout == "\ufffd"
    engine.execute("")
    assert [(body["language_id"], body["enable_network"]) for body in judge0_server.bodies] == [(71, False)] * 2
    assert judge0_server.count("GET", "/languages") == 1


def test_judge0_runs_other_languages(judge0):
    assert judge0(language="Bash").execute('echo "$a"; cat', {"a": "it's"}).stdout == 'it\'s\n{"a": "it\'s"}'
    with pytest.raises(SandboxError, match="one of: Bash, C, Python"):
        judge0(language="cobol").execute("")


def test_judge0s_own_failure_is_not_blamed_on_the_program(judge0, judge0_server):
    judge0_server.faults["GET /submissions"] = finished(13, "Internal Error", message=b"No such file: /box/script.py")
    with pytest.raises(SandboxError, match=r"not at fault.*/box/script.py"):
        judge0().execute("1")


@pytest.mark.parametrize(
    ("number", "fields", "status", "words"),
    [
        (6, {"compile_output": b"main.c:1: error"}, "error", "main.c:1"),
        (7, {}, "error", "Described"),
        (11, {"exit_code": 137, "memory": 256_000}, "memory", "256 MB"),
        (11, {"exit_code": 137, "memory": 3000}, "error", "Described"),
    ],
)
def test_judge0_statuses(judge0, judge0_server, number, fields, status, words):
    judge0_server.faults["GET /submissions"] = finished(number, "Described", **fields)
    done = judge0().execute("")
    assert done.status == status and words in done.error


def test_judge0_retries_polls_and_a_full_queue_but_never_a_doubtful_submission(judge0, judge0_server):
    judge0_server.faults = {"POST": [web.Response(status=503)], "GET /submissions": ["drop", web.Response(status=502)]}
    assert judge0().execute("1").value == 1
    for fault in "drop", web.Response(status=500):
        judge0_server.requests.clear()
        judge0_server.faults = {"POST": [fault]}
        with pytest.raises(SandboxError):
            judge0().execute("1")
        assert judge0_server.count("POST", "/") == 1


def test_judge0_refuses_files_that_the_server_would_not_unpack(judge0, judge0_server):
    engine, size = judge0(files=[File("big.bin", bytes(11 << 20))]), "import os; os.path.getsize('big.bin')"
    with pytest.raises(SandboxError, match=r"at most 10,485,760.*MAX_EXTRACT_SIZE"):
        engine.execute(size)
    assert not judge0_server.bodies
    judge0_server.faults["GET /config_info"] = [web.json_response({"max_extract_size": 20_480})]
    assert engine.execute(size).value == 11 << 20


def test_a_judge0_session_goes_on_after_a_file_was_refused(judge0):
    with judge0().session() as session:
        session.execute("", files={"small.txt": "kept"})
        with pytest.raises(SandboxError, match="MAX_EXTRACT_SIZE"):
            session.execute("", files={"big.bin": bytes(11 << 20)})
        assert session.execute("open('small.txt').read()").value == "kept"


def test_judge0_refusals_name_the_cause(judge0, judge0_server):
    with pytest.raises(SandboxError, match="JUDGE0_API_KEY"):
        judge0(api_key="wrong").execute("")
    with pytest.raises(SandboxError, match="memory_limit"):
        judge0(memory_mb=9999).execute("")
    judge0_server.faults["GET"] = [web.Response(text="<html>"), web.Response(status=302, headers={"Location": "/x"})]
    for words in "unexpected answer", "302":
        with pytest.raises(SandboxError, match=words):
            judge0().execute("")
    assert not judge0_server.count("GET", "/x")


def test_azure_sessions_have_unguessable_names_and_are_deleted(azure, azure_server):
    for _ in range(2):
        azure().execute("1")
    identifiers = {request.query["identifier"] for request in azure_server.requests}
    assert [len(each) for each in identifiers] == [48, 48] and not azure_server.sessions


def test_azure_notices_that_a_session_expired(azure, azure_server):
    with azure().session() as session:
        session.execute("x = 1")
        azure_server.sessions.popitem()[1].close()
        assert "variables are gone" in session.execute("2").notes[0]
        assert not session.execute("3").notes


def test_azure_turns_an_image_into_a_file_and_does_not_clip_output(azure):
    done = azure().execute("print('x' * 9999); {'type': 'image', 'format': 'png', 'base64_data': 'AAE='}")
    assert (len(done.stdout), done.value, done.files) == (10_000, None, (File("result.png", b"\0\1"),))


def test_azure_asks_a_credential_once_for_the_right_scope(azure, azure_server):
    scopes = []

    async def get_token(scope):
        scopes.append(scope)
        return types.SimpleNamespace(token=azure_server.TOKEN, expires_on=time.time() + 3600)

    assert azure(credential=types.SimpleNamespace(get_token=get_token)).execute("1").value == 1
    assert scopes == ["https://dynamicsessions.io/.default"]


def test_azure_names_the_role_and_keeps_the_token_out_of_errors(azure):
    token = "wrong-token-canary"
    with pytest.raises(SandboxError, match="Session Executor") as refusal:
        azure(credential=lambda: token).execute("1")
    assert token not in "".join(traceback.format_exception(refusal.value))
    with pytest.raises(ValueError, match="220"):
        azure(timeout=300)
