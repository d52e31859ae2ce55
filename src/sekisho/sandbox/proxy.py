"""The HTTP proxy that is a sandbox's only way out, where hosts are listed. It runs on the host, one for each sandbox.

A connection waits here until the program's driver takes it up and answers, as it would a tool call. Whatever that
answer is, the proxy holds to the list by itself. It reads no more than the head of a request, and never opens TLS.
"""

import collections
import contextlib
import re
import socket
import threading
from collections.abc import Callable
from typing import Any

from sekisho import forks
from sekisho.sandbox.child.plan import PROXY_PORT
from sekisho.sandbox.child.threads import start_thread
from sekisho.sandbox.hosts import Destination, HostList, Unreachable

MAX_HEAD, MAX_OPEN, MAX_NOTES, CHUNK = 1 << 16, 128, 5, 1 << 18
SOCKET_SECONDS = 30

TUNNEL = re.compile(rb"CONNECT (?P<authority>[!-~]+) HTTP/1\.[01]")
PLAIN = re.compile(rb"(?P<method>[A-Z-]+) http://(?P<authority>[^/?#@\s]+)(?P<path>[/?]\S*)? (?P<http>HTTP/1\.[01])")
INTERIM = re.compile(rb"HTTP/1\.[01] 1\d\d")
FOR_ONE_HOP = (b"connection:", b"keep-alive:", b"proxy-", b"upgrade:", b"host:")


def environment(hosts: HostList) -> dict[str, str]:
    """What sends ordinary clients to the proxy. Loopback is the sandbox's own, unless the host's is listed."""
    if not hosts:
        return {}
    names = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{PROXY_PORT}")
    names["no_proxy"] = "" if hosts.has_loopback else "localhost,127.0.0.1,::1"
    return names | {name.upper(): value for name, value in names.items()} | {"NODE_USE_ENV_PROXY": "1"}


class Connection:
    """One connection of a program's, and the one to a server that is made for it."""

    wanted: Destination

    def __init__(self, client: socket.socket) -> None:
        self.client = client
        self.server: socket.socket | None = None
        self.answered = threading.Event()  # the client has something to read
        self._opening = b""  # what the server is sent first
        self._is_tunnel = self.is_cut = False

    def read_request(self) -> None:
        self.client.settimeout(SOCKET_SECONDS)
        (first, *headers), rest = _read_head(self.client, b"")
        self.client.settimeout(None)
        if tunnel := TUNNEL.fullmatch(first):
            self.wanted = Destination.parse(tunnel["authority"].decode(), 443)
            self._is_tunnel, self._opening = True, rest
        elif plain := PLAIN.fullmatch(first):
            self.wanted = Destination.parse(plain["authority"].decode(), 80)
            line = b"%b /%b %b" % (plain["method"], (plain["path"] or b"").removeprefix(b"/"), plain["http"])
            self._opening = _closing_head(line, headers, b"Host: " + plain["authority"]) + rest
        else:
            raise ValueError("it takes CONNECT, and requests for http:// addresses")

    def dial(self, addresses: list[tuple[int, Any]]) -> socket.socket:
        for family, address in addresses:
            try:
                with forks.postponed():
                    self.server = server = forks.close_on_fork(socket.socket(family))
                if self.is_cut:
                    raise Unreachable("The program has ended.")
                server.settimeout(SOCKET_SECONDS)
                server.connect(address)
                server.settimeout(None)
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return server
            except OSError as error:
                reason = error.strerror or str(error)
                if self.server:
                    self.server.close()
        raise Unreachable(f"{self.wanted} did not answer: {reason}.")

    def relay(self, server: socket.socket) -> None:
        upload = start_thread("proxy", self._copy, self.client, server, self._opening)
        try:
            first = b"HTTP/1.1 200 Connection established\r\n\r\n" if self._is_tunnel else self._response(server)
            self.client.sendall(first)
            self.answered.set()
            self._copy(server, self.client, b"")
        except (OSError, ValueError):
            self.cut()
        upload.join()

    def _response(self, server: socket.socket) -> bytes:
        """The start of the response, with `Connection: close`. Otherwise a client would reuse it for other hosts."""
        (first, *headers), rest = _read_head(server, b"")
        while INTERIM.match(first):
            self.client.sendall(b"\r\n".join([first, *headers, b"", b""]))
            (first, *headers), rest = _read_head(server, rest)
        return _closing_head(first, headers) + rest

    def _copy(self, source: socket.socket, target: socket.socket, first: bytes) -> None:
        try:
            target.sendall(first)
            while (data := source.recv(CHUNK)) and not self.is_cut:
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            if source is not self.client or self._is_tunnel:  # a server may answer without reading all of a request
                self.cut()

    def refuse(self, status: str, reason: str) -> None:
        body = f"{reason}\n".encode(errors="replace")
        headers = [b"Content-Type: text/plain; charset=utf-8", b"Content-Length: %d" % len(body)]
        with contextlib.suppress(OSError):
            self.client.settimeout(1)
            self.client.sendall(_closing_head(f"HTTP/1.1 {status}".encode(), headers) + body)
            self.answered.set()
            self.client.shutdown(socket.SHUT_WR)
            while self.client.recv(CHUNK):  # closing with a request unread would reset it, and lose the answer
                pass

    def cut(self) -> None:
        """Shut it down, from any thread. The thread that serves it then wakes and closes it."""
        self.is_cut = True
        for end in filter(None, (self.client, self.server)):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.answered.set()
        for end in filter(None, (self.client, self.server)):
            end.close()


class Proxy:
    """`wake` is called, from any thread, when a connection has begun to wait."""

    def __init__(self, hosts: HostList, wake: Callable[[], object]) -> None:
        self._hosts, self._wake = hosts, wake
        self._lock = threading.Lock()
        self._open: set[Connection] = set()
        self._waiting: collections.deque[Connection] = collections.deque()
        self._answered: set[Connection] = set()
        self._notes: dict[str, None] = {}
        self._closed = False

    def accept(self, client: socket.socket) -> None:
        connection = Connection(forks.close_on_fork(client))
        with self._lock:
            if len(self._open) < MAX_OPEN and not self._closed:
                self._open.add(connection)
                start_thread("proxy", self._read_request, connection)
                return
        self._note(f"A connection was dropped, since {MAX_OPEN} were open at once.")
        connection.close()

    def _read_request(self, connection: Connection) -> None:
        try:
            connection.read_request()
        except (OSError, ValueError) as error:
            connection.refuse("400 Bad Request", f"The sandbox's proxy cannot serve this request: {error}.")
        else:
            with self._lock:
                if not connection.is_cut:
                    self._waiting.append(connection)
                    self._wake()
                    return
        self._forget(connection)

    def next_waiting(self) -> Connection | None:
        """The connection that has waited longest. It stays first until it is answered."""
        with self._lock:
            return self._waiting[0] if self._waiting else None

    def answer(self, connection: Connection, reply: dict[str, Any]) -> None:
        with self._lock:
            self._waiting.remove(connection)
            self._answered.add(connection)
        start_thread("proxy", self._serve, connection, reply)

    def _serve(self, connection: Connection, reply: dict[str, Any]) -> None:
        status = "403 Forbidden"
        try:
            addresses = self._hosts.resolve(_allowed(reply, connection.wanted))
            status = "502 Bad Gateway"
            connection.relay(connection.dial(addresses))
        except Unreachable as error:
            self._note(f"No connection was made to {connection.wanted}. {error}")
            connection.refuse(status, str(error))
        finally:
            self._forget(connection)

    def _note(self, text: str) -> None:
        """Keep a note for the result, since few clients show why a proxy refused them."""
        with self._lock:
            if len(self._notes) < MAX_NOTES:
                self._notes[text] = None

    def _forget(self, connection: Connection) -> None:
        with self._lock:
            self._open.discard(connection)
            self._answered.discard(connection)
            connection.close()

    def hang_up(self) -> None:
        """Cut the connections that were let through, so that whatever is sent from now on is judged anew."""
        with self._lock:
            for connection in self._answered:
                connection.cut()

    def reset(self) -> tuple[str, ...]:
        """End every connection, since none outlasts its program. Returns the notes on that program's."""
        with self._lock:
            for connection in self._open:
                connection.cut()
            while self._waiting:
                self._open.discard(connection := self._waiting.pop())
                connection.close()
            notes, self._notes = tuple(self._notes), {}
        return notes

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.reset()


def _allowed(reply: dict[str, Any], wanted: Destination) -> Destination:
    """Where the gate let a connection go. That is what the guards judged, should a hook have rewritten the call."""
    if "error" in reply:
        raise Unreachable(reply["error"])
    try:
        return Destination.parse(str(reply.get("result", wanted)))
    except ValueError:
        raise Unreachable("A hook replaced the result of connect_to_host, which must stay a host and port.") from None


def _read_head(source: socket.socket, read: bytes) -> tuple[list[bytes], bytes]:
    """The lines of an HTTP message's head, and what was read beyond it."""
    while (end := read.find(b"\r\n\r\n")) < 0:
        if len(read) > MAX_HEAD or not (more := source.recv(MAX_HEAD)):
            raise ValueError(f"its head is unfinished, or over {MAX_HEAD >> 10} KB")
        read += more
    return read[:end].splitlines() or [b""], read[end + 4 :]


def _closing_head(first: bytes, headers: list[bytes], *added: bytes) -> bytes:
    kept = [line for line in headers if not line.lower().startswith(FOR_ONE_HOP)]
    return b"\r\n".join([first, *added, *kept, b"Connection: close", b"", b""])


class ListeningProxy(Proxy):
    """A proxy whose listening socket was made inside a sandbox's network, and handed to the host.

    `wakeup` becomes readable when a connection begins to wait, so that it can be polled with the sandbox's pipes.
    """

    def __init__(self, hosts: HostList, listener: socket.socket) -> None:
        with forks.postponed():
            self.wakeup, self._wakeup_sender = map(forks.close_on_fork, socket.socketpair())
        self._wakeup_sender.setblocking(False)
        self._listener = forks.close_on_fork(listener)
        listener.setblocking(True)
        super().__init__(hosts, self._signal_wakeup)
        start_thread("proxy", self._listen)

    def _signal_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_sender.send(b".")

    def _listen(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.accept(client)

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.wakeup.close()
        self._wakeup_sender.close()


def take_over(hosts: HostList, control: socket.socket) -> ListeningProxy | None:
    """Serve the listener that a worker hands over before all else. None if it died first, as its warden will report."""
    control.settimeout(SOCKET_SECONDS)
    try:
        descriptors = socket.recv_fds(control, 1, 1)[1]
    except OSError:
        return None
    finally:
        control.setblocking(False)
    if not descriptors:
        return None
    (listener := socket.socket(fileno=descriptors[0])).set_inheritable(False)
    return ListeningProxy(hosts, listener)
