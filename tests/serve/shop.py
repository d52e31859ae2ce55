"""An agent whose model does what the prompt says, its users, and a client for them."""

import asyncio
import json

from sekisho import Agent, Context, UncertainError, tool
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, ToolResult

USERS = {
    "ann": {"name": "ann"},
    "bob": {"name": "bob"},
    "staff": {"name": "sam", "roles": ["staff"]},
    "legal": {"name": "lee", "roles": ["legal"]},
    "operator": {"name": "oda", "operator": True},
    "curious": {"name": "cy", "sees_tools": True},
    "southern-ann": {"name": "ann", "tenant": "south"},
    "southern-boss": {"name": "sol", "tenant": "south", "roles": ["*"], "operator": True},
    "ann-with-deps": {"name": "ann", "deps": "from ann's request"},
    "staff-with-deps": {"name": "sam", "roles": ["staff"], "deps": "from sam's request"},
}


async def authenticate(request):
    from sekisho.serve import Identity

    user = USERS.get(request.headers.get("authorization", "").removeprefix("Bearer ") or request.cookies.get("user"))
    return user and Identity(**user)


def do(name, **args):
    """A prompt that makes the model call a tool."""
    return json.dumps([name, args])


def obey(request):
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return f"The call is {last.status}."
    if not last.text.startswith("["):
        return f"You said: {last.text}"
    name, args = json.loads(last.text)
    return Reply("One moment.", (call(name, **args),))


class Shop:
    def __init__(self):
        self.paid, self.deps, self.go_on = [], [], asyncio.Event()

        @tool
        async def pay(amount: int, ctx: Context, ask: list[str] = (), wait: bool = True, seconds: float = 0) -> str:
            """Pay, once each role in `ask` has approved."""
            self.paid.append(amount)
            self.deps.append(ctx.deps)
            if amount == 13:
                raise UncertainError("The bank at SECRET-HOST did not answer.")
            return "SECRET-RECEIPT"

        @pay.guard
        async def policy(amount: int, ask: list[str], wait: bool, seconds: float, ctx: Context):
            if amount > 1000:
                ctx.terminate("SECRET-RULE")
            for role in ask:
                ctx.require_approval(f"Reason for {role or 'you'}.", role=role, wait=wait, expires_in=seconds or None)

        @tool(effect="read")
        async def seats(ctx: Context) -> int:
            """Ask how many seats."""
            self.paid.append(count := ctx.ask("How many seats?", int))
            return count

        @tool(effect="read")
        async def linger() -> str:
            """Wait until the test says."""
            await self.go_on.wait()
            return "Done."

        self.model = ScriptedModel(obey, repeat=True)
        self.agent = Agent(self.model, tools=[pay, seats, linger], instructions="SECRET-INSTRUCTIONS")


class Desk:
    def __init__(self, client, url):
        self.client, self.url = client, url

    async def ask(self, user, path, body=None, headers=None):
        """The status, and the JSON or the list of events."""
        headers = {"authorization": f"Bearer {user}", **(headers or {})}
        method = "GET" if body is None else "POST"
        async with self.client.request(method, self.url + path, json=body, headers=headers) as response:
            text = await response.text()
        if response.content_type != "text/event-stream":
            return response.status, text and json.loads(text)
        lines = [line[6:] for line in text.split("\n") if line.startswith("data: ") and line != "data: [DONE]"]
        return response.status, [json.loads(line) for line in lines]

    async def ok(self, *arguments, **options):
        status, body = await self.ask(*arguments, **options)
        assert status < 300, body
        return body

    async def refusal(self, *arguments, **options):
        status, body = await self.ask(*arguments, **options)
        assert status >= 400, body
        return status, body["error"]["code"]

    async def start(self, user, prompt, thread="t", **more):
        return (await self.ok(user, "/api/runs", {"prompt": prompt, "thread": thread, **more}))["run_id"]

    async def events(self, user, run_id):
        return await self.ok(user, f"/api/runs/{run_id}/events")

    async def say(self, user, prompt, thread="t"):
        return await self.events(user, await self.start(user, prompt, thread))

    async def question(self, user, prompt, thread="t"):
        return (await self.say(user, prompt, thread))[-1]["questions"][0]

    async def inbox(self, user):
        return (await self.ok(user, "/api/questions"))["questions"]

    async def answer(self, user, question, kind="approve", **more):
        body = {"answers": {question["id"]: {"type": kind, **more}}}
        return await self.ask(user, f"/api/runs/{question['run_id']}/answers", body)

    async def settle(self, user, question, kind="approve", owner="ann", **more):
        """Answer, and give the events that the owner then gets."""
        status, body = await self.answer(user, question, kind, **more)
        assert status == 202, body
        return await self.ok(owner, f"/api/runs/{body['run_id']}/events?after={body['after']}")
