"""The same agent behind each contender's AG-UI route: python -m benchmarks.serving.apps NAME MODEL_URL PORT FOLDER"""

import sys

import uvicorn

MODEL = "gpt-4o"
INSTRUCTIONS = "You are a shop's support desk."


async def find_order(order_id: str) -> str:
    """Look an order up."""
    return f"Order {order_id} has been sent."


def sekisho(url: str, journal: str | None):
    from sekisho import Agent, tool
    from sekisho.models import OpenAIChat
    from sekisho.serve import Identity, create_app

    async def authenticate(request):
        return Identity(request.headers["authorization"], sees_tools=True)  # The peer shows calls to everyone.

    tools = [tool(find_order, effect="read")]
    agent = Agent(
        OpenAIChat(MODEL, base_url=url, api_key="none"), instructions=INSTRUCTIONS, tools=tools, journal=journal
    )
    return create_app(agent, authenticate)


def pydantic_ai(url: str):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[find_order])

    async def run(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return Starlette(routes=[Route("/ag-ui", run, methods=["POST"])])


if __name__ == "__main__":
    name, url, port, folder = sys.argv[1:]
    journal = f"{folder}/runs.db" if name == "sekisho-sqlite" else None
    app = pydantic_ai(url) if name == "pydantic-ai" else sekisho(url, journal)
    uvicorn.run(app, port=int(port), log_level="warning", http="h11", loop="asyncio", timeout_keep_alive=600)
