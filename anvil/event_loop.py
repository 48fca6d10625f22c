"""The one event loop of a runtime. It carries model requests, MCP and timers.

Closing a blocking HTTP client interrupts nothing, while cancelling a task does so at any stage. Nothing
that blocks may run here: no host code, no slow import, no parsing of a large page.

anyio's ``BlockingPortal`` does a similar job, but its caller waits for the loop, and a session never waits.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from anvil.core.cancel_token import CancelSource, CancelToken, Flag
from anvil.core.errors import CancelledError

T = TypeVar("T")


class EventLoopThread:
    """An asyncio loop on a thread of its own, to which any other thread can hand work."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._shutdown = CancelSource()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._open = True
        self._thread = threading.Thread(target=self._run, name="anvil-event-loop", daemon=True)
        self._thread.start()

    def spawn(
        self, work: Callable[[], Awaitable[T]], token: CancelToken | None = None, *, uses_anyio: bool = True
    ) -> Future[T]:
        """Start a task without waiting. A cancel, or closing, ends its future with ``CancelledError``.

        Work that ``uses_anyio`` is cancelled in anyio's way, which respects its shields. Other work spares
        the process that import. Neither a session nor the event loop itself may wait for the future.
        """
        if uses_anyio:
            import anyio  # noqa: F401  (Here, rather than on the loop.)
        future: Future[T] = Future()

        def start() -> None:
            task = self._loop.create_task(self._guard(work, token or CancelToken(), future, uses_anyio))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        if not self._soon(start):
            future.set_exception(CancelledError("The runtime is closed."))
        return future

    def later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], object]:
        """Call back after a delay. Returns a function that calls it off."""
        timers: list[asyncio.TimerHandle] = []
        self._soon(lambda: timers.append(self._loop.call_later(seconds, callback)))
        return lambda: self._soon(lambda: timers[0].cancel())

    def close(self, timeout: float = 5) -> None:
        """Cancel every task, let each clean up, and end the thread."""
        with self._lock:
            if self._open:
                self._open = False
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout)

    def _soon(self, callback: Callable[[], object]) -> bool:
        """Queue a callback, unless closed. Several wake the loop once, as each wake-up gives up the GIL."""
        with self._lock:
            if not self._open:
                return False
            self._callbacks.append(callback)
            if len(self._callbacks) > 1:
                return True
        with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile, and ran the callback first.
            # They come from many sessions, so none may get the context variables of another's caller.
            self._loop.call_soon_threadsafe(self._run_callbacks, context=contextvars.Context())
        return True

    def _run_callbacks(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        self._run_callbacks()
        await asyncio.sleep(0)  # So that each task has begun, and can hear of the cancel.
        self._shutdown.cancel()
        await asyncio.gather(*self._tasks)

    async def _guard(
        self, work: Callable[[], Awaitable[T]], token: CancelToken, future: Future[T], uses_anyio: bool
    ) -> None:
        scope: contextlib.AbstractContextManager[object] = contextlib.suppress(asyncio.CancelledError)
        task = asyncio.current_task()
        assert task is not None
        cancel: Callable[[], object] = task.cancel
        if uses_anyio:
            import anyio

            scope = anyio_scope = anyio.CancelScope()
            cancel = anyio_scope.cancel
        withdrawals = token.on_cancel(lambda: self._soon(cancel)), self._shutdown.token.on_cancel(cancel)
        try:
            with scope:
                token.raise_if_cancelled()
                future.set_result(await work())
            if not future.done():
                future.set_exception(CancelledError("Cancelled."))
        except BaseException as error:
            future.set_exception(error)
        finally:
            for withdraw in withdrawals:
                withdraw()


async def wait_for(flag: Flag) -> None:
    """Wait, on the event loop, for a flag that another thread sets."""
    if flag.is_set():
        return
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(woken.set)

    withdraw = flag.when_set(wake)
    try:
        await woken.wait()
    finally:
        withdraw()
