"""Server-sent events and JSON lines: bytes in, the data of each event out."""

import codecs


class EventStream:
    """Splits a stream that arrives in arbitrary pieces. A line may be megabytes long."""

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of the events that this piece completes."""
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        lines, events = chunk.splitlines(), []
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = b"".join([*self._unfinished_line, lines[0]]).removeprefix(codecs.BOM_UTF8)
            self._unfinished_line.clear()
        self._unfinished_line.append(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events

    def close(self) -> list[bytes]:
        """The last event, where the server left out the blank line after it."""
        return self.feed(b"\n\n\n")


class LineStream:
    """The same for Ollama, which sends one JSON object on each line."""

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._unfinished_line, lines[0]])
            self._unfinished_line.clear()
        self._unfinished_line.append(rest)
        return lines

    def close(self) -> list[bytes]:
        return self.feed(b"\n")
