"""Checks and look-ups that several test modules share."""

from sekisho.transcript import Called, Reply, ToolResult, User


def assert_valid(request):
    """The request opens with the user, and each call is followed at once by its one result."""
    messages = list(request.messages)
    assert not isinstance(messages[0], Reply | ToolResult)
    assert any(isinstance(message, User) for message in messages)
    expected, seen = [], set()
    for message in messages:
        if isinstance(message, ToolResult):
            assert expected and message.call_id == expected.pop(0)
            assert message.call_id not in seen
            seen.add(message.call_id)
        else:
            assert not expected
            expected = [call.id for call in getattr(message, "calls", ())]
    assert not expected


def entries(result, kind):
    return [entry for entry in result.transcript if isinstance(entry, kind)]


def results(result):
    return entries(result, ToolResult)


def statuses(result):
    return [(each.name, each.status) for each in results(result)]


def ran(result):
    return [each.call.name for each in entries(result, Called)]


def offered(request):
    return [spec.name for spec in request.tools]


def text_of(request):
    """All that a model can read in a request."""
    specs = [f"{spec.name} {spec.description}" for spec in request.tools]
    return "\n".join([request.instructions, *specs, *(message.text for message in request.messages), *request.notes])
