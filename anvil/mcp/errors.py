"""The failures of a connection that a server acts on, and how any failure is put into words."""

from __future__ import annotations

from anvil.core.errors import AnvilError, explain, printable_line

MAX_CAUSE_LENGTH = 2000


class NotRunError(AnvilError):
    """The connection was lost before the call could run, so it may be sent on the next one."""


class ForgottenError(NotRunError):
    """The server no longer knows the connection, and turned the call away."""


class LoginNeededError(AnvilError):
    """The server wants a login, or one with more scopes. ``challenge`` holds what it demanded."""

    def __init__(self, message: str, challenge: dict[str, str]) -> None:
        super().__init__(message)
        self.challenge = challenge


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """The cause on one printable line, since part of it is the server's own text."""
    return printable_line(explain(first_cause(error))[:MAX_CAUSE_LENGTH])
