"""What a batch has to do and has done, in SQLite, so that its memory does not grow with its jobs.

``plan`` is the file of jobs as this run read it, and is temporary. The tables of ``kept`` last, in the
batch's folder. DBOS holds only the jobs that are on their way, so a batch can go on with another database.
"""

from __future__ import annotations

import logging
import sqlite3
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import msgspec

import anvil
from anvil.batch.folders import OutFolder
from anvil.batch.job_file import Job, JobId
from anvil.batch.messages import Change, Repair, Span, Status
from anvil.batch.report import cause_of

logger = logging.getLogger("anvil")

FORMAT = 2


class JobNotes(msgspec.Struct, omit_defaults=True):
    """What is kept of a job besides its status, report and patch. It is JSON: a new field needs a default."""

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


# A job is 'ready', 'sent' to a queue, 'held' behind another with its cwd, 'waiting' for one that it needs,
# 'landing' in its branch's merge queue, 'skipped' since a need failed, left 'out' of this run, or 'over'.
_PLAN = """
CREATE TABLE plan (
    position INTEGER PRIMARY KEY, key TEXT UNIQUE, id BLOB UNIQUE, job BLOB, cwd TEXT, repo TEXT, branch TEXT,
    state TEXT, is_new INTEGER, is_chosen INTEGER DEFAULT 1
);
CREATE TABLE needs (key TEXT, need BLOB);
CREATE INDEX needing ON needs (key);
CREATE INDEX needed ON needs (need);
CREATE INDEX ready ON plan (is_new, position) WHERE state = 'ready';
CREATE INDEX ready_repos ON plan (is_new, position) WHERE state = 'ready' AND cwd IS NULL;
CREATE INDEX in_place ON plan (cwd, state, is_new, position) WHERE cwd IS NOT NULL;
CREATE INDEX lined_up ON plan (repo, branch, position) WHERE state NOT IN ('over', 'skipped', 'out');
CREATE INDEX landing ON plan (repo, branch) WHERE state = 'landing';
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
CREATE TABLE IF NOT EXISTS kept.notes (key TEXT PRIMARY KEY, id BLOB, notes BLOB);
CREATE TABLE IF NOT EXISTS kept.transcripts (key TEXT PRIMARY KEY, data BLOB);
CREATE TABLE IF NOT EXISTS kept.costs (
    id BLOB, attempt TEXT, tokens INTEGER, usage BLOB, UNIQUE (id, attempt)
);
CREATE TABLE IF NOT EXISTS kept.branches (folder TEXT PRIMARY KEY, notes BLOB);
PRAGMA kept.user_version = {FORMAT};
"""
_ENTRIES = """SELECT key, job, state, status, iif(starts, machine, NULL), report, patch, notes
    FROM plan CROSS JOIN jobs USING (key) CROSS JOIN notes USING (key)"""
_HAS_TO_WAIT = """EXISTS (SELECT 1 FROM needs JOIN plan AS other ON other.id = need
    JOIN jobs AS its ON its.key = other.key WHERE needs.key = plan.key AND its.status != 'done')"""
_IS_PROPOSED = "json_extract(CAST(notes AS TEXT), '$.is_proposed') IS 1"
_IS_LEFT = "state NOT IN ('over', 'skipped', 'out')"  # This run has still to end it.


class Entry(msgspec.Struct):
    """A job of the file, as far as it has come. ``machine`` is where its session may have begun."""

    key: str
    job: Job
    state: str
    status: Status
    machine: str | None
    report: dict[str, Any] | None
    patch: str | None
    notes: JobNotes


class Ledger:
    """The ledger of the batch in ``out``, for one thread. Changes last once ``commit`` is called."""

    id: str

    def __init__(self, out: OutFolder, jobs: Iterable[tuple[str, Job]]) -> None:
        self.out = out
        self._sql = sqlite3.connect("")
        self._sql.executescript(_PLAN)
        for key, job in jobs:
            self._sql.execute(
                "INSERT INTO plan (key, id, job, cwd, repo, branch) VALUES (?, ?, ?, ?, ?, ?)",
                (key, _id(job.id), msgspec.json.encode(job), job.cwd, job.repo, job.branch),
            )
            self._sql.executemany("INSERT INTO needs VALUES (?, ?)", ((key, _id(n)) for n in job.needs))
        self._sql.commit()
        self.counts = Counter[Status]()
        self.left = 0  # The jobs that this run has still to end.

    def open(self) -> None:
        """Take in what earlier runs did."""
        self._sql.execute("ATTACH ? AS kept", (str(self.out.ledger),))
        if self._one("PRAGMA kept.user_version") > FORMAT:
            raise anvil.UsageError(f"{self.out.ledger} was written by a newer Anvil.")
        self._sql.executescript(_KEPT)
        if self._one("SELECT id FROM batch") is None:
            self._sql.execute("INSERT INTO batch VALUES (?, 0)", (uuid.uuid4().hex,))
        self.id = self._one("SELECT id FROM batch")
        self._sql.execute(
            "INSERT OR IGNORE INTO jobs (key, status, starts) SELECT key, 'pending', 0 FROM plan"
        )
        of_format_1 = self._sql.execute(
            "SELECT key, session, report FROM plan JOIN jobs USING (key) "
            "WHERE report IS NOT NULL AND key NOT IN (SELECT key FROM notes)"
        ).fetchall()
        self._sql.execute("INSERT OR IGNORE INTO notes SELECT key, id, CAST('{}' AS BLOB) FROM plan")
        for key, session, report in of_format_1:
            self.note_usage(key, session or key, msgspec.convert(_json(report)["usage"], anvil.Usage))
        self.arrange(())

    @property
    def version(self) -> int:
        """A number that grows with every change."""
        return self._sql.total_changes

    def commit(self) -> None:
        self._sql.commit()

    def roll_back(self) -> None:
        self._sql.rollback()

    def close(self) -> None:
        self._sql.close()

    # Costs

    @property
    def spent(self) -> float:
        """Dollars, over every run."""
        return float(self._one("SELECT spent FROM batch"))

    @spent.setter
    def spent(self, dollars: float) -> None:
        self._sql.execute("UPDATE batch SET spent = :spent WHERE spent != :spent", {"spent": dollars})

    def note_usage(self, key: str, attempt: str, usage: anvil.Usage) -> None:
        """Keep what one attempt at a job has used so far. Reports of it may come in any order."""
        self._sql.execute(
            "INSERT INTO costs SELECT id, ?, ?, ? FROM notes WHERE key = ? ON CONFLICT (id, attempt) "
            "DO UPDATE SET tokens = excluded.tokens, usage = excluded.usage WHERE excluded.tokens >= tokens",
            (attempt, usage.input_tokens + usage.output_tokens, msgspec.json.encode(usage), key),
        )

    def usage(self, job_id: JobId) -> anvil.Usage:
        """Add up every attempt at the job with this id, whatever its line said at the time."""
        rows = self._sql.execute("SELECT usage FROM costs WHERE id = ?", (_id(job_id),))
        return sum((msgspec.json.decode(usage, type=anvil.Usage) for (usage,) in rows), anvil.Usage())

    # The plan

    def has(self, column: str) -> bool:
        """Tell whether a job that this run has still to end has a ``cwd``, or a ``repo``."""
        return bool(self._one(f"SELECT 1 FROM plan WHERE {column} IS NOT NULL AND {_IS_LEFT}"))

    def choose(self, keys: Iterable[str]) -> None:
        """Leave all other jobs out of this run. Call ``arrange`` afterwards."""
        self._sql.execute("UPDATE plan SET is_chosen = 0")
        self._sql.executemany("UPDATE plan SET is_chosen = 1 WHERE key = ?", zip(keys))

    def forget_failures(self) -> None:
        """Have the chosen jobs that failed start again. Call ``arrange`` afterwards."""
        failed = "SELECT key FROM plan JOIN jobs USING (key) WHERE status = 'failed' AND is_chosen"
        self._sql.execute(f"UPDATE notes SET notes = CAST('{{}}' AS BLOB) WHERE key IN ({failed})")
        self._sql.execute(
            "UPDATE jobs SET status = 'pending', session = NULL, report = NULL, patch = NULL, starts = 0 "
            f"WHERE key IN ({failed})"
        )

    def arrange(self, sent: Collection[str]) -> None:
        """Work out the state of every job, given the sessions that are in a queue now."""
        self._sql.execute(
            "UPDATE plan SET (is_new, state) = (SELECT starts = 0, CASE WHEN status != 'pending' THEN 'over' "
            f"WHEN NOT is_chosen THEN 'out' WHEN {_IS_PROPOSED} THEN 'landing' "
            f"WHEN {_HAS_TO_WAIT} THEN 'waiting' WHEN cwd IS NULL THEN 'ready' ELSE 'held' END "
            "FROM jobs JOIN notes USING (key) WHERE jobs.key = plan.key)"
        )
        self._sql.executemany(
            "UPDATE plan SET state = 'sent' WHERE key = (SELECT key FROM jobs WHERE session = ?)", zip(sent)
        )
        self._pass_down("skipped", "SELECT id FROM plan JOIN jobs USING (key) WHERE status = 'failed'")
        self._pass_down("out", "SELECT id FROM plan WHERE state = 'out'")
        for (cwd,) in self._sql.execute("SELECT DISTINCT cwd FROM plan WHERE state = 'held'").fetchall():
            self._give_turn(cwd)
        self._count()
        self.commit()

    def entries(self, condition: str = "1", *values: object, limit: int = -1) -> Iterator[Entry]:
        """Yield the jobs that meet a condition in SQL, in the file's order."""
        query = f"{_ENTRIES} WHERE {condition} ORDER BY position LIMIT {limit}"
        return map(_entry, self._sql.execute(query, values))

    def entry(self, key: str) -> Entry | None:
        """Return None for a job that is no longer in the file."""
        return next(self.entries("key = ?", key), None)

    def ready(self, limit: int, *, with_cwd: bool, not_begun_on: Collection[str]) -> list[Entry]:
        """Return the next jobs: first those that were interrupted or sent back, then in the file's order."""
        rows = self._sql.execute(
            f"{_ENTRIES} WHERE state = 'ready' {'' if with_cwd else 'AND cwd IS NULL'} AND NOT "
            "(starts AND machine IN (SELECT value FROM json_each(?))) ORDER BY is_new, position LIMIT ?",
            (msgspec.json.encode(list(not_begun_on)).decode(), limit),
        )
        return list(map(_entry, rows))

    def send(self, key: str, machine: str) -> str:
        """Note that a job goes to a machine, and return its session's id. Commit before a worker gets it."""
        self._sql.execute("UPDATE plan SET state = 'sent' WHERE key = ?", (key,))
        session: str = self._one(
            "UPDATE jobs SET session = coalesce(session, ?), machine = ?, starts = starts + 1 WHERE key = ? "
            "RETURNING session",
            *(str(uuid.uuid4()), machine, key),
        )
        return session

    def key_of(self, session: str, *, unfinished: bool = False) -> str | None:
        """Find a session's job, in the file or not. With ``unfinished``, only if a worker still owes it."""
        more = f"AND status = 'pending' AND NOT {_IS_PROPOSED}" if unfinished else ""
        query = f"SELECT key FROM jobs LEFT JOIN notes USING (key) WHERE session = ? {more}"
        key: str | None = self._one(query, session)
        return key

    def is_chosen(self, key: str) -> bool:
        return bool(self._one("SELECT is_chosen FROM plan WHERE key = ?", key))

    def is_done_with(self, session: str) -> bool:
        """Tell whether its checkout can go. One that an error names holds work that is in no patch."""
        query = "SELECT report FROM jobs WHERE session = ? AND patch IS NOT NULL AND status != 'pending'"
        report = _json(self._one(query, session))
        return bool(report) and session not in (report["error"] or "")

    def take_back(self, key: str, report: dict[str, Any] | None, *, untouched: bool) -> None:
        """Make the job ready again. ``report`` is how far it came."""
        starts = self._one(
            "UPDATE jobs SET starts = max(starts - ?, 0), report = coalesce(?, report) WHERE key = ? "
            "RETURNING starts",
            *(untouched, report and msgspec.json.encode(report), key),
        )
        self._sql.execute("UPDATE plan SET state = 'ready', is_new = ? WHERE key = ?", (not starts, key))

    def save(self, entry: Entry) -> None:
        """Keep what has changed in an entry. For one that has ended, call ``finish``."""
        report = entry.report and msgspec.json.encode(entry.report)
        self._sql.execute(
            "UPDATE jobs SET status = ?, report = ?, patch = ? WHERE key = ?",
            (entry.status, report, entry.patch, entry.key),
        )
        self._sql.execute(
            "UPDATE notes SET notes = ? WHERE key = ?", (msgspec.json.encode(entry.notes), entry.key)
        )
        self._sql.execute("UPDATE plan SET state = ? WHERE key = ?", (entry.state, entry.key))

    def finish(self, entry: Entry, status: Status) -> None:
        """End a job. Those that waited for it become ready, or are skipped."""
        was_counted = entry.state not in ("out", "skipped")
        entry.status, entry.state, entry.notes.is_proposed, entry.notes.repair = status, "over", False, None
        self.save(entry)
        self._sql.execute("DELETE FROM transcripts WHERE key = ?", (entry.key,))
        job_id, folders = _id(entry.job.id), {entry.job.cwd}
        self.counts["pending"] -= 1
        self.counts[status] += 1
        self.left -= was_counted
        if status == "failed" and entry.report:
            logger.warning("Job %s failed: %s", entry.job.name, cause_of(entry.report["error"], 300))
        if status == "done":
            freed = self._sql.execute(
                "UPDATE plan SET state = iif(cwd IS NULL, 'ready', 'held') WHERE key IN "
                f"(SELECT key FROM needs WHERE need = ?) AND state = 'waiting' AND NOT {_HAS_TO_WAIT} "
                "RETURNING cwd",
                (job_id,),
            )
            folders.update(cwd for (cwd,) in freed.fetchall())
        elif self._one("SELECT 1 FROM needs WHERE need = ?", job_id):
            self._pass_down("skipped", "SELECT ?", job_id)
            self._count()
        for cwd in filter(None, folders):
            self._give_turn(cwd)

    def unmet_needs(self, key: str) -> list[JobId]:
        rows = self._sql.execute(
            "SELECT need FROM needs JOIN plan ON id = need JOIN jobs ON jobs.key = plan.key "
            "WHERE needs.key = ? AND (status = 'failed' OR state = 'skipped')",
            (key,),
        )
        return [_json(need) for (need,) in rows]

    def patches(self) -> Iterator[tuple[str, bool]]:
        """Yield the patch of every job so far, and whether it is current: no other line has taken its id."""
        return self._sql.execute(
            "SELECT patch, key IN (SELECT key FROM plan) OR coalesce(id NOT IN (SELECT id FROM plan), 1) "
            "FROM jobs LEFT JOIN notes USING (key) WHERE patch IS NOT NULL"
        )

    # Branches

    def branches(self) -> list[BranchNotes]:
        rows = self._sql.execute("SELECT notes FROM branches")
        return [msgspec.json.decode(notes, type=BranchNotes) for (notes,) in rows]

    def save_branch(self, notes: BranchNotes) -> None:
        self._sql.execute("REPLACE INTO branches VALUES (?, ?)", (notes.folder, msgspec.json.encode(notes)))

    def planned_branches(self, *, landing: bool = False) -> list[tuple[str, str]]:
        """List each repository and branch of the file, or only those for which a change waits."""
        condition = "state = 'landing'" if landing else "branch IS NOT NULL"
        return self._sql.execute(f"SELECT DISTINCT repo, branch FROM plan WHERE {condition}").fetchall()

    def lined_up(self, repo: str, branch: str, limit: int) -> list[Entry]:
        """Return the jobs that are next to land on a branch in this run."""
        return list(self.entries(f"repo = ? AND branch = ? AND {_IS_LEFT}", repo, branch, limit=limit))

    def keep_transcript(self, key: str, data: bytes) -> None:
        self._sql.execute("REPLACE INTO transcripts VALUES (?, ?)", (key, data))

    def transcript(self, key: str) -> bytes | None:
        data: bytes | None = self._one("SELECT data FROM transcripts WHERE key = ?", key)
        return data

    def _pass_down(self, state: str, causes: str, *values: object) -> None:
        """Give a state to the jobs that cannot start without those whose ids ``causes`` selects."""
        step = "FROM needs JOIN plan USING (key) {} AND state IN ('waiting', 'out')"
        self._sql.execute(
            f"WITH RECURSIVE blocked (id) AS (SELECT id {step.format(f'WHERE need IN ({causes})')} UNION "
            f"SELECT plan.id {step.format('JOIN blocked WHERE need = blocked.id')}) "
            "UPDATE plan SET state = ? WHERE id IN blocked",
            (*values, state),
        )

    def _give_turn(self, cwd: str) -> None:
        self._sql.execute(
            "UPDATE plan SET state = 'ready' WHERE position = (SELECT position FROM plan "
            "WHERE cwd = :cwd AND state = 'held' ORDER BY is_new, position LIMIT 1) "
            "AND NOT EXISTS (SELECT 1 FROM plan WHERE cwd = :cwd AND state IN ('ready', 'sent'))",
            {"cwd": cwd},
        )

    def _count(self) -> None:
        status = "iif(state = 'skipped', state, status)"
        counted = self._sql.execute(f"SELECT {status}, count(*) FROM plan JOIN jobs USING (key) GROUP BY 1")
        self.counts = Counter(dict(counted))
        self.left = self._one(f"SELECT count(*) FROM plan WHERE {_IS_LEFT}")

    def _one(self, statement: str, *values: object) -> Any:
        row = self._sql.execute(statement, values).fetchone()
        return row and row[0]


def _id(job_id: JobId) -> bytes:
    """Encode an id so that 1 and 1.0 are the same, as they are in the file."""
    return msgspec.json.encode(int(job_id) if isinstance(job_id, float) and job_id.is_integer() else job_id)


def _json(data: bytes | None) -> Any:
    return data and msgspec.json.decode(data)


def _entry(row: tuple[Any, ...]) -> Entry:
    key, job, state, status, machine, report, patch, notes = row
    job, notes = msgspec.json.decode(job, type=Job), msgspec.json.decode(notes, type=JobNotes)
    return Entry(key, job, state, status, machine, _json(report), patch, notes)
