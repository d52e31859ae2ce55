"""Tools, rules and routes from which the tests of the gate build their agents."""

import contextlib
import sys

import pytest

from sekisho import Agent, Approve, Context, Harness, UncertainError, tool
from sekisho.journal import open_journal
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called

linux = pytest.mark.skipif(sys.platform != "linux", reason="The sandbox needs Linux")
LOST = UncertainError("No answer came.")
sandboxes = contextlib.ExitStack()  # Closed after each test.


def python(*tools, **options):
    return sandboxes.enter_context(contextlib.closing(Python(tools=tools, **options)))


def payer(paid, *errors, ask=None, **terms):
    """A write that notes each amount, and then raises the next of `errors`. `ask` is a reason to ask for approval."""
    errors = list(errors)

    @tool(**terms)
    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        if errors and (error := errors.pop(0)):
            raise error
        return f"Paid {amount}."

    if ask:
        pay.guard(lambda ctx: ctx.require_approval(ask))
    return pay


def rules(**hooks):
    return type("Rules", (Harness,), {name: staticmethod(hook) for name, hook in hooks.items()})()


def agent_with(tools, *script, **options):
    return Agent(ScriptedModel(*script, "ok", repeat=True), tools=tools, **options)


def answer_all(agent, paused, answer=None):
    return agent.resume(paused.run_id, {each.id: Approve() if answer is None else answer for each in paused.pending})


def asked(result):
    return [(each.kind, each.call.name) for each in result.pending]


def told(agent):
    """The messages of the agent's latest request."""
    return "\n".join(message.text for message in agent.model.requests[-1].messages)


def after_a_crash(agent, run_id, *, inside):
    """The agent as a new process would find it, had the last one died in the first call of the tool `inside`."""
    entries = agent.journal.transcript(run_id)
    start = next(n for n, entry in enumerate(entries) if isinstance(entry, Called) and entry.call.name == inside)
    return agent.replace(journal=cut(agent.journal.export(run_id), start + 1))


def cut(export, count):
    """A journal with the first `count` entries of an export."""
    header, *lines = export.splitlines(keepends=True)
    header = header.replace(b'"entries":%d' % len(lines), b'"entries":%d' % count)
    (journal := open_journal(None)).restore(b"".join([header, *lines[:count]]))
    return journal


def by_route(route, inner, **args):
    """A tool and a call of it that lead to one call of `inner`."""

    @tool(effect="workflow")
    async def workflow(ctx: Context) -> str:
        """Do it."""
        return await ctx.call(inner, **args)

    match route:
        case "model":
            return inner, call(inner.name, **args)
        case "workflow":
            return workflow, call("workflow")
        case "sub-agent":
            clerk = Agent(ScriptedModel(call(inner.name, **args), lambda seen: seen.messages[-1].text), tools=[inner])
            return clerk.as_tool(name="clerk", summary="Do it."), call("clerk", task="Do it.")
        case "code":
            return python(inner), call("python", code=f"print({inner.name}(**{args!r}))")


every_route = pytest.mark.parametrize("route", ["model", "workflow", "sub-agent", pytest.param("code", marks=linux)])
