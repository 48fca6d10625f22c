"""The database that a batch shares with its workers: the queues of DBOS, and a few tables beside them.

A job is a workflow, named by its batch and its session. Every method raises ``DatabaseError``.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from dbos import (
    DBOS,
    DBOSClient,
    DBOSPortableJSONSerializer,
    EnqueueOptions,
    WorkflowSerializationFormat,
    WorkflowStatus,
)
from dbos import error as dbos_error

import anvil
from anvil.batch.messages import Assignment, Outcome, PoolInfo, Terms, without_a_result
from anvil.batch.options import without_password

T = TypeVar("T")

SCHEMA = "anvil_batch"
APPLICATION = "anvil"
VERSION = "1"  # DBOS recovers a workflow only under the version that began it, so this outlasts releases.
WORKFLOW = "job"
POLL_SECS = 0.25  # Mostly a worker is woken sooner.
MAX_RECOVERIES = 50
SILENCE_SECS = 10  # A pool that has not been heard from for this long is dead.

# A client that vanishes in a transaction holds its locks until the server ends that, which must come sooner.
IDLE_IN_TRANSACTION_SECS = 8
# These make a client notice a server that has vanished.
_CONNECTING = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_READ_ONLY = "25006"

_NOW = {  # By the database's clock, since those of the machines may differ.
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
}
_ENDED = ["SUCCESS", "ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_OUTCOMES_AT_ONCE = 32  # Each may hold a large patch.
_metadata = sa.MetaData(schema=SCHEMA)


def _table(table: str, key: Collection[str], **columns: type[sa.types.TypeEngine[Any]]) -> sa.Table:
    made = (sa.Column(name, kind, primary_key=name in key) for name, kind in columns.items())
    return sa.Table(table, _metadata, *made)


_batches = _table(
    "batches", ["id"], id=sa.Text, terms=sa.LargeBinary, spent=sa.Double, last_request=sa.Double
)
_pools = _table(
    "pools", ["queue"], queue=sa.Text, machine=sa.Text, jobs=sa.Integer, version=sa.Text, seen=sa.Double
)
_sources = _table(
    "sources", ["batch", "name", "part"], batch=sa.Text, name=sa.Text, part=sa.Integer, data=sa.LargeBinary
)
# What running jobs have used so far, in case their worker dies.
_usage = _table("usage", [], batch=sa.Text, session=sa.Text, attempt=sa.Text, usage=sa.LargeBinary)

DatabaseError = sa.exc.SQLAlchemyError
# The kinds that may pass. A read-only server, and one that has ended an idle transaction, give the second.
OutageError = (sa.exc.OperationalError, sa.exc.InternalError, sa.exc.TimeoutError)


class Database:
    """The connection, and the pools that serve all batches. Any thread may use it."""

    def __init__(self, url: str) -> None:
        # DBOS prints tracebacks for what is routine here. What matters reaches a job's result.
        logging.getLogger("dbos").addHandler(logging.NullHandler())
        logging.getLogger("dbos").propagate = False
        self.url = url
        self.is_shared = not url.startswith("sqlite")
        if self.is_shared:
            self._url = sa.make_url(url)
            self._url = self._url.update_query_dict({**_CONNECTING, **self._url.query})
            self.engine = sa.create_engine(self._url, pool_size=4, max_overflow=4, pool_pre_ping=True)
            sa.event.listen(self.engine, "connect", _set_up_postgres)
            sa.event.listen(self.engine, "handle_error", _reconnect_if_read_only)
        else:
            self._url = sa.URL.create("sqlite", database=url.removeprefix("sqlite:///"))
            # With one connection, threads wait in line for it. SQLite would have them sleep and try again.
            self.engine = sa.create_engine(self._url, pool_size=1, max_overflow=0, pool_timeout=120)
            sa.event.listen(self.engine, "connect", _set_up_sqlite)
        schemas = {} if self.is_shared else {SCHEMA: None}  # SQLite has none.
        self.own = self.engine.execution_options(schema_translate_map=schemas)  # For the tables above.
        self.now = sa.literal_column(f"({_NOW[self.engine.name]})", sa.Double)

    @functools.cached_property
    def client(self) -> DBOSClient:
        return DBOSClient(
            system_database_engine=self.engine,
            dbos_system_schema=SCHEMA,
            application_name=APPLICATION,
            serializer=DBOSPortableJSONSerializer(),  # By default, it would unpickle what the database holds.
            retry_connection_errors=False,
        )

    @contextlib.contextmanager
    def prepared(self, wait: Callable[[float], object]) -> Iterator[Database]:
        """Make what is missing, the database itself included. Its errors in the block become ``StoreError``.

        While the database is read-only, ``wait`` sleeps, and returns true to give up.
        """
        try:
            self._wait_while_read_only(wait)
            DBOS.migrate(self._url.render_as_string(hide_password=False), schema=SCHEMA)
            with self.own.begin() as sql:
                if self.is_shared:  # Several commands may start at once.
                    sql.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(SCHEMA))))
                _metadata.create_all(sql)
            yield self
        except (DatabaseError, dbos_error.DBOSException) as error:
            raise anvil.StoreError(self.explain(error)) from None

    def run(self, statement: sa.Executable) -> Sequence[sa.Row[Any]]:
        """Run a statement in a transaction of its own, and return any rows."""
        with self.own.begin() as sql:
            result = sql.execute(statement)
            return result.all() if result.returns_rows else []

    def value(self, statement: sa.Executable) -> Any:
        with self.own.begin() as sql:
            return sql.execute(statement).scalar_one()

    def patiently(self, use: Callable[[], T]) -> T:
        """Wait out an outage of the server, as DBOS does, so that it fails no job."""
        while self.is_shared:
            with contextlib.suppress(*OutageError):
                return use()
            time.sleep(1)
        return use()

    def explain(self, error: BaseException) -> str:
        """Word an error without its statement and without the password."""
        cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        return without_password(f"The database cannot be used: {cause}", self.url)

    def create_queue(self, pool: PoolInfo, processes: int) -> None:
        self.client.register_queue(
            pool.queue,
            worker_concurrency=math.ceil(pool.jobs / processes),
            global_concurrency=pool.jobs if pool.jobs % processes else None,  # It costs a lock and a count.
            polling_interval_sec=POLL_SECS,
        )

    def announce(self, pool: PoolInfo) -> bool:
        """Say that a pool lives. Returns whether that is news."""
        row = {**msgspec.structs.asdict(pool), "version": anvil.__version__, "seen": self.now}
        this = _pools.c.queue == pool.queue
        if is_news := not self.run(_pools.update().where(this).values(row).returning(_pools.c.queue)):
            self.run(_pools.insert().values(row))
        return is_news

    def pools(self) -> list[tuple[PoolInfo, str, bool]]:
        """List each pool with its version of Anvil, and whether it is alive."""
        rows = self.run(sa.select(_pools, (self.now - _pools.c.seen).label("silence")))
        return [(PoolInfo(r.queue, r.machine, r.jobs), r.version, r.silence < SILENCE_SECS) for r in rows]

    def drop_pool(self, queue: str) -> None:
        self.client.delete_queue(queue)
        self.run(_pools.delete().where(_pools.c.queue == queue))

    def _wait_while_read_only(self, wait: Callable[[float], object]) -> None:
        query, has_said = sa.text("SHOW transaction_read_only"), False
        with contextlib.suppress(DatabaseError):  # The next use names any other trouble.
            while self.is_shared and self.value(query) == "on" and not wait(1):
                if not has_said:
                    logging.getLogger("anvil").warning("The database is read-only. Waiting for it.")
                has_said = True
                self.engine.dispose()


class BatchTables:
    """The rows of one batch: its terms, what it has spent, and its sources. Any thread may use it."""

    def __init__(self, database: Database, batch: str) -> None:
        self.database, self._batch = database, batch
        self._update = _batches.update().where(_batches.c.id == batch)
        self._drop_sources = _sources.delete().where(_sources.c.batch == batch)

    def publish(self, terms: Terms, spent: float) -> None:
        """Begin a run. Workers that outlived an earlier one may have added to what was ``spent``."""
        this = _batches.c.id == self._batch
        with self.database.own.begin() as sql:
            known = sql.scalar(_batches.delete().where(this).returning(_batches.c.spent))
            row = {"terms": msgspec.json.encode(terms), "spent": max(spent, known or 0), "last_request": 0}
            sql.execute(_batches.insert().values(id=self._batch, **row))

    def terms(self) -> Terms:
        query = sa.select(_batches.c.terms).where(_batches.c.id == self._batch)
        return msgspec.json.decode(self.database.value(query), type=Terms)

    def spend(self, dollars: float) -> float:
        """Add to what the batch has spent, and return that."""
        spent = _batches.c.spent
        return float(self.database.value(self._update.values(spent=spent + dollars).returning(spent)))

    def book_request(self, interval: float) -> float:
        """Take the next free moment for a model request. Returns the seconds until then."""
        later = sa.func.greatest if self.database.is_shared else sa.func.max
        last, now = _batches.c.last_request, self.database.now
        booked = self._update.values(last_request=later(last + interval, now)).returning(last - now)
        return max(float(self.database.value(booked)), 0)

    def put_usage(self, session: str, attempt: str, usage: anvil.Usage) -> None:
        self.database.run(_usage.insert().values((self._batch, session, attempt, msgspec.json.encode(usage))))

    def take_usage(self) -> list[tuple[str, str, anvil.Usage]]:
        rows = self.database.run(_usage.delete().where(_usage.c.batch == self._batch).returning(_usage))
        return [(row.session, row.attempt, msgspec.json.decode(row.usage, type=anvil.Usage)) for row in rows]

    def put_source(self, name: str, parts: Iterable[bytes]) -> None:
        with self.database.own.begin() as sql:
            sql.execute(self._drop_sources.where(_sources.c.name == name))
            for part, data in enumerate(parts):
                row = {"batch": self._batch, "name": name, "part": part, "data": data}
                sql.execute(_sources.insert(), row)

    def get_source(self, name: str) -> Iterator[bytes]:
        query = sa.select(_sources.c.data).where(_sources.c.batch == self._batch, _sources.c.name == name)
        with self.database.own.begin() as sql:
            yield from sql.scalars(query.order_by(_sources.c.part).execution_options(yield_per=1))

    def drop_sources(self) -> None:
        self.database.run(self._drop_sources)


def _set_up_postgres(connection: Any, _: object) -> None:
    connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_IN_TRANSACTION_SECS}s'")
    connection.commit()


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    """After a failover, a new connection reaches the new primary. DBOS waits as for any lost connection."""
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    """Set it up as DBOS would, except that a commit does not wait for the disk. A power cut can undo one."""
    connection.isolation_level = "IMMEDIATE"
    for pragma in ("busy_timeout=30000", "foreign_keys=ON", "journal_mode=WAL", "synchronous=NORMAL"):
        connection.execute(f"PRAGMA {pragma}")


def workflow_id(batch: str, session: str) -> str:
    return f"{batch}/{session}"


def session_of(workflow: WorkflowStatus) -> str:
    return workflow.workflow_id.partition("/")[2]


class Workflows:
    """The jobs and trials of one batch in the queues of DBOS, each known by its session."""

    def __init__(self, database: Database, batch: str) -> None:
        self._engine, self._client, self._batch = database.engine, database.client, batch
        self._list = functools.partial(self._client.list_workflows, load_input=False, load_output=False)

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
        """Yield the outcome of each that has ended."""
        left = set(sessions)
        while left:
            ended = self._list(
                workflow_ids=self._ids(left), status=_ENDED, load_output=True, limit=_OUTCOMES_AT_ONCE
            )
            for workflow in ended:
                left.remove(session_of(workflow))
                yield session_of(workflow), _outcome(workflow)
            if len(ended) < _OUTCOMES_AT_ONCE:
                return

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
