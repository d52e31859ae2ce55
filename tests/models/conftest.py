import os

import pytest

from tests.models.server import Server

VENDOR_VARIABLES = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "OLLAMA_", "GROQ_", "GEMINI_", "DEEPSEEK_", "MISTRAL_")


@pytest.fixture(scope="session")
def shared_server():
    return Server()


@pytest.fixture(scope="session")
def price_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def server(shared_server, price_cache, monkeypatch):
    """The strict server. A test fails if it had to reject any request."""
    for name in list(os.environ):
        if name.startswith(VENDOR_VARIABLES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(price_cache))
    shared_server.reset()
    yield shared_server
    assert not shared_server.rejected
