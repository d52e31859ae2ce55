"""What the container tier and the proxy cost, each beside the same work without it, in one run.

    python -m benchmarks.confinement [--image python:3.13]

It needs Linux with user namespaces, and docker or podman. Without --image it makes the tests' image, which takes podman
and root. The contenders take turns, so that load falls on all alike. The only server is its own, on loopback.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

from sekisho import Agent
from sekisho.sandbox import Python, container_client
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import ToolResult

PROGRAM, REPEATS, MEGABYTES = "print(1 + 1)", 50, 200

SERVER = f"""
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for chunk in [bytes(1 << 20)] * {MEGABYTES} if self.path == "/large" else [b"ok"]:
            self.wfile.write(chunk)
    def log_message(self, *_): pass
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""
# It times itself, so that the start of its sandbox is left out. Each request has a connection of its own.
CLIENT = f"""
import statistics, time
from urllib.request import urlopen
def fetch(path, expected):
    start = time.perf_counter()
    with urlopen("http://127.0.0.1:PORT" + path) as response:
        assert sum(map(len, iter(lambda: response.read(1 << 20), b""))) == expected
    return time.perf_counter() - start
print(statistics.median(fetch("/", 2) for _ in range({REPEATS})), fetch("/large", {MEGABYTES} << 20))
"""


def timed(run):
    start = time.perf_counter()
    printed = run(PROGRAM).stdout
    seconds = time.perf_counter() - start
    assert printed == "2\n", printed
    return seconds


def starts(image, times):
    client = container_client.find(image).command
    bare = [*client, "run", "--rm", "--network=none", *container_client.ulimits(), image, "python3"]
    run_bare = lambda code: subprocess.run([*bare, "-c", code], capture_output=True, text=True)  # noqa: E731
    times["fresh run", "bare container"].append(timed(run_bare))
    for tier, engine in ("native", Python(tier="native")), ("container", Python(image=image)):
        times["fresh run", tier].append(timed(engine.execute))
        with engine.session() as session:
            session.execute("")
            times["follow-up", tier].append(statistics.median(timed(session.execute) for _ in range(REPEATS)))


def through_gate(engine, code):
    with contextlib.closing(engine):
        result = Agent(ScriptedModel(call("python", code=code), "Done."), tools=[engine]).run("Go.")
    return [each.text for each in result.transcript if isinstance(each, ToolResult)][-1]


def connections(image, port, times):
    code, listed = CLIENT.replace("PORT", port), [f"127.0.0.1:{port}"]
    printed = {
        "no proxy": Python(tier="native", network=True).execute(code).stdout,
        "native": Python(tier="native", network=listed).execute(code).stdout,
        "native, in an agent": through_gate(Python(tier="native", network=listed), code),
        "container": Python(image=image, network=listed).execute(code).stdout,
    }
    for way, text in printed.items():
        for work, seconds in zip(("request", f"{MEGABYTES} MB download"), text.split(), strict=True):
            times[work, way].append(float(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", help="an image that is already here, and has python3")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if not options.image:
        from tests.sandbox import image

        os.environ["SEKISHO_CONTAINER_CLIENT"] = image.client() or parser.error("Pass --image, or run it as root.")
        options.image = image.NAME
    if not (confinement := Python(image=options.image).guards()[0]).in_force:
        parser.error(f"{confinement.detail} {confinement.remedy}")
    times = defaultdict(list)
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            for _ in range(options.rounds + 1):
                starts(options.image, times)
                connections(options.image, port, times)
        finally:
            server.kill()
    print(f"cores: {os.cpu_count()}, load: {os.getloadavg()[0]:.1f}")
    peers = {}
    for (work, way), seconds in sorted(times.items(), key=lambda item: item[0][0]):
        ms = 1000 * statistics.median(seconds[1:])  # the first warms caches
        peer, peer_ms = peers.setdefault(work, (way, ms))
        print(f"{work:16} {way:20} {ms:9.2f} ms" + (f"   {ms / peer_ms:.2f} x {peer}" if way != peer else ""))


if __name__ == "__main__":
    main()
