"""The private checkout of a ``repo`` job, and the patch that is taken from it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import anvil
from anvil.batch.sources import GIT_SECS
from anvil.changes.snapshots import Snapshotter, statuses
from anvil.changes.store import ChangeStore
from anvil.processes.runner import ProcessRunner
from anvil.workspace.git import Git
from anvil.workspace.removal import remove, remove_all_but_held

MAX_PATCH_BYTES = 64 * 1024 * 1024


class Checkout:
    """A repository in ``tree``, with notes beside it. It raises ``ToolError`` and ``OSError``."""

    def __init__(self, tree: Path, runner: ProcessRunner, token: anvil.CancelToken) -> None:
        self.tree = tree
        self._runner, self._token = runner, token
        self._start = tree.with_name(".start")  # The commit, and a snapshot after setup. Written last.
        self._store = ChangeStore(tree.with_name(".changes"), tree, runner.environ)
        self._snapshots = Snapshotter(self._store, tree, runner)
        self._changed: tuple[str, str, list[str]] = ("", "", [])  # The trees and the files of the last patch.
        self._index = tree.with_name(".index")

    @staticmethod
    def place(checkouts: Path, session: str, repo: str) -> Path:
        """It has the name of its repository, since some projects go by that."""
        name = re.sub(
            r"[^\w.-]", "_", re.sub(r"/?\.git$", "", repo.rstrip("/")).rpartition("/")[2], flags=re.A
        )
        return checkouts / session / (name.strip(".")[:100] or "repo")

    @property
    def is_ready(self) -> bool:
        return self._start.exists()

    def create(self, source: Path, commit: str, *, hide_later: bool) -> None:
        """``hide_later`` drops the refs that lead past the commit, where a benchmark's answer would be."""
        self._start.unlink(missing_ok=True)
        remove(self.tree)
        remove(self._store.folder)
        shutil.copytree(source, self.tree / ".git", copy_function=_link_or_copy)
        self.tree.with_name(".gitignore").write_text("*\n")  # The batch's folder may lie in a repository.
        git = self._git()
        git.run("checkout", "--quiet", "--force", "--detach", commit, "--")
        if hide_later:
            later = git.run("for-each-ref", f"--no-merged={commit}", "--format=delete %(refname)")
            git.run("update-ref", "--no-deref", "--stdin", stdin=later)
            remove(self.tree / ".git/logs")

    def mark_ready(self, commit: str) -> None:
        self._start.write_text(f"{commit} {self._snapshot(commit)} {self._work_in_submodules(commit)}")

    def patch(self) -> bytes:
        """Return what the session changed, against the commit. A file that only setup changed is left out."""
        commit, start, in_submodules = self._start.read_text().split()
        if self._work_in_submodules(commit) != in_submodules:
            raise anvil.ToolError("it cannot hold what was changed inside a submodule")
        end = self._snapshot(commit)
        submodules = tuple(f"{os.fsdecode(name)}/" for name in self._submodules(commit))
        names = [name for name in self._store.differing(start, end) if not f"{name}/".startswith(submodules)]
        self._changed = start, end, names
        if not names:
            return b""
        # The repository's own Git takes the files, so that the patch has the line ends that it would commit.
        git, there = self._git(self._index), {name for name, _ in statuses(self.tree, names, self._token)}
        self._index.with_name(".index.lock").unlink(missing_ok=True)  # A kill may have left one.
        git.run("read-tree", commit)
        for option, some in ("--force-remove", set(names) - there), ("--add", there):
            git.run(
                "update-index",
                option,
                "--replace",
                "-z",
                "--stdin",
                stdin=b"".join(os.fsencode(f"{name}\0") for name in some),
            )
        patch = bytearray()

        def keep(chunk: bytes) -> None:
            patch.extend(chunk)
            if len(patch) > MAX_PATCH_BYTES:
                raise anvil.ToolError(f"it is over the limit of {MAX_PATCH_BYTES >> 20} MiB")

        git.run("diff-index", "--cached", "--patch", "--binary", "--no-renames", commit, sink=keep)
        return bytes(patch)

    def files_that_gain(self, secrets: Sequence[bytes]) -> list[str]:
        """Name the files in which the last patch leaves one of these secrets more often than it was."""
        start, end, names = self._changed
        sides = (
            zip(names, self._store.read(start, names), self._store.read(end, names), strict=True)
            if secrets
            else ()
        )
        return [
            name
            for name, old, new in sides
            if new and any(new.data.count(each) > (old.data.count(each) if old else 0) for each in secrets)
        ]

    def discard(self) -> None:
        self._start.unlink(missing_ok=True)
        remove_all_but_held(self.tree.parent)

    def _snapshot(self, commit: str) -> str:
        """The store borrows the checkout's objects, so it holds only what differs from those."""
        self._store.create(self.tree / ".git/objects", "sha256" if len(commit) == 64 else "sha1")
        return self._snapshots.take(self._token).tree

    def _submodules(self, commit: str) -> list[bytes]:
        listed = (
            self._git().run("ls-tree", "-r", "-z", commit) if (self.tree / ".gitmodules").exists() else b""
        )
        return re.findall(rb"(?<![^\0])160000 [^\t]+\t([^\0]+)", listed)

    def _work_in_submodules(self, commit: str) -> str:
        """A digest of what they hold that exists nowhere else. To fetch one is no work."""
        digest = hashlib.sha256()
        for name in self._submodules(commit):
            folder = self.tree / os.fsdecode(name)
            if (folder / ".git").exists():
                git = Git(folder, self._runner, self._token, timeout=GIT_SECS)
                git.run("diff", "--binary", "HEAD", "--", sink=digest.update)
                git.run("ls-files", "--others", "--exclude-standard", sink=digest.update)
                git.run("rev-list", "HEAD", "--not", "--remotes", "--tags", "--", sink=digest.update)
            else:
                digest.update(b"".join(map(os.fsencode, sorted(p.name for p in folder.rglob("*")))))
        return digest.hexdigest()

    def _git(self, index: Path | None = None) -> Git:
        env = {"GIT_DIR": str(self.tree / ".git"), "GIT_WORK_TREE": str(self.tree)}
        env |= {"GIT_INDEX_FILE": str(index)} if index else {}
        return Git(self.tree, self._runner, self._token, env, timeout=GIT_SECS)


def _link_or_copy(source: str, target: str) -> None:
    """Git never changes an object's file, so checkouts can share those."""
    if Path(source).parent.parent.name == "objects" and Path(source).parent.name != "info":
        os.link(source, target)
    else:
        shutil.copy(source, target)
