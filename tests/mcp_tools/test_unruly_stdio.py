"""A process that floods, stalls or talks nonsense fails only its own calls."""

import json

import pytest

from anvil.core.errors import ToolError
from anvil.mcp.listing import MAX_TOOLS
from tests.mcp_tools.rig import about, odd, offered, past_timeouts, run
from tests.support.waiting import is_running

NOTIFICATION = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {}}) + "\n"
PING = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}) + "\n"


@pytest.mark.parametrize("text", ["Listening...\r\n", "[" * 5000 + "\n", '{"id": 2}\n', NOTIFICATION])
def test_stray_lines_and_notifications_are_skipped(connect, text):
    assert about(connect(odd())["spew"], text=text, times=100)["name"] == "spew"


def test_a_talkative_stderr_never_blocks_the_server_or_reaches_ours(connect, capfd):
    assert about(connect(odd())["spew"], text="x" * 1000, times=2000, to="stderr")["name"] == "spew"
    assert capfd.readouterr().err == ""


def test_an_endless_line_ends_the_connection(connect):
    with pytest.raises(ToolError, match=r"'one'.*more than 16 MiB"):
        run(connect(odd())["spew"], text="x" * 65536)


@pytest.mark.parametrize("text", ["y\n", NOTIFICATION, PING])
def test_an_endless_flood_times_out_while_another_server_answers(new_hub, tmp_path, pool, text):
    tools = offered(new_hub().attach(tmp_path, {"loud": odd({"timeout_secs": 0.3}), "calm": odd()}))
    flooded = pool.submit(run, tools["mcp__loud__spew"], text=text)
    assert "'loud' timed out after 0.3 s" in str(flooded.exception())
    assert about(tools["mcp__calm__about"])["name"] == "about"


def test_a_server_that_never_sends_the_list_it_announced_ends_with_the_hub(new_hub, tmp_path):
    hub = new_hub()
    tools = offered(hub.attach(tmp_path, {"s": odd({"timeout_secs": 1})}))
    pid = past_timeouts(lambda: about(tools["mcp__s__about"]))["pid"]
    with pytest.raises(ToolError, match="timed out"):
        run(tools["mcp__s__spew"], text=NOTIFICATION.replace("message", "tools/list_changed"))
    hub.close()
    assert not is_running(pid)


def test_a_server_still_serves_after_a_call_times_out(connect):
    tools = connect(odd({"timeout_secs": 0.5}))
    with pytest.raises(ToolError, match="timed out"):
        run(tools["ignore"])
    assert past_timeouts(lambda: about(tools["about"]))["name"] == "about"


@pytest.mark.parametrize("value", ["\ud83d", json.loads("[" * 400 + "]" * 400)], ids=["surrogate", "deep"])
def test_arguments_that_cannot_be_sent_fail_only_their_call(connect, value):
    tool = connect(odd())["about"]
    with pytest.raises(ToolError, match="the arguments are"):
        run(tool, value=value)
    assert about(tool)["name"] == "about"


def test_a_ping_is_answered(connect):
    assert about(connect(odd())["ping"])["pong"] == {"jsonrpc": "2.0", "id": "mine", "result": {}}


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ('"error": {"code": -1, "message": "no such\\ncity \\ud83d"}', "no such city"),
        ('"result": "fine"', "not valid JSON-RPC"),
    ],
)
def test_an_error_or_a_malformed_answer_fails_the_call(connect, rest, cause):
    with pytest.raises(ToolError, match=cause) as caught:
        run(connect(odd())["answer"], line=f'{{"jsonrpc": "2.0", "id": ID, {rest}}}')
    assert str(caught.value).isprintable()


def test_a_bom_crlf_and_half_an_emoji_lose_no_answer(connect):
    line = '\ufeff{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"cut \\ud83d"}]}}\r'
    assert run(connect(odd())["answer"], line=line).text == "cut ?"


@pytest.mark.parametrize(("pages", "count"), [("endless", MAX_TOOLS), ("circular", 1)])
def test_a_list_that_never_ends_is_cut(connect, caplog, pages, count):
    assert len(connect(odd(pages=pages))) == count
    assert "its list does not end" in caplog.text


def test_an_unusable_tool_is_left_out_alone(connect, caplog):
    deep = json.loads('{"not":' * 40 + "{}" + "}" * 40)
    tools = [{"name": "deep", "inputSchema": deep}, {"name": "huge", "description": "x" * 100_000}, 7, "fine"]
    assert list(connect(odd(tools=tools))) == ["fine"]
    (line,) = caplog.messages
    assert "'deep'" in line
    assert "'huge'" in line


def test_a_server_without_tools_is_no_fault(connect, caplog):
    assert connect(odd(tools=[])) == {}
    assert not caplog.messages
