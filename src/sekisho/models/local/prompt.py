"""What the embedded model is told: a request as the turns of a chat."""

import re
from collections.abc import Iterator, Sequence

from sekisho.models.base import Request
from sekisho.models.local.syntax import Offer, to_json
from sekisho.models.local.template import Template, Turn, calling, definition
from sekisho.transcript import Call, File, Message, Reply, System, ToolResult, User

LISTED = """\
You can call these functions:
<tools>{tools}</tools>

To call one or more, reply in exactly this format, with arguments of the right types:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}, ...]</tool_call>
If no function fits the question, or the question lacks a required argument, call none and say so."""
ONLY_IF_FITTING = "Call a function only if it does what the user asks. If none does, answer in plain words."
LOOK_IDS_UP = "(Take one step at a time. Never make up an id: if you need one, call the function that finds it first.)"
FENCED = "To use the tool {name}, write one {language} code block. It is run and you are sent its output. {about}"
TYPED = "Give your final answer as JSON that fits this schema: {schema}"
RAN = "Output:\n{text}"
CRASHED = "{text}\n\nThat code failed. Write a corrected version."
RETURNED = "{name} returned: {text}"
FAILED = "{name} failed: {text}"
GO_ON = "Use this to answer me in plain words. Call a function only if something is still missing."
FROM_OUTPUT = "If that answers my question, tell me in one short sentence. Copy numbers exactly as they were printed."
ANSWER = "Now answer me in plain words, from that result."

# A small model follows an example where it ignores an instruction. It also copies an example's words into its own
# answer, so the answers here name nothing, and the examples are left out once there is real output to answer from.
_EXAMPLES = [
    {
        "question": "How many numbers below 900 have digits that add up to 11?",
        "python": "def digit_sum(n):\n    return sum(int(digit) for digit in str(n))\n\n"
        "matches = [n for n in range(900) if digit_sum(n) == 11]\nprint(len(matches))",
        "output": "66",
        "answer": "The answer is 66.",
    },
    {
        "question": "A shop has 47 crates of 1296 pens each. It sells a third of the pens and gives 50 away. "
        "How many are left?",
        "python": "crates = 47\npens_per_crate = 1296\ngiven_away = 50\ntotal_pens = crates * pens_per_crate\n"
        "pens_sold = total_pens / 3\npens_left = total_pens - pens_sold - given_away\nprint(pens_left)",
        "output": "40558.0",
        "answer": "The answer is 40558.",
    },
]


def render(request: Request, offer: Offer, template: Template) -> str:
    native = template.takes_tools and bool(offer.listed)
    has_output = any(_is_output(message, offer) for message in request.messages)
    messages = [*(() if has_output else _examples(offer)), *request.messages]
    turns = list(_turns(messages, offer, native))
    turns += map(_user, [*_advice(request, offer, native), *request.notes])
    if system := "\n\n".join(filter(None, _system(request, offer, native))):
        turns.insert(0, {"role": "system" if template.takes_system else "user", "content": system})
    return template.render(_alternating(turns), offer.listed if native else ())


def last_output(request: Request, offer: Offer) -> str:
    """What a program printed, if that is what the model is to answer from."""
    return request.messages[-1].text if request.messages and _is_output(request.messages[-1], offer) else ""


def _advice(request: Request, offer: Offer, native: bool) -> Iterator[str]:
    """What to do next. A small model ignores this in the system prompt, and recites it if it stays in the history."""
    match request.messages[-1] if request.messages else None:
        case User() if native and _takes_an_id(offer):
            yield LOOK_IDS_UP
        case ToolResult() as result if _is_output(result, offer):
            yield FROM_OUTPUT
        case ToolResult() as result if not native and not _is_fenced(result, offer):
            yield GO_ON if offer.listed and request.tool_choice != "none" else ANSWER


def _takes_an_id(offer: Offer) -> bool:
    return any(re.search(r"(^id|_id|Id)s?$", name) for tool in offer.listed for name in tool.schema.get("required", ()))


def _system(request: Request, offer: Offer, native: bool) -> Iterator[str]:
    yield request.instructions
    yield from (message.text for message in request.messages if isinstance(message, System))
    if offer.listed:
        yield ONLY_IF_FITTING if native else LISTED.format(tools=to_json([definition(tool) for tool in offer.listed]))
    for tool in offer.fenced.values():
        yield FENCED.format(name=tool.name, language=tool.language, about=tool.description)
    if request.output:
        yield TYPED.format(schema=to_json(request.output.schema))


def _examples(offer: Offer) -> Iterator[Message]:
    for tool in offer.fenced.values():
        for example in _EXAMPLES:
            if code := example.get(tool.language or ""):
                call = Call("example00", tool.name, dict.fromkeys(tool.schema["properties"], code))
                yield from (User(example["question"]), Reply(calls=(call,)))
                yield from (ToolResult(call.id, example["output"], tool.name), Reply(example["answer"]))


def _turns(messages: Sequence[Message], offer: Offer, native: bool) -> Iterator[Turn]:
    names: dict[str, str] = {}
    for message in messages:
        if isinstance(message, Reply):
            names.update((call.id, call.name) for call in message.calls)
            yield _reply(message, offer, native)
        elif isinstance(message, ToolResult):
            yield _result(message.replace(name=names.get(message.call_id, message.name)), offer, native)
        elif not isinstance(message, System):
            yield _user(message.text + _unseen(message.files if isinstance(message, User) else ()))


def _reply(reply: Reply, offer: Offer, native: bool) -> Turn:
    listed = [call for call in reply.calls if not offer.block(call)]
    text = "\n".join(filter(None, [reply.text, *map(offer.block, reply.calls)]))
    if listed and native:
        return calling(text, listed)
    return {"role": "assistant", "content": f"{text}\n{offer.syntax.write(listed)}".lstrip() if listed else text}


def _result(result: ToolResult, offer: Offer, native: bool) -> Turn:
    if _is_fenced(result, offer):  # Told that it cannot see its chart, a small model draws it again and again.
        return _user((CRASHED if result.status == "error" else RAN).format(text=result.text))
    text, ok = result.text + _unseen(result.files), result.status == "ok"
    if native:
        return {"role": "tool", "tool_call_id": result.call_id, "name": result.name, "content": text}
    return _user((RETURNED if ok else FAILED).format(name=result.name, text=text))


def _is_fenced(result: ToolResult, offer: Offer) -> bool:
    return any(tool.name == result.name for tool in offer.fenced.values())


def _is_output(message: Message, offer: Offer) -> bool:
    """Whether it is what a program printed, and not how one failed."""
    return isinstance(message, ToolResult) and message.status == "ok" and _is_fenced(message, offer)


def _user(text: str) -> Turn:
    return {"role": "user", "content": text}


def _unseen(files: Sequence[File]) -> str:
    return "".join(f"\n[The image {file.name}, which you cannot see.]" for file in files if file.is_image)


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates refuse two turns in a row from one side."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1]["role"] == turn["role"] != "tool":
            joined[-1] = {**turn, "content": f"{joined[-1]['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn)
    return joined
