"""What the journal holds, and what a bad value can and cannot harm."""

import threading
import time
from pathlib import Path

import pytest

import anvil
from anvil.core.records import Replied
from anvil.core.values import ModelReply, Text, UserMessage
from anvil.store.session_journal import StoredJournal
from anvil.store.store import Store
from anvil.testing import Call, ScriptedModel
from tests.store.stored import database, lines, records
from tests.support.model_server import HOLD, calls, says
from tests.support.scripts import in_turn, read, task, write
from tests.support.waiting import eventually


def runtime(model=None, **options):
    return anvil.Runtime(model=model, store=True, no_bifrost=True, **options)


def test_records_have_positions_times_models_usage_and_answers(model, repo):
    model.script = in_turn(calls(write("a"), write("b"), task(0)))
    answers, start = iter(["allow", "nonsense"]), time.time()
    with runtime() as running:
        session = running.new_session(repo)
        result = session.run("go", on_permission=lambda _: next(answers))
    stored, kinds = lines(session.id), records(session.id)
    assert [line["position"] for line in stored] == list(range(1, len(stored) + 1))
    assert all(start - 1 < line["time"] < time.time() + 1 for line in stored)
    assert [each["option"] for each in kinds if each["type"] == "answered"] == ["allow", "reject"]
    requests = [each for each in kinds if each["type"] == "request"]
    assert [(each["model"], each["lane"] is None) for each in requests] == [
        ("openai::test", True),
        ("openai::test", False),
        ("openai::test", True),
    ]
    assert sum(each["usage"]["input_tokens"] for each in requests) == result.usage.input_tokens


def test_a_kill_loses_no_tokens_of_the_root_or_its_lanes(launch, model):
    model.script = in_turn(
        calls(task(0)), lanes=lambda name, request: [HOLD] if request.turn else calls(read("a"))
    )
    first = launch()
    first.begin()
    eventually(lambda: len(model.requests) == 3)
    first.kill()
    second = launch(session=False)
    second.load(first.session, "session/resume")
    second.prompt("/usage")
    assert "Input tokens: 2000 " in second.text()


@pytest.mark.parametrize("data", [Path("shot.png"), b"\x89PNG", None])
def test_an_image_that_cannot_be_stored_fails_its_own_call(repo, data):
    @anvil.tool(read_only=True)
    def shot() -> anvil.Image:
        return anvil.Image("image/png", data)

    scripted = ScriptedModel([Call("shot"), "done"])
    with runtime(scripted, tools=[shot]) as running:
        sessions = [running.new_session(repo) for _ in range(2)]
        assert [session.run("go").text for session in sessions] == ["done", "done"]
    assert scripted.requests[1].results[0].startswith("Error:")
    assert "base64" in scripted.requests[1].results[0]
    assert records(sessions[0].id)[-1]["stop_reason"] == "end_turn"


def test_a_record_that_cannot_be_encoded_fails_its_own_write_and_no_later_one():
    store, errors = Store(database()), []
    journal = StoredJournal(store, "one")
    journal.write(None, [Replied(ModelReply(provider_data=object()))], errors.append)
    journal.write(None, [UserMessage((Text("kept"),))], errors.append)
    journal.close()
    store.close(5)
    assert ("cannot be stored" in errors[0], errors[1]) == (True, None)
    assert [line["position"] for line in lines("one")] == [1]


@pytest.mark.parametrize("how", ["tool", "command"])
def test_a_skills_files_stay_readable_after_a_summary_and_a_load(model, repo, home, how):
    (folder := home / ".claude/skills/ship").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\ndescription: Ships.\n---\nSHIP IT")
    model.script = in_turn(calls(("activate_skill", {"name": "ship"}))) if how == "tool" else in_turn()
    with runtime() as running:
        with running.new_session(repo) as session:
            session.run("go" if how == "tool" else "/ship")
            model.script = lambda request: says("a summary")
            session.run("/compact")
        model.script = in_turn(calls(read(str(folder / "SKILL.md"))))
        running.load_session(session.id).run("go")
    assert "SHIP IT" in model.requests[-1].results[-1]


@pytest.mark.parametrize(
    ("text", "stored"), [("/usage", False), ("/any-skill now", False), ("/a/path is odd", True)]
)
def test_a_slash_command_that_is_cancelled_at_once_is_not_stored_as_a_message(model, repo, text, stored):
    with runtime() as running:
        session, release = running.new_session(repo), threading.Event()
        scan = running._services.scan
        running._services.scan = lambda cwd: release.wait() and scan(cwd)
        reply = session.prompt(text)
        session.cancel()
        assert reply.result().stop_reason == "cancelled"
        release.set()
    assert any(each["type"] == "user" for each in records(session.id)) == stored
