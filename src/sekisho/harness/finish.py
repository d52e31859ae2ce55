"""Whether a reply ends the turn: typed answers, verifiers, final tools, and a model that is stuck."""

from typing import Any

import msgspec

from sekisho.errors import ToolError
from sekisho.harness.frame import Frame
from sekisho.harness.offer import first_tool_due
from sekisho.harness.rules import Ruling, pass_through, record_changes, state_changes
from sekisho.harness.run import Halted
from sekisho.text import clip
from sekisho.tools.content import restore
from sekisho.transcript import Feedback, Finished, Reply

MAX_SAME_FAILURES = 4


async def conclude(frame: Frame, reply: Reply) -> Finished | None:
    """How the turn ends after this reply and its results, or None if it goes on."""
    match reply.stop:
        case "paused":
            return None
        case "refusal" | "filtered":
            cause = "The model refused." if reply.stop == "refusal" else "The provider's filter stopped the reply."
            return Finished("terminated", f"{cause} {reply.error or reply.text}".strip())
        case "length":
            return _send_back(frame, "Your reply was cut off at the length limit. Give a shorter one.")
        case "malformed" | "error":
            return _send_back(frame, f"Your reply could not be used: {clip(reply.error, 2000)}")
    try:
        if reply.calls:
            return await _after_calls(frame, reply)
        if frame.setup.first_tool and first_tool_due(frame):
            return _send_back(frame, f"Call {frame.setup.first_tool.name} first.")
        return await _verify(frame, frame.output.parse(reply.text))
    except ToolError as error:
        return _send_back(frame, f"The answer does not fit the required format: {error}")


async def _after_calls(frame: Frame, reply: Reply) -> Finished | None:
    failed = {}
    for call in reply.calls:
        result, tool = frame.ledger.calls[call.id].result, frame.setup.tools.get(call.name)
        assert result
        if result.status in ("error", "denied"):
            failed[msgspec.json.encode([call.name, call.args, call.malformed], order="sorted")] = result
        elif tool and tool.final and result.status == "ok":
            return await _verify(frame, frame.output.check(restore(result, tool.returns)))
        elif tool and tool.effect != "read":  # The world has changed, so a call that failed may now work.
            frame.failures.clear()
    for key, result in failed.items():
        frame.failures[key] += 1
        if frame.failures[key] >= MAX_SAME_FAILURES:
            reason = f"The same call of {result.name} failed {MAX_SAME_FAILURES} times: {clip(result.text, 500)}"
            return Finished("exhausted", reason)
    return None


async def _verify(frame: Frame, answer: Any) -> Finished | None:
    if hooks := frame.hooks["before_finish"]:
        hooks = frame.run.stand_in.verifiers(hooks) if frame.run.stand_in else hooks
        await frame.run.save()
        ruling = Ruling()
        answer = await pass_through(hooks, answer, frame.site, ruling)
        record_changes(frame, ruling, await state_changes(frame.site, ruling, "before_finish"))
        if verdict := ruling.strictest():
            frame.add(verdict)
            if verdict.kind == "terminate":
                raise Halted
            return _send_back(frame, f"Your answer was not accepted: {verdict.reason}")
        answer = frame.output.check(answer)
    frame.answer = answer
    return Finished("done", output=frame.output.dump(answer))


def _send_back(frame: Frame, text: str) -> Finished | None:
    if frame.conversation.setbacks >= frame.setup.retries:
        return Finished("exhausted", f"No acceptable reply in {frame.setup.retries + 1} attempts. {text}")
    frame.add(Feedback(text))
    return None
