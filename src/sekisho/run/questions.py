"""Asking about a call, and taking the answers. An answer belongs to one question, and counts once."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pydantic
import pydantic_core

from sekisho.answers import Answer, Answers, AnyAnswer, Approve, Reject, RunAgain, TookEffect
from sekisho.errors import SekishoError, ToolError
from sekisho.run import arguments
from sekisho.run.calls import CallState, Question
from sekisho.run.ledger import Ledger
from sekisho.run.run import Run
from sekisho.text import valid_text
from sekisho.tools.arguments import SchemaArguments, describe
from sekisho.tools.classes import adapter_for
from sekisho.tools.contract import Tool
from sekisho.tools.shapes import LostError, MisfitError
from sekisho.tools.stored import shape_of
from sekisho.transcript import Call, Decision, Verdict, Withdrawn, new_id

INTERRUPTED = "It started and did not finish, so it may or may not have taken effect."

_FITTING: dict[str, tuple[type, ...]] = {
    "approval": (Approve, Reject),
    "uncertain": (TookEffect, RunAgain),
    "input": (Answer, Reject),
}


def uncertain(reason: str = INTERRUPTED, by: str = "recovery") -> Verdict:
    return Verdict("uncertain", valid_text(reason), (by,))


def ask(run: Run, call: Call, parent: str, wanted: Sequence[Verdict]) -> None:
    """Make these the call's open questions. One that is open already keeps its id, and any other is withdrawn."""
    state = run.ledger.calls.get(call.id)
    already = {_gist(each.verdict): each for each in state.open_questions} if state else {}
    for verdict in wanted:
        if (same := already.get(_gist(verdict))) and same.call == call:
            del already[_gist(verdict)]
        else:
            run.add(verdict.replace(call=call, id=new_id(12), origins=state.origins if state else ()), parent)
    for question in already.values():
        run.add(Withdrawn(call.id, question.id), parent)


def ask_if_it_happened(run: Run, state: CallState, reason: str = INTERRUPTED) -> None:
    if state.phase != "uncertain":
        ask(run, state.call, state.parent, [uncertain(reason)])


def _gist(verdict: Verdict) -> tuple[object, ...]:
    return verdict.kind, verdict.role, verdict.pauses, verdict.reasons or (verdict.reason,)


def new_decisions(ledger: Ledger, answers: Answers) -> list[Decision]:
    """The answers that are news. Raises `SekishoError` if any cannot be taken, so that none or all are."""
    if not isinstance(answers, Mapping):
        raise SekishoError(f"Answers go in a dict such as {{pending.id: Approve()}}, not a {type(answers).__name__}.")
    decisions: dict[str, Decision] = {}
    for key, answer in answers.items():
        if isinstance(answer, bool) and key in ledger.calls:
            question = _meant_by_boolean(ledger.calls[key], answer)
        elif (question := ledger.questions.get(key)) is None:
            raise _not_pending(ledger, key)
        if question is None or not _is_news(ledger, question, decision := decision_for(question, answer)):
            continue
        if decisions.setdefault(question.id, decision) != decision:
            raise SekishoError(f"Question {question.id} is given two answers. Choose one.")
    edited = Counter(decision.call_id for decision in decisions.values() if decision.args)
    if twice := [call_id for call_id, count in edited.items() if count > 1]:
        raise SekishoError(
            f"Two answers change the arguments of call {twice[0]}. Send one, and the other role is asked about those."
        )
    return list(decisions.values())


def rejection_reason(decision: Decision) -> str:
    if decision.expired:
        return "Nobody answered in time, so this call was not made."
    return f"A person rejected this call. {decision.reason}".strip()


def expiries(questions: Iterable[Question]) -> list[Decision]:
    return [Decision(each.call.id, False, each.id, expired=True) for each in questions if _has_expired(each)]


def _has_expired(question: Question) -> bool:
    if question.decision:
        return question.decision.expired
    return question.is_open and question.verdict.expires is not None and question.verdict.expires <= time.time()


def decision_for(question: Question, answer: object) -> Decision:
    """An answer as an entry. Raises `SekishoError` if it does not fit the question."""
    if isinstance(answer, Decision):  # From the record, in a replay.
        return answer.replace(question=question.id)
    answer = _typed(question, answer)
    if not isinstance(answer.by, str):
        raise SekishoError(f"by= takes a name as text, not {answer.by!r}.")
    granted = not isinstance(answer, Reject | RunAgain)
    decision = Decision(question.call.id, granted, question.id, valid_text(answer.by))
    match answer:
        case Approve(args=args) if args is not None:
            if not isinstance(args, Mapping):
                raise SekishoError(f"Approve(args=...) takes a dict of the arguments to change, not {args!r}.")
            given = {str(name): _as_json(value) for name, value in args.items()}
            changed = dict(item for item in given.items() if item not in question.call.args.items())
            return decision.replace(args=changed, validated=tuple(name for name in changed if _is_model(args[name])))
        case Reject(reason):
            return decision.replace(reason=valid_text(str(reason or "")))
        case TookEffect(result):
            return decision.replace(value=_as_json(result))
        case Answer(value) if _is_model(value):
            return decision.replace(value=_as_json(value), validated=("value",))
        case Answer(value):
            return decision.replace(value=_fitting(question, _as_json(value)))
    return decision


def check_edit(tool: Tool, question: Question, decision: Decision) -> None:
    try:
        if decision.args:
            arguments.edit(tool, question.call, decision)
    except ToolError as error:
        raise SekishoError(f"{error}. Question {question.id} is still open: answer it again.") from None


def misfit_of_result(tool: Tool, value: Any) -> str | None:
    """Code that gets a result of the wrong type would fail, and undo a write that did happen."""
    if value is None or tool.returns is type(None):
        return None
    with contextlib.suppress(MisfitError, LostError):
        shape_of(tool.returns).load(value)
        return None
    try:
        adapter_for(tool.returns).validate_json(pydantic_core.to_json(value), strict=True)
    except pydantic.ValidationError as error:
        return f"That is no result of {tool.name}: {describe(error)}"
    except (TypeError, RuntimeError):  # A type that pydantic does not know.
        pass
    return None


def _typed(question: Question, answer: object) -> AnyAnswer:
    kind, role = question.verdict.kind, question.verdict.role
    if isinstance(answer, bool) and kind != "input" and not role:
        answer = _FITTING[kind][0 if answer else 1]()
    if isinstance(answer, AnyAnswer) and isinstance(answer, _FITTING[kind]):
        return answer
    choices = " or ".join(f"{each.__name__}()" for each in _FITTING[kind])
    asked = f'is of the kind "{kind}"' + (f' for the role "{role}"' if role else "")
    raise SekishoError(
        f"Question {question.id}, about {question.call.name}, {asked}. Answer it by that id with {choices}, "
        f"not with {answer!r}."
    )


def _meant_by_boolean(state: CallState, answer: bool) -> Question | None:
    """A boolean keyed by a call's id answers whatever the call is asking now. None if it is only a repeat."""
    sent_before = any(each.decision and each.decision.answer == answer for each in state.questions)
    questions = sorted(state.open_questions, key=lambda each: bool(each.verdict.role))
    if not questions and not sent_before:
        raise SekishoError(f"Call {state.call.id} is not pending. Take the ids from the run's result.pending.")
    if sent_before and (not questions or questions[0].verdict.role):
        return None
    if sent_before:
        warnings.warn(
            f"Call {state.call.id} was given {answer} before. If this is the same answer sent again, it now answers a "
            f"new question: {questions[0].verdict.reason!r}. Answer by pending.id with Approve(), Reject(), "
            "TookEffect() or RunAgain(), which are safe to repeat.",
            stacklevel=2,
        )
    return questions[0]


def _is_news(ledger: Ledger, question: Question, decision: Decision) -> bool:
    """False for an answer that is sent again, or that comes after its question was closed unanswered."""
    if decision.answer and _has_expired(question):
        raise SekishoError(f"Question {question.id} has expired, so its call is not made. Resume without this answer.")
    if (first := question.decision) is None:
        asked_now = [each for each in ledger.asker(question.call.id).open_questions if each is not question]
        successor = next((each for each in asked_now if each.verdict.role == question.verdict.role), None)
        if successor and not (question.is_open or decision.answer or question.verdict.kind == "uncertain"):
            raise SekishoError(  # Whoever says no must not be left thinking that the call is stopped.
                f"Question {question.id} was withdrawn. To reject the call, answer {successor.id}."
            )
        return question.is_open
    if (first.answer, first.args, first.value) != (decision.answer, decision.args, decision.value):
        who = f" by {first.by}" if first.by else ""
        raise SekishoError(f"Question {question.id} is not pending: it got another answer{who}, and that one stands.")
    return False


def _not_pending(ledger: Ledger, key: str) -> SekishoError:
    if key in ledger.calls:
        return SekishoError(
            f"{key} is the id of a call, which takes only True or False. A typed answer goes under pending.id."
        )
    waiting = [question.id for question in ledger.open_questions()]
    return SekishoError(f"{key} is not pending. Pending: {', '.join(waiting) or 'none'}.")


def _is_model(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, pydantic.BaseModel) for item in items)


def _as_json(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        return shape_of(type(value)).dump(value)
    if _is_model(value):
        return list(map(_as_json, value))
    try:
        return pydantic_core.from_json(pydantic_core.to_json(value), allow_inf_nan=False)
    except ValueError as error:
        raise SekishoError(f"An answer is stored as JSON, and this one cannot be: {error}") from None


def _fitting(question: Question, value: Any) -> Any:
    schema = dict(question.verdict.schema or {})
    wrapper = {"$defs": schema.pop("$defs", {}), "properties": {"value": schema}}
    try:
        SchemaArguments("answer", wrapper).validate({"value": value}, from_json=False)
    except ToolError as error:
        raise SekishoError(f"The answer does not fit question {question.id}, which is still open: {error}") from None
    return value
