"""The store of changes: a private Git repository that holds snapshots as trees, and changes as commits.

Content goes in and out through pipes, and never through an index or a work tree. So no attribute, filter or
setting can alter a byte, and the user's own repository is never written.

A change is a commit that holds only the changed files, on a parent that holds their earlier versions. It
needs no snapshot to stay whole, so pruning keeps little more than the changes that have not landed.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.processes.runner import ProcessRunner
from anvil.workspace.atomic_write import Content
from anvil.workspace.git import NO_SETTINGS, Git
from anvil.workspace.removal import remove

TIMEOUT_SECS = 600
# Content is sent to Git in batches. Each costs a process and is held in memory, so they start small and grow.
FIRST_BATCH_BYTES = 3 << 20
MAX_BATCH_BYTES = 16 << 20

_LINK = b"120000"
_BRANCH = b"refs/anvil/work"
_CONFIG = "[core]\nrepositoryformatversion = 1\nbare = true\ncompression = 0\nfsync = none\n"


class Edit(Value, frozen=True):
    """What a change does at one absolute ``path``. None stands for no file."""

    path: Path
    old: Content | None
    new: Content | None

    @property
    def reversed(self) -> Edit:
        return Edit(self.path, self.new, self.old)


class ChangeStore:
    """The store in ``folder``, for the files below ``root``. Any thread may use it.

    Names are relative to ``root``. Methods raise ``OSError`` and ``ToolError``, and no cancel stops one that
    keeps or reads a change.
    """

    def __init__(self, folder: Path, root: Path, environ: Mapping[str, str]) -> None:
        self.folder, self.root = folder, root
        self._runner = ProcessRunner({"PATH": environ.get("PATH", os.defpath)})  # So no config is read.

    def create(self, borrowing: Path | None = None, object_format: str = "sha1") -> None:
        """Make the repository if it is missing. It can also read the objects in the folder ``borrowing``."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        for name in "", "objects/info", "refs/changes":
            (self.folder / name).mkdir(0o700, parents=True, exist_ok=True)
        if borrowing:
            (self.folder / "objects/info/alternates").write_bytes(os.fsencode(borrowing))
        (self.folder / "config").write_text(f"{_CONFIG}[extensions]\nobjectFormat = {object_format}\n")
        (self.folder / "HEAD").write_text("ref: refs/heads/none\n")

    def tree(
        self, base: str | None, files: Iterable[tuple[str, Content | Path | None]], token: CancelToken
    ) -> str:
        """Return the tree ``base`` with these files changed. A path stands for a large file's content.

        Deletions must come first, since a file and a folder may be changing places.
        """
        commands = (
            self._store_large(name, content, token) if isinstance(content, Path) else _command(name, content)
            for name, content in files
        )
        limit = FIRST_BATCH_BYTES
        while True:
            batch = io.BytesIO()  # Unlike a bytearray, it becomes bytes without being copied.
            empty = batch.write(_commit(b"") + (b'M 040000 %b ""\n' % base.encode() if base else b""))
            for command in commands:
                batch.write(command)
                if batch.tell() > limit:
                    break
            if base and batch.tell() == empty:
                return base
            batch.write(b'ls ""\n')
            base = self._import(batch, token).split()[2]
            limit = min(limit * 5 // 4, MAX_BATCH_BYTES)

    def with_edits(self, base: str, edits: Sequence[Edit], token: CancelToken) -> str:
        ordered = sorted(edits, key=lambda edit: edit.new is not None)
        return self.tree(base, ((self.name_of(edit.path), edit.new) for edit in ordered), token)

    def read(self, tree: str, names: Sequence[str]) -> list[Content | None]:
        """Return what a tree holds at each name. Of a mode, Git knows only whether it is executable."""
        if not names:
            return []
        asked = b"".join(b"ls %b %b\n" % (tree.encode(), _quoted(name)) for name in names)
        rows = [row.split(None, 3) for row in self._run("fast-import", "--quiet", stdin=asked).splitlines()]
        wanted = b"".join(row[2] + b"\n" for row in rows if row[1] == b"blob")
        blobs = io.BytesIO(self._run("cat-file", "--batch", stdin=wanted) if wanted else b"")

        def content(mode: bytes) -> Content:
            data = blobs.read(int(blobs.readline().split()[2]))
            blobs.read(1)
            return Content(data, is_link=True) if mode == _LINK else Content(data, int(mode[3:], 8))

        return [content(row[0]) if row[1] == b"blob" else None for row in rows]

    def differing(self, old: str, new: str) -> list[str]:
        return os.fsdecode(self._run("diff-tree", "-r", "-z", "--name-only", old, new)).split("\0")[:-1]

    def diff(self, old: str, new: str) -> list[Edit]:
        names = self.differing(old, new)
        return list(map(Edit, map(self.root.joinpath, names), self.read(old, names), self.read(new, names)))

    def save(self, edits: Sequence[Edit]) -> str:
        """Keep a change until it is released, and return its commit. The message has the exact modes."""
        named = {self.name_of(edit.path): edit for edit in edits}
        modes = {name: [side and side.mode for side in (edit.old, edit.new)] for name, edit in named.items()}
        stream = io.BytesIO()
        stream.write(_commit(os.urandom(8).hex().encode()))  # So two lanes never share a commit.
        stream.writelines(_command(name, edit.old) for name, edit in named.items() if edit.old)
        stream.write(_commit(json.dumps(modes).encode()) + b"deleteall\n")
        stream.writelines(_command(name, edit.new) for name, edit in named.items() if edit.new)
        stream.write(b"\nget-mark :1")
        commit = self._import(stream)
        (self.folder / "refs/changes" / commit).write_text(f"{commit}\n")
        return commit

    def load(self, commit: str) -> list[Edit]:
        header, _, message = self._run("cat-file", "commit", commit).decode().partition("\n\n")
        parent, modes = header.split()[3], json.loads(message)
        olds, news = self.read(parent, list(modes)), self.read(commit, list(modes))
        return [
            Edit(self.root / name, old and replace(old, mode=old_mode), new and replace(new, mode=new_mode))
            for (name, (old_mode, new_mode)), old, new in zip(modes.items(), olds, news, strict=True)
        ]

    def patch(self, commit: str) -> bytes:
        """Return a change in the form that ``git apply`` takes."""
        return self._run("diff-tree", "-r", "--patch", "--binary", "--no-renames", f"{commit}^", commit)

    def release(self, commit: str) -> None:
        (self.folder / "refs/changes" / commit).unlink(missing_ok=True)

    def prune(self) -> None:
        """Drop every snapshot and released change. Nobody else may be using the store."""
        if any((self.folder / "refs/changes").glob("*")):
            self._run("repack", "-a", "-d", "-n", "-q")
            self._run("prune")
        else:
            remove(self.folder)

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def _store_large(self, name: str, file: Path, token: CancelToken) -> bytes:
        """Have Git read a file itself, and return the command that puts it in a tree."""
        blob = self._run("hash-object", "-w", "--no-filters", "--", str(file), token=token).strip()
        return b"M %b %b %b\n" % (_git_mode(Content(b"", file.stat().st_mode)), blob, _quoted(name))

    def _import(self, stream: io.BytesIO, token: CancelToken | None = None) -> str:
        """Run commands of ``fast-import``, leave no branch behind, and return what they print."""
        stream.write(b"\nreset %b\n" % _BRANCH)
        printed = self._run("fast-import", "--quiet", "--depth=0", stdin=stream.getvalue(), token=token)
        return printed.decode().strip()

    def _run(self, *arguments: str, stdin: bytes = b"", token: CancelToken | None = None) -> bytes:
        env = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": str(self.folder), **NO_SETTINGS}
        token = token or CancelToken()
        git = Git(self.folder, self._runner, token, env, timeout=TIMEOUT_SECS, may_filter=False)
        return git.run(*arguments, stdin=stdin)


def _commit(message: bytes) -> bytes:
    return b"commit %b\nmark :1\ncommitter Anvil <> 0 +0000\ndata %d\n%b\n" % (_BRANCH, len(message), message)


def _command(name: str, content: Content | None) -> bytes:
    if content is None:
        return b"D %b\n" % _quoted(name)
    data = content.data
    return b"M %b inline %b\ndata %d\n%b\n" % (_git_mode(content), _quoted(name), len(data), data)


def _git_mode(content: Content) -> bytes:
    if content.is_link:
        return _LINK
    return b"100755" if (content.mode or 0) & 0o100 else b"100644"


def _quoted(name: str) -> bytes:
    return b'"%b"' % os.fsencode(name).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
