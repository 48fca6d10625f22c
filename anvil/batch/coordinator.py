"""One run of a batch: it feeds jobs to the queues of DBOS, and brings their outcomes to the batch's folder.

Each pool of workers, the batch's own and each ``anvil worker``, has a queue, since DBOS limits the jobs in
flight for a queue and not for a worker. A pool restarts its own processes, and DBOS then recovers their jobs.
When a whole pool falls silent, its jobs are cancelled here and resumed on another queue.
The checks of the branches' merge queue go to the same queues, ahead of the jobs.
"""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection

import msgspec

import anvil
from anvil.batch import transcripts
from anvil.batch.database import SILENCE_SECS, Database
from anvil.batch.folders import TRIAL
from anvil.batch.job_file import Job
from anvil.batch.landing import Landing
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Assignment, Outcome, PoolInfo, Span, without_a_result
from anvil.batch.queues import Queues, session_of
from anvil.batch.remotes import without_secrets
from anvil.batch.results import Results
from anvil.batch.sources import Sources
from anvil.engine.merge_queue import Key

IN_A_ROW = 3
REST_SECS = 60
logger = logging.getLogger("anvil")

SURVEY_SECS = 0.5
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
    """For one thread. After a ``DatabaseError``, ``reconcile`` rebuilds all that it holds in memory."""

    def __init__(
        self,
        ledger: Ledger,
        results: Results,
        database: Database,
        queues: Queues,
        sources: Sources,
        landing: Landing,
        own: PoolInfo,
        wake_own: Callable[[], object],
        *,
        keeps_sessions: bool,
    ) -> None:
        self._landing, self._keeps_sessions = landing, keeps_sessions
        # A check or a repair must not wait behind many jobs.
        self._ahead = 0 if database.is_shared else own.jobs // 4 if ledger.planned_branches() else AHEAD
        self.halt: str | None = None  # Why no more jobs start.
        self._ledger, self._results, self._database = ledger, results, database
        self._queues, self._sources = queues, sources
        self._own, self._wake_own = own, wake_own
        self._others: dict[str, PoolInfo] = {}
        self._mismatched: set[str] = set()
        self._sent: dict[str, _Sent] = {}  # By session.
        self._cancelled: set[str] = set()  # Sessions whose workflow waits to be resumed.
        self._misfires = Misfires()
        self._survey_at = self._trust_until = 0.0

    @property
    def is_over(self) -> bool:
        return not self._ledger.left or bool(self.halt and not self._sent and not self.is_busy)

    @property
    def is_busy(self) -> bool:
        return self._landing.is_busy

    @property
    def running(self) -> int:
        return min(
            sum(not sent.trial for sent in self._sent.values()), sum(pool.jobs for pool in self._pools)
        )

    @property
    def has_backlog(self) -> bool:
        """Whether the batch's own workers have enough to go on with for a while."""
        return len(self._sent) > self._own.jobs + AHEAD // 2

    def reconcile(self, *, after_outage: bool = False) -> None:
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
                continue
            if not self._ledger.entry(key):  # Its outcome stays, in case its line returns to the file.
                unplanned.append(session)
                continue
            self._sent[session] = _Sent(key, queue)
            if queue not in living or workflow.status == "CANCELLED" or not self._ledger.is_chosen(key):
                lost.append(session)
        self._queues.delete(strays)
        self._queues.cancel(unplanned)
        self._take_back(lost)
        self.collect()
        self._ledger.arrange(self._sent)

    def step(self) -> None:
        self.collect()
        if time.monotonic() > self._survey_at:
            self._survey()
            living = {pool.queue for pool in self._pools}
            self._take_back([session for session, sent in self._sent.items() if sent.queue not in living])
        if stale := self._landing.advance():
            self._take_back([session for session, sent in self._sent.items() if sent.trial in stale])
        for pool in self._pools:
            if not self._misfires.is_resting(pool.queue):
                self._feed(pool)
        self._ledger.commit()

    def withdraw(self) -> None:
        """End the run. Workers elsewhere stop its jobs, and keep their sessions for the next."""
        self._take_back(list(self._sent))
        self.collect()
        self._survey()
        self._ledger.commit()
        self._queues.drop(self._own.queue)
        self._database.drop_sources(self._ledger.id)

    def collect(self) -> None:
        ended = []
        for session, outcome in self._queues.outcomes(self._sent):
            ended.append(session)
            sent = self._sent.pop(session)
            if sent.trial:
                self._landing.judge(sent.trial, outcome)
                continue
            self._record(sent.key, outcome)
            if sent.queue in self._others and sum(pool.jobs > 0 for pool in self._pools) > 1:
                self._misfires.note(sent.queue, outcome)
        self._ledger.commit()
        self._queues.delete(ended)

    @property
    def _pools(self) -> list[PoolInfo]:
        """Its own is fed last, to leave it room for the jobs that only it can run."""
        return [*self._others.values(), self._own]

    def _record(self, key: str, outcome: Outcome) -> None:
        if (entry := self._ledger.entry(key)) is None:
            return
        report, notes, now = outcome.report, entry.notes, time.time()
        session = report["session_id"]
        self._results.note_news()
        if session:
            self._ledger.note_usage(
                key, outcome.attempt or session, msgspec.convert(report["usage"], anvil.Usage)
            )
        if outcome.worker and not outcome.untouched:
            notes.worker = outcome.worker
            notes.spans.append(
                Span("repair" if notes.repair else "work", round(now - outcome.seconds, 3), round(now, 3))
            )
        if outcome.status == "pending":
            self._ledger.save(entry)
            self._ledger.take_back(key, report if session else None, untouched=outcome.untouched)
            self.halt = self.halt or outcome.halt
            return
        if outcome.transcript:
            self._keep_transcript(entry, session, outcome.cwd, outcome.transcript)
        entry.report = report if session or not notes.repair else entry.report
        if entry.job.branch:
            self._landing.receive(entry, outcome)
        else:
            self._results.keep_patch(entry, outcome)
            self._results.finish(entry, outcome.status)

    def _keep_transcript(self, entry: Entry, session: str, cwd: str, data: bytes) -> None:
        """Keep it for a repair, which any worker may make, and for ``anvil show`` on this machine."""
        if entry.job.branch:
            self._ledger.keep_transcript(entry.key, data)
        if self._keeps_sessions and entry.machine != self._own.machine:
            try:
                transcripts.adopt(session, cwd, without_secrets(entry.job.prompt), data)
            except anvil.AnvilError as error:
                logger.warning("Job %s: its session cannot be stored here. %s", entry.job.name, error)

    def _survey(self) -> None:
        """Find out which pools live, and what has been spent."""
        self._survey_at = time.monotonic() + SURVEY_SECS
        self._ledger.spent = self._database.spend(self._ledger.id, 0)
        for session, attempt, usage in self._database.take_usage(self._ledger.id):
            self._ledger.note_usage(self._ledger.key_of(session) or "", attempt, usage)
            self._results.note_news()
        others = {}
        for pool, version, is_alive in self._database.pools() if self._database.is_shared else ():
            if not is_alive and time.monotonic() > self._trust_until:
                if pool.queue in self._others:
                    held = (
                        self._ledger.entry(sent.key)
                        for sent in self._sent.values()
                        if sent.queue == pool.queue
                    )
                    names = ", ".join(entry.job.name for entry in held if entry) or "none"
                    logger.warning(
                        "A worker has been silent for %s s. Others take its jobs: %s", SILENCE_SECS, names
                    )
                self._queues.drop(pool.queue)
                self._database.forget_pool(pool.queue)
            elif version == anvil.__version__:
                others[pool.queue] = pool
            elif version not in self._mismatched:
                self._mismatched.add(version)
                logger.warning("A worker gets no jobs: it is Anvil %s, not %s.", version, anvil.__version__)
        self._others = others

    def _take_back(self, sessions: Collection[str]) -> None:
        """Those that have ended meanwhile stay, to be collected."""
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
        room = pool.jobs - sum(sent.queue == pool.queue for sent in self._sent.values())
        room, assignments = room + self._ahead, list[Assignment]()
        while len(assignments) < room and (trial := self._landing.next_trial()):
            assignments += self._assign_trial(*trial, pool)
        if (room := 0 if self.halt else room - len(assignments)) <= 0 and not assignments:
            return
        is_here = pool.machine == self._own.machine
        # An interrupted job waits for a pool that has its session, while there is one.
        elsewhere = {other.machine for other in self._pools if other.jobs} - {pool.machine}
        entries = self._ledger.ready(room, with_cwd=is_here, not_begun_on=elsewhere)
        started = time.monotonic()
        for entry in entries:
            assignments += self._assign(entry, pool)
            if time.monotonic() > started + SURVEY_SECS:  # Let workers start while more is cloned.
                break
        if assignments:
            self._ledger.commit()
            resumed = self._cancelled.intersection(each.session for each in assignments)
            self._cancelled -= resumed
            self._queues.resume(pool.queue, [each for each in assignments if each.session in resumed])
            self._queues.enqueue(pool.queue, [each for each in assignments if each.session not in resumed])
            self._wake_own()

    def _assign(self, entry: Entry, pool: PoolInfo) -> list[Assignment]:
        """Empty if the job fails before it can start."""
        job, notes, commit, origin, share = entry.job, entry.notes, None, None, pool is not self._own
        try:
            if job.cwd and entry.machine not in (None, pool.machine):
                raise anvil.ToolError(_OUT_OF_REACH)
            if job.branch:
                branch = self._landing.branch(job).notes
                commit = notes.start = notes.start or (branch.tip if job.needs else branch.base)
                origin = self._landing.origin(
                    job, notes.repair.draft if notes.repair else commit, share=share
                )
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
        self._results.note_news()
        wants = bool(job.branch) or (self._keeps_sessions and pool.machine != self._own.machine)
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


class Misfires:
    """Counts, for each queue, the jobs in a row that failed before the model had answered.

    A worker that lacks a key fails each job at once, so it would be given nearly all of them.
    """

    def __init__(self) -> None:
        self._streaks = Counter[str]()
        self._resting_until: dict[str, float] = {}

    def note(self, queue: str, outcome: Outcome) -> None:
        if outcome.status == "pending":
            return
        report = outcome.report
        is_misfire = report["stop_reason"] == "error" and not report["usage"]["input_tokens"]
        self._streaks[queue] = self._streaks[queue] + 1 if is_misfire else 0
        if self._streaks[queue] >= IN_A_ROW and not self.is_resting(queue):
            self._resting_until[queue] = time.monotonic() + REST_SECS
            logger.warning("A worker keeps failing jobs at their start. It gets none for %s s.", REST_SECS)

    def is_resting(self, queue: str) -> bool:
        return time.monotonic() < self._resting_until.get(queue, 0)
