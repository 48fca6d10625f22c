"""What the actors of one session share, and what tells one conversation's calls from another's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from typing import Any, Protocol

import msgspec

from anvil.actors.messages import Report, Traced
from anvil.actors.system import ActorSystem, Address
from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.events import Event, Notice
from anvil.core.records import Record
from anvil.core.redaction import NO_KEYS, Redactor
from anvil.core.tool import Access, Intent
from anvil.core.values import Value
from anvil.permissions.policy import Permissions, Scope

CALLERS_LOOP: ContextVar[Any] = ContextVar("anvil_callers_loop", default=None)  # Set under ``arun``.


class Caller:
    """Holds the context variables of whoever started the running prompt. Each call runs in a copy of them."""

    def __init__(self) -> None:
        self.context = Context()


class Journal(Protocol):
    """Where a session's records are kept."""

    def write(
        self, lane: str | None, records: Sequence[Record], then: Callable[[str | None], object] | None = None
    ) -> None:
        """Append without blocking. Once the records would survive a kill, call ``then(None)``.

        If they could not be stored, call it with the cause. Writes, and their callbacks, keep their order.
        """


class Snapshots(Protocol):
    """Keeps what calls change in the workspace, so that their prompt can be undone."""

    def around(
        self,
        card_id: str,
        access: Access,
        intent: Intent,
        token: CancelToken,
        tell: Callable[[Notice], object],
    ) -> AbstractContextManager[Callable[[], None]]:
        """Watch the workspace while one call runs. This may block, and only a cancel makes it raise.

        Call the function that it gives once the call itself has succeeded, before any hook runs.
        """


class SessionServices(Value, frozen=True):
    """What a root session shares with its lanes, dispatchers and workers."""

    session_id: str
    actors: ActorSystem
    journal: Journal
    trace: Callable[[str | None, Traced], object]  # It takes the lane too, which is None for the root.
    permissions: Permissions
    unpaused: Flag
    max_parallel: int
    watch_lanes: bool = False  # Whether what happens inside a lane is reported.
    lane_text: bool = True  # Whether that includes its text and thoughts.
    snapshots: Snapshots | None = None
    live_text: bool = True  # Whether the root's text is reported as it arrives, or only once it is whole.
    before_change: Callable[[], object] | None = None  # Called before each call that mutates. It is quick.
    before_own_change: Callable[[], object] = lambda: None  # The same, but not for a copy or a landing.
    redact: Redactor = NO_KEYS
    caller: Caller = msgspec.field(default_factory=Caller)
    screens_prompts: Callable[[], bool] = lambda: False  # Whether a hook may refuse a prompt. It is quick.


class CallContext(Value, frozen=True):
    """The conversation that a call belongs to: the root's or a lane's."""

    services: SessionServices
    session: Address
    root: Address  # It holds the gate.
    token: CancelToken
    lane: str | None = None
    scope: Scope = Scope.FULL

    def report(self, event: Event) -> None:
        """Have an event of a call shown. A lane that nobody watches is not woken for that."""
        if self.lane is None or self.services.watch_lanes:
            self.session.tell(Report(event))

    def trace(self, fact: Traced) -> None:
        self.services.trace(self.lane, fact)

    def ms_since(self, moment: float) -> float:
        return in_ms(self.services.actors.now() - moment)


def in_ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
