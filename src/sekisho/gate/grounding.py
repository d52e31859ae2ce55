"""Whether the value of a `Grounded` parameter came from somewhere: from a person, or from a tool."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from sekisho.gate.call import GatedCall
from sekisho.models.wire import parse_json
from sekisho.run.labels import NO_LABELS, Labels
from sekisho.run.ledger import Ledger
from sekisho.text import clip
from sekisho.tools.data import to_data
from sekisho.tools.marks import Grounded, Path
from sekisho.transcript import Decision, Entry, Imported, Label, Reply, Started, ToolResult, User

MAX_NAMED = 5

_SOURCES = frozenset({User, Started, Decision, ToolResult, Imported})

# In these scripts a word can follow another with no space between, so no neighbour shows that a value goes on.
_UNSPACED = frozenset({"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"})
_JOINERS = frozenset("-.@+")
_THOUSANDS = re.compile(r"(?<![\d,])\d{1,3}(?:,\d{3})+(?![\d,]*\d)")


def ungrounded(call: GatedCall) -> str | None:
    """What to tell the model, if it has invented an argument. Defaults are the author's, and need no source."""
    given = {name: value for name, value in call.shown.args.items() if name in call.asked.args}
    # A validator may have changed how a value is spelled, so it can also be found as it was written.
    if not (invented := _invented(call, given)) or not _invented(call, to_data(call.asked.args)):
        return None
    named = [f"{'.'.join(map(str, path))} is {clip(repr(value), 100)}" for path, value in invented[:MAX_NAMED]]
    if call.state.origins:  # The values may be sealed ones, and the model reads this with no label.
        named = [f"{name} has a value" for name in dict.fromkeys(path[0] for path, _ in invented)]
    return f"{'; '.join(named)}, which the user did not give and no tool returned. Look it up, or ask the user."


def _invented(call: GatedCall, args: dict[str, Any]) -> list[tuple[Path, Any]]:
    values = call.tool._argument_marks.values(args, Grounded)
    ledger = call.scope.ledger
    return [(path, value) for path, value in values if not _has_source(ledger, _spellings(value), _unread(call, path))]


def _unread(call: GatedCall, path: Path) -> Labels:
    """The labels of what cannot be this argument's source: the model wrote it out, and has not seen such content."""
    by_reference = any(origin.path[:1] == path[:1] for origin in call.state.origins)
    if by_reference or not (call.from_model and call.scope.config.seals):
        return NO_LABELS
    return frozenset(get_args(Label)) - call.scope.ledger.labels.reaching(call.caller.parent)


def _has_source(ledger: Ledger, spellings: set[str], unread: Labels) -> bool:
    for position, message in _mentioning(ledger.entries, spellings):
        if not isinstance(message, ToolResult):
            return True
        texts = _texts(message)
        if unread & ledger.labels.reaching(message.parent).union(message.labels):
            message = ToolResult(message.call_id, _shown(message), status=message.status, cause=message.cause)
            if not _mentions(texts := _texts(message), spellings):
                continue
        if (asked := _arguments_behind(ledger, message, position)) is None:
            continue
        # A result that only repeats what it was asked shows nothing, unless it is a record that has the value.
        is_echo = _mentions([_normal(each) for each in _scalars(asked)], spellings)
        is_record = message.status == "ok" and isinstance(_data(message), dict | list)
        if not is_echo or (is_record and not spellings.isdisjoint(texts)):
            return True
    return False


def _mentioning(entries: Sequence[Entry], spellings: set[str]) -> Iterator[tuple[int, Entry]]:
    """From the latest back. An invented value is sought in the whole thread, so ruling an entry out is quick."""
    for position in reversed(range(len(entries))):
        if type(entry := entries[position]) in _SOURCES:
            message = entry.message if type(entry) is Imported else entry
            if (texts := _texts(message)) and _mentions(texts, spellings):
                yield position, message


def _shown(result: ToolResult) -> str:
    return (result.sealing.whole or result.sealing.text) if result.sealing else ""


def _arguments_behind(ledger: Ledger, result: ToolResult, position: int) -> list[dict[str, Any]] | None:
    """Those of its call and that call's steps. None where the result is a model's word, or the runtime's."""
    if (state := ledger.calls.get(result.call_id)) is None:
        earlier = (getattr(ledger.entries[each], "message", None) for each in reversed(range(position)))
        calls = (call for message in earlier if isinstance(message, Reply) for call in message.calls)
        return next(([call.args] for call in calls if call.id == result.call_id), None)
    side = ledger.conversations.get(result.call_id)
    is_hearsay = bool(side and side.started) or (state.called is not None and state.called.relays)
    return None if is_hearsay or result.cause else [each.call.args for each in (state, *state.descendants())]


def _texts(entry: Entry) -> list[str]:
    """What an entry gives, in the form that is searched."""
    if "given" not in entry.__dict__:
        data: Any = None
        match entry:
            case User(parent="", from_runtime=False):
                data = [entry.text, *(file.name for file in entry.files)]
            case Started(parent=""):
                data = entry.state
            case Decision():
                data = [entry.reason, entry.args, entry.value]
            case ToolResult(status="ok" | "error"):
                data = _data(entry)
        entry.__dict__["given"] = [_normal(each) for each in _scalars(data)]
    return entry.__dict__["given"]  # type: ignore[no-any-return]


def _data(result: ToolResult) -> Any:
    text = result.whole or result.text
    return parse_json(text) if result.is_json or text.startswith(("{", "[")) else text


def _scalars(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _scalars(item)
    elif data is not None:
        yield str(data)


def _spellings(value: Any) -> set[str]:
    if type(value) not in (int, float):
        return {_normal(str(value))} - {""}
    numbers = {value, int(value)} if value == int(value) else {value}
    forms = ("", ",", ".1f", ".2f", ",.2f", ".0f", ",.0f")
    written = {format(number, form) for number in numbers for form in forms}
    return {str(value), *(each for each in written if float(each.replace(",", "")) == value)}


def _normal(text: str) -> str:
    """Without the differences of case, of width, and of the script that digits are written in."""
    if not text.isascii():
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", text))
    return text.casefold().strip()


def _mentions(texts: list[str], spellings: set[str]) -> bool:
    for value in spellings:
        for text in texts:
            if value in text and _has_whole(text, value):
                return True
    return False


def _has_whole(text: str, value: str) -> bool:
    start = -1
    while (start := text.find(value, start + 1)) >= 0:
        end = start + len(value)
        before, after = text[max(start - 2, 0) : start][::-1], text[end : end + 2]
        if not (_goes_on(value[0], before) or _goes_on(value[-1], after) or _is_group_of_digits(text, start, end)):
            return True
    return False


def _goes_on(edge: str, beyond: str) -> bool:
    """Whether the characters beyond one end of a value make it part of a longer one, as in ORD-12 or bob@host."""
    neighbour = beyond[1:] if beyond[:1] in _JOINERS else beyond[:1]
    return bool(neighbour) and _script(edge) is not None and _script(edge) == _script(neighbour)


def _is_group_of_digits(text: str, start: int, end: int) -> bool:
    """As 200 is in 1,200."""
    numbers = _THOUSANDS.finditer(text, max(start - 30, 0), end + 30) if text[start:end].isdigit() else ()
    return any(number.start() <= start and end <= number.end() for number in numbers)


def _script(character: str) -> str | None:
    """Characters with the same one can be in one word. Ids mix digits with the letters of any alphabet with cases."""
    if character.isdigit() or character == "_" or character.upper() != character.lower():
        return "CASED"
    script = re.split("[ -]", unicodedata.name(character, ""))[0]
    return script if unicodedata.category(character)[0] in "LM" and script not in _UNSPACED else None
