import asyncio
import contextlib

import aiohttp
import pytest

from sekisho.cli.page import render
from tests.distributed.conftest import no_settings_of_the_users, temporal  # noqa: F401
from tests.journal.conftest import postgres  # noqa: F401
from tests.serve.processes import Server
from tests.serve.shop import Desk, Shop, authenticate

uvicorn = pytest.importorskip("uvicorn", reason="the serve extra is not installed")


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def listen():
    """A function that serves an ASGI app on loopback, in the test's own event loop."""

    @contextlib.asynccontextmanager
    async def serving(app):
        server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="critical", timeout_graceful_shutdown=1))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup()
        try:
            async with aiohttp.ClientSession() as client:
                yield Desk(client, f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}")
        finally:
            await asyncio.sleep(0)
            await server.shutdown()

    async with contextlib.AsyncExitStack() as stack:
        yield lambda app: stack.enter_async_context(serving(app))


@pytest.fixture
def serve(listen, shop):
    from sekisho.serve import create_app

    return lambda agent=None, **options: listen(
        create_app(agent or shop.agent, authenticate, run_page=render, **options)
    )


@pytest.fixture
async def desk(serve):
    return await serve()


@pytest.fixture
def command(tmp_path):
    """A function that gives a `sekisho serve` process. All of a test's share one folder."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Server(tmp_path, *arguments, **options))
