"""Who reaches what, and who answers what."""

import json

import pytest

from sekisho import Agent, DefinitionError, Harness
from sekisho.serve import Identity, create_app
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Decision
from tests.serve.shop import USERS, authenticate, do


async def test_no_route_is_open_without_a_user(shop, listen):
    desk = await listen(app := create_app(shop.agent, authenticate, page=False))
    run_id = await desk.start("ann", "Hello")
    for route in app.routes:
        path, body = route.path_format.format(run_id=run_id, thread="t"), {} if "POST" in route.methods else None
        assert await desk.refusal("nobody", path, body) == (401, "unauthenticated"), path


@pytest.mark.parametrize("other", ["bob", "staff", "southern-ann", "southern-boss"])
async def test_anothers_run_looks_like_no_run(desk, shop, other):
    question = await desk.question("ann", do("pay", amount=5, ask=[""]))
    answers = {"answers": {question["id"]: {"type": "approve"}}}
    for path, body in {
        "": None,
        "/events": None,
        "/page": None,
        "/answers": answers,
        "/cancel": {},
        "/resume": {},
    }.items():
        real, invented = [await desk.ask(other, f"/api/runs/{run}{path}", body) for run in (question["run_id"], "none")]
        assert real == invented and real[0] == 404, path
    assert await desk.refusal(other, f"/api/runs?before={question['run_id']}") == (404, "not_found")
    assert await desk.ok(other, "/api/runs") == {"runs": []}
    assert await desk.inbox(other) == [] == shop.paid


@pytest.mark.parametrize("other", ["bob", "southern-ann"])
async def test_ids_that_a_client_chooses_are_its_own(desk, shop, other):
    await desk.events("ann", first := await desk.start("ann", "Hello", key="k"))
    for thread in ("t", shop.agent.journal.info(first).thread):
        assert await desk.refusal(other, f"/api/threads/{thread}") == (404, "not_found")
        await desk.events(other, second := await desk.start(other, "Hello", thread, key="k"))
        assert second != first and len(shop.model.requests[-1].messages) == 1


async def test_a_roles_question_is_for_its_holders_alone(desk, shop):
    await desk.say("ann", "My private remark")
    question = await desk.question("ann", do("pay", amount=500, ask=["staff"]))
    assert set(question) == {"id", "run_id", "kind", "role", "can_answer"} and not question["can_answer"]
    for user, status in {"ann": 403, "legal": 404, "operator": 404, "southern-boss": 404}.items():
        assert (await desk.answer(user, question))[0] == status and await desk.inbox(user) == []
    [seen] = await desk.inbox("staff")
    assert (seen["user"], seen["reason"], seen["call"]["args"]["amount"]) == ("ann", "Reason for staff.", 500)
    assert "private" not in json.dumps(seen)
    assert (await desk.answer("staff", question, by="the boss"))[0] == 400

    assert (await desk.settle("staff", seen, args={"amount": 400}))[-1]["status"] == "done"
    assert shop.paid == [400]
    assert [each.by for each in shop.agent.journal.transcript(seen["run_id"]) if type(each) is Decision] == ["sam"]
    assert await desk.refusal("staff", f"/api/runs/{seen['run_id']}/events") == (404, "not_found")


async def test_a_customers_edit_does_not_ride_on_staffs_approval(desk, shop):
    await desk.say("ann", do("pay", amount=5, ask=["", "staff"]))
    await desk.settle("staff", (await desk.inbox("staff"))[0])
    await desk.settle("ann", (await desk.inbox("ann"))[0], args={"amount": 900})
    assert shop.paid == [] and (await desk.inbox("staff"))[0]["call"]["args"]["amount"] == 900


async def test_answers_that_include_anothers_are_all_refused(desk, shop):
    questions = (await desk.say("ann", do("pay", amount=5, ask=["", "staff"])))[-1]["questions"]
    body = {"answers": {each["id"]: {"type": "approve"} for each in questions}}
    assert await desk.refusal("ann", f"/api/runs/{questions[0]['run_id']}/answers", body) == (403, "forbidden")
    assert len(await desk.inbox("ann")) == 1


async def test_only_an_operator_settles_an_uncertain_write(desk, shop):
    question = await desk.question("ann", do("pay", amount=13))
    assert question["kind"] == "uncertain" and "SECRET" not in json.dumps(question)
    assert [(await desk.answer(user, question, "run_again"))[0] for user in ("ann", "staff")] == [403, 404]
    assert await desk.refusal("ann", "/api/runs", {"prompt": "Forget it", "thread": "t"}) == (409, "waiting")
    assert await desk.refusal("ann", f"/api/runs/{question['run_id']}/cancel", {}) == (409, "waiting")
    events = await desk.settle("operator", (await desk.inbox("operator"))[0], "took_effect")
    assert (events[-1]["output"], shop.paid) == ("The call is ok.", [13])


async def test_a_next_message_does_not_undo_what_staff_are_to_decide(desk, shop):
    question = await desk.question("ann", do("pay", amount=500, ask=["staff"]))
    assert await desk.refusal("ann", "/api/runs", {"prompt": "Well?", "thread": "t"}) == (409, "waiting")
    assert (await desk.ok("ann", f"/api/runs/{question['run_id']}/cancel", {}))["status"] == "cancelled"
    assert await desk.inbox("staff") == [] and (await desk.answer("staff", question))[0] == 409
    assert (await desk.say("ann", "Well?"))[-1]["status"] == "done" and shop.paid == []


async def test_a_fork_and_another_service_reach_no_inbox(serve, shop):
    desk, other = await serve(), await serve(shop.agent.replace(name="other"))
    question = await desk.question("ann", do("pay", amount=500, ask=["staff"]))
    assert (await shop.agent.aresume(await shop.agent.afork(question["run_id"], step=1))).status == "paused"
    assert [each["id"] for each in await desk.inbox("staff")] == [question["id"]]
    assert len((await desk.ok("ann", "/api/runs"))["runs"]) == 1
    assert await other.inbox("staff") == [] and (await other.answer("staff", question))[0] == 404


@pytest.mark.parametrize("amount", [5, 5000])
async def test_tools_and_rules_are_shown_only_to_those_who_may_see_them(desk, amount):
    for user, sees in {"ann": False, "curious": True}.items():
        shown = [await desk.say(user, do("pay", amount=amount)), await desk.ok(user, "/api/threads/t")]
        assert all(("SECRET" in json.dumps(each)) == sees == ('"name": "pay"' in json.dumps(each)) for each in shown)


async def test_only_an_operator_opens_a_runs_page(desk):
    await desk.events("curious", run_id := await desk.start("curious", do("pay", amount=5)))
    assert "SECRET-RECEIPT" in (await desk.ok("operator", f"/api/runs/{run_id}/page"))["html"]
    assert await desk.refusal("curious", f"/api/runs/{run_id}/page") == (404, "not_found")


@pytest.mark.parametrize("after_handoff", [False, True])
async def test_an_answer_is_not_shown_before_its_verifier_has_passed_it(serve, shop, after_handoff):
    class Redact(Harness):
        def before_finish(self, output, ctx):
            if "first" in output:
                ctx.deny("Try again.")
            return output.replace("SECRET", "***")

    agent = shop.agent.replace(model=ScriptedModel("The first SECRET.", "The SECRET."), harness=[Redact()], name="b")
    desk = await serve(shop.agent.replace(handoffs=[agent]) if after_handoff else agent)
    shown = [await desk.say("ann", do("transfer_to_b")), await desk.ok("ann", "/api/threads/t")]
    assert shown[0][-1]["output"] == "The ***." and "SECRET" not in json.dumps(shown)


async def test_a_run_gets_its_owners_deps_whoever_answers(serve, shop):
    desk = await serve(deps=lambda owner: f"made for {owner.name}")
    await desk.settle("ann-with-deps", await desk.question("ann-with-deps", do("pay", amount=1, ask=[""])))
    await desk.settle("staff-with-deps", await desk.question("ann-with-deps", do("pay", amount=2, ask=["staff"])))
    await desk.say("bob", do("pay", amount=3))
    assert shop.deps == ["from ann's request", "made for ann", "made for bob"]


async def test_an_approval_is_not_used_up_for_want_of_deps(desk, shop, caplog):
    question = await desk.question("ann-with-deps", do("pay", amount=2, ask=["staff"]))
    assert (await desk.answer("staff-with-deps", question))[0] == 500 and "as deps=" in caplog.text
    assert shop.paid == [] and len(await desk.inbox("staff")) == 1


async def test_a_form_on_another_site_cannot_use_a_cookie(desk, shop):
    body, url = json.dumps({"prompt": "Hello"}), f"{desk.url}/api/runs"
    for kind, status in {"text/plain": 415, "text/plain; application/json": 415, "application/json": 202}.items():
        async with desk.client.post(url, data=body, headers={"cookie": "user=ann", "content-type": kind}) as response:
            assert response.status == status and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("outcome", [True, "ann", RuntimeError("SECRET")])
async def test_a_faulty_authenticate_lets_nobody_in_and_tells_only_the_log(listen, shop, caplog, outcome):
    def faulty(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    status, body = await (await listen(create_app(shop.agent, faulty))).ask("ann", "/api/me")
    assert status == 500 and "SECRET" not in str(body) and body["error"]["message"].split()[-1][:-1] in caplog.text


@pytest.mark.parametrize(
    "given", [{"name": ""}, {"name": 7}, {"name": "a", "roles": "staff"}, {"name": "a", "tenant": None}]
)
def test_an_identity_is_checked(given):
    with pytest.raises(DefinitionError):
        Identity(**given)


@pytest.mark.parametrize("prompt", [do("pay", amount=3, ask=[""]), do("seats")])
async def test_a_cancelled_run_withdraws_its_question_and_asks_anew_when_resumed(desk, shop, prompt):
    old = await desk.question("ann", prompt)
    kind, more = ("approve", {}) if old["kind"] == "approval" else ("answer", {"value": 3})
    for step in ("cancel", "resume"):
        await desk.ok("ann", f"/api/runs/{old['run_id']}/{step}", {})
        assert (await desk.answer("ann", old, kind, **more))[0] == 409
    [new] = (await desk.events("ann", old["run_id"]))[-1]["questions"]
    assert shop.paid == []
    await desk.settle("ann", new, kind, **more)
    assert shop.paid == [3]


async def test_an_approval_that_was_left_open_outlives_a_cancelled_run_and_does_not_revive_it(desk, shop):
    question = await desk.question("ann", do("pay", amount=500, ask=["staff"], wait=False))
    await desk.ok("ann", f"/api/runs/{await desk.start('ann', do('linger'))}/cancel", {})
    assert (await desk.settle("staff", question))[-1]["status"] == "done"
    assert shop.paid == [500]
    assert [run["status"] for run in (await desk.ok("ann", "/api/runs"))["runs"]] == ["done", "terminated", "done"]


async def test_a_sub_agents_question_reaches_the_inbox_and_its_words_reach_nobody(serve, shop):
    model = ScriptedModel(call("clerk", task=do("pay", amount=5, ask=["staff"])), "Paid.")
    desk = await serve(Agent(model, tools=[shop.agent.as_tool(name="clerk", summary="Pays.")]))
    before = await desk.say("ann", "Pay")
    after = await desk.settle("staff", (await desk.inbox("staff"))[0])
    assert {each["text"] for each in before + after if "text" in each} == {"Pay", "Paid."} and shop.paid == [5]


async def test_a_users_state_reaches_the_rules(listen, shop):
    desk = await listen(create_app(shop.agent, lambda request: Identity("ann", state={"plan": "gold"})))
    await desk.events("ann", run_id := await desk.start("ann", "Hello"))
    assert (await shop.agent.aresume(run_id)).state == {"plan": "gold"}


async def test_a_role_that_names_the_owner_keeps_them_from_approving_their_own_request(serve, shop, monkeypatch):
    class SecondPerson(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval("Someone else must agree.", role=f"approves:{ctx.state['user']}")

    for name, other in ("ann", "bob"), ("bob", "ann"):
        monkeypatch.setitem(USERS, name, {"name": name, "state": {"user": name}, "roles": [f"approves:{other}"]})
    desk = await serve(shop.agent.replace(harness=[SecondPerson()]))
    question = await desk.question("ann", do("pay", amount=5))
    assert (await desk.answer("ann", question))[0] == 403 and not shop.paid
    await desk.settle("bob", question)
    assert shop.paid == [5]
