import os

import psutil
import pytest

from anvil.config.app_dirs import AppDirs
from anvil.providers.local import installed
from anvil.providers.local.servers import LocalServers
from tests.providers.local.hub import Hub, write_tiny_model


@pytest.fixture
def tiny(tmp_path):
    if not installed():
        pytest.skip("the 'local' extra is not installed")
    write_tiny_model(path := tmp_path / "tiny model.GGUF")
    return path


@pytest.fixture
def hub(tiny):
    with Hub(tiny.read_bytes().ljust(30_000_000, b"\0")) as running:
        yield running


@pytest.fixture
def models(home):
    return AppDirs.find(os.environ).cache / "models"


@pytest.fixture
def new_servers(home, event_loop, dead_url):
    """Makes what a runtime has one of. It never reaches the real Hugging Face."""
    made = []

    def make(hub_url=dead_url, context_window=None):
        environ = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environ["HF_ENDPOINT"] = hub_url
        made.append(LocalServers(AppDirs.find(environ), environ, event_loop, context_window))
        return made[-1]

    yield make
    for servers in made:
        servers.close()


@pytest.fixture
def ask(event_loop):
    """Starts to wait for a model's endpoint, as a lane does."""

    def start(servers, name, report=lambda _: None, token=None):
        return event_loop.spawn(lambda: servers.endpoint(str(name), report), token)

    return start


@pytest.fixture
def children():
    before = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - before)
