"""Undo in the real process: the model's context, restarts and kills."""

import subprocess
import sys

import pytest

from tests.support.model_server import calls, says
from tests.support.scripts import in_turn, shell, write
from tests.support.waiting import eventually
from tests.undo.conftest import sh, tree

BYPASS = ("--permission-mode", "bypassPermissions")

DIES_AT_A_FILE = """
import os, sys, anvil
from anvil.workspace import atomic_write

put, left = atomic_write._put, [int(sys.argv[2])]
def put_or_die(*arguments):
    put(*arguments)
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), 9)
atomic_write._put = put_or_die
anvil.Runtime(store=True, no_bifrost=True).load_session(sys.argv[1]).undo(all=True)
"""


def test_the_context_is_as_before_the_prompt_even_after_a_summary_and_a_restart(launch, model):
    editor = launch(*BYPASS)
    editor.prompt("KEPT")
    model.script = lambda request: says("SUMMARY") if request.turn > 1 else calls(write("x"))
    editor.prompt("BAD IDEA")
    model.script = lambda request: says("SUMMARY")
    editor.prompt("/compact")
    editor.prompt("/undo")
    model.script = lambda request: says("done") if request.results else calls(write("y"))
    editor.prompt("next")
    editor.quit()
    again = launch(session=False)
    again.load(editor.session)
    again.prompt("last")
    assert model.requests[-1].said_by("user")[:3] == ["KEPT", "next", "last"]
    assert all("SUMMARY" not in request.text for request in model.requests[-3:])
    assert len(again.cards()) == len(editor.cards()) == 2
    assert "Undid the last prompt." in again.text()


def test_undo_with_words_after_it_does_nothing(desk):
    desk.do(sh("rm a b"))
    assert "only argument" in desk.session.run("/undo the change to b").text
    assert not (desk.repo / "a").exists()


def test_a_kill_during_a_command_leaves_no_copy_behind_and_undo_goes_on_working(launch, model, repo, home):
    (repo / "large").write_bytes(bytes(5_000_000))
    waits = "touch started; while [ -e started ]; do sleep 0.05; done"
    model.script = in_turn(calls(write("edited"), shell(waits)))
    editor = launch(*BYPASS)
    editor.begin()
    eventually((repo / "started").exists)
    editor.kill()
    (repo / "started").rename(repo / "unseen")
    assert sum(path.stat().st_size for path in (home / "anvil").rglob("*")) < 1_000_000

    again = launch(*BYPASS, session=False)
    again.load(editor.session, "session/resume")
    again.prompt("/undo")
    assert "Anvil was stopped during" in again.text()
    model.script = in_turn(calls(shell("rm large")))
    again.prompt()
    again.prompt("/undo all")
    assert sorted(tree(repo)) == ["large", "unseen"]


@pytest.mark.parametrize("after", [1, 3, 5])
def test_a_kill_during_an_undo_loses_nothing_and_the_next_one_finishes(desk, after):
    before = tree(desk.repo)
    desk.do(sh("echo agent > a; rm b; mkdir b; touch b/x; mv d e; ln -s e d"))
    changed = tree(desk.repo)
    desk.close()
    killed = subprocess.run([sys.executable, "-c", DIES_AT_A_FILE, desk.session.id, str(after)])
    assert killed.returncode == -9
    assert all(found in (before.get(name), changed.get(name)) for name, found in tree(desk.repo).items())
    desk.open()
    desk.session.undo(all=True)
    assert tree(desk.repo) == before
