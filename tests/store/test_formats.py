"""Every release opens every earlier format."""

import contextlib
import json
import shutil
import sqlite3
from typing import get_args

import msgspec
import pytest

import anvil
from anvil.core.records import Record
from anvil.core.values import Part
from anvil.locks import Owner
from anvil.store import schema
from tests.store.sample import FIXTURES, NEWEST
from tests.store.stored import (
    CHILDREN,
    assert_well_formed,
    database,
    holders,
    journal,
    lanes,
    lines,
    records,
    sql,
)
from tests.support.model_server import calls, says
from tests.support.scripts import read


def install(fixture):
    database().parent.mkdir()
    with contextlib.closing(sqlite3.connect(database())) as connection:
        connection.executescript(fixture.read_text(encoding="utf-8"))
    session = sql("SELECT id FROM sessions")[0][0]
    if fixture.with_suffix(".jsonl").exists():
        journal(session).parent.mkdir()
        shutil.copy(fixture.with_suffix(".jsonl"), journal(session))
    return session


def upgrade(*later):
    schema.connect(database(), lambda owner: False, [*schema.MIGRATIONS, *later]).close()


def everything():
    return {
        path: path.is_file() and path.read_bytes()
        for path in database().parent.rglob("*")
        if "locks" not in path.parts
    }


@pytest.fixture(params=range(1, len(schema.MIGRATIONS) + 1))
def session(request):
    return install(FIXTURES / f"format-{request.param}.sql")


def test_the_newest_fixture_has_every_kind_of_record_and_part():
    text = NEWEST.with_suffix(".jsonl").read_text(encoding="utf-8")
    tags = {kind.__struct_config__.tag for kind in (*get_args(Record), *get_args(Part))}
    assert {tag for tag in tags if f'"type":"{tag}"' not in text} == set()


def test_no_record_or_field_of_a_fixture_is_dropped(session):
    upgrade()
    for line in lines(session):
        decoded = msgspec.json.decode(json.dumps(line["record"]), type=Record)
        assert json.loads(msgspec.json.encode(decoded)) == line["record"]


def test_format_1_keeps_every_record_in_order_and_gains_its_usage(model, repo):
    session = install(FIXTURES / "format-1.sql")
    before = [{"lane": lane, **json.loads(body)} for lane, body in sql("SELECT lane, body FROM records")]
    ended = [each for each in before if each["type"] == "prompt_ended" and each["lane"] is None]
    killed = next(each["reply"] for each in reversed(before) if each["type"] == "replied")
    spent = sum(each.get("usage", {}).get("input_tokens", 0) for each in (*ended, killed))
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        loaded = runtime.load_session(session, repo)
        assert [each for each in records(session) if each["type"] != "request"] == before
        assert f"Input tokens: {spent} " in loaded.run("/usage").text
        assert loaded.resume().result().text == "done"
        runtime.delete_session(session)
        assert not holders("Greet")


def test_a_skill_that_format_1_had_activated_stays_readable(model, repo, home):
    folder = home / ".claude/skills/ship"
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\ndescription: Ships.\n---\nSHIP IT")
    session = install(FIXTURES / "format-1.sql")
    heading = (
        f"Follow the skill ship. Its instructions are in {folder}/SKILL.md, and paths in them are relative"
    )
    message = {
        "type": "user",
        "parts": [{"type": "text", "text": "/ship"}, {"type": "hint", "text": heading}],
    }
    sql("INSERT INTO records (session, body) VALUES (?, ?)", session, msgspec.json.encode(message))
    replies = iter([calls(read(str(folder / "SKILL.md"))), says("done")])
    model.script = lambda request: next(replies)
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        runtime.load_session(session, repo).run("go")
    assert "SHIP IT" in model.requests[-1].results[-1]


def test_a_damaged_record_of_format_1_does_not_stop_the_upgrade(model, repo):
    session = install(FIXTURES / "format-1.sql")
    sql("UPDATE records SET body = ? WHERE id = 2", b'{"type":"rep\n\xff')
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        assert runtime.new_session(repo).run("go").text == "done"
        with pytest.raises(anvil.StoreError, match="line 2"):
            runtime.load_session(session, repo)


def test_the_upgrade_waits_until_no_older_release_has_a_session_open():
    install(FIXTURES / "format-1.sql")
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        with contextlib.closing(Owner(database().with_name("locks"))) as older:
            sql("UPDATE sessions SET owner = ?", older.name)
            with pytest.raises(anvil.StoreError, match="older release"):
                runtime.list_sessions()
            assert sql("PRAGMA user_version") == [(1,)]
        assert len(runtime.list_sessions()) == 1


def test_every_fixture_replays_and_goes_on(session, launch, model):
    editor = launch("--lane-controls", session=False, capabilities=CHILDREN)
    assert [info["title"] for info in editor.call("session/list")["sessions"]] == ["Greet the world: 世界"]
    options = editor.load(session)["configOptions"]
    assert [option["currentValue"] for option in options] == ["acceptEdits", "openai::gpt-5", "high"]
    said = [update["content"]["type"] for update in editor.updates("user_message_chunk")]
    assert said[:6] == ["text", "image", "resource_link", "resource", "text", "text"]
    *done, running, queued = (card["status"] for card in editor.cards())  # A later format has more.
    assert (done[:6], running, queued) == (["completed"] * 6, "failed", "failed")
    assert editor.cards()[2]["content"][0]["newText"] == "hello, world\n"
    assert editor.updates("plan")[0]["entries"][0]["content"] == "Greet"
    assert editor.text(None).startswith("Greeted.")
    assert [editor.text(lane) for lane in lanes(editor)][:1] == ["It looks fine."]

    assert editor.prompt() == "end_turn"
    (request,) = model.requests
    assert_well_formed(request)
    assert all(word in request.text for word in ("THE SUMMARY", "Now finish.", "SEALED", "SIGNED"))
    assert "Greeted." not in request.text
    done, running, queued = request.results
    assert (done, "unknown" in running, "not run" in queued) == ("done\n", True, True)


def test_migrations_run_once_and_in_order():
    install(NEWEST)
    later = [["CREATE TABLE steps (n)", "INSERT INTO steps VALUES (1)"], ["UPDATE steps SET n = n * 10"]]
    for _ in range(2):
        upgrade(*later)
    assert sql("SELECT n FROM steps") == [(10,)]
    assert sql("PRAGMA user_version") == [(len(schema.MIGRATIONS) + 2,)]


def test_a_failing_migration_undoes_those_before_it_too(session):
    sql("PRAGMA journal_mode = WAL")
    before = everything()
    with pytest.raises(sqlite3.OperationalError, match="missing"):
        upgrade(["DELETE FROM sessions"], ["DROP TABLE sessions", "DROP TABLE missing"])
    assert everything() == before
