"""A branch of a batch: a bare repository in its folder, in which changes are merged and committed."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import anvil
from anvil.batch.git import LargeFiles, Remote, link_objects, object_format, private_git, without_secrets
from anvil.batch.ledger import BranchNotes, Ledger
from anvil.changes.merge import Conflict, Merged, merge
from anvil.changes.store import ChangeStore, Edit
from anvil.workspace.git import nul_ended
from anvil.workspace.workspace import Workspace

Branches = dict[tuple[str, str], BranchNotes]  # By the repository and the name that the file of jobs gives.


def find_branches(ledger: Ledger) -> Branches:
    """Match the file's branches with those of earlier runs, and line up done jobs that have a new one."""
    by_place = {(notes.repo, notes.name): notes for notes in ledger.branches()}
    found: Branches = {}
    for repo, name in ledger.planned_branches():
        if notes := by_place.pop((without_secrets(repo), name), None):
            found[repo, name] = notes
    unclaimed = {notes.folder: notes for notes in by_place.values()}
    for entry in list(ledger.entries("branch IS NOT NULL AND patch IS NOT NULL")):
        place = str(entry.job.repo), str(entry.job.branch)
        for moved in filter(None, map(unclaimed.get, entry.notes.commits)):  # With the file that names it.
            if place not in found and moved.name == place[1]:
                found[place], moved.repo = moved, without_secrets(place[0])
                ledger.save_branch(moved)
        has_landed = place in found and found[place].folder in entry.notes.commits
        if entry.status == "done" and not has_landed and ledger.is_chosen(entry.key):
            entry.status, entry.notes.is_proposed = "pending", True
            ledger.save(entry)
    for entry in list(ledger.entries("branch IS NULL AND status = 'pending' AND patch IS NOT NULL")):
        entry.report = {**(entry.report or {}), "error": None}
        ledger.finish(entry, "done")  # It only waited for a branch that it no longer has.
    for place, notes in found.items():
        job = next(ledger.entries("repo = ? AND branch = ?", *place, limit=1)).job
        if (job.revision or "HEAD") != notes.revision and notes.tip != notes.base:
            raise anvil.UsageError(
                f"The branch {notes.name} has commits on top of the revision {notes.revision!r}, but the job "
                f"{job.name} now names another. Give the jobs another branch."
            )
    return found


class Branch:
    """A branch's repository, for one thread. Methods raise ``ToolError``, ``OSError`` and ``CancelledError``.

    Nothing is ever removed from its repository, so a commit that has not landed needs no ref.
    """

    def __init__(self, branches: Path, notes: BranchNotes, token: anvil.CancelToken) -> None:
        self.notes, self.folder = notes, (branches / notes.folder).resolve()
        self.git = private_git(self.folder, token)
        self.workspace = Workspace(self.folder, environ=os.environ)  # Only to name files: none is read.
        self.store = ChangeStore(self.folder, self.folder, os.environ)
        self.large_files = LargeFiles(self.folder)
        self._token = token
        self._identity: dict[str, str] = {}

    def prepare(self, source: Path, remote: Remote) -> None:
        """Make the repository if it is missing, give it the objects of ``source``, and learn the author."""
        for role in "AUTHOR", "COMMITTER":
            found = re.fullmatch(r"(.*) <(.*)> \d+ \S+", remote.ask("var", f"GIT_{role}_IDENT"))
            if not (found or self._identity):
                raise anvil.ToolError("Git has no author for the commits. Set user.name and user.email.")
            name, email = found.groups() if found else self._identity.values()
            self._identity |= {f"GIT_{role}_NAME": name, f"GIT_{role}_EMAIL": email}
        self.store.create(object_format=object_format(self.notes.base))
        (self.folder.parent / ".gitignore").write_text("*\n")
        (self.folder / "HEAD").write_text(f"ref: refs/heads/{self.notes.name}\n")
        link_objects(source, self.folder)
        if (source / "shallow").exists():
            with open(self.folder / "shallow", "ab") as shallow:
                shallow.write((source / "shallow").read_bytes())
        self.show_tip()

    def show_tip(self) -> None:
        """Point the ref at the tip, for people to read. Unlike with Git's own way, a kill leaves no lock."""
        (ref := self.folder / "refs/heads" / self.notes.name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.folder / "tip.tmp").write_text(f"{self.notes.tip}\n")
        draft.replace(ref)

    def edits_of(self, patch: bytes, base: str) -> list[Edit]:
        if not patch:
            return []
        with self._index_of(base) as env:
            self.git.run("apply", "--cached", "--whitespace=nowarn", stdin=patch, env=env)
            return self.store.diff(base, self._object("write-tree", "--missing-ok", env=env))

    def merge(self, edits: Sequence[Edit], parent: str, *, may_guess: bool) -> Merged:
        """Merge a change with the commit ``parent``. In the result, large files are pointers."""
        above = {folder for edit in edits for folder in edit.path.parents}
        rule_files = {folder / ".gitattributes" for folder in above if folder.is_relative_to(self.folder)}
        paths = [*rule_files, *(edit.path for edit in edits)]
        ahead = dict(zip(paths, self.store.read(parent, [*map(self.store.name_of, paths)]), strict=True))
        blocked = self._blocked([edit for edit in edits if edit.new and not ahead[edit.path]], edits, parent)
        rest = {edit.path: edit for edit in edits if edit.path not in blocked}
        new_rules = [edit for edit in rest.values() if edit.path in rule_files]
        rules = [*map(ahead.get, rule_files), *(edit.new for edit in new_rules)]
        uses_lfs = any(each and b"filter=lfs" in each.data for each in rules)
        for path in self._tracked_by_lfs(rest, parent, new_rules) if uses_lfs else ():
            edit, now = rest.pop(path), ahead[path]
            pointing = self.large_files.with_pointer(edit)
            if (now and now.data) in [side and side.data for side in (edit.old, pointing.new)]:
                rest[path] = pointing
            else:  # Merging the lines of two pointers would lose the content of one.
                blocked[path] = Conflict(edit, "it was changed meanwhile, and Git LFS cannot merge it.")
        merged = merge(self.workspace, [*rest.values()], self.folder, may_guess=may_guess, ahead=ahead)
        return Merged(merged.edits, [*merged.conflicts, *blocked.values()], merged.guesses)

    def commit(self, parent: str, edits: Sequence[Edit], subject: str, body: str = "") -> str:
        message = f"{subject}\n\n{body.replace(chr(0), '').strip()}".strip() + "\n"
        tree = self._tree(parent, edits)
        return self._object("commit-tree", tree, "-p", parent, stdin=message, env=self._identity)

    def subjects(self, since: str, limit: int, path: Path | None = None) -> list[str]:
        """List the latest commits of the branch after ``since``, or those that changed ``path``."""
        paths = [f":(literal){self.store.name_of(path)}"] if path else []
        listed = self.git.run("log", f"-{limit}", "--format=%s", self.notes.tip, f"^{since}", "--", *paths)
        return listed.decode(errors="replace").splitlines()

    def _tree(self, parent: str, edits: Sequence[Edit]) -> str:
        return self.store.with_edits(self._object("rev-parse", f"{parent}^{{tree}}"), edits, self._token)

    def _object(self, *command: str, stdin: str = "", env: Mapping[str, str] = {}) -> str:
        """Run a command that prints the id of an object."""
        return self.git.run(*command, stdin=stdin.encode(errors="replace"), env=env).decode().strip()

    @contextlib.contextmanager
    def _index_of(self, tree: str) -> Iterator[dict[str, str]]:
        """Yield the variables that give Git a temporary index, which holds this tree."""
        index = self.folder / f"index-{uuid.uuid4().hex}"
        env = {"GIT_INDEX_FILE": str(index)}
        try:
            self.git.run("read-tree", tree, env=env)
            yield env
        finally:
            index.unlink(missing_ok=True)

    def _tracked_by_lfs(self, paths: Iterable[Path], parent: str, new_rules: Sequence[Edit]) -> list[Path]:
        names = nul_ended(map(self.store.name_of, paths))
        with self._index_of(self._tree(parent, new_rules)) as env:
            listed = self.git.run("check-attr", "--cached", "-z", "--stdin", "filter", stdin=names, env=env)
        found = re.findall(r"([^\0]+)\0filter\0([^\0]*)\0", os.fsdecode(listed))
        return [self.folder / name for name, value in found if value == "lfs"]

    def _blocked(self, new: Sequence[Edit], edits: Sequence[Edit], parent: str) -> dict[Path, Conflict]:
        """Find the new files that would replace a folder, or whose folder would replace a file."""
        if not new:
            return {}
        leaving = {self.store.name_of(edit.path) for edit in edits if edit.new is None}
        files = set(self.git.names("ls-tree", "-r", "-z", "--name-only", parent)) - leaving
        folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        return {
            edit.path: Conflict(edit, "a file and a folder would have the same name.")
            for edit in new
            if (name := self.store.name_of(edit.path)) in folders
            or not files.isdisjoint([name, *map(str, Path(name).parents)])
        }
