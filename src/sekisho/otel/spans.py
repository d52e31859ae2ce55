"""Which entries open and close which spans."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import context, trace

from sekisho import transcript as t
from sekisho.otel import conventions
from sekisho.otel.conventions import Attributes
from sekisho.otel.events import event_of

OPENED_BY = context.create_key("sekisho.entry")


@dataclass(eq=False)
class _OpenSpan:
    """A span that has not ended. The last four fields are an agent's, though a hand-off has `handed_to` too."""

    span: trace.Span
    name: str
    above: "_OpenSpan | None"
    attached: tuple[asyncio.Task[Any] | None, Any] | None = None
    usage: t.Usage = field(default_factory=t.Usage)
    unsent: list[t.Message] = field(default_factory=list)
    instructions: str = ""
    handed_to: str = ""

    def lineage(self) -> Iterable["_OpenSpan"]:
        each: _OpenSpan | None = self
        while each:
            yield each
            each = each.above


class RunTrace:
    """The open spans of one run: agents and model calls by their entries' `parent`, and tools by call id."""

    def __init__(self, tracer: trace.Tracer, content: bool, run_id: str, task: asyncio.Task[Any] | None) -> None:
        self._tracer, self._content, self._run_id = tracer, content, run_id
        self.task = task
        self.on_task_done: Any = None
        self.agents: dict[str, _OpenSpan] = {}
        self._chats: dict[str, _OpenSpan] = {}
        self._tools: dict[str, _OpenSpan] = {}

    def add(self, entry: t.Entry) -> None:
        agent = self.agents.get(entry.parent)
        if (event := event_of(entry, self._content)) and (around := self._around(entry)):
            around.span.add_event(*event, _nanoseconds(entry))
        match entry:
            case t.Started() | t.Resumed() if entry.parent in self._tools:
                self.begin_agent(entry, self._tools[entry.parent].name, [])
            case t.Finished() if agent:
                self._end_agent(agent, entry)
            case t.Requested():
                self._begin_chat(entry)
            case t.Reply() | t.Failed() if entry.parent in self._chats:
                self._end_chat(entry)
            case t.Called():
                self._begin_tool(entry, entry.call)
            case t.ToolResult():
                self._end_tool(entry)
            case t.Suspended() if entry.call_id in self._tools:
                self._close(self._tools[entry.call_id], entry, "suspended")
            case t.Verdict(kind="uncertain", call=t.Call() as call) if call.id in self._tools:
                self._close(self._tools[call.id], entry, "uncertain", "uncertain", entry.reason)
        if agent and self._content:
            if isinstance(entry, t.User | t.Feedback | t.ToolResult):
                agent.unsent.append(entry)
            elif isinstance(entry, t.Imported):
                agent.unsent.append(entry.message)
            elif isinstance(entry, t.Revised):  # A hook may have taken something out of the prompt for good reason.
                agent.unsent = _with_prompt(agent.unsent, entry.text)

    def begin_agent(self, entry: t.Started | t.Resumed, name: str, links: list[trace.Link]) -> None:
        name = entry.agent if isinstance(entry, t.Started) else name
        attributes = {
            "gen_ai.agent.name": name,
            "gen_ai.provider.name": "unknown",  # Until a reply says.
            "sekisho.resumed": isinstance(entry, t.Resumed),
        }
        self.agents[entry.parent] = self._open("invoke_agent", name, entry, attributes, links=links)

    def _end_agent(self, agent: _OpenSpan, entry: t.Finished) -> None:
        agent.span.set_attributes(
            conventions.usage(agent.usage) | conventions.non_empty({"sekisho.cause": entry.cause})
        )
        if entry.status == "done" and self._content:
            answer = entry.output if isinstance(entry.output, str) else conventions.as_json(entry.output)
            agent.span.set_attribute("gen_ai.output.messages", conventions.output(t.Reply(answer)))
        # Pausing and terminating are what rules are for. A failure's reason begins with its exception's type.
        errors = {"failed": entry.reason.partition(":")[0], "exhausted": "exhausted", "cancelled": "cancelled"}
        self._close(agent, entry, entry.status, errors.get(entry.status, ""), entry.reason)

    def _begin_chat(self, entry: t.Requested) -> None:
        attributes = {
            "gen_ai.request.model": entry.model,
            "gen_ai.provider.name": "unknown",
            "gen_ai.request.max_tokens": entry.max_tokens,
            "gen_ai.output.type": "json" if entry.typed else None,
            "sekisho.purpose": entry.parent.partition("#")[2],
            "sekisho.disabled": entry.disabled,
            "gen_ai.agent.name": (agent := self.agents.get(entry.parent)) and agent.handed_to,
        }
        if self._content:
            attributes |= self._sent(entry)
        self._chats[entry.parent] = self._open("chat", entry.model, entry, attributes, kind=trace.SpanKind.CLIENT)
        self._make_current(self._chats[entry.parent], entry)

    def _sent(self, entry: t.Requested) -> Attributes:
        """Only what is new to the model, so that a run's traces grow with its length and not with the square of it."""
        messages, instructions = [each for each in entry.add if not isinstance(each, int)], entry.instructions
        if agent := self.agents.get(entry.parent):
            messages, agent.unsent = agent.unsent, []
            agent.instructions = instructions = agent.instructions if instructions is None else instructions
            if prompts := [conventions.message(each) for each in messages if isinstance(each, t.User)]:
                agent.span.set_attribute("gen_ai.input.messages", conventions.as_json(prompts))
        sent = [conventions.message(each) for each in (*messages, *map(t.Feedback, entry.notes))]
        system = instructions and conventions.as_json([{"type": "text", "content": instructions}])
        return {"gen_ai.input.messages": conventions.as_json(sent), "gen_ai.system_instructions": system}

    def _end_chat(self, entry: t.Reply | t.Failed) -> None:
        chat = self._chats[entry.parent]
        if isinstance(entry, t.Failed):
            error = "ContextLengthError" if entry.too_long else "ModelError"
            self._close(chat, entry, "failed", error, entry.error)
            return
        provider = {"gen_ai.provider.name": conventions.PROVIDERS.get(entry.provider, entry.provider) or "unknown"}
        response: Attributes = {
            "gen_ai.response.model": entry.model,
            "gen_ai.response.finish_reasons": [conventions.finish_reason(entry)],
        }
        chat.span.set_attributes(provider | response | conventions.usage(entry.usage))
        if self._content:
            chat.span.set_attribute("gen_ai.output.messages", conventions.output(entry))
        if agent := self.agents.get(entry.parent):
            agent.span.set_attributes(provider | {"gen_ai.request.model": chat.name})
        for each in chat.lineage():
            each.usage += entry.usage
        error = entry.stop if conventions.finish_reason(entry) == "error" else ""
        self._close(chat, entry, entry.stop, error, entry.error)

    def _begin_tool(self, entry: t.Called | t.ToolResult, call: t.Call) -> None:
        if call.id in self._tools:
            self._close(self._tools[call.id], entry, "suspended")
        # A model can write anything as the name of a tool that does not exist.
        name = call.name if re.fullmatch(r"[\w-]{1,64}", call.name, re.ASCII) else "unknown"
        attributes: Attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        if isinstance(entry, t.Called):
            attributes |= {
                "sekisho.effect": entry.effect,
                "sekisho.guards": entry.guards,
                "sekisho.handoff": entry.handoff,
            }
            attributes["gen_ai.tool.call.arguments"] = self._content and conventions.as_json(call.args)
        self._tools[call.id] = self._open("execute_tool", name, entry, attributes)
        self._tools[call.id].handed_to = entry.handoff if isinstance(entry, t.Called) else ""
        self._make_current(self._tools[call.id], entry)

    def _end_tool(self, entry: t.ToolResult) -> None:
        if entry.call_id not in self._tools:  # It never started, so its span has no length.
            self._begin_tool(entry, t.Call(entry.call_id, entry.name))
        tool, ok = self._tools[entry.call_id], entry.status == "ok"
        tool.span.set_attributes(conventions.non_empty({"sekisho.cause": entry.cause, "sekisho.labels": entry.labels}))
        if ok and self._content:
            tool.span.set_attribute("gen_ai.tool.call.result", conventions.result_text(entry))
        if ok and tool.handed_to and tool.above:
            tool.above.handed_to = tool.handed_to
        error = "" if ok or entry.status == "waiting" else entry.status
        self._close(tool, entry, entry.status, error, conventions.result_text(entry))

    def add_late(self, entry: t.Decision) -> None:
        """The answer to a question that a finished run left open has no span around it, so it gets its own."""
        self.agents[""] = self._open("answer", "", entry, {})
        self.add(entry)
        self._close(self.agents[""], entry, "done")

    def _around(self, entry: t.Entry) -> _OpenSpan | None:
        scope = entry.parent.partition("#")[0]
        return self.agents.get(scope) or self._tools.get(scope) or self.agents.get("")

    def _open(self, operation: str, name: str, entry: t.Entry, attributes: Attributes, **options: Any) -> _OpenSpan:
        above = self._around(entry)
        span = self._tracer.start_span(
            f"{operation} {name}".strip(),
            trace.set_span_in_context(above.span) if above else None,
            attributes=conventions.non_empty(
                {"gen_ai.operation.name": operation, "sekisho.run_id": self._run_id, **attributes}
            ),
            start_time=_nanoseconds(entry),
            **options,
        )
        return _OpenSpan(span, name, above)

    def _make_current(self, opened: _OpenSpan, entry: t.Entry) -> None:
        """An entry is added by the task that then does the work, so spans made in a tool nest under the tool's.

        Of several observers only the first does this, since contexts must be left in the reverse of their order.
        """
        if context.get_value(OPENED_BY) is not entry:
            current = context.set_value(OPENED_BY, entry, trace.set_span_in_context(opened.span))
            opened.attached = current_task(), context.attach(current)

    def _close(self, opened: _OpenSpan, entry: t.Entry, status: str, error: str = "", message: str = "") -> None:
        """End a span, after any that are still open inside it."""
        for spans in (self._chats, self._tools, self.agents):
            for key, each in list(spans.items()):
                if each.above is opened:
                    self._close(each, entry, status, error, message)
                elif each is opened:
                    del spans[key]
        opened.span.set_attribute("sekisho.status", status)
        if error:
            opened.span.set_attribute("error.type", error)
            opened.span.set_status(trace.StatusCode.ERROR, message if self._content else None)
        opened.span.end(_nanoseconds(entry))
        if opened.attached and opened.attached[0] is current_task():  # Another task's context ends with that task.
            context.detach(opened.attached[1])


def _with_prompt(messages: list[t.Message], text: str) -> list[t.Message]:
    """The prompt is the last of a user's messages. Any before it were imported."""
    prompt = next((each for each in reversed(messages) if isinstance(each, t.User)), None)
    return [t.User(text) if each is prompt else each for each in messages]


def current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # A stored transcript is being traced.
        return None


def _nanoseconds(entry: t.Entry) -> int | None:
    return int(entry.time * 1e9) or None
