"""Plan, execute, evaluate: a task list and notes in state, and a phase for each kind of thinking."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sekisho.context.results import masked
from sekisho.context.view import View, inside
from sekisho.errors import ToolError
from sekisho.harness.hooks import Harness
from sekisho.models import Model, resolve
from sekisho.tools.context import Context
from sekisho.tools.contract import tool
from sekisho.transcript import Message, ToolResult

MAX_ITEMS = 200
SHOWN_CLOSED_TASKS = 10
_NOTES = ("facts", "decisions", "questions")

PLAN = "Plan first: call update_plan with the tasks that this request needs."
EXECUTE = "Work on the first open task. When none is open, give the answer."
EVALUATE = (
    "Evaluate the latest results with update_plan: note all that you will need from them, since they are about to "
    "leave your view; close the tasks that they complete; add tasks where they fall short."
)


@dataclass
class Dropped:
    task: int
    reason: str


class Plan(Harness):
    """Makes an agent plan first, and evaluate after each result. `planner` is the model for those two phases.

    The plan is `state["plan"]`. The run cannot finish until each task is done, or dropped with a reason.
    """

    inherited = False

    def __init__(self, *, planner: str | Model | None = None) -> None:
        self._model = None if planner is None else resolve(planner)
        self.tools = (replace(tool(self.update_plan, effect="read"), _references="keep"),)

    def __call__(self, view: View, ctx: Context) -> View:
        side = inside(ctx).scope.conversation
        turn = side.messages[side.turn_start :]
        view = view.replace(messages=masked(view.messages, _last_update(view.messages), "[Folded into the notes.]"))
        view = view.with_note(_describe(_plan(ctx)))
        if view.tool_choice == "required":  # A first tool is still due.
            return view
        if (updated := _last_update(turn)) and not any(_is_work(message) for message in turn[updated:]):
            return view.with_note(EXECUTE)
        view = view.replace(model=self._model or view.model, tools=self.tools, tool_choice="required")
        return view.with_note(EVALUATE if updated else PLAN)

    async def before_finish(self, output: Any, ctx: Context) -> None:
        tasks = enumerate(_plan(ctx)["tasks"], 1)
        if left := [f"{number}. {task['title']}" for number, task in tasks if task["status"] == "open"]:
            ctx.deny(f"Tasks are still open: {'; '.join(left)}. Do them, or drop them with a reason in update_plan.")

    async def update_plan(
        self,
        ctx: Context,
        add_tasks: Sequence[str] = (),
        done: Sequence[int] = (),
        dropped: Sequence[Dropped] = (),
        facts: Sequence[str] = (),
        decisions: Sequence[str] = (),
        questions: Sequence[str] = (),
        forget: Sequence[str] = (),
    ) -> str:
        """Change the task list and the notes.

        Args:
            add_tasks: New tasks, in order.
            done: The numbers of tasks that are complete.
            dropped: Tasks that will not be done, each with its number and the reason.
            facts: What has been learned, with exact names and numbers.
            decisions: What has been decided.
            questions: What is still unknown.
            forget: Notes that no longer hold, word for word.
        """
        plan = _plan(ctx)
        tasks = plan["tasks"] = plan["tasks"] + [{"title": title, "status": "open"} for title in add_tasks]
        closed = {number: {"status": "done"} for number in done}
        for each in dropped:
            if not each.reason.strip():
                raise ToolError(f"Give a reason for dropping task {each.task}.")
            closed[each.task] = {"status": "dropped", "reason": each.reason}
        for number, ending in closed.items():
            if not 1 <= number <= len(tasks):
                raise ToolError(f"There is no task {number}. The list has {len(tasks)}.")
            tasks[number - 1] |= ending
        for kind, added in zip(_NOTES, (facts, decisions, questions), strict=True):
            plan[kind] = [note for note in dict.fromkeys([*plan[kind], *added]) if note not in forget]
        if sum(len(plan[kind]) for kind in _NOTES) + sum(task["status"] == "open" for task in tasks) > MAX_ITEMS:
            raise ToolError(f"A plan holds {MAX_ITEMS} notes and open tasks. Merge some, and forget the old ones.")
        inside(ctx).state_as(None, [_key(ctx)])[_key(ctx)] = plan
        return "Updated."


def _key(ctx: Context) -> str:
    """A sub-agent that shares its parent's state still has a plan of its own."""
    scope = inside(ctx).scope
    return "plan" if scope.id == scope.state_id else f"plan:{scope.id}"


def _plan(ctx: Context) -> dict[str, Any]:
    return inside(ctx).state_as(None, [_key(ctx)]).get(_key(ctx)) or {kind: [] for kind in ("tasks", *_NOTES)}


def _is_work(message: Message) -> bool:
    return type(message) is ToolResult and message.name != "update_plan"


def _last_update(messages: Sequence[Message]) -> int:
    """The index of the latest reply that updated the plan, or 0. Results beside that update were not yet read."""
    updated = False
    for index in reversed(range(len(messages))):
        if type(message := messages[index]) is ToolResult:
            updated = updated or (message.name == "update_plan" and message.status == "ok")
        elif updated:
            return index
    return 0


def _describe(plan: dict[str, Any]) -> str:
    closed = [task for task in plan["tasks"] if task["status"] != "open"][-SHOWN_CLOSED_TASKS:]
    lines = ["Tasks:" if plan["tasks"] else "Tasks: none yet."]
    for number, task in enumerate(plan["tasks"], 1):
        if task["status"] == "open" or any(task is each for each in closed):
            lines.append(f"{number}. [{task['status']}] {task['title']}")
    for kind in _NOTES:
        lines += [f"{kind.capitalize()}:", *(f"- {note}" for note in plan[kind])] if plan[kind] else []
    return "\n".join(lines)
