"""What a batch has to do and has done, in SQLite, so that its memory does not grow with its jobs.

``plan`` is the file of jobs as this run read it, and is temporary. ``kept.jobs`` lasts, in the batch's
folder: it holds the session and the result of each key. DBOS holds only the jobs that are on their way, so a
batch can go on with another database.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

import anvil
from anvil.batch.database import Database, DatabaseError
from anvil.batch.job_file import Job
from anvil.batch.messages import Status, Terms

FORMAT = 1

# A job is 'ready', 'sent' to a queue, 'held' behind another with its cwd, or 'over' for this run.
_PLAN = """
CREATE TABLE plan (
    position INTEGER PRIMARY KEY, key TEXT UNIQUE, id BLOB, job BLOB, cwd TEXT, state TEXT, is_new INTEGER
);
CREATE INDEX ready ON plan (is_new, position) WHERE state = 'ready';
CREATE INDEX ready_repos ON plan (is_new, position) WHERE state = 'ready' AND cwd IS NULL;
CREATE INDEX held ON plan (cwd, is_new, position) WHERE state = 'held';
"""
# ``starts`` counts the times that a worker may have begun the session, and ``machine`` is where it last was.
_KEPT = f"""
PRAGMA kept.journal_mode = WAL;
PRAGMA kept.synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS kept.batch (id TEXT, spent REAL);
CREATE TABLE IF NOT EXISTS kept.jobs (
    key TEXT PRIMARY KEY, session TEXT UNIQUE, status TEXT, report BLOB, patch TEXT,
    machine TEXT, starts INTEGER
);
PRAGMA kept.user_version = {FORMAT};
"""


class Entry(msgspec.Struct, frozen=True):
    """A job that is ready. ``machine`` is where its session may have begun."""

    key: str
    job: Job
    machine: str | None


class Ledger:
    """For one thread. Changes last once ``commit`` is called."""

    id: str

    def __init__(self, jobs: Iterable[tuple[str, Job]]) -> None:
        self._sql = sqlite3.connect("")
        self._sql.executescript(_PLAN)
        self._sql.executemany(
            "INSERT INTO plan (key, id, job, cwd) VALUES (?, ?, ?, ?)",
            ((key, msgspec.json.encode(job.id), msgspec.json.encode(job), job.cwd) for key, job in jobs),
        )
        self._sql.commit()
        self.counts = Counter[Status]()

    def open(self, path: Path) -> None:
        """Take in what earlier runs did."""
        self._sql.execute("ATTACH ? AS kept", (str(path),))
        if self._one("PRAGMA kept.user_version") > FORMAT:
            raise anvil.UsageError(f"{path} was written by a newer Anvil.")
        self._sql.executescript(_KEPT)
        if self._one("SELECT id FROM batch") is None:
            self._sql.execute("INSERT INTO batch VALUES (?, 0)", (uuid.uuid4().hex,))
        self.id = self._one("SELECT id FROM batch")
        self._sql.execute(
            "INSERT OR IGNORE INTO jobs (key, status, starts) SELECT key, 'pending', 0 FROM plan"
        )
        self.arrange(())

    def commit(self) -> None:
        self._sql.commit()

    def close(self) -> None:
        self._sql.close()

    @property
    def spent(self) -> float:
        """Dollars, over every run."""
        return float(self._one("SELECT spent FROM batch"))

    @spent.setter
    def spent(self, dollars: float) -> None:
        self._sql.execute("UPDATE batch SET spent = ?", (dollars,))

    @property
    def has_cwd_jobs(self) -> bool:
        return bool(self._one("SELECT 1 FROM plan WHERE cwd IS NOT NULL AND state != 'over'"))

    def forget_failures(self) -> None:
        self._sql.execute(
            "UPDATE jobs SET status = 'pending', session = NULL, report = NULL, patch = NULL, starts = 0 "
            "WHERE status = 'failed' AND key IN (SELECT key FROM plan)"
        )
        self.arrange(())

    def arrange(self, sent: Collection[str]) -> None:
        """Work out the state of every job, given the sessions that are in a queue now."""
        self._sql.execute(
            "UPDATE plan SET (is_new, state) = (SELECT starts = 0, CASE WHEN status != 'pending' THEN 'over' "
            "WHEN cwd IS NULL THEN 'ready' ELSE 'held' END FROM jobs WHERE jobs.key = plan.key)"
        )
        self._sql.executemany(
            "UPDATE plan SET state = 'sent' WHERE key = (SELECT key FROM jobs WHERE session = ?)", zip(sent)
        )
        self._sql.execute(
            "UPDATE plan SET state = 'ready' WHERE position IN (SELECT first_value(position) OVER "
            "(PARTITION BY cwd ORDER BY is_new, position) FROM plan WHERE state = 'held' "
            "AND cwd NOT IN (SELECT cwd FROM plan WHERE state = 'sent' AND cwd IS NOT NULL))"
        )
        counted = self._sql.execute("SELECT status, count(*) FROM plan JOIN jobs USING (key) GROUP BY status")
        self.counts = Counter(dict(counted))
        self.commit()

    def ready(self, limit: int, *, with_cwd: bool, not_begun_on: Collection[str]) -> list[Entry]:
        """The next jobs: first those that were interrupted, then in the file's order."""
        rows = self._sql.execute(
            "SELECT key, job, iif(starts, machine, NULL) FROM plan CROSS JOIN jobs USING (key) "
            f"WHERE state = 'ready' {'' if with_cwd else 'AND cwd IS NULL'} "
            "AND NOT (starts AND machine IN (SELECT value FROM json_each(?))) "
            "ORDER BY is_new, position LIMIT ?",
            (msgspec.json.encode(list(not_begun_on)).decode(), limit),
        )
        return [Entry(key, msgspec.json.decode(job, type=Job), machine) for key, job, machine in rows]

    def send(self, key: str, machine: str) -> str:
        """Returns the job's session id. Commit before a worker can get it."""
        self._sql.execute("UPDATE plan SET state = 'sent' WHERE key = ?", (key,))
        session: str = self._one(
            "UPDATE jobs SET session = coalesce(session, ?), machine = ?, starts = starts + 1 WHERE key = ? "
            "RETURNING session",
            str(uuid.uuid4()),
            machine,
            key,
        )
        return session

    def pending_key(self, session: str) -> str | None:
        """Whether or not the job is still in the file."""
        key: str | None = self._one("SELECT key FROM jobs WHERE session = ? AND status = 'pending'", session)
        return key

    def is_planned(self, key: str) -> bool:
        return bool(self._one("SELECT 1 FROM plan WHERE key = ?", key))

    def is_done_with(self, session: str) -> bool:
        """Whether its checkout can go. A job that failed with no patch may have its work there."""
        return bool(self._one("SELECT 1 FROM jobs WHERE session = ? AND patch IS NOT NULL", session))

    def take_back(self, key: str, report: dict[str, Any] | None, *, untouched: bool) -> None:
        """The job is ready again. ``report`` is how far it came."""
        starts = self._one(
            "UPDATE jobs SET starts = max(starts - ?, 0), report = coalesce(?, report) WHERE key = ? "
            "RETURNING starts",
            untouched,
            report and msgspec.json.encode(report),
            key,
        )
        self._sql.execute("UPDATE plan SET state = 'ready', is_new = ? WHERE key = ?", (not starts, key))

    def finish(self, key: str, status: Status, report: dict[str, Any], patch: str | None) -> bytes | None:
        """Returns the job's id as JSON, if it is in the file. The next job of its cwd becomes ready."""
        self._sql.execute(
            "UPDATE jobs SET status = ?, report = ?, patch = ? WHERE key = ?",
            (status, msgspec.json.encode(report), patch, key),
        )
        rows = self._sql.execute("UPDATE plan SET state = 'over' WHERE key = ? RETURNING id, cwd", (key,))
        for job_id, cwd in rows.fetchall():
            self.counts["pending"] -= 1
            self.counts[status] += 1
            self._sql.execute(
                "UPDATE plan SET state = 'ready' WHERE position = (SELECT position FROM plan "
                "WHERE state = 'held' AND cwd = ? ORDER BY is_new, position LIMIT 1)",
                (cwd,),
            )
            return bytes(job_id)
        return None

    def results(self) -> Iterator[tuple[bytes, Status, bytes | None, bool, str | None]]:
        """In the file's order: id and report as JSON, status, whether it has a repo, and its patch."""
        return self._sql.execute(
            "SELECT id, status, report, cwd IS NULL, patch FROM plan CROSS JOIN jobs USING (key) "
            "ORDER BY position"
        )

    def _one(self, statement: str, *values: object) -> Any:
        row = self._sql.execute(statement, values).fetchone()
        return row and row[0]


class BatchMeter:
    """The ``request_meter`` of a worker's runtime. The pace and the total are one row of the database."""

    def __init__(
        self, database: Database, batch: str, terms: Terms, default_model: Callable[[], str]
    ) -> None:
        self.halt: str | None = None  # Why no more requests may start.
        self._database, self._batch, self._terms = database, batch, terms
        self._default_model = default_model
        self._lock = threading.Lock()
        self._reporting = threading.Lock()  # Whoever asks for the total waits for what is on its way there.
        self._unreported = 0.0

    def admit(self, model: str, is_priced: bool) -> float:
        if self._terms.max_total_cost_usd is not None and not is_priced:
            problem = f"--max-total-cost-usd needs the price of {model}. Set it under prices in the config."
            with contextlib.suppress(anvil.ConfigError):
                if model == self._default_model():  # Any other fails only the job that names it.
                    self.halt = problem
            raise anvil.AnvilError(problem)
        self.confirm()
        if not self._terms.requests_per_minute:
            return 0
        interval = 60 / self._terms.requests_per_minute
        return self._database.patiently(lambda: self._database.book_request(self._batch, interval))

    def confirm(self) -> None:
        if self.is_exhausted():
            raise anvil.AnvilError(self.halt)

    def add(self, usage: anvil.Usage) -> None:
        with self._lock:
            self._unreported += usage.cost_usd or 0

    def is_exhausted(self) -> bool:
        limit = self._terms.max_total_cost_usd
        if limit is not None and not self.halt and (spent := self._database.patiently(self._total)) >= limit:
            self.halt = f"The batch has spent ${spent:g}, of a limit of ${limit:g} (--max-total-cost-usd)."
        return self.halt is not None

    def report(self) -> None:
        """Add what has been spent here to the batch's total. Raises ``DatabaseError``."""
        if self._unreported:
            self._total()

    def _total(self) -> float:
        with self._reporting:
            with self._lock:
                dollars, self._unreported = self._unreported, 0
            try:
                return round(self._database.spend(self._batch, dollars), 9)
            except DatabaseError:
                self.add(anvil.Usage(cost_usd=dollars))
                raise
