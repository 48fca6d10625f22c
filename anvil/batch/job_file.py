"""Reads and checks a file of jobs."""

from __future__ import annotations

import graphlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

import anvil
from anvil.cli.inputs import checked_schema, read_schema
from anvil.config.settings import MAX_ATTEMPTS, Count, Dollars, TimeLimit

MAX_LINE_BYTES = 64 * 1024 * 1024

HELP = """\
Each line of FILE is a JSON object with these keys:
  id, prompt        required; the id is text or a number, unique in the file
  repo, revision    a Git repository (path or URL) for a private checkout, and
                    the commit to start from (default HEAD)
  cwd               in place of repo: a folder to work in
  branch, title     the branch that the job lands on, and its commit's subject
  needs             a list of the ids that must be done before it starts
  setup, env        a command that runs first, and variables for its commands
  meta              any JSON, which is copied to its result
  check, attempts, model, response_schema, timeout_secs, max_turns, max_cost_usd
                    as the flags of those names

Every setting in `anvil --help` is a default for the jobs. Nobody can answer a
question, so they need --permission-mode or --allow to change files.
`anvil report DIR` shows how far a batch has come."""

Text = Annotated[str, msgspec.Meta(min_length=1, pattern=r"^[^\x00]*$")]
JobId = Annotated[str, msgspec.Meta(min_length=1)] | int | float


# What ``git check-ref-format --branch`` refuses, and names that would be taken for a whole ref.
_NO_BRANCH = (
    r"[\x00-\x20\x7f~^:?*[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-/]|[./]$|^(@|HEAD|)$|^refs/|[^/]{201}"
)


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
    branch: str | None = None
    title: Text | None = None
    needs: tuple[JobId, ...] = ()
    env: dict[str, str] | None = None
    meta: Any = None

    @property
    def name(self) -> str:
        """Its id, for a line of a log."""
        return f"{self.id!s:.200}"

    @property
    def subject(self) -> str:
        words = (self.title or "").split() or str(self.id).replace("\0", " ").split()
        return " ".join(words) or repr(self.id)


def checked_branch(name: str) -> str:
    if re.search(_NO_BRANCH, name):
        raise anvil.UsageError(
            f"{name!r:.200} cannot be the name of a branch. See git help check-ref-format."
        )
    return name


def file_name(text: str) -> str:
    """Make any text safe as the start of a file's name."""
    return re.sub(r"[^\w.-]|^[.-]", "_", text).encode()[:150].decode(errors="ignore")


def is_url(repo: str) -> bool:
    """As Git decides: there is a colon before the first slash."""
    return ":" in repo.partition("/")[0]


def read_jobs(path: Path, default_cwd: str | None, branch: str | None = None) -> Iterator[tuple[str, Job]]:
    """Yield each job with absolute paths, after the key of its id and content. Raises ``UsageError``."""
    reader = _LineReader(path.absolute().parent, default_cwd, branch)
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                try:
                    found = reader.read(number, line)
                except (ValueError, RecursionError, msgspec.DecodeError) as error:
                    raise anvil.UsageError(f"{path}, line {number}: {_reworded(error)}") from None
                if found:
                    yield found
        if problem := reader.problem_with_needs():
            raise anvil.UsageError(f"{path}, {problem}")
    except OSError as error:
        raise anvil.UsageError(f"The file of jobs cannot be read: {error}") from None


class _LineReader:
    def __init__(self, folder: Path, default_cwd: str | None, branch: str | None) -> None:
        self._folder, self._default_cwd, self._branch = folder, default_cwd, branch
        self._needs: dict[JobId, tuple[JobId, ...]] = {}
        self._branch_of: dict[JobId, tuple[str, str]] = {}
        self._follows: dict[JobId, JobId] = {}  # The job that lands just before each.
        self._last_on: dict[tuple[str, str], tuple[JobId, str]] = {}  # With its revision.
        self._lines_by_id: dict[JobId, int] = {}
        self._last_schema: tuple[object, dict[str, Any]] | None = None  # Checking one takes milliseconds.

    def read(self, number: int, line: bytes) -> tuple[str, Job] | None:
        if len(line) > MAX_LINE_BYTES:
            raise ValueError("it is over the limit of 64 MiB.")
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        job = msgspec.json.decode(text, type=Job)
        json.loads(text, object_pairs_hook=_refuse_repeats)
        if (first := self._lines_by_id.setdefault(job.id, number)) != number:
            raise ValueError(f"the id {job.id!r:.200} is already that of line {first}.")
        anvil.Prompt(job.prompt)
        if job.repo is None and job.cwd is None:
            job = replace(job, cwd=self._default_cwd)
        if (job.repo is None) == (job.cwd is None):
            raise ValueError("a job has either repo, for a private checkout, or cwd, to work in place.")
        if job.revision and not job.repo:
            raise ValueError("revision goes with repo, not with cwd.")
        if job.branch is not None and not job.repo:
            raise ValueError("branch goes with repo, not with cwd.")
        if any(not name or "=" in name or "\0" in name + value for name, value in (job.env or {}).items()):
            raise ValueError("`env` has a name that is empty or holds =, or it has a NUL character.")
        if job.response_schema is not None:
            job = replace(job, response_schema=self._schema(job.response_schema))
        # Paths count as they are written, so that a folder can move without its jobs running again.
        key = hashlib.sha256(msgspec.json.encode(replace(job, meta=None), order="sorted")).hexdigest()[:32]
        if job.needs:
            self._needs[job.id] = job.needs
        if job.repo is None:
            return key, replace(job, cwd=self._absolute(job.cwd or ""))
        repo = job.repo if is_url(job.repo) else self._absolute(job.repo)
        if (branch := self._branch if job.branch is None else checked_branch(job.branch)) is not None:
            self._line_up(job, (repo, branch))
        return key, replace(job, repo=repo, branch=branch)

    def problem_with_needs(self) -> str | None:
        lines = self._lines_by_id
        for job, needs in self._needs.items():
            for need in needs:
                start = f"line {lines[job]}: {job!r:.200} needs {need!r:.200}, which"
                if need not in lines:
                    return f"{start} is the id of no job."
                if lines[need] > lines[job] and self._branch_of.get(job, 0) == self._branch_of.get(need):
                    return f"{start} lands later on the same branch. Put it earlier in the file."
        order = graphlib.TopologicalSorter(self._needs)
        for job, earlier in self._follows.items() if self._needs else ():
            order.add(job, earlier)
        try:
            order.prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            names = " -> ".join(f"{each!r:.200}" for each in circle[:50])
            return f"line {lines[circle[0]]}: these jobs wait for each other in a circle: {names}."
        return None

    def _line_up(self, job: Job, branch: tuple[str, str]) -> None:
        revision = job.revision or "HEAD"
        if last := self._last_on.get(branch):
            if last[1] != revision:
                other = self._lines_by_id[last[0]]
                raise ValueError(
                    f"the jobs of one branch need the same revision, and line {other} has another."
                )
            self._follows[job.id] = last[0]
        self._branch_of[job.id], self._last_on[branch] = branch, (job.id, revision)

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


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    seen = set[str]()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r:.200} is given twice.")
        seen.add(key)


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
