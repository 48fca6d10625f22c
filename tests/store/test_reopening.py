"""What a second process finds of a session."""

import json

from tests.store.stored import CHILDREN, all_cards, database, lanes, records
from tests.support.model_server import HOLD, calls, delta, says
from tests.support.scripts import in_turn, read, shell, task, write
from tests.support.waiting import eventually

PLAN = "update_plan", {"plan": [{"step": "Write", "status": "completed"}]}


def test_load_shows_what_was_shown_live(launch, model):
    step = calls(
        read("a.txt"), write("a.txt"), PLAN, shell("exit 3"), shell("ls"), task("x"), ("nothing", {})
    )
    model.script = in_turn([delta(reasoning_content="Hm."), *step], says("All\u2028", "done."))
    live = launch("--permission-mode", "acceptEdits", "--allow", "Bash(exit:*)")
    live.prompt("the question")
    live.quit()

    loaded = launch(session=False)
    loaded.load(live.session)
    assert loaded.cards() == live.cards()
    assert {card["status"] for card in loaded.cards()} == {"completed", "failed"}
    assert loaded.cards()[0]["content"][0]["type"] == "diff"
    before, after = (
        [update | {"messageId": None} for update in editor.updates("agent_thought_chunk", "plan")]
        for editor in (live, loaded)
    )
    assert after == before
    assert loaded.updates()[0]["content"]["text"] == "the question"
    assert loaded.text() == "All\u2028done."


def test_resume_replays_nothing_and_sends_the_same_history(launch, model):
    model.script = in_turn(calls(read("missing"), write("refused")))
    first = launch()
    first.prompt()
    first.quit()

    second = launch(session=False)
    second.load(first.session, "session/resume")
    assert not second.updates("user_message_chunk", "agent_message_chunk", "tool_call")
    second.prompt()
    before, after = (request.body["messages"] for request in model.requests[-2:])
    assert after[: len(before)] == before


def test_lanes_are_stored_even_when_nobody_watches_them(launch, model):
    model.script = in_turn(
        calls(task("a"), task("b")), lanes=lambda name, ask: says(name) if ask.turn else calls(read(name))
    )
    first = launch()
    first.prompt()
    first.quit()

    second = launch("--lane-controls", session=False, capabilities=CHILDREN)
    second.load(first.session)
    assert sorted(second.text(lane) for lane in lanes(second)) == ["a", "b"]
    assert {"Read a", "Read b"} < {card["title"] for card in all_cards(second).values()}


def test_the_end_of_input_saves_a_reply_that_was_cut_short(launch, model):
    model.script = lambda request: [delta(content="Half a"), HOLD]
    first = launch()
    first.begin()
    eventually(first.text)
    assert first.quit() == 0
    *_, reply, ending = records(first.session)
    assert (reply["reply"]["text"], ending["stop_reason"]) == ("Half a", "cancelled")


def test_a_summary_outlasts_a_restart_and_the_stored_history_stays_whole(launch, model):
    model.script = lambda request: says("the summary" if "Summarize" in request.text else "the answer")
    first = launch()
    first.prompt("the question")
    first.prompt("/compact")
    first.kill()

    second = launch(session=False)
    second.load(first.session)
    assert second.text() == "the answer"
    second.prompt()
    assert "the summary" in model.requests[-1].text
    assert "the question" not in model.requests[-1].text


def test_choices_and_approvals_outlast_a_kill_but_bypass_does_not(launch, model):
    model.script = lambda request: says("done") if request.results else calls(shell("echo hello"))
    first = launch()
    unguarded = first.session
    first.call("session/set_mode", sessionId=unguarded, modeId="bypassPermissions")
    first.open()
    for option, value in [("permission_mode", "acceptEdits"), ("model_selection", "openai::other")]:
        first.call("session/set_config_option", sessionId=first.session, configId=option, value=value)
    first.choose = lambda params: "allow_always"
    first.prompt()
    first.kill()

    second = launch()
    second.prompt()
    assert (second.questions, second.cards()[0]["status"]) == ([], "completed")
    options = second.load(first.session)["configOptions"]
    assert [option["currentValue"] for option in options] == ["acceptEdits", "openai::other"]
    assert second.load(unguarded)["modes"]["currentModeId"] == "default"


def test_the_command_line_lists_the_latest_first_and_resumes(command, model, tmp_path):
    def run(*arguments):
        return json.loads(command("-p", *arguments, "--output-format", "json").stdout)["session_id"]

    def listed(*flags):
        sessions = json.loads(command("sessions", "--json", *flags).stdout)["sessions"]
        return [(info["session_id"], info["title"]) for info in sessions]

    here, elsewhere = run("first\nwords"), run("other", "--cwd", tmp_path)
    assert run("again", "--resume", here) == here
    assert model.requests[-1].said_by("user") == ["first\nwords", "again"]
    assert listed() == [(here, "first words"), (elsewhere, "other")]
    assert listed("--cwd", tmp_path) == [(elsewhere, "other")]


def test_no_store_creates_nothing(command):
    assert command("-p", "go", "--no-store").returncode == 0
    assert not database().parent.exists()
