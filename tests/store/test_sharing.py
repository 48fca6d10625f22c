"""Several processes on one store, and who else can read it."""

import os
import random

import pytest

from anvil.store.store import SessionIndex
from tests.store.stored import database, holders, records
from tests.support.editor import RpcError
from tests.support.model_server import calls
from tests.support.scripts import in_turn, shell, task
from tests.support.waiting import PATIENCE


def test_a_session_is_open_in_one_process_until_that_closes_it_or_dies(launch):
    first, second = launch(), launch(session=False)
    session = first.session
    with pytest.raises(RpcError, match="open in another process"):
        second.load(session)
    with pytest.raises(RpcError, match="open in another process"):
        second.call("session/delete", sessionId=session)
    first.call("session/close", sessionId=session)
    second.load(session)
    with pytest.raises(RpcError, match="open in another process"):
        first.load(session)
    second.kill()
    first.load(session)
    assert first.prompt() == "end_turn"


def test_processes_that_start_at_once_share_a_new_store_and_only_one_wins_a_session(launch, repo):
    editors, where = [launch(session=False) for _ in range(5)], {"cwd": str(repo), "mcpServers": []}
    opening = [editor.request("session/new", **where) for editor in editors]
    for editor, opened in zip(editors, opening, strict=True):
        editor.session = opened.result(PATIENCE)["sessionId"]
    for prompt in [editor.begin(editor.session) for editor in editors]:
        prompt.result(PATIENCE)
    assert all(records(editor.session)[0]["parts"][0]["text"] == editor.session for editor in editors)

    (gone := editors.pop()).kill()
    loading = [editor.request("session/load", sessionId=gone.session, **where) for editor in editors]
    assert [load.exception(PATIENCE) for load in loading].count(None) == 1


def test_delete_erases_the_text_while_other_processes_have_the_store_open(launch, model):
    model.script = in_turn(calls(task("LANE-SECRET")))
    doomed, other = launch(), launch()
    doomed.prompt("ROOT-SECRET")
    model.script = in_turn()
    other.prompt("kept")
    assert holders("LANE-SECRET")
    for _ in range(2):  # The second time, the session is unknown.
        doomed.call("session/delete", sessionId=doomed.session)
        assert not holders("SECRET")
    assert [info["title"] for info in other.call("session/list")["sessions"]] == ["kept"]
    assert other.prompt() == "end_turn"
    assert [record["type"] for record in records(other.session)].count("user") == 2


def test_delete_erases_titles_that_the_index_had_moved():
    chance, index = random.Random(0), SessionIndex(database())
    sessions = [f"session-{number}" for number in range(150)]
    for session in sessions:
        index.create(session, "/", [])
    for session in chance.sample(sessions, len(sessions)):
        index.touch(session, f"secret-{session}." * chance.randint(1, 4), 0)
    for session in sessions[::5]:
        index.delete(session)
        assert not holders(f"secret-{session}.")
    index.close()


def test_all_that_is_stored_is_private_whatever_the_umask(launch, model, repo):
    model.script = in_turn(calls(shell("echo hello")))
    umask = os.umask(0)
    try:
        editor = launch()
    finally:
        os.umask(umask)
    editor.choose = lambda params: "allow_always"
    editor.prompt()
    paths = [database().parent, *database().parent.rglob("*")]
    assert {"sessions.db", "sessions.db-wal", "approvals", "locks", "journals"} < {
        path.name for path in paths
    }
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    assert [path.name for path in repo.iterdir()] == [".git"]
