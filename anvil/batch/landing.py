"""The merge queue of a batch's branches. It has the merging, the plan of checks and the messages of lanes.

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
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec

import anvil
from anvil.batch.branch import Branch, Branches
from anvil.batch.git import Remote, link_objects, project_name, without_secrets
from anvil.batch.job_file import Job, file_name
from anvil.batch.ledger import BranchNotes, Entry, Ledger
from anvil.batch.messages import Origin, Outcome, Repair, Span
from anvil.batch.results import keep_patch
from anvil.batch.sources import Sources
from anvil.changes.merge import OPENING, Conflict, Merged, count_lines
from anvil.changes.store import Edit
from anvil.config.settings import Settings
from anvil.engine.delegation import Clash
from anvil.engine.merge_queue import Key, MergeQueue
from anvil.lanes import clashes

logger = logging.getLogger("anvil")

MERGE_SECS = 0.5  # After this long, workers are fed before more is merged.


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


class Landing:
    """Lands jobs on their branches, on one thread. It changes the ledger, and its caller commits that."""

    def __init__(
        self, ledger: Ledger, sources: Sources, settings: Settings, kept: Branches, token: anvil.CancelToken
    ) -> None:
        self.is_busy = False  # Whether ``advance`` has more to do at once.
        self._out, self._ledger, self._sources = ledger.out, ledger, sources
        self._settings, self._kept, self._token = settings, kept, token
        self._open: dict[tuple[str, str], Branch] = {}
        self._candidates: dict[tuple[str, str], Candidate] = {}  # By job and parent.
        self._on_trial: dict[Key, Candidate] = {}
        self._queue = MergeQueue(settings.max_checks or sys.maxsize)

    def branch(self, job: Job) -> Branch:
        """Open a job's branch, or raise ``ToolError``. An unused one starts from the revision anew."""
        repo, name = place = str(job.repo), str(job.branch)
        if place not in self._open:
            notes, revision = self._kept.get(place), job.revision or "HEAD"
            pending = self._ledger.entries("repo = ? AND branch = ? AND status = 'pending'", *place)
            if not notes or (notes.tip == notes.base and not any(each.notes.start for each in pending)):
                base = self._sources.commit(repo, revision)
                stem = file_name(f"{project_name(repo)[:40]}-{name}")
                notes = BranchNotes(
                    folder=notes.folder if notes else f"{stem}-{uuid.uuid4().hex[:8]}.git",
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
        keep_patch(self._out, entry, outcome)
        if outcome.status == "failed":
            return self._ledger.finish(entry, "failed")
        entry.state, entry.notes.is_proposed, entry.notes.repair = "landing", True, None
        return self._ledger.save(entry)

    def advance(self) -> list[Key]:
        """Settle what can be settled, and plan the checks. Returns the running ones that should stop."""
        deadline, self.is_busy = time.monotonic() + MERGE_SECS, False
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
        check = msgspec.convert(outcome.report["check"], anvil.CheckResult | None)
        self._queue.record(key, check or outcome.report["error"])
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
        self._ledger.finish(entry, "done")
        self._ledger.commit()
        branch.show_tip()
        self._forget(entry)
        return True

    def _turn_down(
        self, entry: Entry, branch: Branch, candidate: Candidate, check: anvil.CheckResult | None
    ) -> None:
        """Give a job the branch as it is, with its change on top and markers in place of any guess."""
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
        self._ledger.finish(entry, "failed")
        self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        for known in [known for known in self._candidates if known[0] == entry.key]:
            self._queue.verdicts.pop(self._candidates.pop(known).key or (), None)
