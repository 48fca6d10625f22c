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


class Reply:
    """A prompt that has been started. Get one from ``Session.prompt``.

    Iterate over it, with ``for`` or ``async for``, to take its events in order on your own thread. Each event
    is given once, and the last is ``PromptFinished``. Await it to get its ``Result``. Cancelling a task that
    waits in either way cancels the prompt.
    """

    def __init__(self, convert: Converter | None, cancel: Callable[[], None]) -> None:
        self._convert = convert  # It gives the structured output its type.
        self._cancel = cancel
        self._result: Result  # Set before ``_finished`` is.
        self._finished = Flag()
        self._ready = Flag()  # Set while an event waits, and for good after the last.
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Event]:
        while not self._finished.is_set() or self._events:
            self._ready.wait()
            if event := self._take():
                yield event

    async def __aiter__(self) -> AsyncIterator[Event]:
        import asyncio

        reader = asyncio.current_task()
        try:
            while not self._finished.is_set() or self._events:
                await self._wait(self._ready)
                if event := self._take():
                    yield event
        finally:
            if reader and reader.cancelled():  # It was cancelled in the body of its loop.
                self.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._wait(self._finished).__await__()
        return self.result()

    async def _wait(self, flag: Flag) -> None:
        """Wait for a flag. If the task is cancelled, end the prompt first, so that no tool outlives it."""
        import asyncio

        from anvil.event_loop import wait_for

        try:
            await wait_for(flag)
        except asyncio.CancelledError:
            self.cancel()
            await wait_for(self._finished)
            raise

    def cancel(self) -> None:
        """Cancel this prompt, from any thread, without waiting. After its end this does nothing."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. At ``timeout`` seconds the prompt is cancelled.

        Raises ``PromptError`` if it failed. A permission request that nobody answers keeps it waiting.
        """
        if not self._finished.wait(checked_timeout(timeout)):
            self.cancel()
            self._finished.wait()
        if self._result.stop_reason == "error":
            raise PromptError(self._result)
        return self._result

    def _listener(self) -> Callable[[Event], None]:
        """Return what takes the events. It holds the reply weakly, so none pile up if nobody kept that."""
        reference = weakref.ref(self)

        def listen(event: Event) -> None:
            if reply := reference():
                reply._put(event)

        return listen

    def _put(self, event: Event) -> None:
        if isinstance(event, PromptFinished) and (output := event.result.structured_output):
            result = replace(event.result, structured_output=with_type(output, self._convert))
            event = replace(event, result=result)
        with self._lock:
            self._events.append(event)
            if isinstance(event, PromptFinished):
                self._result = event.result
                self._finished.set()
            self._ready.set()

    def _take(self) -> Event | None:
        with self._lock:
            event = self._events.popleft() if self._events else None
            if not self._events and not self._finished.is_set():
                self._ready.clear()
            return event
