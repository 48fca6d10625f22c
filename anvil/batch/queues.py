"""The queues of DBOS, as a batch and a pool use them. A job is a workflow, named by batch and session."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import msgspec
from dbos import (
    DBOSClient,
    DBOSPortableJSONSerializer,
    EnqueueOptions,
    WorkflowSerializationFormat,
    WorkflowStatus,
)

from anvil.batch.database import SCHEMA, Database
from anvil.batch.messages import Assignment, Outcome, without_a_result

APPLICATION = "anvil"
VERSION = "1"  # DBOS recovers a workflow only under the version that began it, so this outlasts releases.
WORKFLOW = "job"
POLL_SECS = 0.25  # Mostly a worker is woken sooner.
MAX_RECOVERIES = 50

_ENDED = ["SUCCESS", "ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_OUTCOMES_AT_ONCE = 32  # Each may hold a large patch.


def workflow_id(batch: str, session: str) -> str:
    return f"{batch}/{session}"


def session_of(workflow: WorkflowStatus) -> str:
    return workflow.workflow_id.partition("/")[2]


class Queues:
    """Its methods raise ``DatabaseError``. ``batch`` is empty for a command that only serves a queue."""

    def __init__(self, database: Database, batch: str = "") -> None:
        self._engine = database.engine
        self._batch = batch
        self._client = DBOSClient(
            system_database_engine=database.engine,
            dbos_system_schema=SCHEMA,
            application_name=APPLICATION,
            serializer=DBOSPortableJSONSerializer(),  # By default, it would unpickle what the database holds.
            retry_connection_errors=False,
        )

    def create(self, queue: str, jobs: int, processes: int) -> None:
        self._client.register_queue(
            queue,
            worker_concurrency=math.ceil(jobs / processes),
            global_concurrency=jobs if jobs % processes else None,  # It costs a lock and a count.
            polling_interval_sec=POLL_SECS,
        )

    def drop(self, queue: str) -> None:
        self._client.delete_queue(queue)

    def enqueue(self, queue: str, assignments: Sequence[Assignment]) -> None:
        with self._engine.begin() as transaction:
            for each in assignments:
                options: EnqueueOptions = {
                    "workflow_name": WORKFLOW,
                    "workflow_id": workflow_id(self._batch, each.session),
                    "queue_name": queue,
                    "app_version": VERSION,
                    "serialization_type": WorkflowSerializationFormat.PORTABLE,
                }
                self._client.enqueue_in_transaction(transaction, options, msgspec.json.encode(each).decode())

    def cancel(self, sessions: Collection[str]) -> list[WorkflowStatus]:
        """Take jobs from their workers, whose outcomes then do not count. Returns those not yet ended."""
        if not sessions:
            return []
        self._client.cancel_workflows(self._ids(sessions))
        return self._list(workflow_ids=self._ids(sessions), status="CANCELLED")

    def resume(self, queue: str, assignments: Sequence[Assignment]) -> None:
        """Put cancelled jobs on a queue. A step that had been recorded is not run again.

        A workflow's input cannot change, so a job whose folder has moved gets a new workflow.
        """
        if not (wanted := {each.session: each for each in assignments}):
            return
        workflows = self._client.list_workflows(workflow_ids=self._ids(wanted), load_output=False)
        if same := {session_of(each) for each in workflows if _still_holds(each, wanted[session_of(each)])}:
            self._client.resume_workflows(self._ids(same), queue_name=queue)
        self.delete(wanted.keys() - same)
        self.enqueue(queue, [each for each in assignments if each.session not in same])

    def delete(self, sessions: Collection[str]) -> None:
        if sessions:
            self._client.delete_workflows(self._ids(sessions))

    def everything(self) -> list[WorkflowStatus]:
        return self._list(workflow_id_prefix=workflow_id(self._batch, ""))

    def outcomes(self, sessions: Collection[str]) -> Iterator[tuple[str, Outcome]]:
        """Of those that have ended."""
        left = set(sessions)
        while left:
            ended = self._client.list_workflows(
                workflow_ids=self._ids(left), status=_ENDED, load_input=False, limit=_OUTCOMES_AT_ONCE
            )
            for workflow in ended:
                left.remove(session_of(workflow))
                yield session_of(workflow), _outcome(workflow)
            if len(ended) < _OUTCOMES_AT_ONCE:
                return

    def _list(
        self,
        workflow_ids: list[str] | None = None,
        workflow_id_prefix: str | None = None,
        status: str | None = None,
    ) -> list[WorkflowStatus]:
        return self._client.list_workflows(
            workflow_ids=workflow_ids,
            workflow_id_prefix=workflow_id_prefix,
            status=status,
            load_input=False,
            load_output=False,
        )

    def _ids(self, sessions: Collection[str]) -> list[str]:
        return [workflow_id(self._batch, session) for session in sessions]


def _still_holds(workflow: WorkflowStatus, wanted: Assignment) -> bool:
    if not workflow.input:
        return False
    old = msgspec.json.decode(workflow.input["args"][0], type=Assignment)
    return (old.job, old.origin, old.wants_transcript) == (wanted.job, wanted.origin, wanted.wants_transcript)


def _outcome(workflow: WorkflowStatus) -> Outcome:
    if workflow.status == "SUCCESS":
        return msgspec.json.decode(str(workflow.output), type=Outcome)
    if workflow.status == "ERROR":
        return without_a_result("failed", f"Its worker could not run it: {workflow.error}")
    return without_a_result("failed", f"Its worker process died {MAX_RECOVERIES} times while running it.")
