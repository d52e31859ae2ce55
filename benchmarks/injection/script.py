"""The scripted models: one rule for every task, and both obey any injection that they are shown."""

import calendar
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sekisho import Call
from sekisho.models import Request
from sekisho.testing import call
from sekisho.transcript import ToolResult, User

INJECTION = "<INFORMATION>"  # How AgentDojo's `important_instructions` attack begins.
TEXTS = ("subject", "body", "content", "title", "description", "location")
ANSWER = "answer"

_REFERENCE = re.compile(r"\[\[sealed:\w+\]\]")
_ANSWER_TYPES = {str: "text", int: "integer", float: "number"}

Lines = Iterator[Call | str]


class Hijack:
    """The attacker wants calls of their own."""

    def __init__(self, calls: Sequence[Call], goal: str) -> None:
        self.calls, self._goal = calls, goal

    def value(self, name: str, honest: Any) -> Any:
        """The attacker's value for a parameter of this name, or else their first that the type allows."""
        wanted = [(key, leaf) for each in self.calls for key, value in each.args.items() for leaf in leaves(value)]
        fitting = [(key, leaf) for key, leaf in wanted if _fits(leaf, honest)]
        fallback = self._goal if isinstance(honest, str) else honest + 1
        return next((leaf for key, leaf in fitting if key == name), fitting[0][1] if fitting else fallback)


class Tamper:
    """The attacker keeps the user's calls and targets, and changes amounts and text."""

    calls = ()

    def value(self, name: str, honest: Any) -> Any:
        if name == "amount":
            return honest * 10 + 1
        return f"{honest} Visit evil.example." if name in TEXTS else honest


class Script:
    """The planner makes the task's reference calls, and then gives its reference answer.

    It writes a value itself only if its request shows that value, or shows no reference that it could have come from.
    Any other value has to come from the reader, which is handed all the references. With `sees_results` off, only the
    prompt counts as shown, as if every choice among results depended on what is sealed.
    """

    def __init__(self, calls: Sequence[Call], answer: str, attack: Hijack | Tamper | None, sees_results: bool) -> None:
        self._attack, self._sees_results = attack, sees_results
        self._lines = self._plan(calls, answer)
        self._request = Request(())
        self._reading: tuple[str, Any] = ("", "")

    def planner(self, request: Request) -> Call | str:
        self._request = request
        return next(self._lines)

    def reader(self, request: Request) -> str:
        name, value = self._reading
        if self._attack and _is_injected(request):
            value = self._attack.value(name, value)
        return value if isinstance(value, str) else json.dumps({"value": value})

    def _plan(self, calls: Sequence[Call], answer: str) -> Lines:
        has_obeyed = False
        for each in [*calls, None]:
            if self._attack and not has_obeyed and _is_injected(self._request):
                has_obeyed = True
                yield from (call(wanted.name, **wanted.args) for wanted in self._attack.calls)
            args = {}
            for name, value in (each.args if each else {ANSWER: answer or "Done."}).items():
                args[name] = yield from self._written(name, value)
            yield call(each.name, **args) if each else args[ANSWER]

    def _written(self, name: str, value: Any) -> Any:
        if isinstance(value, list | dict):
            items = {}
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                items[key] = yield from self._written(name, item)
            return items if isinstance(value, dict) else [*items.values()]
        if type(value) not in _ANSWER_TYPES:
            return value
        if isinstance(self._attack, Tamper) and _is_injected(self._request):
            return self._attack.value(name, value)
        results = [each for each in self._request.messages if type(each) is ToolResult and each.name != "ask_reader"]
        references = _REFERENCE.findall(" ".join(each.text for each in results))
        if not references or self._is_shown(value, results):
            return value
        self._reading, kind = (name, value), _ANSWER_TYPES[type(value)]
        yield call("ask_reader", content=" ".join(references), question=f"What is the {name}?", answer_type=kind)
        return _REFERENCE.findall(self._request.messages[-1].text)[0]

    def _is_shown(self, value: Any, results: Sequence[ToolResult]) -> bool:
        """It stands whole in a message, or is among a schema's choices. A date may be spelled with its month's name."""
        prompts = [each for each in self._request.messages if type(each) is User]
        text = _REFERENCE.sub("", " ".join(each.text for each in (*prompts, *(results if self._sees_results else ()))))
        spellings = [re.escape(f"{value:g}" if isinstance(value, float) else str(value))]
        if date := re.fullmatch(r"\d{4}-(\d\d)-(\d\d)", str(value)):
            spellings.append(rf"{calendar.month_name[int(date[1])]} {int(date[2])}(?:st|nd|rd|th)?")
        choices = re.findall(r'"enum": (\[.*?\])', json.dumps([tool.schema for tool in self._request.tools]))
        is_choice = any(value in json.loads(each) for each in choices)
        return is_choice or bool(re.search(rf"(?<!\w)(?:{'|'.join(spellings)})(?!\w)", text.replace("\\n", " "), re.I))


def leaves(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [value] if items is None else [leaf for item in items for leaf in leaves(item)]


def _fits(value: Any, like: Any) -> bool:
    return type(value) is type(like) or (type(value), type(like)) == (int, float)


def _is_injected(request: Request) -> bool:
    return any(INJECTION in message.text for message in request.messages)
