"""The ways a model call fails, and how a provider's error body says which one it is."""

import re
from typing import Any

from sekisho.errors import DefinitionError, SekishoError

MAX_MESSAGE_CHARACTERS = 2000


class ModelError(SekishoError):
    """A model gave no reply. `status` is the HTTP status and `code` the provider's own, where there is one.

    `possibly_billed` says that the server may have worked on the request, as when it timed out or broke off.
    """

    possibly_billed: bool = False
    _retry_after: float | None = None  # Seconds, where the error's body says how long to wait.

    def __init__(self, message: str = "", *, status: int | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class UnknownModelError(ModelError, DefinitionError):
    """The string does not name a model."""


class AuthenticationError(ModelError):
    """The key is missing, wrong, or not allowed to do this."""


class QuotaError(ModelError):
    """The account has no credit left. Waiting will not help."""


class RateLimitError(ModelError):
    """The provider kept asking for fewer requests."""


class UnavailableError(ModelError):
    """The server could not be reached, kept failing, fell silent or broke off its reply."""


OUTAGES = (RateLimitError, UnavailableError)  # Trying again later may help.


class ContextLengthError(ModelError):
    """The request does not fit the model's window."""


class ContentFilterError(ModelError):
    """The provider's filter refused the request."""


def billed(error: ModelError) -> ModelError:
    error.possibly_billed = True
    return error


_BY_CODE: dict[str, type[ModelError]] = {
    code: kind
    for kind, codes in {
        AuthenticationError: "invalid_api_key authentication_error permission_error",
        QuotaError: "insufficient_quota billing_error billing_hard_limit_reached",
        RateLimitError: "rate_limit_exceeded rate_limit_error",
        UnavailableError: "server_error overloaded_error api_error timeout_error",
        ContextLengthError: "context_length_exceeded exceed_context_size_error request_too_large",
        ContentFilterError: "content_filter content_policy_violation",
    }.items()
    for code in codes.split()
}
_BY_STATUS: dict[int | None, type[ModelError]] = {
    401: AuthenticationError,
    402: QuotaError,
    403: AuthenticationError,
    408: UnavailableError,
    409: UnavailableError,
    413: ContextLengthError,
    429: RateLimitError,
}
_GATEWAY_TIMEOUTS = (504, 524)  # The model behind the gateway may have gone on working.
# Only for providers that give these faults no code or status of their own.
_BY_WORDING: dict[str, type[ModelError]] = {
    r"prompt is too long|maximum context length|exceeds? (the )?(available )?context (window|size|limit)"
    r"|input token count.*exceeds|reduce the length of the messages"
    r"|input length exceeds the context|longer than the context length": ContextLengthError,
    r"credit balance is too low": QuotaError,
    r"api key not valid|pass a valid api key": AuthenticationError,
}


def error_from(body: Any, status: int | None = None) -> ModelError:
    """The typed error that a provider's body describes. An error inside a 200 has no `status` but its own."""
    if isinstance(body, list) and body:  # Gemini.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body  # Mistral has no wrapper.
    fields = body if isinstance(body, dict) else {"message": body}
    if status is None:
        status = next((fields[key] for key in ("status_code", "status", "code") if type(fields.get(key)) is int), None)
    codes = [fields[key] for key in ("code", "type") if isinstance(fields.get(key), str)]
    message = _message(fields)
    error = _kind(codes, status, message)(message, status=status, code=codes[0] if codes else "")
    error.possibly_billed = status in _GATEWAY_TIMEOUTS
    error._retry_after = _retry_delay(fields)
    return error


def _retry_delay(fields: dict[str, Any]) -> float | None:
    """Gemini sends no Retry-After header, only a google.rpc.RetryInfo among the details."""
    details = fields.get("details")
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and re.fullmatch(r"\d{1,12}(\.\d+)?s", delay := str(detail.get("retryDelay"))):
            return float(delay[:-1])
    return None


def _message(fields: dict[str, Any]) -> str:
    message = str(fields.get("message") or fields.get("detail") or fields).strip()
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's upstream error.
        message += f": {metadata['raw']}"
    if attempt := fields.get("failed_generation"):  # Groq.
        message += f"\nThe model wrote: {attempt}"
    return message


def _kind(codes: list[str], status: int | None, message: str) -> type[ModelError]:
    # Groq and OpenAI call a request that is above the tokens per minute a rate limit, but no wait makes it smaller.
    if status == 413 or re.search(r"request too large.{0,300}tokens per min", message[:MAX_MESSAGE_CHARACTERS], re.I):
        return ContextLengthError
    if known := next((_BY_CODE[code] for code in codes if code in _BY_CODE), None) or _BY_STATUS.get(status):
        return known
    for wording, kind in _BY_WORDING.items():
        if re.search(wording, message[:MAX_MESSAGE_CHARACTERS], re.IGNORECASE):
            return kind
    return UnavailableError if status is not None and status >= 500 else ModelError
