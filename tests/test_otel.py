import asyncio
import contextlib
import gc
import json
import weakref

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from sekisho import Agent, Approve, Context, Harness, JournalError, Reject, tool
from sekisho.context import Summarize
from sekisho.journal import open_journal
from sekisho.models.errors import ModelError
from sekisho.otel import Tracing
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, Reply, Usage, User


class Spans(SpanProcessor):
    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.all = []

    def on_start(self, span, parent_context=None):
        self.all.append(span)

    def tree(self, parent=None):
        """Indented names, each with its status unless that is the usual one."""
        lines = []
        for span in self.all:
            if (span.parent and span.parent.span_id) == parent:
                status = span.attributes.get("sekisho.status", "ok")
                lines.append(span.name + ("" if status in ("ok", "done") else f" [{status}]"))
                lines += (f"  {line}" for line in self.tree(span.context.span_id))
        return lines

    def named(self, name):
        return [span for span in self.all if span.name == name]


@pytest.fixture
def spans(caplog):
    """Whatever a test does, every span ends, none stays current, and nothing is logged as an error."""
    yield (recorded := Spans())
    assert recorded.all and all(span.end_time for span in recorded.all)
    assert trace.get_current_span() is trace.INVALID_SPAN
    assert not [record for record in caplog.get_records("call") if record.levelname in ("WARNING", "ERROR")]


def traced(spans, *lines, content=False, **options):
    return Agent(ScriptedModel(*lines), observers=[Tracing(spans.provider, content=content)], **options)


@tool(effect="read", evaluation="SECRET advice")
def look(key: str) -> str:
    """Look something up."""
    if key == "SECRET bad":
        raise KeyError(key)
    return "SECRET value"


@tool
def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


@pay.guard
def limit(amount: int, ctx: Context) -> None:
    if amount > 1000:
        ctx.deny("SECRET limit")
    if amount > 100:
        ctx.require_approval("SECRET sum")


@tool(effect="workflow")
async def settle(amount: int, ctx: Context) -> str:
    """Look, then pay."""
    await ctx.call(look, key="a")
    return await ctx.call(pay, amount=amount)


def helper(*lines):
    return Agent(ScriptedModel(*lines, name="small"), tools=[settle]).as_tool(name="helper", summary="Help.")


def test_sub_agents_and_steps_nest_under_the_callers_own_span(spans):
    agent = traced(spans, call("helper", task="Settle."), "Done.", tools=[helper(call("settle", amount=5), "Settled.")])
    with spans.provider.get_tracer("app").start_as_current_span("request"):
        result = agent.run("Go.")
    assert spans.tree() == [
        "request",
        "  invoke_agent agent",
        "    chat scripted",
        "    execute_tool helper",
        "      invoke_agent helper",
        "        chat small",
        "        execute_tool settle",
        "          execute_tool look",
        "          execute_tool pay",
        "        chat small",
        "    chat scripted",
    ]
    assert spans.all[1].attributes["gen_ai.usage.input_tokens"] == result.usage.input_tokens
    assert spans.named("execute_tool pay")[0].attributes["sekisho.guards"] == ("limit",)


def test_attributes_are_those_of_the_conventions(spans):
    usage = Usage(1, 100, 20, cached_tokens=60, cache_write_tokens=10, reasoning_tokens=5, usd=0.01)
    reply = Reply(calls=(call("look", key="a"),), usage=usage, model="gpt-x-1", provider="openai-responses")
    result = traced(spans, reply, "Done.", tools=[look], instructions="Be brief.", content=True).run("Go.")
    chat = spans.all[1]
    assert chat.kind is trace.SpanKind.CLIENT
    assert {name: value for name, value in chat.attributes.items() if "messages" not in name} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "scripted",
        "gen_ai.response.model": "gpt-x-1",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.system_instructions": '[{"type": "text", "content": "Be brief."}]',
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 5,
        "sekisho.run_id": result.run_id,
        "sekisho.status": "done",
        "sekisho.usd": 0.01,
    }
    known = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
    assert {name for span in spans.all for name in span.attributes if not name.startswith("sekisho.")} <= known


@pytest.mark.parametrize("content", [False, True])
def test_content_is_left_out_unless_asked_for(spans, content):
    calls = call("look", key="SECRET"), call("look", key="SECRET bad"), call("pay", amount=5000), call("a SECRET")
    lines = Reply("SECRET text", calls, reasoning="SECRET thought"), ModelError("SECRET error")
    with pytest.raises(ModelError):
        traced(spans, *lines, tools=[look, pay], instructions="SECRET role", content=content).run("SECRET prompt")
    written = "".join(span.to_json() for span in spans.all)
    words = ("text", "thought", "error", "role", "prompt", "value", "advice", "bad", "limit")
    assert all(f"SECRET {word}" in written for word in words) if content else "SECRET" not in written
    assert [span.attributes.get("error.type") for span in (spans.all[0], spans.all[-1])] == ["ModelError"] * 2
    assert spans.all[0].status.status_code is trace.StatusCode.ERROR


def test_messages_are_as_the_model_got_them(spans):
    class Redact(Harness):
        def before_prompt(self, prompt, ctx):
            return prompt.replace("4111", "****")

    asked = call("pay", amount=5)
    traced(spans, asked, "Done.", tools=[pay], harness=[Redact()], content=True).run("Card 4111")
    agent, first, paying, second = (span.attributes for span in spans.all)
    assert "4111" not in agent["gen_ai.input.messages"]
    assert json.loads(first["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Card ****"}]}
    ]
    part = {"type": "tool_call", "id": asked.id, "name": "pay", "arguments": {"amount": 5}}
    assert json.loads(first["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [part], "finish_reason": "tool_call"}
    ]
    assert (paying["gen_ai.tool.call.arguments"], paying["gen_ai.tool.call.result"]) == ('{"amount": 5}', "Paid.")
    assert json.loads(second["gen_ai.input.messages"]) == [
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": asked.id, "response": "Paid."}]}
    ]


def test_a_refusal_names_its_guard(spans):
    traced(spans, asked := call("pay", amount=5000), "No.", tools=[pay]).run("Go.")
    (event,) = spans.all[0].events
    assert event.attributes == {"sekisho.verdict": "deny", "sekisho.by": ("limit",), "gen_ai.tool.call.id": asked.id}
    assert spans.named("execute_tool pay")[0].attributes["error.type"] == "denied"


@pytest.mark.parametrize("same_process", [True, False])
def test_a_pause_ends_every_span_and_a_resume_begins_new_ones(spans, same_process):
    agent = traced(spans, call("helper", task="Pay."), "Done.", tools=[helper(call("settle", amount=500), "Paid.")])
    paused = agent.run("Go.")
    assert all(span.end_time and span.status.is_ok for span in spans.all)
    assert spans.tree()[0] == "invoke_agent agent [paused]" and "  execute_tool helper [suspended]" in spans.tree()
    first = spans.all[0]
    spans.all.clear()
    agent = agent if same_process else agent.replace(observers=[Tracing(spans.provider)])
    agent.resume(paused.run_id, {paused.pending[0].call.id: True})
    assert spans.tree() == [
        "invoke_agent agent" if same_process else "invoke_agent",
        "  execute_tool helper",
        "    invoke_agent helper",
        "      execute_tool settle",
        "        execute_tool pay",
        "      chat small",
        "  chat scripted",
    ]
    assert [link.context for link in spans.all[0].links] == [first.context] * same_process
    assert spans.all[0].events[0].attributes["sekisho.answer"] is True


def events(spans, name):
    return [dict(event.attributes) for span in spans.all for event in span.events if event.name == f"sekisho.{name}"]


@pytest.mark.parametrize("content", [False, True])
def test_questions_and_answers_are_events_that_share_an_id(spans, content):
    class Manager(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval(f"Pay {call.args['amount']}?", role="manager")

    agent = traced(spans, call("pay", amount=500), "Done.", tools=[pay], harness=[Manager()], content=content)
    manager, anyone = (paused := agent.run("Pay.")).pending
    (again,) = agent.resume(paused.run_id, {anyone.id: Approve(by="SECRET aoi", args={"amount": 50})}).pending
    agent.resume(paused.run_id, {again.id: Reject("SECRET reason")})
    asked = [(each.get("sekisho.question"), each.get("sekisho.role")) for each in events(spans, "verdict")]
    assert asked == [(manager.id, "manager"), (anyone.id, None), (again.id, "manager"), (None, None)]
    assert [each["sekisho.question"] for each in events(spans, "withdrawn")] == [manager.id]
    edit, rejection = events(spans, "decision")
    assert (edit["sekisho.question"], edit["sekisho.edited"], rejection["sekisho.answer"]) == (anyone.id, True, False)
    words = edit.get("sekisho.answered_by"), edit.get("sekisho.args"), rejection.get("sekisho.reason")
    assert words == (("SECRET aoi", '{"amount": 50}', "SECRET reason") if content else (None, None, None))
    assert spans.named("execute_tool pay")[0].attributes["sekisho.cause"] == "refused"


def test_a_call_that_is_left_waiting_is_no_error_and_its_late_answer_is_traced(spans):
    class Later(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval("Staff must agree.", wait=False)

    agent = traced(spans, call("pay", amount=5), "Asked.", "Paid.", tools=[pay], harness=[Later()])
    asked = agent.run("Pay.")
    agent.resume(asked.run_id, {asked.pending[0].id: Approve()})
    waited, made = (span.attributes for span in spans.named("execute_tool pay"))
    assert (waited["sekisho.status"], made["sekisho.status"]) == ("waiting", "ok") and "error.type" not in waited
    assert spans.named("answer")[0].events[0].attributes["sekisho.question"] == asked.pending[0].id
    old, new = waited["gen_ai.tool.call.id"], made["gen_ai.tool.call.id"]
    assert events(spans, "repeat") == [{"sekisho.waited": (old,), "sekisho.calls": (new,)}]


def test_a_hand_off_and_imported_messages_are_traced(spans):
    billing = Agent(ScriptedModel("Billing here."), name="billing")
    agent = traced(spans, call("transfer_to_billing"), handoffs=[billing], content=True)
    agent.run("My bill?", history=[User("Hello."), Reply("Good day.")])
    first, second = (span.attributes for span in spans.named("chat scripted"))
    sent = [each["parts"][0]["content"] for each in json.loads(first["gen_ai.input.messages"])]
    assert sent == ["Hello.", "Good day.", "My bill?"] and second["gen_ai.agent.name"] == "billing"
    assert spans.named("execute_tool transfer_to_billing")[0].attributes["sekisho.handoff"] == "billing"


def test_a_write_that_times_out_is_uncertain(spans):
    def send() -> None:
        """Send."""
        raise TimeoutError

    traced(spans, call("send"), tools=[send]).run("Go.")
    assert spans.tree() == ["invoke_agent agent [paused]", "  chat scripted", "  execute_tool send [uncertain]"]


async def test_cancelling_ends_every_span(spans):
    reached = asyncio.Event()

    async def hang(request):
        reached.set()
        await asyncio.Event().wait()

    run = asyncio.create_task(traced(spans, call("helper", task="Wait."), tools=[helper(hang)]).arun("Go."))
    await reached.wait()
    run.cancel()
    await asyncio.wait([run])
    assert [span.attributes.get("error.type") for span in spans.all] == ["cancelled", None, *["cancelled"] * 3]


async def test_a_lost_journal_ends_every_span(spans):
    journal = open_journal(None)
    opened = journal.writer

    @contextlib.asynccontextmanager
    async def failing(thread):
        async with opened(thread) as writer:

            async def append(run_id, entries):
                if any(isinstance(entry, Called) for entry in entries):
                    raise JournalError("The disk is full.")

            writer.append = append
            yield writer

    journal.writer = failing
    with pytest.raises(JournalError):
        await asyncio.create_task(traced(spans, call("pay", amount=1), tools=[pay], journal=journal).arun("Go."))
    await asyncio.sleep(0)  # No entry announces this ending, so it is learnt from the task's.
    assert len(spans.all) == 3 and not spans.all[0].status.is_ok


async def test_spans_made_in_tools_find_their_own_run_and_call(spans):
    tracer = spans.provider.get_tracer("app")

    @tool(effect="read")
    def query(name: str) -> None:
        """Query."""
        tracer.start_span(name).end()

    def reply(request):
        prompt = request.messages[0].text
        return "Done." if request.messages[1:] else [call("query", name=prompt + end) for end in "ab"]

    observers = [Tracing(spans.provider, content=True), Tracing(Spans().provider)]
    agent = Agent(ScriptedModel(reply, repeat=True), tools=[query], observers=observers)
    results = await asyncio.gather(*(agent.arun(str(n)) for n in range(10)))
    by_id = {span.context.span_id: span for span in spans.all}
    for name, result in ((f"{n}{end}", results[n]) for n in range(10) for end in "ab"):
        above = by_id[spans.named(name)[0].parent.span_id].attributes
        assert above["sekisho.run_id"] == result.run_id and f'"{name}"' in above["gen_ai.tool.call.arguments"]
    await agent.arun("in this task")
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_summary_is_a_chat_of_its_agent(spans):
    policy = Summarize(tokens=200, model=ScriptedModel("In short.", name="small"))
    agent = traced(spans, "word " * 400, "Done.", context=[policy], content=True)
    for prompt in ("One.", "Two."):
        agent.run(prompt, thread="t")
    assert spans.tree()[2:] == ["invoke_agent agent", "  chat small", "  chat scripted"]
    assert spans.all[3].attributes["sekisho.purpose"] == "summary"


def test_a_stored_run_can_be_traced_with_its_own_times(spans):
    result = Agent(ScriptedModel(call("settle", amount=1), "Done."), tools=[settle]).run("Go.")
    tracing = Tracing(spans.provider)
    for entry in result.transcript:
        tracing(result.run_id, entry)
    assert len(spans.all) == 6 and spans.all[0].start_time == int(result.transcript[0].time * 1e9)


async def test_nothing_of_a_run_is_kept():
    spans = Spans()
    agent = traced(spans, call("pay", amount=1), "Done.", call("pay", amount=500), tools=[pay], content=True)
    assert [(await agent.arun("Go.")).status for _ in range(2)] == ["done", "paused"]
    kept = [weakref.ref(span) for span in spans.all]
    spans.all.clear()
    gc.collect()
    assert len(kept) == 6 and not any(each() for each in kept)
