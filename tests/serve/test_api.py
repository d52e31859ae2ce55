"""The JSON API, and the limits."""

import asyncio
import json

import pytest
from fastapi import FastAPI

from sekisho import DefinitionError
from sekisho.serve import Limits, create_app
from sekisho.testing import ScriptedModel
from sekisho.transcript import Finished
from tests.serve.shop import authenticate, do


async def test_a_run_streams_and_is_listed(desk, shop):
    run_id = await desk.start("ann", do("linger"), "a/b c")
    async with desk.client.get(f"{desk.url}/api/runs/{run_id}/events", headers={"cookie": "user=ann"}) as response:
        shop.go_on.set()
        events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: ")]
    assert "".join(each["text"] for each in events if each["type"] == "text") == "One moment.The call is ok."
    messages = [each for each in events if each["type"] == "message"]
    assert [each["text"] for each in messages] == [do("linger"), "One moment.", "The call is ok."]
    assert (await desk.ok("ann", "/api/threads/a%2Fb%20c"))["runs"][0]["events"] == messages
    [run] = (await desk.ok("ann", "/api/runs"))["runs"]
    assert (run["run_id"], run["thread"], run["status"]) == (run_id, "a/b c", "done")


async def test_a_reader_leaves_and_rejoins_at_any_position(desk, shop):
    path = f"/api/runs/{await desk.start('curious', do('linger'))}/events"
    (await desk.client.get(desk.url + path, headers={"cookie": "user=curious"})).close()
    shop.go_on.set()
    await desk.ok("curious", path)
    async with desk.client.get(desk.url + path, headers={"cookie": "user=curious"}) as response:
        blocks = (await response.text()).split("\n\n")[:-1]
    whole = [json.loads(block.partition("data: ")[2]) for block in blocks]
    marks = {number: block.split()[1] for number, block in enumerate(blocks, 1) if block.startswith("id: ")}
    assert len(marks) == 4 and whole[-1]["status"] == "done"
    for seen, mark in marks.items():
        assert await desk.ok("curious", path, headers={"last-event-id": mark}) == whole[seen:]


async def test_a_busy_thread_is_refused_and_a_repeat_is_the_same_run(desk, shop):
    run_id = await desk.start("ann", do("linger"), key="k")
    assert await desk.start("ann", do("linger"), key="k") == run_id
    assert await desk.refusal("ann", "/api/runs", {"prompt": "More", "thread": "t"}) == (409, "busy")
    assert (await desk.ok("ann", f"/api/runs/{run_id}/cancel", {}))["status"] == "cancelled"
    assert (await desk.events("ann", run_id))[-1]["status"] == "cancelled"
    shop.go_on.set()
    await desk.ok("ann", f"/api/runs/{run_id}/resume", {})
    assert (await desk.events("ann", run_id))[-1]["status"] == "done"


@pytest.mark.parametrize("wait", [True, False])
async def test_many_approvals_at_once_make_one_write(serve, shop, tmp_path, wait):
    desk = await serve(shop.agent.replace(journal=tmp_path / "runs.db"))
    question = await desk.question("ann", do("pay", amount=500, ask=["staff"], wait=wait))
    if not wait:
        assert (await desk.say("ann", "Meanwhile"))[-1]["output"] == "You said: Meanwhile"
    answers = await asyncio.gather(*(desk.answer("staff", question) for _ in range(8)))
    assert {status for status, _ in answers} == {202} and len({body["run_id"] for _, body in answers}) == 1
    assert (await desk.settle("staff", question))[-1]["output"] == "The call is ok."
    assert (await desk.answer("staff", question, "reject"))[1]["error"]["code"] == "answered"
    assert shop.paid == [500]
    runs = (await desk.ok("ann", "/api/threads/t"))["runs"]
    assert sum(each.get("role") == "user" for run in runs for each in run["events"]) == (1 if wait else 2)


async def test_an_answer_that_does_not_fit_leaves_its_question_open(desk, shop):
    approval, value = (
        await desk.question("ann", do("pay", amount=5, ask=[""])),
        await desk.question("ann", do("seats"), "u"),
    )
    unfit = [
        (approval, "approve", {"args": {"amount": "lots"}}),
        (approval, "run_again", {}),
        (value, "answer", {"value": "x"}),
    ]
    assert [(await desk.answer("ann", each, kind, **more))[0] for each, kind, more in unfit] == [422] * 3
    await desk.settle("ann", value, "answer", value=3)
    assert (await desk.settle("ann", approval, "reject", reason="Too dear."))[-1]["output"] == "The call is denied."
    assert shop.paid == [3] and "Too dear." in shop.model.requests[-1].messages[-1].text


async def test_an_expired_question_takes_no_answer_and_blocks_nothing(desk, shop):
    question = await desk.question("ann", do("pay", amount=5, ask=["staff"], seconds=0.3))
    await asyncio.sleep(0.35)
    assert (await desk.answer("staff", question))[1]["error"]["code"] == "closed"
    assert (await desk.say("ann", "Hello"))[-1]["status"] == "done" and shop.paid == []


async def test_a_failure_tells_only_the_log(serve, shop, caplog, tmp_path):
    desk = await serve(shop.agent.replace(model=ScriptedModel(RuntimeError("SECRET"), "Better.")))
    events = await desk.events("operator", run_id := await desk.start("operator", "Hello", key="k"))
    assert events[-1]["status"] == "failed" and "SECRET" not in str(events) and "SECRET" in caplog.text
    assert await desk.start("operator", "Hello", key="k") == run_id
    assert (await desk.events("operator", run_id))[-1]["output"] == "Better."

    (tmp_path / "SECRET.db").write_text("This is no database. " * 100)
    status, body = await (await serve(shop.agent.replace(journal=tmp_path / "SECRET.db"))).ask("ann", "/api/runs")
    assert status == 503 and "SECRET" not in str(body)


async def test_bad_requests_are_explained(desk):
    bodies = [b"", b"[]", b"{", b"\xff", b'{"prompt": "\xff"}', b'{"prompt": 1, "messages": 1}', b'{"messages": []}']
    bodies += [b'{"prompt": " "}', b'{"prompt": "a", "thread": "\\u0000"}', b'{"x": ' + b"[" * 100_000]
    for path in ("/api/runs", "/ag-ui", "/api/chat", "/v1/chat/completions"):
        for body in bodies:
            async with desk.client.post(
                desk.url + path, data=body, headers={"authorization": "Bearer ann"}
            ) as response:
                assert (response.status, (await response.json())["error"]["code"]) == (400, "invalid"), (
                    path,
                    body[:50],
                )
    for query in ("limit=0", "limit=x", f"limit={'9' * 5000}", "thread="):
        assert await desk.refusal("ann", f"/api/runs?{query}") == (400, "invalid")


async def test_a_large_body_is_refused_with_or_without_its_length(serve):
    desk = await serve(limits=Limits(body_bytes=1000))
    assert await desk.refusal("ann", "/api/runs", {"prompt": "x" * 1000}) == (413, "too_large")

    async def endless():
        while True:
            yield b" " * 600
            await asyncio.sleep(0.01)

    async with desk.client.post(
        f"{desk.url}/api/runs", data=endless(), headers={"authorization": "Bearer ann"}
    ) as sent:
        assert sent.status == 413


async def test_the_rate_is_each_users_own(serve):
    desk = await serve(limits=Limits(requests_per_minute=3))
    assert [(await desk.ask(user, "/api/me"))[0] for user in ["ann"] * 4 + ["bob"]] == [200, 200, 200, 429, 200]


async def test_runs_are_limited_until_they_end_even_unwatched(serve, shop, tmp_path):
    desk = await serve(shop.agent.replace(journal=tmp_path / "runs.db"), limits=Limits(runs=2))
    paused = await desk.question("ann", do("pay", amount=5, ask=[""]))
    for _ in range(2):
        shop.go_on.clear()
        started = await asyncio.gather(*(desk.ask("ann", "/api/runs", {"prompt": do("linger")}) for _ in range(10)))
        assert sorted(status for status, _ in started) == [202] * 2 + [429] * 8
        assert (await desk.answer("ann", paused))[0] == 429 and await desk.say("bob", "Hello")
        shop.go_on.set()
        await asyncio.gather(*(desk.events("ann", body["run_id"]) for status, body in started if status == 202))


async def test_a_stream_holds_a_connection_until_its_reader_leaves(serve):
    desk = await serve(limits=Limits(connections=1))
    run_id = await desk.start("ann", do("linger"))
    stream = await desk.client.get(f"{desk.url}/api/runs/{run_id}/events", headers={"cookie": "user=ann"})
    assert await desk.refusal("ann", "/api/me") == (429, "connection_limit")
    stream.close()
    async with asyncio.timeout(30):
        while (await desk.ask("ann", "/api/me"))[0] != 200:
            await asyncio.sleep(0.05)


def test_mistakes_in_setting_up_are_named(shop):
    with pytest.raises(DefinitionError, match="runs"):
        Limits(runs=0)
    with pytest.raises(DefinitionError, match="a function from a request"):
        create_app(shop.agent, None)


async def test_mounted_in_fastapi_it_takes_up_what_a_shutdown_stopped(listen, shop):
    def site():
        support = create_app(shop.agent, authenticate, deps=lambda owner: shop.deps.append(owner.name))
        outer = FastAPI(lifespan=support.router.lifespan_context)
        outer.mount("/support", support)
        return outer

    first = await listen(site())
    first.url += "/support"
    stopped, cancelled = await first.start("ann", do("linger")), await first.start("bob", do("linger"))
    await first.ok("bob", f"/api/runs/{cancelled}/cancel", {})
    await shop.agent.stop()
    assert (await first.ok("ann", "/api/runs"))["runs"][0]["status"] == "unfinished"
    assert (await first.ok("bob", f"/api/runs/{cancelled}"))["status"] == "cancelled"
    shop.go_on.set()
    await listen(site())
    async with asyncio.timeout(30):
        while shop.agent.journal.info(stopped).status != "done":
            await asyncio.sleep(0.02)
    assert shop.agent.journal.info(cancelled).status == "cancelled" and shop.deps == ["ann", "bob", "ann"]


async def test_a_reader_is_told_of_a_cancellation_and_does_not_revive_the_run(serve, shop, tmp_path):
    desk = await serve(agent := shop.agent.replace(journal=tmp_path / "runs.db"))
    run_id = await desk.start("ann", do("linger"))
    stream = await desk.client.get(f"{desk.url}/api/runs/{run_id}/events", headers={"cookie": "user=ann"})
    looks = (desk.ok("ann", "/api/threads/t") for _ in range(20))
    await asyncio.gather(desk.ok("ann", f"/api/runs/{run_id}/cancel", {}), *looks)
    assert '"status":"cancelled"' in await stream.text()
    assert [each.cause for each in agent.journal.transcript(run_id) if type(each) is Finished] == ["client"]


async def test_the_same_prompt_from_many_requests_at_once_is_one_run(serve, shop, tmp_path):
    desk = await serve(shop.agent.replace(journal=tmp_path / "runs.db"))
    [run_id] = set(await asyncio.gather(*(desk.start("ann", do("pay", amount=5), key="k") for _ in range(6))))
    assert (await desk.events("ann", run_id))[-1]["status"] == "done" and shop.paid == [5]


async def test_a_silent_stream_is_kept_alive(desk, monkeypatch):
    monkeypatch.setattr("sekisho.serve.wire.KEEP_ALIVE_SECONDS", 0.01)
    run_id = await desk.start("ann", do("linger"))
    async with desk.client.get(f"{desk.url}/api/runs/{run_id}/events", headers={"cookie": "user=ann"}) as stream:
        assert (await stream.content.readuntil(b"\n: \n\n")).startswith(b"id: ")
