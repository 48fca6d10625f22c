"""Each transport, against a server made with the ``mcp`` package."""

import sys

import pytest

from anvil.config.settings import McpServer
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError, ToolError
from anvil.core.values import Image
from tests.mcp_tools.rig import REAL_SERVER, run, serving
from tests.support.waiting import eventually


@pytest.fixture(params=["stdio", "http", "sse"])
def config(request):
    if request.param == "stdio":
        yield McpServer(command=sys.executable, args=(REAL_SERVER, "stdio"))
        return
    with serving(request.param) as (_, url):
        yield McpServer(url=url, headers={"X-Token": "sesame\n"})


def test_calls_return_text_images_and_errors_side_by_side(connect, config, pool):
    tools = connect(config)
    assert tools["echo"].spec.description == "Say it back."
    for text in ("Grüße\u2028\n", "x" * 2_000_000):
        assert run(tools["echo"], text=text).text == text
    assert run(tools["picture"]).images == (Image("image/png", "cGl4ZWxz"),)
    assert run(tools["refuse"]).failed
    assert set(pool.map(lambda _: run(tools["meet"], count=6).text, range(6))) == {"met"}
    if config.url:
        assert run(tools["header"], name="x-token").text == "sesame"


def test_a_cancel_reaches_the_server_and_a_crash_is_named(connect, config, pool, tmp_path):
    tools, source, log = connect(config), CancelSource(), tmp_path / "log"
    log.touch()
    call = pool.submit(run, tools["hang"], source.token, log=str(log))
    eventually(lambda: log.read_text() == "started")
    source.cancel()
    assert isinstance(call.exception(), CancelledError)
    eventually(lambda: log.read_text() == "cancelled")
    assert run(tools["echo"], text="still here").text == "still here"
    with pytest.raises(ToolError, match="MCP server 'one'"):
        run(tools["crash"])
