"""``anvil``: the process around the ACP server, from its descriptors to its exit."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anvil
from anvil.acp.rpc import BackgroundWriter, Connection
from anvil.acp.server import Server, Setup
from anvil.cli import exits
from anvil.cli.launch import launch, settings_of
from anvil.cli.terminal import complain, one_line, show_diagnostics

if TYPE_CHECKING:
    from anvil.logins import Logins

EXIT_SECONDS = 1.8


class _Launcher:
    """Makes the runtime once. With a broken config the client is told, and can try again after mending it."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.setup: Setup | None = None
        self._flags = flags
        self._lock = threading.Lock()

    def __call__(self) -> Setup:
        with self._lock:
            if self.setup is None:
                runtime, settings = launch(self._flags)
                self.setup = Setup(runtime, not settings.no_store, settings.lane_controls, self._logins)
            return self.setup

    def _logins(self) -> Logins:
        from anvil.logins import Logins

        return Logins(settings_of(self._flags))


def serve(flags: Mapping[str, Any]) -> int:
    launcher = _Launcher(flags)
    try:
        launcher()
    except anvil.ConfigError as error:
        complain(str(error))
    if os.isatty(0):
        complain(
            'Serving ACP on stdio; Ctrl-D ends it. To talk here, use `anvil chat`, or anvil -p "PROMPT".'
        )

    endings: queue.SimpleQueue[int] = queue.SimpleQueue()  # Safe to fill from a signal handler.
    exits.on_stop_signals(lambda number: endings.put(128 + number))
    source, target = _take_stdio()
    writer, errors = BackgroundWriter(target, on_broken=lambda: endings.put(0)), BackgroundWriter(2)

    def diagnose(text: str) -> None:
        if not errors.is_behind:  # Some clients never read stderr.
            errors.write(f"anvil: {one_line(text)}\n".encode())

    show_diagnostics(diagnose)
    server = Server(Connection(os.fdopen(source, "rb"), writer), launcher)

    def read() -> None:
        try:
            server.serve()
        finally:
            endings.put(0)

    threading.Thread(target=read, name="anvil-reader", daemon=True).start()
    code = endings.get()
    exits.after(EXIT_SECONDS, lambda: exits.exit_now(code))
    server.wind_down()
    if launcher.setup:
        launcher.setup.runtime.close()
    writer.wait(0, timeout=0.5)
    errors.wait(0, timeout=0.2)
    return code


def _take_stdio() -> tuple[int, int]:
    """Move the protocol to private descriptors, out of reach of a stray ``print`` and of every child."""
    source, target = os.dup(0), os.dup(1)
    os.set_blocking(source, True)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return source, target
