"""A linter for contracts: what would make a model misuse a tool, and what a prompt says that code should enforce."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sekisho.agent import Agent
from sekisho.errors import DefinitionError
from sekisho.harness import Flow
from sekisho.run.config import AgentConfig
from sekisho.testing.checks import RULES, Finding, check
from sekisho.testing.definitions import Definition, Toolset
from sekisho.testing.reach import reachable
from sekisho.tools.contract import Tool, ToolLike, to_tool
from sekisho.transcript import Record

Lintable = ToolLike | Callable[..., Any] | Mapping[str, Any]

FOLD_ABOVE = 3


class Lint(Record, frozen=True):
    """The `findings`, and the estimated `tokens` that each tool's definition adds to a request, dearest first."""

    findings: tuple[Finding, ...]
    tokens: dict[str, int]

    def __str__(self) -> str:
        total = f"Findings: {len(self.findings)}. Tools: {len(self.tokens)}. Tokens: {sum(self.tokens.values()):,}."
        return "\n".join([*map(str, self.findings), total])


def lint(subject: Agent | Lintable | Iterable[Lintable], *, ignore: Iterable[str] = ()) -> Lint:
    """Check an agent with its sub-agents and hand-offs, or some tools. Nothing is run.

    Args:
        subject: Tools may also be JSON definitions, in the format of MCP, OpenAI or Anthropic.
        ignore: Each is a rule, or "rule:place". A place is a tool or "tool.parameter", and may hold wildcards.
    """
    ignored = [_pattern(each) for each in ([ignore] if isinstance(ignore, str) else ignore)]
    toolsets = list(_toolsets(subject))
    findings = dict.fromkeys(finding for toolset in toolsets for finding in check(toolset))
    kept = [finding for finding in findings if not any(_matches(finding, *each) for each in ignored)]
    tokens = {tool.name: tool.tokens for toolset in toolsets for tool in toolset.tools}
    return Lint(_folded(kept), dict(sorted(tokens.items(), key=lambda item: -item[1])))


def _toolsets(subject: Any) -> Iterator[Toolset]:
    if isinstance(subject, Agent):
        config = subject._lifecycle.config
        yield from _of_agent(config, "instructions", config.team.values())
        return
    if isinstance(subject, Mapping):  # One definition, or the body of a request or of an MCP listing.
        subject = subject.get("tools", [subject])
    given = list(subject) if isinstance(subject, Iterable) and not isinstance(subject, str) else [subject]
    parts = [each if isinstance(each, Mapping) else to_tool(each) for each in given]
    tools = [each for each in parts if isinstance(each, Tool)]
    shown = [Definition.of(each) if isinstance(each, Tool) else Definition.from_json(each) for each in parts]
    yield Toolset(shown, {*reachable(tools), *(each.name for each in shown)})
    yield from _of_subagents(tools)


def _of_agent(config: AgentConfig, place: str, team: Collection[AgentConfig] = ()) -> Iterator[Toolset]:
    """`team` has the agents that share the thread. A sub-agent is given none, since it may inherit its `Flow`."""
    brought = {each for part in (*config.harness, *config.policies) for each in getattr(part, "tools", ())}
    tools = list(dict.fromkeys(each for tool in config.tools.values() for each in (tool, *tool.inner)))
    shown = [Definition.of(tool, built_in=tool in brought and _is_ours(tool)) for tool in tools]
    hooked = any(hasattr(each, "before_tool") for each in config.harness)
    toolset = Toolset(shown, set(reachable(tools)), config.instructions, place, hooked, whole=True)
    expects_flow = any(member.seals or _has_flow(member) for member in team)
    without_flow = config.name if team and not _has_flow(config) else ""
    yield toolset._replace(without_flow=without_flow, expects_flow=expects_flow)
    yield from _of_subagents(tools, team)


def _has_flow(config: AgentConfig) -> bool:
    return any(isinstance(each, Flow) for each in config.harness)


def _of_subagents(tools: Sequence[Tool], team: Collection[AgentConfig] = ()) -> Iterator[Toolset]:
    for tool in tools:
        if tool._subagent:
            yield from _of_agent(tool._subagent, f"{tool.name}.instructions")
        elif isinstance(tool._handoff, AgentConfig):
            yield from _of_agent(tool._handoff, f"{tool._handoff.name}.instructions", team)


def _is_ours(tool: Tool) -> bool:
    return str(getattr(tool.handler.function, "__module__", "")).startswith("sekisho.")


def _pattern(text: str) -> tuple[str, str]:
    rule, _, place = text.partition(":")
    if rule not in RULES:
        raise DefinitionError(f"There is no rule {rule!r} to ignore. Choose from: {', '.join(RULES)}.")
    return rule, place or "*"


def _matches(finding: Finding, rule: str, place: str) -> bool:
    return finding.rule == rule and any(fnmatch.fnmatchcase(finding.place, each) for each in (place, f"{place}.*"))


def _folded(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One habit is one finding, however often it shows."""
    alike: dict[Finding, list[Finding]] = {}
    for finding in sorted(findings, key=lambda each: RULES.index(each.rule)):
        alike.setdefault(finding.replace(place=""), []).append(finding)
    folded: list[Finding] = []
    for cases in alike.values():
        first, *rest = cases
        folded += [first.replace(also=tuple(each.place for each in rest))] if len(cases) > FOLD_ABOVE else cases
    return tuple(folded)
