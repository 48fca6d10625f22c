"""``anvil worker``: a pool of worker processes that any batch on the same database may use."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

import anvil
from anvil.batch.folders import machine_id, worker_scratch
from anvil.batch.messages import PoolInfo
from anvil.batch.options import pool_options
from anvil.batch.processes import WorkerProcesses, stop_on_signals
from anvil.batch.remotes import require_git
from anvil.cli.terminal import complain
from anvil.workspace.removal import remove

HEARTBEAT_SECS = 1
KEEP_SECS = 7 * 86400  # For a checkout whose job never came back.


def run_worker(flags: Mapping[str, Any]) -> int:
    options = pool_options(flags)
    if options.database_url is None:
        raise anvil.UsageError("`anvil worker` needs --database postgresql://..., as the batch has it.")
    pool, stop = PoolInfo(f"worker-{uuid.uuid4().hex}", machine_id(), options.jobs), threading.Event()
    spec = options.worker_spec(options.database_url, pool.queue, None)
    require_git()
    _remove_old_checkouts()
    with contextlib.closing(WorkerProcesses(spec, options.processes, lambda: None)) as workers:
        stop_on_signals(stop.set, workers)
        # These take a second to import, which the workers are spending too.
        from anvil.batch.database import Database, OutageError
        from anvil.batch.queues import Queues

        database = Database(spec.database_url)
        with database.explained():
            database.wait_while_read_only(stop.wait)
            database.prepare()
            queues = Queues(database)
            queues.create(pool.queue, options.jobs, options.processes)
            database.announce(pool)
            workers.begin()
            complain(f"Waiting for jobs, to run {options.jobs} at once. Ctrl-C gives them back.")
            was_forgotten = False  # A batch that takes a pool for dead drops its queue.
            while not (stop.wait(HEARTBEAT_SECS) or workers.failure):
                with contextlib.suppress(*OutageError):
                    if was_forgotten := was_forgotten or database.announce(pool):
                        queues.create(pool.queue, options.jobs, options.processes)
                        was_forgotten = False
            with contextlib.suppress(*OutageError):  # Then the batch finds out by its silence.
                database.announce(replace(pool, jobs=0))
                workers.close()
                database.forget_pool(pool.queue)
                queues.drop(pool.queue)
    if workers.failure:
        raise anvil.AnvilError(workers.failure)
    return 0


def _remove_old_checkouts() -> None:
    for folder in worker_scratch().glob("*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - KEEP_SECS:
                remove(folder)
