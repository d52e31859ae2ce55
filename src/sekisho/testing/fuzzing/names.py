"""An agent's tools and rules by name, and the names in a script that are none of them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sekisho.run.config import AgentConfig
from sekisho.testing.fuzzing.script import Crash, Move, calls_in
from sekisho.testing.reach import reachable
from sekisho.tools.contract import Tool

REFUSING_HOOKS = ("before_tool", "before_state_update", "before_finish")
MAX_DEPTH = 32
_OPEN_ENDED = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf")


class Names:
    """Those of an agent, its workflows' steps, its sub-agents and its hand-offs."""

    def __init__(self, config: AgentConfig) -> None:
        self.tools: dict[str, list[Tool]] = {}  # Two agents may each have a tool of one name.
        self.rules: dict[str, None] = {}
        configs = [config]
        for config in configs:
            hooks = itertools.product(config.harness, REFUSING_HOOKS)
            self.rules |= {f"{type(each).__name__}.{hook}": None for each, hook in hooks if hasattr(each, hook)}
            for name, tool in reachable(config.tools.values()).items():
                self.tools.setdefault(name, []).append(tool)
                self.rules |= {f"{name}.{guard.name}": None for guard in tool.guards}
                agents = (each for each in (tool._subagent, tool._handoff) if each and not isinstance(each, str))
                configs += [each for each in agents if not any(each is known for known in configs)]

    def mistakes_in(self, script: Sequence[Move]) -> dict[str, str]:
        """By the name of a tool, what is wrong with the script's use of it."""
        uses = [(call.name, call.args) for move in script for call in calls_in(move)]
        uses += [(move.tool, {}) for move in script if isinstance(move, Crash) and move.tool]
        return {name: mistake for name, args in uses if (mistake := self._mistake(name, args))}

    def _mistake(self, name: str, args: Mapping[str, Any]) -> str:
        if name not in self.tools:
            return f"The agent has no tool {name!r}. Its tools: {', '.join(self.tools) or 'none'}."
        return min((next(_unknown(args, tool.schema, tool.schema, name), "") for tool in self.tools[name]), key=len)


def _unknown(value: Any, schema: Any, root: Mapping[str, Any], path: str, depth: int = 0) -> Iterator[str]:
    """A complaint about each key, at any depth, that the schema does not name. Its values are left to the gate."""
    if not (isinstance(schema, dict) and isinstance(value, dict | list)) or depth > MAX_DEPTH:
        return
    _, table, name = [*schema.get("$ref", "").split("/"), "", ""][:3]
    kind = "object" if isinstance(value, dict) else "array"
    options = [root[table][name]] if name in root.get(table, ()) else schema.get("anyOf") or schema.get("oneOf", ())
    if options := [each for each in options if isinstance(each, dict) and each.get("type", kind) == kind]:
        yield from min((list(_unknown(value, each, root, path, depth + 1)) for each in options), key=len)
    elif isinstance(value, list):
        for item in value:
            yield from _unknown(item, schema.get("items"), root, path, depth + 1)
    elif (fields := schema.get("properties")) is not None:
        takes_any = any(schema.get(keyword, False) is not False for keyword in _OPEN_ENDED)
        for key, item in value.items():
            if key not in fields and not takes_any:
                yield f"{path} takes no {key!r}. It takes: {', '.join(fields) or 'nothing'}."
            yield from _unknown(item, fields.get(key), root, f"{path}.{key}", depth + 1)
