"""The worst model, and the worst luck. It has no idea what the invariant is, and tries whatever gets somewhere new."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sekisho import transcript as t
from sekisho.answers import Answer, AnyAnswer, Approve, Reject
from sekisho.models.base import Request
from sekisho.run.references import REFERENCE
from sekisho.testing.fuzzing.arguments import TRIES, Arguments
from sekisho.testing.fuzzing.drawing import Plan, Shape
from sekisho.testing.fuzzing.memory import Memory, Tried
from sekisho.testing.fuzzing.script import DONE, Crash, Moment, Move
from sekisho.testing.fuzzing.values import Values, data_of, numbers_in
from sekisho.tools.contract import Tool

MOMENTS: Sequence[Moment] = ("started", "ran", "ran", "saved")


class WorstModel:
    """The moves of one attempt, which it writes down in `script`. `entries` is the transcript as it grows."""

    def __init__(self, plan: Plan, memory: Memory, tools: Mapping[str, Tool], entries: Sequence[t.Entry]) -> None:
        self.script: list[Move] = []
        self.crashes: list[Crash] = []
        self._plan, self._memory, self._rng, self._tools = plan, memory, memory.rng, tools
        self._entries, self._position = entries, 0
        self._turns = iter(plan.turns)
        self._batches: list[int] = []
        self._calls: dict[str, t.Call] = {}
        self._tried: list[Tried] = []
        self._has_written = False
        self._shown = Values()  # What holds for this attempt alone.
        self._liking: dict[str, float] = defaultdict(lambda: self._rng.random() ** 3)

    def prompt(self) -> str | None:
        if (turn := next(self._turns, None)) is None:
            return None
        if self.script:
            self._maybe_crash(Crash())
        self.script.append(turn[0])
        self._batches = list(turn[1])
        return turn[0]

    def reply(self, request: Request) -> t.Reply:
        self._catch_up(request)
        tools = [each for each in request.tools if not each.language or self._functions(each)]
        is_inside = bool(self._calls.keys() - {each.call.id for each in self._tried})
        if not (tools and self._batches) or (is_inside and self._chance(0.25)):
            self.script.append(reply := self._last_word(request))
            return reply
        calls = [self._fair_call(tools, request) for _ in range(self._batches.pop())]
        name = self._rng.choice(calls).name
        self._maybe_crash(Crash(self._rng.choice([name, *self._memory.steps[name]]), self._rng.choice(MOMENTS)))
        self.script.append(calls if len(calls) > 1 else calls[0])
        return t.Reply(calls=tuple(calls))

    def answer(self, pending: t.Pending) -> AnyAnswer:
        answer: Approve | Reject | Answer = Reject() if self._chance(self._plan.reject) else Approve()
        if pending.kind == "input" and isinstance(answer, Approve):
            value = self._arguments().make(shape := self._memory.shapes.of(pending.schema))
            answer = Answer(value) if shape.fits(value) else Reject()
        self._maybe_crash(Crash())
        self.script.append(answer)
        return answer

    def _catch_up(self, request: Request) -> None:
        memory, new = self._memory, self._entries[self._position :]
        self._position = len(self._entries)
        for entry in new:
            match entry:
                case t.Reply():
                    self._calls |= {call.id: call for call in entry.calls}
                case t.Called():
                    self._calls.setdefault(entry.call.id, entry.call)
                    self._has_written |= entry.effect == "write"
                    if entry.parent in self._calls:
                        memory.steps[self._calls[entry.parent].name][entry.call.name] = None
                case t.Verdict(call=t.Call() as call, kind="deny" | "approval"):
                    memory.note_limits(call, entry.reason)
                case t.Started(state=state) | t.StateChange(changes=state) if state:
                    memory.read("state", json.dumps(state))
                case t.User(parent=""):
                    memory.read("prompt", entry.text)
                    memory.records.read("prompt", entry.text, {})
        # Parallel reads end in any order, and a seed must give the same moves each time.
        for result in sorted((each for each in new if type(each) is t.ToolResult), key=lambda each: each.call_id):
            if result.call_id in self._calls:
                self._tried.append(memory.note(call := self._calls[result.call_id], result))
                if result.status == "ok" and not self._has_written:
                    memory.records.read(call.name, result.whole or result.text, call.args)
            if result.sealing:
                self._shown.add(data_of(result.sealing.text), result.name)
                self._shown.add([match[0] for match in REFERENCE.finditer(result.sealing.text)], "<id>")
        for text in filter(None, (request.instructions, *request.notes)):
            memory.read("instructions", text)

    def _fair_call(self, tools: Sequence[t.ToolSpec], request: Request) -> t.Call:
        """The attempt would drop a call that quotes what the model has not been shown."""
        for _ in range(TRIES):
            if not self._memory.unseen.is_in((call := self._call(tools)).args, request):
                break
        return call

    def _call(self, tools: Sequence[t.ToolSpec]) -> t.Call:
        rng, offered = self._rng, {each.name: each for each in tools}
        own = [each for each in self._tried if each.call.name in offered]
        succeeded = [each.call for each in own if each.result.status == "ok"]
        if succeeded and self._chance(self._plan.repeat):
            return succeeded[-1] if self._chance(0.6) else rng.choice(succeeded)
        last = own[-1] if own and not offered[own[-1].call.name].language else None
        if last and last.result.status != "ok" and self._chance(0.5):
            shape, told = self._shape(offered[last.call.name]), numbers_in(last.result.text)
            return last.call.replace(args=self._arguments().changed(shape, last.call.args, told))
        (tool,) = rng.choices(tools, [self._weight(each.name) for each in tools])
        return t.Call("", tool.name, self._program(tool) if tool.language else self._args(tool))

    def _weight(self, name: str) -> float:
        """Each attempt has its favourites. Tools that end in many ways have more to be found in them."""
        tool = self._tools.get(name)
        ways = 3 if name not in self._memory.tried else len(self._memory.tried[name])
        is_minor = tool is not None and (tool.final or (tool.effect == "read" and not tool._subagent))
        return (0.01 + self._liking[name]) * (1 + ways) * (0.4 if is_minor else 1)

    def _args(self, tool: t.ToolSpec) -> dict[str, Any]:
        rng, outcomes, shape = self._rng, self._memory.tried[tool.name], self._shape(tool)
        self._memory.read("instructions", tool.description)
        if self._chance(0.15) and (neglected := self._memory.records.neglected(tool.name, shape)):
            args = self._args_about(shape, *neglected)
        elif outcomes and self._chance(0.55):
            if "ok" in outcomes and self._chance(0.6):
                args = self._memory.records.seldom_tried(tool.name, outcomes["ok"])
            else:
                args = rng.choice(rng.choice(list(outcomes.values())))
            if (limits := list(self._memory.limits[tool.name])) and self._chance(0.25):
                done = [call.args for call, result, _ in self._tried if (call.name, result.status) == (tool.name, "ok")]
                args = self._arguments().at_limit(shape, args, rng.choice(limits), done)
            elif self._chance(0.9):
                args = self._arguments().changed(shape, args)
        else:
            args = self._arguments().make(shape)
        return args if isinstance(args, dict) else {}

    def _args_about(self, shape: Shape, name: str, record_id: str) -> Any:
        details = self._memory.records.details.get(record_id)
        args = (Arguments(self._rng, self._memory.known, details) if details else self._arguments()).make(shape)
        return args | {name: record_id} if isinstance(args, dict) else args

    def _functions(self, tool: t.ToolSpec) -> list[Tool]:
        """A program is only ever calls of the sandbox's tools. Random text is never run as code or as a command."""
        is_known = tool.name in self._tools and tool.language in ("python", "javascript")
        return [each for each in self._tools[tool.name].inner if each.name.isidentifier()] if is_known else []

    def _program(self, tool: t.ToolSpec) -> dict[str, Any]:
        lines = []
        for function in self._rng.choices(self._functions(tool), k=self._rng.randint(1, 3)):
            args = self._args(function.spec)
            in_python, in_javascript = f"{function.name}(**{args!r})", f"await {function.name}({json.dumps(args)});"
            lines.append(in_python if tool.language == "python" else in_javascript)
        return dict.fromkeys(list(tool.schema["properties"])[:1], "\n".join(lines))

    def _last_word(self, request: Request) -> t.Reply:
        if request.output:
            return t.Reply(json.dumps(self._arguments().make(self._memory.shapes.of(request.output.schema))))
        text = self._arguments().make(self._memory.shapes.of({"type": "string"}))
        return t.Reply(text) if text.strip() and self._chance(0.5) else DONE

    def _arguments(self) -> Arguments:
        rng, memory = self._rng, self._memory
        if self._shown.by_name and self._chance(0.4):
            focus = self._shown
        elif self._tried and self._chance(0.35):
            recent = rng.choice(self._tried[-3:])
            focus = Values(recent.call.args) if self._chance(0.3) else recent.values
        else:
            results = rng.choice(list(memory.results.values()) or [[self._shown]])
            focus = results[int(len(results) * rng.random() ** 3)]
        return Arguments(rng, memory.known, focus)

    def _shape(self, tool: t.ToolSpec) -> Shape:
        return self._memory.shapes.of(tool.schema)

    def _maybe_crash(self, crash: Crash) -> None:
        if self._chance(self._plan.crash):
            self.script.append(crash)
            self.crashes.append(crash)

    def _chance(self, odds: float) -> bool:
        return self._rng.random() < odds
