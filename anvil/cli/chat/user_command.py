"""``!COMMAND``: the user's own command, which passes no gate and is shown as a call is."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path

import anvil
from anvil.core.cancel_token import CancelSource
from anvil.processes.runner import UNATTENDED, ProcessRunner, shell_argv

TOOL = "!"
MAX_SECS = 24 * 3600


class UserCommand:
    """Runs on a thread of its own, and gives ``tell`` the events of a call."""

    def __init__(
        self, command: str, cwd: Path, runtime: anvil.Runtime, tell: Callable[[anvil.Event], object]
    ) -> None:
        self.call_id = f"user-{os.urandom(4).hex()}"
        self._command, self._cwd, self._runtime, self._tell = command, cwd, runtime, tell
        self._source = CancelSource()
        self._thread = threading.Thread(target=self._run, name="anvil-user-command", daemon=True)
        tell(anvil.CallQueued(self.call_id, TOOL, f"! {command}", "execute", (), {}))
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
                timeout=MAX_SECS,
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
