"""A process is killed half way through a landing."""

import signal
import subprocess
import sys

import anvil
from anvil.testing import Call, ScriptedModel

KILLED = """
import os, signal
import anvil
from anvil.lanes import worktree
from anvil.testing import Call, ScriptedModel

def half(workspace, edits, *rest, apply=worktree.apply):
    apply(workspace, edits[:1], *rest)
    os.kill(os.getpid(), signal.SIGKILL)

worktree.apply = half
task = Call("task", subagent_type="general-purpose", description="x", prompt="x", permission_mode="worktree")
edits = [Call("edit", file_path=name, old_string="old", new_string="new") for name in ("one", "two")]
model = ScriptedModel([task], agents={"general-purpose": [edits, "Done."]})
runtime = anvil.Runtime(model=model, worktree_lanes=True, no_bifrost=True, store=True)
session = runtime.new_session(".", permission_mode="acceptEdits")
print(session.id, flush=True)
session.run("Go.")
"""


def test_the_change_is_taken_back_and_its_lane_can_be_resumed_after_the_store_is_pruned(repo):
    def load_and_call(**arguments):
        task = Call("task", description="x", prompt="x", permission_mode="worktree", **arguments)
        steps = iter([task, "Done."])
        model = ScriptedModel(lambda request: "Done." if request.agent else next(steps))
        with anvil.Runtime(model=model, worktree_lanes=True, no_bifrost=True, store=True) as runtime:
            session = runtime.load_session(killed.stdout.strip())
            return session.run("Go on.", on_permission=lambda request: "allow").lanes[0]

    repo.put("one", "old")
    repo.put("two", "old")
    killed = subprocess.run([sys.executable, "-c", KILLED], cwd=repo.folder, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (repo.read("one"), repo.read("two")) == (b"new", b"old")
    load_and_call(subagent_type="general-purpose")  # A session that has used the store prunes it at its end.
    assert (repo.read("one"), repo.read("two")) == (b"old", b"old")
    assert load_and_call(subagent_type="general-purpose", resume=1).error is None
    assert (repo.read("one"), repo.read("two")) == (b"new", b"new")
