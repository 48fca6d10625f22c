"""One run of a batch: it feeds jobs to the queues of DBOS, and brings their outcomes to the batch's folder.

Each pool of workers, the batch's own and each ``anvil worker``, has a queue, since DBOS limits the jobs in
flight for a queue and not for a worker. A pool restarts its own processes, and DBOS then recovers their jobs.
When a whole pool falls silent, its jobs are cancelled here and resumed on another queue.

It fails each job at once, so it would be given nearly all of them.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

import msgspec

import anvil
from anvil.batch.database import SILENCE_SECS, Database
from anvil.batch.ledger import Entry, Ledger
from anvil.batch.messages import Assignment, Outcome, PoolInfo, without_a_result
from anvil.batch.queues import Queues, session_of
from anvil.batch.results import Results
from anvil.batch.sources import Sources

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
    key: str
    queue: str


class Coordinator:
    """For one thread. After a ``DatabaseError``, ``reconcile`` rebuilds all that it holds in memory."""

    def __init__(
        self,
        ledger: Ledger,
        results: Results,
        database: Database,
        queues: Queues,
        sources: Sources,
        own: PoolInfo,
        wake_own: Callable[[], object],
    ) -> None:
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
        return not self._ledger.counts["pending"] or bool(self.halt and not self._sent)

    @property
    def running(self) -> int:
        return min(len(self._sent), sum(pool.jobs for pool in self._pools))

    @property
    def has_backlog(self) -> bool:
        """Whether the batch's own workers have enough to go on with for a while."""
        return len(self._sent) > self._own.jobs + AHEAD // 2

    def reconcile(self, *, after_outage: bool = False) -> None:
        """Take up what is in the queues. Jobs that living workers have are left with them."""
        if after_outage:  # The pools have been cut off too.
            self._trust_until = time.monotonic() + SILENCE_SECS
        self._sent, self._cancelled = {}, set()
        self._survey()
        living = {*self._others, *([self._own.queue] if after_outage else [])}
        strays, lost = [], []
        for workflow in self._queues.everything():
            session, queue = session_of(workflow), workflow.queue_name or ""
            if (key := self._ledger.pending_key(session)) is None:
                strays.append(session)
                continue
            self._sent[session] = _Sent(key, queue)
            if queue not in living or workflow.status == "CANCELLED" or not self._ledger.is_planned(key):
                lost.append(session)
        self._queues.delete(strays)
        self._take_back(lost)
        self.collect()
        self._ledger.arrange(self._sent)

    def step(self) -> None:
        self.collect()
        if time.monotonic() > self._survey_at:
            self._survey()
            living = {pool.queue for pool in self._pools}
            self._take_back([session for session, sent in self._sent.items() if sent.queue not in living])
        if self.halt is None:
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
        if outcome.status == "pending":
            report = outcome.report if outcome.report["session_id"] else None
            self._ledger.take_back(key, report, untouched=outcome.untouched)
            self.halt = self.halt or outcome.halt
        elif (job_id := self._results.record(key, outcome)) and outcome.status == "failed":
            logger.warning("Job %.200s failed: %.300s", job_id.decode(), outcome.report["error"])

    def _survey(self) -> None:
        """Find out which pools live, and what has been spent."""
        self._survey_at = time.monotonic() + SURVEY_SECS
        self._ledger.spent = self._database.spend(self._ledger.id, 0)
        others = {}
        for pool, version, is_alive in self._database.pools() if self._database.is_shared else ():
            if not is_alive and time.monotonic() > self._trust_until:
                if pool.queue in self._others:
                    logger.warning("A worker has been silent for %s s. Others take its jobs.", SILENCE_SECS)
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
            self._ledger.take_back(self._sent.pop(session).key, None, untouched=not was_claimed)
            if was_claimed:
                self._cancelled.add(session)
            else:
                untouched.append(session)
        self._queues.delete(untouched)
        self._ledger.commit()

    def _feed(self, pool: PoolInfo) -> None:
        room = pool.jobs - sum(sent.queue == pool.queue for sent in self._sent.values())
        room += 0 if self._database.is_shared else AHEAD
        if room <= 0:
            return
        is_here = pool.machine == self._own.machine
        # An interrupted job waits for a pool that has its session, while there is one.
        elsewhere = {other.machine for other in self._pools if other.jobs} - {pool.machine}
        entries = self._ledger.ready(room, with_cwd=is_here, not_begun_on=elsewhere)
        started, assignments = time.monotonic(), []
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
        job, commit = entry.job, None
        try:
            if job.cwd and entry.machine not in (None, pool.machine):
                raise anvil.ToolError(_OUT_OF_REACH)
            if job.repo:
                commit = self._sources.commit(job.repo, job.revision or "HEAD")
                if pool is not self._own:
                    self._sources.share(job.repo)
        except anvil.ToolError as error:
            self._record(entry.key, without_a_result("failed", str(error)))
            return []
        session = self._ledger.send(entry.key, pool.machine)
        self._sent[session] = _Sent(entry.key, pool.queue)
        return [Assignment(self._ledger.id, session, job, commit)]


class Misfires:
    """Counts, for each queue, the jobs in a row that failed before the model had answered."""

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
