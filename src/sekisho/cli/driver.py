"""Driving runs from a terminal: following their events, and asking a person whatever they pause on."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from sekisho import Agent, Answer, Approve, File, Reject, Result, SekishoError, TookEffect
from sekisho.cli import outputs, provider_keys
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.answers import AnyAnswer, login_name
from sekisho.cli.checkpoints import Checkpoints, WorkingTimes
from sekisho.cli.failure import UsageError
from sekisho.cli.keyboard import Keyboard
from sekisho.cli.live import LiveView
from sekisho.cli.questions import Question, Questions
from sekisho.cli.review import Reviewer
from sekisho.cli.screen import Screen
from sekisho.cli.standing import StandingAnswers
from sekisho.cli.text import one_line
from sekisho.models import Local
from sekisho.toolkit import Workspace
from sekisho.transcript import Delta, Entry, Printed, Resumed, Started, ToolResult

GO_ON = "Go on from where you stopped."


class RunDriver:
    """One event loop for all of a command's runs, so that connections last. Ctrl-C cancels just the run under way.

    The files that a run's tools return are saved in `out` however it ends.
    """

    def __init__(self, spec: AgentSpec, screen: Screen, view: LiveView | None, out: Path | None, by: str = "") -> None:
        self.screen, self.reviewer = screen, reviewer_for(spec, screen, by or login_name())
        self.keyboard: Keyboard | None = None
        self.saved: list[Path] = []
        self.run_id = ""  # Of the latest run that began.
        self._view, self._out = view, out
        self._spec: AgentSpec | None = None  # Saved again if an answer begins a new run.
        self._events_seen = 0
        self._working: WorkingTimes | None = None
        self._files: list[File] = []
        self._loop = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.close()

    def start(self, agent: Agent, spec: AgentSpec, prompt: str, **options: Any) -> Result[Any]:
        run_id = new_name()
        if agent.journal.durable:
            spec.save(run_id)
        with self._driving(agent, spec):
            events = agent.stream(prompt, run_id=run_id, printed=True, **options)
            result = self._loop.run(_until_ctrl_c(self._follow(run_id, events)))
            return self._ask_until_settled(agent, result)

    def resume(self, agent: Agent, spec: AgentSpec, run_id: str, answers: Mapping[str, AnyAnswer]) -> Result[Any]:
        """Given no answers, it also asks the questions that a finished run left open."""
        if self._view:
            self._view.progress.catch_up(agent.journal.transcript(run_id))
        with self._driving(agent, spec):
            return self._ask_until_settled(agent, self._resume(agent, run_id, answers), deferred_too=not answers)

    @contextlib.contextmanager
    def _driving(self, agent: Agent, spec: AgentSpec) -> Iterator[None]:
        if self._view:
            self._view.model_is_embedded = isinstance(agent.model, Local)
            # A model's first use draws the progress of its download.
            self._view.is_suspended = self._view.model_is_embedded and agent.model.context_window is None
        if spec.model == "local" and agent.model.context_window is None:
            self._mention_hosted_model()
        self._spec = spec if agent.journal.durable else None
        try:
            with contextlib.ExitStack() as turn:
                if spec.coder is not None:
                    with self.screen.waiting("Taking a checkpoint"):
                        self._working = turn.enter_context(Checkpoints(Path(spec.folder)).around_turn())
                yield
        finally:
            files, self._files = self._files, []
            self.saved = outputs.save(files, self._out, self.screen) if self._out else []

    def _mention_hosted_model(self) -> None:
        if found := provider_keys.first_set():
            key, model = found
            remedy = f"{key} is set: to use that instead, press Ctrl-C and give --model {model}"
            self.screen.line((f"The local model is a 6.2 GB download. {remedy}", "yellow"))

    def _ask_until_settled(self, agent: Agent, result: Result[Any], *, deferred_too: bool = False) -> Result[Any]:
        """Ask and resume in turn, until the run has no question or the person leaves one for later."""
        answers: dict[str, AnyAnswer] = {}
        keep_asking = self.reviewer.is_interactive
        while keep_asking:
            keep_asking = self._ask(
                [each for each in pending_in(result) if deferred_too or not each.is_deferred], answers
            )
            if not answers:
                break
            try:
                result, answers, deferred_too = self._resume(agent, result.run_id, answers), {}, False
            except UsageError as error:  # No answer was taken. Ask again for those whose value may be at fault.
                if not any(map(_carries_value, answers.values())):
                    raise
                self.screen.line((one_line(str(error)), "red"))
                answers, keep_asking = {key: each for key, each in answers.items() if not _carries_value(each)}, True
        return result

    def _resume(self, agent: Agent, run_id: str, answers: Mapping[str, AnyAnswer]) -> Result[Any]:
        seen = self._events_seen
        try:
            events = agent.stream_resume(run_id, answers, printed=True)
            return self._loop.run(_until_ctrl_c(self._follow(run_id, events)))
        except SekishoError as error:
            if answers and type(error) is SekishoError and self._events_seen == seen:
                raise UsageError(str(error)) from None
            raise

    async def _follow(self, run_id: str, events: AsyncIterator[Entry | Delta | Printed | Result[Any]]) -> Result[Any]:
        # Stdout is for the answer, whatever the agent's own tools print.
        listening = self.keyboard.listening() if self.keyboard else contextlib.nullcontext()
        with contextlib.redirect_stdout(sys.stderr), listening:
            try:
                async with contextlib.aclosing(events):  # type: ignore[type-var]
                    while not isinstance(event := await anext(events), Result):
                        self._events_seen += 1
                        if self._working:
                            self._working.note(event)
                        if isinstance(event, Started | Resumed) and not event.parent:
                            self._note_start(run_id, event)
                        elif isinstance(event, ToolResult):
                            self._files += event.files
                        if self._view:
                            self._view.show(event)
                    return event
            finally:
                if self._view:
                    self._view.stop()

    def _note_start(self, run_id: str, entry: Started | Resumed) -> None:
        """The answer to a question that was left open begins a new run."""
        self.run_id = entry.run_id if isinstance(entry, Started) else run_id
        if self._spec and self.run_id != run_id:
            self._spec.save(self.run_id)

    def _ask(self, questions: Sequence[Question], answers: dict[str, AnyAnswer]) -> bool:
        """Add to the answers. False if the person stops at a question, to leave it for later."""
        settled: set[str] = set()  # Calls that were rejected or changed, so their other roles are not asked now.
        for question in questions:
            if question.call.id in settled:
                continue
            if not (answer := answers.get(question.id) or self.reviewer.standing_answer(question)):
                if not (answer := self.reviewer.ask(question)):
                    return False
                if self._view:
                    self._view.progress.reviewed.add(question.call.id)
            answers[question.id] = answer
            if isinstance(answer, Reject) or _carries_value(answer):
                settled.add(question.call.id)
        return True


async def _until_ctrl_c(following: Awaitable[Result[Any]]) -> Result[Any]:
    """Only Ctrl-C cancels this. The run is told so, and then interrupts its program rather than killing it."""
    task = asyncio.ensure_future(following)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel(KeyboardInterrupt)
        return await task


def _carries_value(answer: AnyAnswer) -> bool:
    match answer:
        case Approve(args=value) | TookEffect(value):
            return value is not None
    return isinstance(answer, Answer)


def pending_in(result: Result[Any]) -> list[Question]:
    return Questions(result.transcript).open if result.pending else []


def new_name() -> str:
    """For a run or a thread. It is short enough to type, and never looks like an option."""
    return secrets.token_hex(6)


def reviewer_for(spec: AgentSpec | None, screen: Screen, by: str = "") -> Reviewer:
    if spec is None or spec.agent:
        return Reviewer(screen, by)
    if spec.coder is None or not Path(spec.folder).is_dir():
        return Reviewer(screen, by, standing=StandingAnswers())
    return Reviewer(screen, by, Workspace(spec.folder).diff, StandingAnswers(spec.coder.get("allow", ())))
