"""The timeline: one row for each step, call and event, with what happened inside a call nested under it."""

from collections.abc import Iterator
from typing import Any

from sekisho import Call
from sekisho import transcript as t
from sekisho.cli.page.chart import PARTS, jump_of
from sekisho.cli.page.markup import Html, attachment, code, dollars, duration, gist, h, prose
from sekisho.cli.page.outline import CallNode, EventNode, Node, Outline, StepNode
from sekisho.cli.questions import Question
from sekisho.cli.text import as_json, as_text, counted

MAX_OPEN_CALLS = 40  # A longer run starts folded.
BATCH = 40
VERDICTS = {"deny": "denied", "terminate": "terminated"}
PROBLEMS = {"denied": "refused", "error": "failed"}  # What the header and the filter call these statuses.
GOOD = {"ok", "done", "approved", "took effect", "answered"}
BAD = {"denied", "terminated", "error", "failed", "withheld", "rejected"}


def _tone(status: str) -> str:
    return "good" if status in GOOD else "bad" if status in BAD else "warn"


def badge(status: str) -> Html:
    return h(f"span.badge.{_tone(status)}", status)


def section(run: Outline) -> Html:
    controls = h(
        "div.controls",
        h("input", type="search", placeholder="Filter", aria_label="Filter the timeline"),
        h("button", "Problems", id="problems", aria_pressed="false"),
        h("button", "Expand all", id="fold"),
        hidden=True,
    )
    nothing = h("p.quiet", "No row matches.", id="nothing", hidden=True)
    return h(
        "section.card",
        h("div.heading.sticky", h("h2", "Timeline"), controls),
        _rows(run, run.rows),
        nothing,
        id="timeline",
        tabindex=-1,
    )


def _rows(run: Outline, nodes: list[Node]) -> Html:
    """A long list goes in batches, and a browser lays out only those on the screen."""
    rows = [_row(run, node) for node in nodes]
    batches = (h("div.batch", rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))
    return h("div.rows", batches if len(rows) > 2 * BATCH else rows)


def _row(run: Outline, node: Node) -> Html:
    if isinstance(node, StepNode):
        return _step(run, node)
    if isinstance(node, CallNode):
        return _call(run, node)
    assert isinstance(node, EventNode)
    entry = node.entry
    if isinstance(entry, t.Verdict):
        by = h("span.by", (h("code", name) for name in entry.by))
        role = entry.role and h("b", f"for {entry.role}")
        return _ruling(node, VERDICTS.get(entry.kind, entry.kind), role, by, prose(entry.reason))
    if node.question:
        return _answer(node, node.question)
    kind, title, said, status, *more = _event(entry)
    return _expandable_row(run, node, kind, title, said, [said and prose(said), *more], status)


def _answer(node: EventNode, question: Question) -> Html:
    who = question.outcome_in_words.removeprefix(question.outcome).lstrip(", ")
    about = node.stands_apart and [h("code", question.call.name), prose(question.verdict.reason)]
    said = question.answer_in_words
    return _ruling(node, question.outcome, who and h("b", who), about, said and prose(said))


def _ruling(node: EventNode, status: str, *content: Any) -> Html:
    own, call_id = h("div.own", badge(status), content), node.question and node.question.call.id
    return h(f"div.row.ruling.{_tone(status)}", own, id=node.anchor, data_call=call_id, tabindex=-1)


def _event(entry: t.Entry) -> tuple[Any, ...]:
    """An entry's kind of row, title, text and status, then anything more to show."""
    match entry:
        case t.User():
            title = "Task" if entry.parent else "Runtime" if entry.from_runtime else "Prompt"
            return "prompt", title, entry.text, "", *map(attachment, entry.files)
        case t.Imported(message):
            calls = message.calls if isinstance(message, t.Reply) else ()
            said = "\n".join(filter(None, [message.text, *(f"→ {call.name} {as_json(call.args)}" for call in calls)]))
            return "event", f"Imported {type(message).__name__}", said, ""
        case t.Exhausted():
            return "event", "Budget", entry.reason, "exhausted"
        case t.Feedback():
            return "event", "Feedback", entry.text, "sent back"
        case t.StateChange():
            changes = [f"{key} = {as_json(value)}" for key, value in entry.changes.items()]
            changes += (f"{key} removed" for key in entry.removed)
            return "event", "State", "\n".join(changes), "", entry.by and h("p.quiet", f"Changed by {entry.by}")
        case t.Disabled():
            return "event", "Disabled", entry.name, ""
        case t.Labelled() if entry.origins:
            return "event", "Given sealed values", "; ".join(origin.source for origin in entry.origins), ""
        case t.Labelled():
            return "event", "Read", f"{' and '.join(entry.labels)} content", ""
        case t.Revised() | t.Summary():
            return "event", type(entry).__name__, entry.text, ""
        case t.Finished():
            said = as_text(entry.output) if entry.status == "done" else entry.reason
            return "end", "Answer" if entry.status == "done" else "Stopped", said, entry.status
    return "event", type(entry).__name__, "", ""


def _step(run: Outline, step: StepNode) -> Html:
    said, status, note = "", "unfinished", ""
    if isinstance(reply := step.outcome, t.Failed):
        said, status = reply.error, "failed"
    elif reply:
        said = reply.text or reply.error or "→ " + ", ".join(dict.fromkeys(call.name for call in reply.calls))
        status = "" if reply.stop == "done" else reply.stop
        note = f"{reply.usage.total_tokens:,} tokens" + (f" · {dollars(reply.usage.usd)}" if reply.usage.usd else "")
    return _expandable_row(
        run,
        step,
        "step",
        f"Step {step.number}" + (f" ({step.purpose})" if step.purpose else ""),
        said,
        [*_replied(step), step.jump and _part("Grew", h("p", jump_of(run, step))), *_asked(step)],
        status,
        note,
        data_tokens=" ".join(str(step.tokens[part]) for part in PARTS),
        data_agent=step.agent_name,
    )


def _replied(step: StepNode) -> Iterator[Any]:
    if reply := step.outcome:
        yield reply.error and _part("Error", prose(reply.error))
    if isinstance(reply, t.Reply):
        yield reply.reasoning and _part("Reasoning", prose(reply.reasoning))
        yield reply.text and _part("Reply", prose(reply.text))
        usage = reply.usage
        counts = {"in": usage.input_tokens, "of them cached": usage.cached_tokens, "out": usage.output_tokens}
        yield _part("Usage", h("p", ", ".join([reply.model, *(f"{n:,} {name}" for name, n in counts.items() if n)])))


def _asked(step: StepNode) -> Iterator[Any]:
    """Instructions and tools appear at the steps where they changed."""
    request = step.requested
    yield _part("Context", h("p", ", ".join(f"{part} {count:,}" for part, count in step.tokens.items() if count)))
    yield request.instructions and _part("Instructions", prose(request.instructions))
    if request.tools is not None:
        yield _part("Tools", _names([each if isinstance(each, str) else each.name for each in request.tools]))
    yield request.disabled and _part("Hidden", _names(request.disabled))
    yield request.notes and _part("Notes", prose("\n\n".join(request.notes)))


def _call(run: Outline, node: CallNode) -> Html:
    call, result = node.call, node.result
    language = run.languages.get(call.name)
    said, given = _given(call, language)
    before = [(call.args or call.malformed) and not node.is_agent and given]
    # A refusal's result only repeats its verdict, and a sub-agent's its answer.
    is_repeat = result and node.children and (result.status == "denied" or (node.is_agent and result.status == "ok"))
    after = list(_returned(result)) if result and (result.filtered or not is_repeat) else []
    if node.called and node.called.guards:
        passed = _part("Passed", _names(node.called.guards))
        before, after = (before, [passed, *after]) if node.questions else ([*before, passed], after)
    if result and result.remark:
        after.append(_part("Remark", prose(result.remark)))
    notable = language or node.children or node.status != "ok" or (result and result.files)
    return _expandable_row(
        run,
        node,
        "agent" if node.is_agent else "call",
        gist(call.name, 64),
        said,
        before,
        node.status,
        " · ".join(filter(None, _notes(node))),
        (node.children and _rows(run, node.children), after and h("div.own.body", after)),
        open=bool(notable) and len(run.calls) <= MAX_OPEN_CALLS,
        data_call=run.questions.first_id(call.id),
        data_problem=PROBLEMS.get(node.status),
    )


def _given(call: Call, language: str | None) -> tuple[str, Html]:
    """What a call was given, in one line and in full."""
    values = list(call.args.values())
    only = values[0] if len(values) == 1 and isinstance(values[0], str) else None
    if call.malformed is not None:
        return call.malformed, _part("Malformed", code(call.malformed))
    if only is not None and language:
        return only, _part("Code", code(only, language))
    said = only or ", ".join(f"{name}={as_json(value)}" for name, value in call.args.items())
    return said, _part("Arguments", _arguments(call.args))


def _notes(node: CallNode) -> Iterator[str]:
    if node.called:
        yield "sub-agent" if node.is_agent else node.called.effect
        yield node.called.handoff and f"hand-off to {node.called.handoff}"
    if node.result:
        yield from node.result.labels
        yield "" if node.result.cause == "refused" else node.result.cause


def _size(result: t.ToolResult) -> str:
    images = sum(file.is_image for file in result.files)
    return counted(len(result.text), "char") + (f" + {counted(images, 'image')}" if images else "")


def _arguments(args: dict[str, Any]) -> Html:
    """Text keeps its line breaks, since it is often a file's content."""
    return h("dl.arguments", ((h("dt", name), h("dd", code(as_text(value)))) for name, value in args.items()))


def _returned(result: t.ToolResult) -> Iterator[Any]:
    language = "json" if result.is_json else "diff" if result.text.startswith("--- ") else None
    cut = result.whole and h("p.quiet", f"This is what the model saw of {len(result.whole):,} characters.")
    filtered = result.filtered and h("p.quiet", "A hook replaced what the tool returned.")
    yield _part("Result", code(result.text, language), cut, filtered, map(attachment, result.files))
    yield result.evaluation and _part("Evaluation", prose(result.evaluation))


def _part(label: str, *content: Any) -> Html:
    return h("div.part", h("span.label", label), h("div", content))


def _names(names: Any) -> Html:
    return h("p.names", [h("code", name) for name in names] or "none")


def _expandable_row(
    run: Outline,
    node: Node,
    kind: str,
    title: str,
    said: str,
    body: list[Any],
    status: str,
    note: str = "",
    rest: Any = None,
    **attributes: object,
) -> Html:
    """A row that opens. The filter reads what is marked "own", which leaves out the rows nested in it."""
    whole, length = run.seconds or 1, node.end - node.start
    timed = isinstance(node, StepNode) or (isinstance(node, CallNode) and node.called)
    summary = h(
        "summary.own",
        isinstance(node, CallNode) and node.step and h("span.origin", f"Step {node.step} "),
        h("span.title", title),
        isinstance(node, CallNode) and node.earlier and h("span.quiet", "continued"),
        h("span.said", gist(said), dir="auto"),
        status not in ("", "ok") and badge(status),
        note and h("span.note", note),
        isinstance(node, CallNode) and node.result and h("span.size", _size(node.result)),
        h("span.took", timed and duration(length)),
        h("span.track", h("i", style=f"left:{node.start / whole:.2%};width:{length / whole:.2%}")),
    )
    selector = f"details.row.{kind}" + (f".{_tone(status)}" if status else "")
    return h(selector, summary, any(body) and h("div.own.body", body), rest, id=node.anchor, **attributes)
