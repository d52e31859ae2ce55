"""Sekisho with the gate on: a guard on every tool, and a harness that looks at every prompt, call and result."""

import os

from benchmarks.runtime import work
from sekisho import Agent, Budget, Call, Context, Harness, tool
from sekisho.models import OpenAIChat, OpenAIResponses


def within_limit(limit: int, ctx: Context) -> None:
    if limit > 100:
        ctx.deny("That is too many rows.")


class BlockingRules(Harness):
    def before_prompt(self, prompt: str, ctx: Context) -> None:
        if "password" in prompt:
            ctx.terminate("Passwords are not for the model.")

    def before_tool(self, call: Call, ctx: Context) -> None:
        if "salary" in call.args["query"]:
            ctx.deny("Salaries are private.")

    def after_tool(self, call: Call, result: str, ctx: Context) -> str:
        return result.replace("4111 1111", "****")


class Rules(BlockingRules):
    async def before_prompt(self, prompt: str, ctx: Context) -> None:
        super().before_prompt(prompt, ctx)

    async def before_tool(self, call: Call, ctx: Context) -> None:
        super().before_tool(call, ctx)

    async def after_tool(self, call: Call, result: str, ctx: Context) -> str:
        return super().after_tool(call, result, ctx)


async def guard(limit: int, ctx: Context) -> None:
    within_limit(limit, ctx)


def build(url: str, job: work.Job):
    tools = [tool(each, effect="read" if each.__name__.startswith("find") else "write") for each in work.functions(job)]
    for each in tools:
        each.guard(within_limit if job.blocking else guard)
    adapter = OpenAIResponses if job.responses else OpenAIChat
    # Left to itself, Sekisho trims a history that outgrows the model's window. Here it must send all of it.
    model = adapter(work.MODEL, base_url=url, timeout=work.TIMEOUT, context_window=10**9)
    agent = Agent(
        model,
        instructions=work.INSTRUCTIONS,
        tools=tools,
        harness=[BlockingRules() if job.blocking else Rules()],
        budget=Budget(steps=job.steps),
        journal=os.path.join(os.environ["TMPDIR"], "runs.db") if job.journal else None,
    )

    async def ask(prompt: str) -> str:
        if not job.stream:
            return (await agent.arun(prompt)).output
        async for event in agent.stream(prompt):
            last = event
        return last.output

    return ask
