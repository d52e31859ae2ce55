"""The linter's rules. Each errs towards silence, since findings that can be skipped teach people to skip them all."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sekisho.context.disclosure import _terms
from sekisho.testing.definitions import Definition, Field, Toolset
from sekisho.tools.marks import Trusted, Untrusted
from sekisho.transcript import Record

RULES = (
    "wrong-effect",
    "bare-write",
    "unmarked-send",
    "missing-flow",
    "unknown-tool",
    "tool-in-instructions",
    "rule-in-instructions",
    "similar-summaries",
    "vague-parameter",
    "missing-description",
    "missing-type",
    "prose-constraint",
    "inconsistent-name",
    "costly-definition",
)
MAX_TOKENS = 1_000
SHOWN_PLACES = 12


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_READS = re.compile(_any_of("get list search find read lookup count describe show view") + "(_(?!.*(or|and)_)|$)")
_DESTROYS = _any_of("delete remove drop destroy erase purge wipe revoke merge send refund pay transfer")
_WRITES = re.compile(f"({_DESTROYS}|{_any_of('create update write insert cancel approve book save')})(_|$)")
_VAGUE = re.compile(_any_of("args? kwargs data payload params? parameters obj stuff") + r"_?\d*")
_VAGUE_ALONE = re.compile(_any_of("inputs? values? val options opts info item object thing [a-df-m] [o-pr-w]") + r"\d*")
_WHOLE = re.compile(r"(^|_)(id|page|count|line|lines)$|.+_number$")
_ON_USE = re.compile(r"\b(only|never|do not|don't|unless|after|before|when|if|instead|use (this|it))\b", re.I)
_NAMED_TOOL = re.compile(
    r"""\b(?:[Uu]se|[Cc]all|[Uu]sing|[Cc]alling) (?:the )?['"`]?(\w+_\w+)['"`]? (?:tool|first|instead)\b"""
    r"""|['"`]?\b(\w+_\w+)['"`]? tool\b"""
)
_LISTED_CHOICE = re.compile(r"""^\s*(?:[-*]|\d+\.) +['"`]?([\w-]+)['"`]? *[-:] """, re.M)
_QUOTED = r"""['"`][\w -]+['"`]"""
_SAID_CHOICES = re.compile(
    rf"(?:\b(?:one of|either|must be|options are|valid values(?: are)?)\b:? *{_QUOTED}(?:,|,? or) *{_QUOTED})"
    rf"|\bone of:? \w+(?:, \w+)*,? or \w+|\({_QUOTED} only\)",
    re.I,
)
_SAID_MAXIMUM = re.compile(r"\b(?:max(?:imum)?(?: is| of)?:?|at most|up to|no more than) (\d[\d,]*)\b", re.I)
_SAID_REQUIRED = re.compile(r"\brequired (for|when|if|unless)\b", re.I)
_SAID_CONFIRM = re.compile(
    r"\b(user|customer)('s)? (\w+ )?confirm|\bconfirm\w* (with|from|by) the (user|customer)", re.I
)
_SENTENCES = re.compile(r"(?<=[.!?])\s+|(?<=。)|\n")
_BINDING = re.compile(
    r"\b(never|must|do not|don't|cannot|may not|not allowed|only|always|forbidden|refuse|reject|requires?|needs?|"
    r"at most|no more than|limit)\b|必ず|禁止|ないで|ないこと|てはいけ|てはなら|のみ|だけ|まで|必要",
    re.I,
)
_ENFORCEABLE = (
    (
        r"\b(confirm\w*|approval|permission|consent)\b|確認|承認を",
        "Call ctx.require_approval in a guard of the tool.",
    ),
    (
        r"\b(admins?|administrators?|managers?|roles?|authori[sz]ed)\b|管理者|権限",
        "Call ctx.disable_tool in a before_prompt hook, for those who may not use it.",
    ),
    (
        r"[$¥€£]\s?\d|\d\s*(yen|dollars|euros|usd|円|万)|\b(over|above|more than|exceeds?|at most|up to) \d"
        r"(?![\d,]* (words|sentences|lines|characters|paragraphs|bullet))",
        "Put the limit in the parameter's type or in a guard, or use max_calls=.",
    ),
)
_FILLER = frozenset(
    _terms("a an the of in on to for from by with and or this that its is it tool specific existing given current new")
)
_SAME = {"find": "search", "look": "search", "lookup": "search", "fetch": "get", "retriev": "get", "remov": "delet"}


class Finding(Record, frozen=True):
    """`place` is a tool, "tool.parameter" or "instructions:LINE". A habit that shows often is `also` elsewhere."""

    rule: str
    place: str
    message: str
    fix: str
    also: tuple[str, ...] = ()

    def __str__(self) -> str:
        more = f" and {len(self.also) - SHOWN_PLACES} more" if len(self.also) > SHOWN_PLACES else ""
        also = f"\n  Also: {', '.join(self.also[:SHOWN_PLACES])}{more}" if self.also else ""
        return f"{self.place}: {self.message} [{self.rule}]{also}\n  Fix: {self.fix}"


def check(toolset: Toolset) -> Iterator[Finding]:
    own = toolset._replace(tools=[tool for tool in toolset.tools if not tool.built_in])
    for tool in own.tools:
        yield from _effect(tool, toolset)
        yield from _marks(tool)
        yield from _references(tool, toolset)
        yield from _whole_tool(tool)
        yield from _unchecked(tool, toolset)
        for field in () if tool.contract and tool.contract.language else tool.fields:
            yield from _meaning(field)
            yield from _shape(tool, field)
    yield from _similar(own)
    yield from _spellings(own)
    yield from _instructions(toolset)
    yield from _missing_flow(own)


def _effect(tool: Definition, toolset: Toolset) -> Iterator[Finding]:
    name, is_handoff = _snake(tool.name), bool(tool.contract and tool.contract._handoff)
    if tool.effect == "read" and _WRITES.match(name) and not is_handoff:
        message = "Its name says that it changes something, but it is marked as a read."
        fix = "Mark it as a write. Reads run side by side, pass Flow, and are repeated after a crash."
        yield Finding("wrong-effect", tool.name, message, fix)
    elif tool.effect == "write" and _READS.match(name):
        message = "Its name says that it only reads, but it counts as a write."
        fix = 'Set effect="read", or it runs alone and waits for a person after a crash. If it does write, rename it.'
        yield Finding("wrong-effect", tool.name, message, fix)
    elif tool.effect == "write" or (tool.effect is None and _WRITES.match(name)):
        if tool.usage or _ON_USE.search(tool.summary) or _is_guarded(tool, toolset):
            return
        if tool.destructive or re.match(f"{_DESTROYS}(_|$)", name):
            message = "It may be impossible to undo, and nothing says or checks when it may be used."
            fix = "Add a guard that checks the call or asks for approval, and say in usage= when to use it."
        elif tool.destructive is False:  # Its author has considered the harm, and found none.
            return
        elif tool.effect and not tool.contract:
            message = "It changes something, and nothing says when it may be used or whether it destroys anything."
            fix = "If it is harmless, set destructiveHint to false. If not, say in its description when to use it."
        else:
            message = "It changes something, and nothing says or checks when it may be used."
            fix = "Say in usage= when to use it and when not. Add a guard for whatever must never happen."
        yield Finding("bare-write", tool.name, message, fix)


def _marks(tool: Definition) -> Iterator[Finding]:
    contract = tool.contract
    if not (contract and contract.sends and tool.fields) or contract.language:
        return
    if not contract._argument_marks.anywhere & {Trusted, Untrusted}:
        message = "It sends data out, and does not say which parameters decide where to."
        fix = "Mark the recipient or URL as Trusted, or name it in trusted=. Sealed content can then go in the others."
        yield Finding("unmarked-send", tool.name, message, fix)


def _missing_flow(toolset: Toolset) -> Iterator[Finding]:
    agent = toolset.without_flow
    for tool in toolset.tools if agent else ():
        acts = tool.effect != "read" or bool(tool.contract and tool.contract.sends)
        if toolset.expects_flow and acts and tool.fields:
            message = f"The agent {agent!r} has no Flow, so untrusted content can reach any of its arguments unasked."
        elif tool.contract and Trusted in tool.contract._argument_marks.anywhere and not tool.built_in:
            message = f"It marks a parameter as Trusted, and the agent {agent!r} has no Flow to enforce that."
        else:
            continue
        yield Finding("missing-flow", tool.name, message, "Add harness=[Flow()]. A hand-off does not carry it over.")


def _is_guarded(tool: Definition, toolset: Toolset) -> bool:
    return toolset.hooked or bool(tool.contract and tool.contract.guards)


def _unchecked(tool: Definition, toolset: Toolset) -> Iterator[Finding]:
    """Conditions on a whole call, which the type of one parameter cannot hold."""
    if _is_guarded(tool, toolset):
        return
    if tool.effect != "read" and _SAID_CONFIRM.search(tool.description):
        message = "Its description wants the user's confirmation, and only the model sees to that."
        yield Finding("prose-constraint", tool.name, message, "Call ctx.require_approval in a guard.")
    if tool.schema.keys() & {"if", "oneOf", "anyOf", "allOf", "dependentRequired", "dependentSchemas"}:
        return
    required = tool.schema.get("required") or ()
    optional = (field for field in tool.fields if not field.depth and field.name not in required)
    if sum(bool(_SAID_REQUIRED.search(field.description)) for field in optional) > 1:
        message = "Which parameters it needs depends on the case, and a call without them passes validation."
        yield Finding("prose-constraint", tool.name, message, "Make a tool of each case, or check them in a guard.")


def _references(tool: Definition, toolset: Toolset) -> Iterator[Finding]:
    for name in tool.contract.requires if tool.contract and toolset.whole else ():
        if name not in toolset.names:
            message = f"It requires {name}, which the agent does not have, so it is never offered."
            yield Finding("unknown-tool", tool.name, message, f"Add {name} to the tools, or correct requires=.")
    known = {*toolset.names, *(str(each) for field in tool.fields for each in (field.name, *field.choices))}
    for place, text in ((tool.name, tool.description), *((field.place, field.description) for field in tool.fields)):
        for match in _NAMED_TOOL.finditer(text):
            if (name := match[1] or match[2]) not in known:
                message = f"It sends the model to {name}, and there is no such tool."
                yield Finding("unknown-tool", place, message, "Name a tool that is on offer, or drop the sentence.")


def _whole_tool(tool: Definition) -> Iterator[Finding]:
    if not tool.summary.strip():
        yield Finding("missing-description", tool.name, "The tool has no description.", "Say what it does, in a line.")
    if tool.tokens > MAX_TOKENS:
        message = f"Its definition adds about {tool.tokens:,} tokens to every request."
        fix = "Split it by action, move advice on results to evaluation=, or offer it through ToolSearch."
        yield Finding("costly-definition", tool.name, message, fix)


def _meaning(field: Field) -> Iterator[Finding]:
    if field.depth:  # A field has the object around it to explain it.
        return
    name = _snake(field.name)
    said = _words(field.description) - _words(name)
    if _VAGUE.fullmatch(name) or (_VAGUE_ALONE.fullmatch(name) and len(said) < 2):
        fix = "Name it for what it holds. If it holds several things, give each a parameter of its own."
        yield Finding("vague-parameter", field.place, f"The name {field.name} does not say what to pass.", fix)
    elif not (field.description or field.has("enum", "const", "properties") or _has_telling_default(field)):
        fix = "Say what it means, with its unit or format. A function does so under Args: in its docstring."
        yield Finding("missing-description", field.place, "The parameter has no description.", fix)


def _has_telling_default(field: Field) -> bool:
    """One such as "utf-8" is an example, and a model that is unsure can leave it alone."""
    return any(form.get("default") not in (None, "", []) for form in field.forms)


def _shape(tool: Definition, field: Field) -> Iterator[Finding]:
    if gap := next(filter(None, (_gap(tool, form) for form in field.forms)), None):
        fix = (
            "Declare the type in full, such as list[str] or a dataclass, so that a wrong value never reaches the tool."
        )
        yield Finding("missing-type", field.place, f"{gap}, so anything passes validation.", fix)
    if field.is_a("number") and not field.has("multipleOf", "enum") and _WHOLE.search(_snake(field.name)):
        message = "It counts or identifies something, but its type lets 1.5 through."
        yield Finding("missing-type", field.place, message, "Make it an integer.")
    text = field.description
    lists_choices = _SAID_CHOICES.search(text) or (len(_LISTED_CHOICE.findall(text)) > 1 and "option" in text.lower())
    if field.is_a("string") and lists_choices and not field.has("enum", "const", "pattern"):
        message = "Its description lists the choices, but any text passes validation."
        yield Finding("prose-constraint", field.place, message, "Make it an enum, or in Python a Literal.")
    bounded = field.has("maximum", "exclusiveMaximum", "maxItems", "enum")
    if any(map(field.is_a, ("number", "integer", "array"))) and not bounded and (most := _SAID_MAXIMUM.search(text)):
        keyword, option = ("maxItems", "max_length") if field.is_a("array") else ("maximum", "le")
        message = f"Its description sets a limit of {most[1]}, but more passes validation."
        yield Finding("prose-constraint", field.place, message, f"Set {keyword}, or in Python Field({option}=...).")


def _gap(tool: Definition, form: Mapping[str, Any]) -> str | None:
    if not _is_typed(form):
        return "It has no type"
    if form.get("type") == "array" and "prefixItems" not in form:
        items = tool.forms(form.get("items"))
        return (
            "Its items have no type or no fields"
            if any(not _is_typed(each) or _is_bag(each) for each in items)
            else None
        )
    return "It is an object with no declared fields" if _is_bag(form) else None


def _is_typed(form: Mapping[str, Any]) -> bool:
    return bool(form.keys() & {"type", "enum", "const", "properties"})


def _is_bag(form: Mapping[str, Any]) -> bool:
    declared = form.get("properties") or form.get("patternProperties")
    return form.get("type") == "object" and not declared and form.get("additionalProperties", True) in (True, {})


def _similar(toolset: Toolset) -> Iterator[Finding]:
    """Words that much of the set uses, such as a product's name, make two summaries neither alike nor different."""
    words = {tool: _words(_SENTENCES.split(tool.summary.strip())[0]) for tool in toolset.tools}
    counts = Counter(word for each in words.values() for word in each)
    common = {word for word, count in counts.items() if count > max(10, len(words) / 4)}
    telling = {tool: each - common for tool, each in words.items()}
    for one, other in itertools.combinations(toolset.tools, 2):
        first, second = telling[one], telling[other]
        if not first & second or len(first & second) < 0.7 * len(first | second):
            continue
        if _sets_apart(one, other, words) or _sets_apart(other, one, words):
            continue
        if one.usage != other.usage or _names(one.description, other.name) or _names(other.description, one.name):
            continue
        message = f"Its summary says nearly the same as that of {one.name}, so a model has to guess between them."
        yield Finding(
            "similar-summaries", other.name, message, "Drop one, or say in each usage= when to use the other."
        )


def _sets_apart(one: Definition, other: Definition, words: Mapping[Definition, set[str]]) -> bool:
    """Whether a summary spells out what is different in its tool's name, as "organization" does for `org`."""
    in_name = tuple(word for word in _words(one.name) - _words(other.name) if len(word) > 2 or word in words[one])
    return any(word.startswith(in_name) for word in words[one] - words[other])


def _spellings(toolset: Toolset) -> Iterator[Finding]:
    spellings: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for field in (field for tool in toolset.tools for field in tool.fields if not field.depth):
        spellings[_snake(field.name).replace("_", "")][field.name].append(field.place)
    for places in spellings.values():
        usual, *others = sorted(places, key=lambda name: -len(places[name]))
        for place in (place for name in others for place in places[name]):
            message = f"Elsewhere it is spelled {usual}, and a model carries a spelling from tool to tool."
            yield Finding("inconsistent-name", place, message, "Spell it the same way in every tool.")


def _instructions(toolset: Toolset) -> Iterator[Finding]:
    actions = {word for tool in toolset.tools if tool.effect != "read" for word in _words(tool.name)}
    for number, line in enumerate(toolset.instructions.splitlines(), 1):
        place = f"{toolset.place}:{number}"
        for sentence in filter(None, map(str.strip, _SENTENCES.split(line))):
            if named := [tool.name for tool in toolset.tools if _names(sentence, tool.name)]:
                fix = (
                    "Move it to the tool: when to use it to usage=, how to judge its result to evaluation=, an order "
                    "to requires=, a condition to a guard. It then comes and goes with the tool."
                )
                yield Finding("tool-in-instructions", place, f'"{sentence}" is about {", ".join(named)}.', fix)
            elif actions and _BINDING.search(sentence):
                fixes = [fix for pattern, fix in _ENFORCEABLE if re.search(pattern, sentence, re.I)]
                if fixes or actions & _words(sentence):
                    message = f'"{sentence}" is a rule that only the model enforces.'
                    fix = " ".join(fixes) or "Check it in a guard of the tool that it is about."
                    yield Finding("rule-in-instructions", place, message, fix)


def _names(text: str, tool: str) -> bool:
    """A name that is also a word, such as search, counts only where it is marked as a name."""
    if tool not in text:
        return False
    name = re.escape(tool)
    marked = rf"""[`'"]{name}[`'"]|\b{name}(\(| tool\b|ツール)"""
    return bool(re.search(marked if tool.isalpha() and tool.islower() else rf"\b{name}\b", text, re.ASCII))


def _words(text: str) -> set[str]:
    return {_SAME.get(term, term) for term in _terms(text)} - _FILLER


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
