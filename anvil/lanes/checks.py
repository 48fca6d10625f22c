"""The check: a command that says whether the work is done, and sends the model back while it fails."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from typing import Protocol

from msgspec.structs import replace

from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.records import Checked
from anvil.core.results import storable
from anvil.core.values import CheckResult, Value
from anvil.engine.prompt_config import Review
from anvil.locks import acquired
from anvil.tools.commands import RunningCommand, Shell

MAX_SEND_BACKS = 3
OUTPUT_BYTES = 8000

FAILS_WITHOUT = "The check also fails without the change."
PASSES_WITHOUT = "The check passes without the change."


class Checks(Value, frozen=True):
    """Commands that must all pass: a task's own, and the session's. ``slots`` bounds how many run at once."""

    commands: tuple[str, ...]
    settings: Settings
    slots: threading.Semaphore | None = None

    def __bool__(self) -> bool:
        return bool(self.commands)

    @property
    def mention(self) -> str:
        """The sentence that names the check to a lane whose own work it does not judge."""
        return f"The project's check is {' and '.join(f'`{storable(each)}`' for each in self.commands)}."

    @property
    def notice(self) -> str:
        """The sentences that tell a model that the check will judge its work."""
        return f"{self.mention} Anvil runs it when you finish, and your work is done only if it passes."

    def run(self, shell: Shell, token: CancelToken) -> CheckResult:
        """Run the commands until one fails, and return the last result. Raises ``ToolError``."""
        is_flaky = False
        with acquired(self.slots, token) if self.slots else contextlib.nullcontext():
            for command in self.commands:
                for tries in range(self.settings.check_retries + 1):
                    if (check := self._run_one(command, shell, token)).status == "passed":
                        is_flaky |= tries > 0
                        break
                else:
                    return check
        return replace(check, flaky=is_flaky)

    def _run_one(self, command: str, shell: Shell, token: CancelToken) -> CheckResult:
        seconds = self.settings.check_timeout_secs
        running = RunningCommand(shell, command, limit=OUTPUT_BYTES)
        code = running.run(shell.workspace.cwd, seconds, token)
        output, notes = running.read(), running.take_notes()
        if code is None:
            notes.append(f"The check timed out after {seconds:g} s. See --check-timeout-secs.")
        elif code and shell.sandbox:
            from anvil.sandbox.sandbox import obstacle

            notes += filter(None, [obstacle(output, may_leave=False)])
        output += "".join(f"\n[{note}]" for note in notes)
        return CheckResult(storable(command), "passed" if code == 0 else "failed", storable(output))


class Work(Protocol):
    """The work of one model, which a check judges: a prompt's in the workspace, or a lane's in its copy."""

    def check(self, token: CancelToken) -> CheckResult: ...

    def state(self, token: CancelToken) -> tuple[object, int]:
        """Return a value for its files, or None if they are unknown, and a count of its mutating calls."""

    def without_the_change(self, token: CancelToken) -> str:
        """Say how the check fares without this work, or return no text if that cannot be found out."""

    def can_edit(self) -> bool: ...


class CheckReviewer:
    """Implements ``AnswerReviewer``. It stands last, so that nothing changes after a check has passed."""

    def __init__(self, work: Work) -> None:
        self.remark = ""  # On how the check fares without the change, once it has failed.
        self._work = work
        self._failures = 0
        self._last: tuple[tuple[object, int], CheckResult | None] | None = None  # The state that failed.

    def expect_a_change(self, token: CancelToken) -> None:
        """Run no check until the work has changed, since the merge queue has just turned it down."""
        self._last = self._work.state(token), None

    def review(self, answer: str, token: CancelToken) -> Review:
        last = self._last
        before = self._work.state(token) if last else None
        if last and before == last[0]:
            return Review(check=last[1])
        began = time.monotonic()
        check = self._work.check(token)
        records = [Checked(check, duration_ms=round((time.monotonic() - began) * 1000, 3))]
        self._last = None
        if check.status == "passed" or not self._work.can_edit():
            return Review(None, records, check)
        self._failures += 1
        self._last = self._work.state(token), check
        # A command may have mended something outside the files, such as a missing package.
        has_same_files = last and before and before[0] is not None and before[0] == last[0][0]
        if self._failures > MAX_SEND_BACKS or (last and has_same_files and _gist(last[1]) == _gist(check)):
            return Review(None, records, check)
        if self._failures == 1:
            self.remark = self._work.without_the_change(token)
        advice = (
            "The work is not done until it passes. Fix the cause, without weakening the check. "
            "If you cannot, change nothing and say why."
        )
        return Review("\n\n".join(filter(None, (check.report, self.remark, advice))), records, check)


def _gist(check: CheckResult | None) -> str | None:
    """Return a check's output without its times, which differ from run to run."""
    return re.sub(r"\d+\.\d+", "", check.output) if check else None
