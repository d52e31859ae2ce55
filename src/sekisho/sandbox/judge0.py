"""Judge0, a service that compiles and runs one program at a time, in many languages."""

import asyncio
import base64
import contextlib
import io
import json
import os
import re
import secrets
import shlex
import time
import zipfile
from typing import Any

import msgspec

from sekisho.sandbox import remote, workspace
from sekisho.sandbox.engine import Engine
from sekisho.sandbox.forkserver import CHILD
from sekisho.sandbox.interpreter import Done
from sekisho.sandbox.job import Files, SandboxJob, SessionRunner, is_relative
from sekisho.sandbox.policy import positive
from sekisho.sandbox.records import Execution, Guard, SandboxError
from sekisho.transcript import File

QUEUED, RUNNING, ACCEPTED, TIME_LIMIT, COMPILE_ERROR, INTERNAL_ERROR, BAD_EXECUTABLE = 1, 2, 3, 5, 6, 13, 14
FIELDS = "status,stdout,stderr,compile_output,message,exit_code,exit_signal,memory"
QUEUE_SECONDS = 120
STOCK_EXTRACT_KB = 10_240
NO_VARIABLES = "Each program here starts afresh: earlier variables are gone."


class Judge0Language(msgspec.Struct):
    id: int
    name: str


class Judge0Limits(msgspec.Struct):
    max_extract_size: int = STOCK_EXTRACT_KB


class Judge0Receipt(msgspec.Struct):
    token: str


class Judge0Status(msgspec.Struct):
    id: int
    description: str = ""


class Judge0Submission(msgspec.Struct):
    status: Judge0Status
    stdout: str | None = None
    stderr: str | None = None
    compile_output: str | None = None
    message: str | None = None
    exit_code: int | None = None
    exit_signal: int | None = None
    memory: float | None = None


class PythonReport(msgspec.Struct):
    done: Done
    files: dict[str, bytes]
    left_out: list[str]


class Judge0(Engine):
    """Code run on a Judge0 server. Variables never persist; for Python, a session's files do.

    Args:
        url: The server, else `JUDGE0_URL`. There is no default.
        language: As the server names it, in any case. Its newest version is used.
        language_id: A particular one from the server's `/languages`.
        api_key: Else `JUDGE0_API_KEY`. It is sent as `key_header`, or as RapidAPI wants it.
    """

    _keeps_variables = False

    def __init__(
        self,
        url: str | None = None,
        *,
        language: str = "python",
        language_id: int | None = None,
        api_key: str | None = None,
        key_header: str = "X-Auth-Token",
        timeout: float = 10,
        memory_mb: int = 256,
        network: bool = False,
        files: Files = (),
    ) -> None:
        super().__init__(files)
        url = url or os.environ.get("JUDGE0_URL")
        self._service = remote.RemoteService("Judge0", url, "JUDGE0_URL", "Check api_key= or JUDGE0_API_KEY.")
        self.language, self._language_id = language.lower(), language_id
        self._summary = f"Run a whole {language} program. Print what you need to see."
        self._timeout, self._memory_kb = positive("timeout", timeout), int(positive("memory_mb", memory_mb) * 1000)
        self._sends, self._effect = network, "write" if network else "workflow"
        key = (api_key or os.environ.get("JUDGE0_API_KEY", "")).strip()
        self._headers = {key_header: key} if key else {}
        if key and self._service.host.endswith(".rapidapi.com"):
            self._headers = {"x-rapidapi-key": key, "x-rapidapi-host": self._service.host}

    def guards(self) -> list[Guard]:
        if self._sends:
            return self._service.guards(Guard("network", False, "Granted.", "Leave out network=True."))
        return self._service.guards(Guard("network", True, "Each submission asks for none."))

    def _runner(self) -> SessionRunner:
        return _Judge0Runner(self)

    async def _submit(self, job: SandboxJob) -> Execution:
        mark = secrets.token_hex(16)
        async with self._service.connect(self._headers, {"base64_encoded": "true"}) as client:
            self._language_id = self._language_id or _newest(
                self.language, await client.read(list[Judge0Language], "GET", "/languages")
            )
            await _check_size(client, job.files)
            # Polling works on every server, and waiting only where the operator allows it.
            token = (await client.read(Judge0Receipt, "POST", "/submissions", json=self._request(job, mark))).token
            if not re.fullmatch(r"[\w-]+", token):
                raise SandboxError("Judge0 gave a token that cannot be part of a URL. Is the address right?")
            deadline, pause = time.monotonic() + self._timeout + QUEUE_SECONDS, 0.03
            while time.monotonic() < deadline:
                await asyncio.sleep(pause := min(pause * 1.5, 1))
                submission = await client.read(
                    Judge0Submission, "GET", f"/submissions/{token}", query={"fields": FIELDS}
                )
                if submission.status.id not in (QUEUED, RUNNING):
                    return self._execution(submission, mark)
        raise SandboxError(f"Judge0 left the program waiting for {QUEUE_SECONDS} s. Check that its workers run.")

    def _request(self, job: SandboxJob, mark: str) -> dict[str, Any]:
        request = {
            "language_id": self._language_id,
            "source_code": _encode(_source(self.language, job, mark).encode()),
            "stdin": _encode(json.dumps(job.inputs).encode() if job.inputs and self.language != "python" else b""),
            "cpu_time_limit": self._timeout,
            "wall_time_limit": max(self._timeout, 1),  # the least that a server accepts
            "memory_limit": self._memory_kb,
            "enable_network": self._sends,
        }
        return request | ({"additional_files": _encode(_zip(job.files))} if job.files else {})

    def _execution(self, submission: Judge0Submission, mark: str) -> Execution:
        state, message = submission.status, remote.capped(_decode(submission.message)).strip()
        if state.id in (INTERNAL_ERROR, BAD_EXECUTABLE):
            raise SandboxError(
                f"Judge0 itself failed, and the program is not at fault: {state.description}. {message} "
                "On a server of your own, check its workers' logs and its cgroup settings."
            )
        printed, _, report = _decode(submission.stdout).partition(b"\n" + mark.encode())
        report, _, late = report.partition(b"\n")
        execution = Execution("ok", remote.capped(printed + late), remote.capped(_decode(submission.stderr)))
        if state.id == ACCEPTED:
            return _with_report(execution, report) if report else execution
        if state.id == TIME_LIMIT:
            error = f"The program was stopped at its time limit of {self._timeout:g} s."
            return execution.replace(status="timeout", error=error)
        if state.id == COMPILE_ERROR:
            return execution.replace(status="error", error=remote.capped(_decode(submission.compile_output)))
        # No status stands for memory: the kernel's kill looks like any other.
        killed = submission.exit_code == 137 or submission.exit_signal == 9
        if killed and (submission.memory or 0) >= 0.9 * self._memory_kb:
            error = f"The program ran into its memory limit of {self._memory_kb // 1000} MB."
            return execution.replace(status="memory", error=error)
        return execution.replace(status="error", error=f"{state.description}. {message}".strip())


class _Judge0Runner:
    def __init__(self, engine: Judge0) -> None:
        self._engine = engine
        self._files: dict[str, File] = {}
        self._ran = False

    def run(self, job: SandboxJob) -> Execution:
        earlier, self._files = self._files, self._files | {file.name: file for file in job.files}
        job.files = tuple(self._files.values())
        try:
            execution = remote.until_stopped(job, self._engine._submit)
        except SandboxError:
            self._files = earlier  # a file that the server refused would make it refuse every later program too
            raise
        self._files |= {file.name: file for file in execution.files}
        ran, self._ran = self._ran, True
        return execution.replace(notes=(*execution.notes, NO_VARIABLES)) if ran and execution.error else execution

    def reset(self) -> None:
        pass  # it has no tools, so no program is ever left blocked

    suspend = reset

    def close(self) -> None:
        self._files = {}


async def _check_size(client: remote.ServiceClient, files: tuple[File, ...]) -> None:
    """A server that cannot unpack the files says nothing, and runs the program on what it has of them."""
    size, limits = sum(len(file.data) for file in files), Judge0Limits()
    if size > limits.max_extract_size * 1024:
        with contextlib.suppress(SandboxError):  # An operator may have raised the limit, and may hide this route.
            limits = await client.read(Judge0Limits, "GET", "/config_info")
    if size > limits.max_extract_size * 1024:
        raise SandboxError(
            f"The files have {size:,} bytes, and this Judge0 unpacks at most {limits.max_extract_size * 1024:,}. "
            "Send fewer or smaller files, or raise MAX_EXTRACT_SIZE on the server."
        )


def _newest(language: str, offered: list[Judge0Language]) -> int:
    matching = [each for each in offered if each.name.partition(" (")[0].lower() == language]
    if not matching:
        names = ", ".join(sorted({each.name.partition(" (")[0] for each in offered}))
        raise SandboxError(f"This Judge0 has no language {language!r}. Pass language_id=, or one of: {names}.")
    return max(matching, key=lambda each: [int(number) for number in re.findall(r"\d+", each.name)]).id


def _source(language: str, job: SandboxJob, mark: str) -> str:
    """The program with its inputs. They share its first line, so that line numbers stay true."""
    if language == "python":
        # Run in a namespace of their own, since the program takes over __main__.
        harness = "\n".join((CHILD / name).read_text("utf-8") for name in ("cell.py", "oneshot.py"))
        work = remote.python_literal({"code": job.code, "inputs": job.inputs, "tools": {}})
        harness += f"\nreport(lambda: Notebook(None).run({work}), {mark!r})"
        return f"exec(compile({harness!a}, '<sekisho>', 'exec'), {{'__name__': '_sekisho'}})"
    if language == "javascript" and job.inputs:
        return f"Object.assign(globalThis, JSON.parse({json.dumps(json.dumps(job.inputs))})); {job.code}"
    if language == "bash":
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in job.inputs.items()}
        return "".join(f"export {name}={shlex.quote(text)}; " for name, text in texts.items()) + job.code
    return job.code


def _with_report(execution: Execution, line: bytes) -> Execution:
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        report = msgspec.json.decode(line, type=PythonReport)
        if all(map(is_relative, report.files)):
            files = tuple(File(name, data) for name, data in report.files.items())
            done, notes = report.done, workspace.note_left_out(report.left_out, "500 KB")
            return execution.replace(status=done.status, value=done.value, error=done.error, files=files, notes=notes)
    return execution.replace(status="error", error="The program's report of its own result was unreadable.")


def _zip(files: tuple[File, ...]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for file in files:
            writer.writestr(file.name, file.data)
    return archive.getvalue()


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode(text: str | None) -> bytes:
    try:
        return base64.b64decode(text or "")
    except ValueError:
        raise SandboxError("Judge0 was asked for base64 and sent something else. Is the address right?") from None
