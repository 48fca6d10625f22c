"""What the transports share: their port, their failures, and the bounds on what a server may send."""

from __future__ import annotations

import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import anyio

from anvil.core.errors import AnvilError, explain, printable_line

MAX_CAUSE_LENGTH = 2000
Streams = tuple[Any, Any]  # Messages in and out. The package has no public name for their types.

MAX_MESSAGE_BYTES = 16 * 2**20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB"

PIECE_BYTES = 4096
BURST_SECS = 0.003
REST_FACTOR = 3


class Transport(Protocol):
    """A way to reach a server. It may be opened again once it has been closed."""

    is_probed: bool  # Whether the server is first asked for the newest revision.
    ending: str  # Why the connection ended, if the transport knows.

    def opened(self) -> AbstractAsyncContextManager[Streams]: ...


async def paced(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Rest between bursts, so that a flood gets a quarter of the event loop and then blocks its sender."""
    worked = 0.0
    async for chunk in chunks:
        for start in range(0, len(chunk), PIECE_BYTES):
            began = time.thread_time()
            yield chunk[start : start + PIECE_BYTES]
            worked += time.thread_time() - began
            if worked > BURST_SECS:
                await anyio.sleep(worked * REST_FACTOR)
                worked = 0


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
