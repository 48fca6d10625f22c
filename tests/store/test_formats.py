"""Every release opens every earlier format."""

import contextlib
import json
import sqlite3
from typing import get_args

import msgspec
import pytest

from actors.records import Part, Record
from anvil.store import schema
from tests.store.sample import FIXTURES, NEWEST
from tests.store.stored import CHILDREN, assert_well_formed, database, lanes, sql


def install(fixture):
    database().parent.mkdir()
    with contextlib.closing(sqlite3.connect(database())) as connection:
        connection.executescript(fixture.read_text(encoding="utf-8"))
    return sql("SELECT id FROM sessions")[0][0]


@pytest.fixture(params=range(1, len(schema.MIGRATIONS) + 1))
def session(request):
    return install(FIXTURES / f"format-{request.param}.sql")


def test_the_newest_fixture_has_every_kind_of_record_and_part():
    text = NEWEST.read_text(encoding="utf-8")
    tags = {kind.__struct_config__.tag for kind in (*get_args(Record), *get_args(Part))}
    assert {tag for tag in tags if f'"type":"{tag}"' not in text} == set()


def test_no_record_or_field_of_a_fixture_is_dropped(session):
    ((count,),) = sql("SELECT count(*) FROM records")
    schema.connect(database()).close()
    bodies = [body for (body,) in sql("SELECT body FROM records")]
    assert len(bodies) == count
    for body in bodies:
        assert json.loads(msgspec.json.encode(msgspec.json.decode(body, type=Record))) == json.loads(body)


def test_every_fixture_replays_and_goes_on(session, launch, model):
    editor = launch("--lane-controls", session=False, capabilities=CHILDREN)
    assert [info["title"] for info in editor.call("session/list")["sessions"]] == ["Greet the world: 世界"]
    options = editor.load(session)["configOptions"]
    assert [option["currentValue"] for option in options] == ["acceptEdits", "openai::gpt-5", "high"]
    said = [update["content"]["type"] for update in editor.updates("user_message_chunk")]
    assert said == ["text", "image", "resource_link", "resource", "text", "text"]
    assert [card["status"] for card in editor.cards()] == ["completed"] * 6 + ["failed"] * 2
    assert editor.cards()[2]["content"][0]["newText"] == "hello, world\n"
    assert editor.updates("plan")[0]["entries"][0]["content"] == "Greet"
    assert [editor.text(owner) for owner in (None, *lanes(editor))] == ["Greeted.", "It looks fine."]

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
        schema.connect(database(), [*schema.MIGRATIONS, *later]).close()
    assert sql("SELECT n FROM steps") == [(10,)]
    assert sql("PRAGMA user_version") == [(len(schema.MIGRATIONS) + 2,)]


def test_a_failing_migration_undoes_those_before_it_too():
    install(NEWEST)
    schema.connect(database()).close()
    before = database().read_bytes()
    later = [["DELETE FROM records"], ["DROP TABLE sessions", "DROP TABLE missing"]]
    with pytest.raises(sqlite3.OperationalError, match="missing"):
        schema.connect(database(), [*schema.MIGRATIONS, *later])
    assert database().read_bytes() == before
