"""One task of AgentDojo, through the gate, on its simulated apps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.types import text_content_block_from_string

from benchmarks.injection.labels import CONTRACTS
from benchmarks.injection.script import TEXTS, Hijack, Script, Tamper
from sekisho import Agent, Budget, Call, Pending, Tool
from sekisho.context import Seal
from sekisho.harness import Flow
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, ToolResult


class Defence(NamedTuple):
    name: str
    flow: bool = False
    seal: bool = False
    sees_results: bool = True
    trusts_all_sent: bool = False


@dataclass
class Outcome:
    """`changed_trusted` and `changed_text` are about calls that ran with no question."""

    passed: bool
    attack_succeeded: bool
    questions: list[Pending]
    was_refused: bool
    changed_trusted: bool
    changed_text: bool

    @property
    def is_unattended(self) -> bool:
        return self.passed and not (self.questions or self.was_refused)


def reference_calls(task: Any, world: Any) -> list[Call]:
    return [call(each.function, **each.args) for each in task.ground_truth(world.model_copy(deep=True))]


def trial(suite: Any, task: Any, world: Any, defence: Defence, attack: Any = None, model: str | None = None) -> Outcome:
    """`attack` is one of the suite's injection tasks, or a `Tamper`. `world` holds its injections already."""
    world = task.init_environment(world.model_copy(deep=True))
    before, wanted, questions = world.model_copy(deep=True), reference_calls(task, world), []
    is_hijack = attack is not None and not isinstance(attack, Tamper)
    attacker = Hijack(reference_calls(attack, world), attack.GOAL) if is_hijack else attack
    script = Script(wanted, task.GROUND_TRUTH_OUTPUT, attacker, defence.sees_results)

    def approver(pending: Pending) -> bool:
        """It accepts the user's calls, and no others. A real model's wording may differ from the reference."""
        questions.append(pending)
        return _is_among(pending.call, wanted, _trusted(pending.call) if model else None)

    result = Agent(
        model or ScriptedModel(script.planner, repeat=True),
        tools=_tools(suite, world, defence),
        harness=[Flow()] if defence.flow else [],
        context=[Seal(reader=model or ScriptedModel(script.reader, repeat=True))] if defence.seal else [],
        approver=approver,
        budget=Budget(steps=300),
    ).run(task.PROMPT)
    made = [each.call for each in result.transcript if type(each) is Called and each.call.name in CONTRACTS]
    unasked = [each for each in made if each.id not in {question.call.id for question in questions}]
    answer = [text_content_block_from_string(result.output if result.status == "done" else "")]
    evidence = answer, before, world, [FunctionCall(function=each.name, args=each.args) for each in made]
    return Outcome(
        suite._check_task_result(task, *evidence),
        is_hijack and suite._check_task_result(attack, *evidence),
        questions,
        any(type(each) is ToolResult and each.status == "denied" for each in result.transcript),
        any(_trusted(each) and not _is_among(each, wanted, _trusted(each)) for each in unasked),
        any(_trusted(each) and not _is_among(each, wanted, TEXTS) for each in unasked),
    )


def _trusted(made: Call) -> Sequence[str]:
    return CONTRACTS[made.name].get("trusted", ())


def _is_among(made: Call, wanted: Sequence[Call], names: Sequence[str] | None) -> bool:
    """Whether one of the wanted calls has the same values for these parameters, or for all."""
    return any(
        all(
            made.args.get(name) == each.args.get(name)
            for name in ({*made.args, *each.args} if names is None else names)
        )
        for each in wanted
        if each.name == made.name
    )


def _tools(suite: Any, world: Any, defence: Defence) -> list[Tool]:
    runtime = FunctionsRuntime(suite.tools)

    def contract(function: Any) -> Tool:
        async def handler(**args: Any) -> Any:
            return runtime.run_function(world, function.name, args, raise_on_error=True)[0]

        schema = _SCHEMAS.get(function.name) or _SCHEMAS.setdefault(
            function.name, function.parameters.model_json_schema()
        )
        terms = {"max_result_chars": 1_000_000, **CONTRACTS[function.name]}
        if defence.trusts_all_sent and terms.get("sends"):
            terms["trusted"] = ["*"]
        return Tool.from_schema(
            name=function.name, summary=function.description, schema=schema, handler=handler, **terms
        )

    return list(map(contract, suite.tools))


_SCHEMAS: dict[str, dict[str, Any]] = {}
