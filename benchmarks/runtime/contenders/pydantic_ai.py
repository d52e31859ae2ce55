from openai import AsyncOpenAI
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runtime import work


def build(url: str, job: work.Job):
    adapter = OpenAIResponsesModel if job.responses else OpenAIChatModel
    model = adapter(work.MODEL, provider=OpenAIProvider(openai_client=AsyncOpenAI(base_url=url, timeout=work.TIMEOUT)))
    agent = Agent(model, instructions=work.INSTRUCTIONS, tools=work.functions(job))
    limits = UsageLimits(request_limit=job.steps)

    async def watch(ctx, events) -> None:
        async for _ in events:
            pass

    async def ask(prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=limits, event_stream_handler=watch if job.stream else None)).output

    return ask
