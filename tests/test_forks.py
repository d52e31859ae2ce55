"""A fork harms neither side. Sandboxes and the embedded model have such tests beside their others."""

# ruff: noqa: F811 - the fixtures of other folders are imported

import json
import sys

import pytest

from tests.forking import both_ways, has_ended, running, succeeds
from tests.models.conftest import price_cache, server, shared_server  # noqa: F401
from tests.models.server import self_signed, sse
from tests.models.test_faults import chunk
from tests.sandbox.conftest import eventually, local
from tests.test_mcp import BARE, listed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")


@pytest.fixture(params=["http", "https"])
def url(request, server, tmp_path, monkeypatch):
    if request.param == "http":
        return server.url
    certificate, context = self_signed(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    return f"https://127.0.0.1:{server.call(server.listen(context))}/v1"


@pytest.fixture
def mcp_command(tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([listed("do")]))
    return [sys.executable, "-Sc", BARE, tools]


HOSTED = """
from sekisho.models import OpenAIChat
agent = Agent(OpenAIChat("m", base_url=sys.argv[1], timeout=10, retries=0))
"""


@both_ways
def test_the_parent_keeps_its_connection_and_the_child_makes_its_own(server, url, fork):
    succeeds(f"{HOSTED}agent.run('Hi.'); {fork}(lambda: agent.run('Hi.')); agent.run('Hi.')", url)
    before, childs, after = (request.protocol for request in server.requests)
    assert before is after is not childs


def test_a_child_that_unwinds_the_users_own_loop_leaves_its_connections_open(server, url):
    program = """
async def main():
    await agent.arun("Hi.")
    in_child(lambda: None)
    await agent.arun("Hi.")
asyncio.run(main())
"""
    succeeds(HOSTED + program, url)
    assert len({request.protocol for request in server.requests}) == 1


def test_a_child_cannot_take_a_tools_connection_off_the_background_loop():
    succeeds("""
        import socket
        from sekisho import tool
        near, far = socket.socketpair()
        streams = []

        @tool(timeout=10)
        async def listen() -> str:
            "Read a line."
            streams[:] = streams or await asyncio.open_connection(sock=near)
            return (await streams[0].readline()).decode().strip()

        ask = calling(listen)
        far.send(b"one\\n")
        assert ask() == "one"
        in_child(streams[1].close)
        far.send(b"two\\n")
        assert ask() == "two"
    """)


def test_a_child_does_not_keep_a_killed_parents_request_going(server):
    server.will(sse(chunk(content="Hi"), 60.0))
    program = """
async def main():
    async for _ in OpenAIChat("m", base_url=sys.argv[1]).stream([User("Hi.")]):
        leave_a_child()
asyncio.run(main())
"""
    with running(f"from sekisho.transcript import User{HOSTED}{program}", server.url) as host:
        assert host.stdout.readline() == "forked\n"
        host.kill()
        eventually(lambda: server.requests[0].transport is None)


@both_ways
def test_each_process_has_its_own_mcp_server(mcp_command, fork):
    program = f"""
        from sekisho.mcp import Server
        server = Server(sys.argv[1:], timeout=10).connect()
        ask = calling(server["do"])
        parents = json.loads(ask())["pid"]
        def child():
            assert json.loads(ask())["pid"] == json.loads(ask())["pid"] != parents
        for work in child, server.close, lambda: None:
            {fork}(work)
            assert json.loads(ask())["pid"] == parents
    """
    succeeds(program, *mcp_command)


def test_an_mcp_server_ends_with_a_killed_host_whose_child_lives(mcp_command):
    program = """
        from sekisho.mcp import Server
        print(json.loads(calling(Server(sys.argv[1:]).connect()["do"])())["pid"], flush=True)
        leave_a_child()
        time.sleep(60)
    """
    with running(program, *mcp_command) as host:
        pid, _ = int(host.stdout.readline()), host.stdout.readline()
        host.kill()
        eventually(lambda: has_ended(pid))


def test_forks_among_busy_threads(server, tmp_path):
    local("python")
    program = """
from sekisho.sandbox import Python
ask, stop = calling(Python().as_tool(max_sessions=2), journal=sys.argv[2]), threading.Event()
def work():
    assert agent.run("Hi.").output == "OK" and ask(thread=os.urandom(8).hex(), code="6 * 7") == "42"
def keep_working():
    while not stop.is_set():
        work()
work()
for thread in (threads := [threading.Thread(target=keep_working, daemon=True) for _ in range(3)]):
    thread.start()
for _ in range(5):
    in_child(work)
stop.set()
for thread in threads:
    thread.join()
"""
    succeeds(HOSTED + program, server.url, tmp_path / "runs.db")
