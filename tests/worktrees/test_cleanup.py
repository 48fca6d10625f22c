"""No worktree is left behind, and none is taken from a live runtime."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from anvil.core.errors import CancelledError
from anvil.core.values import Outcome
from anvil.engine.lane_life import State
from anvil.lanes.scratch import Scratch
from tests.support.waiting import eventually

HOLDER = """
import os, pathlib
from anvil.core.cancel_token import CancelToken
from anvil.config.app_dirs import AppDirs
from anvil.workspace.workspace import Workspace
from anvil.lanes.scratch import Scratch
from anvil.lanes.session_changes import SessionChanges

workspace = Workspace(pathlib.Path.cwd(), environ=os.environ)
dirs = AppDirs.find(os.environ)
scratch = Scratch(dirs.worktrees)
changes = SessionChanges(workspace, None, None, dirs, "other", lambda: scratch, 0)
print(changes.open_copy(CancelToken()).cwd, flush=True)
input()
"""


def test_a_start_removes_what_a_killed_runtime_left_and_spares_the_living(repo):
    before, mine = repo.contents(), repo.lane()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=repo.folder, text=True, **pipes) as other:
        theirs = repo.folder / other.stdout.readline().strip()
        Scratch(repo.places.worktrees).close()
        assert (theirs / "a.txt").exists()
        other.kill()
    Scratch(repo.places.worktrees).close()
    assert not theirs.exists()
    assert (mine.cwd / "a.txt").exists()
    mine.finish()
    repo.close()
    assert repo.is_tidy()
    assert repo.contents() == before


def test_close_removes_many_lanes_that_were_opened_at_once(repo):
    descriptors = psutil.Process().num_fds()
    with ThreadPoolExecutor(32) as threads:
        assert len(set(threads.map(lambda _: repo.lane().cwd, range(32)))) == 32
    repo.close()
    assert repo.is_tidy()
    assert psutil.Process().num_fds() == descriptors


def test_a_cancelled_copy_leaves_nothing(repo, monkeypatch):
    monkeypatch.setattr("os.utime", lambda *_, **__: repo.source.cancel())  # After the first file.
    with pytest.raises(CancelledError):
        repo.lane()
    repo.changes.close(keeps_changes=True)
    assert eventually(repo.is_tidy)


def test_an_unusable_cache_fails_the_lane_and_not_the_start(repo):
    repo.places.cache.mkdir(parents=True)
    repo.places.worktrees.write_text("in the way")
    repo.open()
    with pytest.raises(FileExistsError):
        repo.lane()


@pytest.mark.parametrize("state", [State.LANDED, State.DROPPED, State.KEPT])
def test_a_copy_that_stood_in_for_a_patch_stays_only_if_its_change_is_kept(repo, state):
    lane = repo.lane().write("new", "x")
    repo.changes.patches.parent.write_text("in the way")
    proposal = lane.worktree.propose(Outcome("Done."))
    (copy,) = repo.places.cache.glob("kept-*")
    text = lane.worktree.close(state, proposal.outcome).text
    repo.close()
    assert copy.exists() == (state is State.KEPT)
    assert state is not State.KEPT or str(copy) in text


@pytest.mark.parametrize("state", [State.LANDED, State.DROPPED])
def test_a_kept_change_can_be_resumed_after_another_lane_is_done_with_the_same_change(repo, state):
    kept, other = (repo.lane().write("new", "same").worktree for _ in range(2))
    proposal = kept.propose(Outcome("Done."))
    kept.close(State.KEPT, proposal.outcome)
    other.close(state, other.propose(Outcome("Done.")).outcome)
    repo.close()
    repo.open()
    resumed = repo.lane()
    resumed.worktree.resume(proposal.commit)
    assert (resumed.cwd / "new").read_text() == "same"
