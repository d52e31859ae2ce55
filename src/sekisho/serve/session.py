"""What one user can do with an agent, whichever protocol they speak. Each step asks `Access` first."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from sekisho.agent import Agent
from sekisho.answers import AnyAnswer, Reject
from sekisho.errors import BusyError, SekishoError
from sekisho.journal import OpenQuestion, RunInfo
from sekisho.result import Result
from sekisho.run import calls, questions
from sekisho.run.lifecycle import OVER, is_cancelled_by_client
from sekisho.serve import uploads
from sekisho.serve.events import Event, RunView, Translator
from sekisho.serve.identity import EVERY_ROLE, Access, Identity, digest
from sekisho.serve.limits import Limits, Quota
from sekisho.serve.runners import Runner, was_stopped_by_shutdown
from sekisho.serve.wire import Refusal, busy, invalid, not_found, read_json, sse_event
from sekisho.transcript import Decision, Delta, Entry, File, Message, Pending, Reply, Started, ToolResult, User, Verdict

T = TypeVar("T")

MAX_THREAD_CHARS = 200
MAX_SEARCHED_QUESTIONS = 10_000
BUSY_WAITS = (0.05, 0.1, 0.25, 0.5, 1)  # Seconds.

log = logging.getLogger("sekisho")


class Cursor(NamedTuple):
    """Where a reader joins a run: it is sent the events after this position."""

    run_id: str
    thread: str
    after: int = 0


@dataclasses.dataclass
class Service:
    agent: Agent
    runner: Runner
    limits: Limits
    checks_answers: bool
    run_page: Callable[[Sequence[Entry]], str] | None


@dataclasses.dataclass
class Asked:
    """A question as the transcript has it, and where its answer stands if it has one."""

    verdict: Verdict
    decision: Decision | None = None
    answered_at: Cursor | None = None


class Session:
    def __init__(self, service: Service, access: Access, quota: Quota) -> None:
        self.service, self.access, self._quota = service, access, quota
        self.journal, self._runner = service.agent.journal, service.runner

    async def read(self, request: Request, shape: type[T]) -> T:
        return await read_json(request, shape, self.service.limits.body_bytes)

    def thread(self, name: str) -> str:
        if not (0 < len(name) <= MAX_THREAD_CHARS and name.isprintable()):
            raise invalid(f"A thread's id is 1 to {MAX_THREAD_CHARS} printable characters.")
        return self.access.thread(name)

    async def latest(self, thread: str) -> RunInfo | None:
        return next(iter(await self.journal.aruns(thread=thread, limit=1)), None)

    async def find(self, run_id: str, *, of_anyone: bool = False) -> RunInfo:
        """One of the user's own runs or, with `of_anyone`, one of their tenant's."""
        if await self.journal.thread_of(run_id):
            run = await self.journal.ainfo(run_id)
            if self.access.owns(run.thread) or (of_anyone and self.access.shares_tenant(run.thread, run.metadata)):
                return run
        raise not_found("run")

    async def rejoin(self, run: RunInfo) -> Cursor:
        await self._runner.resume_if_orphaned(run, self._if_owner(run))
        return Cursor(run.run_id, run.thread)

    async def was_sent(self, thread: str, key: str, prompt: str) -> bool:
        return bool(await self.journal.thread_of(digest(thread, key, prompt)))

    async def send(
        self, thread: str, key: str, prompt: str, files: Sequence[File] = (), history: Sequence[Message] = ()
    ) -> Cursor:
        """Start a run. The same key and prompt give the same run again, resumed if it failed or was cancelled."""
        if not (prompt.strip() or files):
            raise invalid("The message is empty.")
        uploads.check(files, self.service.agent._lifecycle.config)
        run_id, user = digest(thread, key, prompt), self.access.user

        async def attempt() -> Cursor:
            options: dict[str, Any] = {"thread": thread, "run_id": run_id, "files": files, "state": user.state}
            if latest := await self.latest(thread):
                if await self.was_sent(thread, key, prompt):
                    return await self.resume(await self.journal.ainfo(run_id))
                await self._check_is_free(latest)
            elif history:
                options["history"] = history
            async with self._run_slot():
                await self._runner.start(user, prompt, self.access.metadata, **options)
            return Cursor(run_id, thread)

        return await _retry_while_busy(attempt)

    async def resume(self, run: RunInfo) -> Cursor:
        if run.status not in ("failed", "cancelled"):
            return await self.rejoin(run)
        async with self._run_slot():
            with contextlib.suppress(BusyError):  # Another request has just done it.
                await self._runner.resume(run, None, self.access.user)
        return Cursor(run.run_id, run.thread)

    async def cancel(self, run: RunInfo) -> None:
        if run.status in OVER:
            return
        if any(each.kind == "uncertain" for each in await self._blocking(run)):
            raise _waiting()
        await self._runner.cancel(run.run_id)
        with contextlib.suppress(BusyError):  # It has been resumed already.
            await self._withdraw_questions(run)

    async def answer(self, thread: str, ids: Collection[str], interpret: Callable[[Verdict], AnyAnswer]) -> Cursor:
        """Answer questions of a thread in the user's tenant. Sending the same answers again changes nothing."""
        return await _retry_while_busy(lambda: self._answer(thread, ids, interpret))

    async def inbox(self, limit: int) -> list[OpenQuestion]:
        """The open questions that the user can answer, oldest first."""
        access, user, ask = self.access, self.access.user, self.journal.aquestions
        found = await ask("", access.metadata, limit=limit)
        if user.operator or EVERY_ROLE in user.roles:
            found += await ask(None, access.tenant_metadata, limit=MAX_SEARCHED_QUESTIONS)
        if user.roles:
            found += await ask(list(user.roles), access.tenant_metadata, limit=limit)
        theirs = {
            each.pending.id: each
            for each in found
            if access.shares_tenant(each.thread, each.metadata) and access.may_answer(each.pending, each.thread)
        }
        return sorted(theirs.values(), key=lambda each: each.asked)[:limit]

    def view(self, run_id: str, thread: str) -> RunView:
        return RunView(self.access, run_id, thread, self.service.checks_answers)

    async def follow(self, cursor: Cursor) -> AsyncGenerator[tuple[int, list[Event]], None]:
        """The events of each position in one of the user's own runs. The last is always an `End`."""
        view, result, position = self.view(cursor.run_id, cursor.thread), None, cursor.after
        try:
            async for position, event in self.service.agent.follow(cursor.run_id):  # The view needs it from the start.
                if isinstance(event, Result):
                    result = event
                    continue
                is_new = position >= cursor.after if isinstance(event, Delta) else position > cursor.after
                if (events := view.see(position, event)) and is_new:
                    yield position, events
        except SekishoError:  # The run failed or was cancelled, as its last entry has told the view.
            pass
        except Exception:
            log.exception("Run %s could not be followed.", cursor.run_id)
        yield position, [view.end(result)]

    async def translated(self, cursor: Cursor, translator: Translator) -> AsyncGenerator[bytes, None]:
        yield b"".join(map(sse_event, translator.begin()))
        async for _, events in self.follow(cursor):
            yield b"".join([sse_event(chunk) for event in events for chunk in translator.translate(event)])

    async def _answer(self, thread: str, ids: Collection[str], interpret: Callable[[Verdict], AnyAnswer]) -> Cursor:
        still_open = {each.pending.id for each in await self._open_questions(thread)}
        if not (latest := await self.latest(thread)):
            raise not_found("question")
        asked, end = _find_questions(await self.journal.atranscript(thread=thread), thread, ids)
        for question_id in ids:
            self._check_may_answer(asked.get(question_id), thread)
        with _as_invalid_answer():
            given = {key: dataclasses.replace(interpret(asked[key].verdict), by=self.access.user.name) for key in ids}
            new_answers = {
                key: answer for key, answer in given.items() if _is_new_answer(asked[key], answer, key in still_open)
            }
        if not new_answers:
            await self.rejoin(latest)
            return next((each.answered_at for each in asked.values() if each.answered_at), end)
        owner = self._if_owner(latest)
        async with self._run_slot() if owner else contextlib.nullcontext():
            with _as_invalid_answer():
                run_id = await self._runner.resume(latest, new_answers, owner)
        return end if run_id == end.run_id else Cursor(run_id, thread)

    async def _withdraw_questions(self, run: RunInfo) -> None:
        """Nobody should approve a call of a cancelled run. If the run is resumed, its rules ask anew."""
        async with self.service.agent._lifecycle.hold(run.run_id) as scope:
            for state in scope.ledger.open.values() if is_cancelled_by_client(scope) else ():
                if state.phase in ("held", "asking"):
                    questions.ask(scope.run, state.call, state.parent, [])

    def _check_may_answer(self, asked: Asked | None, thread: str) -> None:
        if asked and self.access.may_answer(asked.verdict, thread):
            return
        if not self.access.owns(thread):
            raise not_found("run")  # As if the run were not there, which is what a stranger is told.
        raise Refusal(403, "forbidden", "This question is for someone else.") if asked else not_found("question")

    async def _check_is_free(self, latest: RunInfo) -> None:
        """A new prompt would end the last run, so it is refused while that is unfinished or waits for others."""
        if latest.status == "unfinished" or await was_stopped_by_shutdown(self.journal, latest):
            await self.rejoin(latest)
            raise busy()
        if any(each.kind == "uncertain" or each.role for each in await self._blocking(latest)):
            raise _waiting()

    async def _blocking(self, run: RunInfo) -> list[Pending]:
        """The open questions that a run has stopped at, as against those that were left open."""
        if run.status not in ("paused", "cancelled", "failed"):
            return []
        entries = await self.journal.atranscript(run.run_id)
        left_open = {each.call_id for each in entries if type(each) is ToolResult and each.status == "waiting"}
        still_open = (each.pending for each in await self._open_questions(run.thread))
        return [pending for pending in still_open if pending.call.id not in left_open]

    async def _open_questions(self, thread: str) -> list[OpenQuestion]:
        return await self.journal.aquestions(thread=thread, limit=MAX_SEARCHED_QUESTIONS)

    def _if_owner(self, run: RunInfo) -> Identity | None:
        return self.access.user if self.access.owns(run.thread) else None

    def _run_slot(self) -> AbstractAsyncContextManager[None]:
        async def count() -> int:
            most = self.service.limits.runs
            return len(await self.journal.aruns(status="unfinished", metadata=self.access.metadata, limit=most))

        return self._quota.run(count)


async def _retry_while_busy(attempt: Callable[[], Awaitable[Cursor]]) -> Cursor:
    """A thread's lock is often held just for a moment: by a run that is ending, or by the same request sent twice."""
    for seconds in BUSY_WAITS:
        with contextlib.suppress(BusyError):
            return await attempt()
        await asyncio.sleep(seconds)
    return await attempt()


def _find_questions(entries: Sequence[Entry], thread: str, ids: Collection[str]) -> tuple[dict[str, Asked], Cursor]:
    """The questions with these ids, and a cursor at the end of the thread."""
    asked: dict[str, Asked] = {}
    just_answered: list[Asked] = []
    run_id, position = "", 0
    for entry in entries:
        match entry:
            case Started(parent=""):
                run_id, position = entry.run_id, 0
            case Verdict() if entry.id and entry.id in ids:
                asked[entry.id] = Asked(entry)
            case Decision() if each := asked.get(entry.question):
                each.decision, each.answered_at = entry, Cursor(run_id, thread, position)
                just_answered.append(each)
            case User(from_runtime=True):  # The answers were to questions left open, and this run acts on them.
                for each in just_answered:
                    each.answered_at = Cursor(run_id, thread)
            case User() | Reply():
                just_answered.clear()
        position += 1
    return asked, Cursor(run_id, thread, position)


def _is_new_answer(asked: Asked, answer: AnyAnswer, is_open: bool) -> bool:
    """This is decided without the thread's lock, so that a repeat is no error while the first answer is acted on."""
    verdict, first = asked.verdict, asked.decision
    assert verdict.call
    new = questions.decision_for(calls.Question(verdict.id, verdict.call, verdict), answer)
    if first and (first.answer, first.args, first.value) != (new.answer, new.args, new.value):
        raise Refusal(409, "answered", "This question has already been given a different answer.")
    if not (first or is_open or isinstance(answer, Reject)):
        raise Refusal(409, "closed", "This question has expired or was withdrawn, so it cannot be answered.")
    return is_open and not first


def _waiting() -> Refusal:
    return Refusal(409, "waiting", "This conversation is waiting for a person's answer. Wait, or begin another.")


@contextlib.contextmanager
def _as_invalid_answer() -> Iterator[None]:
    """A plain `SekishoError` says why an answer does not fit, which its sender may see. Subclasses stay private."""
    try:
        yield
    except SekishoError as error:
        if type(error) is SekishoError:
            raise Refusal(422, "invalid_answer", str(error)) from None
        raise
