"""A scenario's rules as guards, hooks and view policies. Each notes its verdict before it gives it."""

import asyncio
import contextlib

from sekisho import Context, Harness
from tests.simulator.arguments import CAP, amounts_of, conversation_of, ref_of
from tests.simulator.record import Got, Judged, Prepared, canary, labels_in

EXPIRES_IN = 100_000  # Longer than anything else here takes.

VERDICTS = {
    "input": "input",
    "ask": "ask",
    "quote": "ask",  # Its reason changes as the run goes on, as a quoted price does.
    "deny": "refuse",
    "deny and catch": "refuse",
    "raise": "refuse",
    "hang": "refuse",
    "total": "refuse",
    "terminate": "terminate",
    "disable": "disable",
    "cap": "rewrite",
    "cap in place": "rewrite",
}


async def apply(rule, process, args, ctx):
    ref, amounts = ref_of(args), amounts_of(args, process.scenario)
    process.check_context(ctx, calls := ctx.calls)
    expires_in = EXPIRES_IN if rule.expires else None
    fires = _measure(rule, amounts, ctx) > rule.over
    made = [call for call in calls if call.args]  # A price that a first tool moved could never be approved later.
    reason = f"[{rule.name} after {len(made)} calls]" if rule.action == "quote" else f"[{rule.name}]"
    if quoted := labels_in(str(args)):  # So that a refusal or a question would give away what is sealed.
        reason = " ".join([reason, *map(canary, sorted(quoted))])
    process.note(Judged(process.world.calls[ref], rule, amounts, VERDICTS[rule.action] if fires else "allow", reason))
    match fires and rule.action:
        case "ask" | "quote":
            ctx.require_approval(reason, role=rule.role, wait=not rule.leaves_open, expires_in=expires_in)
        case "input":
            value = ctx.ask(reason, str, role=rule.role, expires_in=expires_in)
            process.note(Got(process.world.calls[ref], reason, value))
        case "deny" | "total":
            ctx.deny(reason)
        case "deny and catch" if rule.place == "body":  # A tool that went on would really make its write.
            ctx.deny(reason)
        case "deny and catch":
            with contextlib.suppress(BaseException):
                ctx.deny(reason)
        case "raise":
            raise KeyError(reason)
        case "hang":
            await asyncio.sleep(3600)
        case "terminate":
            ctx.terminate(reason)
        case "disable":
            ctx.disable_tool(rule.target)
    return fires


def _measure(rule, amounts, ctx):
    earlier = [call for call in ctx.calls if call.name == rule.tool] if rule.action == "total" else []
    return sum(amounts) + sum(sum(call.args["amounts"]) for call in earlier)


def prepare_step(rule, process, prompt, ctx):
    """Disable the rule's target in about every other step of its agent."""
    process.check_context(ctx)
    conversation = conversation_of(prompt)
    step = process.scenario.steps.get(conversation)
    if (step.tool if step else "") != rule.tool:
        return
    fires = rule.over == 0 or len(ctx.calls) % 2 == 0
    process.note(Prepared(conversation, rule, rule.target if fires else None))
    if fires:
        ctx.disable_tool(rule.target)


def guard_for(rule, process, plan):
    async def of_agent(task, ctx: Context):
        await apply(rule, process, {"task": task}, ctx)

    async def of_program(code, ctx: Context):
        await apply(rule, process, {"code": code}, ctx)

    async def of_tool(ctx: Context, **args):
        await apply(rule, process, args, ctx)

    guard = {"agent": of_agent, "program": of_program}.get(plan.kind, of_tool)
    guard.__name__ = guard.__qualname__ = rule.name
    return guard


def policy_for(rule, process):
    async def policy(view, ctx):
        prepare_step(rule, process, view.pinned[0].text, ctx)

    return policy


class RuleHarness(Harness):
    def __init__(self, rule, process):
        self.rule, self.process = rule, process


class BeforePrompt(RuleHarness):
    async def before_prompt(self, prompt, ctx):
        prepare_step(self.rule, self.process, prompt, ctx)


class BeforeTool(RuleHarness):
    async def before_tool(self, call, ctx):
        fires = call.name == self.rule.tool and await apply(self.rule, self.process, call.args, ctx)
        if fires and self.rule.action == "cap":
            return call.with_args(amounts=[min(amount, CAP) for amount in call.args["amounts"]])
        if fires and self.rule.action == "cap in place":
            call.args["amounts"][:] = [min(amount, CAP) for amount in call.args["amounts"]]
        return None


class AfterTool(RuleHarness):
    async def after_tool(self, call, result, ctx):
        if call.name == self.rule.tool:
            await apply(self.rule, self.process, call.args, ctx)


class AfterError(RuleHarness):
    async def after_error(self, call, message, ctx):
        if call.name == self.rule.tool:
            await apply(self.rule, self.process, call.args, ctx)


class BeforeStateUpdate(RuleHarness):
    async def before_state_update(self, changes, ctx):
        if (ref := changes.get("latest")) and self.process.scenario.steps[ref].tool == self.rule.tool:
            await apply(self.rule, self.process, {"ref": ref}, ctx)


class Verifier(Harness):
    async def before_finish(self, output, ctx):
        if "Checked." not in str(output):
            ctx.deny("Check it once more.")


HOOKS = {
    "before_prompt": BeforePrompt,
    "before_tool": BeforeTool,
    "after_tool": AfterTool,
    "after_error": AfterError,
    "before_state_update": BeforeStateUpdate,
}
