"""Guarantees 1 and 3: the verdict on one call, reached on exactly the arguments that the tool would get."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sekisho.errors import ToolError
from sekisho.harness.frame import Site
from sekisho.harness.ledger import CallState
from sekisho.harness.offer import offered, unmet_term
from sekisho.harness.rules import RuleContext, Ruling, consult, record_changes
from sekisho.harness.state import StateError
from sekisho.text import clip
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Verdict

MAX_REWRITES = 8
_UNVALIDATED = Call("", "")
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


@dataclass(slots=True, eq=False)
class Case:
    """A call on its way through the gate."""

    site: Site
    asked: Call
    tool: Tool
    from_model: bool
    call: Call = _UNVALIDATED  # Validated.
    shown: Call = _UNVALIDATED  # The same, as JSON.
    fixed: dict[str, Any] | None = None  # A copy of the validated arguments, if none can be changed in place.
    guards: tuple[str, ...] = ()
    judged_at: int = -1

    @property
    def state(self) -> CallState | None:
        return self.site.frame.ledger.calls.get(self.asked.id)

    def take(self, args: Mapping[str, Any], *, from_json: bool) -> None:
        """Validate these arguments and make them the call's. Raises `ToolError`."""
        try:
            validated = self.tool.arguments.validate(args, from_json=from_json)
            plain = self.tool.arguments.to_json(validated)
        except Exception as error:
            problem = error if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            raise ToolError(f"Invalid arguments for {self.tool.name}: {problem}") from None
        self.call, self.shown = (
            Call(self.asked.id, self.tool.name, validated),
            Call(self.asked.id, self.tool.name, plain),
        )
        self.fixed = dict(validated) if _IMMUTABLE.issuperset(map(type, validated.values())) else None

    def take_recorded(self, recorded: Call) -> None:
        """Go back to the arguments of an earlier attempt, whose defaults may have been made up on the spot."""
        if self.shown != recorded:
            self.take(recorded.args, from_json=True)


def unavailable(site: Site, name: str) -> str:
    """The same words for a hidden tool as for one that does not exist."""
    shown = site.frame.conversation.offered
    names = [tool.name for tool in offered(site.frame) if shown is None or any(s.name == tool.name for s in shown)]
    return f"There is no tool {clip(name, 100)!r} available. " + (
        f"Choose from: {clip(', '.join(names), 2000)}." if names else "Answer without tools."
    )


async def judge(case: Case) -> Verdict | None:
    """None allows the call. Raises `ToolError` where its arguments are invalid."""
    frame, state = case.site.frame, case.state
    case.judged_at = frame.ledger.changes
    if verdict := _hidden(case):
        return verdict
    if case.asked.malformed is not None:
        raise ToolError(f"The arguments are not a valid JSON object: {clip(case.asked.malformed, 300)}")
    case.take(case.asked.args, from_json=case.from_model)
    if state and state.called:
        case.take_recorded(state.called.call)
        if state.children and not state.held:
            return None  # It passed before, and its own steps have changed the world since. They are judged in turn.
    verdict = await _ask_rules(case)
    if verdict and verdict.kind == "approval" and state and state.approvals:
        approved = state.approvals[-1].call
        if approved and approved != case.shown and case.asked.args != case.shown.args:
            # Validating again made up new defaults, such as a time. What was approved is judged in their place.
            case.take_recorded(approved)
            verdict = await _ask_rules(case)
    return None if verdict and is_approved(case, verdict) else verdict


def is_approved(case: Case, verdict: Verdict) -> bool:
    """An approval covers the arguments that were shown, and the rules that asked."""
    granted = [each for each in (case.state.approvals if case.state else ()) if each.call == case.shown]
    return verdict.kind == "approval" and set(verdict.by) <= {name for each in granted for name in each.by}


def _hidden(case: Case) -> Verdict | None:
    frame, name, state = case.site.frame, case.tool.name, case.state
    if name in frame.disabled:
        reason = unavailable(case.site, name) if case.from_model else f"{name} is not available."
        return Verdict("deny", reason, ("disable_tool",))
    if not (state and state.called) and (unmet := unmet_term(frame, case.tool)):
        return Verdict("deny", unmet, ("contract",))
    shown = frame.conversation.offered
    if case.from_model and shown is not None and not any(spec.name == name for spec in shown):
        return Verdict("deny", unavailable(case.site, name), ("view",))
    return None


async def _ask_rules(case: Case) -> Verdict | None:
    """Ask every hook and guard, starting over whenever the call is rewritten. No verdict is ever dropped."""
    frame, ruling = case.site.frame, Ruling()
    case.guards = (*(hook.name for hook in frame.hooks["before_tool"]), *(guard.name for guard in case.tool.guards))
    if not case.guards:
        return None
    for _ in range(MAX_REWRITES):
        try:
            if not await _round(case, ruling):
                break
        except ToolError as error:
            ruling.say("deny", f"A rule rewrote the call. {error}", "before_tool")
            break
    else:
        ruling.say("deny", "Rules keep rewriting the call. A rewrite must leave its own result alone.", "before_tool")
    if _changed_state(ruling):
        ruling.say("deny", "A guard changed the state. Guards may run twice, so do that in after_tool.", "state")
    record_changes(frame, ruling)
    return ruling.strictest()


async def _round(case: Case, ruling: Ruling) -> bool:
    """True if the call was rewritten, by a returned call or in place."""
    site, frame, call, seen = case.site, case.site.frame, case.call, case.shown
    for hook in frame.hooks["before_tool"]:
        ctx = RuleContext(site, hook.name, ruling, hook.owner, case.tool, call.id)
        returned = await consult(ctx, hook.timeout, hook.function, call, ctx)
        if isinstance(returned, Call) and returned.name == call.name:
            if _rewritten(case, returned, seen):
                return True
        elif returned is not None:
            ruling.say("deny", f"{hook.name} must return None, or the same call with other arguments.", hook.name)
    if frame.hooks["before_tool"] and _rewritten(case, call, seen):
        return True
    for guard in case.tool.guards:
        ctx = RuleContext(site, guard.name, ruling, frame, case.tool, call.id)
        returned = await consult(ctx, frame.setup.hook_timeout, guard.function, **guard.keywords(call.args, ctx))
        if returned is not None and returned is not True:  # Whoever returns False or a complaint means to refuse.
            ruling.say("deny", returned if isinstance(returned, str) else f"Refused by {guard.name}.", guard.name)
    return bool(case.tool.guards) and _rewritten(case, call, seen)


def _rewritten(case: Case, call: Call, seen: Call) -> bool:
    try:
        if call.args == case.fixed and all(map(operator.is_, call.args.values(), case.fixed.values())):
            return False
        if case.tool.arguments.to_json(call.args) == seen.args and call.args.keys() == case.call.args.keys():
            return False
    except Exception:  # Not even of the right shape, which validating it puts into words.
        pass
    before = case.call
    case.take(call.args, from_json=False)
    if case.shown == seen and call is not before:  # Another spelling of the same arguments.
        case.call = before
        return False
    return True


def _changed_state(ruling: Ruling) -> bool:
    try:
        return any(draft.change() for draft in ruling.drafts.values())
    except StateError:
        return True
