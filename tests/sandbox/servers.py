"""Judge0 and a pool of Azure sessions on loopback, written from their specifications. Both really run the code."""

import asyncio
import base64
import contextlib
import io
import os
import re
import resource
import sys
import tempfile
import uuid
import zipfile
from pathlib import Path

from aiohttp import web

from sekisho.concurrency import block_on
from sekisho.sandbox import Python


class Server:
    """`faults` maps "METHOD /start-of-path" to what happens to the next such requests: a response, or "drop"."""

    def __init__(self, folder):
        self.folder, self.requests, self.faults = folder, [], {}

    @web.middleware
    async def _front(self, request, handler):
        self.requests.append(request)
        for route, faults in self.faults.items():
            if f"{request.method} {request.path}".startswith(route) and faults:
                if (fault := faults.pop(0)) == "drop":
                    request.transport.close()
                    return web.Response()
                return fault
        return self.refusal(request) or await handler(request)

    def count(self, method, path):
        return sum(each.method == method and each.path.startswith(path) for each in self.requests)

    @contextlib.contextmanager
    def running(self):
        async def start():
            app = web.Application(middlewares=[self._front], client_max_size=1 << 27)
            app.add_routes(self.routes())
            runner = web.AppRunner(app, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        runner = block_on(start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            block_on(self.stop())
            block_on(runner.cleanup())


class Judge0Server(Server):
    KEY = "judge0-key-canary"
    LANGUAGES = ((70, "Python (2.7.17)"), (71, "Python (3.8.1)"), (46, "Bash (5.0.0)"), (50, "C (GCC 9.2.0)"))
    PYTHON = os.environ.get("SEKISHO_JUDGE0_PYTHON", sys.executable)

    def __init__(self, folder):
        super().__init__(folder)
        self.submissions, self.bodies = {}, []

    def refusal(self, request):
        return None if request.headers.get("X-Auth-Token") == self.KEY else web.Response(status=401)

    def routes(self):
        return [
            web.get("/languages", self.languages),
            web.post("/submissions", self.create),
            web.get("/submissions/{token}", self.show),
        ]

    async def languages(self, request):
        return web.json_response([{"id": number, "name": name} for number, name in self.LANGUAGES])

    async def create(self, request):
        if request.query.get("wait") == "true":
            return web.json_response({"error": "wait not allowed"}, status=400)
        assert request.query["base64_encoded"] == "true"
        self.bodies.append(body := await request.json())
        for field, most in ("cpu_time_limit", 15), ("wall_time_limit", 20), ("memory_limit", 512_000):
            if body[field] > most:
                return web.json_response({field: [f"must be less than or equal to {most}"]}, status=422)
        self.submissions[token := str(uuid.uuid4())] = asyncio.ensure_future(self.run(body))
        return web.json_response({"token": token}, status=201)

    async def show(self, request):
        assert request.query["base64_encoded"] == "true"
        task = self.submissions[request.match_info["token"]]
        whole = task.result() if task.done() else {"status": {"id": 2, "description": "Processing"}}
        return web.json_response({field: whole.get(field) for field in request.query["fields"].split(",")})

    async def run(self, body):
        box = Path(tempfile.mkdtemp(dir=self.folder))
        (box / "script").write_bytes(base64.b64decode(body["source_code"]))
        if "additional_files" in body:
            zipfile.ZipFile(io.BytesIO(base64.b64decode(body["additional_files"]))).extractall(box)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        program = {71: self.PYTHON, 46: "bash"}[body["language_id"]]
        process = await asyncio.create_subprocess_exec(program, "script", cwd=box, env={"PATH": os.defpath}, **pipes)
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (body["memory_limit"] * 1024,) * 2)
        talk = asyncio.ensure_future(process.communicate(base64.b64decode(body["stdin"])))
        try:
            late = not (await asyncio.wait([talk], timeout=body["wall_time_limit"]))[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            stdout, stderr = await talk
        number, words = (11, "Runtime Error (NZEC)") if process.returncode else (3, "Accepted")
        return {
            "status": {"id": 5, "description": "Time Limit Exceeded"} if late else {"id": number, "description": words},
            "stdout": base64.encodebytes(stdout).decode() or None,
            "stderr": base64.encodebytes(stderr).decode() or None,
            "exit_code": process.returncode,
        }

    async def stop(self):
        for task in self.submissions.values():
            task.cancel()
        await asyncio.gather(*self.submissions.values(), return_exceptions=True)


class AzureServer(Server):
    TOKEN = "azure-token-canary"

    def __init__(self, folder):
        super().__init__(folder)
        self.sessions = {}

    def refusal(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return web.json_response({"error": {"message": f"Bad {request.headers.get('Authorization')}"}}, status=403)
        assert request.query["api-version"] == "2025-10-02-preview"
        assert re.fullmatch(r"\S{4,128}", request.query["identifier"])
        return None

    def routes(self):
        return [
            web.post("/executions", self.execute),
            web.post("/files", self.upload),
            web.get("/files", self.list),
            web.get("/files/{name}/content", self.content),
            web.delete("/session", self.delete),
        ]

    def data(self, request):
        folder = self.folder / request.query["identifier"] / request.query.get("path", "")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    async def execute(self, request):
        body, data = await request.json(), self.data(request)
        assert (body["codeInputType"], body["executionType"]) == ("Inline", "Synchronous")
        assert isinstance(body["timeoutInSeconds"], int)
        engine = Python(workspace=data, timeout=body["timeoutInSeconds"], memory_mb=200)
        session = self.sessions.setdefault(request.query["identifier"], engine.session())
        done = await session.aexecute(body["code"].replace("/mnt/data", str(data)))
        most = body.get("outputStreamsMaxLength", 4096)
        stderr = done.stderr + (
            done.error.partition("\nThe program")[0] if done.error and done.status != "timeout" else ""
        )
        result = {"stdout": done.stdout[:most], "stderr": stderr[:most]}
        result["executionResult"] = "" if done.value is None else done.value
        answer = {"id": "1", "status": "Succeeded" if done.status == "ok" else "Failed", "result": result}
        if done.status == "timeout":
            answer["error"] = {"error": {"code": "Timeout", "message": "The execution timed out."}}
        return web.json_response(answer)

    async def upload(self, request):
        part = (await request.post())["file"]
        (self.data(request) / part.filename).write_bytes(part.file.read())
        return web.json_response({"name": part.filename, "type": "file"})

    async def list(self, request):
        data = self.data(request)
        paths = data.rglob("*") if request.query["recursive"] == "true" else data.iterdir()
        listed = [
            {
                "name": path.name,
                "type": "file" if path.is_file() else "directory",
                "directory": str(path.parent.relative_to(data)),
                "sizeInBytes": path.stat().st_size,
                "lastModifiedAt": str(path.stat().st_mtime_ns),
            }
            for path in paths
        ]
        return web.json_response({"value": listed})

    async def content(self, request):
        return web.Response(body=(self.data(request) / request.match_info["name"]).read_bytes())

    async def delete(self, request):
        if session := self.sessions.pop(request.query["identifier"], None):
            await asyncio.to_thread(session.close)
        return web.Response(status=204)

    async def stop(self):
        while self.sessions:
            await asyncio.to_thread(self.sessions.popitem()[1].close)
