"""An ``ActorSystem`` on which the seed picks who goes next, in virtual time.

Only one thing ever runs. Workers and blocking jobs borrow a thread for each message, merely to have a stack
that can be parked in the middle of a tool; the stage stands still until that thread parks or is done.
"""

import threading
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from anvil.actors.system import BlockingJob
from anvil.actors.worker_actor import Worker
from anvil.core.errors import explain

STOP = object()


class Killed(BaseException):
    """Unwinds a parked tool of a process that is no more."""


class Actor:
    """An ``Address`` with pykka's ways: one FIFO mailbox, which a stop goes through too."""

    def __init__(self, number, make, speed):
        self.mailbox = deque()
        self.speed = speed
        self.alive = True
        self.dismissed = False
        self.wake = None  # Set while it is parked.
        self.behavior = make(self)
        self.name = f"{type(self.behavior).__name__}#{number}"

    def tell(self, message, then=None):
        """``then`` is given what ``receive`` returned, as with ``ask``."""
        if self.alive:
            self.mailbox.append((message, then))

    def stop(self):
        self.dismissed = True
        self.tell(STOP)

    abandon = stop


class Timer:
    speed = 1

    def __init__(self, due, callback, of_engine):
        self.due = due
        self.callback = callback
        self.of_engine = of_engine


class SeededStage:
    def __init__(self, dice, history):
        self.actors = []
        self.timers = []
        self._dice = dice
        self._history = history
        self._retired = []  # Kept, or the garbage collector would close their generators at unseeded moments.
        self._threads = ThreadPoolExecutor(1000)
        self._baton = _held_lock()
        self._on_thread = None

    # What the engine sees

    def spawn(self, make):
        actor = Actor(len(self.actors) + len(self._retired), make, self._dice.choice((0.03, 1, 1, 1, 10)))
        if self.actors and self._dice.random() < self._history.scenario.spawn_failures:
            self._history.mishaps.append(self._history.note(f"{actor.name} gets no thread"))
            raise RuntimeError("can't start new thread")
        self.actors.append(actor)
        return actor

    def now(self):
        return self._history.now

    def later(self, seconds, callback):
        return self.after(seconds, callback, of_engine=True)

    # What the world around it sees

    def after(self, seconds, callback, *, of_engine=False):
        self.timers.append(timer := Timer(self.now() + seconds, callback, of_engine))
        return lambda: timer in self.timers and self.timers.remove(timer)

    def sleep(self, seconds, token=None):
        """Block the calling actor while all else goes on. With a token, a cancel cuts the sleep short."""
        actor, turn = self._on_thread, _held_lock()
        assert actor, "Only workers and blocking jobs may block."
        if not actor.alive:  # A worker takes the kill for one attempt's failure, and begins the next.
            raise Killed

        def wake():
            for call_off in alarms:
                call_off()
            actor.wake, self._on_thread = None, actor
            turn.release()
            self._baton.acquire()

        alarms = [self.after(seconds, wake)]
        if token:
            delay = self._dice.choice((0, 0.125, 0.5))
            alarms.append(token.on_cancel(lambda: alarms.append(self.after(delay, wake))))
        actor.wake = wake
        self._hand_back()
        turn.acquire()
        if not actor.alive:
            raise Killed

    def ready(self):
        """The actors and timers that could go next."""
        now = self.now()
        actors = [actor for actor in self.actors if actor.mailbox and not actor.wake]
        return actors + [timer for timer in self.timers if timer.due <= now]

    def step(self, ready):
        """Let one of them go, or let time pass. Only in a run with stalls does it pass while others wait."""
        if not ready or (self.timers and self._dice.random() < self._history.scenario.stalls):
            self._history.now = max(self.now(), min(timer.due for timer in self.timers))
            return
        [chosen] = self._dice.choices(ready, [candidate.speed for candidate in ready])
        if isinstance(chosen, Timer):
            self.timers.remove(chosen)
            chosen.callback()
        elif isinstance(chosen.behavior, Worker | BlockingJob) and chosen.mailbox[0][0] is not STOP:
            self._on_thread = chosen
            self._threads.submit(self._deliver_on_thread, chosen)
            self._baton.acquire()
        else:
            self._deliver(chosen)

    def kill(self):
        """End every actor where it stands."""
        for actor in self.actors:
            actor.alive = False
        for actor in self.actors:
            if actor.wake:
                actor.wake()
        self._threads.shutdown()

    def _deliver(self, actor):
        message, then = actor.mailbox.popleft()
        if message is STOP:
            self._history.note(f"{actor.name} stops")
            actor.alive = False
            self.actors.remove(actor)
            self._retired.append(actor)
            actor.behavior.stopped()
            return
        self._history.note(f"{actor.name} receives {type(message).__name__}")
        try:
            answer = actor.behavior.receive(message)
        except BaseException as error:
            self._history.crashes.append(f"{actor.name}: {traceback.format_exc()}")
            actor.behavior.crashed(answer := explain(error))
        if then:
            then(answer)

    def _deliver_on_thread(self, actor):
        try:
            self._deliver(actor)
        finally:
            self._hand_back()

    def _hand_back(self):
        self._on_thread = None
        self._baton.release()


def _held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock
