"""A run's entries, shown as they happen or read back later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sekisho import Call
from sekisho.cli.screen import Screen, Span
from sekisho.cli.text import as_json, clip, counted, one_line
from sekisho.transcript import Called, Decision, Entry, Failed, Feedback, Reply, Summary, ToolResult, Verdict

MAX_INLINE_CHARS, MAX_LINE_CHARS = 80, 400
ARGUMENT_LINES, RESULT_LINES = 40, 8
SOURCE_ARGUMENTS = ("code", "command")
STATUS_STYLES = {"ok": "dim", "error": "red", "denied": "red"}
DECISIONS = {  # By whether the call was uncertain, and the answer.
    (False, True): "was approved",
    (False, False): "was rejected",
    (True, True): "is said to have taken effect",
    (True, False): "is said not to have taken effect",
}
DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class ProgressPrinter:
    """Prints calls, results and refusals, indented by how deep they are. Unless `whole`, long ones are shortened.

    An answer is left for the caller to print, unless it is sent back. `decisions` are shown only on request, since
    whoever watches a run has just made them.
    """

    def __init__(self, screen: Screen, *, whole: bool = False, decisions: bool = False) -> None:
        self.screen, self._whole, self._decisions = screen, whole, decisions
        self.reviewed: set[str] = set()  # Calls that a person has just been shown in full.
        self._depths = {"": -1}
        self._unshown: dict[str, Call] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._latest = ""  # The call that the last lines were about.
        self._answer = ""

    def indent_of(self, entry: Entry) -> str:
        return "  " * (self._depths.get(entry.parent.partition("#")[0], 0) + 1)

    def show(self, entry: Entry) -> None:
        indent = self.indent_of(entry)
        match entry:
            case Reply():
                self._unshown |= {call.id: call for call in entry.calls}
                self._answer = "" if entry.calls else entry.text
                if entry.calls:
                    self.block(entry.text, indent)
            case Called(call=call):
                self._call(call, indent)
            case Verdict(call=Call() as call):
                self._unshown.setdefault(call.id, call)
                self._verdicts[call.id] = entry
            case Decision() if self._decisions:
                self._decision(entry, indent)
            case ToolResult():
                self._result(entry, indent)
            case Feedback():
                self.block(self._answer, indent)
                self._marked(self._shortened(entry.text, 2 * RESULT_LINES, "yellow"), indent, "↩ ")
            case Failed() if entry.too_long:  # Any other failure ends the run or the call, which then reports it.
                self.screen.line(indent, ("The request was too long for the model.", "yellow"))
            case Summary():
                self.screen.line(indent, ("Earlier messages were summarised.", "dim"))

    def _call(self, call: Call, indent: str) -> None:
        asked = self._unshown.pop(call.id, call)
        self._depths[call.id], self._latest = len(indent) // 2, call.id
        if not self._whole:  # Defaults are left out, and so is what an edit's result shows better, as a diff.
            telling = asked.args.keys() - ({"old", "new"} if call.name == "edit_file" else set())
            call = call.replace(args={name: value for name, value in call.args.items() if name in telling})
        inline, blocks = arguments_of(call)
        inline = inline if self._whole else clip(inline, MAX_LINE_CHARS)
        self.screen.line(indent, ("● ", "cyan"), (one_line(call.name, 80), "bold"), inline and f" {inline}")
        for name, text in () if call.id in self.reviewed else blocks.items():
            if len(call.args) > 1:
                self.screen.line((f"{indent}  {one_line(name, 80)}:", "dim"))
            self.block(text, f"{indent}  │ ")

    def _decision(self, decision: Decision, indent: str) -> None:
        if (held := self._verdicts.get(decision.call_id)) and held.call:
            said = f"◆ {held.call.name} {DECISIONS[held.kind == 'uncertain', decision.answer]}. {held.reason}"
            self.screen.line(indent, (one_line(said, MAX_LINE_CHARS), "yellow"))

    def _result(self, result: ToolResult, indent: str) -> None:
        if call := self._unshown.get(result.call_id):
            self._call(call, indent)
        if result.status != "ok" or not result.text.startswith("--- "):
            verdict = self._verdicts.get(result.call_id) if result.status == "denied" else None
            status = f"denied ({', '.join(verdict.by)})" if verdict and verdict.by else result.status
            remarks = [result.name] * (self._latest != result.call_id) + [status] * (status != "ok")
            text = ": ".join([*remarks, result.text.strip("\n").removeprefix("Denied: ")])
            lines = self._shortened(text, RESULT_LINES, STATUS_STYLES.get(result.status, "yellow"))
        elif result.call_id in self.reviewed:
            lines = [("Changed as shown.", "dim")]
        else:
            lines = coloured_diff(text for text, _ in self._shortened(result.text, ARGUMENT_LINES, ""))
        self._marked(lines, f"{indent}  ", "→ ")
        self._latest = ""

    def _marked(self, lines: Sequence[Span], indent: str, mark: str) -> None:
        self.screen.quote(lines, " " * len(indent + mark), first=indent + mark, crop=len(lines) > 5 and not self._whole)

    def block(self, text: str, margin: str) -> None:
        if text.strip():
            self.screen.quote(self._shortened(text, ARGUMENT_LINES, ""), margin)

    def _shortened(self, text: str, most: int, style: str) -> list[tuple[str, str]]:
        """The beginning and the end, which is where an error or a total is."""
        lines = text.strip("\n").split("\n")
        if not self._whole and len(lines) > most + 1:
            lines[most // 2 : -most // 2] = [f"… {counted(len(lines) - most, 'more line')}"]
        return [(line if self._whole else clip(line, MAX_LINE_CHARS), style) for line in lines]


def coloured_diff(lines: Iterable[str]) -> list[tuple[str, str]]:
    return [(line, DIFF_STYLES.get(line[:1], "")) for line in lines]


def arguments_of(call: Call) -> tuple[str, Mapping[str, str]]:
    """The short arguments as one line, and by name those that need lines of their own. Nothing is left out."""
    if call.malformed is not None:
        return "", {"arguments": call.malformed}
    named = {name if name.isidentifier() else as_json(name): value for name, value in call.args.items()}
    blocks = {name: _spread(value) for name, value in named.items() if name in SOURCE_ARGUMENTS or _is_long(value)}
    return " ".join(f"{name}={as_json(value)}" for name, value in named.items() if name not in blocks), blocks


def _is_long(value: Any) -> bool:
    return len(as_json(value)) > MAX_INLINE_CHARS or (isinstance(value, str) and "\n" in value)


def _spread(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value, indent=2)
