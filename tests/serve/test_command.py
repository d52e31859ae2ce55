"""`sekisho serve`, and what becomes of runs when its process ends."""

import asyncio
import socket
import subprocess
import sys

import aiohttp
import pytest

from sekisho import cli
from sekisho.journal import open_journal
from tests.journal.servers import wait_until
from tests.serve.processes import TOKEN, environment
from tests.serve.shop import Desk, do


@pytest.fixture
async def client():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield session


async def test_it_makes_a_token_and_answers_only_to_its_own_name(command, client):
    server = command("--trusted-host", "desk.test", token="")
    token, desk = server.process.stdout.readline().removeprefix("Token: ").strip(), Desk(client, server.url)
    assert len(token) > 40 and (await desk.ok(token, "/api/me"))["operator"]
    for wrong in ("", token[:-1], "é"):
        assert await desk.refusal(wrong, f"/api/me?token={token}") == (401, "unauthenticated")
    for host, status in {"localhost:1": 200, "desk.test": 200, "rebound.test": 400}.items():
        async with client.get(server.url, headers={"host": host}) as response:
            assert response.status == status


def test_a_port_in_use_is_explained(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--port", str(taken.getsockname()[1]), "--journal", str(tmp_path / "runs.db")]
        assert cli.main(["serve", "--agent", "tests.serve.teller:agent", *options]) == 1
    assert "Choose another --port" in capsys.readouterr().err


async def test_sigterm_lets_a_write_finish_and_the_next_process_goes_on(command, client, tmp_path):
    (tmp_path / "brake").touch()
    desk = Desk(client, (server := command("--journal", "runs.db")).url)
    run_id = await desk.start(TOKEN, do("pay", amount=5))
    stream = await client.get(f"{server.url}/api/runs/{run_id}/events", headers={"authorization": f"Bearer {TOKEN}"})
    wait_until(lambda: server.paid, "the write has begun")
    server.process.terminate()
    while (await desk.ask(TOKEN, "/api/me"))[0] != 503:
        await asyncio.sleep(0.05)
    (tmp_path / "brake").unlink()
    assert '"status":"interrupted"' in await stream.text() and server.process.wait() == 0
    server.restart()
    wait_until(lambda: open_journal(tmp_path / "runs.db").info(run_id).status == "done", "it is taken up unasked")
    assert server.paid == [5]


async def test_processes_share_postgres_and_one_takes_over_from_another(command, client, tmp_path, postgres):
    place = postgres.new_journal()
    servers = [command("--journal", place) for _ in range(2)]
    first, second = (Desk(client, each.url) for each in servers)
    question = await first.question(TOKEN, do("pay", amount=500))
    ends = await asyncio.gather(*(each.settle(TOKEN, question, owner=TOKEN) for each in (first, second)))
    assert [events[-1]["status"] for events in ends] == ["done"] * 2

    (tmp_path / "brake").touch()
    reading, writing = await first.start(TOKEN, do("linger")), await first.start(TOKEN, do("pay", amount=5), "u")
    wait_until(lambda: servers[0].paid == [500, 5] and (tmp_path / "lingering").exists(), "both are under way")
    assert await second.refusal(TOKEN, "/api/runs", {"prompt": "More", "thread": "t"}) == (409, "busy")
    servers[0].process.kill()
    servers[0].process.wait()
    (tmp_path / "brake").unlink()
    assert (await second.events(TOKEN, reading))[-1]["status"] == "done"
    [question] = (await second.events(TOKEN, writing))[-1]["questions"]
    assert (await second.settle(TOKEN, question, "took_effect", owner=TOKEN))[-1]["status"] == "done"
    assert servers[1].paid == [500, 5]


async def test_with_temporal_only_workers_run_anything(command, client, tmp_path, temporal):
    shared = ["--journal", str(tmp_path / "runs.db"), "--temporal", temporal]
    desk = Desk(client, (server := command(*shared)).url)
    run_id, queued = await desk.start(TOKEN, do("pay", amount=500)), await desk.start(TOKEN, do("pay", amount=1), "u")
    assert (await desk.ok(TOKEN, f"/api/runs/{queued}/cancel", {}))["status"] == "cancelled"
    (folder := tmp_path / "worker").mkdir()
    worker = [sys.executable, "-m", "sekisho", "worker", "--agent", "tests.serve.teller:agent", *shared]
    with subprocess.Popen(worker, cwd=folder, env=environment(folder)) as process:
        try:
            [question] = (await desk.events(TOKEN, run_id))[-1]["questions"]
            for _ in range(2):
                assert (await desk.settle(TOKEN, question, owner=TOKEN))[-1]["output"] == "The call is ok."
        finally:
            process.kill()
    assert ((folder / "books").read_text(), server.paid) == ("500\n", [])
