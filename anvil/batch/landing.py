"""The merge queue of a batch's branches. It merges, plans and words as that of lanes does.

Changes are settled one at a time for each branch, in the file's order. Each becomes a commit on top of those
ahead of it, and workers check these commits side by side. The very commit that passed then becomes the tip.
Only landings and returns are recorded, so after a kill the commits that were on trial are made again.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

import anvil
from anvil.batch.branch import Branch, new_folder_name
from anvil.batch.folders import OutFolder
from anvil.batch.job_file import Job
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Origin, Outcome, Repair, Span
from anvil.batch.notes import BranchNotes
from anvil.batch.remotes import Remote, without_secrets
from anvil.batch.results import Results
from anvil.batch.sources import Sources, link_objects
from anvil.changes.merge import OPENING, Conflict, Merged, count_lines
from anvil.changes.store import Edit
from anvil.config.settings import Settings
from anvil.engine.delegation import Clash
from anvil.engine.merge_queue import Key, MergeQueue
from anvil.lanes import clashes

logger = logging.getLogger("anvil")

TURN_SECS = 0.5  # After this long, workers are fed before more is merged.


class Candidate(msgspec.Struct):
    """A job's change as merged on one parent. ``commit`` is None if it conflicts or leaves nothing to do."""

    job: str  # Its key.
    merged: Merged
    commit: str | None
    check: str | None
    span: Span | None = None

    @property
    def key(self) -> Key | None:
        return (self.commit, self.check) if self.commit and self.check else None


def find_branches(ledger: Ledger) -> dict[tuple[str, str], BranchNotes]:
    """Match the file's branches with those of earlier runs, and line up done jobs that have a new one."""
    kept, planned = ledger.branches(), ledger.planned_branches()
    by_place = {(notes.repo, notes.name): notes for notes in kept}
    found = {
        each: notes for each in planned if (notes := by_place.pop((without_secrets(each[0]), each[1]), None))
    }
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


class Landing:
    """For one thread. It changes the ledger, and its caller commits that."""

    def __init__(
        self,
        out: OutFolder,
        ledger: Ledger,
        results: Results,
        sources: Sources,
        settings: Settings,
        kept: dict[tuple[str, str], BranchNotes],
        token: anvil.CancelToken,
    ) -> None:
        self.is_busy = False  # Whether ``advance`` has more to do at once.
        self._out, self._ledger, self._results, self._sources = out, ledger, results, sources
        self._settings, self._kept, self._token = settings, kept, token
        self._open: dict[tuple[str, str], Branch] = {}
        self._candidates: dict[tuple[str, str], Candidate] = {}  # By job and parent.
        self._on_trial: dict[Key, Candidate] = {}
        self._queue = MergeQueue(settings.max_checks or sys.maxsize)

    def branch(self, job: Job) -> Branch:
        """Raises ``ToolError``.

        A branch on which nothing has happened yet starts from the present revision.
        """
        repo, name = place = str(job.repo), str(job.branch)
        if place not in self._open:
            notes, revision = self._kept.get(place), job.revision or "HEAD"
            pending = self._ledger.entries("repo = ? AND branch = ? AND status = 'pending'", *place)
            if not notes or (notes.tip == notes.base and not any(each.notes.start for each in pending)):
                base = self._sources.commit(repo, revision)
                notes = BranchNotes(
                    folder=notes.folder if notes else new_folder_name(repo, name),
                    repo=without_secrets(repo),
                    name=name,
                    revision=revision,
                    base=base,
                    base_branch=self._sources.branch_named(repo, revision),
                    tip=base,
                )
            branch = Branch(self._out.branches, notes, anvil.CancelToken())  # No landing is cut in half.
            branch.prepare(self._sources.copy(repo), Remote(repo, self._token))
            self._ledger.save_branch(notes)
            self._kept[place], self._open[place] = notes, branch
        return self._open[place]

    def origin(self, job: Job, commit: str, *, share: bool) -> Origin:
        """Say where a worker finds a commit of the job's branch. Raises ``ToolError``."""
        branch, repo, known = self.branch(job), str(job.repo), None
        with contextlib.suppress(anvil.ToolError):  # Its history may have been rewritten since.
            known = self._sources.commit(repo, branch.notes.base)
        origin = self._sources.origin(repo, branch.notes.base, job.name, share=share)
        if commit == known:
            return origin
        self._sources.share_commit(branch.folder, commit, known)
        return msgspec.structs.replace(origin, branch=branch.notes.folder, packed=commit)

    def receive(self, entry: Entry, outcome: Outcome) -> None:
        """Take the end of a job's prompt. A repair that fails leaves the job the patch that it had."""
        if repair := entry.notes.repair:
            if outcome.status == "failed":
                return self._fail(entry, f"{repair.cause}\nIts repair failed. {outcome.report['error']}")
            try:
                if self._is_unmended(entry, repair, outcome):
                    return None
            except anvil.ToolError as error:
                return self._fail(entry, f"Its repair cannot be read: {error}")
        self._results.keep_patch(entry, outcome)
        if outcome.status == "failed":
            return self._results.finish(entry, "failed")
        entry.state, entry.notes.is_proposed, entry.notes.repair = "landing", True, None
        return self._ledger.save(entry)

    def advance(self) -> list[Key]:
        """Settle what can be settled, and plan the checks. Returns the running ones that should stop."""
        deadline, self.is_busy = time.monotonic() + TURN_SECS, False
        plans = [self._plan(*place, deadline) for place in self._ledger.planned_branches(landing=True)]
        wanted = [each for row in itertools.zip_longest(*plans) for each in row if each]
        self._on_trial = {each.key: each for each in wanted if each.key}
        return self._queue.want(list(self._on_trial))

    def next_trial(self) -> tuple[Key, Job] | None:
        """Return a commit and a command that a worker should check now, with the job that they are for."""
        key = self._queue.take()
        entry = key and self._ledger.entry(self._on_trial[key].job)
        return (key, entry.job) if key and entry else None

    def forget_trials(self) -> None:
        for key in list(self._queue.running):
            self.judge(key, None)

    def judge(self, key: Key, outcome: Outcome | None) -> None:
        """Note the end of a trial. Without an outcome, it is run again if it is still wanted."""
        if outcome is None or outcome.status == "pending":
            self._queue.record(key, "")
            self._queue.verdicts.pop(key, None)
            return
        check = outcome.report["check"]
        self._queue.record(
            key, msgspec.convert(check, anvil.CheckResult) if check else outcome.report["error"]
        )
        if candidate := self._on_trial.get(key):
            candidate.span = Span("check", time.time() - outcome.seconds, time.time())

    def _plan(self, repo: str, name: str, deadline: float) -> list[Candidate]:
        """Return the changes at the front of a branch's queue whose checks are awaited."""
        while True:
            planned: list[Candidate] = []
            for entry in self._ledger.lined_up(repo, name, self._settings.max_parallel):
                if entry.state != "landing":
                    return planned
                try:
                    branch = self.branch(entry.job)
                    parent = next((each.commit for each in planned[::-1] if each.commit), branch.notes.tip)
                    if (entry.key, parent) not in self._candidates and time.monotonic() > deadline:
                        self.is_busy = True
                        return planned
                    candidate = self._candidate(entry, branch, parent)
                    if not planned and self._settle(entry, branch, candidate):
                        break
                except anvil.ToolError as error:
                    if planned:
                        return planned
                    self._fail(entry, f"Its change cannot be committed: {error}")
                    break
                planned.append(candidate)
                verdict = self._queue.verdicts.get(candidate.key or ())
                if candidate.merged.conflicts or (verdict and getattr(verdict, "status", "") != "passed"):
                    return planned  # What follows it will have another parent.
            else:
                return planned

    def _candidate(self, entry: Entry, branch: Branch, parent: str) -> Candidate:
        if (entry.key, parent) not in self._candidates:
            report = entry.report or {}
            check = entry.job.check or self._settings.check or (report.get("check") or {}).get("command")
            merged, commit = branch.merge(self._edits(entry, branch), parent, may_guess=bool(check)), None
            if merged.edits and not merged.conflicts:
                commit = branch.commit(parent, merged.edits, entry.job.subject, report.get("result", ""))
            self._candidates[entry.key, parent] = Candidate(entry.key, merged, commit, check)
        return self._candidates[entry.key, parent]

    def _edits(self, entry: Entry, branch: Branch) -> list[Edit]:
        base = entry.notes.change.base if entry.notes.change else branch.notes.base
        for earlier in entry.notes.commits:  # Its patch may apply to a commit of another branch.
            link_objects(self._out.branches / earlier, branch.folder)
        return branch.edits_of((self._out.path / str(entry.patch)).read_bytes(), base)

    def _settle(self, entry: Entry, branch: Branch, candidate: Candidate) -> bool:
        """Land the change at the front, send it back or fail it. Returns false while its check is awaited."""
        verdict = self._queue.verdicts.get(candidate.key or ())
        if candidate.key and verdict is None:
            return False
        entry.notes.spans += filter(None, [candidate.span])
        if isinstance(verdict, str):
            self._fail(entry, f"The check of its commit could not be run: {verdict}")
            return True
        if verdict and entry.report:
            entry.report["check"] = msgspec.to_builtins(verdict)
        if candidate.merged.conflicts or (verdict and verdict.status == "failed"):
            self._turn_down(entry, branch, candidate, verdict)
            return True
        branch.notes.tip = candidate.commit or branch.notes.tip
        entry.notes.commits[branch.notes.folder] = candidate.commit
        entry.notes.merged = [without_secrets(guess) for guess in candidate.merged.guesses]
        self._ledger.save_branch(branch.notes)
        self._results.finish(entry, "done")
        self._ledger.commit()
        branch.show_tip()
        self._forget(entry)
        return True

    def _turn_down(
        self, entry: Entry, branch: Branch, candidate: Candidate, check: anvil.CheckResult | None
    ) -> None:
        """The job gets the branch as it is, with its change on top and markers in place of any guess."""
        tip, workspace = branch.notes.tip, branch.workspace
        merged = branch.merge(self._edits(entry, branch), tip, may_guess=False)
        since = entry.notes.change.base if entry.notes.change else branch.notes.base
        paths = [conflict.edit.path for conflict in merged.conflicts]
        landed_by = {path: subject for path in paths for subject in branch.subjects(since, 1, path)}
        if check:
            latest = {Path(str(n)): subject for n, subject in enumerate(branch.subjects(since, 10)[::-1])}
            clash = clashes.of_check(workspace, check, "", candidate.merged.guesses, latest)
        else:
            clash = clashes.of_conflicts(workspace, merged.conflicts, landed_by)
        parts = [clash.cause if check else "", clashes.instructions(workspace, merged.conflicts, landed_by)]
        edits = [*merged.edits, *(conflict.marked for conflict in merged.conflicts if conflict.marked)]
        self._send_back(entry, tip, edits, clash, "\n\n".join(filter(None, parts)), bool(merged.conflicts))

    def _is_unmended(self, entry: Entry, repair: Repair, outcome: Outcome) -> bool:
        """Deal with a repair that has left markers, or that has not touched a conflict."""
        branch, base = self.branch(entry.job), str(entry.notes.start)
        edits, drafted = branch.edits_of(outcome.patch or b"", base), branch.store.diff(base, repair.draft)
        if repair.has_conflicts and edits == drafted:
            self._fail(entry, f"{repair.cause}\nIts session changed nothing when it was sent back.")
            return True
        marks = clashes.Marks()
        marks.note([Conflict(edit, "", (), edit) for edit in drafted if count_lines(edit.new, OPENING)])
        if left := marks.left_in(edits):
            clash = clashes.of_markers(branch.workspace, left)
            self._send_back(entry, base, edits, clash, f"{clash.cause} Remove them, and answer again.", True)
        return bool(left)

    def _send_back(
        self, entry: Entry, base: str, edits: Sequence[Edit], clash: Clash, message: str, has_conflicts: bool
    ) -> None:
        notes = entry.notes
        cause = f"{clash.summary}\n{clash.check.report}" if clash.check else clash.cause
        if notes.repairs >= self._settings.repairs:
            return self._fail(entry, cause)
        logger.warning("Job %s goes back to its session. %s", entry.job.name, clash.summary)
        branch = self.branch(entry.job)
        draft = branch.commit(base, [*map(branch.large_files.with_content, edits)], "Draft")
        notes.repairs += 1
        notes.repair = Repair(notes.repairs, draft, message, cause, has_conflicts)
        notes.start, notes.is_proposed = base, False
        self._ledger.save(entry)
        self._ledger.take_back(entry.key, None, untouched=False)
        return self._forget(entry)

    def _fail(self, entry: Entry, cause: str) -> None:
        entry.report = {**(entry.report or {}), "error": without_secrets(f"Its change did not land. {cause}")}
        self._results.finish(entry, "failed")
        self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        self._results.note_news()
        for known in [known for known in self._candidates if known[0] == entry.key]:
            self._queue.verdicts.pop(self._candidates.pop(known).key or (), None)
