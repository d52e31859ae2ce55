"""The entries that are events on a span, and their attributes. People's names and words count as content."""

from sekisho import transcript as t
from sekisho.otel.conventions import Attributes, as_json, non_empty


def event_of(entry: t.Entry, content: bool) -> tuple[str, Attributes] | None:
    match entry:
        case t.Verdict():
            return "sekisho.verdict", _verdict(entry, content)
        case t.Decision():
            return "sekisho.decision", _decision(entry, content)
        case t.Withdrawn():
            return "sekisho.withdrawn", {"gen_ai.tool.call.id": entry.call_id, "sekisho.question": entry.question}
        case t.Labelled() if entry.labels:
            return "sekisho.labelled", {"sekisho.labels": entry.labels}
        case t.Reply() if entry.repeats:
            return "sekisho.repeat", {
                "sekisho.waited": entry.repeats,
                "sekisho.calls": [each.id for each in entry.calls],
            }
    return None


def _verdict(verdict: t.Verdict, content: bool) -> Attributes:
    attributes = {
        "sekisho.verdict": verdict.kind,
        "sekisho.by": verdict.by,
        "sekisho.question": verdict.id,
        "sekisho.role": verdict.role,
        "sekisho.reason": content and verdict.reason,
        "gen_ai.tool.call.id": verdict.call and verdict.call.id,
    }
    return non_empty(attributes)


def _decision(decision: t.Decision, content: bool) -> Attributes:
    attributes = {
        "sekisho.question": decision.question,
        "sekisho.edited": bool(decision.args),
        "sekisho.expired": decision.expired,
        "sekisho.answered_by": content and decision.by,
        "sekisho.reason": content and decision.reason,
        "sekisho.args": content and decision.args and as_json(decision.args),
        "sekisho.value": content and decision.value is not None and as_json(decision.value),
    }
    return {"gen_ai.tool.call.id": decision.call_id, "sekisho.answer": decision.answer} | non_empty(attributes)
