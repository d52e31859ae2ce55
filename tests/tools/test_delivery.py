import pytest

from sekisho import ToolError, UncertainError
from sekisho.tools.delivery import delivery_of


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (UncertainError(), "unknown"),
        (TimeoutError(), "unknown"),
        (ConnectionResetError(), "unknown"),
        (ConnectionRefusedError(), "not_sent"),
        (ToolError(), "failed"),
        (ValueError(), "failed"),
    ],
)
def test_one_exception(error, expected):
    assert delivery_of(error) == expected
