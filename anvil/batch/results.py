"""Writes ``results.jsonl`` and the patches."""

from __future__ import annotations

import functools
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

import msgspec

from anvil.batch.folders import OutFolder
from anvil.batch.job_file import file_name
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Outcome, Status, without_a_result
from anvil.batch.remotes import without_secrets
from anvil.batch.report import cause_of
from anvil.cli.result_json import json_line

logger = logging.getLogger("anvil")

SHORTEST_PAUSE_SECS = 1
_STAGES = {"sent": "running", "landing": "landing"}


class Results:
    """The files that a user reads. ``results.jsonl`` is replaced whole, so a reader never sees half of it."""

    def __init__(self, out: OutFolder, ledger: Ledger) -> None:
        self._out = out
        self._ledger = ledger
        self._is_stale = False
        self._due = 0.0

    def keep_patch(self, entry: Entry, outcome: Outcome) -> None:
        """Write a job's patch, if it has one. The caller saves the entry."""
        if outcome.patch is None:
            return
        self._out.patches.mkdir(exist_ok=True)
        # A repair's has another base, so the earlier patch must stay until the ledger says so.
        repair = f"-{entry.notes.repairs}" if entry.notes.repairs else ""
        path = self._out.patches / f"{file_name(str(entry.job.id))}-{entry.key[:12]}{repair}.patch"
        with open(path, "wb") as file:
            file.write(outcome.patch)
            if outcome.patch:  # Its checkout is gone, and the ledger is about to count on it.
                file.flush()
                os.fsync(file.fileno())
        entry.patch, entry.notes.change = str(path.relative_to(self._out.path)), outcome.change

    def finish(self, entry: Entry, status: Status) -> None:
        self._ledger.finish(entry, status)
        self.note_news()
        if status == "failed" and entry.report:
            logger.warning("Job %s failed: %s", entry.job.name, cause_of(entry.report["error"], 300))

    def note_news(self) -> None:
        self._is_stale = True

    def sort_patches(self) -> None:
        """Move superseded patches out of ``patches``, and bring back those whose line has returned."""
        out = self._out
        current = {Path(patch).name for patch, is_current in self._ledger.patches() if is_current}
        for path in list(out.patches.glob("*.patch")):
            if path.name not in current and re.search(r"[0-9a-f]{12}(-\d+)?\.patch$", path.name):
                out.superseded.mkdir(exist_ok=True)
                path.replace(out.superseded / path.name)
        for path in list(out.superseded.glob("*.patch")):
            if path.name in current and not (out.patches / path.name).exists():
                path.replace(out.patches / path.name)

    def refresh(self) -> None:
        """Write if it is time to. That takes a fiftieth of a run at most, however long the file is."""
        if self._is_stale and (started := time.monotonic()) > self._due:
            self.write()
            self._due = time.monotonic() + max(SHORTEST_PAUSE_SECS, 50 * (time.monotonic() - started))

    def write(self) -> None:
        draft, not_run = self._out.state / "results.tmp", without_a_result("pending", None).report
        with open(draft, "w", encoding="utf-8") as file:
            for entry in self._ledger.entries():
                print(json_line(self._line(entry, not_run)), file=file)
        os.replace(draft, self._out.results)
        self._is_stale = False

    def _line(self, entry: Entry, not_run: dict[str, Any]) -> dict[str, Any]:
        job, notes, change = entry.job, entry.notes, entry.notes.change
        line: dict[str, Any] = {"id": job.id, "status": entry.status, **not_run, **(entry.report or {})}
        line["usage"] = msgspec.structs.asdict(self._ledger.usage(job.id))
        if entry.state == "skipped":
            needs = ", ".join(map(str, self._ledger.unmet_needs(entry.key)))
            line |= {"status": "skipped", "error": f"It needs {needs}, which did not end as done."}
        worked = [span.end - span.start for span in notes.spans if span.kind != "check"]
        return line | {
            **({"patch": entry.patch} if job.repo else {}),
            "repo": job.repo and _shown(job.repo),
            "branch": job.branch,
            "base": change.base if change else notes.start,
            "commit": next(reversed(notes.commits.values()), None),
            "files": change.files if change else [],
            "lines_added": change.added if change else 0,
            "lines_removed": change.removed if change else 0,
            "repairs": notes.repairs,
            "merged": notes.merged,
            "duration_secs": round(sum(worked), 3) if worked else None,
            "worker": notes.worker,
            "stage": _STAGES.get(entry.state),
            "sent_at": notes.sent_at or None,
            "spans": notes.spans,
            "meta": job.meta,
        }


_shown = functools.lru_cache(1024)(without_secrets)
