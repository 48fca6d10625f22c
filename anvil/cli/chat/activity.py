"""What is under way in the chat: open calls and lanes, questions that wait, and the user's own command."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import anvil
from anvil.cli import question
from anvil.cli.chat.scrollback import USER_TOOL, Scrollback
from anvil.cli.terminal import inert, one_line, spinner
from anvil.core.cancel_token import CancelSource
from anvil.open_calls import OpenCall, OpenCalls
from anvil.processes.runner import UNATTENDED, ProcessRunner, shell_argv

OUTPUT_LINES = 5
REACTION_SECS = 0.25  # A key that comes sooner after a question was not typed in answer to it.
PAUSE_SECS = 0.5  # Nor was one that goes on from a run of typing.
MAX_COMMAND_SECS = 24 * 3600
FAINT = "ansibrightblack"

Row = tuple[str, str]  # A style of prompt_toolkit's, and one line.


class Activity:
    """The rows that show the running prompt."""

    def __init__(self, open_calls: OpenCalls) -> None:
        self._open = open_calls
        self.steering: list[str] = []  # Typed, and not yet with the model.
        self._since = time.monotonic()
        self._thought = self._notice = self._step = ""

    def show(self, event: anvil.Event) -> None:
        match event:
            case anvil.ThoughtDelta(text=text, lane=None):
                self._thought = (self._thought + text)[-60:]
            case anvil.TextDelta() | anvil.UsageUpdated(lane=None):
                self._thought = self._notice = ""
            case anvil.Notice(level="progress", text=text):
                self._notice = text
            case anvil.PlanUpdated(steps=steps, lane=None):
                self._step = next((step.step for step in steps if step.status == "in_progress"), "")
            case anvil.PromptSteered() if self.steering:
                del self.steering[0]

    def rows(self, asked_about: str | None = None) -> Iterator[Row]:
        """Yield the rows. The call ``asked_about`` has none, since its question stands just above."""
        now = time.monotonic()
        yield from (("bold", f"↳ {one_line(text[:200])}") for text in self.steering)
        calls = [call for call in self._open.calls.values() if call.queued.lane is None]
        for call in sorted(calls, key=lambda call: call.since is None):
            if call.since is not None:
                yield from self._running(call, f"{spinner(now)} {now - call.since:3.0f}s")
            elif call.queued.call_id != asked_about:
                yield FAINT, f"  queued {one_line(self._open.title(call.queued))}"
        if not calls:
            doing = self._notice or self._thought or self._step or "Working (Esc cancels)"
            yield FAINT, f"{spinner(now)} {now - self._since:3.0f}s {one_line(doing)}"

    def _running(self, call: OpenCall, clock: str) -> Iterator[Row]:
        lanes = [lane for lane in call.lanes if lane.is_running]
        for lane in lanes:
            doing = "repairing" if call.repairs else "thinking"
            doing = one_line(lane.current.queued.title[:200]) if lane.current else doing
            counts = f"calls: {lane.calls}, tokens: {lane.tokens:,}"
            title = one_line(self._open.title(call.queued, most=50))
            yield "ansicyan", f"{clock} {title} · {counts} · {doing}"
            yield from _output(lane.current.output if lane.current else "", 1)
        if not lanes:
            yield "ansicyan", f"{clock} {one_line(self._open.title(call.queued))}"
            yield from _output(call.output, OUTPUT_LINES)


def _output(text: str, most: int) -> Iterator[Row]:
    lines = text.rstrip().split("\n")[-most:] if text else ()
    return ((FAINT, f"       {inert(line[:500]).expandtabs(4)}") for line in lines)


class Questions:
    """The gate's questions, one at a time. One takes the keys once the input is empty and typing pauses."""

    def __init__(self, scrollback: Scrollback) -> None:
        self.has_keyboard = False
        self._scrollback = scrollback
        self._open: deque[anvil.PermissionRequested] = deque()
        self._shown_at: float | None = None
        self._typed_at = 0.0

    @property
    def is_waiting(self) -> bool:
        return bool(self._open) and not self.has_keyboard

    @property
    def call_id(self) -> str | None:
        """The call that the shown question is about."""
        return self._open[0].call.call_id if self._open else None

    @property
    def choices(self) -> list[str]:
        return list(question.choices(self._open[0])) if self.has_keyboard else []

    def show(self, event: anvil.Event) -> None:
        if isinstance(event, anvil.PermissionRequested):
            self._open.append(event)
            if len(self._open) == 1:
                self._scrollback.question(event)
        elif isinstance(event, anvil.CallFinished):  # A cancel or a deadline may have ended the call.
            for request in [each for each in self._open if each.call.call_id == event.call_id]:
                self._close(request)

    def typed(self) -> None:
        if not self.has_keyboard:
            self._typed_at = time.monotonic()

    def drawn(self, draft: str) -> None:
        """Note that all that was printed has gone to the terminal, and take the keyboard if it is time."""
        now = time.monotonic()
        if self.is_waiting:
            self._shown_at = self._shown_at or now
            is_calm = now > max(self._shown_at + REACTION_SECS, self._typed_at + PAUSE_SECS)
            self.has_keyboard = is_calm and not draft

    def answer(self, session: anvil.Session, line: str) -> bool:
        """Answer the shown question. Returns False if the line is no answer."""
        request = self._open[0]
        if (answer := question.understand(request, line.strip())) is None:
            return False
        session.answer(request.request_id, *answer)
        self._close(request)
        return True

    def _close(self, request: anvil.PermissionRequested) -> None:
        was_shown = request is self._open[0]
        self._open.remove(request)
        if was_shown:
            self.has_keyboard, self._shown_at = False, None
            if self._open:
                self._scrollback.question(self._open[0])


class UserCommand:
    """``!COMMAND``, which passes no gate. It runs on a thread, and gives ``tell`` the events of a call."""

    def __init__(
        self, command: str, cwd: Path, runtime: anvil.Runtime, tell: Callable[[anvil.Event], object]
    ) -> None:
        self.call_id = f"user-{os.urandom(4).hex()}"
        self._command, self._cwd, self._runtime, self._tell = command, cwd, runtime, tell
        self._source = CancelSource()
        self._thread = threading.Thread(target=self._run, name="anvil-user-command", daemon=True)
        tell(anvil.CallQueued(self.call_id, USER_TOOL, f"! {command}", "execute", (), {}))
        tell(anvil.CallStarted(self.call_id))
        self._thread.start()

    def cancel(self) -> None:
        self._source.cancel()

    def close(self) -> None:
        self.cancel()
        self._thread.join()

    def for_the_model(self, ended: anvil.CallFinished) -> anvil.Resource:
        text = f"The user ran this command.\n$ {self._command}\n{ended.text}"
        return anvil.Resource("terminal", text, f"the output of {self._command.splitlines()[0]:.60}")

    def _run(self) -> None:
        environ = self._runtime.environ | UNATTENDED
        output, ending = "", ""
        try:
            done = ProcessRunner(environ).run(
                shell_argv(self._command, environ),
                cwd=self._cwd,
                token=self._source.token,
                timeout=MAX_COMMAND_SECS,
                merge_stderr=True,
            )
            output = self._runtime.redact(done.stdout.decode(errors="replace")).rstrip()
            if done.code != 0:
                ending = "[It timed out.]" if done.code is None else f"[Exit code {done.code}]"
        except anvil.CancelledError:
            ending = "[It was cancelled.]"
        except (anvil.ToolError, OSError) as error:
            ending = f"[{error}]"
        text = "\n".join(filter(None, (output, ending))) or "[No output]"
        self._tell(anvil.CallFinished(self.call_id, bool(ending), text))
