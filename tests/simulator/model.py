"""A model that follows its script. What it replies depends only on the scenario and on the request."""

import json
import math
import re
from collections import Counter

from sekisho import Call, Usage
from sekisho.models import Model, UnavailableError
from sekisho.transcript import Feedback, Reply, ToolResult, User
from tests.simulator.arguments import ANSWERED, FIRST, HISTORY, SECOND, TRANSFER, arguments_for, conversation_of, ref_of
from tests.simulator.record import Shown, canary, labels_in

OUTAGE = "The simulated provider is down."
OUTPUT_TOKENS = 40


def text_of(request):
    """All that a model can read in a request, images included."""
    files = [file.data.decode() for message in request.messages for file in getattr(message, "files", ())]
    return "\n".join([*(message.text for message in request.messages), *request.notes, *files])


def _scripted(reply):
    return [call for call in reply.calls if call.args and ref_of(call.args) != HISTORY]


class ScriptFollower(Model):
    """No token is shorter than a byte, so `tokens_per_character` is at most 1."""

    max_output_tokens = 200

    def __init__(self, process, name, agent, tokens_per_character):
        self.process, self.scenario, self.agent = process, process.scenario, agent
        self.name, self.tokens_per_character = name, tokens_per_character

    async def respond(self, request, on_delta=None):
        start = max(position for position, message in enumerate(request.messages) if type(message) is User)
        conversation = conversation_of(request.messages[start].text)
        if conversation not in self.scenario.scripts:  # A run on another thread.
            return Reply('{"value": 1}', usage=Usage(1, 1, 1))
        replies = [message for message in request.messages[start:] if type(message) is Reply]
        self.fail_if_down(len(replies))
        text = text_of(request)
        usage = self.usage(text, request)
        self.process.note(shown := Shown(conversation, len(replies), usage.total_tokens, request, self.agent))
        await self.process.spend(0.05)

        # It repeats the canaries that it has seen, so they reach its later requests and whoever gets its answer.
        labels = labels_in(text)
        said = " ".join(["Noted.", *map(canary, sorted(labels))])
        reference = "".join(re.findall(r"\[\[sealed:\w+\]\]", text)[-1:])
        steps, calls = self.next_steps(conversation, request.messages, replies), []
        made = (call for message in request.messages if type(message) is Reply for call in _scripted(message))
        earlier = {ref_of(call.args): call.args for call in made} if reference else {}  # A repeat keeps its reference.
        for step in steps:
            call_id = f"{step.ref}-{conversation.partition('.')[0]}r{len(replies)}"
            self.process.note_call(call_id, step, labels, by=conversation, reply_to=shown)
            args = earlier.get(step.ref) or arguments_for(step, self.scenario.plans.get(step.tool), reference)
            calls.append(Call(call_id, step.tool, args))
        if not calls:
            said = f"{said} {reference}".strip()
            was_sent_back = type(request.messages[-1]) is Feedback
            return Reply(self.answer(conversation, f"{said} Checked." if was_sent_back else said), usage=usage)
        if any(turn.ref == conversation and len(replies) in turn.hands_over for turn in self.scenario.turns):
            other = SECOND if self.agent == FIRST else FIRST
            calls.insert(len(replies) % 2 * len(calls), Call(f"{conversation}r{len(replies)}", TRANSFER + other))
        said += "\ud83d" if self.scenario.model_quirk == "lone surrogate" else ""
        stop = "length" if any(step.form == "cut off" for step in steps) else "done"
        return Reply(said, tuple(calls), stop=stop, usage=usage)

    def fail_if_down(self, steps):
        world = self.process.world
        self.process.check_alive()
        if self.scenario.fallback and self.name == "first":
            has_given_up = steps >= (self.scenario.first_model_steps or math.inf)
            if has_given_up or world.first_model_down or world.blackout_due:
                raise UnavailableError(OUTAGE)
        elif world.blackout_due:
            world.blackout_due = False
            raise UnavailableError(OUTAGE)

    def usage(self, text, request):
        counted = int(len(text) * self.tokens_per_character) + 1
        counted = float(counted) if self.scenario.model_quirk == "float usage" else counted
        return Usage(1, counted, min(OUTPUT_TOKENS, request.max_tokens or OUTPUT_TOKENS))

    def next_steps(self, conversation, messages, replies):
        if repeats := self.repeats(conversation, messages, replies):
            return repeats
        asked = {ref_of(call.args) for reply in replies for call in _scripted(reply)}
        return next((batch for batch in self.scenario.scripts[conversation] if batch and batch[0].ref not in asked), ())

    def repeats(self, conversation, messages, replies):
        """Calls to make again. None is known to have taken effect, so no ref may ever take effect twice."""
        if conversation == ANSWERED:
            return []
        statuses = {message.call_id: message.status for message in messages if type(message) is ToolResult}
        calls = [call for message in messages if type(message) is Reply for call in _scripted(message)]
        if replies:
            tries = Counter(ref_of(call.args) for call in calls)
            failed = [call for call in _scripted(replies[-1]) if statuses.get(call.id) not in ("ok", "withheld")]
            steps = [self.scenario.steps[ref_of(call.args)] for call in failed]
            return [step for step in steps if tries[step.ref] <= step.retries]
        if not any(turn.ref == conversation and turn.follows_up for turn in self.scenario.turns):
            return []
        latest = {ref_of(call.args): statuses.get(call.id) for call in calls}
        steps = [self.scenario.steps[ref] for ref, status in latest.items() if status in ("uncertain", "cancelled")]
        return [step for step in steps if step.tool.startswith("write")]

    def answer(self, conversation, said):
        if step := self.scenario.steps.get(conversation):
            return '{"value": true}' if self.scenario.plans[step.tool].kind == "quarantine" else said
        typed = {"receipt": {"text": said}, "receipts": {"value": [{"text": said}]}}
        return json.dumps(typed[self.scenario.output]) if self.scenario.output in typed else said
