"""An agent as an HTTP service: an ASGI app that speaks AG-UI, the Vercel AI SDK's stream and chat completions."""

from sekisho.errors import require

require("starlette", "serve")
require("uvicorn", "serve")

from sekisho.serve.app import create_app  # noqa: E402
from sekisho.serve.identity import Identity  # noqa: E402
from sekisho.serve.limits import Limits  # noqa: E402

__all__ = ["Identity", "Limits", "create_app"]
