"""The private checkout of a ``repo`` job, and the patch that is taken from it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

import anvil
from anvil.batch.git import (
    GIT_SECS,
    LargeFiles,
    copy_repository,
    link_objects,
    object_format,
    project_name,
    submodules_of,
)
from anvil.batch.messages import Change, Repair, Submodule
from anvil.changes.apply import write_edits
from anvil.changes.snapshots import Snapshotter
from anvil.changes.stamps import statuses
from anvil.changes.store import ChangeStore, Edit
from anvil.processes.runner import ProcessRunner
from anvil.workspace.atomic_write import Content
from anvil.workspace.git import Git, nul_ended
from anvil.workspace.removal import remove, remove_all_but_held

MAX_PATCH_BYTES = 64 * 1024 * 1024


class _Notes(msgspec.Struct):
    """What is kept beside a checkout. ``start``, ``work`` and ``seen`` are snapshots."""

    commit: str
    start: str
    in_submodules: str
    attempt: str | None = None  # A name that no other checkout of the job has.
    repair: int = 0
    work: str | None = None  # The files at the last check, without what any check wrote.
    seen: str | None = None  # The files after the last check. It is None while that runs.


class Checkout:
    """A repository in ``tree``, with notes beside it. It raises ``ToolError`` and ``OSError``.

    Nothing cancels its work, so a job that timed out still gives its patch.
    """

    def __init__(self, tree: Path, environ: Mapping[str, str]) -> None:
        self.tree = tree
        self._runner, self._token = ProcessRunner(environ), anvil.CancelToken()
        self._start = tree.with_name(".start")  # The notes. They are written last.
        self._store = ChangeStore(tree.with_name(".changes"), tree, environ)
        self._snapshots = Snapshotter(self._store, tree, self._runner)

    @staticmethod
    def place(checkouts: Path, session: str, repo: str) -> Path:
        """Return a job's folder. It has the name of its repository, since some projects go by that."""
        name = re.sub(r"[^\w.-]", "_", project_name(repo), flags=re.A)
        return checkouts / session / (name.strip(".")[:100] or "repo")

    def is_ready(self, repair: Repair | None) -> bool:
        """Tell whether it is set up for this repair, or else for the job's first prompt."""
        return self._start.exists() and self.notes.repair == (repair.number if repair else 0)

    def create(self, source: Path, commit: str, *, hide_later: bool, more: Path | None = None) -> None:
        """Check out a commit, whose objects are in ``source`` and ``more``.

        ``hide_later`` drops the refs that lead past the commit, where a benchmark's answer would be.
        """
        self._start.unlink(missing_ok=True)
        remove(self.tree)
        remove(self._store.folder)
        copy_repository(source, self.tree / ".git")
        if more:
            link_objects(more, self.tree / ".git")
            LargeFiles(more).link_into(self.tree / ".git")
        self.tree.with_name(".gitignore").write_text("*\n")  # The batch's folder may lie in a repository.
        git = self._git()
        git.run("checkout", "--quiet", "--force", "--detach", commit, "--")
        if hide_later:
            later = git.run("for-each-ref", f"--no-merged={commit}", "--format=delete %(refname)")
            git.run("update-ref", "--no-deref", "--stdin", stdin=later)
            remove(self.tree / ".git/logs")

    def fill(self, submodules: Sequence[Submodule], source: Callable[[str], Path]) -> None:
        for each in submodules:
            if (folder := self.tree / each.path).is_dir() and folder.resolve() == folder:
                copy_repository(source(each.source), folder / ".git")
                self._git(folder).run("checkout", "--quiet", "--force", "--detach", each.commit, "--")
                self._git().run("config", "submodule.active", ".")

    def mark_ready(self, commit: str, repair: Repair | None = None) -> None:
        """Take the files as they are now for the start, and then write a repair's draft over them."""
        start, in_submodules = self._snapshot(commit), self._work_in_submodules(commit)
        if repair and (names := self._store.differing(commit, repair.draft)):
            options = ("--staged", "--worktree", "--pathspec-from-file=-", "--pathspec-file-nul")
            literally = {"GIT_LITERAL_PATHSPECS": "1"}
            self._git().run("restore", "-s", repair.draft, *options, stdin=nul_ended(names), env=literally)
        self._save(_Notes(commit, start, in_submodules, uuid.uuid4().hex, repair.number if repair else 0))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Keep what is written meanwhile out of the patch. The files stay, so the model can read a log."""
        notes = self.notes
        notes.work, notes.seen = self._work(notes, self._snapshot(notes.commit)), None
        self._save(notes)
        try:
            yield
        finally:
            self.end_check()

    def end_check(self) -> None:
        """Note the end of a check, if one has begun. After a kill, call it before the session goes on."""
        if (notes := self.notes).work and not notes.seen:
            notes.seen = self._snapshot(notes.commit)
            self._save(notes)

    def patch(self, secrets: Sequence[bytes] = ()) -> tuple[bytes, Change]:
        """Return what the session changed, against the commit, without what only setup or a check wrote.

        A change that adds one of the ``secrets`` is refused: a patch reaches the database and the report.
        """
        notes = self.notes
        commit, start = notes.commit, notes.start
        if self._work_in_submodules(commit) != notes.in_submodules:
            raise anvil.ToolError("it cannot hold what was changed inside a submodule")
        end = self._work(notes, now := self._snapshot(commit))
        submodules = tuple(f"{name}/" for name in self._submodules(commit))
        names = [name for name in self._store.differing(start, end) if not f"{name}/".startswith(submodules)]
        caches = [name for name in names if "/__pycache__/" in f"/{name}"]
        were_there = self._store.read(start, caches)
        new_caches = {name for name, old in zip(caches, were_there, strict=True) if not old}
        if not (names := [name for name in names if name not in new_caches]):
            return b"", Change(commit, [], 0, 0)
        end = self._with_large_files(commit, end, names)
        if end != now:
            write_edits(self.tree, self.tree, self._store.diff(now, end))
        patch, change = self._diff(commit, names)
        if secrets:
            sides = zip(names, self._store.read(start, names), self._store.read(end, names), strict=True)
            if leaks := [name for name, old, new in sides if _gains(secrets, old, new)]:
                raise anvil.ToolError(f"Its change adds a secret to {', '.join(leaks[:10])}.")
        return patch, change

    def discard(self) -> None:
        self._start.unlink(missing_ok=True)
        remove_all_but_held(self.tree.parent)

    def _diff(self, commit: str, names: Sequence[str]) -> tuple[bytes, Change]:
        """Have the checkout's own Git take the files, so the patch has the line ends it would commit."""
        git = self._git(GIT_INDEX_FILE=str(self.tree.with_name(".index")))
        there = {name for name, _ in statuses(self.tree, names, self._token)}
        self.tree.with_name(".index.lock").unlink(missing_ok=True)  # A kill may have left one.
        git.run("read-tree", commit)
        for option, some in ("--force-remove", set(names) - there), ("--add", there):
            git.run("update-index", option, "--replace", "-z", "--stdin", stdin=nul_ended(some))
        patch = bytearray()

        def keep(chunk: bytes) -> None:
            patch.extend(chunk)
            if len(patch) > MAX_PATCH_BYTES:
                raise anvil.ToolError(f"it is over the limit of {MAX_PATCH_BYTES >> 20} MiB")

        git.run("diff-index", "--cached", "--patch", "--binary", "--no-renames", commit, sink=keep)
        counted = git.run("diff-index", "--cached", "--numstat", "-z", "--no-renames", commit)
        rows = [row.split("\t", 2) for row in counted.decode(errors="replace").split("\0")[:-1]]
        added, removed = (sum(int(row[side]) for row in rows if row[side] != "-") for side in (0, 1))
        return bytes(patch), Change(commit, [row[2] for row in rows], added, removed)

    @property
    def notes(self) -> _Notes:
        if (text := self._start.read_text()).startswith("{"):
            return msgspec.json.decode(text, type=_Notes)
        commit, start, in_submodules = text.split()  # As 0.1 wrote them.
        return _Notes(commit, start, in_submodules)

    def _save(self, notes: _Notes) -> None:
        (draft := self._start.with_name(".start.tmp")).write_bytes(msgspec.json.encode(notes))
        draft.replace(self._start)

    def _work(self, notes: _Notes, now: str) -> str:
        """Return the snapshot ``now`` as it would be if no check had written anything."""
        if notes.work is None or notes.work == notes.seen:
            return now
        since = self._store.diff(notes.seen, now) if notes.seen else []
        return self._store.with_edits(notes.work, since, self._token)

    def _with_large_files(self, commit: str, end: str, names: Sequence[str]) -> str:
        """Return ``end`` with content in place of new pointers, since only this checkout may have it."""
        large_files = LargeFiles(self.tree / ".git")
        if not large_files.names():
            return end
        sides = self._store.read(commit, names), self._store.read(end, names)
        edits = map(Edit, map(self.tree.joinpath, names), *sides)
        filled = [whole for edit in edits if (whole := large_files.with_content(edit)) is not edit]
        return self._store.with_edits(end, filled, self._token) if filled else end

    def _snapshot(self, commit: str) -> str:
        """Take one into a store that borrows the checkout's objects, and so holds only what differs."""
        self._store.create(self.tree / ".git/objects", object_format(commit))
        return self._snapshots.take(self._token).tree

    def _submodules(self, commit: str) -> list[str]:
        return list(submodules_of(self._git(), commit)) if (self.tree / ".gitmodules").exists() else []

    def _work_in_submodules(self, commit: str) -> str:
        """Return a digest of what the submodules hold that exists nowhere else. To fetch one is no work."""
        digest = hashlib.sha256()
        for name in self._submodules(commit):
            folder = self.tree / name
            if (folder / ".git").exists():
                git = Git(folder, self._runner, self._token, timeout=GIT_SECS)
                git.run("diff", "--binary", "HEAD", "--", sink=digest.update)
                git.run("ls-files", "--others", "--exclude-standard", sink=digest.update)
                git.run("rev-list", "HEAD", "--not", "--remotes", "--tags", "--", sink=digest.update)
                if (folder / ".git").is_dir():  # Anvil filled it, so a move to any other commit is work too.
                    git.run("rev-parse", "HEAD", sink=digest.update)
            else:
                digest.update(b"".join(map(os.fsencode, sorted(p.name for p in folder.rglob("*")))))
        return digest.hexdigest()

    def _git(self, submodule: Path | None = None, **env: str) -> Git:
        top = submodule or self.tree
        env |= {"GIT_DIR": str(top / ".git"), "GIT_WORK_TREE": str(top)}
        return Git(top, self._runner, self._token, env, timeout=GIT_SECS)


def _gains(secrets: Sequence[bytes], old: Content | None, new: Content | None) -> bool:
    before, after = (side.data if side else b"" for side in (old, new))
    return any(after.count(secret) > before.count(secret) for secret in secrets)
