"""What is saved of a lane's work before it lands: its commit in the store, its patch, and its own commits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.store import Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.results import listed
from anvil.core.values import ChangeReport
from anvil.engine.lane_life import State
from anvil.file_names import escape, unescape
from anvil.lanes.confined_copies import ConfinedCopy
from anvil.lanes.copies import LaneCopy
from anvil.lanes.session_changes import SessionChanges
from anvil.processes.runner import shell_argv
from anvil.sandbox.sandbox import Sandbox
from anvil.workspace.git import Git
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

GIT_SECS = 20
MAX_BUNDLE_BYTES = 256 << 20

_LIST = "git rev-list --ignore-missing --all --reflog --parents --stdin"
_BUNDLE = (  # In a subfolder, Git would take - for the name of a file.
    "file=$(mktemp) && git -c pack.compression=1 -c pack.window=0 "
    'bundle create -q "$file" --ignore-missing --stdin && cat "$file"'
)


class KeptChange:
    """Makes one lane's change safe, and gives up the lane's copy only once it is."""

    def __init__(self, changes: SessionChanges, copy: LaneCopy) -> None:
        self.commit = self.as_merged = ""
        self.report: ChangeReport | None = None
        self._changes, self._copy, self._origin = changes, copy, changes.workspace
        self._kept_folder: Path | None = None  # Where the copy is, once it stands in for a commit or a patch.
        self._bundles: list[str] = []
        self._left_commits_in: list[Path] = []
        self._aside: dict[Path, tuple[Edit, str | None]] = {}  # What could not be merged, and its patch.

    @property
    def has_the_copy(self) -> bool:
        return self._kept_folder is not None

    @property
    def copy_note(self) -> str:
        if self._kept_folder is None:
            return ""
        cwd = self._kept_folder / self._origin.cwd.relative_to(self._origin.root)
        return f" Its whole copy is kept at {escape(cwd)}"

    def save(self, edits: Sequence[Edit], *, has_failed: bool = False) -> str:
        """Store a change in place of the last one. Returns a note on earlier work that it lacks.

        A lane that ``has_failed`` did not choose to leave that out, so it stays part of the change.
        """
        store, show, earlier, commit = self._changes.store, self._origin.show, self.report, self.commit
        deleted = [show(edit.path) for edit in edits if edit.path in self._aside and edit.new is None]
        if has_failed:
            taken = {place for edit in edits for place in (edit.path, *edit.path.parents)}
            made = {edit.path for edit in edits}
            aside = (edit for path, (edit, _) in self._aside.items() if path not in taken)
            edits = [*edits, *(edit for edit in aside if made.isdisjoint(edit.path.parents))]
        if not edits:
            return f" It gave up its earlier change, which is kept at {earlier.patch}" if earlier else ""
        self.report = ChangeReport("kept", tuple(show(edit.path) for edit in edits))
        self.commit = store.save(edits)
        try:
            self.report = replace(self.report, patch=self._write("patch", store.patch(self.commit)))
        except (OSError, ToolError):
            self.keep_the_copy()
            return ""
        changed = {edit.path for edit in edits}
        self._aside = {path: each for path, each in self._aside.items() if path not in changed}
        if commit:
            store.release(commit)
        if earlier and earlier.patch and all(patch != earlier.patch for _, patch in self._aside.values()):
            remove(Path(unescape(earlier.patch)))
        note = ""
        for path, (_, patch) in self._aside.items():
            note += f" It left out its earlier change to {show(path)}"
            note += f", which is in {patch} ." if patch else "."
        if names := listed(deleted, 10):
            note += f" It deleted or moved {names} after another change there. See that this was not lost."
        return note

    def save_unfinished(self, edits: Sequence[Edit]) -> str:
        """Keep a repair that still has conflict markers apart from the change, and return a note on it."""
        store = self._changes.store
        patch = self._write("unfinished", store.patch(commit := store.save(edits)))
        store.release(commit)
        return f" Its unfinished repair, which has conflict markers, is the patch {patch} ."

    def set_aside(self, edits: Sequence[Edit]) -> None:
        """Note the edits that a copy was not given for a repair, so that none is dropped without a word."""
        self._aside |= {edit.path: (edit, self.report.patch if self.report else None) for edit in edits}

    def save_as_merged(self, edits: Sequence[Edit]) -> str:
        """Store the edits that are about to land, so that they can be taken back after a kill."""
        self._release_as_merged()
        self.as_merged = self._changes.store.save(edits)
        return self.as_merged

    def save_commits(self) -> str:
        """Bundle the commits and stashes that the lane has made. Returns what to say of them."""
        if not isinstance(self._copy, ConfinedCopy):
            return ""
        said, self._left_commits_in = "", []
        try:
            for top, cwd in self._copy.with_commits():
                commits = LaneCommits(self._origin, top, self._copy.sandbox, cwd)
                self._left_commits_in.append(top)  # It stays if an error leaves that unknown.
                if tips := commits.tips():
                    self._bundles.append(self._write("bundle", commits.bundle(tips)))
                    said += f" They are kept, for git fetch, at {self._bundles[-1]}"
                if not (tips and commits.tips("^HEAD")):
                    self._left_commits_in.pop()
        except (OSError, ToolError, CancelledError) as error:
            said += f" They could not be kept: {escape(str(error))}"
        return said and f" Its commits do not land, only the files as it left them.{said}"

    def refusal(self, edits: Sequence[Edit]) -> str:
        """Say why a change must not land, if a stash or a branch may have taken the user's work out of it."""
        uncommitted = set()
        for top in self._left_commits_in:
            git = Git(top, self._origin.runner, CancelToken())
            status = git.names("status", "--porcelain", "-z", "--no-renames", "-uall")
            uncommitted |= {top / line[3:] for line in status}
        names = listed([self._origin.show(edit.path) for edit in edits if edit.path in uncommitted], 10)
        cause = "It left a Git stash or a commit behind"
        return f"{cause}, which could have taken away the uncommitted work in {names}." if names else ""

    def keep_the_copy(self) -> None:
        """Move the copy out of the way of every clean-up, by a rename, which even a full disk allows."""
        if self.has_the_copy:
            return
        if self._copy.sandbox:
            self._copy.sandbox.stop()
        self.report = self.report or ChangeReport("kept", ())
        self._kept_folder = folder = self._copy.copy.folder
        with contextlib.suppress(OSError):
            self._kept_folder = folder.rename(self._changes.dirs.cache / f"kept-{folder.name}")

    def close(self, state: State) -> ChangeReport | None:
        """Give up the copy, and all that is no longer needed. Returns what became of the change."""
        is_done_with = state in (State.LANDED, State.DROPPED)
        if self._kept_folder and is_done_with:
            remove(self._kept_folder)
        if not self.has_the_copy:
            self._changes.give_back(self._copy)
        elif not self._copy.copy.folder.exists():
            self._changes.discard(self._copy)
        with contextlib.suppress(OSError):
            self._release_as_merged()
            if self.report and is_done_with:
                self._changes.store.release(self.commit)
                if self.report.patch:
                    remove(Path(unescape(self.report.patch)))
        if self.report is None or state is State.ENDED:
            return None
        report = replace(self.report, bundles=tuple(self._bundles))
        return replace(report, status="landed", patch=None) if state is State.LANDED else report

    def _release_as_merged(self) -> None:
        if self.as_merged:
            self._changes.store.release(self.as_merged)

    def _write(self, kind: str, data: bytes) -> str:
        file = self._changes.patches / f"{os.urandom(6).hex()}.{kind}"
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            file.write_bytes(data)
        except OSError:
            remove(file)  # Half a patch would apply half a change.
            raise
        return escape(file)


class LaneCommits:
    """The commits that a lane has added to the repository at ``top``. Methods raise ``ToolError``.

    The lane could write its ``.git``, so the Git that reads it runs in its sandbox, in the folder ``cwd``.
    """

    def __init__(self, origin: Workspace, top: Path, sandbox: Sandbox, cwd: Path) -> None:
        self._origin, self._sandbox, self._cwd = origin, sandbox, cwd
        self._token = CancelToken()  # A cancel must not lose them.
        users = Git(top, origin.runner, self._token).run("rev-list", "--all", "--reflog", "--no-walk")
        self._not_the_users = [f"^{commit}" for commit in users.decode().split()]

    def tips(self, *others: str) -> list[str]:
        """List the last commit of each line of work. ``^HEAD`` leaves out what is checked out."""
        listing = self._run(_LIST, [*others, *self._not_the_users])
        rows = [row.split() for row in listing.decode().splitlines()]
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
                cwd=self._cwd,
                token=self._token,
                timeout=GIT_SECS,
                stdin="".join(f"{line}\n" for line in lines).encode(),
                keep=MAX_BUNDLE_BYTES,
                start=confined.start,
            )
        if done.code != 0 or done.size > MAX_BUNDLE_BYTES:
            raise ToolError(done.last_error_line or "they are too many or too large")
        return done.stdout
