"""Paying for a second attempt. One that timed out or broke off may be billed, although it gave no reply.

Retries and fallbacks happen inside a model, and the budget is kept outside it, so whoever keeps one listens here.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from sekisho.models.base import Request
from sekisho.models.errors import ModelError

# It charges the lost attempt, and gives the clamp on the next one's output. It raises if there is no room for one.
pay_for_retry: ContextVar[Callable[[ModelError], Awaitable[int | None]] | None] = ContextVar(
    "pay_for_retry", default=None
)


async def after_failure(request: Request, error: ModelError) -> Request:
    """The request as it may be sent again, to this model or another."""
    if error.possibly_billed and (pay := pay_for_retry.get()) and (clamp := await pay(error)):
        return request.replace(max_tokens=min(request.max_tokens or clamp, clamp))
    return request
