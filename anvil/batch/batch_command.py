"""``anvil batch``: reads the flags and the jobs, runs what is left to do, and shows how far that has come."""

from __future__ import annotations

import contextlib
import datetime
import math
import sqlite3
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import anvil
from anvil.batch.branch import Branches, find_branches
from anvil.batch.delivery import Delivery
from anvil.batch.folders import TRIAL, OutFolder
from anvil.batch.git import require_git
from anvil.batch.job_file import checked_branch, read_jobs
from anvil.batch.ledger import Ledger
from anvil.batch.messages import Terms
from anvil.batch.options import PoolOptions, number, pool_options
from anvil.batch.pool import Pool, stop_on_signals
from anvil.batch.report import print_table
from anvil.batch.results import update_folder, write_results
from anvil.cli.inputs import read_schema
from anvil.cli.terminal import complain, one_line, show_diagnostics
from anvil.config.settings import DEFAULTS, RUNTIME_OPTIONS
from anvil.core.cancel_token import CancelSource
from anvil.locks import file_lock
from anvil.workspace.removal import remove

LINE_SECS = 30
WRITE_SECS = 1

# These hold keys, or name programs and files of one machine. A worker elsewhere has its own.
_OF_ONE_MACHINE = ("providers", "mcp_servers", "trace_jsonl", "agents_dir", "plugin_dir", "add_dir")


def run_batch(flags: Mapping[str, Any]) -> int:
    options = pool_options(flags)
    if not flags.get("out"):
        raise anvil.UsageError("`anvil batch` needs --out DIR, the folder for its results.")
    terms, out = _terms(flags, options), OutFolder(Path(flags["out"]).expanduser().resolve())
    for flag, needed in ("after_push", "push"), ("retry_after_push", "after_push"):
        if flag in flags and needed not in flags:
            raise anvil.UsageError(f"--{flag} needs --{needed}.".replace("_", "-"))
    branch = checked_branch(flags["branch"]) if "branch" in flags else None
    limit, stop = number(flags, "limit", int, 0), CancelSource()
    ledger = Ledger(out, read_jobs(Path(flags["file"]), options.settings.cwd, branch))
    with contextlib.closing(ledger), contextlib.ExitStack() as held:
        if "push" in flags and not ledger.planned_branches():
            raise anvil.UsageError(
                "--push needs jobs with a repo, and --branch NAME or a branch of their own."
            )
        _claim(out, held)
        try:
            ledger.open()
            _choose(ledger, flags.get("only", ()), limit, retry_failed="retry_failed" in flags)
            branches = find_branches(ledger)
            update_folder(ledger)
            why_stopped = _run_jobs(ledger, branches, options, terms, stop)
            with contextlib.suppress(OSError):  # With nobody to read the table, the push still counts.
                print_table(out)
            is_delivered = Delivery(ledger, flags, options, stop.token).deliver(branches)
        except (OSError, sqlite3.Error) as error:
            raise anvil.StoreError(f"The batch's files in {out.path} cannot be used: {error}") from None
        if why_stopped and ledger.counts["pending"]:
            complain(why_stopped)
        complain(f"{_summary(ledger)}. The results are in {out.results}")
        if ledger.counts["failed"]:
            complain("--retry-failed runs the failed jobs again.")
        return 0 if is_delivered and ledger.counts["done"] == ledger.counts.total() else 1


def _choose(ledger: Ledger, only: Sequence[str], limit: int | None, *, retry_failed: bool) -> None:
    """Apply ``--only``, ``--limit`` and ``--retry-failed``. A job that cannot start does not count as one."""
    if only or limit is not None:
        unknown, chosen = set(only), list[str]()
        will_be_done = {entry.job.id for entry in ledger.entries("status = 'done'")}
        room = math.inf if limit is None else limit
        for entry in ledger.entries():
            unknown.discard(name := str(entry.job.id))
            if only and name not in only:
                continue
            is_due = entry.status == "pending" or (retry_failed and entry.status == "failed")
            if entry.status == "done":
                chosen.append(entry.key)
            elif is_due and room > 0 and (limit is None or will_be_done.issuperset(entry.job.needs)):
                chosen.append(entry.key)
                will_be_done.add(entry.job.id)
                room -= 1
        if unknown:
            raise anvil.UsageError(f"--only: no job has the id {min(unknown)!r:.200}.")
        ledger.choose(chosen)
    if retry_failed:
        ledger.forget_failures()


def _terms(flags: Mapping[str, Any], options: PoolOptions) -> Terms:
    settings = options.settings
    chosen = [name for name in RUNTIME_OPTIONS if getattr(settings, name) != getattr(DEFAULTS, name)]
    return Terms(
        run=uuid.uuid4().hex,
        options={n: msgspec.to_builtins(getattr(settings, n)) for n in chosen if n not in _OF_ONE_MACHINE},
        response_schema=read_schema(settings.response_schema) if settings.response_schema else None,
        timeout_secs=settings.timeout_secs,
        keeps_sessions=not settings.no_store,
        requests_per_minute=number(flags, "requests_per_minute", float, 0) or 0,
        max_total_cost_usd=number(flags, "max_total_cost_usd", float, 0),
    )


def _claim(out: OutFolder, held: contextlib.ExitStack) -> None:
    """Make the folder, and keep other batches out of it until ``held`` closes."""
    if out.results.exists() and not out.ledger.exists():
        raise anvil.UsageError(
            f"{out.results} exists, and no batch wrote it there. Give --out another folder."
        )
    try:
        out.path.mkdir(0o700, parents=True, exist_ok=True)
        out.path.chmod(0o700)
        out.state.mkdir(0o700, exist_ok=True)
        held.enter_context(file_lock(out.batch_lock, wait=False))
        held.enter_context(file_lock(out.running_lock))
        (out.state / ".gitignore").write_text("*\n")
    except BlockingIOError:
        raise anvil.UsageError(f"Another batch is running in {out.path}.") from None
    except OSError as error:
        raise anvil.UsageError(f"--out cannot be used: {error}") from None
    with file_lock(out.workers_lock):  # The workers of a killed run are giving back their jobs.
        pass


def _run_jobs(
    ledger: Ledger, branches: Branches, options: PoolOptions, terms: Terms, stop: CancelSource
) -> str | None:
    """Run what is left, and return why that ended early. From now on, a signal sets ``stop``."""
    if not ledger.left:
        stop_on_signals(stop.cancel)
        return None
    if ledger.has("cwd") and not options.processes:
        raise anvil.UsageError("Jobs with a cwd run on the batch's machine, so --processes cannot be 0.")
    if ledger.has("repo"):
        require_git()
    out = ledger.out
    try:
        pool = Pool(
            options, f"batch-{ledger.id}", options.database_url or f"sqlite:///{out.queue}", str(out.path)
        )
        with contextlib.closing(pool), contextlib.closing(_Progress(ledger)) as progress:
            stop_on_signals(stop.cancel, pool)
            # These take a second to import, which the workers are spending too.
            from anvil.batch.coordinator import Coordinator
            from anvil.batch.database import Database

            with Database(pool.url).prepared(stop.token.wait) as database:
                return Coordinator(ledger, branches, database, pool, terms, stop.token).run(progress.show)
    except BaseException:
        ledger.roll_back()  # Half of a landing must not be kept.
        raise
    finally:
        update_folder(ledger)
        remove(out.sources)
        with contextlib.suppress(OSError):
            for checkout in out.checkouts.iterdir():  # Those that a kill or a takeover left.
                if checkout.name.startswith(TRIAL) or ledger.is_done_with(checkout.name):
                    remove(checkout)
            out.checkouts.rmdir()


def _summary(ledger: Ledger, running: int = 0) -> str:
    counts, spent = ledger.counts, ledger.spent
    parts = [f"{counts['done']:,} done", f"{counts['failed']:,} failed"]
    parts += [f"{counts['skipped']:,} skipped"] if counts["skipped"] else []
    parts += [f"{running:,} running"] if running else []
    parts.append(f"{counts['pending'] - running:,} pending")
    if spent:  # Zero may only mean that the model has no known price.
        parts.append(f"${spent:,.2f}" if spent >= 0.1 else f"${spent:.4f}")
    return ", ".join(parts)


class _Progress:
    """Shows a run in ``results.jsonl`` and on stderr: as a bar on a terminal, or else a line now and then."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._written = ledger, ledger.version
        self._total = ledger.left  # Of this run. The jobs of earlier ones say nothing of the pace.
        self._started = self._shown_at = self._write_at = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
            columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("Starting", total=self._total)
            self._bar.start()
            show_diagnostics(lambda text: console.print(f"anvil: {one_line(text)}"))

    def show(self, running: int) -> None:
        ledger, now = self._ledger, time.monotonic()
        if ledger.version != self._written and now > self._write_at:
            write_results(ledger)
            # So writing takes a fiftieth of a run at most, however long the file is.
            pause = max(WRITE_SECS, 50 * (time.monotonic() - now))
            self._written, self._write_at = ledger.version, time.monotonic() + pause
        text = _summary(ledger, running)
        if (ended := self._total - ledger.left) > 0:
            text += f", {datetime.timedelta(seconds=round((now - self._started) / ended * ledger.left))} left"
        if self._bar:
            self._bar.update(self._task, description=text, completed=ended)
        elif now > self._shown_at + LINE_SECS:
            self._shown_at = now
            complain(text)

    def close(self) -> None:
        if self._bar:
            show_diagnostics()
            self._bar.stop()
