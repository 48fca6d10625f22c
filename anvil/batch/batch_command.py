"""``anvil batch``."""

from __future__ import annotations

import contextlib
import logging
import math
import sqlite3
import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import anvil
from anvil.batch.delivery import Delivery
from anvil.batch.folders import TRIAL, OutFolder, machine_id
from anvil.batch.job_file import checked_branch, read_jobs
from anvil.batch.landing import Landing, find_branches
from anvil.batch.ledger import Ledger
from anvil.batch.messages import PoolInfo, Terms
from anvil.batch.options import PoolOptions, number, pool_options
from anvil.batch.processes import WorkerProcesses, stop_on_signals
from anvil.batch.progress import Progress, progress_for, summary
from anvil.batch.remotes import require_git
from anvil.batch.report import print_table
from anvil.batch.results import Results
from anvil.batch.sources import Sources
from anvil.cli.inputs import read_schema
from anvil.cli.terminal import complain
from anvil.config.settings import DEFAULTS, RUNTIME_OPTIONS
from anvil.core.cancel_token import CancelSource
from anvil.locks import file_lock
from anvil.workspace.removal import remove

if TYPE_CHECKING:
    from anvil.batch.coordinator import Coordinator
    from anvil.batch.database import Database

logger = logging.getLogger("anvil")

POLL_SECS = 0.2
BACKLOG_SECS = 0.1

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
    branch, limit = (
        checked_branch(flags["branch"]) if "branch" in flags else None,
        number(flags, "limit", int, 0),
    )
    with contextlib.ExitStack() as cleanup:
        ledger = Ledger(read_jobs(Path(flags["file"]), options.settings.cwd, branch))
        cleanup.callback(ledger.close)
        if "push" in flags and not ledger.planned_branches():
            raise anvil.UsageError(
                "--push needs jobs with a repo, and --branch NAME or a branch of their own."
            )
        _claim(out, cleanup)
        try:
            ledger.open(out.ledger)
            _choose(ledger, flags.get("only", ()), limit, retry_failed="retry_failed" in flags)
            run = _Run(options, terms, out, ledger)
            why_stopped = run.run()
            with contextlib.suppress(OSError):  # With nobody to read the table, the push still counts.
                print_table(out)
            is_delivered = run.deliver(flags)
        except (OSError, sqlite3.Error) as error:
            raise anvil.StoreError(f"The batch's files in {out.path} cannot be used: {error}") from None
        if why_stopped and ledger.counts["pending"]:
            complain(why_stopped)
        complain(f"{summary(ledger.counts, ledger.spent)}. The results are in {out.results}")
        if ledger.counts["failed"]:
            complain("--retry-failed runs the failed jobs again.")
        return 0 if is_delivered and ledger.counts["done"] == ledger.counts.total() else 1


def _choose(ledger: Ledger, only: Sequence[str], limit: float | None, *, retry_failed: bool) -> None:
    """Apply ``--only``, ``--limit`` and ``--retry-failed``. A job that cannot start does not count as one."""
    if only or limit is not None:
        unknown, chosen, will_be_done = set(only), list[str](), set[object]()
        will_be_done.update(entry.job.id for entry in ledger.entries("status = 'done'"))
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


class _Run:
    """Puts the parts of one run together, and stops them in order."""

    def __init__(self, options: PoolOptions, terms: Terms, out: OutFolder, ledger: Ledger) -> None:
        self._options, self._terms, self._out, self._ledger = options, terms, out, ledger
        self._results = Results(out, ledger)
        self._stop, self._news = CancelSource(), threading.Event()
        self._branches = find_branches(ledger)
        self._hears_signals = False

    def run(self) -> str | None:
        """Returns why it stopped, if that was early."""
        ledger, out = self._ledger, self._out
        ledger.arrange(())
        self._results.sort_patches()
        self._results.write()
        if not ledger.left:
            return None
        if ledger.has("cwd") and not self._options.processes:
            raise anvil.UsageError("Jobs with a cwd run on the batch's machine, so --processes cannot be 0.")
        if ledger.has("repo"):
            require_git()
        self._stop.token.on_cancel(self._news.set)
        try:
            return self._run_jobs()
        except BaseException:
            ledger.roll_back()  # Half of a landing must not be kept.
            raise
        finally:
            ledger.arrange(())
            self._results.sort_patches()
            self._results.write()
            remove(out.sources)
            with contextlib.suppress(OSError):
                for checkout in out.checkouts.iterdir():  # Those that a kill or a takeover left.
                    if checkout.name.startswith(TRIAL) or ledger.is_done_with(checkout.name):
                        remove(checkout)
                out.checkouts.rmdir()

    def deliver(self, flags: Mapping[str, Any]) -> bool:
        """Push the branches if that is asked for, or else say where they are.

        Returns whether all went well.
        """
        branches = [(repo, notes) for (repo, _), notes in self._branches.items() if notes.tip != notes.base]
        if "push" not in flags:
            for _, notes in branches:
                if notes.tip != notes.pushed:
                    place = self._out.branches / notes.folder
                    complain(f"The branch {notes.name} of {notes.repo} is in {place} until --push sends it.")
            return True
        if not branches:
            complain("Nothing was pushed, since no job has made a commit.")
        if not self._hears_signals:
            stop_on_signals(self._stop.cancel)
        delivery = Delivery(self._out, self._ledger, flags.get("after_push"), self._options, self._stop.token)
        try:
            again = "retry_after_push" in flags
            return all([delivery.deliver(repo, notes, again=again) for repo, notes in branches])  # noqa: C419
        except anvil.CancelledError:
            complain("Stopped before every branch was delivered. The same command goes on from here.")
            return False
        finally:
            with contextlib.suppress(OSError):
                self._out.checkouts.rmdir()

    def _run_jobs(self) -> str | None:
        options, ledger = self._options, self._ledger
        own = PoolInfo(f"batch-{ledger.id}", machine_id(), options.jobs)
        url = options.database_url or f"sqlite:///{self._out.queue}"
        spec = options.worker_spec(url, own.queue, str(self._out.path))
        with (
            contextlib.closing(WorkerProcesses(spec, options.processes, self._news.set)) as workers,
            contextlib.closing(progress_for(ledger.left)) as progress,
        ):
            stop_on_signals(self._stop.cancel, workers)
            self._hears_signals = True
            # These take a second to import, which the workers are spending too.
            from anvil.batch.coordinator import Coordinator
            from anvil.batch.database import Database, OutageError
            from anvil.batch.queues import Queues

            database = Database(url)
            with database.explained():
                database.wait_while_read_only(self._stop.token.wait)
                database.prepare()
                database.publish(ledger.id, self._terms, ledger.spent)
                queues = Queues(database, ledger.id)
                sources = Sources(self._out.sources, database, ledger.id, self._stop.token)
                results, token = self._results, self._stop.token
                landing = Landing(
                    self._out, ledger, results, sources, options.settings, self._branches, token
                )
                parts = ledger, results, database, queues, sources, landing
                coordinator = Coordinator(
                    *parts, own, workers.wake, keeps_sessions=self._terms.keeps_sessions
                )
                coordinator.reconcile()
                if options.processes:
                    queues.create(own.queue, options.jobs, options.processes)
                workers.begin()
                with contextlib.suppress(anvil.CancelledError):
                    self._follow(coordinator, database, workers, progress)
                workers.close()
                with contextlib.suppress(
                    anvil.CancelledError, *OutageError
                ):  # The next run collects the rest.
                    coordinator.withdraw()
            if self._stop.token.cancelled:
                return "Stopped. The same command goes on from here."
            return workers.failure or coordinator.halt

    def _follow(
        self, coordinator: Coordinator, database: Database, workers: WorkerProcesses, progress: Progress
    ) -> None:
        from anvil.batch.database import OutageError

        token, is_cut_off = self._stop.token, False
        while not (token.cancelled or workers.failure):
            self._news.clear()
            try:
                if is_cut_off:
                    coordinator.reconcile(after_outage=True)
                    is_cut_off = False
                coordinator.step()
            except OutageError as error:
                if not database.is_shared:
                    raise
                if not is_cut_off:
                    logger.warning("%s. Waiting for it.", database.explain(error).rstrip("."))
                is_cut_off = True
                token.wait(1)
                continue
            if coordinator.is_over:
                return
            self._results.refresh()
            progress.show(
                summary(self._ledger.counts, self._ledger.spent, coordinator.running), self._ledger.left
            )
            if coordinator.has_backlog:  # Collecting many at once is cheaper.
                token.wait(BACKLOG_SECS)
            self._news.wait(0 if coordinator.is_busy else POLL_SECS)
