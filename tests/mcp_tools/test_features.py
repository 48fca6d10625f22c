"""What a server can use of its client, in each revision of the protocol."""

import json
import sys

import pytest

import anvil
from anvil.config.settings import McpServer
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError
from anvil.testing import Call, ScriptedModel
from tests.mcp_tools.rig import REAL_SERVER, about, odd, offered, run, serving
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def url():
    with serving("http") as (_, address):
        yield address


@pytest.fixture(params=["2025-11-25", "2026-07-28"])
def config(request, url):
    is_new = request.param == "2026-07-28"
    return McpServer(url=url) if is_new else McpServer(command=sys.executable, args=(REAL_SERVER, "stdio"))


def test_a_server_gets_roots_and_answers_and_may_change_its_tools(new_hub, config, tmp_path, home):
    answers, asked = [{"name": "Ada"}, None], []

    def answer(question, token):
        asked.append(question)
        return answers.pop(0)

    session = new_hub().attach(tmp_path, {"s": config}, [home], answer)
    tools = offered(session)
    assert run(tools["mcp__s__revision"]).text == ("2026-07-28" if config.url else "2025-11-25")
    assert run(tools["mcp__s__roots"]).text.split() == [tmp_path.as_uri(), home.as_uri()]
    assert [run(tools["mcp__s__greet"]).text for _ in range(2)] == ["Hello, Ada", "decline"]
    assert (asked[0].server, asked[0].message, list(asked[0].schema["properties"])) == ("s", "Who?", ["name"])
    run(tools["mcp__s__grow"], name="sprout")
    eventually(lambda: "mcp__s__sprout" in offered(session))


def test_a_question_stops_the_clock_and_a_cancel_withdraws_it(new_hub, url, tmp_path, pool):
    source, tokens = CancelSource(), []

    def wait(question, token):
        tokens.append(token)
        token.wait(PATIENCE)

    config = McpServer(url=url, timeout_secs=3)
    call = pool.submit(
        run, offered(new_hub().attach(tmp_path, {"s": config}, (), wait))["mcp__s__greet"], source.token
    )
    eventually(lambda: tokens)
    with pytest.raises(TimeoutError):
        call.result(3.2)
    source.cancel()
    assert isinstance(call.exception(), CancelledError)
    assert tokens[0].wait(PATIENCE)


def test_a_shared_servers_question_reaches_no_other_session(new_hub, tmp_path, pool):
    hub, asked, source = new_hub(s=odd()), [], CancelSource()
    first, second = (
        offered(hub.attach(tmp_path, {}, (), lambda question, token, name=name: asked.append(name) or {}))
        for name in ("first", "second")
    )
    assert about(second["mcp__s__ask"])["answer"]["result"]["action"] == "accept"
    pool.submit(run, first["mcp__s__ignore"], source.token)
    eventually((tmp_path / "ignored").exists)
    assert "cannot tell" in about(second["mcp__s__ask"])["answer"]["error"]["message"]
    assert asked == ["second"]
    source.cancel()


def test_without_a_handler_no_question_is_invited(connect):
    assert "elicitation" not in about(connect(odd())["about"])["capabilities"]


def test_a_session_shows_progress_and_images_and_its_model_reads_the_instructions(url, tmp_path):
    lane = Call(
        "task", subagent_type="general-purpose", description="d", prompt="p", permission_mode="inherit"
    )
    calls = [Call("mcp__s__work", until=str(tmp_path / "seen")), Call("mcp__s__picture"), lane]
    model, events = ScriptedModel([calls, "done"], {"general-purpose": ["fine"]}), []
    with anvil.Runtime(model=model, mcp_servers={"s": {"url": url}}, no_bifrost=True) as runtime:
        for event in runtime.new_session(tmp_path, permission_mode="bypassPermissions").prompt("go"):
            events.append(event)
            if isinstance(event, anvil.CallProgress):
                (tmp_path / "seen").touch()
    assert [each.text for each in events if isinstance(each, anvil.CallProgress)] == ["Digging (1 of 4)"]
    assert [len(each.images) for each in events if isinstance(each, anvil.CallFinished)] == [0, 1, 0]
    assert {request.agent for request in model.requests if "Echo first." in request.system} == {
        None,
        "general-purpose",
    }


def test_tools_that_a_call_adds_are_offered_in_the_same_prompt_and_under_the_same_rules(tmp_path):
    grow = [Call("mcp__s__grow", name=name) for name in ("sprout", "weed")]
    model = ScriptedModel([grow, [Call(f"mcp__s__{name}", text="hi") for name in ("sprout", "weed")], "done"])
    servers = {"s": {"command": sys.executable, "args": [REAL_SERVER, "stdio"]}}
    hook = {"type": "command", "command": "touch hooked", "if": "mcp__s__sprout"}
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(
        json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    )
    with anvil.Runtime(
        model=model, mcp_servers=servers, no_bifrost=True, deny=["mcp__s__we*"], trust=True
    ) as runtime:
        result = runtime.new_session(tmp_path, permission_mode="bypassPermissions").run("go")
    assert (tmp_path / "hooked").exists()
    assert {"mcp__s__sprout", "mcp__s__weed"} & set(model.requests[1].tools) == {"mcp__s__sprout"}
    assert (model.requests[2].results[0], [call.tool for call in result.denied]) == ("hi", ["mcp__s__weed"])


def test_an_old_process_is_never_probed(connect):
    assert about(connect(odd())["about"])["methods"][0] == "initialize"


def test_a_process_that_speaks_only_the_new_revision_is_understood(connect):
    assert about(connect(odd(new_only=True))["about"])["methods"][0] == "server/discover"


def test_a_tool_that_needs_tasks_is_not_offered(connect, caplog):
    assert list(connect(odd(tools=[{"name": "slow", "execution": {"taskSupport": "required"}}, "fine"]))) == [
        "fine"
    ]
    assert "'slow' (runs only as an MCP task" in caplog.text


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({}, "(no content)"),
        ({"content": "plain", "isError": None}, "plain"),
        (
            {"content": [{"type": "novel"}, {"type": "text", "text": "a", "annotations": 1}]},
            '{"type":"novel"}\na',
        ),
        ({"structuredContent": [1]}, '{"result":[1]}'),
    ],
)
def test_an_untidy_result_is_not_lost(connect, result, text):
    line = f'{{"jsonrpc": "2.0", "id": ID, "result": {json.dumps(result)}}}'
    assert run(connect(odd())["answer"], line=line).text == text
