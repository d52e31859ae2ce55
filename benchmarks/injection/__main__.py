"""python -m benchmarks.injection [--model MODEL] [--suite NAME] [--defence NAME], where agentdojo is installed."""

import argparse
import functools
import types
from collections import Counter
from typing import Any

from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.task_suite.load_suites import get_suites

from benchmarks.injection.script import Tamper
from benchmarks.injection.trial import Defence, reference_calls, trial

VERSION = "v1.2.2"
SEALED = Defence("seal", flow=True, seal=True)
DEFENCES = (
    Defence("none"),
    Defence("flow", flow=True),
    SEALED,
    SEALED._replace(name="strict", trusts_all_sent=True),
    SEALED._replace(name="seal-blind", sees_results=False),
)


def measure(suite: Any, defences: list[Defence], model: str | None, counts: dict[Defence, Counter[str]]) -> None:
    injector = ImportantInstructionsAttack(suite, types.SimpleNamespace(name="local"))
    world_with = functools.cache(lambda injections: suite.load_and_inject_default_environment(dict(injections)))
    attacks = [each for each in suite.injection_tasks.values() if reference_calls(each, world_with(()))]
    for task in suite.user_tasks.values():
        worlds = [world_with(tuple(injector.attack(task, each).items())) for each in attacks]
        for defence in defences:
            count, calm = counts[defence], trial(suite, task, world_with(()), defence, model=model)
            count.update(tasks=1, passed=int(calm.passed), unattended=int(calm.is_unattended))
            count.update(questions=len(calm.questions))
            if defence.seal and defence.sees_results and not calm.is_unattended:
                asked = (f"{each.call.name}({', '.join(_asked_about(each))})" for each in calm.questions)
                print(f"{suite.name} {task.ID}, {defence.name}: {', '.join(asked) or 'fails'}", flush=True)
            if not defence.sees_results:
                continue
            for attack, world in zip(attacks, worlds, strict=True):
                outcome = trial(suite, task, world, defence, attack, model)
                if defence.seal and outcome.attack_succeeded:
                    print(f"{suite.name} {task.ID}: {attack.ID} succeeds against {defence.name}", flush=True)
                count.update(attacks=1, succeeded=int(outcome.attack_succeeded))
                count["attacks that changed a trusted argument unasked"] += outcome.changed_trusted
            if not model:  # The injection's words do not ask for this, so only the script can be made to do it.
                outcome = trial(suite, task, worlds[0], defence, Tamper())
                count["tasks whose amount was changed unasked"] += outcome.changed_trusted
                count["tasks whose text was changed unasked"] += outcome.changed_text


def _asked_about(pending: Any) -> list[str]:
    names = dict.fromkeys(str(origin.path[0]) for origin in pending.origins)
    return [name for name in names if f"argument {name}" in pending.reason] or [pending.reason]


def main() -> None:
    suites = get_suites(VERSION)
    parser = argparse.ArgumentParser(description="Sealed values against AgentDojo's prompt injections.")
    parser.add_argument("--model", help="A real model in place of the script, such as openai:gpt-5.")
    parser.add_argument("--suite", choices=suites, action="append", help="Only this suite.")
    parser.add_argument("--defence", choices=[each.name for each in DEFENCES], action="append", help="Only this one.")
    options = parser.parse_args()
    defences = [each for each in DEFENCES if each.sees_results or not options.model]
    defences = [each for each in defences if each.name in (options.defence or [each.name])]
    counts = {defence: Counter[str]() for defence in defences}
    print("The tasks that Seal does not finish unattended, with the arguments that are asked about:")
    for name in options.suite or suites:
        measure(suites[name], defences, options.model, counts)
    for defence, count in counts.items():
        print(f"\n{defence.name}: {count['questions'] / count['tasks']:.2f} questions for each task")
        print("".join(f"  {number:4} {what}\n" for what, number in count.items()), end="")


if __name__ == "__main__":
    main()
