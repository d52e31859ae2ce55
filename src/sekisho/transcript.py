"""The entries of a transcript: typed, immutable, and the only state that a run has.

A thread is one append-only list of these, holding its runs one after another and every call, workflow step and
sub-agent inside them. Journals store entries as JSON, so a class's name and fields are part of the stored format.
"""

import secrets
import string
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self, TypeGuard

import msgspec

from sekisho.files import File as File

__all__ = [
    "Called",
    "Decision",
    "Delta",
    "Disabled",
    "Entry",
    "Exhausted",
    "Failed",
    "Feedback",
    "Finished",
    "Imported",
    "Labelled",
    "Message",
    "Origin",
    "OutputSpec",
    "Prepared",
    "Printed",
    "Reply",
    "Requested",
    "Resumed",
    "Revised",
    "Sealed",
    "Sealing",
    "Started",
    "StateChange",
    "Summary",
    "Suspended",
    "System",
    "ToolResult",
    "ToolSpec",
    "User",
    "Verdict",
    "Withdrawn",
]

Effect = Literal["read", "write", "workflow"]
Label = Literal["untrusted", "private"]
QuestionKind = Literal["approval", "uncertain", "input"]
ResultStatus = Literal["ok", "withheld", "error", "denied", "cancelled", "uncertain", "waiting"]
ResultCause = Literal["", "invalid", "refused", "timeout", "undone", "confirmed", "abandoned", "ungrounded"]
Status = Literal["done", "terminated", "paused", "exhausted"]
FinishCause = Literal["", "rule", "model", "budget", "time", "stuck", "new_prompt", "client", "fork"]
Stop = Literal["done", "length", "refusal", "filtered", "malformed", "paused", "error"]
ToolChoice = Literal["auto", "required", "none"]

_ID_CHARACTERS = string.ascii_letters + string.digits


def new_id(length: int = 9) -> str:
    """A random id. Nine letters and digits is the one shape of call id that every provider accepts."""
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in secrets.token_bytes(length))


class Record(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, dict=True):
    """An immutable value. Since it never changes, what is derived from it can be kept in its `__dict__`."""

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self:
            """A copy with some fields changed."""

    else:
        replace = msgspec.Struct.__replace__  # The same with no Python frame, since a step makes a dozen copies.


class WorkspaceChange(Record, frozen=True):
    """The `files` that a call wrote in a sandbox's temporary workspace, and the names that it `removed` from there.

    A workspace belongs to one `tool` and one `agent`: "" or the id of a sub-agent's call. A new session is filled from
    these changes, and knows by their `id` which it has.
    """

    id: str
    tool: str
    agent: str = ""
    files: tuple[File, ...] = ()
    removed: tuple[str, ...] = ()


class Usage(Record, frozen=True):
    """What model calls consumed, counted alike for every provider.

    `input_tokens` includes `cached_tokens` and `cache_write_tokens`; `output_tokens` includes `reasoning_tokens`.
    `usd` is None where a price is unknown.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if self.usd is None:  # One request of unknown price makes the sum unknown.
            usd = None if self.requests else other.usd
        elif other.usd is None:
            usd = None if other.requests else self.usd
        else:
            usd = self.usd + other.usd
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            usd,
        )


class Call(Record, frozen=True):
    """A call of a tool. Hooks get `args` validated into the tool's own types; the transcript holds them as JSON.

    `malformed` is the model's text for arguments that were no JSON object. Such a call never runs.
    """

    id: str
    name: str
    args: dict[str, Any] = {}
    malformed: str | None = None

    def with_args(self, **changes: Any) -> "Call":
        """A copy with some arguments changed, for `before_tool` to return."""
        return self.replace(args={**self.args, **changes})


class Sealed(Record, frozen=True):
    """A `value` that models know only as `[[sealed:ID]]`. `source` tells people where it came from."""

    id: str
    value: Any
    labels: tuple[Label, ...]
    source: str


class Sealing(Record, frozen=True):
    """A result as models see it: a `text` with references to the `values`, and the `labels` of what it still shows."""

    text: str
    whole: str = ""
    labels: tuple[Label, ...] = ()
    values: tuple[Sealed, ...] = ()
    shows_files: bool = False


class Origin(Record, frozen=True):
    """The part of a call's arguments at `path`, such as `("to", 0)`, holds the sealed value with this `id`."""

    path: tuple[str | int, ...]
    id: str
    source: str
    labels: tuple[Label, ...]


class Pending(Record, frozen=True):
    """A question about a call: may it run (`approval`), did it take effect (`uncertain`), or what value does it need?

    Answer it by its `id`, which is new each time that anything is asked. `role` says who must answer, where a rule
    named someone. `schema` is the JSON Schema of the value that a question of the kind `input` asks for. After the
    Unix time `expires`, if there is one, the question counts as rejected. `origins` has the sealed values in the call.
    """

    call: Call
    reason: str
    kind: QuestionKind
    id: str = ""
    role: str = ""
    schema: dict[str, Any] | None = None
    expires: float | None = None
    origins: tuple[Origin, ...] = ()


class ToolSpec(Record, frozen=True):
    """A tool as a model is shown it. `language` marks a tool whose one argument is source code.

    `remark` repeats the line of the description that the runtime wrote about the host, such as a sandbox's packages.
    """

    name: str
    description: str
    schema: dict[str, Any]
    language: str | None = None
    remark: str = ""


class OutputSpec(Record, frozen=True):
    """The JSON Schema of an answer. Its root is an object."""

    name: str
    schema: dict[str, Any]


class Entry(Record, frozen=True, kw_only=True, tag=True):
    """One line of a transcript. `parent` is the id of the call inside which it happened, or "" at the top."""

    parent: str = ""
    time: float = 0.0


class System(Entry, frozen=True):
    """A system message, for those who call a model directly. An agent sends its instructions instead."""

    text: str


class User(Entry, frozen=True):
    """A prompt. An agent shows the model `text`, then `remark`, which names the files that went to a sandbox.

    One that is `from_runtime` opens a run that an answer began, and no user wrote it.
    """

    text: str
    files: tuple[File, ...] = ()
    remark: str = ""
    from_runtime: bool = False


class Feedback(Entry, frozen=True):
    """The runtime speaking to the model, such as why an answer was sent back. Models get it as user text."""

    text: str


class Reply(Entry, frozen=True):
    """A model's turn. Only one whose `stop` is "done" has its calls run; `error` explains any other ending.

    `raw` is JSON that belongs to the adapter named by `provider`: what it must send back, such as signed reasoning.
    An agent sets the last three fields. `ask_again` marks an empty reply that is not taken for the answer, and
    `raised_limit` is the limit on output for the rest of the turn, after a default one cut this reply off.
    `repeats` marks a reply of the runtime's own, and has the ids of the waiting calls that it makes again.
    """

    text: str = ""
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    stop: Stop = "done"
    error: str = ""
    usage: Usage = Usage()
    model: str = ""
    provider: str = ""
    raw: Any = None
    ask_again: bool = False
    raised_limit: int = 0
    repeats: tuple[str, ...] = ()


class ToolResult(Entry, frozen=True):
    """The one result of a call. The model sees `text`, then `remark`, and the images and PDFs among `files`.

    | status | meaning |
    |---|---|
    | ok | The tool returned |
    | withheld | The tool returned, but a hook kept its result back |
    | error | The call was invalid, or the tool failed |
    | denied | A rule or a person refused the call |
    | cancelled | The run ended or moved on first |
    | uncertain | A write started, and nobody has said whether it took effect |
    | waiting | It has not run. Its question stays open, and the call is made again once that is answered |

    `whole` is the text before the size cap cut it, `is_json` says that the text is the returned value as JSON, and
    `value` is that value where the text is only a rendering of it. `filtered` says that a hook replaced the value.
    `cause` says why the runtime wrote the text, where the tool did not. `remark` is what the runtime adds, such as the
    writes that happened inside a call that failed. `workspace` is kept for the sandbox, and no model sees it.
    Where there is a `sealing`, models see that in place of the text and the files.
    """

    call_id: str
    text: str
    name: str = ""
    status: ResultStatus = "ok"
    files: tuple[File, ...] = ()
    labels: tuple[Label, ...] = ()
    evaluation: str = ""
    whole: str = ""
    is_json: bool = False
    value: Any = None
    filtered: bool = False
    cause: ResultCause = ""
    remark: str = ""
    sealing: Sealing | None = None
    workspace: WorkspaceChange | None = None


Message = System | User | Feedback | Reply | ToolResult


class Imported(Entry, frozen=True):
    """A message of a conversation that was brought in from elsewhere. Only models see it."""

    message: User | Reply | ToolResult


class Started(Entry, frozen=True):
    """A run begins or, under a `parent`, a sub-agent does. `state` is laid over what the thread holds.

    `format` is that of the journal in the version of Sekisho that began it. `copied` is the number of the run's
    entries, from this one on, that a fork took from another thread. `metadata` is the caller's own.
    """

    run_id: str
    agent: str
    state: dict[str, Any] = {}
    state_type: str = ""
    output: OutputSpec | None = None
    format: int = 1
    metadata: dict[str, str] = {}
    thread: str = ""
    copied: int = 0
    has_deps: bool = False


def begins_run(entry: Entry) -> TypeGuard[Started]:
    return type(entry) is Started and not entry.parent


def run_starts(entries: Iterable[Entry]) -> dict[int, Started]:
    """The first entry of each run in a thread, by its position."""
    return {position: entry for position, entry in enumerate(entries) if begins_run(entry)}


class Resumed(Entry, frozen=True):
    """A run goes on after a pause, a cancellation or a crash."""


class Prepared(Entry, frozen=True):
    """A step has passed `before_prompt` or the view policies. The `disabled` tools are off until that step is over."""

    disabled: tuple[str, ...] = ()


class Requested(Entry, frozen=True):
    """A request to a model, stored as its difference from the one before it under the same `parent`.

    Its messages are the first `keep` of that request, then `add`, where a number is a position in the thread's
    transcript. `instructions` and `tools` are None where unchanged, and a tool is given by name alone where its
    definition already stands in the transcript. `reserved` is the spend set aside for the reply.
    """

    model: str
    keep: int = 0
    add: tuple[int | Message, ...] = ()
    instructions: str | None = None
    tools: tuple[str | ToolSpec, ...] | None = None
    notes: tuple[str, ...] = ()
    typed: bool = False
    tool_choice: ToolChoice = "auto"
    max_tokens: int | None = None
    disabled: tuple[str, ...] = ()
    reserved: Usage | None = None


class Failed(Entry, frozen=True):
    """A request got an error instead of a reply. `too_long` is its estimated tokens, where its size was the cause.

    One that was `possibly_billed` costs a budget all that was reserved for it. If it was `retried`, the model went on
    to another attempt, or to a fallback. `file_bytes` is the size of its images and PDFs, where it was refused for
    its bytes and they were most of those.
    """

    error: str
    too_long: int = 0
    possibly_billed: bool = False
    retried: bool = False
    file_bytes: int = 0


class Exhausted(Entry, frozen=True):
    """The budget of the agent under `parent` does not cover another step, of its own or of a sub-agent's."""

    reason: str


class Verdict(Entry, frozen=True):
    """A call or an answer was held or refused, by the rules that `by` names.

    A verdict that holds a call is a question, with the `id`, `role` and other fields of its `Pending`. Where its
    `reason` is put together from several, `reasons` has those that the rules gave. One that never `pauses` the run
    stays open while the conversation goes on.
    """

    kind: Literal["approval", "uncertain", "input", "deny", "terminate"]
    reason: str
    by: tuple[str, ...] = ()
    call: Call | None = None
    id: str = ""
    role: str = ""
    reasons: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    expires: float | None = None
    pauses: bool = True
    origins: tuple[Origin, ...] = ()


class Decision(Entry, frozen=True):
    """The answer that `by` gave to the question with the id `question`.

    `answer` is true if the call is approved, took effect, or got its input. `reason` is that of a rejection, `args` are
    the arguments that an approval changed, and `value` is an input, or the result of a write that took effect.
    The runtime answers no to a question that has `expired`. `validated` names those of `args`, or "value", that were
    given as instances of pydantic models, and so must not pass their validators again.
    """

    call_id: str
    answer: bool
    question: str = ""
    by: str = ""
    reason: str = ""
    args: dict[str, Any] = {}
    value: Any = None
    expired: bool = False
    validated: tuple[str, ...] = ()


class Withdrawn(Entry, frozen=True):
    """A question needs no answer any more, because the rules now ask something else, or nothing."""

    call_id: str
    question: str


class Called(Entry, frozen=True):
    """A call passed `guards` and is about to start, with these arguments. For a write, this is durable first.

    `labels` are those of its contract. No label comes out of a `quarantined` call. A call that `shares_files` can read
    what other such calls left in a sandbox or a workspace. `handoff` names the agent that takes over if it succeeds.
    One that `relays` only passes on what the thread holds already. `seals` says that its agent has `Seal`.
    """

    call: Call
    effect: Effect
    guards: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    quarantined: bool = False
    shares_files: bool = False
    handoff: str = ""
    relays: bool = False
    seals: bool = False


class Suspended(Entry, frozen=True):
    """A tool stopped at a pause inside it, and will be entered again."""

    call_id: str


class StateChange(Entry, frozen=True):
    """A change to the state of the agent under `parent`, made by the call or hook that `by` names.

    `labels` are those of all that was read to make it.
    """

    changes: dict[str, Any]
    removed: tuple[str, ...] = ()
    by: str = ""
    labels: tuple[Label, ...] = ()


class Labelled(Entry, frozen=True):
    """The call or agent under `parent` has read labelled content that did not come as a result, such as state.

    With `origins`, it says that sealed values were put into the call's arguments. With `rewritten`, a rule has read the
    content, and has changed the arguments of a call that is about to be entered again.
    """

    labels: tuple[Label, ...]
    origins: tuple[Origin, ...] = ()
    rewritten: bool = False


class Disabled(Entry, frozen=True):
    """A tool is off for the rest of the run, for every agent in it. The call that switched it off may still finish."""

    name: str
    call_id: str = ""


class Revised(Entry, frozen=True):
    """From here on, models see other text for the message at this position of the thread's transcript.

    `filtered` says that a provider's content filter refused the message.
    """

    position: int
    text: str
    filtered: bool = False


class Summary(Entry, frozen=True):
    """Text that stands for the conversation up to the message at this position, and that message's results."""

    text: str
    through: int


class Finished(Entry, frozen=True):
    """A run or sub-agent stops. One that is paused, cancelled or failed can be resumed.

    `reason` is for people, and `cause` says the same for code. Where `output` is not enough to restore the answer from,
    `origin` says what is: the last "reply", the final "tool"'s result, or validating it, as it is "unvalidated".
    """

    status: Literal["done", "terminated", "paused", "exhausted", "cancelled", "failed"]
    reason: str = ""
    output: Any = None
    pending: tuple[Pending, ...] = ()
    cause: FinishCause = ""
    origin: Literal["", "reply", "tool", "unvalidated"] = ""


AnyEntry = (
    Message
    | Imported
    | Started
    | Resumed
    | Prepared
    | Requested
    | Failed
    | Exhausted
    | Verdict
    | Decision
    | Withdrawn
    | Called
    | Suspended
    | StateChange
    | Labelled
    | Disabled
    | Revised
    | Summary
    | Finished
)


class Printed(Record, frozen=True):
    """A piece of what a sandboxed program prints, while it runs. It is an event only, which no hook has seen."""

    text: str
    stream: Literal["stdout", "stderr"] = "stdout"
    call_id: str = ""
    parent: str = ""


class Delta(Record, frozen=True):
    """A piece of a reply as it streams. It is an event only: the transcript gets the whole `Reply`."""

    text: str
    kind: Literal["text", "reasoning"] = "text"
    parent: str = ""
