"""Writes what a user reads of a ledger: ``results.jsonl`` and the patches."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from anvil.batch.folders import OutFolder
from anvil.batch.git import without_secrets
from anvil.batch.job_file import file_name
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Outcome, without_a_result
from anvil.cli.terminal import json_line

_STAGES = {"sent": "running", "landing": "landing"}
_shown = functools.lru_cache(1024)(without_secrets)


def keep_patch(out: OutFolder, entry: Entry, outcome: Outcome) -> None:
    """Write a job's patch, if it has one. The caller saves the entry."""
    if outcome.patch is None:
        return
    out.patches.mkdir(exist_ok=True)
    # A repair's has another base, so the earlier patch must stay until the ledger says so.
    repair = f"-{entry.notes.repairs}" if entry.notes.repairs else ""
    path = out.patches / f"{file_name(str(entry.job.id))}-{entry.key[:12]}{repair}.patch"
    with open(path, "wb") as file:
        file.write(outcome.patch)
        if outcome.patch:  # Its checkout is gone, and the ledger is about to count on it.
            file.flush()
            os.fsync(file.fileno())
    entry.patch, entry.notes.change = str(path.relative_to(out.path)), outcome.change


def update_folder(ledger: Ledger) -> None:
    """Bring the results and ``patches`` up to date, while no job runs.

    A superseded patch moves out of ``patches``, and comes back if its line returns to the file.
    """
    ledger.arrange(())
    out, current = ledger.out, {Path(patch).name for patch, is_current in ledger.patches() if is_current}
    for path in list(out.patches.glob("*.patch")):
        if path.name not in current and re.search(r"[0-9a-f]{12}(-\d+)?\.patch$", path.name):
            out.superseded.mkdir(exist_ok=True)
            path.replace(out.superseded / path.name)
    for path in list(out.superseded.glob("*.patch")):
        if path.name in current and not (out.patches / path.name).exists():
            path.replace(out.patches / path.name)
    write_results(ledger)


def write_results(ledger: Ledger) -> None:
    """Replace ``results.jsonl`` whole, so that a reader never sees half of it."""
    draft, not_run = ledger.out.state / "results.tmp", without_a_result("pending", None).report
    with open(draft, "w", encoding="utf-8") as file:
        file.writelines(f"{json_line(_line(ledger, entry, not_run))}\n" for entry in ledger.entries())
    os.replace(draft, ledger.out.results)


def _line(ledger: Ledger, entry: Entry, not_run: dict[str, Any]) -> dict[str, Any]:
    job, notes, change = entry.job, entry.notes, entry.notes.change
    line: dict[str, Any] = {"id": job.id, "status": entry.status, **not_run, **(entry.report or {})}
    line["usage"] = msgspec.structs.asdict(ledger.usage(job.id))
    if entry.state == "skipped":
        needs = ", ".join(map(str, ledger.unmet_needs(entry.key)))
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
