"""Delays work, above all the start of a child, while this process is short of file descriptors."""

from __future__ import annotations

import contextlib
import logging
import resource
import select
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DESCRIPTORS, THREADS, shortage

T = TypeVar("T")

logger = logging.getLogger("anvil")

TO_START = 10  # The descriptors that starting one child can take.
RESERVE = 40  # Left for what cannot wait: journals, the index, and files that tools read and write.
PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1)
_WINDOW = 256


class Admission:
    """Counts the children of the whole process, since the limit is the process's.

    A child waits only while others run, whose end will make room. One that is alone always gets to try.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._starting: set[object] = set()
        self._admitted = 0
        self._has_warned = False

    @contextlib.contextmanager
    def admitted(self, token: CancelToken) -> Iterator[Callable[[], None]]:
        """Yields a function to call once the child has started. Raises ``CancelledError``."""
        ticket = object()
        with self._changed:
            while self._admitted and _free_descriptors() < RESERVE + TO_START * (len(self._starting) + 1):
                self._warn()
                self._changed.wait(0.25)
                token.raise_if_cancelled()
            self._admitted += 1
            self._starting.add(ticket)
        try:
            yield lambda: self._update(ticket, 0)
        finally:
            self._update(ticket, -1)

    def _update(self, ticket: object, change: int) -> None:
        with self._changed:
            self._starting.discard(ticket)
            self._admitted += change
            self._changed.notify()

    def _warn(self) -> None:
        if not self._has_warned and _free_descriptors() < _WINDOW:
            self._has_warned = True
            logger.warning("File descriptors are short, so some calls wait their turn. Raise ulimit -n.")


def patiently(work: Callable[[], T], token: CancelToken) -> T:
    """Try again for a few seconds while descriptors or processes lack. A failure must change nothing."""
    for pause in PAUSES:
        try:
            return work()
        except Exception as error:
            if shortage(error) not in (DESCRIPTORS, THREADS):
                raise
        token.wait(pause)
        token.raise_if_cancelled()
    return work()


def _free_descriptors() -> int:
    """Up to ``_WINDOW``. The lowest numbers are given out first, so only the highest need a look."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 < limit < 1 << 16:
        return 1 << 16
    poller = select.poll()
    for descriptor in range(max(limit - _WINDOW, 0), limit):
        poller.register(descriptor, select.POLLIN)
    return sum(bool(events & select.POLLNVAL) for _, events in poller.poll(0))


ADMISSION = Admission()
