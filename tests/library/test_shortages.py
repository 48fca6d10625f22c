"""A process that is short of descriptors or disk delays or fails a call, says so, and leaks nothing."""

import errno
import os
import subprocess
import sys

import anvil
from anvil.testing import Call, ScriptedModel

CROWD = """
import resource, anvil
from anvil.testing import Call, ScriptedModel

resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
lanes = [Call("task", subagent_type="explore", description="Look", prompt="Look.")] * 6
looking = [Call("grep_search", pattern="needle"), Call("read_file", file_path="a")] * 3

def script(request):
    return "".join(request.results) if request.turn else looking if request.agent else lanes

with anvil.Runtime(model=ScriptedModel(script), no_bifrost=True) as runtime:
    for reply in [runtime.new_session().prompt("Go.") for _ in range(2)]:
        print(reply.result().text, end="")
"""


def test_with_few_descriptors_every_call_waits_its_turn_and_is_right(repo, tmp_path):
    (repo / "a").write_text("needle\n")
    (temporary := tmp_path / "tmp").mkdir()
    environ = {**os.environ, "TMPDIR": str(temporary)}
    done = subprocess.run(
        [sys.executable, "-c", CROWD], cwd=repo, env=environ, capture_output=True, text=True
    )
    assert done.stdout == "a:1:needle\nneedle\n" * 36
    assert done.stderr == "File descriptors are short, so some calls wait their turn. Raise ulimit -n.\n"
    assert not os.listdir(temporary)


def test_a_full_disk_in_a_lane_fails_the_write_and_tells_the_user(open_session, repo, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (repo / "a").write_text("old")
    task = Call(
        "task", subagent_type="general-purpose", description="", prompt="Go.", permission_mode="inherit"
    )
    lane = [Call("write_file", file_path="a", content="new"), "It failed."]
    session = open_session(ScriptedModel([task, "Done."], {"general-purpose": lane}), store=True)
    monkeypatch.setattr(os, "fsync", full)
    notices = [event.text for event in session.prompt("Go.") if isinstance(event, anvil.Notice)]
    assert notices == ["A call to write_file failed. The disk is full. Free some space."]
    assert (sorted(os.listdir(repo)), (repo / "a").read_text()) == ([".git", "a"], "old")
