"""A Chat Completions server that follows a script."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sekisho import Call


class Server(ThreadingHTTPServer):
    """A line of the script is an HTTP status, or what a reply is made of: text, calls, and events to wait for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.lines, self.requests = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def says(self, *lines):
        self.lines += lines

    def heard(self, number=-1):
        """The text of each message of a request."""
        return [str(message.get("content")) for message in self.requests[number]["messages"]]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        line = self.server.lines.pop(0) if self.server.lines else 400
        if isinstance(line, int):
            return self.whole(line, {"error": {"message": "The script says no.\x1b[2J"}})
        parts = line if isinstance(line, list) else [line]
        calls = [as_wire(index, part) for index, part in enumerate(p for p in parts if isinstance(p, Call))]
        ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        if not request.get("stream"):
            message = {"content": "".join(part for part in parts if isinstance(part, str)), "tool_calls": calls}
            return self.whole(200, {"choices": [{"message": message, **ending}], "usage": usage})
        self.begin(200, "text/event-stream")
        with contextlib.suppress(ConnectionError):
            for part in parts:
                if isinstance(part, threading.Event):
                    part.wait(300)
                for word in re.findall(r"\s*\S+|\s+", part) if isinstance(part, str) else ():
                    self.event({"choices": [{"index": 0, "delta": {"content": word}}]})
            self.event({"choices": [{"delta": {"tool_calls": calls}, **ending}], "usage": usage})
            self.wfile.write(b"data: [DONE]\n\n")
        return None

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def whole(self, status, body):
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def event(self, body):
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def log_message(self, *_):
        pass


def as_wire(index, call):
    function = {"name": call.name, "arguments": json.dumps(call.args)}
    return {"index": index, "id": call.id, "type": "function", "function": function}
