"""What a new run is asked to do, and the entries with which a turn begins."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sekisho.errors import JournalError, SekishoError
from sekisho.journal import codec
from sekisho.run import attachments
from sekisho.run.config import AgentConfig
from sekisho.run.ledger import Ledger
from sekisho.run.scope import AgentScope
from sekisho.text import clip, valid_text
from sekisho.transcript import Call, File, Imported, Label, Labelled, Message, Reply, Started, User

MAX_ID_CHARS = 256
MAX_METADATA_KEYS = 32


@dataclass(frozen=True)
class NewRun:
    """What a caller asks for. `Agent.run` describes each part."""

    prompt: str
    state: Any = None
    thread: str | None = None
    run_id: str | None = None
    output: Any = None
    files: Sequence[File] = ()
    deps: Any = None
    metadata: Mapping[str, str] | None = None
    history: Sequence[Message] | None = None

    def check(self, config: AgentConfig) -> None:
        if not isinstance(self.prompt, str) or not (self.prompt.strip() or self.files):
            raise SekishoError(f"The prompt must be some text, not {self.prompt!r}.")
        for name, value in {"thread": self.thread, "run_id": self.run_id}.items():
            if value is not None and not _is_name(value):
                raise SekishoError(f"{name} must be printable text of 1 to {MAX_ID_CHARS} characters, not {value!r}.")
        attachments.check(self.files, config)

    def metadata_over(self, earlier: Started | None) -> dict[str, str]:
        """A thread keeps its metadata, so that whatever finds one of its runs by that finds the later ones too."""
        if not isinstance(given := self.metadata or {}, Mapping) or not all(map(_is_name, [*given, *given.values()])):
            raise SekishoError(
                f"metadata= takes a dict whose keys and values are printable text of 1 to {MAX_ID_CHARS} characters, "
                f"not {clip(repr(given), 200)}. Use str() for numbers, and state= for anything larger."
            )
        if len(metadata := {**(earlier.metadata if earlier else {}), **given}) > MAX_METADATA_KEYS:
            raise SekishoError(f"A thread's metadata can have {MAX_METADATA_KEYS} keys. Keep the rest in state=.")
        return metadata

    def check_is(self, thread: str, ledger: Ledger) -> None:
        """A run that has this id exists. Repeating the request is fine; using the id for another is not."""
        prompt = ledger.conversations[""].prompt
        if thread != (self.thread or thread):
            raise JournalError(f"Run {self.run_id} exists already, in another thread. Choose another id.")
        if prompt is None or prompt.text != valid_text(self.prompt):
            raise JournalError(f"Run {self.run_id} exists already, with another prompt. Choose another id.")


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable()


def check_deps(scope: AgentScope) -> None:
    """Without them a guard would crash, which counts as a refusal, and an approval would be lost."""
    if scope.run.deps is None and _had_deps(scope):
        raise SekishoError(
            f"Run {scope.run.id} was given deps=, which are never stored. Give them again to go on with it. "
            "The command line cannot, so answer this run from your application."
        )


def _had_deps(scope: AgentScope) -> bool:
    return scope.conversation.started is not None and scope.conversation.started.has_deps


def _in_earlier_answers(history: Sequence[Imported], config: AgentConfig) -> tuple[Label, ...]:
    """A client that keeps the history sends answers back with their references filled in, and nothing says where."""
    if not (config.seals and any(isinstance(each.message, Reply) and each.message.text for each in history)):
        return ()
    tools = (tool for member in config.team.values() for tool in member.reachable.values())
    return tuple(sorted({label for tool in tools for label in tool.labels}))


def begin(
    scope: AgentScope,
    prompt: User,
    state: dict[str, Any],
    metadata: dict[str, str] | None = None,
    history: Sequence[Imported] = (),
) -> None:
    """Open a turn, of a run or a sub-agent. A first tool that needs no arguments needs no model to call it."""
    name, state_type = scope.first_config.name, getattr(scope.first_state_type, "__qualname__", "")
    started = Started(scope.run.id, name, state, state_type, scope.output.spec, codec.FORMAT)
    if not scope.above:
        has_deps = scope.run.deps is not None or (prompt.from_runtime and _had_deps(scope))
        started = started.replace(metadata=metadata or {}, thread=scope.run.thread, has_deps=has_deps)
    scope.add(started)
    for entry in (*history, prompt.replace(remark=attachments.remark_on(prompt.files, scope.config))):
        scope.add(entry)
    if labels := _in_earlier_answers(history, scope.first_config):
        scope.add(Labelled(labels))
    if (first := scope.config.first_tool) and not first.schema.get("required"):
        ids = (hashlib.sha256(f"{n}:{scope.id}".encode()).hexdigest()[:9] for n in itertools.count())
        call_id = next(each for each in ids if each not in scope.ledger.calls)  # The same in a replay or a fork.
        scope.add(Reply(calls=(Call(call_id, first.name),)))
