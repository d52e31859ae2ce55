"""Context figures: a long run in a small window, and tool search. None is a timing.

    SEKISHO_DATA=FOLDER python -m benchmarks.context

Tokens are counted by SmolLM2's tokenizer, over the JSON that goes on the wire.
"""

import asyncio
import functools
import itertools
import json
import os
import random
from pathlib import Path

from aiohttp import web
from tokenizers import Tokenizer

from benchmarks.evals.bfcl import tool_from
from benchmarks.evals.evaluation import read_lines
from sekisho import Agent, Budget, Tool, tool
from sekisho.context import Mask, Summarize, ToolSearch, Window
from sekisho.models import OpenAIChat
from sekisho.testing import ScriptedModel, call

STEPS, WINDOW = 1_000, 8_000
TASK = "Check every order, and tell me which are late."


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").compile()


def tokens(text):
    return len(tokenizer().encode(text))


@tool(effect="read", evaluation=lambda order: "It is late: note its number." if order["late"] else None)
async def order(number: int) -> dict:
    """Look up an order."""
    chance = random.Random(number)
    lines = [
        {"item": chance.choice(["green tea", "rice bowl", "iron kettle"]), "yen": chance.randrange(100, 99_999)}
        for _ in range(chance.randint(1, 12))
    ]
    return {"number": number, "late": chance.random() < 0.2, "lines": lines}


def is_valid(messages):
    """The instructions and the task are there, and each call is followed at once by its one result."""
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if not waiting or message["tool_call_id"] != waiting.pop(0):
                return False
        elif waiting:
            return False
        else:
            waiting = [each["id"] for each in message.get("tool_calls") or ()]
    return not waiting and messages[0]["role"] == "system" and TASK in json.dumps(messages)


class Server:
    """Speaks Chat Completions, refuses what is past its window, and keeps what it was sent."""

    def __init__(self):
        self.bodies, self.sizes, self.invalid, self.refused = [], [], 0, 0

    async def answer(self, request):
        body = await request.text()
        sent, size = json.loads(body), tokens(body)
        if size > WINDOW:
            self.refused += 1
            return web.json_response({"error": {"message": "Too long.", "code": "context_length_exceeded"}}, status=400)
        self.sizes.append(size)
        message = {"role": "assistant", "content": "Some orders were late."}
        if "tools" in sent:
            self.bodies.append(body)
            self.invalid += not is_valid(sent["messages"])
            if (step := len(self.bodies)) < STEPS:
                function = {"name": "order", "arguments": json.dumps({"number": step})}
                message |= {
                    "content": None,
                    "tool_calls": [{"id": f"c{step}", "type": "function", "function": function}],
                }
        usage = {"prompt_tokens": size, "completion_tokens": 10}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})

    def repeated(self):
        """The share of bytes that repeat the start of the request before."""
        shared = sum(len(os.path.commonprefix(pair)) for pair in itertools.pairwise(self.bodies))  # noqa: RUF071
        return shared / sum(map(len, self.bodies))


async def long_run(name, context, **settings):
    server, app = Server(), web.Application()
    app.router.add_post("/v1/chat/completions", server.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    model = OpenAIChat("counter", base_url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", api_key="-", **settings)
    agent = Agent(model, instructions="You check orders.", tools=[order], context=context, budget=Budget(steps=None))
    result = await agent.arun(TASK)
    await runner.cleanup()
    cells = [result.status, len(server.bodies), max(server.sizes), server.invalid, server.refused]
    print(f"| {name} | {' | '.join(map(str, cells))} | {server.repeated():.1%} |", flush=True)


async def after_search(tools, query):
    """The requests before and after one search."""
    model = ScriptedModel(call("search_tools", query=query), "ok")
    await Agent(model, tools=tools, context=[ToolSearch(results=5)]).arun(query)
    return model.requests


async def recall(data):
    rows = read_lines(data / "bfcl" / "multiple.jsonl")
    answers = {row["id"]: row["ground_truth"][0] for row in read_lines(data / "bfcl" / "multiple.answers.jsonl")}
    functions = {function["name"]: function for row in rows for function in row["function"]}
    # With "_" for the dots that providers refuse, two pairs of names would become one.
    tools = [tool_from(function | {"name": name.replace(".", "-")}) for name, function in functions.items()]
    hits = 0
    for row in rows:
        _, after = await after_search(tools, row["question"][0][0]["content"])
        hits += next(iter(answers[row["id"]])).replace(".", "-") in {spec.name for spec in after.tools}
    print(f"BFCL: among {len(tools)} tools, the right one is in the top five for {hits} of {len(rows)} questions.")


def definition_tokens(specs):
    return tokens(json.dumps([[spec.name, spec.description, spec.schema] for spec in specs], separators=(",", ":")))


async def savings(data):
    listed = json.loads((data / "github-mcp" / "tools.json").read_bytes())
    tools = [
        Tool.from_schema(
            name=each["name"], summary=each["description"], schema=each["inputSchema"], handler=lambda **_: ""
        )
        for each in listed
    ]
    whole = definition_tokens(each.spec for each in tools)
    searches = [await after_search(tools, each.name.replace("_", " ")) for each in tools]
    loaded = [definition_tokens(after.tools) for _, after in searches]
    print(f"GitHub: all {len(tools)} definitions take {whole:,} tokens. With search:")
    for when, count in {
        "before a search": definition_tokens(searches[0][0].tools),
        "after a search for one tool's name, on average": sum(loaded) // len(loaded),
        "after the dearest such search": max(loaded),
    }.items():
        print(f"  {when}: {count:,} ({1 - count / whole:.1%} fewer)")


async def main():
    print("| Policy | Status | Steps | Largest request | Invalid | Refused as too long | Bytes that repeat |")
    print("|---|---|---|---|---|---|---|")
    await long_run("None; the model's window is known", [], context_window=WINDOW)
    await long_run("None; the window is not known", [])
    await long_run("`Window(tokens=7500)`", [Window(tokens=7500)])
    await long_run("`Summarize(tokens=2000)`", [Summarize(tokens=2000)], context_window=WINDOW)
    await long_run("`Mask(keep=10)`", [Mask(keep=10)], context_window=WINDOW)
    if not (data := os.environ.get("SEKISHO_DATA")):
        raise SystemExit("For the figures on tool search, set SEKISHO_DATA to a folder with bfcl/ and github-mcp/.")
    await recall(Path(data))
    await savings(Path(data))


if __name__ == "__main__":
    asyncio.run(main())
