"""What the ledger remembers about a job and about a branch, as JSON. A new field needs a default."""

from __future__ import annotations

from typing import Literal

import msgspec

from anvil.batch.messages import Change, Repair, Span


class JobNotes(msgspec.Struct, omit_defaults=True):
    """All but a job's status, report and patch."""

    start: str | None = None  # For a job of a branch, the commit that its checkout is made from.
    change: Change | None = None  # It describes the patch.
    worker: str | None = None
    sent_at: float = 0
    spans: list[Span] = []
    is_proposed: bool = False  # Its change waits in the merge queue.
    repair: Repair | None = None  # What its session has been sent back to do.
    repairs: int = 0
    merged: list[str] = []  # The lines of each merge that only the check has judged.
    commits: dict[str, str | None] = {}  # By the folder of each branch that it has been through.


class BranchNotes(msgspec.Struct, kw_only=True):
    """A branch of the batch. Its ``tip`` is saved together with the job that moved it, so it is the truth."""

    folder: str
    repo: str
    name: str
    revision: str
    base: str
    base_branch: str | None
    tip: str
    pushed: str | None = None
    pushing: list[str] = []  # Pushes whose end is unknown.
    after_push: Literal["due", "started", "failed"] | None = None
