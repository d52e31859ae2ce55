"""Whether a write that raised an exception may have taken effect all the same.

Clients are known by the names of their exceptions, so none of them is imported. A doubt is settled as "unknown": that
costs a question to a person, while a wrong "failed" invites the model to pay twice.

An exception tells only of the request that raised it. A tool that makes several writes, or hides earlier attempts at
one, has to raise `UncertainError` itself.
"""

import errno
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

from sekisho.errors import ToolError, UncertainError

Delivery = Literal["unknown", "not_sent", "failed"]

MAX_EXCEPTIONS = 10_000
"""How many linked exceptions are read. Past that, the outcome is unknown."""


class Sign(Enum):
    """What one exception shows."""

    SENT = auto()  # The request may have left, whatever else the chain holds, and no outcome came back.
    REJECTED = auto()  # The other side answered that it failed.
    UNSENT = auto()  # There was never a connection to send it on.
    VAGUE = auto()  # A timeout or a broken connection, which may have come before sending or after.
    NOTHING = auto()


SENT, REJECTED, UNSENT, VAGUE, NOTHING = Sign.SENT, Sign.REJECTED, Sign.UNSENT, Sign.VAGUE, Sign.NOTHING

RETRIED = SENT
"""For a client that sends a write again by itself and raises only its last error. If the server takes the write and
dies, that error is a refused connection."""


def delivery_of(error: BaseException) -> Delivery:
    """What became of a write whose tool raised `error`.

    One exception can tell of several attempts: the members of a group, or a fallback that failed while the first error
    was being handled. Each is judged alone, so that a refused connection cannot vouch for a timeout beside it.
    """
    attempts, seen, signs = [error], set[int](), set[Sign]()
    while attempts:
        found, others = _read_attempt(attempts.pop(), seen)
        if UNSENT in found:
            found.discard(VAGUE)  # The timeout or the broken connection came while connecting.
        if found & {SENT, VAGUE} or len(seen) > MAX_EXCEPTIONS:
            return "unknown"
        signs |= found
        attempts += others
    return "not_sent" if UNSENT in signs and REJECTED not in signs else "failed"


def _read_attempt(head: BaseException, seen: set[int]) -> tuple[set[Sign], list[BaseException]]:
    """The signs of an exception and of those that it wraps, and the other attempts that they lead to."""
    if type(head) is TimeoutError and id(head) not in seen:
        return {VAGUE}, []  # Tools raise it to say "unknown", so its cause does not overrule it.
    signs, chain, others = set[Sign](), [head], list[BaseException]()
    while chain and len(seen) <= MAX_EXCEPTIONS:
        link = chain.pop()
        if id(link) in seen:
            continue
        seen.add(id(link))
        if isinstance(link, ToolError):  # The tool's own word, whatever led to it.
            signs.add(SENT if isinstance(link, UncertainError) else REJECTED)
            continue
        signs.add(_sign_of(link))
        chain += _wrapped_by(link)
        if isinstance(link, BaseExceptionGroup):
            # Under a failure to connect, a group holds one error for each address that was tried.
            (chain if UNSENT in signs else others).extend(link.exceptions)
        if link.__context__ is not None:
            others.append(link.__context__)
    return signs, others


def _wrapped_by(error: BaseException) -> list[BaseException]:
    fields = [_field(error, name) for name in ("reason", "orig", "original_exception", "inner_exception", "cause")]
    return [inner for inner in (error.__cause__, *error.args, *fields) if isinstance(inner, BaseException)]


def _sign_of(error: BaseException) -> Sign:
    """The entry of the exception's nearest class in `SIGNS`."""
    for ancestor in type(error).__mro__:
        package = str(ancestor.__module__).partition(".")[0]
        if entry := SIGNS.get(SAME_NAMES.get(package, package), {}).get(ancestor.__name__):
            return entry if isinstance(entry, Sign) else _ask(entry, error)
    return NOTHING


def _ask(reader: Callable[[Any], Sign], error: BaseException) -> Sign:
    try:
        return reader(error)
    except Exception:  # Another version of the client, or a subclass, lacks the fields that would have told.
        return VAGUE


def _field(error: object, name: str) -> object:
    try:
        return getattr(error, name)
    except Exception:  # A property may raise anything.
        return None


def _by_status(status: int | None) -> Sign:
    """A gateway that lost the server behind it cannot know what that server did. 520 and 524 are Cloudflare's."""
    if status is None:
        return NOTHING
    return SENT if status < 400 or status in (502, 504, 520, 524) else REJECTED


def _by_errno(error: OSError) -> Sign:
    """A route can be missing at the start, or vanish later."""
    return VAGUE if error.errno in (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH) else NOTHING


def _by_sqlstate(state: str) -> Sign:
    """Class 08 is a lost connection, 57P a server that ended the session, and 40003 'statement completion unknown'."""
    if state in ("08001", "08004", "57P03"):  # These three turn a new connection away.
        return UNSENT
    return SENT if state.startswith(("08", "57P", "40003")) else REJECTED


def _psycopg(error: Exception) -> Sign:
    """libpq gives no code to the errors that arise on the client's side, so only their words tell them apart."""
    if state := _field(error, "sqlstate") or _field(error, "pgcode"):
        return _by_sqlstate(str(state))
    if type(error).__name__ not in ("OperationalError", "DatabaseError"):
        return NOTHING
    while_connecting = (
        "connection failed",
        "connection is bad",
        "connection to server at",
        "connection to server on",
        "could not connect",
        "could not translate host name",
        "failed to resolve host",
    )
    return UNSENT if str(error).startswith(while_connecting) else SENT


def _mysql(error: Exception) -> Sign:
    cannot_connect, connection_lost = (2002, 2003, 2005), (1053, 1927, 2006, 2013, 2055)
    code = error.args[0]
    return UNSENT if code in cannot_connect else SENT if code in connection_lost else REJECTED


def _grpc(error: Any) -> Sign:
    code = error.code().name
    while_connecting = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
    if code == "UNAVAILABLE" and error.details().startswith(while_connecting):
        return UNSENT
    # A stream that is reset midway is reported as INTERNAL.
    return SENT if code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL") else REJECTED


def _google(error: Any) -> Sign:
    wraps_grpc_error = error.__cause__ is not None and error.__cause__ is error.response
    return NOTHING if wraps_grpc_error else _by_status(error.code)


def _openai_connection(error: Any) -> Sign:
    """This client retries too, but numbers its attempts."""
    first_attempt = error.request.headers.get("x-stainless-retry-count", "0") == "0"
    return VAGUE if first_attempt else RETRIED


SAME_NAMES = {
    "httpx2": "httpx",
    "httpcore": "httpx",
    "httpcore2": "httpx",
    "psycopg2": "psycopg",
    "psycopg_pool": "psycopg",
    "anthropic": "openai",
}
"""Packages whose exceptions are named as another's are."""

SIGNS: dict[str, dict[str, Sign | Callable[[Any], Sign]]] = {
    "builtins": {
        "ConnectionRefusedError": UNSENT,
        "ConnectionError": VAGUE,
        "TimeoutError": VAGUE,
        "OSError": _by_errno,
    },
    "socket": {"gaierror": UNSENT},
    "ssl": {"SSLCertVerificationError": UNSENT, "SSLError": VAGUE},
    "asyncio": {"IncompleteReadError": SENT},
    "subprocess": {"TimeoutExpired": SENT},
    "smtplib": {"SMTPConnectError": UNSENT, "SMTPServerDisconnected": VAGUE},
    "http": {"IncompleteRead": SENT, "BadStatusLine": SENT, "LineTooLong": SENT},
    "urllib": {"HTTPError": lambda error: _by_status(error.code), "ContentTooShortError": SENT},
    "httpx": {
        **dict.fromkeys(["ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"], UNSENT),
        **dict.fromkeys(["TimeoutException", "NetworkError", "RemoteProtocolError"], SENT),
        **dict.fromkeys(["DecodingError", "TooManyRedirects"], SENT),
        "HTTPStatusError": lambda error: _by_status(error.response.status_code),
    },
    "urllib3": {
        **dict.fromkeys(["ConnectTimeoutError", "EmptyPoolError"], UNSENT),
        **dict.fromkeys(["ReadTimeoutError", "ProtocolError", "DecodeError"], SENT),
        **dict.fromkeys(["TimeoutError", "SSLError", "MaxRetryError"], VAGUE),
    },
    "requests": {
        "ConnectTimeout": UNSENT,
        **dict.fromkeys(["ReadTimeout", "ChunkedEncodingError", "TooManyRedirects"], SENT),
        **dict.fromkeys(["ContentDecodingError", "JSONDecodeError"], SENT),
        **dict.fromkeys(["ConnectionError", "Timeout"], VAGUE),
        "HTTPError": lambda error: _by_status(error.response.status_code),
    },
    "aiohttp": {
        **dict.fromkeys(["ClientConnectorError", "ConnectionTimeoutError", "ServerFingerprintMismatch"], UNSENT),
        **dict.fromkeys(["ServerDisconnectedError", "SocketTimeoutError", "ClientPayloadError"], SENT),
        "HttpProcessingError": SENT,  # An answer that is not HTTP, which the client reports as a status of 400.
        "ClientConnectionError": VAGUE,
        "ClientResponseError": lambda error: _by_status(error.status),
    },
    "psycopg": {"ConnectionTimeout": UNSENT, "PoolTimeout": UNSENT, "DatabaseError": _psycopg},
    "asyncpg": {"PostgresError": lambda error: _by_sqlstate(error.sqlstate)},
    "pymysql": {"OperationalError": _mysql},
    "sqlalchemy": {"TimeoutError": UNSENT},  # Of its pool. Its other errors wrap the driver's.
    "redis": {"AuthenticationError": UNSENT, "ConnectionError": RETRIED, "TimeoutError": RETRIED},
    "pymongo": {
        **dict.fromkeys(["ServerSelectionTimeoutError", "WaitQueueTimeoutError"], UNSENT),
        "WriteConcernError": SENT,
        "BulkWriteError": lambda error: SENT if error.details.get("writeConcernErrors") else REJECTED,
        "ConnectionFailure": VAGUE,
    },
    "botocore": {
        **dict.fromkeys(["HTTPClientError", "IncompleteReadError"], SENT),
        "ConnectionError": RETRIED,
        "ClientError": lambda error: _by_status(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")),
    },
    "grpc": {"RpcError": _grpc},
    "google": {"RetryError": RETRIED, "GoogleAPICallError": _google},
    "azure": {
        **dict.fromkeys(["ServiceResponseError", "IncompleteReadError", "DecodeError"], SENT),
        "ServiceRequestError": RETRIED,
        "HttpResponseError": lambda error: _by_status(error.status_code),
    },
    "openai": {
        "APIConnectionError": _openai_connection,
        "APIResponseValidationError": SENT,
        "APIStatusError": lambda error: _by_status(error.status_code),
    },
    "stripe": {"APIConnectionError": RETRIED, "StripeError": lambda error: _by_status(error.http_status)},
}
"""By top-level package and class name: the sign, or how to read it from the exception's fields."""
