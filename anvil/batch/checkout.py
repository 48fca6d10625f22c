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
from anvil.processes.runner import ProcessRunner
from anvil.workspace.git import Git
from anvil.workspace.removal import remove, remove_all_but_held

MAX_PATCH_BYTES = 64 * 1024 * 1024


class Checkout:
    """A repository in ``tree``, with notes beside it. It raises ``ToolError`` and ``OSError``."""

    def __init__(self, tree: Path, runner: ProcessRunner, token: anvil.CancelToken) -> None:
        self.tree = tree
        self._runner, self._token = runner, token
        self._start = tree.with_name(".start")  # The commit, and what setup left. Written last.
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
        shutil.copytree(source, self.tree / ".git", copy_function=_link_or_copy)
        self.tree.with_name(".gitignore").write_text("*\n")  # The batch's folder may lie in a repository.
        git = self._git()
        git.run("checkout", "--quiet", "--force", "--detach", commit, "--")
        if hide_later:
            later = git.run("for-each-ref", f"--no-merged={commit}", "--format=delete %(refname)")
            git.run("update-ref", "--no-deref", "--stdin", stdin=later)
            remove(self.tree / ".git/logs")

    def mark_ready(self, commit: str, *, was_set_up: bool) -> None:
        start = self._snapshot(self._git(self._index), commit) if was_set_up else commit
        self._start.write_text(f"{commit} {start} {self._work_in_submodules(commit)}")

    def patch(self) -> bytes:
        """The files that the session changed, against the commit. One that only setup changed is left out."""
        commit, start, in_submodules = self._start.read_text().split()
        if self._work_in_submodules(commit) != in_submodules:
            raise anvil.ToolError("it cannot hold what was changed inside a submodule")
        git = self._git(self._index)
        end = self._snapshot(git, commit)
        if start != commit:
            changes = git.run("diff-tree", "-r", "-z", "--no-renames", start, end)
            entries = re.findall(rb":\d+ (\d+) \w+ (\w+) \w\0([^\0]+)\0", changes)
            git.run("read-tree", commit)
            git.run("update-index", "-z", "--index-info", stdin=b"".join(b"%b %b\t%b\0" % e for e in entries))
            end = git.run("write-tree").decode().strip()
        patch = bytearray()

        def keep(chunk: bytes) -> None:
            patch.extend(chunk)
            if len(patch) > MAX_PATCH_BYTES:
                raise anvil.ToolError(f"it is over the limit of {MAX_PATCH_BYTES >> 20} MiB")

        git.run("diff-tree", "-r", "--patch", "--binary", "--no-renames", commit, end, sink=keep)
        self._last_patch = commit, end
        return bytes(patch)

    def files_that_gain(self, secrets: Sequence[bytes]) -> list[str]:
        """Name the files in which the last patch leaves one of these secrets more often than it was."""
        git, names = self._git(), set[bytes]()
        for secret in secrets:
            search = (
                "diff-tree",
                "-r",
                "-z",
                "--name-only",
                "--no-renames",
                "--text",
                f"-S{os.fsdecode(secret)}",
            )
            names.update(git.run(*search, *self._last_patch).split(b"\0")[:-1])
        return sorted(map(os.fsdecode, names))

    def discard(self) -> None:
        self._start.unlink(missing_ok=True)
        remove_all_but_held(self.tree.parent)

    def _snapshot(self, git: Git, commit: str) -> str:
        """The tree of all that is not ignored. It has an index of its own, as a kill may have left a lock."""
        self._index.with_name(".index.lock").unlink(missing_ok=True)
        shutil.copy2(self.tree / ".git/index", self._index)
        self._distrust_index(git)
        # Of a repository inside this one, Git adds no file, unless it believes that it has one from there.
        entered = set[bytes]()
        while nested := _nested_repositories(git) - entered:
            entered |= nested
            decoys = (b"100644 %b\t%b.anvil-decoy\0" % (commit.encode(), folder) for folder in nested)
            git.run("update-index", "-z", "--index-info", stdin=b"".join(decoys))
        git.run("add", "--all")
        return git.run("write-tree").decode().strip()

    def _distrust_index(self, git: Git) -> None:
        """Git does not look at a file marked assume-unchanged or skip-worktree. A new entry has no mark."""
        listed = git.run("ls-files", "-z", "-v", "--stage")
        marked = re.findall(rb"(?<![^\0])([a-zS]) ([^\t]+\t([^\0]+)\0)", listed)
        entries = [
            entry
            for mark, entry, name in marked
            if mark not in b"sS" or os.path.lexists(self.tree / os.fsdecode(name))  # Sparse is not deleted.
        ]
        if entries:
            git.run("update-index", "-z", "--index-info", stdin=b"".join(entries))

    def _work_in_submodules(self, commit: str) -> str:
        """A digest of what they hold that exists nowhere else. To fetch one is no work."""
        digest = hashlib.sha256()
        has_any = (self.tree / ".gitmodules").exists()
        listed = self._git().run("ls-tree", "-r", "-z", commit) if has_any else b""
        for name in re.findall(rb"(?<![^\0])160000 [^\t]+\t([^\0]+)", listed):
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


def _nested_repositories(git: Git) -> set[bytes]:
    untracked = git.run("ls-files", "-z", "--others", "--exclude-standard").split(b"\0")
    return {name for name in untracked if name.endswith(b"/")}


def _link_or_copy(source: str, target: str) -> None:
    """Git never changes an object's file, so checkouts can share those."""
    if Path(source).parent.parent.name == "objects" and Path(source).parent.name != "info":
        os.link(source, target)
    else:
        shutil.copy(source, target)
