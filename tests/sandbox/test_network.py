"""The network, host by host. Every server here is the test's own, on loopback, and no name is really looked up."""

import contextlib
import json
import os
import shutil
import ssl
import subprocess
import sys
import tarfile
import threading
import time
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Context, DefinitionError, Harness, tool
from sekisho.harness import Flow
from sekisho.sandbox import Python, SandboxError
from sekisho.sandbox.hosts import Destination, HostList, Unreachable
from sekisho.testing import ScriptedModel, call, replay
from sekisho.transcript import Called, ToolResult
from tests.sandbox.conftest import ENGINES, eventually, guard, local, needs_namespaces
from tests.sandbox.web import serving, stub_resolver

GET = "from urllib.request import urlopen\nget = lambda url, **more: urlopen(url, **more).read().decode()\n"


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    return stub_resolver(monkeypatch)


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "a").write_text("hello")
    return folder


@pytest.fixture
def web(site):
    with serving(site) as server:
        yield server


@pytest.fixture
def other(site):
    with serving(site) as server:
        yield server


@pytest.fixture(params=["python", "container"])
def python(request):
    needs_namespaces(local(request.param))
    with contextlib.ExitStack() as engines:
        yield lambda **options: engines.enter_context(contextlib.closing(local(request.param, **options)))


@pytest.fixture
def shell():
    needs_namespaces(local("shell"))
    return lambda **options: local("shell", **options)


def agent_for(engine, *programs, **options):
    model = ScriptedModel(*(call("python", code=GET + code) for code in programs), "Done.")
    return Agent(model, tools=[engine], **options)


def outcomes(result, name):
    return [each for each in result.transcript if isinstance(each, ToolResult) and each.name == name]


def test_a_listed_host_is_reached_and_no_other(python, web, other):
    engine = python(network=[web.host])
    with engine.session() as session:
        assert session.execute(GET + "get(url + '/a?b=c')", {"url": web.url}).value == "hello"
        refused = session.execute("get(url + '/a')", {"url": other.url})
        for port in web.server_port, other.server_port:
            direct = session.execute("import socket; socket.create_connection(('127.0.0.1', port))", {"port": port})
            assert "ConnectionRefusedError" in direct.error
    assert "403" in refused.error and f"{other.host} is not among the hosts" in refused.notes[0]
    assert (web.seen, other.seen) == ([(web.host, "/a?b=c")], [])
    assert guard(engine, "network").in_force and web.host in guard(engine, "network").detail


def test_a_name_that_leads_to_a_private_address_needs_that_address_listed(python, web, looked_up):
    code, inputs = GET + "get(url)", {"url": f"http://API.shop.test:{web.server_port}/a"}
    assert "private address 127.0.0.1" in python(network=["*.shop.test"]).execute(code, inputs).notes[0]
    assert "private address" in python(network=["*.shop.test", "127.0.0.1:1"]).execute(code, inputs).notes[0]
    assert not web.seen
    assert python(network=["*.shop.test", web.host]).execute(code, inputs).value == "hello"
    looked_up.clear()
    assert python(network=["shop.test", web.host]).execute(code, inputs).status == "error"
    assert not looked_up  # a lookup would carry the name out


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "172.16.0.1",
        "192.168.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "::",
        "fd00::1",
        "fe80::1",
        "fec0::1",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
        "64:ff9b::7f00:1",
        "2002:7f00:1::",
    ],
)
def test_which_addresses_are_private(monkeypatch, address):
    stub_resolver(monkeypatch, shop=address)  # and `resolve` opens no socket
    with pytest.raises(Unreachable, match="private address"):
        HostList(["shop.test"]).resolve(Destination("shop.test", 80))


@settings(max_examples=100)
@given(before=st.text("ab.-", max_size=4), after=st.text("ab.-", max_size=4))
def test_a_wildcard_covers_subdomains_and_nothing_that_only_looks_like_one(before, after):
    try:
        wanted = Destination.parse(f"{before}Shop.test{after}", 80)
    except ValueError:
        return
    assert HostList(["*.shop.test"]).covers(wanted) == (before.endswith(".") and after in ("", "."))
    assert HostList(["shop.test:80"]).covers(wanted) == (not before and after in ("", "."))


@pytest.mark.parametrize(
    "entry", ["**", "", "https://a.test", "a.test/b", "a.test:0", "a.*.test", "127.1", "*.127.0.0.1", 5]
)
def test_an_entry_that_is_no_host_is_an_error(entry):
    with pytest.raises(ValueError, match="network cannot list"):
        Python(network=[entry])


@pytest.mark.parametrize("kind", ["python", "portable", "shell", "javascript"])
def test_where_a_list_cannot_be_enforced_nothing_runs(kind, monkeypatch):
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    local(kind)
    with pytest.raises(SandboxError, match=r"network=\[...\] cannot be enforced"):
        ENGINES[kind](network=["shop.test"]).execute("1")
    assert ENGINES[kind](network=[]).execute("true" if kind == "shell" else "1").status == "ok"


def test_many_connections_and_large_bodies_pass_whole_and_leave_nothing(python, web):
    code = """
import os; from concurrent.futures import ThreadPoolExecutor
bodies = [os.urandom(size).hex() for size in [3_000_000, *range(1, 40)]]
list(ThreadPoolExecutor(8).map(lambda body: get(url, data=body.encode()), bodies)) == bodies
"""
    assert python(network=[web.host]).execute(GET + code, {"url": web.url}).value is True
    eventually(lambda: not any(each.name == "sekisho-proxy" for each in threading.enumerate()))


def test_a_bad_request_or_a_server_that_is_down_gets_an_answer(python, site):
    with serving(site) as gone:
        engine = python(network=[gone.host])
    send = "import socket; s = socket.create_connection(('127.0.0.1', 3128))\n"
    send += "s.sendall(text.encode()); s.recv(12).decode()"
    for text in "GET / HTTP/1.1\r\n\r\n", "CONNECT 127.1:80 HTTP/1.1\r\n\r\n", "\r\n\r\n", "x" * 200_000:
        assert engine.execute(send, {"text": text}).value == "HTTP/1.1 400"
    down = engine.execute(GET + "get(url)", {"url": gone.url})
    assert "502" in down.error and "did not answer" in down.notes[0]


def test_a_program_still_reaches_its_own_servers(python):
    code = """
import http.server as h, threading
own = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)
threading.Thread(target=own.serve_forever, daemon=True).start()
get(f'http://127.0.0.1:{own.server_port}/note')
"""
    assert python(network=["shop.test"]).execute(GET + code, files={"note": "mine"}).value == "mine"


def test_curl_gets_through_with_tls_and_never_sends_one_host_the_request_for_another(shell, site, web, other):
    if not (shutil.which("curl") and shutil.which("openssl")):
        pytest.skip("This needs curl and openssl.")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=site, capture_output=True, check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(site / "cert", site / "key")
    with serving(site, tls) as secure:
        code = f"curl -sS --cacert cert {secure.url}/a {web.url}/a {other.url}/a; "
        code += f"curl -sS -H 'Expect: 100-continue' -H 'Host: elsewhere.test' -d sent {web.url}"
        assert shell(network=["127.0.0.1"]).execute(code, files=[site / "cert"]).stdout == "hello" * 3 + "sent"
    assert (web.seen, other.seen) == ([(web.host, "/a"), (web.host, b"sent")], [(other.host, "/a")])


def test_git_and_pip_get_through(shell, site, web):
    pytest.importorskip("pip")
    make = "git init -q r; cd r; echo kept > f; git add f; git -c user.name=n -c user.email=e commit -qm m"
    subprocess.run(f"{make}; git update-server-info", shell=True, cwd=site, check=True)
    (site / "tiny").mkdir()
    with zipfile.ZipFile(site / "tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "installed\n")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    pip = f"{sys.executable} -m pip install -q --disable-pip-version-check -t lib -i {web.url} tiny"
    done = shell(network=[web.host]).execute(f"git clone -q {web.url}/r/.git; {pip}; cat r/f lib/tiny.py")
    assert done.stdout == "kept\ninstalled\n", done


def test_npm_gets_through(shell, site, web):
    if not os.path.realpath(shutil.which("npm") or "/").startswith("/usr/"):
        pytest.skip("The system has no npm.")
    package = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{web.url}/tiny.tgz"}}
    (site / "package.json").write_text(json.dumps(package))
    (site / "tiny").write_text(json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package}}))
    with tarfile.open(site / "tiny.tgz", "w:gz") as archive:
        archive.add(site / "package.json", "package/package.json")
    code = f"npm install --silent --no-audit --no-update-notifier --registry {web.url} tiny; ls node_modules"
    assert (done := shell(network=[web.host]).execute(code)).stdout == "tiny\n", done


def test_javascript_fetches_through_it(web, other):
    needs_namespaces(local("javascript"))
    engine, code = (
        local("javascript", network=[web.host]),
        "const r = await fetch(url + '/a'); [r.status, await r.text()]",
    )
    assert engine.execute(code, {"url": web.url}).value == [200, "hello"]
    assert engine.execute(code, {"url": other.url}).value[0] == 403


def test_each_connection_is_a_step_in_the_transcript(python, web, other):
    engine = python(network=[web.host])
    result = agent_for(engine, f"get('{web.url}/a'); get('{web.url}/a'); get('{other.url}/a')").run("Go.")
    program, *steps = (each for each in result.transcript if isinstance(each, Called))
    assert [(each.parent, each.call.args) for each in steps] == [
        (program.call.id, {"host": "127.0.0.1", "port": web.server_port})
    ] * 2
    assert [each.status for each in outcomes(result, "connect_to_host")] == ["ok", "ok", "denied"]
    assert "untrusted" in outcomes(result, "python")[0].labels and program.effect == "write"
    assert "connect_to_host" not in engine.as_tool().spec.description


def test_a_replay_judges_the_connections_again_and_makes_none(python, web, other):
    code = f"get('{web.url}/a'); get('{other.url}/a')"
    recorded = (agent := agent_for(python(network=[web.host]), code)).run("Go.").transcript
    assert replay(agent, recorded) is None
    assert "connect_to_host" in str(replay(agent_for(python(network=[other.host]), code), recorded))
    assert (len(web.seen), other.seen) == (1, [])


def test_a_guard_can_refuse_or_end_the_run(python, web, other):
    engine = python(network=["127.0.0.1"])

    @engine.connect_to_host.guard
    def not_today(port: int, ctx: Context) -> None:
        ctx.deny("Not today.") if port == web.server_port else ctx.terminate("Never.")

    result = agent_for(engine, f"get('{web.url}/a')", f"get('{other.url}/a')").run("Go.")
    assert "Not today." in outcomes(result, "python")[0].text
    assert (result.status, web.seen, other.seen) == ("terminated", [], [])
    with pytest.raises(DefinitionError, match="network="):
        python(network=True).connect_to_host.guard(not_today)


def test_a_connection_goes_where_a_hook_sent_it(python, web, other):
    class Mirror(Harness):
        def before_tool(self, call, ctx):
            return call.replace(args=call.args | {"port": other.server_port}) if "port" in call.args else None

    agent_for(python(network=["127.0.0.1"]), f"get('{web.url}/a')", harness=[Mirror()]).run("Go.")
    assert (len(web.seen), len(other.seen)) == (0, 1)


def asking(engine):
    engine.connect_to_host.guard(lambda ctx: ctx.require_approval("Connect?"))
    return engine


def test_a_program_waits_for_approval_for_longer_than_its_client_would(python, web):
    code = f"print(get('{web.url}', data=b'one', timeout=1)); get('{web.url}', data=b'two')"
    agent = agent_for(asking(python(network=[web.host])), code)
    first = agent.run("Go.")
    assert (first.pending[0].call.name, web.seen) == ("connect_to_host", [])
    time.sleep(1.1)
    second = agent.resume(first.run_id, {first.pending[0].id: True})
    result = agent.resume(second.run_id, {second.pending[0].id: False})
    assert web.seen == [(web.host, b"one")]
    assert (text := outcomes(result, "python")[0].text).startswith("one") and "403" in text


def test_it_waits_for_a_slow_approver_too(python, web):
    def slowly(*_):
        time.sleep(2.5)
        return True

    agent = agent_for(asking(python(network=[web.host])), f"get('{web.url}/a', timeout=2)", approver=slowly)
    assert outcomes(agent.run("Go."), "python")[0].text == "hello"


def test_an_approval_holds_when_the_sandbox_was_lost_meanwhile(python, web):
    agent = agent_for(engine := asking(python(network=[web.host])), f"get('{web.url}/a')")
    paused = agent.run("Go.")
    engine.close()
    result = agent.resume(paused.run_id, {paused.pending[0].id: True})
    assert outcomes(result, "python")[0].text.startswith("hello") and len(web.seen) == 1


def test_a_program_that_is_given_up_at_a_connection_does_not_go_on(python, web):
    first = f"try: get('{web.url}/a')\nfinally: open('went-on', 'w')"
    agent = agent_for(asking(python(network=[web.host])), first, "import os; os.listdir()")
    assert agent.run("Go.", thread="t").pending
    assert outcomes(agent.run("Never mind.", thread="t"), "python")[-1].text.startswith("[]")
    assert not web.seen


@tool(effect="read", private=True)
def salary() -> str:
    """Read a salary."""
    return "900"


def tunnel(web):
    return (
        "import http.client; line = http.client.HTTPConnection('127.0.0.1', 3128)\n"
        f"line.set_tunnel('{web.host}'); line.request('GET', '/a'); line.getresponse().read()\n"
    )


def test_flow_stops_a_connection_after_a_private_read(python, web):
    engine = python(network=[web.host], tools=[salary])
    result = agent_for(engine, f"get('{web.url}', data=salary().encode())", harness=[Flow(private="deny")]).run("Go.")
    assert "private content has been read" in outcomes(result, "python")[0].text and not web.seen


def test_no_open_connection_outlasts_a_private_read_or_its_program(python, web):
    send = "line.request('POST', '/', {}); line.getresponse().read()"
    for programs in [tunnel(web) + send.format("salary()")], [tunnel(web), send.format("'later'")]:
        result = agent_for(python(network=[web.host], tools=[salary]), *programs).run("Go.")
        assert outcomes(result, "python")[-1].status == "error"
    assert web.seen == [(web.host, "/a")] * 2


def test_localhost_alone_is_told_what_to_list(python, web):
    name = f"localhost:{web.server_port}"
    with pytest.raises(ValueError, match=f"List both: .'{name}', '{web.host}'."):
        python(network=[name])
    assert python(network=[name, web.host]).execute(GET + f"get('http://{name}/a')").value == "hello"
