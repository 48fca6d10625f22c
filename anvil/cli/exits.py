"""How a command that runs prompts is stopped from outside. Stopping starts no thread: none may be left."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from anvil.processes.child import kill_all

PATIENCE_SECS = 2  # How long a stopped command waits for the reader of its output.
_LONGEST_SECS = 1e8
_NUDGE = signal.SIGURG  # Nothing else here uses it.


def on_stop_signals(handler: Callable[[int], object]) -> None:
    """Handle SIGINT, SIGTERM and SIGHUP. The last is left alone where it is ignored, as under ``nohup``."""
    _wake_main_thread_on_signals()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: handler(number))


def on_first_stop_signal(handler: Callable[[int], object]) -> None:
    """As ``on_stop_signals``, but the same signal again ends the process without waiting."""

    def handle(number: int) -> None:
        signal.signal(number, lambda *_: _die_of(number))
        handler(number)

    on_stop_signals(handle)


def after(seconds: float, callback: Callable[[], object]) -> None:
    """Call back on the main thread, even while that is stuck in a write. It replaces an earlier callback."""
    signal.signal(signal.SIGALRM, lambda *_: callback())
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_SECS))


def exit_now(code: int) -> NoReturn:
    """Exit without waiting for anything, and leave no child behind."""
    kill_all()
    os._exit(code)


def _wake_main_thread_on_signals() -> None:
    """Wake the main thread, which alone runs handlers, when the kernel gives a signal to another."""
    heard, teller = os.pipe()
    os.set_blocking(teller, False)
    signal.set_wakeup_fd(teller, warn_on_full_buffer=False)
    signal.signal(_NUDGE, lambda *_: None)

    def relay(main: int) -> None:
        while number := os.read(heard, 1):
            if number[0] != _NUDGE:
                signal.pthread_kill(main, _NUDGE)

    threading.Thread(target=relay, args=(threading.get_ident(),), name="anvil-waker", daemon=True).start()


def _die_of(number: int) -> None:
    """End as the signal would have, had it not been caught, and leave no child behind."""
    kill_all()
    if os.isatty(2) and not _is_stuck(2):
        with contextlib.suppress(OSError):
            os.write(2, b"\x1b[?25h\n")  # The live view hides the cursor.
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def drop_unread_output() -> bool:
    """Point stdout and stderr at nothing if they are full, which ends a write. Returns whether one was."""
    stuck = list(filter(_is_stuck, (1, 2)))
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nothing:
        for descriptor in stuck:
            os.dup2(nothing.fileno(), descriptor)
    return bool(stuck)


def _is_stuck(descriptor: int) -> bool:
    return not select.select([], [descriptor], [], 0)[1]
