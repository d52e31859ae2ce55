"""A conversation at the terminal, for `chat` and `code`. A method named do_X is the command /X."""

import argparse
import collections
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sekisho import Result, Usage
from sekisho.cli import attachments, options
from sekisho.cli.agent_spec import AgentSpec, compacting, model_named
from sekisho.cli.checkpoints import Checkpoints
from sekisho.cli.driver import GO_ON, RunDriver, new_name
from sekisho.cli.failure import Exit, UsageError, explain
from sekisho.cli.keyboard import Keyboard
from sekisho.cli.live import LiveView
from sekisho.cli.next_prompt import NextPrompt, mentioned_in
from sekisho.cli.outcome import explain_ending
from sekisho.cli.progress import coloured_diff
from sekisho.cli.questions import Questions
from sekisho.cli.request import show_tokens
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_text, counted, one_line, spend
from sekisho.context import steps
from sekisho.journal import Journal, RunInfo
from sekisho.transcript import Reply

KEYS = {
    "@FILE": "send a file with the prompt; Tab completes its name",
    "!COMMAND": "run it yourself, outside the sandbox; the model sees its output with your next prompt",
    "Alt-Enter": "break a line",
    "Ctrl-R": "search earlier prompts",
    "Esc, Ctrl-C": "stop the step, and keep the conversation",
    "Ctrl-D": "leave",
}
MAX_SEARCHED_RUNS = 1000


def add_thread(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--thread", type=options.name, metavar="NAME", help="a conversation to continue or begin")
    which.add_argument(
        "-c", "--continue", dest="latest", action="store_true", help="continue this folder's last conversation"
    )


def thread_for(args: argparse.Namespace, journal: Journal, spec: AgentSpec) -> str:
    if not args.latest:
        return str(args.thread or new_name())
    for run in journal.runs(limit=MAX_SEARCHED_RUNS):
        if (kept := AgentSpec.load(run.run_id)) and kept.is_same_agent(spec):
            return run.thread
    raise UsageError("This agent has had no conversation in this folder. Name one with --thread; see: sekisho runs")


class ChatSession:
    def __init__(self, args: argparse.Namespace, spec: AgentSpec, out: Path | None = None) -> None:
        self._agent, self._spec = spec.build()
        self._thread = thread_for(args, self._agent.journal, self._spec)
        self._state, self._files = vars(args).get("state"), spec.attached
        self._is_first_turn = True  # The state and the files have yet to go into this thread.
        if spec.agent:
            attachments.check(self._files, self._agent)
        self._replies = Screen(sys.stdout)
        self._screen = self._replies if self._replies.is_terminal else Screen(sys.stderr)
        self._view = LiveView(self._screen, self._replies)
        self._driver = RunDriver(self._spec, self._screen, self._view, out)
        self._compact = self._leaving = False
        self._next_prompt, self._keyboard = NextPrompt(self._spec), Keyboard(echo=self._screen.plain)
        # The user's own agent may read the terminal itself, so keys are not watched while it runs.
        if self._driver.reviewer.is_interactive and not spec.agent:
            self._driver.keyboard = self._view.keyboard = self._keyboard
            self._agent = self._agent.replace(context=[self._keyboard.stop_for_message, *self._agent.context])

    def run(self) -> int:
        """Talk until the input ends. With no terminal to ask at, the first turn that is not done ends it too."""
        from sekisho.cli.editor import prompts

        code = Exit.DONE
        with self._driver:
            self._greet()
            for text in prompts(self._commands(), self._keyboard.take_draft):
                code = self._handle(text)
                while self._keyboard.entries and not self._leaving:
                    self._view.progress.block(entry := self._keyboard.entries.pop(0), "> ")
                    code = self._handle(entry)
                if self._leaving or (code and not sys.stdin.isatty()):
                    break
        if self._agent.journal.durable and self._runs():
            self._remark(f"To continue this conversation, use --continue, or --thread {shlex.quote(self._thread)}")
        return Exit.DONE if sys.stdin.isatty() else code

    def _greet(self) -> None:
        if not sys.stdin.isatty():
            return
        self._screen.line((one_line(self._agent.name), "bold"), (f" · {self._agent.model.name} · /help", "dim"))
        if runs := self._runs():
            self._remark(f"Continuing {self._thread}, after {counted(len(runs), 'turn')}. The last:")
            self._view.progress.block(runs[0].prompt, "> ")
            said = (entry for entry in self._agent.journal.transcript(thread=self._thread) if type(entry) is Reply)
            if runs[0].status == "done":
                self._view.progress.block([each for each in said if not each.parent][-1].text, "")
            else:
                self._remark(f"It is {runs[0].status}.")
        self._screen.line()

    def _handle(self, text: str) -> Exit:
        """Handle one prompt or command. An error in it is shown, and does not end the conversation."""
        try:
            if text.startswith("!") and sys.stdin.isatty():
                self._next_prompt.run_command(text[1:], self._screen)
                return Exit.DONE
            if not (command := re.fullmatch(r"/([a-z]+)(?: +(.*))?", text)):
                return self._send(text)
            return self._command(command[1], command[2] or "") or Exit.DONE
        except KeyboardInterrupt:
            if not self._keyboard.entries:
                self._screen.line()
                self._remark("Stopped. Say what to do instead, or /resume.")
            return Exit.INTERRUPTED
        except BrokenPipeError:
            raise
        except Exception as error:
            # The library's note says how a program would resume the run.
            error.__notes__ = ["/resume tries again."] if hasattr(error, "__notes__") else []
            self._screen.line((one_line(explain(error)), "red"))
            return Exit.USAGE if isinstance(error, UsageError) else Exit.ERROR
        finally:
            if sys.stdin.isatty() and not self._leaving:
                self._screen.line()

    def _send(self, text: str) -> Exit:
        agent, spec, earlier = self._agent, self._spec, self._driver.run_id
        if self._compact:
            agent, spec = compacting(agent), spec.replace(compact=True)
        mentioned = mentioned_in(text) if sys.stdin.isatty() else []
        text, added = self._next_prompt.complete(text, agent, mentioned)
        if mentioned:
            self._remark(f"Attached: {', '.join(mentioned)}")
        given: dict[str, Any] = {"thread": self._thread, "files": added}
        if self._is_first_turn:
            text, files = attachments.attach(text, self._files, agent if spec.agent else None)
            given |= {"state": self._state, "files": [*files, *added]}
        try:
            return self._conclude(self._driver.start(agent, spec, text, **given))
        finally:
            if self._driver.run_id != earlier:  # Else the turn never began.
                self._is_first_turn = self._compact = False
                self._next_prompt.clear()

    def _conclude(self, result: Result[Any]) -> Exit:
        if result.status == "done" and not self._answer_was_shown(result):
            self._replies.line(as_text(result.output))
        if result.status == "paused" and self._driver.reviewer.is_interactive:
            self._remark("Left undecided. /resume asks again; a new prompt drops it.")
        elif result.status == "done" and result.pending and self._driver.reviewer.is_interactive:
            self._remark(f"{counted(len(result.pending), 'question')} left open. /resume asks.")
        else:
            explain_ending(result, self._driver)
        if result.status == "exhausted":
            self._remark("/resume goes on, with a new budget.")
        turn, total = spend(result.usage), spend(sum((run.usage for run in self._runs()), Usage()))
        self._remark(turn if turn == total else f"{turn}  (in all: {total})")
        return Exit[result.status.upper()]

    def _answer_was_shown(self, result: Result[Any]) -> bool:
        """Whether the answer is on the screen already. It is not if a final tool gave it, or a hook changed it."""
        last = next(each for each in reversed(result.transcript) if isinstance(each, Reply) and not each.parent)
        said = self._view.last_reply
        return not last.calls and (not isinstance(result.output, str) or result.output.strip() == said.strip())

    def _runs(self) -> Sequence[RunInfo]:
        return self._agent.journal.runs(thread=self._thread, limit=sys.maxsize)

    def _remark(self, text: str) -> None:
        self._screen.line((text, "dim"))

    def _commands(self) -> dict[str, str]:
        methods = vars(ChatSession).items()
        commands = {f"/{name[3:]}": method.__doc__ or "" for name, method in methods if name.startswith("do_")}
        return {name: text for name, text in commands.items() if self._spec.coder or name not in ("/diff", "/undo")}

    def _command(self, name: str, argument: str) -> Exit | None:
        method: Callable[..., Exit | None] | None = getattr(self, f"do_{name}", None)
        if method is None or f"/{name}" not in self._commands():
            raise UsageError(f"There is no command /{name}. Choose from: {' '.join(self._commands())}")
        if argument and not inspect.signature(method).parameters:
            raise UsageError(f"/{name} takes nothing after it.")
        return method(argument) if argument else method()

    def do_context(self) -> None:
        """show what filled the last request"""
        transcript = self._agent.journal.transcript(thread=self._thread) if self._runs() else ()
        if not (last := collections.deque((step for step in steps(transcript) if not step.parent), maxlen=1)):
            return self._remark("Nothing has been sent yet.")
        show_tokens(last[0], self._screen)
        if window := self._agent.model.context_window:
            self._remark(f"{sum(last[0].tokens.values()) / window:.0%} of a window of {counted(window, 'token')}")
        return None

    def do_tools(self) -> None:
        """list the agent's tools"""
        rows = [(tool.name, (tool.effect, "dim"), tool.summary) for tool in self._agent.tools]
        self._screen.table(("TOOL", "EFFECT", "SUMMARY"), rows)

    def do_model(self, name: str = "") -> None:
        """show the model or, with a name, switch to it and keep the conversation"""
        if name:
            self._agent, self._spec = self._agent.replace(model=model_named(name)), self._spec.replace(model=name)
        self._remark(f"The model is {self._agent.model.name}.")

    def do_compact(self) -> None:
        """replace the conversation so far by a summary"""
        self._compact = True
        self._remark("The conversation will be summarised with your next prompt.")

    def do_resume(self) -> Exit:
        """resume a turn that was stopped, failed, exhausted or left undecided"""
        runs = self._runs()
        if runs and runs[0].status == "exhausted":
            return self._send(GO_ON)
        is_over = runs and runs[0].status in ("done", "terminated")
        if not runs or (is_over and not Questions(self._agent.journal.transcript(thread=self._thread)).open):
            raise UsageError("There is no turn to resume.")
        return self._conclude(self._driver.resume(self._agent, self._spec, runs[0].run_id, {}))

    def do_attach(self, path: str = "") -> None:
        """send a file or an image with your next prompt"""
        if not path:
            raise UsageError("Name a file after /attach.")
        unquoted = path.strip("'\"")  # A terminal quotes the name of a file that is dropped on it.
        self._next_prompt.attach(unquoted, self._agent)
        self._remark("It goes with your next prompt.")

    def do_diff(self) -> None:
        """show what the last turn changed"""
        for line in coloured_diff(Checkpoints(Path(self._spec.folder)).diff()):
            self._screen.line(line)

    def do_undo(self, flag: str = "") -> None:
        """take back what the last turn changed"""
        if flag not in ("", "--force"):
            raise UsageError("/undo takes only --force after it.")
        lines = Checkpoints(Path(self._spec.folder)).undo(force=bool(flag))
        self._next_prompt.notes.append(f"[I undid a turn of yours. {'. '.join(lines)}]")
        for line in lines:
            self._remark(line)

    def do_new(self) -> None:
        """begin another conversation"""
        self._thread, self._is_first_turn, self._compact = new_name(), True, False
        self._next_prompt.clear()
        self._remark("This is a new conversation.")

    def do_help(self) -> None:
        """list these commands, and the keys"""
        self._screen.table(("", ""), (self._commands() | KEYS).items())

    def do_exit(self) -> None:
        """leave"""
        self._leaving = True
