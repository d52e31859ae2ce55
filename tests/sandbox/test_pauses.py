"""A program that pauses inside a tool call: it goes on from there, or is given up without harm."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Approve, Context, Harness, Reject, TookEffect, ToolError, tool
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import ToolResult
from tests.checks import results
from tests.sandbox.conftest import eventually, local, needs_namespaces, working_in

with_tools = pytest.mark.parametrize("kind", ["python", "portable", "javascript", "container"])

PAY_ALL = "while due: pay(due.pop())", "while (due.length) pay(due.pop())"


class Shop:
    """An agent whose model runs each prompt as a program. A payment of 500 or more needs approval."""

    def __init__(self, kind="python", journal=None, paid=None, terms=None, **options):
        self.paid = paid = [] if paid is None else paid

        @tool(timeout=1)
        async def pay(amount: int) -> int:
            """Pay, and give the total so far."""
            if amount < 0:
                raise ToolError("No negative amounts.")
            paid.append(amount)
            if amount == 77:
                await asyncio.sleep(60)
            return sum(paid)

        pay.guard(lambda amount, ctx: ctx.require_approval("Large.") if amount >= 500 else None)
        self.engine = local(kind, tools=[pay], **options)
        self.tool = self.engine.as_tool(**terms or {})
        self.agent = Agent(ScriptedModel(self.reply, repeat=True), tools=[self.tool], journal=journal)
        self.kind = kind

    def reply(self, request):
        last = request.messages[-1]
        return last.text if isinstance(last, ToolResult) else call(self.tool.name, code=last.text)

    def run(self, python, javascript=None, thread="t"):
        return self.agent.run(javascript if javascript and self.kind == "javascript" else python, thread=thread)

    def answer(self, paused, yes=True):
        return self.agent.resume(paused.run_id, answers(paused, yes))


def answers(paused, yes=True):
    assert paused.status == "paused"
    verdict = Approve() if yes else Reject()
    return {each.id: TookEffect(0) if each.kind == "uncertain" else verdict for each in paused.pending}


def cpu_seconds(processes):
    threads = [path for pid in processes for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


@with_tools
def test_pausing_gives_the_same_effects_as_not_stopping(kind):
    shop = Shop(kind)
    python = "while due:\n    print(len(due)); tries += 1\n    try: total += pay(due.pop())\n    except ToolError: pass"
    javascript = "while (due.length) { console.log(due.length); tries++; try { total += pay(due.pop()) } catch {} }"

    @settings(max_examples=6)
    @given(st.lists(st.tuples(st.sampled_from([1, 1, -1, 500, 500]), st.booleans()), min_size=3, max_size=6))
    def check(payments):
        shop.paid.clear()
        shop.run(f"due = {[amount for amount, _ in reversed(payments)]}; total = tries = 0")
        result = shop.run(python, javascript)
        for yes in (yes for amount, yes in payments if amount == 500):
            result = shop.answer(result, yes)
        made = [amount for amount, yes in payments if amount == 1 or (amount == 500 and yes)]
        assert shop.paid == made
        assert result.output.split()[: len(payments)] == [str(left) for left in range(len(payments), 0, -1)]
        totals = sum(sum(made[: end + 1]) for end in range(len(made)))
        assert shop.run("[total, tries]").output == f"[{totals}, {len(payments)}]"

    check()


def test_it_goes_on_after_an_uncertain_write_and_after_a_resume_with_no_answer():
    shop = Shop()
    shop.run("due = [2, 500, 77, 1]")
    paused = shop.run(*PAY_ALL)
    assert paused.pending[0].kind == "uncertain"
    paused = shop.agent.resume(shop.answer(paused).run_id)
    assert (shop.answer(paused).status, shop.paid) == ("done", [1, 77, 500, 2])


def test_an_edited_call_is_not_made_again_after_a_later_pause():
    shop = Shop()
    shop.run("due = [500, 500]")
    paused = shop.run(*PAY_ALL)
    paused = shop.agent.resume(paused.run_id, {paused.pending[0].id: Approve(args={"amount": 5})})
    assert (shop.answer(paused).status, shop.paid) == ("done", [5, 500])


def test_it_goes_on_in_another_event_loop():
    shop = Shop()
    shop.run("due = [2, 500, 1]")
    paused = asyncio.run(shop.agent.arun(PAY_ALL[0], thread="t"))
    asyncio.run(shop.agent.aresume(paused.run_id, answers(paused)))
    assert shop.paid == [1, 500, 2]


@pytest.mark.parametrize("inside", ["workflow", "sub-agent"])
def test_it_goes_on_inside_another_call(inside):
    shop, programs = Shop(), ["due = [2, 500, 1]", PAY_ALL[0]]

    @tool(effect="workflow")
    async def settle(task: str, ctx: Context) -> None:
        """Settle."""
        for code in programs:
            await ctx.call(shop.tool, code=code)

    clerk = Agent(ScriptedModel(*(call("python", code=code) for code in programs), "Paid."), tools=[shop.tool])
    outer = settle if inside == "workflow" else clerk.as_tool(name="settle", summary="Settle.")
    agent = Agent(ScriptedModel(call("settle", task="Pay."), "Done."), tools=[outer])
    paused = agent.run("Go.")
    assert (agent.resume(paused.run_id, answers(paused)).status, shop.paid) == ("done", [1, 500, 2])


@with_tools
def test_the_pause_is_not_on_its_clock_but_the_time_on_both_sides_is(kind):
    shop = Shop(kind, timeout=2)
    paused = shop.run("pay(500)")
    time.sleep(2.1)
    assert shop.answer(paused).output == "500"
    python, javascript = "__import__('time').sleep(1.2)", "await new Promise((end) => setTimeout(end, 1200))"
    paused = shop.run(f"{python}; pay(500); {python}", f"{javascript}; pay(500); {javascript}")
    assert "time limit" in shop.answer(paused).output


def test_its_threads_and_processes_stand_still(workspace):
    shop = Shop(workspace=workspace)
    needs_namespaces(shop.engine)
    spin = "import subprocess, threading; child = subprocess.Popen(['sh', '-c', 'while :; do :; done'])\n"
    spin += "def spin():\n    while going: pass\ngoing = True; (thread := threading.Thread(target=spin)).start()\n"
    paused = shop.run(spin + "pay(500); going = False; thread.join(); child.terminate(); child.wait()")
    processes = working_in(workspace)
    assert len(processes) == 2

    def rests():
        before = cpu_seconds(processes)
        time.sleep(0.3)
        return cpu_seconds(processes) == before

    eventually(rests, 5)
    assert shop.answer(paused).output == "-15"


@with_tools
def test_its_files_come_back_and_the_users_edits_do_not(kind, workspace):
    shop = Shop(kind, workspace=workspace)
    python, javascript = "open('{}', 'a').write('x')", "Deno.writeTextFileSync('{}', 'x', {{append: true}})"
    paused = shop.run(*(f"{write.format('a')}; pay(500); {write.format('b')}" for write in (python, javascript)))
    (workspace / "mine").write_text("x")
    assert [(file.name, file.data) for file in results(shop.answer(paused))[-1].files] == [("a", b"x"), ("b", b"x")]


def test_a_planted_hook_is_put_aside_before_anyone_is_asked(workspace):
    shop = Shop(workspace=workspace)
    needs_namespaces(shop.engine)
    paused = shop.run("import os; os.makedirs('.git/hooks'); open('.git/hooks/pre-commit', 'w'); pay(500)")
    assert not (workspace / ".git").exists()
    assert "could make git run commands" in shop.answer(paused).output


@with_tools
def test_a_new_prompt_gives_it_up_and_keeps_the_variables(kind):
    shop = Shop(kind)
    shop.run("due = [3, 2, 500, 1]")
    shop.run("print('old')\n" + PAY_ALL[0], "console.log('old');" + PAY_ALL[1])
    value, note = shop.run("due").output.splitlines()
    assert (value, shop.paid) == ("[3, 2]", [1]) and "stopped at its call of pay()" in note
    assert shop.run("pay(4)").output == "5"


@with_tools
def test_one_that_is_given_up_makes_no_more_calls_whatever_it_catches(kind):
    shop = Shop(kind)
    shop.run("x = 'kept'")
    shop.run("try: pay(500)\nexcept BaseException: pass\npay(1)", "try { pay(500) } catch {}; pay(1)")
    assert shop.run("x").output.startswith("kept")
    shop.run("while True:\n    try: pay(500)\n    except BaseException: pass", "for (;;) try { pay(500) } catch {}")
    assert "variables are gone" in shop.run("1").output and not shop.paid


@pytest.mark.parametrize("kind", ["python", "javascript"])
def test_what_it_left_running_makes_no_calls_in_the_next_programs_name(kind):
    shop = Shop(kind)
    shop.run("import threading; threading.Timer(1, pay, [1]).start(); pay(500)", "setTimeout(pay, 1000, 1); pay(500)")
    done = shop.run("import time; time.sleep(1.2)", "await new Promise((end) => setTimeout(end, 1200))")
    assert "as it left them" in done.output and not shop.paid


def test_one_that_will_not_end_is_killed():
    shop = Shop(timeout=1)
    shop.run("try: pay(500)\nfinally:\n    while True: pass")
    assert "variables are gone" in shop.run("1").output


def test_a_refusal_of_the_whole_call_keeps_the_variables():
    class Hide(Harness):
        def before_prompt(self, prompt, ctx):
            ctx.disable_tool("python")

    shop = Shop()
    shop.run("due = [2, 500, 1]")
    paused = shop.run(*PAY_ALL)
    stricter = Agent(ScriptedModel("Sorry."), tools=[shop.tool], harness=[Hide()], journal=shop.agent.journal)
    assert results(stricter.resume(paused.run_id, answers(paused)))[-1].status == "denied"
    assert shop.run("due").output.startswith("[2]") and shop.paid == [1]


@with_tools
@pytest.mark.parametrize("how", ["close", "idle", "eviction"])
def test_when_its_session_goes_nothing_is_left_and_it_runs_from_the_top(kind, how, scratch):
    shop = Shop(kind, terms={"max_sessions": 1, "idle_seconds": 0.2 if how == "idle" else 60})
    shop.run("x = 1")
    paused = shop.run("due = [2, 500, 1]\n" + PAY_ALL[0], "due = [2, 500, 1];" + PAY_ALL[1])
    folders = set(os.listdir(scratch))
    {"close": shop.engine.close, "idle": lambda: None, "eviction": lambda: shop.run("1", thread="other")}[how]()
    eventually(lambda: not folders & set(os.listdir(scratch)))
    told = shop.answer(paused).output
    assert "from the top" in told and "new sandbox" in told and shop.paid == [1, 500, 2]


def test_a_program_that_runs_again_in_another_process_goes_through_a_set_in_the_same_order():
    program = "from sekisho.sandbox import Python; print(Python().execute('print(list(set(\"abcdefghij\")))').stdout)"
    first, second = (subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert first == second and sorted(filter(str.isalpha, first)) == list("abcdefghij")


def test_a_paused_session_is_the_last_to_be_evicted():
    shop = Shop(terms={"max_sessions": 2})
    shop.run("due = [2, 500, 1]")
    paused = shop.run(*PAY_ALL)
    shop.run("1", thread="b")
    shop.run("1", thread="c")
    assert (shop.answer(paused).status, shop.paid) == ("done", [1, 500, 2])


def test_one_that_died_while_paused_runs_from_the_top(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    shop = Shop(workspace=workspace)
    needs_namespaces(shop.engine)
    paused = shop.run("pay(1); pay(1); pay(500); pay(1)")
    subprocess.run(["git", "-C", workspace, "config", "user.name", "Aoi"], check=True)  # which ends the sandbox
    assert "from the top" in shop.answer(paused).output and shop.paid == [1, 1, 500, 1]


def test_it_catches_up_with_what_another_worker_did(tmp_path):
    here = Shop(journal=tmp_path / "runs.db")
    there = Shop(journal=tmp_path / "runs.db", paid=here.paid)
    here.run("x = 'kept'")
    paused = there.answer(here.run("for amount in 1, 500, 1, 500, 1: pay(amount)"))
    assert "top" not in here.answer(paused).output and here.paid == [1, 500, 1, 500, 1]
    assert here.run("x").output == "kept"


def test_variables_are_dropped_once_another_worker_has_finished_the_program(tmp_path):
    here = Shop(journal=tmp_path / "runs.db")
    there = Shop(journal=tmp_path / "runs.db", paid=here.paid)
    there.answer(here.run("due = [2, 500, 1]\n" + PAY_ALL[0]))
    told = here.run(*PAY_ALL).output
    assert "NameError" in told and "variables are gone" in told and here.paid == [1, 500, 2]


def test_one_that_was_displaced_never_runs_again_over_half_changed_variables():
    shop = Shop(terms={"effect": "read"})
    side_by_side = [call("python", code=PAY_ALL[0]), call("python", code="1")]
    agent = Agent(ScriptedModel(call("python", code="due = [2, 500, 1]"), side_by_side, "Done."), tools=[shop.tool])
    paused = agent.run("Go.")
    told = results(agent.resume(paused.run_id, answers(paused)))[-1].text
    assert "NameError" in told and "variables are gone" in told and shop.paid == [1]


@pytest.mark.parametrize("code", ["pay(77)", "pay(1)\nwhile True: pass"])
async def test_cancelling_kills_it_in_a_tool_call_or_between_them(workspace, code):
    shop = Shop(workspace=workspace)
    running = asyncio.ensure_future(shop.agent.arun(code))
    await asyncio.to_thread(eventually, lambda: shop.paid)
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    assert not working_in(workspace)
