"""The handle on one prompt."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from msgspec.structs import replace

from anvil.arguments import checked_timeout
from anvil.core.cancel_token import Flag
from anvil.core.errors import PromptError
from anvil.core.events import Event, PromptFinished, Result
from anvil.core.prompt import Converter, with_type


class Inbox:
    """Events on their way from a session's thread to a reader. ``convert`` types the structured output."""

    def __init__(self, convert: Converter | None = None) -> None:
        self._convert = convert
        self.result: Result | None = None
        self.finished = Flag()
        self.ready = Flag()  # Set while an event waits, and for good after the last.
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()

    def listener(self) -> Callable[[Event], None]:
        """It holds the inbox weakly, so nothing piles up for a reply that nobody kept."""
        reference = weakref.ref(self)

        def listen(event: Event) -> None:
            if inbox := reference():
                inbox.put(event)

        return listen

    def put(self, event: Event) -> None:
        if isinstance(event, PromptFinished) and (output := event.result.structured_output):
            result = replace(event.result, structured_output=with_type(output, self._convert))
            event = replace(event, result=result)
        with self._lock:
            self._events.append(event)
            if isinstance(event, PromptFinished):
                self.result = event.result
                self.finished.set()
            self.ready.set()

    def take(self) -> Event | None:
        with self._lock:
            event = self._events.popleft() if self._events else None
            if not self._events and not self.finished.is_set():
                self.ready.clear()
            return event

    @property
    def exhausted(self) -> bool:
        return self.finished.is_set() and not self._events


class Reply:
    """A prompt that has been started. Get one from ``Session.prompt``.

    Iterate over it, with ``for`` or ``async for``, to take its events in order on your own thread. Each event
    is given once, and the last is ``PromptFinished``. Await it to get its ``Result``. Cancelling a task that
    waits in either way cancels the prompt.
    """

    def __init__(self, inbox: Inbox, cancel: Callable[[], None]) -> None:
        self._inbox = inbox
        self._cancel = cancel

    def __iter__(self) -> Iterator[Event]:
        while not self._inbox.exhausted:
            self._inbox.ready.wait()
            if event := self._inbox.take():
                yield event

    async def __aiter__(self) -> AsyncIterator[Event]:
        import asyncio

        reader = asyncio.current_task()
        try:
            while not self._inbox.exhausted:
                await self._wait(self._inbox.ready)
                if event := self._inbox.take():
                    yield event
        finally:
            if reader and reader.cancelled():  # It was cancelled in the body of its loop.
                self.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._wait(self._inbox.finished).__await__()
        return self.result()

    async def _wait(self, flag: Flag) -> None:
        """Wait for a flag. If the task is cancelled, end the prompt first, so that no tool outlives it."""
        import asyncio

        from anvil.event_loop import wait_for

        try:
            await wait_for(flag)
        except asyncio.CancelledError:
            self.cancel()
            await wait_for(self._inbox.finished)
            raise

    def cancel(self) -> None:
        """Cancel this prompt, from any thread, without waiting. After its end this does nothing."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. At ``timeout`` seconds the prompt is cancelled.

        Raises ``PromptError`` if it failed. A permission request that nobody answers keeps it waiting.
        """
        if not self._inbox.finished.wait(checked_timeout(timeout)):
            self.cancel()
            self._inbox.finished.wait()
        result = self._inbox.result
        assert result is not None
        if result.stop_reason == "error":
            raise PromptError(result)
        return result
