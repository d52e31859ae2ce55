"""The runtime's own sentences change between versions, and that is no difference in a replay.

Where the fields of a replayed entry agree with the record, the entry takes the record's words. The requests that quote
it then agree too. What the user's own tools and rules say is never replaced.
"""

from collections.abc import Mapping

from sekisho.models import Request
from sekisho.run.ledger import Ledger
from sekisho.run.run import E
from sekisho.testing.descriptions import is_reworded, without_remark
from sekisho.testing.recording import Exchange, Recording
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Feedback, Finished, Reply, ToolResult, ToolSpec, User, Verdict

_OWN_RULES = {"approval", "before_tool", "contract", "disable_tool", "Flow.before_tool", "grounded", "state", "view"}


class Wording:
    def __init__(self, record: Recording, exchanges: Mapping[str, Exchange]) -> None:
        self._record, self._exchanges = record, exchanges
        self._refusals: dict[str, Verdict] = {}  # By call.
        self._answer_refusals: dict[str, Verdict | None] = {}  # By parent, for its latest reply.

    def as_recorded(self, entry: E, ledger: Ledger) -> E:
        match entry:
            case User(parent="") if prompt := self._record.ledger.conversations[""].prompt:
                return entry.replace(remark=prompt.remark)
            case Reply():
                self._answer_refusals[entry.parent] = None
            case Verdict(kind="deny" | "terminate", call=None):
                self._answer_refusals[entry.parent] = entry
            case Verdict(kind="deny" | "terminate", call=Call(id=call_id)):
                self._refusals[call_id] = entry
            case ToolResult() if recorded := self._same_result(entry, ledger):
                return entry.replace(text=recorded.text, whole=recorded.whole, remark=recorded.remark)
            case Feedback() if (exchange := self._exchanges.get(entry.parent)) and exchange.feedback:
                if _gist(exchange.refusal) == _gist(self._answer_refusals.get(entry.parent)):
                    return entry.replace(text=exchange.feedback)
            case Finished(cause="model" | "budget" | "stuck"):
                ending = self._record.ledger.conversations[entry.parent].finished
                if ending and ending.status == entry.status and ending.cause in ("", entry.cause):
                    return entry.replace(reason=ending.reason)
        return entry

    def tools_as_recorded(self, request: Request, recorded: Request, tools: Mapping[str, Tool]) -> tuple[ToolSpec, ...]:
        started, specs = self._record.ledger.conversations[""].started, {spec.name: spec for spec in recorded.tools}
        assert started

        def as_recorded(now: ToolSpec) -> ToolSpec:
            then, tool = specs.get(now.name, now), tools.get(now.name)
            own_now, own_then = without_remark(now), without_remark(then)
            is_same = own_now == own_then or (tool and is_reworded(tool, own_now, own_then, started.format))
            return then if is_same else now

        return tuple(map(as_recorded, request.tools))

    def _same_result(self, result: ToolResult, ledger: Ledger) -> ToolResult | None:
        then, now = self._record.ledger.calls.get(result.call_id), ledger.calls.get(result.call_id)
        if then is None or then.result is None or then.result.status != result.status:
            return None
        if not result.cause:
            return then.result if then.result.text == result.text else None
        both_started = bool(then.called) == bool(now and now.called)
        same_refusal = _gist(self._record.refusals.get(result.call_id)) == _gist(self._refusals.get(result.call_id))
        return then.result if both_started and same_refusal else None


def _gist(verdict: Verdict | None) -> object:
    """What must agree. A command is not run again, and its recorded verdict holds the other verifiers' reasons too."""
    if verdict is None:
        return None
    in_own_words = _OWN_RULES.issuperset(verdict.by) or "VerifyCommand.before_finish" in verdict.by
    return verdict.kind, set(verdict.by) if in_own_words else verdict.reason
