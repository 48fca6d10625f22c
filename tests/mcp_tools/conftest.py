import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from anvil.config.app_dirs import AppDirs
from anvil.config.credentials import CredentialFile
from anvil.config.settings import Settings
from anvil.mcp.hub import McpHub
from tests.mcp_tools.rig import offered
from tests.support.waiting import PATIENCE


@pytest.fixture
def new_hub(event_loop, monkeypatch):
    monkeypatch.setattr("anvil.mcp.hub.CLOSE_SECS", PATIENCE)  # Busy cores must not cut a close short.
    hubs = []

    def make(no_bifrost=True, **configured):
        settings = Settings(mcp_servers=configured, no_bifrost=no_bifrost)
        dirs = AppDirs.find(os.environ)
        hubs.append(
            McpHub(settings, dict(os.environ), dirs, lambda: event_loop, CredentialFile(dirs.data), {})
        )
        return hubs[-1]

    yield make
    for hub in hubs:
        hub.close()


@pytest.fixture
def connect(new_hub, tmp_path):
    """Bring one server, and return its tools by their bare names."""
    return lambda config: {
        tool.bare: tool for tool in offered(new_hub().attach(tmp_path, {"one": config})).values()
    }


@pytest.fixture
def pool():
    workers = ThreadPoolExecutor(6)
    yield workers
    workers.shutdown(wait=False)
