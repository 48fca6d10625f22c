"""Reads and checks a file of jobs."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

import anvil
from anvil.cli.schema_file import checked_schema, read_schema
from anvil.config.settings import MAX_ATTEMPTS, Count, Dollars, TimeLimit

MAX_LINE_BYTES = 64 * 1024 * 1024

Text = Annotated[str, msgspec.Meta(min_length=1, pattern=r"^[^\x00]*$")]
JobId = Annotated[str, msgspec.Meta(min_length=1)] | int | float


class Job(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One line of the file. What is None comes from the settings."""

    id: JobId
    prompt: str
    repo: Text | None = None
    revision: Text | None = None
    cwd: Text | None = None
    setup: Text | None = None
    check: Text | None = None
    attempts: Annotated[int, msgspec.Meta(ge=1, le=MAX_ATTEMPTS)] | None = None
    model: Text | None = None
    response_schema: dict[str, Any] | Text | None = None  # A path only until the line has been read.
    timeout_secs: TimeLimit | None = None
    max_turns: Count | None = None
    max_cost_usd: Dollars | None = None


def is_url(repo: str) -> bool:
    """As Git decides: there is a colon before the first slash."""
    return ":" in repo.partition("/")[0]


def read_jobs(path: Path, default_cwd: str | None) -> Iterator[tuple[str, Job]]:
    """Each job with absolute paths, and the key of its id and content. Raises ``UsageError``."""
    reader = _LineReader(path.absolute().parent, default_cwd)
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                try:
                    found = reader.read(number, line)
                except (ValueError, RecursionError, msgspec.DecodeError) as error:
                    raise anvil.UsageError(f"{path}, line {number}: {_reworded(error)}") from None
                if found:
                    yield found
    except OSError as error:
        raise anvil.UsageError(f"The file of jobs cannot be read: {error}") from None


class _LineReader:
    def __init__(self, folder: Path, default_cwd: str | None) -> None:
        self._folder = folder
        self._default_cwd = default_cwd
        self._lines_by_id: dict[JobId, int] = {}
        self._last_schema: tuple[object, dict[str, Any]] | None = None  # Checking one takes milliseconds.

    def read(self, number: int, line: bytes) -> tuple[str, Job] | None:
        if len(line) > MAX_LINE_BYTES:
            raise ValueError("it is over the limit of 64 MiB.")
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        job = msgspec.json.decode(text, type=Job)
        if (first := self._lines_by_id.setdefault(job.id, number)) != number:
            raise ValueError(f"the id {job.id!r:.200} is already that of line {first}.")
        anvil.Prompt(job.prompt)
        if job.repo is None and job.cwd is None:
            job = replace(job, cwd=self._default_cwd)
        if (job.repo is None) == (job.cwd is None):
            raise ValueError("a job has either repo, for a private checkout, or cwd, to work in place.")
        if job.revision and not job.repo:
            raise ValueError("revision goes with repo, not with cwd.")
        if job.response_schema is not None:
            job = replace(job, response_schema=self._schema(job.response_schema))
        # Paths count as they are written, so that a folder can move without its jobs running again.
        key = hashlib.sha256(msgspec.json.encode(job, order="sorted")).hexdigest()[:32]
        if job.cwd:
            return key, replace(job, cwd=self._absolute(job.cwd))
        return key, replace(job, repo=self._absolute(job.repo)) if job.repo and not is_url(job.repo) else job

    def _absolute(self, path: str) -> str:
        real = os.path.realpath(self._folder / os.path.expanduser(path))
        if re.search("[\ud800-\udfff]", real):
            raise ValueError(f"the path {real!a} is not UTF-8.")
        return real

    def _schema(self, given: dict[str, Any] | str) -> dict[str, Any]:
        if self._last_schema is None or self._last_schema[0] != given:
            if isinstance(given, str):
                self._last_schema = given, read_schema(self._absolute(given))
            else:
                self._last_schema = given, checked_schema(given)
        return self._last_schema[1]


def _reworded(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "it is not UTF-8 text. Save the file as UTF-8."
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.DOTALL):
        return f"unknown key {unknown[1]!r:.200}. The keys are {', '.join(Job.__struct_fields__)}."
    if isinstance(error, msgspec.ValidationError):
        return str(error).replace(" - at `$.", " for `").replace("Object missing required field", "it lacks")
    if isinstance(error, msgspec.DecodeError):
        return f"{error}. Each line is one JSON object."
    return str(error)
