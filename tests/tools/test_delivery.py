"""Real clients meet loopback servers that refuse, stall or drop them, and what they raise is judged."""

import asyncio
import contextlib
import errno
import http.server
import smtplib
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import urllib.request

import aiohttp
import anthropic
import httpx2
import openai
import psycopg
import pytest
import requests
from azure.core import PipelineClient
from azure.core.pipeline.policies import RetryPolicy
from azure.core.rest import HttpRequest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import ToolError, UncertainError
from sekisho.tools.delivery import MAX_EXCEPTIONS, delivery_of


def raised_by(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return error
    pytest.fail("Nothing was raised.")


@contextlib.contextmanager
def serving(fault, tls=None):
    """The address of a server that reads one request and then behaves as `fault` says."""
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            match fault:
                case "stall":
                    finished.wait()
                case "die":
                    server.server_close()
                case "half an answer":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{")
                case "not http":
                    self.wfile.write(b"what\r\n\r\n")
                case int():
                    self.wfile.write(b"HTTP/1.1 %d No\r\ncontent-length: 2\r\n\r\n{}" % fault)

        do_PUT = do_POST

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            finished.set()


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def self_signed(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


def with_httpx(url, timeout=30):
    httpx2.post(url, timeout=httpx2.Timeout(30, read=timeout)).raise_for_status()


def with_requests(url, timeout=30):
    requests.post(url, timeout=(30, timeout)).raise_for_status()


def with_urllib(url, timeout=30):
    urllib.request.urlopen(url, b"", timeout).read()


def with_aiohttp(url, timeout=30):
    async def post():
        limits = aiohttp.ClientTimeout(sock_read=timeout)
        async with aiohttp.request("POST", url, timeout=limits, raise_for_status=True) as response:
            await response.read()

    asyncio.run(post())


def with_openai(url, timeout=30, retries=0):
    limits = openai.Timeout(30, read=timeout)
    with openai.OpenAI(base_url=url, api_key="none", timeout=limits, max_retries=retries) as client:
        client.post("/pay", cast_to=object)


def with_anthropic(url, timeout=30, retries=0):
    limits = anthropic.Timeout(30, read=timeout)
    with anthropic.Anthropic(base_url=url, api_key="none", timeout=limits, max_retries=retries) as client:
        client.post("/pay", cast_to=object)


def with_azure(url, timeout=30, retries=0):
    with PipelineClient(url, policies=[RetryPolicy(retry_total=retries)]) as client:
        client.send_request(HttpRequest("PUT", url), read_timeout=timeout).raise_for_status()


CLIENTS = [with_httpx, with_requests, with_urllib, with_aiohttp, with_openai, with_anthropic]


@pytest.mark.parametrize("write", [*CLIENTS, with_azure])
@pytest.mark.parametrize("fault", ["stall", "drop", "half an answer", "not http", 502, 504])
def test_a_request_without_an_outcome_is_unknown(write, fault):
    with serving(fault) as url:
        assert delivery_of(raised_by(write, url, timeout=0.1 if fault == "stall" else 30)) == "unknown"


@pytest.mark.parametrize("write", [*CLIENTS, with_azure])
@pytest.mark.parametrize("status", [409, 500, 503])
def test_a_request_that_the_server_turned_down_has_failed(write, status):
    with serving(status) as url:
        assert delivery_of(raised_by(write, url)) == "failed"


@pytest.mark.parametrize("write", CLIENTS)
def test_a_refused_connection_sent_nothing(write, closed_port):
    assert delivery_of(raised_by(write, f"http://127.0.0.1:{closed_port}")) == "not_sent"


@pytest.mark.parametrize("write", CLIENTS)
def test_a_name_that_does_not_resolve_sent_nothing(write, closed_port, monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert delivery_of(raised_by(write, f"http://localhost:{closed_port}")) == "not_sent"


@pytest.mark.parametrize("write", CLIENTS)
def test_an_untrusted_certificate_sent_nothing(write, self_signed):
    with serving("drop", self_signed) as url:
        assert delivery_of(raised_by(write, url)) == "not_sent"


@pytest.mark.skipif(sys.platform != "linux", reason="Relies on Linux ignoring connections past a full backlog.")
@pytest.mark.parametrize("post", [httpx2.post, requests.post])
def test_a_timeout_while_connecting_sent_nothing(post):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert delivery_of(raised_by(post, f"http://127.0.0.1:{full.getsockname()[1]}", timeout=0.1)) == "not_sent"


@pytest.mark.parametrize("write", [with_openai, with_anthropic, with_azure])
def test_a_refused_retry_does_not_hide_the_attempt_that_arrived(write):
    with serving("die") as url:
        assert delivery_of(raised_by(write, url, retries=1)) == "unknown"


@contextlib.contextmanager
def conversing(*replies):
    """The port of a server that sends each reply and reads what follows it, then hangs up."""

    def converse():
        with listener.accept()[0] as connection:
            for reply in replies:
                connection.sendall(reply)
                connection.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=converse, daemon=True).start()
        yield listener.getsockname()[1]


def insert(port):
    with psycopg.connect(host="127.0.0.1", port=port, sslmode="disable", gssencmode="disable", autocommit=True) as db:
        db.execute("insert into payments values (1)")


def test_postgres_lost_in_a_statement_is_unknown_and_lost_while_connecting_is_not(closed_port):
    logged_in = b"R\0\0\0\x08\0\0\0\0" + b"Z\0\0\0\x05I"
    with conversing(b"", logged_in) as port:
        assert delivery_of(raised_by(insert, port)) == "unknown"
    with conversing(b"") as port:
        assert delivery_of(raised_by(insert, port)) == "not_sent"
    assert delivery_of(raised_by(insert, closed_port)) == "not_sent"


def test_mail_that_was_never_acknowledged_is_unknown():
    with conversing(b"220 hello\r\n", *[b"250 ok\r\n"] * 3, b"354 go on\r\n") as port:
        mailer = smtplib.SMTP("127.0.0.1", port, "localhost")
        assert delivery_of(raised_by(mailer.sendmail, "a@example.com", "b@example.com", "Paid.")) == "unknown"


def test_a_command_that_was_cut_short_is_unknown_and_one_that_failed_is_not():
    assert delivery_of(raised_by(subprocess.run, ["sleep", "30"], timeout=0.01)) == "unknown"
    assert delivery_of(raised_by(subprocess.run, ["false"], check=True)) == "failed"


def caused(error, cause):
    error.__cause__ = cause
    return error


def while_handling(earlier, error):
    error.__context__ = earlier
    return error


def group(*errors):
    return ExceptionGroup("several", errors)


def named(path, *arguments, **fields):
    """An exception of a client that the tests do not install, with the fields that the real one has."""
    module, _, name = path.rpartition(".")
    return type(name, (Exception,), {"__module__": module, **fields})(*arguments)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (UncertainError(), "unknown"),
        (caused(UncertainError(), ConnectionRefusedError()), "unknown"),
        (caused(ToolError(), httpx2.ReadTimeout("")), "failed"),
        (TimeoutError(), "unknown"),
        (caused(TimeoutError(), ConnectionRefusedError()), "unknown"),
        (BrokenPipeError(), "unknown"),
        (OSError(errno.EHOSTUNREACH, "No route to host"), "unknown"),
        (FileNotFoundError(errno.ENOENT, "No such file"), "failed"),
        (ValueError("timed out"), "failed"),
        (sqlite3.OperationalError("database is locked"), "failed"),
        (psycopg.errors.UniqueViolation(), "failed"),
        (psycopg.errors.QueryCanceled(), "failed"),
        (psycopg.errors.AdminShutdown(), "unknown"),
        (psycopg.errors.StatementCompletionUnknown(), "unknown"),
        (psycopg.errors.CannotConnectNow(), "not_sent"),
        (httpx2.PoolTimeout(""), "not_sent"),
        (requests.HTTPError("It has no response to read a status from."), "unknown"),
        (named("shop.ReadTimeout"), "failed"),
        (named("pymysql.err.OperationalError", 2003, "Can't connect"), "not_sent"),
        (named("pymysql.err.OperationalError", 2013, "Lost connection"), "unknown"),
        (named("pymysql.err.OperationalError", 1213, "Deadlock"), "failed"),
        (named("sqlalchemy.exc.OperationalError", orig=psycopg.errors.AdminShutdown()), "unknown"),
        (caused(named("redis.exceptions.ConnectionError"), ConnectionRefusedError()), "unknown"),
        (caused(named("stripe._error.APIConnectionError"), ConnectionRefusedError()), "unknown"),
        (caused(named("botocore.exceptions.ConnectionError"), ConnectionRefusedError()), "unknown"),
        (caused(RuntimeError(), UncertainError()), "unknown"),
        (RuntimeError(ConnectionResetError()), "unknown"),
        (caused(ConnectionError(), ConnectionRefusedError()), "not_sent"),
        (caused(psycopg.errors.UniqueViolation(), TimeoutError()), "unknown"),
        (while_handling(TimeoutError(), KeyError()), "unknown"),
        (while_handling(ConnectionRefusedError(), ConnectionResetError()), "unknown"),
        (while_handling(TimeoutError(), ConnectionRefusedError()), "unknown"),
        (while_handling(ConnectionRefusedError(), psycopg.errors.UniqueViolation()), "failed"),
        (group(ConnectionRefusedError(), ConnectionRefusedError()), "not_sent"),
        (group(ConnectionRefusedError(), TimeoutError()), "unknown"),
        (group(ValueError(), caused(ToolError(), TimeoutError())), "failed"),
        (caused(httpx2.ConnectError(""), group(ConnectionRefusedError(), TimeoutError())), "not_sent"),
    ],
    ids=repr,
)
def test_exceptions_and_what_they_wrap(error, expected):
    assert delivery_of(error) == expected


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([TimeoutError, ConnectionResetError, UncertainError, psycopg.errors.AdminShutdown]),
    st.lists(st.tuples(st.sampled_from([group, while_handling]), st.sampled_from([ConnectionRefusedError, KeyError]))),
)
def test_no_other_failure_settles_an_attempt_that_is_in_doubt(doubtful, later):
    error = doubtful()
    for combine, other in later:
        error = combine(error, other())
    assert delivery_of(error) == "unknown"


def test_cycles_and_broken_properties_do_no_harm():
    first = named("shop.Error", reason=property(lambda _: 1 / 0))
    second = while_handling(first, caused(ConnectionRefusedError(), first))
    assert delivery_of(caused(first, second)) == "not_sent"


@pytest.mark.parametrize(("length", "expected"), [(MAX_EXCEPTIONS, "failed"), (MAX_EXCEPTIONS + 1, "unknown")])
def test_a_chain_too_long_to_read_is_unknown(length, expected):
    error = None
    for _ in range(length):
        error = caused(ValueError(), error)
    assert delivery_of(error) == expected
