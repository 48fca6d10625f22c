"""A worker process: it runs the jobs of one DBOS queue, each as a workflow, until its stdin ends.

Its first line of input is a ``WorkerSpec``, and any more input means that the queue has new jobs. An empty
line of its output means that it has started or that a job has ended. Any other line is for the user.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import sqlalchemy as sa
from dbos import DBOS, DBOSPortableJSONSerializer, WorkflowSerializationFormat

from anvil.batch.database import (
    APPLICATION,
    MAX_RECOVERIES,
    SCHEMA,
    VERSION,
    WORKFLOW,
    BatchTables,
    Database,
    DatabaseError,
    workflow_id,
)
from anvil.batch.folders import OutFolder
from anvil.batch.job_context import JobContext
from anvil.batch.job_run import JobRun
from anvil.batch.messages import Assignment, Outcome, Terms, WorkerSpec
from anvil.batch.pool import GIVE_BACK_SECS, end_orphans, marked_as_worker, stop_on_signals
from anvil.cli.exits import exit_now
from anvil.cli.run_command import exporting_spans
from anvil.cli.terminal import one_line, show_diagnostics
from anvil.locks import file_lock

TICK_SECS = 1
REFILL_SECS = 0.05
IDLE_SECS = 60


class Worker:
    """Connects DBOS, which hands out jobs and keeps their outcomes, to ``JobRun``."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.stopping = threading.Event()
        self.woken = threading.Event()  # Set to have DBOS look for jobs without waiting for its next poll.
        self._spec = spec
        self._name = f"{spec.queue}-{spec.number}"  # The next process of this name recovers this one's jobs.
        self._database = Database(spec.database_url)
        self._own_terms: Terms | None = None  # A batch's own workers end with its run, so they ask once.
        self._contexts: dict[str, JobContext] = {}  # By run.
        self._contexts_lock = threading.Lock()
        self._changed = threading.Condition()
        self._running: dict[str, JobRun] = {}  # By workflow id.
        self._unrecorded: set[int] = set()  # The threads whose outcome DBOS is about to write.
        self._has_news = False

    def serve(self) -> None:
        """Only other threads use the database, so this one stops the jobs even when that does not answer."""
        threading.Thread(target=self._tend, name="anvil-batch-tend", daemon=True).start()
        self.stopping.wait()
        threading.Timer(GIVE_BACK_SECS, exit_now, [0]).start()
        with self._changed:
            for run in self._running.values():
                run.stop()
            self._changed.wait_for(lambda: not (self._running or self._unrecorded))
        for context in self._contexts.copy().values():
            context.close()

    def _tend(self) -> None:
        try:
            self._launch()
            threading.Thread(target=self._refill, name="anvil-batch-refill", daemon=True).start()
            self.woken.set()
            while not self.stopping.wait(TICK_SECS):
                with contextlib.suppress(DatabaseError):
                    for run in self._running.copy().values():
                        run.report_usage()
                    self._tidy_contexts()
                    self._stop_lost_jobs()
        except Exception as error:  # The parent starts another process, or gives these last words.
            _say(self._database.explain(error) if isinstance(error, DatabaseError) else repr(error))
            exit_now(1)

    def _launch(self) -> None:
        """With no key for Conductor and no OTLP, DBOS opens no port and calls only the database."""
        DBOS(
            config={
                "name": APPLICATION,
                "application_version": VERSION,
                "executor_id": self._name,
                "system_database_engine": self._database.engine,
                "system_database_url": f"{self._database.engine.name}://unused/unused",
                "dbos_system_schema": SCHEMA,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "enable_otlp": False,
            }
        )

        @DBOS.workflow(
            name=WORKFLOW,
            max_recovery_attempts=MAX_RECOVERIES,
            serialization_type=WorkflowSerializationFormat.PORTABLE,
        )
        def job(assignment: str) -> str:
            return self._run(msgspec.json.decode(assignment, type=Assignment))

        sa.event.listen(self._database.engine, "checkin", self._after_transaction)
        DBOS.listen_queues([self._spec.queue])
        DBOS.launch()
        _say("")

    def _run(self, assignment: Assignment) -> str:
        name = workflow_id(assignment.batch, assignment.session)
        with self._context_of(assignment.batch) as context:
            self._enter(name, run := JobRun(assignment, context))
            try:
                end_orphans()
                if not (self._spec.out or assignment.trial):
                    _say(f"Job {assignment.job.name} starts here, in the session {assignment.session}.")
                if assignment.trial or (assignment.job.cwd and context.terms.keeps_sessions):
                    return _encoded(run.run())  # A new check, or the stored session, would give this again.
                # Cleaning up destroys what the outcome came from, so a step records that first.
                outcome = DBOS.run_step({"name": "run"}, lambda: _encoded(run.run()))
                if (status := msgspec.json.decode(outcome, type=Outcome).status) != "pending":
                    run.clean_up()
                if not self._spec.out:
                    _say(f"Job {assignment.job.name} leaves here as {status}.")
                return outcome
            finally:
                with contextlib.suppress(DatabaseError):
                    context.meter.report()
                self._leave(name)

    @contextlib.contextmanager
    def _context_of(self, batch: str) -> Iterator[JobContext]:
        tables = BatchTables(self._database, batch)
        terms = self._own_terms or self._database.patiently(tables.terms)
        self._own_terms = terms if self._spec.out else None
        with self._contexts_lock:
            if (context := self._contexts.get(terms.run)) is None:
                context = self._contexts[terms.run] = JobContext(self._spec, tables, terms)
            context.users += 1
        try:
            yield context
        finally:
            with self._contexts_lock:
                context.users, context.used_at = context.users - 1, time.monotonic()

    def _tidy_contexts(self) -> None:
        """Report what has been spent, and close what is idle."""
        for run, context in self._contexts.copy().items():
            context.meter.report()
            with self._contexts_lock:
                if context.users or time.monotonic() < context.used_at + IDLE_SECS:
                    continue
                del self._contexts[run]
            context.close()

    def _enter(self, name: str, run: JobRun) -> None:
        with self._changed:
            # This process was taken for dead, and has the job again.
            while earlier := self._running.get(name):
                earlier.stop()
                self._changed.wait()
            self._running[name] = run
            if self.stopping.is_set():
                run.stop()

    def _leave(self, name: str) -> None:
        with self._changed:
            del self._running[name]
            self._unrecorded.add(threading.get_ident())
            self._changed.notify_all()

    def _after_transaction(self, *_: object) -> None:
        """DBOS has no hook for the end of a workflow, which is the next transaction of its thread."""
        if threading.get_ident() in self._unrecorded:
            with self._changed:
                self._unrecorded.remove(threading.get_ident())
                self._has_news = True
                self._changed.notify_all()
            self.woken.set()

    def _refill(self) -> None:
        """Claiming four jobs costs DBOS little more than claiming one, so quick jobs get a moment to end."""
        while self.woken.wait():
            with self._changed:
                self._changed.wait_for(lambda: len(self._running) <= self._spec.jobs // 3, REFILL_SECS)
                has_news, self._has_news = self._has_news, False
                self.woken.clear()
            DBOS.wake_queue(self._spec.queue)
            if has_news:
                _say("")

    def _stop_lost_jobs(self) -> None:
        """A cancel in DBOS, or a takeover, does not stop what is running."""
        if running := self._running.copy():
            mine = DBOS.list_workflows(
                workflow_ids=list(running),
                status="PENDING",
                executor_id=self._name,
                load_input=False,
                load_output=False,
            )
            for name in running.keys() - {workflow.workflow_id for workflow in mine}:
                running[name].stop()


def _encoded(outcome: Outcome) -> str:
    return msgspec.json.encode(outcome).decode()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # Its parent has been killed.
        os.write(1, f"{one_line(text)[:2000]}\n".encode())


def _listen(worker: Worker) -> None:
    while os.read(0, 4096):
        worker.woken.set()
    worker.stopping.set()


def main() -> None:
    show_diagnostics(_say)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    spec = msgspec.json.decode(line, type=WorkerSpec)
    with contextlib.ExitStack() as held:
        if spec.out:
            held.enter_context(file_lock(OutFolder(Path(spec.out)).workers_lock, shared=True))
        held.enter_context(marked_as_worker())
        held.enter_context(exporting_spans())
        worker = Worker(spec)
        stop_on_signals(worker.stopping.set)
        threading.Thread(target=_listen, args=(worker,), name="anvil-batch-input", daemon=True).start()
        gc.freeze()
        gc.set_threshold(10_000)
        worker.serve()


if __name__ == "__main__":
    main()
    exit_now(0)  # The threads of DBOS would hold up the exit.
