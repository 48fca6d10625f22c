"""The check: a command that says whether the work is done, and sends the model back while it fails."""

from __future__ import annotations

from collections.abc import Callable

from anvil.core.cancel_token import CancelToken
from anvil.core.results import storable
from anvil.core.values import CheckResult, Value
from anvil.engine.prompt_config import Review
from anvil.tools.command_output import CommandOutput
from anvil.tools.commands import Shell

MAX_SEND_BACKS = 3
OUTPUT_BYTES = 8000


class Checks(Value, frozen=True):
    """Commands that must all pass, each within ``seconds``: a task's own, and the session's."""

    commands: tuple[str, ...]
    seconds: float

    def __bool__(self) -> bool:
        return bool(self.commands)

    def run(self, shell: Shell, token: CancelToken) -> CheckResult:
        """The first that fails, or else the last. Raises ``ToolError`` if one cannot be started."""
        for command in self.commands:
            if (check := self._run_one(command, shell, token)).status == "failed":
                break
        return check

    def _run_one(self, command: str, shell: Shell, token: CancelToken) -> CheckResult:
        with CommandOutput(shell.workspace, limit=OUTPUT_BYTES) as printed:
            code, notes = shell.run(command, shell.workspace.cwd, self.seconds, printed, token)
            output = printed.text()
        if code is None:
            notes.append(f"The check timed out after {self.seconds:g} s. See --check-timeout-secs.")
        elif code and shell.sandbox:
            from anvil.sandbox.obstacles import obstacle

            notes += filter(None, [obstacle(output, may_leave=False)])
        output += "".join(f"\n[{note}]" for note in notes)
        return CheckResult(storable(command), "passed" if code == 0 else "failed", storable(output))


class CheckReviewer:
    """Implements ``AnswerReviewer``. It stands last, so that nothing changes after a check has passed."""

    def __init__(self, run: Callable[[CancelToken], CheckResult]) -> None:
        self._run = run
        self._failures = 0

    def review(self, answer: str, token: CancelToken) -> Review:
        check = self._run(token)
        self._failures += check.status == "failed"
        if check.status == "passed" or self._failures > MAX_SEND_BACKS:
            return Review(check=check)
        advice = "The work is not done until it passes. Fix the cause, without weakening the check."
        return Review(f"{check.report}\n\n{advice}", check=check)
