"""Runs one job on a worker: from its stored session if that is here, and otherwise from the start.

All of it may be run again after a kill. The session is made last, so one that exists has its checkout and has
had its setup, and ``session.resume()`` repeats no call.

A setup that kills its worker, as by using up the memory, would be run again for ever, and take the jobs
beside it along. So its starts are counted.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

import anvil
from anvil.batch import transcripts
from anvil.batch.checkout import Checkout
from anvil.batch.folders import machine_folder
from anvil.batch.git import with_config
from anvil.batch.job_context import JobContext
from anvil.batch.messages import Assignment, Origin, Outcome, without_a_result
from anvil.batch.sources import source_name
from anvil.cli.result_json import error_of, kept_changes, result_json
from anvil.cli.terminal import was_logged
from anvil.core.cancel_token import CancelSource
from anvil.core.redaction import secrets_in
from anvil.locks import acquired
from anvil.processes.runner import UNATTENDED, ProcessRunner, shell_argv
from anvil.workspace.removal import remove

logger = logging.getLogger("anvil")

ALONE_AFTER_KILLS = 2
MAX_KILLS = 5
OUTPUT_BYTES = 4000
BUSY_SECS = 5

_SESSION_OPTIONS = ("model", "check", "attempts", "max_turns", "max_cost_usd", "env")
_suspect = threading.Lock()  # Setups that may be to blame run one at a time, so that the others are cleared.


class JobRun:
    """One worker's go at a job. Another thread may ``stop`` it, which leaves it pending."""

    def __init__(self, assignment: Assignment, context: JobContext) -> None:
        self._assignment, self._context, self._runtime = assignment, context, context.runtime
        self._job, self._commit, self._repair = assignment.job, assignment.commit or "", assignment.repair
        self._session_id = self._attempt = assignment.session
        env = assignment.job.env or {}
        self._runner = ProcessRunner(self._runtime.environ | env)
        self._runtime.redact.learn(each for each in secrets_in(env) if not os.path.exists(each))
        self._session: anvil.Session | None = None
        self._used_before = self._reported = anvil.Usage()
        self._cancel = CancelSource()
        self._timed_out: str | None = None
        self._checkout: Checkout | None = None

    def stop(self) -> None:
        self._cancel.cancel()

    def run(self) -> Outcome:
        began = time.monotonic()
        outcome = self._run()
        has_transcript = self._session and outcome.status != "pending" and self._assignment.wants_transcript
        return replace(
            # All that a batch keeps of a job leaves here. A patch keeps its bytes.
            self._runtime.redact.value(replace(outcome, patch=None)),
            patch=outcome.patch,
            attempt=self._attempt,
            worker=f"{socket.gethostname()}:{os.getppid()}",
            seconds=time.monotonic() - began,
            transcript=transcripts.export(self._session_id) if has_transcript else None,
            cwd=str(self._folder),
        )

    def report_usage(self) -> None:
        """Say what the job has used so far, so that it counts even if this worker dies. For any thread."""
        if self._session and (used := self._session.usage) != self._reported:
            before = self._used_before
            usage = anvil.Usage(
                used.input_tokens - before.input_tokens,
                used.cached_tokens - before.cached_tokens,
                used.output_tokens - before.output_tokens,
                used.cost_usd and round(used.cost_usd - (before.cost_usd or 0), 12),
            )
            self._context.tables.put_usage(self._assignment.session, self._attempt, usage)
            self._reported = used

    def clean_up(self) -> None:
        """Remove what an ended job no longer needs. Its outcome must be safe in the database first."""
        if self._checkout:
            self._checkout.discard()
        if not self._context.terms.keeps_sessions:
            try:
                self._runtime.delete_session(self._session_id)
            except anvil.AnvilError as error:  # The job's outcome stands.
                logger.warning("Job %s: %s", self._job.name, error)

    def _run(self) -> Outcome:
        meter, trial = self._context.meter, self._assignment.trial
        if not trial and (self._cancel.token.cancelled or meter.is_exhausted()):
            return replace(without_a_result("pending", None), untouched=True, halt=meter.halt)
        try:
            with self._time_limit(), contextlib.closing(self._runner.background):
                if trial:
                    return Outcome("done", {"check": msgspec.to_builtins(self._check_commit(trial))})
                result = self._converse()
        except anvil.CancelledError:
            return without_a_result("failed" if self._timed_out else "pending", self._timed_out)
        except (anvil.AnvilError, OSError) as error:
            return without_a_result("failed", _printable(error))
        finally:
            if trial:
                remove(self._folder.parent)
        return self._outcome(result)

    def _check_commit(self, command: str) -> anvil.CheckResult:
        """Run a check as a session would, but in a checkout that no model has touched."""
        self._check_out()
        try:
            self._set_up()
        except anvil.ToolError as error:  # The commit may have broken it.
            return anvil.CheckResult(str(self._job.setup), "failed", _printable(error))
        runtime = self._context.runtime_for_trials(self._cancel.token)
        with runtime.new_session(self._folder, check=command, env=self._job.env or {}) as session:
            return session.check(self._cancel.token)

    def _converse(self) -> anvil.Result:
        reopened = self._reopen()
        with reopened or self._begin() as session:
            if reopened:  # It may run its check and give its patch without another request.
                self._context.learn_keys(self._cancel.token)
            self._cancel.token.raise_if_cancelled()
            self._attempt = (self._checkout and self._checkout.notes.attempt) or self._session_id
            self._used_before = session.usage if self._repair else anvil.Usage()
            self._session, self._reported = session, session.usage
            reply = self._resume_or_prompt(session)
            self._cancel.token.on_cancel(reply.cancel)
            for event in reply:
                match event:
                    case anvil.PermissionRequested():
                        session.answer(event.request_id, "unattended")
                    case anvil.Notice(level="warning") if not was_logged(event.text):
                        logger.warning("Job %s: %s", self._job.name, event.text)
            try:
                return reply.result()
            except anvil.PromptError as error:
                return error.result

    def _resume_or_prompt(self, session: anvil.Session) -> anvil.Reply:
        text, is_new = self._job.prompt, False
        if repair := self._repair:
            opening = f"Your change did not land. This is repair {repair.number}, in "
            said = [str(each.content) for each in session.history() if isinstance(each, anvil.PromptStarted)]
            is_new = not (said and opening in said[-1])
            text = ("" if said else f"{text}\n\n") + f"{opening}{session.cwd}.\n\n{repair.message}"
        if not is_new:
            with contextlib.suppress(anvil.UsageError):  # It has had no prompt.
                return session.resume()
        own = self._job.response_schema
        schema = own if isinstance(own, dict) else self._context.terms.response_schema
        return session.prompt(text, response_schema=schema)

    def _reopen(self) -> anvil.Session | None:
        """Return the job's stored session, unless it has none here or its checkout is gone."""
        try:
            session = self._load_when_free()
        except anvil.UnknownSessionError:
            return None
        except anvil.UsageError:
            if any(s.id == self._session_id and os.path.isdir(s.cwd) for s in self._runtime.list_sessions()):
                raise
            if self._job.repo and not self._folder.is_dir():
                self._start_over()
                return None
            session = self._load_when_free(self._folder)  # Its folder has moved, with the batch's.
        if self._job.repo:
            checkout = Checkout(session.cwd, self._runtime.environ)
            if not checkout.is_ready(self._repair):
                session.close()
                self._start_over()
                return None
            self._checkout = checkout
            checkout.end_check()
        return session

    def _start_over(self) -> None:
        """Drop a session whose work went with its checkout. A repair has the records that came with it."""
        if not self._assignment.transcript:
            self._runtime.delete_session(self._session_id)

    @property
    def _folder(self) -> Path:
        """Where a new session of the job would work."""
        if repo := self._job.repo:
            return Checkout.place(self._context.checkouts, self._session_id, repo)
        return Path(self._job.cwd or "")

    def _load_when_free(self, cwd: Path | None = None) -> anvil.Session:
        """Wait for a worker that has lost the job to let go of the session. A frozen one never does."""
        deadline = time.monotonic() + BUSY_SECS
        while True:
            with contextlib.suppress(anvil.BusyError):
                return self._runtime.load_session(self._session_id, cwd, **self._options())
            if self._job.repo and time.monotonic() > deadline:
                self._session_id = str(uuid.uuid5(uuid.UUID(self._session_id), "taken over"))
                deadline = time.monotonic() + BUSY_SECS
            self._cancel.token.wait(0.1)
            self._cancel.token.raise_if_cancelled()

    def _begin(self) -> anvil.Session:
        runtime, cwd = self._runtime, self._folder
        if self._job.repo:
            self._check_out()
        if not cwd.is_dir():
            raise anvil.UsageError(f"The cwd {cwd} is not a directory.")
        self._set_up()
        if transcript := self._assignment.transcript:
            transcripts.adopt(self._session_id, str(cwd), runtime.redact(self._job.prompt), transcript)
        if self._checkout:
            self._checkout.mark_ready(self._commit, self._repair)
        if transcript:
            return runtime.load_session(self._session_id, **self._options())
        return runtime.new_session(cwd, id=self._session_id, **self._options())

    def _check_out(self) -> None:
        downloads, self._checkout = self._context.downloads, Checkout(self._folder, self._runtime.environ)
        origin = self._assignment.origin or Origin(source_name(str(self._job.repo)))
        more = downloads.commits(origin.branch, origin.packed) if origin.packed else None
        source = downloads.repository(origin.source)
        self._checkout.create(source, self._commit, hide_later=bool(self._job.revision), more=more)
        self._checkout.fill(origin.submodules, downloads.repository)

    def _set_up(self) -> None:
        """Run the job's setup. What it leaves running stays with the runner."""
        if not self._job.setup:
            return
        env, token = self._runner.environ, self._cancel.token
        if self._job.repo:  # Git LFS needs to know it. Only the setup is told, and it cannot push there.
            env = with_config(env, {"remote.origin.url": self._job.repo, "remote.origin.pushurl": os.devnull})
        with _counted(machine_folder() / f"setup-{self._session_id}", token):
            done = self._runner.run(
                shell_argv(self._job.setup, env),
                cwd=self._folder,
                env={**env, **UNATTENDED},
                token=token,
                timeout=math.inf,
                keep=16 * OUTPUT_BYTES,  # It is cut once more, when its secrets are gone.
                merge_stderr=True,
                may_linger=True,
            )
        if done.code:
            self._context.learn_keys(token)
            output, half = self._runtime.redact(done.stdout.decode(errors="replace")), OUTPUT_BYTES // 2
            output = output if len(output) <= OUTPUT_BYTES else f"{output[:half]}\n...\n{output[-half:]}"
            raise anvil.ToolError(f"The setup failed with exit code {done.code}.\n{output}".strip())

    def _options(self) -> dict[str, Any]:
        given = {name: value for name in _SESSION_OPTIONS if (value := getattr(self._job, name)) is not None}
        quiet = {"lane_text": False, "live_text": False}
        return {**quiet, "undo": not self._job.repo, "around_check": self._checking, **given}

    def _checking(self) -> contextlib.AbstractContextManager[None]:
        return self._checkout.checking() if self._checkout else contextlib.nullcontext()

    def _outcome(self, result: anvil.Result) -> Outcome:
        error, halt = error_of(result, self._timed_out), self._context.meter.halt
        was_halted = result.stop_reason == "error" and halt is not None
        if was_halted or (result.stop_reason == "cancelled" and not self._timed_out):
            return Outcome("pending", result_json(result, self._session_id, error), halt=halt)
        patch, change = None, None
        if self._checkout:
            try:
                patch, change = self._checkout.patch(self._runtime.redact.known)
            except (anvil.ToolError, OSError) as problem:
                cause = _printable(f"No patch was made, and the work is in {self._checkout.tree}: {problem}")
                error, self._checkout = f"{error} {cause}" if error else cause, None
        if patch == b"" and not error:
            error = _why_unchanged(result)
        report = result_json(result, self._session_id, error)
        return Outcome("failed" if error else "done", report, patch, change=change)

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        seconds = self._context.terms.timeout_secs if (own := self._job.timeout_secs) is None else own

        def expire() -> None:
            self._timed_out = f"The job timed out after {seconds:g} s."
            self._cancel.cancel()

        timer = threading.Timer(seconds, expire)
        if seconds:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _why_unchanged(result: anvil.Result) -> str | None:
    """Say what kept a job's edits out of its empty patch, or return None if it tried none."""
    if any(call.tool in ("write_file", "edit") for call in result.denied):
        return "It changed nothing, and its edits were denied. See --permission-mode and --allow."
    return next((f"It changed nothing. {line}" for line in kept_changes(result)), None)


def _printable(problem: object) -> str:
    return str(problem).encode(errors="replace").decode()


@contextlib.contextmanager
def _counted(tally: Path, token: anvil.CancelToken) -> Iterator[None]:
    """Count a setup's start in a file that only a kill leaves behind."""
    kills = tally.stat().st_size if tally.exists() else 0
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(tally.unlink, missing_ok=True)
        if kills >= MAX_KILLS:
            raise anvil.ToolError(f"Its worker process died {kills} times during the setup.")
        if kills >= ALONE_AFTER_KILLS:
            cleanup.enter_context(acquired(_suspect, token))
            cleanup.callback(tally.unlink, missing_ok=True)  # Before the next one can kill the process.
        with open(tally, "ab") as file:
            file.write(b"|")
        yield
