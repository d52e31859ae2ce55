from agno.agent import Agent
from agno.models.openai import OpenAIChat, OpenAIResponses

from benchmarks.runtime import work


def build(url: str, job: work.Job):
    model = (OpenAIResponses if job.responses else OpenAIChat)(work.MODEL, base_url=url, timeout=work.TIMEOUT)
    agent = Agent(model=model, instructions=work.INSTRUCTIONS, tools=work.functions(job), telemetry=False)

    async def ask(prompt: str) -> str:
        if not job.stream:
            return (await agent.arun(prompt)).content
        return "".join([event.content or "" async for event in agent.arun(prompt, stream=True)])

    return ask
