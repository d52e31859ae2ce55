"""The worker's end of the control channel: one JSON object a line."""

import json
import socket
from typing import Any


class Channel:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._lines = control.makefile("rb")
        # Bound now, so that a program which patches the json module does not break the channel.
        self._encode, self._decode = json.JSONEncoder().encode, json.JSONDecoder().decode

    def ask(self, message: dict[str, Any]) -> dict[str, Any]:
        """The two ends take turns, so every message has an answer: to an outcome, it is the next job."""
        self._control.sendall(self._encode(message).encode() + b"\n")
        answer: dict[str, Any] = self.receive()
        return answer

    def hand_over(self, listener: socket.socket) -> None:
        """Give the host a socket. It stays in this network, so what connects to it here is served out there."""
        with listener:
            socket.send_fds(self._control, [b"."], [listener.fileno()])

    def receive(self) -> Any:
        return self._decode(self._lines.readline().decode())
