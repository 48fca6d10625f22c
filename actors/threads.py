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
from collections import deque
from collections.abc import Callable
from typing import Any

import pykka

from anvil.actors.messages import Cancel, Retract
from anvil.actors.system import Address, Behavior
from anvil.core.errors import AnvilError, ClosedError, explain
from anvil.core.tool import Later

logger = logging.getLogger("anvil")

CLEAR_UP_SECONDS = 0.02


class _Thread(threading.local):
    is_hurried = False  # Whether its current message is a cancel, or follows from one.


this_thread = _Thread()


class WakeLine:
    """The sleeping actors of one runtime that have mail. They wake one at a time, and a cancel goes first.

    Only one thread can run Python, and each that waits to do so polls for the interpreter's lock. With
    hundreds awake, that took half of the process's time, and a cancel waited behind all of them at every hop.
    So an actor with mail sleeps on until the one woken before it has begun to run. It never waits for that
    one to finish, and so no actor that blocks can hold up another.

    There is no lock here or in a mailbox, since a signal handler may send a message. Each step is atomic, and
    a needless wake-up is harmless.
    """

    def __init__(self) -> None:
        self._waiting: deque[Mailbox] = deque()
        self._last_woken: Mailbox | None = None

    def join(self, mailbox: Mailbox, *, in_front: bool) -> None:
        (self._waiting.appendleft if in_front else self._waiting.append)(mailbox)
        self.advance()

    def advance(self) -> None:
        """Wake the next actor, unless one is on its way that will do so."""
        while self._waiting and not ((last := self._last_woken) and last.is_waking):
            try:
                self._last_woken = mailbox = self._waiting.popleft()
            except IndexError:  # Another thread took it.
                return
            mailbox.wake()


class Mailbox:
    """One actor's messages, in the order sent. It is the inbox of a pykka actor."""

    def __init__(self, line: WakeLine) -> None:
        self._line = line
        self._mail: deque[tuple[Any, bool]] = deque()
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_asleep = False

    @property
    def is_waking(self) -> bool:
        return self._is_asleep and not self._alarm.empty()

    def wake(self) -> None:
        if self._is_asleep and self._mail:
            self._alarm.put(None)

    def put(self, envelope: Any, /) -> None:
        is_urgent = this_thread.is_hurried or isinstance(envelope.message, (Cancel, Retract))
        self._mail.append((envelope, is_urgent))
        if not self._is_asleep:
            return
        if threading.current_thread() is threading.main_thread():
            self.wake()  # Ctrl-C can strike this thread anywhere, and must leave no other actor asleep.
        else:
            self._line.join(self, in_front=is_urgent)

    def get(self) -> Any:
        while not self._mail:
            self._is_asleep = True
            if not self._mail:
                self._alarm.get()
            self._is_asleep = False
            self._line.advance()
        envelope, this_thread.is_hurried = self._mail.popleft()
        return envelope

    def empty(self) -> bool:
        return not self._mail


class SupervisedActor(pykka.ThreadingActor):
    """The thread and the mailbox of one behavior. It is also its ``Address``."""

    use_daemon_thread = True

    def __init__(
        self,
        system: ThreadedActorSystem,
        make: Callable[[Address], Behavior],
        created: Callable[[SupervisedActor], object],
    ) -> None:
        super().__init__()
        self.actor_inbox = self.actor_ref.actor_inbox = Mailbox(system.line)
        self._system = system
        self._behavior: Behavior | None = make(self)
        self._thread: threading.Thread | None = None  # pykka keeps it to itself until it runs.
        self._running = threading.Event()
        created(self)

    def tell(self, message: object) -> None:
        try:
            self.actor_ref.tell(message)
        except pykka.ActorDeadError:
            return

    def ask(self, message: object) -> object:
        """Wait for the behavior's answer. Raises ``ActorDeadError``."""
        answer = self.actor_ref.ask(message, block=False)
        while True:
            had_ended = self._thread is not None and not self._thread.is_alive()
            try:
                return answer.get(timeout=0.1)
            except pykka.Timeout:  # pykka never answers what arrives just as an actor ends.
                if had_ended:
                    raise pykka.ActorDeadError from None

    @property
    def is_current(self) -> bool:
        """Whether the caller runs on this actor's thread, and so must not wait for it."""
        return threading.current_thread() is self._thread

    def join(self, timeout: float | None = None) -> None:
        """Wait for its thread to end."""
        if self._running.wait(timeout) and self._thread and not self.is_current:
            self._thread.join(timeout)

    def stop(self) -> None:
        if this_thread.is_hurried:
            self._system.stop_later(self)
        else:
            self.stop_now()

    def stop_now(self) -> None:
        with contextlib.suppress(pykka.ActorDeadError):
            super().stop()

    def abandon(self) -> None:
        self.stop_now()
        pykka.ActorRegistry.unregister(self.actor_ref)
        self._system.forget(self)

    def on_start(self) -> None:
        self._thread = threading.current_thread()
        self._thread.name = f"anvil-{type(self._behavior).__name__}"
        self._running.set()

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
        try:
            if behavior is not None:
                behavior.stopped()
        finally:
            self._system.retire(self)


class ThreadedActorSystem:
    """The actors of one runtime. It never looks at pykka's registry, which the whole process shares."""

    def __init__(self, later: Later) -> None:
        self.later = later
        self.line = WakeLine()
        self._lock = threading.Lock()
        self._actors: set[SupervisedActor] = set()
        self._to_stop: list[SupervisedActor] = []
        self._last_retired: SupervisedActor | None = None

    def spawn(self, make: Callable[[Address], Behavior]) -> SupervisedActor:
        """Start an actor, or raise ``RuntimeError`` if the process can have no more threads."""
        made: list[SupervisedActor] = []

        def created(actor: SupervisedActor) -> None:
            made.append(actor)
            with self._lock:
                self._actors.add(actor)

        try:
            SupervisedActor.start(self, make, created)
        except RuntimeError:
            for actor in made:  # pykka would keep it registered.
                actor.abandon()
            raise
        return made[0]

    def now(self) -> float:
        return time.monotonic()

    def stop_later(self, actor: SupervisedActor) -> None:
        """Put off an actor's end, which is half of the work of a cancel, and a half that nobody waits for."""
        with self._lock:
            self._to_stop.append(actor)
            if len(self._to_stop) > 1:
                return
        try:
            self.later(CLEAR_UP_SECONDS, self._clear_up)
        except (ClosedError, RuntimeError):  # There is no timer, and none can be started.
            self._clear_up()

    def _clear_up(self) -> None:
        with self._lock:
            actors, self._to_stop = self._to_stop, []
        for actor in actors:
            actor.stop_now()

    def forget(self, actor: SupervisedActor) -> None:
        with self._lock:
            self._actors.discard(actor)

    def retire(self, actor: SupervisedActor) -> None:
        """Have an ending thread wait for the one before, so that ``close`` need only wait for the last."""
        with self._lock:
            self._actors.discard(actor)
            previous, self._last_retired = self._last_retired, actor
        if previous is not None:
            previous.join()

    def close(self, timeout: float) -> None:
        """Stop the actors that are left, and wait for their threads to end."""
        deadline = time.monotonic() + timeout
        with self._lock:
            actors = list(self._actors)
        for actor in actors:
            actor.stop_now()
        for actor in actors:
            actor.join(max(deadline - time.monotonic(), 0))
            actor.abandon()
        if self._last_retired is not None:
            self._last_retired.join(max(deadline - time.monotonic(), 0))
