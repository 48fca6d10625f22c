"""A stored session on a real repository, whose model makes the calls that a test gives it."""

import os
import stat
import subprocess

import pytest

import anvil
from anvil.testing import Call, ScriptedModel


def sh(command):
    return Call("run_shell_command", command=command)


def write(path, content):
    return Call("write_file", file_path=path, content=content)


def tree(folder):
    """Every path but Git's own, with its kind, mode and content."""
    found = {}
    for top, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (os.path.join(top, name) for name in folders + files):
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (stat.filemode(mode), content)
    return found


class Desk:
    def __init__(self, repo, home):
        self.repo, self.snapshots = repo, home / "anvil/snapshots"
        self.model = ScriptedModel(self._reply)
        self.events, self.runtime, self.session = [], None, None
        self._steps, self._lane = (), ()

    def tell(self, event):
        self.events.append(event)

    def open(self, cwd=None, **options):
        """Starts Anvil, or starts it again on the same session."""
        self.close()
        options = {"permission_mode": "bypassPermissions", "no_bifrost": True, "store": True, **options}
        self.runtime = anvil.Runtime(model=self.model, **options)
        if self.session:
            self.session = self.runtime.load_session(self.session.id, cwd, sink=self)
        else:
            self.session = self.runtime.new_session(cwd or self.repo, sink=self)

    def close(self):
        if self.runtime:
            self.runtime.close()

    def do(self, *steps, lane=(), prompt="go"):
        """A step is a reply, or a function that the user runs while the model thinks."""
        if not self.session:
            self.open()
        self._steps, self._lane = iter(steps), lane
        return self.session.run(prompt, on_permission=lambda request: "allow")

    def user(self, command):
        done = subprocess.run(command, shell=True, cwd=self.repo, check=True, capture_output=True, text=True)
        return done.stdout

    def refusal(self, all=True):
        """An undo that must be refused, and must change nothing."""
        before = tree(self.repo)
        with pytest.raises(anvil.UndoError) as refused:
            self.session.undo(all=all)
        assert tree(self.repo) == before
        return refused.value

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, anvil.Notice)]

    def _reply(self, request):
        if request.agent:
            return "done" if request.turn else self._lane
        while callable(step := next(self._steps, "done")):
            step()
        return step


@pytest.fixture
def desk(repo, home):
    opened = Desk(repo, home)
    opened.user("echo one > a; echo two > b; mkdir d; echo three > d/c; git add .; git commit -qm first")
    yield opened
    opened.close()
