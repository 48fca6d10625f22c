"""What ``anvil -p`` shows on stderr while it works, when that is a file or a pipe."""

from __future__ import annotations

import anvil
from anvil.cli.terminal import PLAN_MARKS, complain, inert, one_line, to_stderr, was_logged
from anvil.open_calls import OpenCalls

FAILURE_LINES = 20  # Of a failed call's result, after its first line.


class Progress:
    """A line for each call that ends. Nobody is there to ask, so permission is refused."""

    tick_secs: float | None = None  # How often ``refresh`` has something to do.

    def __init__(self) -> None:
        self._open = OpenCalls()
        self._message: list[str] = []

    def show(self, event: anvil.Event) -> None:
        call = self._open.fold(event)
        match event:
            case anvil.TextDelta(text=text, lane=None):
                self._message.append(text)
            case anvil.CallQueued(lane=None) if self._message:  # It was not the answer, which goes to stdout.
                self._write(inert("".join(self._message)).strip(), "dim")
                self._message = []
            case anvil.CallFinished() if call:
                self._finished(call.queued, event)
            case anvil.ChangeSentBack() if call:
                self._write(f"repair  {self._title(call.queued, None)}: {one_line(event.reason)}", "yellow")
            case anvil.PlanUpdated(steps=steps):
                lines = (f"\n        {PLAN_MARKS[each.status]} {one_line(each.step[:200])}" for each in steps)
                self._write(f"plan    {inert(self._open.prefix(event.lane))}".rstrip() + "".join(lines), "")
            case anvil.Notice(text=text) if not was_logged(text):
                style = "yellow" if event.level == "warning" else "dim"
                self._write(f"anvil: {one_line(self._open.prefix(event.lane) + text)}", style)

    def refresh(self) -> None:
        """Draw again what changes with time."""

    def ask(self, request: anvil.PermissionRequested) -> tuple[str, str | None]:
        """Return the answer, and any reason for it."""
        title = self._title(request.call, request.lane)
        if request.call.tool != "propose_plan":  # A plan becomes the answer.
            complain(
                f"Rejected, since there is no terminal to ask on: {title}. See --permission-mode and --allow."
            )
        return "unattended", None

    def close(self) -> None:
        """Give the terminal back."""

    def _finished(self, call: anvil.CallQueued, event: anvil.CallFinished) -> None:
        title = self._title(call, event.lane)
        if event.cause is None:
            if call.tool != "update_plan":  # The plan itself has just been shown.
                self._write(f"done    {title}", "green")
            return
        # A test run has its verdict at the end, and a lane's result the path of its patch.
        first, *rest = event.cause.rstrip().split("\n")
        self._write(f"failed  {title}: {one_line(first[:2000])}", "red")
        if (more := len(rest) - FAILURE_LINES) > 0:
            rest[:more] = [f"[{more} more lines]"]
        if rest:
            self._write("\n".join(f"        {inert(line.rstrip()[:500])}" for line in rest), "")

    def _title(self, call: anvil.CallQueued, lane: str | None) -> str:
        return one_line(self._open.title(call, lane))

    def _write(self, text: str, style: str) -> None:
        to_stderr(text)
