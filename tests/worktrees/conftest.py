"""A real repository, and lanes that use the real tools on it."""

import os
import re
from pathlib import Path

import msgspec
import pytest

from anvil.config.app_dirs import AppDirs
from anvil.core.errors import AnvilError
from anvil.core.results import failure, settled
from anvil.core.values import Outcome
from anvil.lanes.worktrees.pool import Worktrees
from anvil.tools.base import ToolContext
from anvil.tools.registry import built_in_tools
from tests.tools.conftest import Bench


class Lane:
    def __init__(self, worktree, token):
        self.worktree, self.token = worktree, token
        self.cwd = worktree.workspace.cwd
        self.tools = built_in_tools(ToolContext(worktree.workspace))

    def call(self, tool, **arguments):
        return self.tools[tool].prepare(arguments, self.token).run().text

    def write(self, name, content):
        self.call("write_file", file_path=str(name), content=content)
        return self

    def edit(self, name, old, new):
        self.call("edit", file_path=name, old_string=old, new_string=new)
        return self

    def finish(self, answer="Done.", failed=False):
        return self.worktree.finish("helper", Outcome(answer, failed=failed))

    def land(self, answer="Done.", meanwhile=lambda: None):
        """As the engine does, with ``meanwhile`` in place of the wait for approval."""
        landing = self.finish(answer)
        try:
            action = landing.prepare()
            meanwhile()
            outcome = action.run()
        except AnvilError as error:
            outcome = failure(str(error))
        outcome = settled(landing.conclude(outcome))
        return msgspec.structs.replace(outcome, text=outcome.labelled_text)


class Repository(Bench):
    def open(self, cwd=".", environ=(), **folders):
        self.places = AppDirs.find(os.environ)
        self.pool = Worktrees(self.places)
        super().open(cwd, environ, private=self.places.private, **folders)

    def lane(self):
        return Lane(self.pool.open(self.workspace, "session", self.source.token), self.source.token)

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
    made.pool.close()
