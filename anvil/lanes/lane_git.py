"""A lane's own Git: a ``.git`` that shows the user's history, and a bundle of the commits that it adds."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.processes.runner import shell_argv
from anvil.sandbox.sandbox import Sandbox
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

TIMEOUT_SECS = 20
MAX_BUNDLE_BYTES = 256 << 20
COMMON = "common"  # Where a linked worktree with reftable finds the repository's shared refs.

# A copied file has another inode and ctime. Were those compared, Git would read every file again, and find
# changes wherever a filter had been at work.
_CONFIG = b"\n[core]\nbare = false\ncheckStat = minimal\ntrustctime = false\n"
_NOT_LINKED = {"HEAD", "index", "config", "commondir", "gitdir"}

_LIST = "git rev-list --ignore-missing --all --reflog --parents --stdin"
_BUNDLE = (  # In a subfolder, Git would take - for the name of a file.
    "file=$(mktemp) && git -c pack.compression=1 -c pack.window=0 "
    'bundle create -q "$file" --ignore-missing --stdin && cat "$file"'
)


class GitFolders(Value, frozen=True):
    """Where a repository is kept. The two differ in a linked worktree."""

    own: Path
    common: Path

    @classmethod
    def of(cls, git: Git) -> GitFolders:
        return cls(git.folder("--git-dir"), git.folder("--git-common-dir"))

    @property
    def has_own_refs(self) -> bool:
        """Whether its HEAD is in a table of its own, which cannot be folded into the shared one."""
        return self.own != self.common and (self.own / "reftable").is_dir()

    def mirror(self, target: Path) -> None:
        """Make a ``.git`` for Anvil's own commands. Those only read, so symlinks are enough."""
        target.mkdir()
        self.copy_state(target, shared := target / COMMON if self.has_own_refs else target)
        places = {target / entry.name: entry for entry in self.own.iterdir()}
        for link, entry in (places | {shared / entry.name: entry for entry in self.common.iterdir()}).items():
            if entry.name not in _NOT_LINKED and not link.exists():
                link.symlink_to(entry)

    def copy_state(self, target: Path, shared: Path, more: bytes = b"") -> None:
        """Copy what tells one working tree from another. ``more`` is added to the config's core section."""
        shared.mkdir(exist_ok=True)
        for file in self.own / "HEAD", self.own / "index", *self.own.glob("sharedindex.*"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(file, target)
        config = self.common / "config"
        (shared / "config").write_bytes((config.read_bytes() if config.exists() else b"") + _CONFIG + more)
        if self.has_own_refs:
            (target / COMMON).mkdir(exist_ok=True)
            (target / "commondir").write_text(f"{COMMON}\n")

    def borrow(self, target: Path, objects: Path) -> None:
        """Make a ``.git`` with copies of the refs, which reads the user's objects from another folder."""
        self.copy_state(
            target, shared := target / COMMON if self.has_own_refs else target, b"worktree = ..\n"
        )
        for name in ("refs", "packed-refs", "reftable", "logs", "info", "shallow"):
            for copy, source in {
                shared: self.common,
                **({target: self.own} if self.has_own_refs else {}),
            }.items():
                if (source / name).is_dir():
                    shutil.copytree(source / name, copy / name, symlinks=True)
                elif (source / name).exists():
                    shutil.copy2(source / name, copy)
        (shared / "objects/info").mkdir(parents=True)
        (shared / "objects/info/alternates").write_text(f"{objects}\n")


class LaneCommits:
    """Those in the repository at ``top``. Its methods raise ``ToolError``.

    The lane could write its ``.git``, so the Git that reads it runs in its sandbox, in the folder ``twin``.
    """

    def __init__(self, origin: Workspace, top: Path, sandbox: Sandbox, twin: Path) -> None:
        self._origin, self._sandbox, self._twin = origin, sandbox, twin
        self._token = CancelToken()  # A cancel must not lose them.
        users = Git(top, origin.runner, self._token).run("rev-list", "--all", "--reflog", "--no-walk")
        self._not_the_users = [f"^{commit}" for commit in users.decode().split()]

    def tips(self, *others: str) -> list[str]:
        """List the last commit of each line of work. ``^HEAD`` leaves out what is checked out."""
        rows = [
            row.split() for row in self._run(_LIST, [*others, *self._not_the_users]).decode().splitlines()
        ]
        parents = {parent for row in rows for parent in row[1:]}
        return [row[0] for row in rows if row[0] not in parents]

    def bundle(self, tips: list[str]) -> bytes:
        """Make a bundle with a branch for each tip, and all that the user's repository lacks."""
        branches = {f"refs/heads/lane-{tip[:12]}": tip for tip in tips}
        self._run("git update-ref --stdin", (f"update {name} {tip}" for name, tip in branches.items()))
        return self._run(_BUNDLE, [*branches, *self._not_the_users])

    def _run(self, command: str, lines: Iterable[str]) -> bytes:
        with self._sandbox.command(self._token) as confined:
            done = self._origin.runner.run(
                shell_argv(command, self._origin.environ),
                cwd=self._twin,
                token=self._token,
                timeout=TIMEOUT_SECS,
                stdin="".join(f"{line}\n" for line in lines).encode(),
                keep=MAX_BUNDLE_BYTES,
                start=confined.start,
            )
        if done.code != 0 or done.size > MAX_BUNDLE_BYTES:
            raise ToolError(done.last_error_line or "they are too many or too large")
        return done.stdout
