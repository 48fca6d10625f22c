"""One run of a batch: it feeds jobs to the queues of DBOS, and brings their outcomes to the batch's folder.

Each pool of workers, the batch's own and each ``anvil worker``, has a queue, since DBOS limits the jobs in
flight for a queue and not for a worker. A pool restarts its own processes, and DBOS then recovers their jobs.
When a whole pool falls silent, its jobs are cancelled here and resumed on another queue.
The checks of the branches' merge queue go to the same queues, ahead of the jobs.
"""

from __future__ import annotations

import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection

import msgspec

import anvil
from anvil.batch import transcripts
from anvil.batch.branch import Branches
from anvil.batch.database import SILENCE_SECS, BatchTables, Database, OutageError, Workflows, session_of
from anvil.batch.folders import TRIAL
from anvil.batch.git import without_secrets
from anvil.batch.job_file import Job
from anvil.batch.landing import Landing
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Assignment, Outcome, PoolInfo, Span, Terms, without_a_result
from anvil.batch.pool import Pool
from anvil.batch.results import keep_patch
from anvil.batch.sources import Sources
from anvil.engine.merge_queue import Key

logger = logging.getLogger("anvil")

POLL_SECS = 0.2
BACKLOG_SECS = 0.1
SURVEY_SECS = 0.5
MAX_MISFIRES = 3
REST_SECS = 60
# With no other pool to take them, jobs may as well wait in the queue, where a worker finds them at once.
AHEAD = 64

_OUT_OF_REACH = (
    "It was interrupted on a machine whose stored sessions are out of reach. Starting again in place could "
    "repeat what it changed. --retry-failed does that."
)


class _Sent(msgspec.Struct, frozen=True):
    key: str  # Of the job. A trial has none.
    queue: str
    trial: Key | None = None


class Coordinator:
    """Runs a ledger's jobs on one thread. After an outage, ``_reconcile`` rebuilds what it has in memory."""

    def __init__(
        self,
        ledger: Ledger,
        branches: Branches,
        database: Database,
        pool: Pool,
        terms: Terms,
        token: anvil.CancelToken,
    ) -> None:
        self._ledger, self._database, self._terms, self._token = ledger, database, terms, token
        self._pool, self._own = pool, pool.info
        self._tables, self._queues = BatchTables(database, ledger.id), Workflows(database, ledger.id)
        self._sources = Sources(ledger.out.sources, self._tables, token)
        self._landing = Landing(ledger, self._sources, pool.options.settings, branches, token)
        ahead = self._own.jobs // 4 if ledger.planned_branches() else AHEAD  # Checks must not wait long.
        self._ahead = 0 if database.is_shared else ahead
        self._halt: str | None = None  # Why no more jobs start.
        self._others: dict[str, PoolInfo] = {}
        self._mismatched: set[str] = set()
        self._sent: dict[str, _Sent] = {}  # By session.
        self._cancelled: set[str] = set()  # Sessions whose workflow waits to be resumed.
        self._misfires = Counter[str]()  # By queue.
        self._resting_until: dict[str, float] = {}
        self._survey_at = self._trust_until = 0.0

    def run(self, show: Callable[[int], object]) -> str | None:
        """Run the jobs, telling ``show`` how many are running. Returns why it stopped, if that was early."""
        pool = self._pool
        self._token.on_cancel(pool.news.set)
        self._tables.publish(self._terms, self._ledger.spent)
        self._reconcile()
        if pool.options.processes:
            self._database.create_queue(self._own, pool.options.processes)
        pool.begin()
        with contextlib.suppress(anvil.CancelledError):
            self._follow(show)
        pool.close()
        with contextlib.suppress(anvil.CancelledError, *OutageError):  # The next run collects the rest.
            self._take_back(list(self._sent))  # Workers elsewhere stop these, and keep their sessions.
            self._collect()
            self._survey()
            self._ledger.commit()
            self._database.drop_pool(self._own.queue)
            self._tables.drop_sources()
        if self._token.cancelled:
            return "Stopped. The same command goes on from here."
        return pool.failure or self._halt

    def _follow(self, show: Callable[[int], object]) -> None:
        is_cut_off = False
        while not (self._token.cancelled or self._pool.failure):
            self._pool.news.clear()
            try:
                if is_cut_off:
                    self._reconcile(after_outage=True)
                    is_cut_off = False
                self._step()
            except OutageError as error:
                if not self._database.is_shared:
                    raise
                if not is_cut_off:
                    logger.warning("%s. Waiting for it.", self._database.explain(error).rstrip("."))
                is_cut_off = True
                self._token.wait(1)
                continue
            if not self._ledger.left or (self._halt and not self._sent and not self._landing.is_busy):
                return
            jobs = sum(not sent.trial for sent in self._sent.values())
            show(min(jobs, sum(pool.jobs for pool in self._pools)))
            if len(self._sent) > self._own.jobs + AHEAD // 2:  # Workers have enough, so collect many at once.
                self._token.wait(BACKLOG_SECS)
            self._pool.news.wait(0 if self._landing.is_busy else POLL_SECS)

    def _reconcile(self, *, after_outage: bool = False) -> None:
        """Take up what is in the queues. Jobs that living workers have are left with them."""
        if after_outage:  # The pools have been cut off too.
            self._trust_until = time.monotonic() + SILENCE_SECS
        self._landing.forget_trials()
        self._sent, self._cancelled = {}, set()
        self._survey()
        living = {*self._others, *([self._own.queue] if after_outage else [])}
        strays, unplanned, lost = [], [], []
        for workflow in self._queues.everything():
            session, queue = session_of(workflow), workflow.queue_name or ""
            if (key := self._ledger.key_of(session, unfinished=True)) is None:
                strays.append(session)
            elif not self._ledger.entry(key):  # Its outcome stays, in case its line returns to the file.
                unplanned.append(session)
            else:
                self._sent[session] = _Sent(key, queue)
                if queue not in living or workflow.status == "CANCELLED" or not self._ledger.is_chosen(key):
                    lost.append(session)
        self._queues.delete(strays)
        self._queues.cancel(unplanned)
        self._take_back(lost)
        self._collect()
        self._ledger.arrange(self._sent)

    def _step(self) -> None:
        self._collect()
        if time.monotonic() > self._survey_at:
            self._survey()
            living = {pool.queue for pool in self._pools}
            self._take_back([session for session, sent in self._sent.items() if sent.queue not in living])
        if stale := self._landing.advance():
            self._take_back([session for session, sent in self._sent.items() if sent.trial in stale])
        for pool in self._pools:
            if not self._is_resting(pool.queue):
                self._feed(pool)
        self._ledger.commit()

    def _collect(self) -> None:
        ended = []
        for session, outcome in self._queues.outcomes(self._sent):
            ended.append(session)
            sent = self._sent.pop(session)
            if sent.trial:
                self._landing.judge(sent.trial, outcome)
                continue
            self._record(sent.key, outcome)
            if sent.queue in self._others and sum(pool.jobs > 0 for pool in self._pools) > 1:
                self._count_misfire(sent.queue, outcome)
        self._ledger.commit()
        self._queues.delete(ended)

    @property
    def _pools(self) -> list[PoolInfo]:
        """The living pools. The batch's own is fed last, to leave it room for jobs that only it can run."""
        return [*self._others.values(), self._own]

    def _count_misfire(self, queue: str, outcome: Outcome) -> None:
        """Rest a pool whose jobs keep failing before the model has answered.

        A worker that lacks a key fails each job at once, so it would be given nearly all of them.
        """
        if outcome.status == "pending":
            return
        is_misfire = outcome.report["stop_reason"] == "error" and not outcome.report["usage"]["input_tokens"]
        self._misfires[queue] = self._misfires[queue] + 1 if is_misfire else 0
        if self._misfires[queue] >= MAX_MISFIRES and not self._is_resting(queue):
            self._resting_until[queue] = time.monotonic() + REST_SECS
            logger.warning("A worker keeps failing jobs at their start. It gets none for %s s.", REST_SECS)

    def _is_resting(self, queue: str) -> bool:
        return time.monotonic() < self._resting_until.get(queue, 0)

    def _record(self, key: str, outcome: Outcome) -> None:
        if (entry := self._ledger.entry(key)) is None:
            return
        report, notes, now = outcome.report, entry.notes, time.time()
        if session := report["session_id"]:
            usage = msgspec.convert(report["usage"], anvil.Usage)
            self._ledger.note_usage(key, outcome.attempt or session, usage)
        if outcome.worker and not outcome.untouched:
            span = Span("repair" if notes.repair else "work", round(now - outcome.seconds, 3), round(now, 3))
            notes.worker, notes.spans = outcome.worker, [*notes.spans, span]
        if outcome.status == "pending":
            self._ledger.save(entry)
            self._ledger.take_back(key, report if session else None, untouched=outcome.untouched)
            self._halt = self._halt or outcome.halt
            return
        if outcome.transcript:
            self._keep_transcript(entry, session, outcome.cwd, outcome.transcript)
        entry.report = report if session or not notes.repair else entry.report
        if entry.job.branch:
            self._landing.receive(entry, outcome)
        else:
            keep_patch(self._ledger.out, entry, outcome)
            self._ledger.finish(entry, outcome.status)

    def _keep_transcript(self, entry: Entry, session: str, cwd: str, data: bytes) -> None:
        """Keep a session for a repair, which any worker may make, and for ``anvil show`` here."""
        if entry.job.branch:
            self._ledger.keep_transcript(entry.key, data)
        if self._terms.keeps_sessions and entry.machine != self._own.machine:
            try:
                transcripts.adopt(session, cwd, without_secrets(entry.job.prompt), data)
            except anvil.AnvilError as error:
                logger.warning("Job %s: its session cannot be stored here. %s", entry.job.name, error)

    def _survey(self) -> None:
        """Find out which pools live, and what has been spent."""
        self._survey_at = time.monotonic() + SURVEY_SECS
        self._ledger.spent = self._tables.spend(0)
        for session, attempt, usage in self._tables.take_usage():
            self._ledger.note_usage(self._ledger.key_of(session) or "", attempt, usage)
        others = {}
        for pool, version, is_alive in self._database.pools() if self._database.is_shared else ():
            if not is_alive and time.monotonic() > self._trust_until:
                if pool.queue in self._others:
                    keys = (sent.key for sent in self._sent.values() if sent.queue == pool.queue)
                    names = ", ".join(entry.job.name for entry in map(self._ledger.entry, keys) if entry)
                    silent = f"A worker has been silent for {SILENCE_SECS} s."
                    logger.warning("%s Others take its jobs: %s", silent, names or "none")
                self._database.drop_pool(pool.queue)
            elif version == anvil.__version__:
                others[pool.queue] = pool
            elif version not in self._mismatched:
                self._mismatched.add(version)
                logger.warning("A worker gets no jobs: it is Anvil %s, not %s.", version, anvil.__version__)
        self._others = others

    def _take_back(self, sessions: Collection[str]) -> None:
        """Take jobs and trials from their workers. Those that have ended meanwhile stay, to be collected."""
        untouched = []
        for workflow in self._queues.cancel(sessions):
            session, was_claimed = session_of(workflow), workflow.executor_id is not None
            if (sent := self._sent.pop(session)).trial:
                self._landing.judge(sent.trial, None)
            else:
                self._ledger.take_back(sent.key, None, untouched=not was_claimed)
            if was_claimed and not sent.trial:
                self._cancelled.add(session)
            else:
                untouched.append(session)
        self._queues.delete(untouched)
        self._ledger.commit()

    def _feed(self, pool: PoolInfo) -> None:
        room = pool.jobs + self._ahead - sum(sent.queue == pool.queue for sent in self._sent.values())
        assignments: list[Assignment] = []
        while len(assignments) < room and (trial := self._landing.next_trial()):
            assignments += self._assign_trial(*trial, pool)
        room = 0 if self._halt else room - len(assignments)
        if room <= 0 and not assignments:
            return
        is_here = pool.machine == self._own.machine
        # An interrupted job waits for a pool that has its session, while there is one.
        elsewhere = {other.machine for other in self._pools if other.jobs} - {pool.machine}
        started = time.monotonic()
        for entry in self._ledger.ready(room, with_cwd=is_here, not_begun_on=elsewhere):
            assignments += self._assign(entry, pool)
            if time.monotonic() > started + SURVEY_SECS:  # Let workers start while more is cloned.
                break
        if assignments:
            self._ledger.commit()
            resumed = self._cancelled.intersection(each.session for each in assignments)
            self._cancelled -= resumed
            self._queues.resume(pool.queue, [each for each in assignments if each.session in resumed])
            self._queues.enqueue(pool.queue, [each for each in assignments if each.session not in resumed])
            self._pool.wake()

    def _assign(self, entry: Entry, pool: PoolInfo) -> list[Assignment]:
        """Return the job's one assignment, or none if it fails before it can start."""
        job, notes, commit, origin, share = entry.job, entry.notes, None, None, pool is not self._own
        try:
            if job.cwd and entry.machine not in (None, pool.machine):
                raise anvil.ToolError(_OUT_OF_REACH)
            if job.branch:
                branch = self._landing.branch(job).notes
                commit = notes.start = notes.start or (branch.tip if job.needs else branch.base)
                latest = notes.repair.draft if notes.repair else commit
                origin = self._landing.origin(job, latest, share=share)
            elif job.repo:
                commit = self._sources.commit(job.repo, job.revision or "HEAD")
                origin = self._sources.origin(job.repo, commit, job.name, share=share)
        except anvil.ToolError as error:
            self._record(entry.key, without_a_result("failed", str(error)))
            return []
        notes.sent_at, transcript = round(time.time(), 3), None
        self._ledger.save(entry)
        session = self._ledger.send(entry.key, pool.machine)
        if notes.repair:
            transcript = self._ledger.transcript(entry.key) or transcripts.export(session)
            if transcript:  # The stored session is about to grow.
                self._ledger.keep_transcript(entry.key, transcript)
        self._sent[session] = _Sent(entry.key, pool.queue)
        wants = bool(job.branch) or (self._terms.keeps_sessions and pool.machine != self._own.machine)
        return [
            Assignment(self._ledger.id, session, job, commit, origin, None, notes.repair, transcript, wants)
        ]

    def _assign_trial(self, key: Key, job: Job, pool: PoolInfo) -> list[Assignment]:
        commit, command = key
        try:
            origin = self._landing.origin(job, commit, share=pool is not self._own)
        except anvil.ToolError as error:
            self._landing.judge(key, without_a_result("failed", str(error)))
            return []
        self._sent[name := f"{TRIAL}{uuid.uuid4()}"] = _Sent("", pool.queue, key)
        return [Assignment(self._ledger.id, name, job, commit, origin, command)]
