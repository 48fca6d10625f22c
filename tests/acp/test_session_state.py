"""What a client is told of a session besides its conversation: title, cost, message ids, summaries, lists."""

import json

import anvil
from anvil.acp import requests, server
from anvil.testing import ScriptedModel
from tests.support.model_server import Refusal, calls, delta, says
from tests.support.scripts import in_turn, read, task
from tests.support.waiting import eventually

CHUNKS = ("user_message_chunk", "agent_thought_chunk", "agent_message_chunk")


def messages(editor):
    """The text of each message, as a client that goes by ids alone would join it."""
    joined = {}
    for chunk in editor.updates(*CHUNKS):
        joined[chunk["messageId"]] = joined.get(chunk["messageId"], "") + chunk["content"]["text"]
    return list(joined.values())


def test_the_title_comes_once_with_the_first_prompt_and_again_when_reopened(launch):
    editor = launch()
    editor.prompt("Count  the\nfiles")
    editor.prompt("And again")
    assert [update["title"] for update in editor.updates("session_info_update")] == ["Count the files"]
    editor.quit()
    later = launch(session=False)
    later.load(editor.session, "session/resume")
    assert eventually(lambda: later.updates("session_info_update"))[0]["title"] == "Count the files"


def test_messages_in_a_row_can_be_told_apart_live_and_in_a_replay(launch, model):
    replies = iter([[Refusal(400, "no")], [delta(reasoning_content="Hm."), *says("a", "b")], says("c")])
    model.script = lambda request: next(replies)[0] if request.said_by("user") == ["one"] else next(replies)
    editor = launch()
    assert editor.begin("one").exception()
    editor.prompt("two")
    editor.prompt("three")
    assert messages(editor) == ["Hm.", "ab", "c"]
    editor.frames.clear()
    editor.load(editor.session)
    assert messages(editor) == ["one", "two", "Hm.", "ab", "three", "c"]


def test_cost_adds_up_over_prompts_and_lanes_and_is_left_out_when_unknown(launch, model, configure):
    model.script = in_turn(calls(task(0)))
    unpriced = launch()
    unpriced.prompt()
    assert {"cost" in update for update in unpriced.updates("usage_update")} == {False}
    configure(json.dumps({"prices": {"openai::test": {"input": 1000, "output": 0}}}))
    editor = launch()
    editor.prompt()
    editor.prompt()
    costs = [update["cost"] for update in editor.updates("usage_update")]
    assert costs == [{"amount": amount, "currency": "USD"} for amount in (1, 3, 4)]


def test_a_summary_is_shown_from_start_to_end_to_a_client_that_can(launch, model):
    editor = launch(capabilities={"session": {"compaction": {}}})
    editor.prompt("words " * 1000)
    model.script = lambda request: Refusal(400, "not now")
    assert editor.begin("/compact").exception()
    model.script = lambda request: says("In short.")
    editor.prompt("/compact")
    began, failed, began_again, done = editor.updates("compaction_update")
    assert (began["status"], failed["status"], done["status"]) == ("in_progress", "failed", "completed")
    assert (
        began["compactionId"] == failed["compactionId"] != began_again["compactionId"] == done["compactionId"]
    )
    assert ("not now" in failed["error"], done["summary"][0]["text"]) == (True, "In short.")
    editor.quit()
    plain = launch(session=False)
    plain.load(editor.session)
    assert plain.updates("compaction_update") == []


def test_lanes_differ_before_any_colon_and_finished_cards_have_raw_output(launch, model):
    twin = task(0, description="fix: it")
    model.script = in_turn(calls(twin, twin, read("missing")))
    editor = launch("--lane-controls")
    editor.prompt()
    *lanes, _ = cards = editor.cards()
    assert [card["title"] for card in lanes] == [f"general-purpose #{n} - fix: it" for n in (1, 2)]
    assert any("Thinking" in update.get("title", "") for update in editor.updates("tool_call_update"))
    assert all(card["rawOutput"] for card in cards)


def test_the_list_comes_in_pages_without_closed_sessions_that_were_never_prompted(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "PAGE_SIZE", 2)
    monkeypatch.setattr("anvil.store.session_journal.time.time", lambda: 1_800_000_000.1234565)  # All tie.
    with anvil.Runtime(model=ScriptedModel(lambda request: "ok"), store=True, no_bifrost=True) as runtime:
        for name, content in {
            "a": "go",
            "b c": "go",
            "d": anvil.Image("image/png", "AAAA"),
            "e": "go",
        }.items():
            with runtime.new_session(tmp_path, id=name) as session:
                session.run(content)
        runtime.new_session(tmp_path, id="never prompted").close()
        runtime.new_session(tmp_path, id="open")
        pages, cursor = [], None
        while cursor or not pages:
            page = server.list_sessions(runtime, requests.ListSessions(cursor=cursor))
            pages.append([info["sessionId"] for info in page["sessions"]])
            cursor = page.get("nextCursor")
            runtime.delete_session("e")  # It ends the first page.
        assert pages == [["open", "e"], ["d", "b c"], ["a"]]
        assert "never prompted" in [info.id for info in runtime.list_sessions()]
