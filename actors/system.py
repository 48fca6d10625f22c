"""What an actor is, apart from the threads that run it, and the actor that does one slow job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from anvil.core.errors import explain
from anvil.engine.conversation import BlockingJobDone, Offload


class Address(Protocol):
    """An actor's mailbox. No method blocks, and none minds that the actor has stopped."""

    def tell(self, message: object) -> None: ...

    def stop(self) -> None:
        """Stop after the messages already sent."""

    def abandon(self) -> None:
        """Stop whenever it can, and let nobody wait for that."""


class Behavior:
    """The logic of an actor, as a plain object."""

    def receive(self, message: object) -> object:
        raise NotImplementedError

    def crashed(self, cause: str) -> None:
        """``receive`` raised. The actor lives on."""

    def stopped(self) -> None:
        """It will receive nothing more."""


class ActorSystem(Protocol):
    """Runs actors: on threads in the product, and in a seeded order in the simulation."""

    def spawn(self, make: Callable[[Address], Behavior]) -> Address: ...

    def now(self) -> float: ...

    def later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], object]:
        """Call back after a delay. Returns a function that calls it off."""


class BlockingJob(Behavior):
    """Runs one ``Offload``, and tells its owner what came of it."""

    def __init__(self, owner: Address) -> None:
        self._owner = owner

    def start(self, system: ActorSystem, work: Offload) -> None:
        job = system.spawn(lambda _: self)
        job.tell(work)
        job.stop()

    def receive(self, message: object) -> None:
        assert isinstance(message, Offload)
        try:
            done = BlockingJobDone(message, message.work())
        except BaseException as error:
            done = BlockingJobDone(message, error=explain(error))
        self._owner.tell(done)
