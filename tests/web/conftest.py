import os
from pathlib import Path

import pytest

from anvil.config.settings import Settings, WebSettings
from anvil.core.cancel_token import CancelToken
from anvil.tools.base import ToolContext
from anvil.tools.registry import built_in_tools
from anvil.tools.web.fetch import fetch
from anvil.tools.web.tools import Fetch
from anvil.workspace.workspace import Workspace
from tests.web.site import Site


@pytest.fixture
def site():
    with Site() as running:
        yield running


@pytest.fixture
def read():
    """Fetches in this process, which spares most tests the start of a child."""
    return lambda url, offset=0, **settings: fetch(
        Fetch(url, offset), WebSettings(**{"allow_private": True, **settings})
    )


@pytest.fixture
def call():
    """Calls a tool as a worker does."""

    def run(name, arguments, token=None, **settings):
        workspace = Workspace(Path(), environ=os.environ)
        tools = built_in_tools(ToolContext(workspace, Settings(web=WebSettings(**settings))))
        return tools[name].prepare(arguments, token or CancelToken()).run().text

    return run
