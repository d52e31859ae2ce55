"""Checks a request against the vendor's own typed parameters. Unlike pydantic, it coerces and ignores nothing."""

import collections.abc
import functools
import importlib
import types
import typing

import typing_extensions as te

PARAMETERS = {
    "chat": ("openai.types.chat.completion_create_params", "CompletionCreateParams"),
    "responses": ("openai.types.responses.response_create_params", "ResponseCreateParams"),
    "anthropic": ("anthropic.types.message_create_params", "MessageCreateParams"),
}


def sdk_fault(dialect, body):
    module, name = PARAMETERS[dialect]
    return fault(body, getattr(importlib.import_module(module), name), "body")


@functools.cache
def fields(typed_dict):
    return te.get_type_hints(typed_dict, include_extras=True)


def fault(value, kind, path):
    """Where and how the value departs from the type, or None."""
    origin, arguments = te.get_origin(kind), te.get_args(kind)
    if kind in (object, typing.Any):
        return None
    if origin in (te.Required, te.NotRequired, te.Annotated):
        return fault(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        faults = []
        for option in arguments:
            if (found := fault(value, option, path)) is None:
                return None
            faults.append(found)
        return max(faults, key=lambda found: found.index(":"))
    if origin in (te.Literal, typing.Literal):
        return None if value in arguments else f"{path}: {value!r} is not among {arguments}"
    if te.is_typeddict(kind):
        return object_fault(value, fields(kind), path)
    if origin in (dict, collections.abc.Mapping):
        return object_fault(value, dict.fromkeys(value, arguments[1]) if isinstance(value, dict) else {}, path)
    if origin is not None:
        if not isinstance(value, list):
            return f"{path}: not a list"
        return next(filter(None, (fault(item, arguments[0], f"{path}[{n}]") for n, item in enumerate(value))), None)
    return None if isinstance(value, (int, float) if kind is float else kind) else f"{path}: not {kind.__name__}"


def object_fault(value, hints, path):
    if not isinstance(value, dict):
        return f"{path}: not an object"
    if unknown := value.keys() - hints.keys():
        return f"{path}: unknown {unknown}"
    if missing := {name for name, hint in hints.items() if te.get_origin(hint) is te.Required} - value.keys():
        return f"{path}: missing {missing}"
    return next(filter(None, (fault(item, hints[name], f"{path}.{name}") for name, item in value.items())), None)
