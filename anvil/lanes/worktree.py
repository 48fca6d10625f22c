"""The change of one worktree lane, from its copy to the workspace or to a patch.

``actors/task_call.py`` calls these methods, in the order of the table in ``engine/lane_life.py``.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.apply import apply, folders_for, is_current, take_back
from anvil.changes.merge import Conflict, Merged, merge
from anvil.changes.store import Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, explain, printable_line
from anvil.core.results import clip, failure, listed
from anvil.core.tool import Label
from anvil.core.values import CheckResult, Outcome
from anvil.engine.delegation import Clash, Landing, OnCheck, Proposal, Trial, Worktree
from anvil.engine.lane_life import State
from anvil.file_names import escape
from anvil.lanes import clashes
from anvil.lanes.checks import CheckReviewer, Checks, Work
from anvil.lanes.copies import left_out_by
from anvil.lanes.kept_change import KeptChange
from anvil.lanes.landing import MAX_NAMED, Landings, intent_of, kept_at, left_alone, not_landed
from anvil.lanes.session_changes import SessionChanges
from anvil.tools.commands import Shell
from anvil.workspace.atomic_write import Content

logger = logging.getLogger("anvil")

_NOTE_BYTES = 20_000  # Well inside either end of a result, which is what a cut keeps.


class LaneWorktree(Worktree, Work):
    """Takes one lane's change through its states, and is the work that the lane's own check judges.

    Without ``notes``, a success holds the lane's answer and nothing else, and what stays behind is logged.
    """

    def __init__(
        self,
        changes: SessionChanges,
        checks: Checks,
        agent: str,
        task: str,
        token: CancelToken,
        *,
        notes: bool,
    ) -> None:
        changes.forget_failures()
        self.copy = changes.open_copy(token)
        self.reviewer = CheckReviewer(self)
        self.is_editor = True
        self.running: Callable[[], Mapping[int, str]] = dict  # The lane's background commands.
        self._changes, self._checks, self._token, self._notes = changes, checks, token, notes
        self._origin, self._store = changes.workspace, changes.store
        self._agent, self._task = agent, task
        self._kept = KeptChange(changes, self.copy)
        self._answer = ""
        self._left = ""  # Notes on what stays behind.
        self._stuck = ""  # A note on what could not be taken back.
        self._last_check: CheckResult | None = None
        self._edits: Sequence[Edit] = ()  # As the lane proposed them.
        self._is_protected = False
        self._marks = clashes.Marks()
        self._returned: Clash | None = None  # Why it was last sent back.
        self._given: Sequence[Edit] = ()  # The edits that its copy then had.
        self._merges: dict[str, tuple[Merged, str]] = {}  # By the tree merged with, each with the result.

    # The lane's own check

    def check(self, token: CancelToken) -> CheckResult:
        """Run the check in the copy. What it writes is thrown away, so that none of it lands."""
        return self._checks.run(Shell(self.copy.workspace, self.copy.sandbox, read_only=True), token)

    def state(self, token: CancelToken) -> tuple[object, int]:
        return self.copy.state(), self.copy.sandbox.commands if self.copy.sandbox else 0

    def without_the_change(self, token: CancelToken) -> str:
        with contextlib.suppress(OSError, ToolError):
            tree = self._changes.snapshot(token).tree
            return self._changes.without_the_change(self._checks, tree, (), token)
        return ""

    def can_edit(self) -> bool:
        return self.is_editor

    # The states of its change

    def propose(self, outcome: Outcome) -> Proposal:
        # The answer may name files in the copy.
        self._answer = outcome.text.replace(escape(self.copy.cwd), escape(self._origin.cwd))
        self._last_check, outcome = outcome.check, replace(outcome, text=self._answer)
        try:
            return self._propose(outcome)
        except Exception as error:
            self._answer = f"Its change cannot land: {escape(explain(error)).removesuffix('.')}."
            self._kept.keep_the_copy()
            outcome = failure(f"{self._answer}\n\nIts answer:\n{outcome.text}")
            return Proposal(outcome, self._kept.report, self._kept.commit)

    def _propose(self, outcome: Outcome) -> Proposal:
        changes, kept, origin, clash = self._changes, self._kept, self._origin, self._returned
        running = [f"`{printable_line(origin.redact(text)):.100}`" for text in self.running().values()]
        self._left = kept.save_commits()
        if running:
            self._left += f" The lane ended before {listed(running, 3)} did, so files may be unfinished."
        edits, ignored = self.copy.edits()
        if ignored:
            self._left += f" What Git ignores does not land: {listed(list(map(escape, ignored)), 10)}."
        self._is_protected |= any(self.copy.workspace.written.values())
        if clash and _results(edits) == _results(self._given):
            why = f"{clash.cause}\nIt went back to its lane, which changed nothing."
            return Proposal(_refused(why, clash.check), kept.report, kept.commit)
        is_hidden = left_out_by(origin, changes.sandbox, CancelToken()) or (lambda path: False)
        hidden = [origin.show(edit.path) for edit in edits if is_hidden(str(edit.path))]
        self._edits, self._merges = [edit for edit in edits if not is_hidden(str(edit.path))], {}
        if (unmarked := self._marks.without(self._edits)) != self._edits:
            self._left += kept.save_unfinished(self._edits)
        self._left += kept.save(unmarked, has_failed=outcome.failed)
        if outcome.failed:
            remark = self.reviewer.remark if outcome.check and outcome.check.status == "failed" else ""
            earlier = f"\nIt was repairing its change. {clash.cause}" if clash else ""
            outcome = replace(outcome, text="\n".join(filter(None, (outcome.text, remark))) + earlier)
        elif hidden:
            outcome = _refused(f"A rule hides {listed(hidden, 10)}, which it wrote.")
        elif why := kept.refusal(edits):
            outcome = _refused(why)
        elif ignored and outcome.check and not edits:
            check = changes.trial(self._checks, changes.snapshot(self._token).tree, ()).run(self._token)
            if check.status == "failed":
                outcome = _refused(f"Its check passed only with what does not land. {check.report}", check)
        has_a_change = self._edits or (outcome.failed and kept.report)
        return Proposal(outcome, kept.report, kept.commit) if has_a_change else Proposal(outcome)

    def merge(self, behind: Sequence[Worktree]) -> Clash | Sequence[Trial]:
        if left := self._marks.left_in(self._edits):
            return clashes.of_markers(self._origin, left)
        self._onto = self._changes.snapshot(self._token).tree
        merged, tree = self._merges.get(self._onto, (Merged(()), ""))
        if not (merged.edits and is_current(self._origin, merged.edits)):  # No tree holds an ignored file.
            self._merges.pop(self._onto, None)
            merged, tree = self._merged_with(self._onto, {})
        self._merged, self._tree = merged, tree
        if merged.conflicts:
            return clashes.of_conflicts(self._origin, merged.conflicts, self._changes.landed_by)
        if not (self._checks and merged.edits and self._changes.sandbox):
            return ()
        ahead = _results(merged.edits)
        trials = [self._changes.trial(self._checks, tree, merged.edits)]
        for other in behind[: self._checks.settings.max_parallel - 1]:
            assert isinstance(other, LaneWorktree)
            try:
                merged, tree = other._merged_with(tree, ahead)
            except (OSError, ToolError):
                break
            if merged.conflicts:  # Nobody can know what its repair will leave.
                break
            ahead |= _results(merged.edits)
            if other._checks and merged.edits:
                together = [Edit(path, None, new) for path, new in ahead.items()]
                trials.append(self._changes.trial(other._checks, tree, together))
        return trials

    def _merged_with(self, tree: str, ahead: Mapping[Path, Content | None]) -> tuple[Merged, str]:
        if tree not in self._merges:
            may_guess = bool(self._checks)
            merged = merge(self._origin, self._edits, self._store.folder, may_guess=may_guess, ahead=ahead)
            self._merges[tree] = merged, self._store.with_edits(tree, merged.edits, self._token)
        return self._merges[tree]

    def failed(self, check: CheckResult) -> Clash:
        remark = self._stuck.strip() or self.without_the_change(self._token)
        return clashes.of_check(self._origin, check, remark, self._merged.guesses, self._changes.landed_by)

    def landing(self) -> Landing | None:
        if not is_current(self._origin, self._merged.edits):
            return None
        paths = [edit.path for edit in self._edits]
        title = f"{self._agent}: apply changes to {listed(list(map(self._origin.show, paths)), 5)}"
        self._intent = intent_of(self._origin, paths, self._merged.edits, is_protected=self._is_protected)
        commit = self._kept.save_as_merged(self._merged.edits)
        label = Label(title, "edit", tuple(map(escape, paths)))
        return Landing(label, self._intent, commit, bool(self._changes.undo))

    def land(self, on_check: OnCheck) -> Outcome | Clash:
        changes, edits, token = self._changes, self._merged.edits, self._token
        if not edits:
            return Outcome("The workspace already had its changes.")
        landings = Landings(self._origin, changes.dirs)
        with landings.alone(token):
            # The user, or another session, may have changed something since the merge.
            if self._checks and (now := changes.snapshot(token).tree) != self._onto:
                self._tree = self._store.with_edits(now, edits, token)
                if changes.sandbox:
                    on_check(changes.trial(self._checks, self._tree, edits).run(token))
            known = changes.verdict(self._checks, self._tree)
            if known and known.status == "failed":
                return self.failed(known)
            spared = folders_for(edits)
            landings.begin(self._store, self._kept.as_merged, spared)
            try:
                with self._writing():
                    apply(self._origin, edits, token, self._store.folder)
            except BaseException:
                landings.end()
                raise
            if self._checks and not changes.sandbox and not known:
                check = self._check_in_place(landings, spared, on_check)
                if check.status == "failed":
                    return self.failed(check)
            landings.end()
        return self._landed()

    def _check_in_place(self, landings: Landings, spared: Sequence[str], on_check: OnCheck) -> CheckResult:
        """Check the real workspace, and take the change back unless it passes."""
        undo, check = self._changes.undo, None
        try:
            with undo.around_review(self._token) if undo else contextlib.nullcontext():
                check = self._checks.run(Shell(self._origin), self._token)
        finally:
            if check is None or check.status == "failed":
                with self._writing():
                    left = take_back(self._origin, self._merged.edits, self._store.folder, spared)
                self._stuck = left_alone(self._origin, left) or self._stuck
                landings.end()
        on_check(check)
        self._changes.note_verdict(self._checks, self._tree, check)
        return check

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Have undo and the sandbox count what is written to the change's files as Anvil's own."""
        undo, paths = self._changes.undo, [edit.path for edit in self._merged.edits]
        with undo.around_landing(paths) if undo else contextlib.nullcontext(lambda: None) as note_written:
            yield
            note_written()
        self._origin.note_approved(paths)

    def _landed(self) -> Outcome:
        edits, check = self._merged.edits, self._changes.verdict(self._checks, self._tree)
        self._changes.note_landing(self._task, edits, self._token)
        names = listed([self._origin.show(edit.path) for edit in edits], MAX_NAMED)
        said = f"Applied its changes to {names}."
        if check:
            said += " The check passed on the merged result"
            said += ", but only at a second try." if check.flaky else "."
        if guesses := self._merged.guesses:
            said += (
                " It touched lines that had changed meanwhile. See that they are "
                f"merged as you want them:\n{clashes.excerpts(guesses)}\n"
            )
        return Outcome(said, diffs=self._intent.diffs, check=check)

    def send_back(self, clash: Clash) -> str:
        if self._kept.has_the_copy:
            raise ToolError(clash.cause)
        self._changes.check_out(self.copy, self._changes.snapshot(self._token), self._token)
        conflicts = self._take_up(self._edits)
        self._returned = clash
        self.reviewer.expect_a_change(self._token)
        # The instructions list the conflicts, so a clash that is only those is not told twice.
        cause = "" if clash.check is None and conflicts else f"{clash.cause}\n\n"
        instructions = clashes.instructions(self._origin, conflicts, self._changes.landed_by)
        return f"Your change has not landed. {cause}{instructions}"

    def resume(self, kept: str | None) -> str:
        """Give a new copy the lane's ``kept`` change, and return what to tell the lane."""
        self._kept.save(edits := self._store.load(kept) if kept else ())
        if conflicts := self._take_up(edits):
            return clashes.instructions(self._origin, conflicts, self._changes.landed_by)
        return clashes.refreshed(", with your earlier change on top" if kept else "")

    def _take_up(self, edits: Sequence[Edit]) -> Sequence[Conflict]:
        """Merge these edits into a fresh copy, as far as they fit."""
        merged = merge(self._origin, edits, self._store.folder)
        self._given = [*merged.edits, *filter(None, (conflict.marked for conflict in merged.conflicts))]
        self.copy.put(self._given)
        self._marks.note(merged.conflicts)
        self._kept.set_aside([conflict.edit for conflict in merged.conflicts if not conflict.marked])
        return merged.conflicts

    def close(self, state: State, outcome: Outcome) -> Outcome:
        change = self._kept.close(state)
        left, check = self._left, outcome.check or self._last_check
        if left and not (self._notes or outcome.failed):
            logger.warning("%s", left.strip())
        if state is State.LANDED:
            said = clip(self._origin.redact(outcome.text), _NOTE_BYTES)
            note = f"\n\n[{said}{left}]" if self._notes else ""
            return Outcome(self._answer + note, diffs=outcome.diffs, check=check, change=change)
        where = (kept_at(change, self._stuck) if change else "It changed no files.") + self._kept.copy_note
        if outcome.text.startswith(self._answer):  # The lane itself has failed, or has left no change.
            note = f"\n\n[{where}{left}]" if self._notes or outcome.failed else ""
            return replace(outcome, text=outcome.text + note, change=change)
        why = clip(self._origin.redact(outcome.text), _NOTE_BYTES)
        cause = f'The change of the task "{self._task}" did not land. {why}\n{where}\n{left.strip()}'.rstrip()
        return replace(not_landed(cause, self._answer, change), check=check)


def _results(edits: Sequence[Edit]) -> dict[Path, Content | None]:
    return {edit.path: edit.new for edit in edits}


def _refused(why: str, check: CheckResult | None = None) -> Outcome:
    return Outcome(why, failed=True, cause=why, check=check)
