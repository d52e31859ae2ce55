"""The timeline: one row for each step, call and event, with what happened inside a call nested under it."""

from collections.abc import Iterator
from typing import Any

from sekisho import transcript as t
from sekisho.cli.page.chart import PARTS
from sekisho.cli.page.markup import Html, attachment, code, dollars, duration, gist, h, prose
from sekisho.cli.page.outline import CallNode, EventNode, Node, Outline, StepNode
from sekisho.cli.text import as_json, as_text

MAX_OPEN_CALLS = 40  # A longer run starts folded.
BATCH = 40
VERDICTS = {"deny": "denied", "terminate": "terminated", "approval": "approval", "uncertain": "uncertain"}
GOOD = {"ok", "done", "approved", "took effect"}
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
    match entry := node.entry:
        case t.Verdict():
            by = (h("code", name) for name in entry.by)
            return _ruling(node, VERDICTS[entry.kind], h("span.by", by), prose(entry.reason))
        case t.Decision() if node.answers and node.answers.kind == "uncertain":
            return _ruling(node, "took effect" if entry.answer else "had no effect")
        case t.Decision():
            return _ruling(node, "approved" if entry.answer else "rejected")
    kind, title, said, status, *more = _event(entry)
    return _fold(run, node, kind, title, said, [said and prose(said), *more], status)


def _ruling(node: Node, status: str, *content: Html) -> Html:
    return h(f"div.row.ruling.{_tone(status)}", h("div.own", badge(status), content), id=node.anchor)


def _event(entry: t.Entry) -> tuple[Any, ...]:
    """An entry's kind of row, title, text and status, then anything more to show."""
    match entry:
        case t.User():
            return "prompt", "Task" if entry.parent else "Prompt", entry.text, "", *map(attachment, entry.files)
        case t.Feedback():
            return "event", "Feedback", entry.text, "sent back"
        case t.StateChange():
            changes = [f"{key} = {as_json(value)}" for key, value in entry.changes.items()]
            changes += (f"{key} removed" for key in entry.removed)
            return "event", "State", "\n".join(changes), "", entry.by and h("p.quiet", f"Changed by {entry.by}")
        case t.Disabled():
            return "event", "Disabled", entry.name, ""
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
    return _fold(
        run,
        step,
        "step",
        f"Step {step.number}" + (f" ({step.purpose})" if step.purpose else ""),
        said,
        [*_replied(step), *_asked(step)],
        status,
        note,
        data_tokens=" ".join(str(step.tokens[part]) for part in PARTS),
        data_agent=step.agent.name,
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
    values = list(call.args.values())
    only = values[0] if len(values) == 1 and isinstance(values[0], str) else None
    if call.malformed is not None:
        said, given = call.malformed, _part("Malformed", code(call.malformed))
    elif only is not None and language:
        said, given = only, _part("Code", code(only, language))
    else:
        said = only or ", ".join(f"{name}={as_json(value)}" for name, value in call.args.items())
        given = _part("Arguments", _arguments(call.args))
    before = [
        (call.args or call.malformed) and not node.is_agent and given,
        node.called and node.called.guards and _part("Passed", _names(node.called.guards)),
    ]
    inside = node.children and _rows(run, node.children)
    # A refusal's result only repeats its verdict, and a sub-agent's its answer.
    repeats = result and node.children and (result.status == "denied" or (node.is_agent and result.status == "ok"))
    after = list(_returned(result)) if result and not (repeats and not result.filtered) else []
    notable = language or node.children or node.status != "ok" or (result and result.files)
    effect = node.called.effect if node.called else ""
    return _fold(
        run,
        node,
        "agent" if node.is_agent else "call",
        gist(call.name, 64),
        said,
        before,
        node.status,
        " · ".join(filter(None, ["sub-agent" if node.is_agent else effect, *(result.labels if result else ())])),
        (inside, after and h("div.own.body", after)),
        open=bool(notable) and len(run.calls) <= MAX_OPEN_CALLS,
    )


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


def _fold(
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
        h("span.said", gist(said), dir="auto"),
        status not in ("", "ok") and badge(status),
        note and h("span.note", note),
        h("span.took", timed and duration(length)),
        h("span.track", h("i", style=f"left:{node.start / whole:.2%};width:{length / whole:.2%}")),
    )
    selector = f"details.row.{kind}" + (f".{_tone(status)}" if status else "")
    return h(selector, summary, any(body) and h("div.own.body", body), rest, id=node.anchor, **attributes)
