"""Running a program that really forks, in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = '''
import asyncio, gc, json, multiprocessing, os, signal, sys, threading, time, warnings
from sekisho import Agent
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import ToolResult

warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def in_child(work):
    """As a pre-forking server's worker does: it leaves through atexit and every finaliser."""
    if not (child := os.fork()):
        signal.alarm(40)
        work()
        gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

def in_process(work):
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == 0

def leave_a_child():
    if not os.fork():
        print("forked", flush=True)
        time.sleep(60)
        os._exit(0)

def calling(tool, **options):
    """An agent that calls the tool with its prompt as the arguments, and a function that gives the result."""
    def reply(request):
        last = request.messages[-1]
        return last.text if isinstance(last, ToolResult) else call(tool.name, **json.loads(last.text))
    agent = Agent(ScriptedModel(reply, repeat=True), tools=[tool], **options)
    return lambda thread="t", **arguments: agent.run(json.dumps(arguments), thread=thread).output
'''

both_ways = pytest.mark.parametrize("fork", ["in_child", "in_process"])


def command(program, *arguments):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(program), *map(str, arguments)]


def succeeds(program, *arguments):
    done = subprocess.run(command(program, *arguments), capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


@contextlib.contextmanager
def running(program, *arguments):
    """A host, and at the end the death of the children that it left."""
    with subprocess.Popen(command(program, *arguments), stdout=subprocess.PIPE, text=True, process_group=0) as host:
        try:
            yield host
        finally:
            os.killpg(host.pid, signal.SIGKILL)


def has_ended(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True
