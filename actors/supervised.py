"""Runs behaviors as pykka actors, and keeps their failures from spreading.

Left to pykka, an exception under ``tell`` kills the actor silently, and a ``BaseException`` stops every actor
in the process, the host's too.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import pykka

from actors.errors import AnvilError, explain
from actors.ports import Address, Behavior

logger = logging.getLogger("anvil")

Later = Callable[[float, Callable[[], object]], Callable[[], object]]


class Supervised(pykka.ThreadingActor):
    """The thread and the mailbox of one behavior. It is also its ``Address``."""

    def __init__(self, stage: ThreadStage, make: Callable[[Address], Behavior]) -> None:
        super().__init__()
        self._stage = stage
        self._behavior: Behavior | None = make(self)
        self.thread = threading.Thread(
            target=self._live, name=f"anvil-{type(self._behavior).__name__}", daemon=True
        )

    def tell(self, message: object) -> None:
        with contextlib.suppress(pykka.ActorDeadError):
            self.actor_ref.tell(message)

    def ask(self, message: object) -> object:
        """Wait for the behavior's answer. Raises ``ActorDeadError``."""
        answer = self.actor_ref.ask(message, block=False)
        while True:
            was_alive = self.thread.is_alive()
            try:
                return answer.get(timeout=0.1)
            except pykka.Timeout:  # pykka never answers what arrives just as an actor ends.
                if not was_alive:
                    raise pykka.ActorDeadError from None

    @property
    def is_current(self) -> bool:
        """Whether the caller runs on this actor's thread, and so must not wait for it."""
        return threading.current_thread() is self.thread

    def stop(self) -> None:
        with contextlib.suppress(pykka.ActorDeadError):
            super().stop()

    def abandon(self) -> None:
        self.stop()
        pykka.ActorRegistry.unregister(self.actor_ref)
        self._stage.forget(self)

    def launch(self) -> None:
        """As ``start``, but an actor whose thread cannot be started does not stay registered."""
        pykka.ActorRegistry.register(self.actor_ref)
        try:
            self.thread.start()
        except RuntimeError:
            self.abandon()
            raise

    def on_receive(self, message: Any) -> Any:
        assert self._behavior is not None
        try:
            return self._behavior.receive(message)
        except BaseException as error:
            cause = f"Anvil failed unexpectedly: {explain(error)}"
            logger.error("%s", cause, exc_info=logger.isEnabledFor(logging.DEBUG))
            self._behavior.crashed(cause)
            return AnvilError(cause)

    def on_stop(self) -> None:
        behavior, self._behavior = self._behavior, None  # The two refer to each other; free both at once.
        if behavior is not None:
            behavior.stopped()

    def _live(self) -> None:
        try:
            self._actor_loop()
        finally:
            self._stage.retire(self)

    @staticmethod
    def _create_actor_inbox() -> Any:
        return queue.SimpleQueue()  # Written in C, unlike the Queue that pykka would use.


class ThreadStage:
    """The actors of one runtime. It never looks at pykka's registry, which the whole process shares."""

    def __init__(self, later: Later) -> None:
        self.later = later
        self._lock = threading.Lock()
        self._actors: set[Supervised] = set()
        self._last_retired: threading.Thread | None = None

    def spawn(self, make: Callable[[Address], Behavior]) -> Supervised:
        actor = Supervised(self, make)
        with self._lock:
            self._actors.add(actor)
        actor.launch()
        return actor

    def now(self) -> float:
        return time.monotonic()

    def forget(self, actor: Supervised) -> None:
        with self._lock:
            self._actors.discard(actor)

    def retire(self, actor: Supervised) -> None:
        """Each ending thread waits for the one before, so that ``close`` need only wait for the last."""
        with self._lock:
            self._actors.discard(actor)
            previous, self._last_retired = self._last_retired, actor.thread
        if previous is not None:
            previous.join()

    def close(self, timeout: float) -> None:
        """Stop the actors that are left, and wait for their threads to end."""
        deadline = time.monotonic() + timeout
        with self._lock:
            actors = list(self._actors)
        for actor in actors:
            actor.stop()
        for actor in actors:
            if actor.thread.is_alive() and not actor.is_current:
                actor.thread.join(max(deadline - time.monotonic(), 0))
            actor.abandon()
        if self._last_retired is not None:
            self._last_retired.join(max(deadline - time.monotonic(), 0))
