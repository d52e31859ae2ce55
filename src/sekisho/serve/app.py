"""The routes, and what every request passes before it reaches one: authentication, then limits."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sekisho.agent import Agent
from sekisho.concurrency import invoke
from sekisho.errors import BusyError, DefinitionError, JournalError
from sekisho.serve import ag_ui, api, completions, vercel
from sekisho.serve.identity import Access, Identity
from sekisho.serve.limits import Limits, Quotas
from sekisho.serve.runners import LocalRunner, TemporalRunner
from sekisho.serve.session import Service, Session
from sekisho.serve.wire import HEADERS, Refusal, busy, check_not_forged
from sekisho.transcript import Entry, new_id

if TYPE_CHECKING:
    from sekisho.distributed import Client

Authenticate = Callable[[Request], Identity | Awaitable[Identity | None] | None]
Handler = Callable[[Request, Session], Awaitable[Response]]

ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/ag-ui", ag_ui.run),
    ("POST", "/api/chat", vercel.chat),
    ("GET", "/api/chat/{thread:path}/stream", vercel.resume_stream),
    ("POST", "/v1/chat/completions", completions.complete),
    ("GET", "/v1/models", completions.models),
    ("GET", "/api/me", api.me),
    ("GET", "/api/runs", api.list_runs),
    ("POST", "/api/runs", api.start_run),
    ("GET", "/api/runs/{run_id}", api.show_run),
    ("GET", "/api/runs/{run_id}/events", api.follow_run),
    ("GET", "/api/runs/{run_id}/page", api.run_page),
    ("POST", "/api/runs/{run_id}/answers", api.answer_run),
    ("POST", "/api/runs/{run_id}/cancel", api.cancel_run),
    ("POST", "/api/runs/{run_id}/resume", api.resume_run),
    ("GET", "/api/threads/{thread:path}", api.show_thread),
    ("GET", "/api/questions", api.list_questions),
]

_NOTHING = "default-src 'none'; base-uri 'none'; form-action 'none'"
PAGE_POLICY = (
    f"{_NOTHING}; script-src 'self'; style-src 'self'; connect-src 'self'; frame-src 'self'; img-src data:; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
# A run's page brings its own script, and its own policy that allows only that one. The sandbox gives it no origin.
FRAME_POLICY = (
    f"{_NOTHING}; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "frame-ancestors 'self'; sandbox allow-scripts allow-downloads"
)
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}

log = logging.getLogger("sekisho")


def create_app(
    agent: Agent,
    authenticate: Authenticate,
    *,
    deps: Callable[[Identity], Any] | None = None,
    limits: Limits | None = None,
    temporal: "Client | None" = None,
    grace: float = 20.0,
    page: bool = True,
    run_page: Callable[[Sequence[Entry]], str] | None = None,
) -> Starlette:
    """An ASGI app that serves an agent. Where it is mounted in another, enter its `router.lifespan_context` there.

    Args:
        authenticate: Gives a request's `Identity`, or None to refuse it. It may be sync or async.
        deps: Makes `ctx.deps` from a run's owner when the owner's request brings none, as when someone else answers or
            a run is resumed after a crash. Only the owner's `name` and `tenant` are sure to be set.
        temporal: A client for the same agent. Runs then go to its workers, which make their own `deps`.
        grace: Seconds that a write gets to finish at shutdown.
        page: Whether to serve the chat and inbox at the root.
        run_page: Makes the page of a run for operators, as `sekisho.cli.page.render` does.
    """
    if not (isinstance(agent, Agent) and callable(authenticate)):
        raise DefinitionError("create_app takes an Agent, and a function from a request to an Identity or None.")
    if temporal and deps:
        raise DefinitionError("With temporal=, runs get their deps from Worker(deps=...). Move the function there.")
    runner = TemporalRunner(agent, temporal) if temporal else LocalRunner(agent, deps, grace)
    service = Service(agent, runner, limits or Limits(), _checks_answers(agent), run_page)
    quotas = Quotas(service.limits)

    @contextlib.asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        runner.is_stopping = False
        recovering = asyncio.create_task(runner.recover_orphans())
        try:
            yield
        finally:
            recovering.cancel()
            await runner.stop()

    routes = [
        Route(path, Endpoint(handler, service, authenticate, quotas), methods=[method])
        for method, path, handler in ROUTES
    ]
    app = Starlette(routes=routes + (_page_routes() if page else []), lifespan=lifespan)
    app.state.stop_runs = runner.stop
    return app


def _checks_answers(agent: Agent) -> bool:
    team = agent._lifecycle.config.team.values()
    return any(getattr(harness, "before_finish", None) for config in team for harness in config.harness)


class Endpoint:
    """The only way to a handler, so that none can be reached without a user."""

    def __init__(self, handler: Handler, service: Service, authenticate: Authenticate, quotas: Quotas) -> None:
        self._handler, self._service, self._authenticate, self._quotas = handler, service, authenticate, quotas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.ExitStack() as while_open:
            try:
                access = Access(self._service.agent.name, await self._user(request))
                check_not_forged(request)
                quota = self._quotas[access.prefix]
                while_open.enter_context(quota.request())
                response = await self._handler(request, Session(self._service, access, quota))
            except ClientDisconnect:
                return
            except HTTPException:  # From `authenticate`, whose author chose the answer.
                raise
            except Exception as error:
                response = _refusal_for(error).response()
            await response(scope, receive, send)

    async def _user(self, request: Request) -> Identity:
        user = await invoke(self._authenticate, request)
        if user is None:
            raise Refusal(401, "unauthenticated", "Sign in, or send a valid token as Authorization: Bearer TOKEN.")
        if not isinstance(user, Identity):
            raise DefinitionError(f"authenticate must give an Identity or None, not a {type(user).__name__}.")
        if self._service.runner.is_stopping:
            raise Refusal(503, "stopping", "The server is shutting down. Try again shortly.", retry_after=1)
        return user


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, BusyError):
        return busy()
    log.error("Request %s failed.", reference := new_id(), exc_info=error)
    status, code = (503, "unavailable") if isinstance(error, JournalError | ConnectionError) else (500, "internal")
    return Refusal(status, code, f"Something went wrong. The server's log has it under {reference}.")


def _page_routes() -> list[Route]:
    """These files are the same for everyone and hold no data, so they need no user."""
    return [
        Route("/" if each.name == "index.html" else f"/static/{each.name}", _static(each.name, each.read_bytes()))
        for each in files(__package__).joinpath("static").iterdir()
    ]


def _static(name: str, content: bytes) -> Callable[[Request], Awaitable[Response]]:
    policy = FRAME_POLICY if name == "frame.html" else PAGE_POLICY
    headers = {**HEADERS, "content-security-policy": policy, "referrer-policy": "no-referrer"}

    async def serve(request: Request) -> Response:
        return Response(content, 200, headers, MEDIA_TYPES.get(name.rpartition(".")[2]))

    return serve
