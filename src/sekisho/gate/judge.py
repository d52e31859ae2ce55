"""Guarantees 1 and 3: the verdict on one call, reached on exactly the arguments that the tool would get."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

from sekisho.errors import ToolError
from sekisho.gate import offer
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.grounding import ungrounded
from sekisho.gate.outcome import Allowed, Held, Invalid, Judgement, Refused, refused_by
from sekisho.gate.resolve import record_origins
from sekisho.gate.rules import consult, record_labels
from sekisho.gate.ruling import Ruling
from sekisho.run import arguments
from sekisho.run.calls import CallState, Question
from sekisho.run.labels import Labels
from sekisho.run.run import log
from sekisho.run.state import StateError
from sekisho.text import clip
from sekisho.tools.marks import Grounded
from sekisho.transcript import Call, Labelled, Verdict

MAX_REWRITES = 8
CHANGED_STATE = "A guard or before_tool hook changed the state. They may run twice, so do that in after_tool."


async def judge(call: GatedCall) -> Judgement:
    """Records nothing, but for the tools that the rules disable and the labels that their rewrites bring."""
    call.judged_at, state = call.scope.ledger.changes, call.state
    if refusal := unavailable(call):
        return refusal
    if call.asked.malformed is not None:
        return Invalid(f"The arguments are not a valid JSON object: {clip(call.asked.malformed, 300)}")
    try:
        call.take_arguments()
    except ToolError as error:
        return Invalid(str(error))
    is_new = not (state.called or state.questions)  # Else it has passed, and a person may have changed it since.
    if is_new and Grounded in call.tool._argument_marks.anywhere and (invented := ungrounded(call)):
        return Refused(Verdict("deny", invented, ("grounded",)), f"Denied: {invented}", cause="ungrounded")
    if state.edit and (asked_again := _take_edit(call, state.edit)):
        return asked_again
    hooks = call.scope.hooks["before_tool"]
    call.guards = tuple([rule.name for rule in hooks] + [rule.name for rule in call.tool.guards])
    if not call.guards or _is_under_way(state):
        return Allowed()
    ruling = await _ask_rules(call)
    if not ruling.verdicts:
        return Allowed()
    if ruling.refusal():
        return refused_by(ruling)
    unanswered = [question for question in ruling.questions() if not call.is_approved(question)]
    return Held(unanswered) if unanswered else Allowed()


def unavailable(call: GatedCall) -> Refused | None:
    """The refusal of a call whose tool is hidden, or ruled out by its own contract."""
    scope, name = call.scope, call.tool.name
    if _is_disabled(call):
        text = offer.no_such_tool(scope, name) if call.from_model else offer.no_such_step(name)
        return Refused(Verdict("deny", text, ("disable_tool",)), text)
    if (unmet := offer.unmet_term(scope, call.tool)) and not call.state.called:
        return Refused(Verdict("deny", unmet, ("contract",)), f"Denied: {unmet}")
    if call.from_model and not offer.was_in_request(scope, name):
        text = offer.no_such_tool(scope, name)
        return Refused(Verdict("deny", text, ("view",)), text)
    return None


def _is_disabled(call: GatedCall) -> bool:
    if call.tool.name in call.scope.disabled_for_step:
        return True
    disabled_by = call.scope.ledger.disabled.get(call.tool.name)
    return bool(disabled_by and disabled_by != {call.id} and not _is_under_way(call.state))


def _is_under_way(state: CallState) -> bool:
    """Whether a call is only being entered again. Had the run not stopped, no rule would be asked about it now.

    Its own steps have changed the world since it passed, and each of those is judged in its turn.
    """
    if state.called is None or state.edit:
        return False
    has_steps, has_new_answer = bool(state.children), state.phase in ("ready", "held")
    if state.called.effect == "write":  # Its own effect is still to come, and the answer may have taken days.
        return has_steps and not has_new_answer
    return has_steps or not has_new_answer


def _take_edit(call: GatedCall, approval: Question) -> Held | None:
    """Take up the arguments as a person changed them. If those are invalid, the person is asked again."""
    assert approval.decision
    try:
        call.validated = arguments.edit(call.tool, approval.call, approval.decision)
    except ToolError as error:
        reasons = approval.verdict.reasons or (approval.verdict.reason,)
        reason = f"{' '.join(reasons)} (The changed arguments were not accepted. {error})"
        return Held([approval.verdict.replace(reason=reason, reasons=reasons)])
    return None


async def _ask_rules(call: GatedCall) -> Ruling:
    """Ask every hook and guard, starting over whenever the call is rewritten. No verdict is ever dropped."""
    ruling = Ruling(call.scope.ledger, is_before_call=True)
    for _ in range(MAX_REWRITES):
        try:
            if not await _round_rewrites(call, ruling):
                break
        except ToolError as error:
            ruling.say("deny", f"A rule rewrote the call. {error}", "before_tool")
            break
    else:
        ruling.say("deny", "Rules keep rewriting the call. A rewrite must leave its own result alone.", "before_tool")
    if ruling.drafts and _changed_state(ruling):
        log.error("The call of %s is denied. %s", call.tool.name, CHANGED_STATE)
        ruling.say("deny", CHANGED_STATE, "state")
    return ruling


async def _round_rewrites(call: GatedCall, ruling: Ruling) -> bool:
    """Ask each rule once. True if one rewrote the call, by returning another or in place."""
    caller, scope, shown = call.caller, call.scope, call.shown
    typed = Call(call.id, call.tool.name, dict(call.args))
    for hook in scope.hooks["before_tool"]:
        ctx = RuleContext(caller, hook.name, ruling, hook.owner, call.tool, shown)
        returned = await consult(ctx, hook.timeout, hook.function, typed, ctx)
        if isinstance(returned, Call) and returned.name == typed.name:
            if _take_rewrite(call, returned.args, ctx.read):
                return True
        elif returned is not None:
            ruling.say("deny", f"{hook.name} must return None, or the same call with other arguments.", hook.name)
    if scope.hooks["before_tool"] and _take_rewrite(call, typed.args, ruling.read):
        return True
    for guard in call.tool.guards:
        ctx = RuleContext(caller, guard.name, ruling, scope, call.tool, shown)
        returned = await consult(ctx, scope.config.hook_timeout, guard.function, **guard.keywords(call.args, ctx))
        if returned is not None and returned is not True:  # Whoever returns False or a complaint means to refuse.
            ruling.say("deny", returned if isinstance(returned, str) else f"Refused by {guard.name}.", guard.name)
    return bool(call.tool.guards) and _take_rewrite(call, call.args, ruling.read)


def _take_rewrite(call: GatedCall, args: Mapping[str, Any], read: Labels) -> bool:
    """Make these the call's arguments. False if they are the same as before, however they are spelled."""
    before = call.validated
    assert before
    if args.keys() == before.typed.keys() and all(map(operator.is_, args.values(), before.typed.values())):
        if arguments.is_immutable(args):
            return False
        with contextlib.suppress(Exception):  # Changed in place into nonsense, which validating puts into words.
            if call.tool.arguments.to_json(args) == before.plain:
                return False
    call.validated = arguments.rewrite(call.tool, before, args)
    if is_changed := call.validated.plain != before.plain:
        # Whatever the rule looked at may now be in the arguments.
        if not call.state.called:
            record_labels(call.run, call.id, read)
        elif new := read - call.scope.ledger.labels.given_to(call.id):
            call.run.add(Labelled(tuple(sorted(new)), rewritten=True), call.id)
        if origins := call.state.origins:  # So may a sealed value, in any argument that changed.
            changed = [name for name, value in call.validated.plain.items() if value != before.plain.get(name)]
            record_origins(call.scope, call.id, [each.replace(path=(name,)) for name in changed for each in origins])
    return is_changed


def _changed_state(ruling: Ruling) -> bool:
    try:
        return any(draft.change() for draft in ruling.drafts.values())
    except StateError:
        return True
