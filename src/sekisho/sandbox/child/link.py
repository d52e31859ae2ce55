"""All that passes between the host and a container, as frames on its stdin and stdout. Both sides import this.

Those two streams are all that every container engine offers on every system. No socket crosses into the virtual
machine that runs containers on macOS and Windows.
"""

import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import IO

from .threads import start_thread

HEADER = struct.Struct(">BII")  # the kind, the connection's number, and the size of what follows
CHUNK, WINDOW, MAX_CONNECTIONS = 1 << 18, 4, 256

PLAN, JOB, LEASH = 1, 2, 3  # from the host
STDOUT, STDERR, REPORT, VERDICT, OPEN = 4, 5, 6, 7, 8  # from the container
DATA, TAKEN, STOP = 9, 10, 11  # about a connection, from either. Empty data is its end


def frames(source: IO[bytes], limit: int) -> Iterator[tuple[int, int, bytes]]:
    """Until the source ends, or holds something else."""
    while len(header := source.read(HEADER.size)) == HEADER.size:
        kind, number, size = HEADER.unpack(header)
        if size > limit or len(data := source.read(size)) < size:
            return
        yield kind, number, data


class ContainerLink:
    """One side's sending, and the connections that it carries. `write` is called from many threads."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._carried: dict[int, _CarriedConnection] = {}

    def send(self, kind: int, data: bytes = b"", number: int = 0) -> None:
        self._write(HEADER.pack(kind, number, len(data)) + data)

    def carry(self, number: int, end: socket.socket, *, announce: bool = False) -> None:
        """Join a socket to the other side's of the same number."""
        if number in self._carried or len(self._carried) >= MAX_CONNECTIONS:
            end.close()
            self.send(STOP, number=number)
            self.send(DATA, number=number)
            return
        self._carried[number] = carried = _CarriedConnection(end, lambda kind, data: self.send(kind, data, number))
        if announce:
            self.send(OPEN, number=number)
        start_thread("link", carried.run, lambda: self._carried.pop(number))

    def deliver(self, kind: int, number: int, data: bytes) -> None:
        """Take a frame about a connection. This never blocks, so a slow connection holds up nothing else."""
        if carried := self._carried.get(number):
            carried.deliver(kind, data)

    def close(self) -> None:
        for carried in list(self._carried.values()):
            carried.deliver(STOP, b"")
            carried.deliver(DATA, b"")


class _CarriedConnection:
    """No more than `WINDOW` chunks are sent before the other side says that it has taken them."""

    def __init__(self, end: socket.socket, send: Callable[[int, bytes], None]) -> None:
        self._end, self._send = end, send
        self._arrived: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._room = threading.Semaphore(WINDOW)
        self._stopped = False

    def deliver(self, kind: int, data: bytes) -> None:
        if kind == DATA and self._arrived.qsize() <= WINDOW:
            self._arrived.put(data)
        elif kind == STOP:
            self._stopped = True
            self._room.release()
            with contextlib.suppress(OSError):
                self._end.shutdown(socket.SHUT_RD)
        elif kind == TAKEN:
            self._room.release()

    def run(self, forget: Callable[[], object]) -> None:
        with self._end:
            reading = start_thread("link", self._read)
            try:
                while data := self._arrived.get():
                    self._end.sendall(data)
                    self._send(TAKEN, b"")
                self._end.shutdown(socket.SHUT_WR)
            except OSError:
                self._send(STOP, b"")
            reading.join()
        forget()

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while self._room.acquire() and not self._stopped and (data := self._end.recv(CHUNK)):
                self._send(DATA, data)
        self._send(DATA, b"")
