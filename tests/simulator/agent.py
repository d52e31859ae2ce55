"""A scenario's agent, put together from new objects for each process."""

from sekisho import Agent, Budget
from sekisho.context import Seal, ShowState
from sekisho.harness import Flow
from tests.simulator.arguments import FIRST, OUTPUTS, SECOND
from tests.simulator.model import ScriptFollower
from tests.simulator.people import approver_in
from tests.simulator.rules import HOOKS, Verifier, guard_for, policy_for
from tests.simulator.tools import LEAF_TIMEOUT, Code, Greeter, Leaf, evaluation_of


def build_agent(process, *, has_approver):
    scenario, tools = process.scenario, {}
    for plan in scenario.tools:
        tools[plan.name] = _tool(plan, process, {name: tools[name] for name in plan.uses})
        for rule in scenario.rules_at(plan.name, "guard"):
            tools[plan.name].guard(guard_for(rule, process, plan))
    second = Agent(**_own(SECOND, tools, process), handoffs=[FIRST]) if scenario.has_handoffs else None
    return Agent(
        **_own(FIRST, tools, process),
        handoffs=[second] if second else [],
        budget=Budget(steps=scenario.max_steps, tokens=scenario.max_tokens, seconds=scenario.max_seconds),
        journal=process.journal,
        output=OUTPUTS[scenario.output] if scenario.rejoins_every else None,  # `start_resume` is told no type.
        approver=approver_in(process) if has_approver else None,
        observers=[process.observe],
    )


def _own(name, tools, process):
    """What each agent that can have the conversation has for itself."""

    async def instructions(ctx):
        process.check_context(ctx)
        return name

    scenario = process.scenario
    harness = [hook for hook in _hooks("", process) if hook.rule.only_for in ("", name)]
    harness += [Flow(untrusted=scenario.flow, private=scenario.flow)] if scenario.flow else []
    harness += [Verifier()] if scenario.verifier else []
    first_tool = Greeter(process).greet if scenario.first_tool else None
    own = [tools[plan.name] for plan in scenario.tools if plan.only_for in ("", name)]
    return {
        "name": name,
        "model": _models(process, name),
        "instructions": instructions if scenario.has_handoffs else name,
        "tools": [*own, first_tool] if first_tool else own,
        "first_tool": first_tool,
        "harness": harness,
        "context": _policies("", process),
    }


def _models(process, agent=""):
    first = ScriptFollower(process, "first", agent, tokens_per_character=0.25)
    second = ScriptFollower(process, "second", agent, tokens_per_character=1.0)
    return [first, second] if process.scenario.fallback else first


def _hooks(agent_name, process):
    rules = [rule for rule in process.scenario.rules if rule.place in HOOKS and rule.owner == agent_name]
    return [HOOKS[rule.place](rule, process) for rule in rules]


def _policies(agent_name, process):
    policies = [policy_for(rule, process) for rule in process.scenario.rules_at(agent_name, "policy")]
    if (process.scenario.plans[agent_name] if agent_name else process.scenario).seals:
        policies.append(Seal())
    return [*policies, ShowState()] if process.scenario.shows_state else policies


def _tool(plan, process, used):
    match plan.kind:
        case "workflow":
            return Code(plan, process, used).workflow.replace(name=plan.name, timeout=plan.timeout)
        case "program":
            program = Code(plan, process, {name: name for name in used}).program
            return program.replace(name=plan.name, timeout=plan.timeout, inner=tuple(used.values()))
        case "agent":
            agent = Agent(
                _models(process),
                tools=used.values(),
                harness=_hooks(plan.name, process),
                context=_policies(plan.name, process),
                budget=Budget(steps=plan.max_steps),
            )
            state = "private" if plan.private_state else "shared"
            return agent.as_tool(name=plan.name, summary="Delegate.", state=state, timeout=plan.timeout)
        case "quarantine":
            return Agent(_models(process)).quarantine(*used.values(), name=plan.name, summary="Ask.", output=bool)
    return _leaf(plan, process)


def _leaf(plan, process):
    code = Leaf(plan, process)
    terms = ("idempotent", "untrusted", "private", "sends", "final", "max_calls", "requires")
    leaf = (code.with_receipt if plan.final and process.scenario.output == "receipt" else code.plain).replace(
        name=plan.name,
        effect=plan.kind,
        timeout=LEAF_TIMEOUT,
        grounded=["key"],
        trusted=["to"] if plan.trusts else [],
        evaluation=_evaluate if plan.evaluated else None,
        **{term: getattr(plan, term) for term in terms},
    )
    if plan.recovers:
        leaf.recover(code.recover)
    return leaf


async def _evaluate(result):
    return evaluation_of(result)
