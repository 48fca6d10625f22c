"""Every error that Anvil raises, and how any failure is put into words."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anvil.core.events import Result
    from anvil.core.values import StopReason


DESCRIPTORS = "Anvil has run out of file descriptors. Raise ulimit -n, or run less at once."
THREADS = "Anvil can start no more threads or processes. Raise ulimit -u, or run less at once."
DISK = "The disk is full. Free some space."

_BY_ERRNO: dict[int | None, str] = {
    errno.EMFILE: DESCRIPTORS,
    errno.ENFILE: DESCRIPTORS,
    errno.EAGAIN: THREADS,
    errno.ENOSPC: DISK,
    errno.EDQUOT: DISK,
}


class AnvilError(Exception):
    """The base of every error that Anvil raises. Its message is written for the user."""


class UsageError(AnvilError, ValueError):
    """An argument is wrong."""


class ClosedError(AnvilError):
    """The runtime or the session has been closed."""


class BusyError(AnvilError):
    """The session is running another prompt, or is open elsewhere."""


class ToolError(AnvilError):
    """A tool call failed in an expected way. The model reads the message, so say what to do instead."""


class DeniedError(ToolError):
    """A tool call was rejected or refused, which the prompt's result reports."""


class CancelledError(AnvilError):
    """The work stopped because its cancel token was signalled."""


class StopError(AnvilError):
    """Ends a prompt early with a reason other than ``error``. Its message becomes the result's ``error``."""

    def __init__(self, stop: StopReason, message: str) -> None:
        super().__init__(message)
        self.stop = stop


class ConfigError(AnvilError):
    """The config file, the environment or the choice of model is wrong."""


class LimitError(AnvilError):
    """The runtime already holds ``max_sessions`` sessions."""


class UnknownSessionError(AnvilError):
    """No stored session has that id."""


class StoreError(AnvilError):
    """The session store cannot be read or written. It has been left as it was."""


class UndoError(AnvilError):
    """Nothing was undone. ``files`` are those that someone else has changed since, if that is why."""

    def __init__(self, message: str, files: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.files = files


class PromptError(AnvilError):
    """A prompt failed, most often because of its model. ``result`` holds what it had done by then."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(self.result.error)


def explain(error: BaseException) -> str:
    """Name the cause of a failure. Only an unexpected exception shows its type."""
    if isinstance(error, AnvilError):
        return str(error)
    return shortage(error) or f"{type(error).__name__}: {error}".removesuffix(": ")


def printable_line(text: str) -> str:
    """A server's own words, made fit to quote in an error."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def shortage(error: BaseException | None) -> str | None:
    """What to tell the user, if a shortage caused this error or one that it was raised in place of."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _BY_ERRNO:
            return _BY_ERRNO[error.errno]
        if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
            return THREADS
        error = error.__context__
    return None
