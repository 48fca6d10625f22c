"""What a batch and its workers tell each other. All of it travels as JSON."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

import anvil
from anvil.batch.job_file import Job
from anvil.cli.result_json import result_json

Status = Literal["done", "failed", "skipped", "pending"]


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    """What one run of a batch asks of all its jobs, on every machine."""

    run: str
    options: dict[str, Any]  # Keywords of ``Runtime``.
    response_schema: dict[str, Any] | None
    timeout_secs: float
    keeps_sessions: bool
    requests_per_minute: float
    max_total_cost_usd: float | None


class Submodule(msgspec.Struct, frozen=True):
    """A repository inside a checkout. A worker knows it only by ``source``, the name of its copy."""

    path: str
    repo: str
    commit: str
    source: str = ""


class Origin(msgspec.Struct, frozen=True):
    """What a checkout is made from: the copy ``source``, and a ``branch`` as far as the commit ``packed``."""

    source: str
    submodules: list[Submodule] = []
    branch: str = ""
    packed: str | None = None


class Repair(msgspec.Struct, frozen=True):
    """A change that goes back to its session. The commit ``draft`` has it as merged, with any markers."""

    number: int
    draft: str
    message: str
    cause: str
    has_conflicts: bool


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    """The input of a workflow. For a ``repo`` job, ``commit`` is where it starts.

    With ``trial``, no model runs: that command is run as the check of the commit.
    """

    batch: str
    session: str
    job: Job
    commit: str | None = None
    origin: Origin | None = None
    trial: str | None = None
    repair: Repair | None = None
    transcript: bytes | None = None  # Of the session that makes the repair.
    wants_transcript: bool = False


class Change(msgspec.Struct, frozen=True):
    """A summary of a patch, which applies to the commit ``base``."""

    base: str
    files: list[str]
    added: int
    removed: int


class Span(msgspec.Struct, frozen=True):
    """A stretch of a job's life, in seconds since 1970 by the batch's clock."""

    kind: Literal["work", "repair", "check"]
    start: float
    end: float


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """The output of a workflow. ``report`` has the keys of the JSON of ``-p``."""

    status: Status
    report: dict[str, Any]
    patch: bytes | None = None
    untouched: bool = False  # The worker gave it back before it had done anything.
    halt: str | None = None  # Why no job may go on in this run.
    change: Change | None = None
    attempt: str | None = None  # Names what the usage belongs to. A job that starts again has a new one.
    worker: str | None = None
    seconds: float = 0
    transcript: bytes | None = None
    cwd: str = ""


class PoolInfo(msgspec.Struct, frozen=True):
    """The worker processes of one command, which serve one queue.

    ``machine`` is the same for all that reach the same stored sessions. ``jobs`` is 0 once it takes no more.
    """

    queue: str
    machine: str
    jobs: int


class WorkerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker process is started with. It comes on stdin, since the URL may hold a password."""

    database_url: str
    queue: str
    options: dict[str, Any]  # Keywords of ``Runtime``, from the flags of its own command.
    out: str | None  # The folder of the batch, for the batch's own workers.
    jobs: int  # At once, in this process.
    number: int = 0


def without_a_result(status: Status, error: str | None) -> Outcome:
    """Return the outcome of a job whose prompt has not run."""
    report = result_json(anvil.Result("", "error"), None, error)
    return Outcome(status, report | {"stop_reason": None} if status == "pending" else report)
