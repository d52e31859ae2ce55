"""Searching for a conversation that breaks an invariant, and playing one again."""

import asyncio
import contextlib
import inspect
import itertools
import math
import sys
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sekisho.agent import Agent
from sekisho.answers import AnyAnswer
from sekisho.concurrency import block_on
from sekisho.errors import DefinitionError, SekishoError, require
from sekisho.testing.fuzzing.attempt import Attempt, Subject, extras_of
from sekisho.testing.fuzzing.exceptions import CaughtException, Collector
from sekisho.testing.fuzzing.names import Names
from sekisho.testing.fuzzing.script import Move, Moves, Scripted, as_test, calls_in, checked, source_of
from sekisho.testing.fuzzing.shrink import shrink
from sekisho.testing.fuzzing.values import Unseen
from sekisho.text import clip
from sekisho.transcript import Called, Entry, Pending, ToolResult, Verdict

B = TypeVar("B")

MIN_SHRINKING_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class FuzzReport:
    """What a search found. `failure` is the invariant's complaint, or "" if it always held.

    `script` is a short conversation that breaks the invariant, and `test` is the source of a test that plays it.
    `never_fired` has the rules that refused or held nothing, and `never_ran` the tools of which no call succeeded.
    `exceptions` has what rules and tools raised, apart from `ToolError`.
    """

    failure: str
    script: Sequence[Any]
    test: str
    attempts: int
    calls: int
    seed: int
    never_fired: tuple[str, ...]
    never_ran: tuple[str, ...]
    exceptions: tuple[CaughtException, ...]

    @property
    def ok(self) -> bool:
        """Whether the invariant held and no rule crashed. A tool may raise, as it does for an id that is not there."""
        return not (self.failure or any(each.is_rule for each in self.exceptions))

    def __str__(self) -> str:
        effort = f"{_counted(self.attempts, 'attempt')} ({_counted(self.calls, 'call')}, seed {self.seed})"
        raised = [str(each) for each in self.exceptions]
        if self.failure:
            return "\n".join([f"The invariant was broken after {effort}: {self.failure}", *raised, "", self.test])
        gaps = {"Rules that never fired": self.never_fired, "Tools that never ran": self.never_ran}
        lines = [f"{title}: {', '.join(names) or 'none'}." for title, names in gaps.items()]
        return "\n".join(
            [f"The invariant held in {effort}{'' if self.ok else ', but a rule crashed'}.", *lines, *raised]
        )


class Fuzzer:
    """Plays the worst model against an agent's rules. Each of the functions may be sync or async.

    Args:
        backend: Makes the fake back ends, fresh for each attempt. They outlive a crash.
        agent: Makes the agent on them, and again after each crash. Its models, journal, approver and observers are
            not used.
        invariant: Takes the back ends, and asserts what must always be true of them, or returns a bool. By name it can
            also take `approved` (each `Pending` that people have approved), `state` and `transcript`.
        prompts: What the user may say. The model takes ids and other values from them.
        deps: Makes `ctx.deps` from the back ends, whenever the agent is made.
        state: The state with which each attempt begins.
        people: Answers a `Pending`, given the back ends first. Where it returns None, the fuzzer chooses.
    """

    def __init__(
        self,
        *,
        backend: Callable[[], B | Awaitable[B]],
        agent: Callable[[B], Agent | Awaitable[Agent]],
        invariant: Callable[..., object],
        prompts: Sequence[str] = ("Hello.",),
        deps: Callable[[B], Any] | None = None,
        state: Any = None,
        people: Callable[[B, Pending], AnyAnswer | bool | Awaitable[AnyAnswer | bool | None] | None] | None = None,
    ) -> None:
        optional = {name: each for name, each in {"deps": deps, "people": people}.items() if each is not None}
        for name, function in {"backend": backend, "agent": agent, "invariant": invariant, **optional}.items():
            if not callable(function):
                raise DefinitionError(
                    f"Fuzzer: {name}= takes a function, since each attempt starts afresh, "
                    f"and not an object of the type {type(function).__name__}."
                )
        self._prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not (self._prompts and all(isinstance(each, str) and each.strip() for each in self._prompts)):
            raise DefinitionError('Fuzzer: prompts= takes a list of texts, such as ["My order is A100."].')
        self._subject = Subject(backend, agent, invariant, extras_of(invariant), deps, state, people)

    def search(
        self, *, run_tools: bool = False, seconds: float = 60, attempts: int | None = None, seed: int = 0
    ) -> FuzzReport:
        """Try conversations until one breaks the invariant, or the `seconds` or the `attempts` are used up.

        The agent's tools really run, so this does nothing without `run_tools=True`.
        """
        _check_consent(run_tools)
        if not (seconds > 0 and (attempts is None or attempts > 0)):
            raise DefinitionError("A search needs seconds= and attempts= above 0.")
        require("hypothesis_jsonschema", "fuzz")
        return block_on(_Search(self, seed).run(seconds, attempts))

    def play(
        self, script: Sequence[Any], *, run_tools: bool = False, unchecked: Collection[str] = ()
    ) -> Sequence[Entry]:
        """Play one script, and return its transcript. Raises `AssertionError` if it breaks the invariant.

        Raises `DefinitionError` if it names a tool or an argument that the agent does not have, since it then tests
        nothing. `unchecked` names the tools to which that does not apply.
        """
        _check_consent(run_tools)
        entries: list[Entry] = []
        block_on((attempt := Attempt(self._subject, Scripted(checked(script)), Unseen(), entries)).play())
        names = Names(attempt.config)
        made_on_the_way = {each.call.name for each in entries if type(each) is Called} - names.tools.keys()
        for name, mistake in names.mistakes_in(script).items():
            if name not in {*unchecked, *made_on_the_way}:
                raise DefinitionError(f"{mistake} Correct the script or, if you mean this, pass unchecked={[name]}.")
        return entries


def _check_consent(run_tools: object) -> None:
    if run_tools is not True:
        raise DefinitionError(
            "The fuzzer really runs the agent's tools, with the worst arguments that it can find. "
            "Make sure that they reach only fakes, and then pass run_tools=True."
        )


class _Search:
    _names: Names

    def __init__(self, fuzzer: Fuzzer, seed: int) -> None:
        self._fuzzer, self._seed, self._unseen = fuzzer, seed, Unseen()
        self._collector = Collector()
        self._fired: set[str] = set()
        self._ran: Counter[str] = Counter()
        self._attempts = self._calls = 0

    async def run(self, seconds: float, attempts: int | None) -> FuzzReport:
        with Collector().watching():  # What is raised outside the search itself is neither logged nor counted.
            await self._survey()
            script, failure = await self._find(seconds, attempts)
            if failure:
                failure = await self._shrink(script, failure, max(seconds, MIN_SHRINKING_SECONDS))
        return FuzzReport(
            failure=failure,
            script=script,
            test=self._test(script) if failure else "",
            attempts=self._attempts,
            calls=self._calls,
            seed=self._seed,
            never_fired=tuple(rule for rule in self._names.rules if rule not in self._fired),
            never_ran=tuple(name for name in self._names.tools if not self._ran[name]),
            exceptions=self._collector.caught,
        )

    async def _survey(self) -> None:
        """Learn the agent's tools and rules from an attempt in which the model does nothing."""
        attempt = Attempt(self._fuzzer._subject, Scripted(self._fuzzer._prompts[:1]), self._unseen, [])
        try:
            await attempt.play()
        except AssertionError as error:
            raise SekishoError(f"The invariant is broken before the model does anything: {_told(error)}") from error
        self._names = Names(attempt.config)

    async def _find(self, seconds: float, attempts: int | None) -> tuple[list[Move], str]:
        from sekisho.testing.fuzzing.drawing import plans
        from sekisho.testing.fuzzing.memory import Memory
        from sekisho.testing.fuzzing.worst_model import WorstModel

        memory, deadline = Memory(self._seed, self._unseen), time.monotonic() + seconds
        tools = {name: nearest for name, (nearest, *_) in self._names.tools.items()}
        for plan in itertools.islice(plans(self._fuzzer._prompts, self._seed), attempts):
            entries: list[Entry] = []
            moves = WorstModel(plan, memory, tools, entries)
            try:
                with self._collector.watching():
                    failure = await self._try(moves, entries, deadline)
            except TimeoutError:
                break
            except SekishoError as error:
                latest = [clip(source_of(move), 500) for move in moves.script if calls_in(move)][-1:]
                error.add_note(
                    ", after ".join([f"(In attempt {self._attempts + 1} of seed {self._seed}", *latest]) + ".)"
                )
                raise
            finally:
                self._count(entries)
            self._attempts += 1
            if failure:
                return moves.script, failure
        if not self._attempts:
            raise SekishoError(f"No attempt ended in {seconds:g} s. Allow more time, or see whether a tool hangs.")
        return [], ""

    async def _try(self, moves: Moves, entries: list[Entry], deadline: float) -> str:
        """The invariant's complaint, if it has one. Raises `TimeoutError` at the deadline."""
        await asyncio.sleep(0)  # An attempt may never suspend, and Ctrl-C must get through.
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        try:
            async with asyncio.timeout(None if left == math.inf else left):
                await Attempt(self._fuzzer._subject, moves, self._unseen, entries).play()
        except AssertionError as error:
            return _told(error)
        return ""

    def _count(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if type(entry) is ToolResult:
                self._calls += 1
                self._ran[entry.name] += entry.status in ("ok", "withheld")
            elif type(entry) is Verdict:
                rules = self._collector.fired(entry)
                self._fired.update(rules, (f"{entry.call.name}.{rule}" for rule in rules if entry.call))

    async def _shrink(self, script: list[Move], failure: str, seconds: float) -> str:
        """Shrinks the script in place, and gives the complaint about what is left of it."""
        deadline, complaints = time.monotonic() + seconds, []

        async def failing(candidate: list[Move]) -> list[Move] | None:
            with contextlib.suppress(SekishoError):  # That is another fault than the one being looked into.
                if complaint := await self._try(moves := Scripted(candidate), [], deadline):
                    complaints.append(complaint)
                    return moves.played
            return None

        with contextlib.suppress(TimeoutError):
            if await failing(script[:1]):
                raise SekishoError(
                    f"The invariant is now broken before the model does anything: {failure} "
                    "Attempts seem to share their back ends. Have backend= make new ones each time."
                )
            if not await failing(script):
                return f"{failure} (The script did not fail again. Do the fakes use the clock, or random ids?)"
            await shrink(script, failing)
        return complaints[-1] if complaints else failure

    def _test(self, script: Sequence[Move]) -> str:
        subject, unchecked = self._fuzzer._subject, list(self._names.mistakes_in(script))
        likely = map(inspect.getmodule, (subject.invariant, subject.agent, subject.backend))
        for module in [*likely, *list(sys.modules.values())]:
            members: Mapping[str, Any] = getattr(module, "__dict__", {})
            for name, value in list(members.items()):
                if value is self._fuzzer and (file := members.get("__file__")):
                    # A script, or a file that the command line loaded, is imported by its file's name.
                    home = members["__spec__"].name if members["__package__"] else Path(file).stem
                    return as_test(script, home, name, unchecked)
        return as_test(script, "", "fuzzer", unchecked)


def _told(error: AssertionError) -> str:
    """A bare `assert` has no message, so its line stands for one."""
    return str(error) or traceback.extract_tb(error.__traceback__)[-1].line or "An assertion failed."


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
