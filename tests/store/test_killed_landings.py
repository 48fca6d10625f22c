"""A kill in a landing leaves the change whole or absent. ``benchmarks.merge_queue kills`` is the long run."""

import os
import subprocess
import sys

import pytest

import anvil

LANDER = """
import sys, anvil
from anvil.testing import Call, ScriptedModel
edits = [Call("edit", file_path=name, old_string="old", new_string="new") for name in "ab"]
task = Call("task", subagent_type="general-purpose", description="w", prompt="w", permission_mode="worktree")
edits.append(Call("write_file", file_path="c/d", content=""))
model = ScriptedModel([task, "Done."], {"general-purpose": [edits, "Done."]})
settings = {"store": True, "worktree_lanes": True, "no_bifrost": True, "check": sys.argv[1]}
with anvil.Runtime(model=model, **settings) as runtime:
    runtime.new_session(".", id="killed", permission_mode="acceptEdits").run("Go.")
"""


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_kill_during_a_check_in_place_takes_the_change_back_but_not_the_users_work(repo, is_saved_again):
    for name in "ab":
        (repo / name).write_text("old")
    done = subprocess.run([sys.executable, "-c", LANDER, "kill -9 $PPID"], cwd=repo)
    assert done.returncode == -9
    assert (repo / "b").read_text() == "new"
    if is_saved_again:
        (repo / "b").write_text("mine")
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        events = list(runtime.load_session("killed").history())
    (change,) = (event.change for event in events if isinstance(event, anvil.CallFinished))
    assert [(repo / name).read_text() for name in "ab"] == ["old", "mine" if is_saved_again else "old"]
    assert (change.status, change.files, (repo / "c").exists()) == ("kept", ("a", "b", "c/d"), False)
    assert os.path.getsize(change.patch)
