from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.runtime import work


def build(url: str, job: work.Job):
    set_tracing_disabled(True)
    adapter = OpenAIResponsesModel if job.responses else OpenAIChatCompletionsModel
    model = adapter(work.MODEL, AsyncOpenAI(base_url=url, timeout=work.TIMEOUT))
    tools = [function_tool(each) for each in work.functions(job)]
    agent = Agent(name="agent", model=model, instructions=work.INSTRUCTIONS, tools=tools)

    async def ask(prompt: str) -> str:
        if not job.stream:
            return (await Runner.run(agent, prompt, max_turns=job.steps)).final_output
        result = Runner.run_streamed(agent, prompt, max_turns=job.steps)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return ask
