import os

import pytest

from actors.cancel import CancelToken
from anvil.settings import WebSettings
from anvil.tools.web.fetch import fetch
from anvil.tools.web.jobs import Fetch
from anvil.tools.web.tools import web_tools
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
        tools = {tool.spec.name: tool for tool in web_tools(WebSettings(**settings), os.environ)}
        return tools[name].prepare(arguments, token or CancelToken()).run().text

    return run
