"""Turns the signals that ask a process to stop into a call."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from anvil.cli import exits


def stop_on_signals(stop: Callable[[], object]) -> None:
    """``stop`` runs on a thread of its own, so it may take locks. A second signal ends the process."""
    signals = queue.SimpleQueue[int]()

    def wait() -> None:
        signals.get()
        stop()

    threading.Thread(target=wait, name="anvil-signals", daemon=True).start()
    exits.on_first_stop_signal(signals.put)
