"""The step before validation: the references in a model's arguments become the values that they stand for."""

import contextlib
from collections.abc import Iterable
from typing import Any

from sekisho.errors import ToolError
from sekisho.run import arguments
from sekisho.run.arguments import Validated
from sekisho.run.references import Resolver, check_copied
from sekisho.run.scope import AgentScope
from sekisho.tools.contract import Tool
from sekisho.tools.data import to_text
from sekisho.transcript import Call, Labelled, Origin


def resolve_and_validate(scope: AgentScope, asked: Call, tool: Tool) -> Validated:
    """Raises `ToolError`. The origins are recorded even then, wherever its message may quote the values."""
    check_copied(to_text(asked.args), scope.ledger.sealed)
    resolver = Resolver(scope.ledger.sealed)
    args = _resolved(resolver, asked, tool, as_text=False)
    try:
        validated = _validate(scope, asked, tool, args)
    except ToolError as error:
        if resolver.origins and str(error) != _complaint(tool, asked.args):  # Else the values have no part in it.
            record_origins(scope, asked.id, resolver.origins)
        raise
    record_origins(scope, asked.id, resolver.origins)
    return validated


def _validate(scope: AgentScope, asked: Call, tool: Tool, args: dict[str, Any]) -> Validated:
    try:
        return arguments.validate(tool, args, from_json=True)
    except ToolError:
        with contextlib.suppress(ToolError):  # A number or an object may have been passed where text is wanted.
            if (texts := _resolved(Resolver(scope.ledger.sealed), asked, tool, as_text=True)) != args:
                return arguments.validate(tool, texts, from_json=True)
        raise


def _complaint(tool: Tool, args: dict[str, Any]) -> str | None:
    try:
        arguments.validate(tool, args, from_json=True)
    except ToolError as error:
        return str(error)
    return None


def _resolved(resolver: Resolver, asked: Call, tool: Tool, *, as_text: bool) -> dict[str, Any]:
    return {
        name: resolver.code(value, tool.language, (name,))
        if tool.language and isinstance(value, str)
        else resolver.data(value, (name,), as_text=as_text)
        for name, value in asked.args.items()
    }


def record_origins(scope: AgentScope, call_id: str, origins: Iterable[Origin]) -> None:
    known = set(scope.ledger.calls[call_id].origins)
    if new := tuple(origin for origin in dict.fromkeys(origins) if origin not in known):
        scope.run.add(Labelled((), new), call_id)
