"""Shared fixtures. They keep every test away from the real home folder, real keys and default ports."""

import os
import socket
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from tests.support.editor import ANVIL, Editor
from tests.support.model_server import ModelServer

pytest_plugins = ["tests.support.starter"]

settings.register_profile(
    "anvil", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("anvil")


# Most of their tests start real processes, sandboxes, servers or models, or wait for a timeout.
SLOW = (
    *("acp/", "batch/", "benchmarks/", "chat/", "cli/", "mcp_tools/", "sandbox/", "store/"),
    *("providers/local/", "providers/test_clocks.py", "providers/test_live_server.py"),
    *("providers/test_ollama.py", "test_packaging.py", "test_starter.py"),
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped, as CI does")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    return report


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
        if name.startswith(("ANVIL_", "XDG_", "GIT_", "OLLAMA_", "ANTHROPIC_")) or name.endswith(
            ("_API_KEY", "_BASE_URL")
        ):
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
def event_loop():
    from anvil.event_loop import EventLoopThread

    running = EventLoopThread()
    yield running
    running.close()


@pytest.fixture
def repo(tmp_path):
    """An empty Git repository."""
    folder = tmp_path.resolve() / "repo"
    subprocess.run(["git", "init", "-q", folder], check=True)
    return folder


@pytest.fixture
def model(server, monkeypatch):
    """The scripted server, set as Anvil's model through the environment."""
    monkeypatch.setenv("ANVIL_MODEL", "openai::test")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
    return server


@pytest.fixture
def configure(home):
    """Writes the config file."""

    def write(text):
        (home / "anvil").mkdir(exist_ok=True)
        (home / "anvil/config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())

    return write


@pytest.fixture
def launch(model, repo, tmp_path):
    """Starts an initialized ACP server on ``repo``, with a new session unless ``session`` is false."""
    editors = []

    def start(*flags, session=True, capabilities=None):
        editors.append(editor := Editor(repo, tmp_path / f"stderr-{len(editors)}", *flags))
        editor.hello = editor.call("initialize", protocolVersion=1, clientCapabilities=capabilities or {})
        if session:
            editor.open()
        return editor

    yield start
    for editor in editors:
        editor.quit()
        assert "Traceback" not in editor.stderr
        assert "unexpectedly" not in editor.stderr


@pytest.fixture
def command(model, repo):
    """Runs the command line in ``repo``."""

    def run(*arguments, stdin=""):
        done = subprocess.run([*ANVIL, *arguments], cwd=repo, input=stdin, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run
