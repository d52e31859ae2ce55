"""Azure Container Apps dynamic sessions: a pool of hosted Python interpreters."""

import base64
import contextlib
import functools
import io
import math
import os
import posixpath
import re
import secrets
import time
from typing import Any
from urllib.parse import quote

import msgspec

from sekisho.concurrency import block_on, invoke
from sekisho.errors import require
from sekisho.sandbox import remote, workspace
from sekisho.sandbox.engine import Engine
from sekisho.sandbox.job import Files, SandboxJob, SessionRunner, is_relative
from sekisho.sandbox.policy import positive
from sekisho.sandbox.records import Execution, Guard, SandboxError, Status
from sekisho.transcript import File

API_VERSION = "2025-10-02-preview"
SCOPE = "https://dynamicsessions.io/.default"
FOLDER = "/mnt/data"
MAX_SECONDS, MAX_UPLOAD, MAX_DOWNLOAD = 220, 128 << 20, 64 << 20
EXPIRED = "The remote session had been reset before this ran: earlier variables are gone, and files may be."


class AzureResult(msgspec.Struct, rename="camel"):
    stdout: str | None = None
    stderr: str | None = None
    execution_result: Any = None


class AzureExecution(msgspec.Struct):
    status: str
    error: dict[str, Any] | None = None
    result: AzureResult | None = None


class AzureFile(msgspec.Struct, rename="camel", frozen=True):
    name: str
    type: str = "file"
    directory: str | None = None
    size_in_bytes: int | None = None
    last_modified_at: str = ""

    @property
    def path(self) -> str:
        return posixpath.normpath(f"./{(self.directory or '').removeprefix(FOLDER)}/{self.name}")


class AzureFileList(msgspec.Struct):
    value: list[AzureFile]


class AzureSessions(Engine):
    """Python run in a session pool.

    Args:
        endpoint: The pool's management endpoint, else `AZURE_SESSIONS_ENDPOINT`.
        credential: An azure-identity credential, or a function that returns a token; either may be async. Left out,
            it is `DefaultAzureCredential`.
    """

    language = "python"
    _summary = "Run Python code. Print what you need to see. Variables persist."
    _effect, _sends = "write", True  # whether the pool may reach the network is its own setting, unknown here

    def __init__(
        self, endpoint: str | None = None, *, credential: Any = None, timeout: float = 60, files: Files = ()
    ) -> None:
        super().__init__(files)
        variable, hint = "AZURE_SESSIONS_ENDPOINT", "The identity needs the role Azure ContainerApps Session Executor."
        self._service = remote.RemoteService("Azure", endpoint or os.environ.get(variable), variable, hint)
        if positive("timeout", timeout) > MAX_SECONDS:
            raise ValueError(f"Azure allows a program at most {MAX_SECONDS} s. Lower timeout.")
        if not (credential is None or callable(credential) or hasattr(credential, "get_token")):
            raise TypeError("credential is an azure-identity credential, or a function that returns a token.")
        self._timeout, self._credential = timeout, credential
        self._token: str = ""
        self._expires = 0.0

    def guards(self) -> list[Guard]:
        network = Guard("network", False, "The pool decides, and is not asked.", "Set it to EgressDisabled.")
        return self._service.guards(network)

    def _runner(self) -> SessionRunner:
        return _AzureRunner(self)

    async def _bearer(self) -> str:
        if time.time() < self._expires - 300:
            return self._token
        self._credential = self._credential or require("azure.identity", "azure").DefaultAzureCredential()
        try:
            if not hasattr(self._credential, "get_token"):
                return str(await invoke(self._credential)).strip()
            token = await invoke(self._credential.get_token, SCOPE)
        except Exception as error:
            raise SandboxError(f"No token for Azure: {error} Sign in with `az login`, or pass credential=.") from error
        self._token, self._expires = str(token.token), token.expires_on
        return self._token


class _AzureRunner:
    def __init__(self, engine: AzureSessions) -> None:
        self._engine = engine
        self._identifier = ""
        self._stamp = ""

    async def _connect(self) -> "contextlib.AbstractAsyncContextManager[remote.ServiceClient]":
        headers = {"Authorization": f"Bearer {await self._engine._bearer()}"}
        self._identifier = self._identifier or secrets.token_hex(24)  # whoever knows it can enter the session
        return self._engine._service.connect(headers, {"api-version": API_VERSION, "identifier": self._identifier})

    def run(self, job: SandboxJob) -> Execution:
        for file in job.files:
            if len(file.data) > MAX_UPLOAD:
                raise ValueError(f"{file.name} is over Azure's limit of {MAX_UPLOAD >> 20} MB. Compress or split it.")
        try:
            return remote.until_stopped(job, self._run)
        finally:
            if job.stop.is_set():  # deleting the session is the only way to stop its program
                self.close()

    async def _run(self, job: SandboxJob) -> Execution:
        async with await self._connect() as client:
            notes = await self._prepare(client, job)
            for file in job.files:
                folder, name = posixpath.split(file.name)
                await client.request(
                    "POST", "/files", _folder_query(folder), data=functools.partial(_form, name, file.data)
                )
            before = await _list(client)
            execution = self._execution(await self._execute(client, job.code))
            files, left_out = await _download(client, await _list(client) - before)
        return execution.replace(files=execution.files + files, notes=notes + left_out)

    async def _prepare(self, client: remote.ServiceClient, job: SandboxJob) -> tuple[str, ...]:
        """Set the inputs. An expired session starts afresh without a word, so a stamp is left in it and read back."""
        expected, stamp = self._stamp, secrets.token_hex(8)
        code = (
            f"__import__('os').chdir({FOLDER!r}) if '_sekisho' not in globals() else None\n"
            f"globals().update({remote.python_literal(job.inputs)})\n"
            f"print(globals().get('_sekisho', ''), end=''); _sekisho = {stamp!r}"
        )
        if (execution := self._execution(await self._execute(client, code))).status != "ok":
            raise SandboxError(f"The pool could not run Python: {execution.error} Is it a code interpreter pool?")
        self._stamp = stamp
        return () if execution.stdout.strip() == expected else (EXPIRED,)

    async def _execute(self, client: remote.ServiceClient, code: str) -> AzureExecution:
        request = {
            "codeInputType": "Inline",
            "executionType": "Synchronous",
            "code": code,
            "timeoutInSeconds": math.ceil(self._engine._timeout),
            "outputStreamsMaxLength": remote.MAX_OUTPUT,
        }
        seconds = self._engine._timeout + remote.REQUEST_SECONDS
        return await client.read(AzureExecution, "POST", "/executions", json=request, seconds=seconds)

    def _execution(self, outcome: AzureExecution) -> Execution:
        result = outcome.result or AzureResult()
        stdout, stderr = (remote.capped((text or "").encode()) for text in (result.stdout, result.stderr))
        value = None if result.execution_result == "" else result.execution_result
        if outcome.status == "Succeeded":
            if image := _image(value):
                return Execution("ok", stdout, stderr, files=(image,))
            return Execution("ok", stdout, stderr, value)
        # The specification names no status for a time or memory limit, so the service's own words decide.
        detail = (outcome.error or {}).get("error", outcome.error)
        said = str(detail.get("message", "")) if isinstance(detail, dict) else ""
        last_line = stderr.strip().rpartition("\n")[2]
        status: Status = "error"
        if re.search(r"(?i)timed? ?out", said) or re.match(r"(?i)(request|execution) timed out", last_line):
            status = "timeout"
        elif last_line.startswith("MemoryError"):
            status = "memory"
        return Execution(status, stdout, stderr, error=said or last_line or f"Azure's status was {outcome.status}.")

    def reset(self) -> None:
        pass  # it has no tools, so no program is ever left blocked

    suspend = reset

    def close(self) -> None:
        async def delete() -> None:
            async with await self._connect() as client:
                await client.request("DELETE", "/session", seconds=5)

        if self._identifier:
            with contextlib.suppress(SandboxError, RuntimeError):  # the pool reclaims it in time anyway
                block_on(delete())
            self._identifier = ""


def _folder_query(folder: str) -> dict[str, str]:
    return {"path": folder} if folder else {}


def _form(name: str, data: bytes) -> Any:
    import aiohttp

    form = aiohttp.FormData(quote_fields=False)
    form.add_field("file", io.BytesIO(data), filename=name, content_type="application/octet-stream")
    return form


async def _list(client: remote.ServiceClient) -> set[AzureFile]:
    listing = await client.read(AzureFileList, "GET", "/files", query={"recursive": "true"})
    return {each for each in listing.value if each.type.lower() == "file" and is_relative(each.path)}


async def _download(client: remote.ServiceClient, changed: set[AzureFile]) -> tuple[tuple[File, ...], tuple[str, ...]]:
    files: list[File] = []
    left_out, room = [], MAX_DOWNLOAD
    for each in sorted(changed, key=lambda each: each.path):
        folder, name = posixpath.split(each.path)
        data = None
        if len(files) < workspace.MAX_FILES and (each.size_in_bytes or 0) <= room:
            with contextlib.suppress(SandboxError):  # the program has run, and its result must not be lost to this
                data = await client.request("GET", f"/files/{quote(name, safe='')}/content", _folder_query(folder))
        if data is None:
            left_out.append(each.path)
        else:
            files.append(File(each.path, data))
            room -= len(data)
    return tuple(files), workspace.note_left_out(left_out, f"{MAX_DOWNLOAD >> 20} MB")


def _image(value: Any) -> File | None:
    if isinstance(value, dict) and value.get("type") == "image" and str(value.get("format", "png")).isalnum():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return File(f"result.{value.get('format', 'png')}", base64.b64decode(value["base64_data"]))
    return None
