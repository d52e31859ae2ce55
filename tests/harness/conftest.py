import pytest

from tests.harness.parts import sandboxes


@pytest.fixture(autouse=True)
def close_sandboxes():
    with sandboxes:
        yield
