"""What mypy makes of a user's program. An `ignore` that is not needed is an error too, so each marks a real one."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type

from sekisho import Agent, Call, Context, Harness, Partial, Result

@dataclass
class Invoice:
    yen: int

@dataclass
class Cart:
    items: list[str]

agent = Agent("local", output=Invoice, state=Cart)
assert_type(agent.run("Go.").output, Invoice)
assert_type(agent.run("Go.", thread="t", deps=1).state, Cart)
assert_type(agent.run("Go.", output=list[int]).output, list[int])
assert_type(agent.resume("r").output, Invoice)
assert_type(Agent("local").run("Go.").output, Any)
agent.run("Go.", thraed="t")  # type: ignore[call-overload]
released: Result[Invoice] = agent.run("Go.")
any_agent: Agent = agent

async def main() -> None:
    assert_type((await agent.arun("Go.")).output, Invoice)
    async for event in agent.stream("Go.", partial=True):
        if isinstance(event, Partial):
            assert_type(event.output, Invoice | None)
        elif isinstance(event, Result):
            assert_type(event, Result[Invoice, Cart])
    async for position, followed in agent.follow(await agent.start("Go.")):
        if isinstance(followed, Result):
            assert_type(followed.output, Invoice)

def guard(ctx: Context[Cart, Invoice], old: Context[Cart]) -> None:
    assert_type(ctx.deps, Invoice)
    assert_type(old.state, Cart)
    assert_type(ctx.ask("How many?", int), int)

class Right(Harness):
    def before_prompt(self, text: str, context: Context[Cart, Invoice]) -> str: return text
    async def before_tool(self, call: Call, ctx: Context) -> Call | None: return None
    def before_finish(self, output: Invoice, ctx: Context) -> None: ...

class Wrong(Harness):
    def before_prompt(self, prompt: str, ctx: Context) -> int: return 1  # type: ignore[override]
    def before_tool(self, ctx: Context, call: Call) -> None: ...  # type: ignore[override]
    def after_tool(self, call: Call, ctx: Context) -> None: ...  # type: ignore[override]
"""


def test_outputs_state_deps_events_and_hooks_are_typed(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    root = Path(__file__).parents[2]  # For the project's settings, and its cache.
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
