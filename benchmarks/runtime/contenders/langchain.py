from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from benchmarks.runtime import work


def build(url: str, job: work.Job):
    model = ChatOpenAI(model=work.MODEL, base_url=url, timeout=work.TIMEOUT, use_responses_api=job.responses)
    agent = create_agent(model, work.functions(job), system_prompt=work.INSTRUCTIONS)
    config = {"recursion_limit": 2 * job.steps + 1}

    async def ask(prompt: str) -> str:
        given = {"messages": [{"role": "user", "content": prompt}]}
        if not job.stream:
            return (await agent.ainvoke(given, config))["messages"][-1].text
        return "".join([message.text async for message, _ in agent.astream(given, config, stream_mode="messages")])

    return ask
