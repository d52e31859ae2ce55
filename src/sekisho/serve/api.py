"""The JSON API: list, start, follow, answer and cancel. The page uses nothing else."""

import itertools
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sekisho.answers import Answer, AnyAnswer, Approve, Reject, RunAgain, TookEffect
from sekisho.concurrency import in_thread
from sekisho.journal import RunInfo
from sekisho.run.waiting import ANSWERED
from sekisho.serve.events import End, Text, question_for
from sekisho.serve.runners import was_stopped_by_shutdown
from sekisho.serve.session import MAX_SEARCHED_QUESTIONS, Cursor, Session
from sekisho.serve.uploads import upload
from sekisho.serve.wire import EventStream, Name, invalid, json_response, not_found, sse_event
from sekisho.transcript import new_id, run_starts

MAX_LISTED = 500


class NewFile(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    data: bytes


class NewRun(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    thread: Name | None = None
    key: Name | None = None
    files: list[NewFile] = []


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    """There is no `by`: the journal keeps the name that `authenticate` gave."""


class _Approve(_Answer, tag="approve"):
    args: dict[str, Any] | None = None


class _Reject(_Answer, tag="reject"):
    reason: str = ""


class _Value(_Answer, tag="answer"):
    value: Any


class _TookEffect(_Answer, tag="took_effect"):
    result: Any = None


class _RunAgain(_Answer, tag="run_again"):
    pass


class Answers(msgspec.Struct, forbid_unknown_fields=True):
    answers: Annotated[dict[str, _Approve | _Reject | _Value | _TookEffect | _RunAgain], msgspec.Meta(min_length=1)]


_ANSWERS: dict[type, type[AnyAnswer]] = {
    _Approve: Approve,
    _Reject: Reject,
    _Value: Answer,
    _TookEffect: TookEffect,
    _RunAgain: RunAgain,
}


async def me(request: Request, session: Session) -> Response:
    user = session.access.user
    about = {"name": user.name, "tenant": user.tenant, "roles": sorted(user.roles), "operator": user.operator}
    can_open_runs = user.operator and session.service.run_page is not None
    return json_response({**about, "can_open_runs": can_open_runs, "agent": session.service.agent.name})


async def list_runs(request: Request, session: Session) -> Response:
    name, before = request.query_params.get("thread"), request.query_params.get("before")
    runs = await session.journal.aruns(
        metadata=session.access.metadata,
        thread=None if name is None else session.thread(name),
        before=None if before is None else (await session.find(before)).run_id,
        limit=_limit(request),
    )
    return json_response({"runs": [await _summary(session, run) for run in runs if session.access.owns(run.thread)]})


async def start_run(request: Request, session: Session) -> Response:
    body = await session.read(request, NewRun)
    name = body.thread or body.key or new_id(12)
    files = [upload(each.data, each.name) for each in body.files]
    cursor = await session.send(session.thread(name), body.key or new_id(12), body.prompt, files)
    return json_response({"run_id": cursor.run_id, "thread": name}, 202)


async def show_run(request: Request, session: Session) -> Response:
    return json_response(await _summary(session, await session.find(request.path_params["run_id"])))


async def follow_run(request: Request, session: Session) -> Response:
    after = _number("after", request.headers.get("last-event-id") or request.query_params.get("after", "0"), 0, 2**31)
    cursor = await session.rejoin(await session.find(request.path_params["run_id"]))
    return EventStream(_stream(session, cursor._replace(after=after)))


async def _stream(session: Session, cursor: Cursor) -> AsyncGenerator[bytes, None]:
    async for position, events in session.follow(cursor):
        *first, last = events
        mark = b"" if isinstance(last, Text | End) else b"id: %d\n" % position  # Only what is saved has a position.
        yield b"".join(map(sse_event, first)) + mark + sse_event(last)


async def answer_run(request: Request, session: Session) -> Response:
    given = (await session.read(request, Answers)).answers
    run = await session.find(request.path_params["run_id"], of_anyone=True)
    answers = {key: _ANSWERS[type(each)](**msgspec.structs.asdict(each)) for key, each in given.items()}
    cursor = await session.answer(run.thread, answers, lambda question: answers[question.id])
    return json_response({"run_id": cursor.run_id, "after": cursor.after}, 202)


async def cancel_run(request: Request, session: Session) -> Response:
    await session.cancel(await session.find(request.path_params["run_id"]))
    return await show_run(request, session)


async def resume_run(request: Request, session: Session) -> Response:
    cursor = await session.resume(await session.find(request.path_params["run_id"]))
    return json_response({"run_id": cursor.run_id}, 202)


async def run_page(request: Request, session: Session) -> Response:
    if not (session.access.user.operator and (render := session.service.run_page)):
        raise not_found("run")
    run = await session.find(request.path_params["run_id"], of_anyone=True)
    return json_response({"html": await in_thread(render, await session.journal.atranscript(run.run_id))})


async def show_thread(request: Request, session: Session) -> Response:
    thread = session.thread(request.path_params["thread"])
    if not (latest := await session.latest(thread)):
        raise not_found("thread")
    await session.rejoin(latest)
    entries, runs = await session.journal.atranscript(thread=thread), []
    starts = run_starts(entries)
    for start, stop in itertools.pairwise([*starts, len(entries)]):
        view = session.view(starts[start].run_id, thread)
        events = [event for each in enumerate(entries[start:stop], 1) for event in view.see(*each)]
        runs.append({"run_id": starts[start].run_id, "status": view.status, "notice": view.notice, "events": events})
    still_open = await session.journal.aquestions(thread=thread, limit=MAX_SEARCHED_QUESTIONS)
    questions = [question_for(session.access, each.pending, each.run_id, thread) for each in still_open]
    return json_response({"runs": runs, "questions": questions})


async def list_questions(request: Request, session: Session) -> Response:
    questions = [
        msgspec.to_builtins(question_for(session.access, each.pending, each.run_id, each.thread))
        | {"user": each.metadata["user"], "asked": each.asked}
        for each in await session.inbox(_limit(request))
    ]
    return json_response({"questions": questions})


async def _summary(session: Session, run: RunInfo) -> dict[str, Any]:
    shown = {key: getattr(run, key) for key in ("run_id", "status", "started", "updated")}
    if await was_stopped_by_shutdown(session.journal, run):
        shown["status"] = "unfinished"  # The next process goes on with it.
    prompt = "" if run.prompt == ANSWERED else run.prompt
    return shown | {"thread": run.thread.removeprefix(session.access.prefix), "prompt": prompt}


def _limit(request: Request) -> int:
    return _number("limit", request.query_params.get("limit", "50"), 1, MAX_LISTED)


def _number(name: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise invalid(f"{name} must be a whole number from {least} to {most:,}.")
    return int(text)
