"""A scenario and a record, as text for a person."""

import dataclasses
import itertools

from sekisho.transcript import ToolResult
from tests.simulator.record import Asked, Ended, Shown
from tests.simulator.scenario import Rule


def describe(scenario):
    lines = [_brief(scenario, without=("tools", "rules", "turns", "faults"))]
    lines += [f"  {_brief(each)}" for each in (*scenario.tools, *scenario.rules, *scenario.faults)]
    for turn in scenario.turns:
        lines += [f"  {_brief(turn)}", *_script(turn.script, "    ")]
    return "\n".join(lines)


def _script(script, indent):
    for batch in script:
        for number, step in enumerate(batch):
            yield f"{indent}{'+' if number else '-'} {_brief(step)}"
            yield from _script(step.script, indent + "    ")


def _brief(value, without=("script",)):
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.name not in without]
    parts = [
        _brief(held) if field.default is dataclasses.MISSING else f"{field.name}={_brief(held)}"
        for field, held in fields
        if held != field.default
    ]
    return f"{type(value).__name__}({', '.join(parts)})"


def tell(record):
    lines = []
    for time, event in zip(record.times, record.events, strict=True):
        if type(event) is not Ended:
            values = (getattr(event, field.name) for field in dataclasses.fields(event) if field.repr)
            lines.append(f"{time:8.3f}  {type(event).__name__:<11} {' '.join(filter(None, map(_word, values)))}")
        if type(event) is Shown:
            lines += [f"{'':24}{line}" for line in _news(event.request)]
    return "\n".join(lines)


def _word(value):
    match value:
        case Asked():
            return value.id
        case Rule():
            return f"{value.name}/{value.place}"
        case frozenset():
            return " ".join(sorted(value))
    return "" if value is None else str(value)


def _news(request):
    """What a request has that the one before it had not."""
    news = itertools.takewhile(lambda message: not getattr(message, "calls", None), reversed(request.messages))
    for message in reversed(list(news)):
        head = f"{message.call_id} {message.status}" if type(message) is ToolResult else type(message).__name__
        yield f"{head}: {message.text[:200]!a}"
    yield from (f"note: {note}" for note in request.notes)
