import json

import pytest

from tests.support.bubblewrap import require_bubblewrap
from tests.support.editor import RpcError
from tests.support.model_server import CUT, HOLD, Refusal, calls, delta, says
from tests.support.scripts import in_turn, read, shell, task, write
from tests.support.waiting import PATIENCE, eventually

CAPABLE = {"subagents": {}}


def states(editor):
    """For each child session, in the order announced, the states that it went through."""
    seen = {}
    for update in editor.updates("subagent_update"):
        seen.setdefault(update["sessionId"], []).extend([update["state"]] if "state" in update else [])
    return seen


def test_the_capability_alone_changes_nothing(launch, model):
    model.script = in_turn(calls(task(0)))
    editor = launch(capabilities=CAPABLE)
    editor.prompt()
    assert {frame["params"]["sessionId"] for frame in editor.frames if "params" in frame} == {editor.session}
    assert not states(editor)


def test_a_lane_is_announced_then_streamed_and_asks_under_its_own_id(launch, model, repo):
    step = calls(task(0, permission_mode="inherit"))
    model.script = in_turn(
        step, lanes=lambda _, request: says("wrote") if request.turn else calls(write("a"))
    )
    editor = launch("--lane-controls", capabilities=CAPABLE)
    editor.choose = lambda params: "allow"
    editor.prompt()
    ((child, went),) = states(editor).items()
    assert [state["state"] for state in went] == ["running", "requires_action", "running", "idle"]
    announced = next(frame for frame in editor.frames if child in json.dumps(frame))["params"]["update"]
    assert (announced["capabilities"], announced["cwd"]) == ({"cancel": {}}, str(repo))
    message = editor.updates(session=child)[0]
    assert (message["senderSessionId"], message["content"][0]["text"]) == (editor.session, "lane:0")
    (question,), (card,) = editor.questions, editor.cards(child)
    assert (question["params"]["sessionId"], question["params"]["toolCall"]["toolCallId"]) == (
        child,
        card["toolCallId"],
    )
    assert (editor.text(child), editor.text()) == ("wrote", "done")
    assert editor.cards()[0]["content"][0] == {"type": "session", "sessionId": child}


def test_a_child_can_be_cancelled_alone_and_takes_no_other_request(launch, model):
    replies = {"0": [delta(content="stuck"), HOLD], "1": says("fine"), "2": Refusal(404, "no such model")}
    model.script = in_turn(calls(*map(task, range(3))), lanes=lambda name, _: replies[name])
    editor = launch("--lane-controls", capabilities=CAPABLE)
    prompt = editor.begin()
    stuck = eventually(
        lambda: next((child for child in states(editor) if editor.text(child) == "stuck"), None)
    )
    for method in ("session/close", "session/delete"):
        with pytest.raises(RpcError):
            editor.call(method, sessionId=stuck)
    editor.cancel(stuck)
    assert prompt.result(PATIENCE)["stopReason"] == "end_turn"
    editor.cancel(stuck)
    assert editor.prompt() == "end_turn"
    endings = {went[-1]["stopReason"]: went[-1] for went in states(editor).values()}
    assert set(endings) == {"cancelled", "end_turn", "error"}
    assert "no such model" in endings["error"]["error"]["message"]
    assert "stuck" in model.requests[-1].results[0]
    assert model.requests[-1].results[1] == "fine\n[This is lane 2.]"


def test_load_replays_children_as_history_and_only_to_a_client_that_knows_them(launch, model):
    model.script = in_turn(
        calls(task(0)), lanes=lambda _, request: says("found") if request.turn else calls(read("a"))
    )
    first = launch()
    first.prompt()
    first.quit()
    capable = launch("--lane-controls", session=False, capabilities=CAPABLE)
    capable.load(first.session)
    ((child, went),) = states(capable).items()
    assert went == [{"state": "idle", "stopReason": "end_turn"}]
    assert (capable.text(child), len(capable.cards(child))) == ("found", 1)
    capable.quit()
    plain = launch("--lane-controls", session=False)
    plain.load(first.session)
    assert child not in json.dumps(plain.frames)


def test_any_other_client_gets_a_rolling_line_on_the_card(launch, model):
    model.script = in_turn(
        calls(task(0)), lanes=lambda _, request: says("found") if request.turn else calls(read("a"))
    )
    editor = launch("--lane-controls")
    editor.prompt()
    lines = [u["content"][0]["content"]["text"] for u in editor.updates("tool_call_update") if "content" in u]
    assert lines == [
        "Thinking (calls: 0, tokens: 0)",
        "Read a (calls: 1, tokens: 1,005)",
        "found\n[This is lane 1.]",
    ]
    assert len(editor.cards()) == 1


@pytest.mark.parametrize(("capabilities", "status"), [({}, "completed"), (CAPABLE, "failed")])
def test_a_lane_is_retried_unless_the_client_has_seen_its_text(launch, model, capabilities, status):
    replies = iter([[delta(content="half"), CUT], says("whole")])
    model.script = in_turn(calls(task(0)), lanes=lambda *_: next(replies))
    editor = launch("--lane-controls", capabilities=capabilities)
    editor.prompt()
    assert editor.cards()[0]["status"] == status


def test_a_hidden_lanes_questions_leave_nothing_behind_on_its_card(launch, model):
    delegated = task(0, permission_mode="inherit")
    model.script = in_turn(
        calls(delegated),
        lanes=lambda _, request: says("ok") if request.turn else calls(write("a"), shell("true")),
    )
    editor = launch()
    editor.prompt()
    assert [len(question["params"]["toolCall"]["content"]) for question in editor.questions] == [1, 0]
    last = editor.updates("tool_call_update")[-1]
    assert (last["rawInput"], last["locations"]) == (delegated[1], [])


@pytest.mark.parametrize(
    ("flags", "capabilities"), [((), {}), (("--lane-controls",), {}), (("--lane-controls",), CAPABLE)]
)
def test_attempts_at_a_whole_prompt_finish_their_card_and_replay(launch, model, repo, flags, capabilities):
    require_bubblewrap()
    model.script = lambda request: says("wrote") if request.turn else calls(write("a"))
    editor = launch("--sandbox", "--attempts", "2", "--check", "true", *flags, capabilities=capabilities)
    editor.choose = lambda params: "allow"
    assert editor.prompt() == "end_turn"
    assert (repo / "a").read_text() == "new"
    (card,) = editor.cards()
    assert (card["title"], card["status"]) == ("2 attempts at the prompt", "completed")
    editor.load(editor.session)
    assert editor.cards()[-1]["status"] == "completed"
