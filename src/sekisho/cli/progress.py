"""A run's entries, shown as they happen or read back later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sekisho import Call
from sekisho import transcript as t
from sekisho.cli.questions import Question, Questions
from sekisho.cli.screen import Screen, Span
from sekisho.cli.text import as_json, clip, counted, one_line

MAX_INLINE_CHARS, MAX_LINE_CHARS = 80, 400
ARGUMENT_LINES, RESULT_LINES = 40, 8
SOURCE_ARGUMENTS = ("code", "command")
STATUS_STYLES = {"ok": "dim", "error": "red", "denied": "red"}
DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class ProgressPrinter:
    """Prints calls, results and refusals, indented by how deep they are. Unless `whole`, long ones are shortened.

    An answer is left for the caller to print, unless it is sent back. Decisions and labels are shown only if it
    `reads_back` a recorded run, since whoever watches a run has just made the decisions.
    """

    def __init__(self, screen: Screen, *, whole: bool = False, reads_back: bool = False) -> None:
        self.screen, self._whole, self._reads_back = screen, whole, reads_back
        self._questions = Questions()
        self._told: set[Question] = set()
        self.reviewed: set[str] = set()  # Calls that a person has just been shown in full.
        self._depths = {"": -1}
        self._unshown: dict[str, Call] = {}
        self._refusals: dict[str, t.Verdict] = {}
        self._edited: dict[str, set[str]] = {}  # The arguments that a person changed, by call.
        self._latest = ""  # The call that the last lines were about.
        self._answer = ""

    def catch_up(self, earlier: Sequence[t.Entry]) -> None:
        """Learn what has been asked in entries that are not to be shown."""
        self._questions = Questions(earlier)
        self._unshown = {question.call.id: question.call for question in self._questions.open} | self._unshown

    def indent_of(self, entry: t.Entry) -> str:
        return "  " * (self._depths.get(entry.parent.partition("#")[0], 0) + 1)

    def show(self, entry: t.Entry) -> None:
        indent, question = self.indent_of(entry), self._questions.add(entry)
        match entry:
            case t.Reply():
                self._unshown |= {call.id: call for call in entry.calls}
                self._answer = "" if entry.calls else entry.text
                if entry.calls:
                    self.block(entry.text, indent)
                for call_id in entry.repeats if self._reads_back else ():  # They may have been answered in another run.
                    for each in self._questions.by_call[call_id]:
                        self._show_outcome(each, indent)
            case t.Called(call=call):
                self._call(call, indent)
            case t.Verdict(call=Call() as call):
                self._unshown.setdefault(call.id, call)
                if not question:
                    self._refusals[call.id] = entry
            case t.Decision():
                self._edited.setdefault(entry.call_id, set()).update(entry.args)
                if question and self._reads_back:
                    self._show_outcome(question, indent)
            case t.Withdrawn() if question:
                self._show_outcome(question, indent)
            case t.ToolResult():
                self._result(entry, indent)
            case t.Feedback():
                self.block(self._answer, indent)
                self._marked(self._shortened(entry.text, 2 * RESULT_LINES, "yellow"), indent, "↩ ")
            case t.Failed() if entry.too_long:  # Any other failure ends the run or the call, which then reports it.
                self.screen.line(indent, ("The request was too long for the model.", "yellow"))
            case _ if note := self._note(entry):
                self.screen.line(indent, (one_line(note), "dim"))

    def _note(self, entry: t.Entry) -> str:
        match entry:
            case t.Summary():
                return "Earlier messages were summarised."
            case t.Imported(message) if self._reads_back:
                return clip(
                    f"Imported {type(message).__name__}: {message.text}", None if self._whole else MAX_INLINE_CHARS
                )
            case t.Labelled() if self._reads_back and entry.labels:
                return f"Read {' and '.join(entry.labels)} content."
            case t.Prepared() if entry.disabled and self._whole:
                return f"Hidden for this step: {', '.join(entry.disabled)}."
        return ""

    def _call(self, call: Call, indent: str) -> None:
        asked = self._unshown.pop(call.id, call)
        self._depths[call.id], self._latest = len(indent) // 2, call.id
        if not self._whole:  # Defaults are left out, and so is what an edit's result shows better, as a diff.
            worth_showing = asked.args.keys() - ({"old", "new"} if call.name == "edit_file" else set())
            worth_showing |= self._edited.get(call.id, set())
            call = call.replace(args={name: value for name, value in call.args.items() if name in worth_showing})
        inline, blocks = arguments_of(call)
        inline = inline if self._whole else clip(inline, MAX_LINE_CHARS)
        self.screen.line(indent, ("● ", "cyan"), (one_line(call.name, 80), "bold"), inline and f" {inline}")
        for name, text in () if call.id in self.reviewed else blocks.items():
            if len(call.args) > 1:
                self.screen.line((f"{indent}  {one_line(name, 80)}:", "dim"))
            self.block(text, f"{indent}  │ ")

    def _show_outcome(self, question: Question, indent: str) -> None:
        if question in self._told:
            return
        self._told.add(question)
        limit = None if self._whole else MAX_LINE_CHARS
        said = f"◆ {question.call.name}: {question.outcome_in_words}. {question.verdict.reason}"
        self.screen.line(indent, (one_line(said, limit), "yellow"))
        if question.answer_in_words:
            self.screen.line(f"{indent}  ", (one_line(question.answer_in_words, limit), "yellow"))

    def _result(self, result: t.ToolResult, indent: str) -> None:
        if call := self._unshown.get(result.call_id):
            self._call(call, indent)
        if result.status != "ok" or not result.text.startswith("--- "):
            refusal = self._refusals.get(result.call_id) if result.status == "denied" else None
            why = ", ".join(refusal.by) if refusal else "" if result.status == "waiting" else result.cause
            status = f"{result.status} ({why})" if why else result.status
            follows_its_call = self._latest == result.call_id
            heads = ["" if follows_its_call else result.name, "" if status == "ok" else status]
            text = ": ".join([*filter(None, heads), refusal.reason if refusal else result.text.strip("\n")])
            lines = self._shortened(text, RESULT_LINES, STATUS_STYLES.get(result.status, "yellow"))
        elif result.call_id in self.reviewed:
            lines = [("Changed as shown.", "dim")]
        else:
            lines = coloured_diff(text for text, _ in self._shortened(result.text, ARGUMENT_LINES, ""))
        self._marked(lines, f"{indent}  ", "→ ")
        if result.remark:
            self.screen.quote(self._shortened(result.remark, RESULT_LINES, "yellow"), f"{indent}    ")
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
