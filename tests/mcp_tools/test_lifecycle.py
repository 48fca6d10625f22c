"""When servers start, who shares them, and when they end."""

import subprocess
import sys
import threading

import psutil
import pytest

from anvil.config.settings import McpServer
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError, ConfigError, ToolError
from anvil.core.tool import Access
from tests.mcp_tools.rig import about, odd, offered, run
from tests.support.waiting import eventually, is_running


def test_without_a_server_nothing_heavy_is_imported_or_started():
    script = """
import sys, threading, pathlib
from anvil.core.cancel_token import CancelToken
from anvil.config.app_dirs import AppDirs
from anvil.config.settings import Settings
from anvil.mcp.hub import McpHub
assert "anvil.mcp.tool" not in sys.modules  # Every start would pay for it.
hub = McpHub(Settings(no_bifrost=True), {}, AppDirs.find({"ANVIL_HOME": "unused"}), None, None, {})
print(hub.attach(pathlib.Path.cwd(), {}).tools(CancelToken(), ()), threading.active_count())
hub.close()
print(sorted({"mcp", "asyncio", "anyio"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] 1\n[]\n"


@pytest.mark.parametrize("entry", [McpServer(), McpServer(command="a", url="b")])
def test_an_entry_needs_exactly_one_address(new_hub, tmp_path, caplog, entry):
    with pytest.raises(ConfigError, match="'vague' needs either a command or a url"):
        new_hub(vague=entry)
    assert offered(new_hub().attach(tmp_path, {"vague": entry})) == {}
    assert "'vague' is skipped" in caplog.text


def test_a_server_runs_in_the_sessions_directory_with_its_own_variables(connect, tmp_path, home):
    said = about(connect(odd({"env": {"COLOUR": "red"}}))["about"])
    assert (said["cwd"], said["env"]["COLOUR"], said["env"]["HOME"]) == (str(tmp_path), "red", str(home))


def test_servers_start_side_by_side(new_hub, tmp_path):
    servers = {"a": odd(announce="a", wait_for="b"), "b": odd(announce="b", wait_for="a")}
    assert {tool.server for tool in offered(new_hub().attach(tmp_path, servers)).values()} == {"a", "b"}


def test_sessions_of_one_directory_share_a_configured_server_until_the_last_closes(new_hub, tmp_path, home):
    hub = new_hub(s=odd())
    first, second, elsewhere = (hub.attach(cwd, {}) for cwd in (tmp_path, tmp_path, home))
    pids = [about(offered(session)["mcp__s__about"])["pid"] for session in (first, second, elsewhere)]
    assert pids[0] == pids[1] != pids[2]
    first.close()
    first.close()
    assert about(offered(second)["mcp__s__about"])["pid"] == pids[0]
    second.close()
    eventually(lambda: not is_running(pids[0]))
    assert is_running(pids[2])
    assert about(offered(hub.attach(tmp_path, {}))["mcp__s__about"])["pid"] not in pids


def test_a_brought_server_wins_a_name_and_inherits_no_trust(new_hub, tmp_path):
    hub = new_hub(s=odd({"safe_tools": ("about",)}))
    configured, brought = offered(hub.attach(tmp_path, {})), offered(hub.attach(tmp_path, {"s": odd()}))
    assert [name for name, tool in configured.items() if tool.access({}) is Access.READ] == ["mcp__s__about"]
    assert {tool.access({}) for tool in brought.values()} == {Access.EXTERNAL}
    assert about(configured["mcp__s__about"])["pid"] != about(brought["mcp__s__about"])["pid"]


def test_a_read_only_hint_earns_no_trust(connect):
    hinted = {"name": "look", "annotations": {"readOnlyHint": True}}
    assert connect(odd(tools=[hinted]))["look"].access({}) is Access.EXTERNAL


def test_a_cancel_ends_the_wait_for_a_silent_server(new_hub, tmp_path, pool):
    session = new_hub().attach(tmp_path, {"s": odd(announce="up", wait_for="never")})
    source = CancelSource()
    waiting = pool.submit(session.tools, source.token, ())
    eventually((tmp_path / "up").exists)
    source.cancel()
    assert isinstance(waiting.exception(), CancelledError)


def test_a_late_server_is_named_once_and_joins_a_later_prompt(new_hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("anvil.mcp.server.PATIENCE_SECS", 0.05)
    session = new_hub().attach(tmp_path, {"slow": odd(wait_for="go")})
    assert offered(session) == offered(session) == {}
    (tmp_path / "go").touch()
    assert "mcp__slow__about" in eventually(lambda: offered(session))
    assert caplog.text.count("'slow' has not answered") == 1


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (McpServer(command="./nowhere"), "./nowhere: No such file"),
        (McpServer(command="a\0b"), "null byte"),
        (McpServer(url="example/mcp"), "must start with http"),
        (odd(complaint="no\nlicence\x1b[31m"), "exited with code 1; stderr ends: no licence [31m"),
    ],
)
def test_a_server_that_fails_to_start_is_named_in_one_line(new_hub, tmp_path, caplog, entry, cause):
    tools = offered(new_hub().attach(tmp_path, {"bad": entry, "good": odd()}))
    assert {tool.server for tool in tools.values()} == {"good"}
    (line,) = caplog.messages
    assert line.startswith("MCP server 'bad' failed to start: ")
    assert cause in line


def test_a_server_that_was_down_is_told_of_once_and_tried_again_at_each_prompt(new_hub, tmp_path):
    folder, warnings = tmp_path / "later", []
    session = new_hub().attach(tmp_path, {"s": odd(announce=str(folder / "up"))})
    assert offered(session, warn=warnings.append) == offered(session, warn=warnings.append) == {}
    folder.mkdir()
    assert "mcp__s__about" in offered(session, warn=warnings.append)
    assert [text.partition(":")[0] for text in warnings] == ["MCP server 's' failed to start"]


def test_a_crash_is_not_replayed_and_the_next_call_restarts_the_server(new_hub, tmp_path):
    session = new_hub().attach(tmp_path, {"s": odd(child=True)})  # The child keeps the pipes open.
    tools = offered(session)
    before = about(tools["mcp__s__about"])
    with pytest.raises(ToolError, match=r"'s'.*exited with code 3"):
        run(tools["mcp__s__crash"])
    assert not is_running(before["child"])
    assert about(tools["mcp__s__about"])["pid"] != before["pid"]
    assert list(offered(session)) == list(tools)
    assert (tmp_path / "crashes").read_text() == "x"


def test_closing_ends_stubborn_servers_and_their_children_and_leaves_nothing(new_hub, tmp_path):
    descriptors = psutil.Process().num_fds()
    hub = new_hub(a=odd(stubborn=True, child=True))
    tools = offered(hub.attach(tmp_path, {"b": odd(child=True)}))
    said = [about(tools[f"mcp__{name}__about"]) for name in "ab"]
    hub.close()
    assert not any(is_running(each[key]) for each in said for key in ("pid", "child"))
    assert "anvil-mcp" not in [thread.name for thread in threading.enumerate()]
    assert psutil.Process().num_fds() <= descriptors
    with pytest.raises(ToolError, match="stopped"):
        run(tools["mcp__a__about"])


def test_closing_during_the_start_is_quiet(new_hub, tmp_path, caplog):
    children = psutil.Process().children()
    hub = new_hub(s=odd())
    for _ in range(10):
        hub.attach(tmp_path, {"mine": odd()}).close()
    hub.close()
    assert set(psutil.Process().children()) <= set(children)
    assert not caplog.messages
