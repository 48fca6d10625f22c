"""A real repository, and lanes that use the real tools on it."""

import os
import re
from pathlib import Path

import msgspec
import pytest

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import DEFAULTS
from anvil.core.errors import AnvilError, ToolError
from anvil.core.results import failure, settled
from anvil.core.values import Outcome
from anvil.engine.delegation import Clash
from anvil.engine.lane_life import State
from anvil.lanes.checks import Checks
from anvil.lanes.scratch import Scratch
from anvil.lanes.session_changes import SessionChanges
from anvil.lanes.worktree import LaneWorktree
from anvil.tools.base import ToolContext
from anvil.tools.registry import built_in_tools
from tests.tools.conftest import Bench


class Lane:
    """Takes one worktree through its states as the engine does, with no repair."""

    def __init__(self, worktree, token):
        self.worktree, self.token = worktree, token
        self.cwd = worktree.copy.cwd
        self.tools = built_in_tools(ToolContext(worktree.copy.workspace))

    def call(self, tool, **arguments):
        return self.tools[tool].prepare(arguments, self.token).run().text

    def write(self, name, content):
        self.call("write_file", file_path=str(name), content=content)
        return self

    def edit(self, name, old, new):
        self.call("edit", file_path=name, old_string=old, new_string=new)
        return self

    def finish(self, answer="Done.", failed=False):
        proposal = self.worktree.propose(Outcome(answer, failed=failed))
        return self.worktree.close(State.KEPT if proposal.change else State.ENDED, proposal.outcome)

    def landing(self, answer="Done."):
        self.worktree.propose(Outcome(answer))
        return self.worktree.merge(()) or self.worktree.landing()

    def land(self, answer="Done.", meanwhile=lambda: None):
        """As the engine does, with ``meanwhile`` in place of the wait for approval."""
        try:
            if isinstance(landing := self.landing(answer), Clash):
                raise ToolError(landing.cause)
            meanwhile()
            outcome = self.worktree.land(print)
        except AnvilError as error:
            outcome = failure(str(error))
        outcome = settled(self.worktree.close(State.KEPT if outcome.failed else State.LANDED, outcome))
        return msgspec.structs.replace(outcome, text=outcome.labelled_text)


class Repository(Bench):
    def open(self, cwd=".", environ=(), **folders):
        self.places = AppDirs.find(os.environ)
        super().open(cwd, environ, private=self.places.private, **folders)
        self.pool = pool = Scratch(self.places.worktrees)
        self.changes = SessionChanges(self.workspace, None, None, self.places, "session", lambda: pool, 6)

    def lane(self):
        token = self.source.token
        return Lane(
            LaneWorktree(self.changes, Checks((), DEFAULTS), "helper", "job", token, notes=True), token
        )

    def close(self):
        self.changes.close(keeps_changes=True)
        self.pool.close()

    def read(self, name):
        return (self.folder / name).read_bytes()

    def is_tidy(self):
        """No copy is left, and no lock."""
        walk = os.walk(self.places.worktrees)
        return {name for _, folders, files in walk for name in folders + files} <= {"locks"}

    def patch_in(self, text):
        return Path(re.search(r"kept at (.*\.patch)", text)[1])

    def contents(self, folder=None):
        """Everything in a folder, ``.git`` included."""
        folder = folder or self.folder
        return {
            str(path.relative_to(folder)): (
                path.lstat().st_mode,
                path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
            )
            for path in folder.rglob("*")
        }


@pytest.fixture
def repo(tmp_path):
    made = Repository(tmp_path.resolve() / "work")
    made.put("a.txt", "".join(f"line {number}\n" for number in range(20)))
    made.put("sub/b.txt", "bee\n")
    made.put(".gitignore", "*.log\nbuild/\n")
    made.commit("First")
    yield made
    made.close()
