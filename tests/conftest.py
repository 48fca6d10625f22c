"""Keeps every test away from the real home folder, real keys and default ports."""

import os
import socket

import pytest
from hypothesis import HealthCheck, settings

from tests.support.model_server import ModelServer

settings.register_profile(
    "anvil", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("anvil")


@pytest.fixture(scope="session")
def dead_url():
    """An address that refuses connections: the port is ours, and nothing listens on it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, dead_url):
    folder = tmp_path_factory.mktemp("home").resolve()
    for name in list(os.environ):
        if name.startswith(("ANVIL_", "XDG_", "GIT_")) or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("ANVIL_HOME", str(folder / "anvil"))
    monkeypatch.setenv("OLLAMA_HOST", dead_url)
    (folder / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
    )
    return folder


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def portal():
    from anvil.portal import Portal

    running = Portal()
    yield running
    running.close()
