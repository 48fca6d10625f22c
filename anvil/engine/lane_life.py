"""The life of a lane, as one table. Pure: no threads, no clock and no files.

A lane is a conversation plus, if it writes in a private copy, a change. This table says where that change is
at each moment:

RUNNING    The lane works, and its change is in its copy.
QUEUED     The change is a commit in the store, and waits for those before it in dispatch order.
CHECKING   It is merged with the workspace as that is now, and the check runs on the result.
LANDING    It goes to the gate and then into the workspace. Without a sandbox, the check runs there.
RETURNED   It conflicts or fails as merged, so its lane gets it back on top of all that has landed.
LANDED     It is in the workspace.
KEPT       It is in the store and in a patch, and nothing of it is in the workspace.
ENDED      The lane left no change.
DROPPED    The lane was one of several attempts, and another won.

A lane that has LANDED, been KEPT or ENDED can be resumed. It then runs again with its conversation.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping


class State(enum.Enum):
    RUNNING = enum.auto()
    QUEUED = enum.auto()
    CHECKING = enum.auto()
    LANDING = enum.auto()
    RETURNED = enum.auto()
    LANDED = enum.auto()
    KEPT = enum.auto()
    ENDED = enum.auto()
    DROPPED = enum.auto()


class Move(enum.Enum):
    """What can happen to a lane."""

    LEAVE_NOTHING = enum.auto()  # It ends, well or badly, with no change.
    PROPOSE = enum.auto()  # It ends well, with a change.
    FAIL = enum.auto()  # It fails, is cancelled or is refused, or its repair changes nothing.
    LOSE = enum.auto()  # An earlier attempt has passed.
    COME_UP = enum.auto()  # All the changes before its own are settled.
    PASS = enum.auto()
    CLASH = enum.auto()  # It conflicts or fails as merged, and has a repair left.
    GO_STALE = enum.auto()  # Someone has saved one of its files since it was merged.
    APPLY = enum.auto()
    GO_ON = enum.auto()  # It is sent back, or resumed.


TRANSITIONS: Mapping[State, Mapping[Move, State]] = {
    State.RUNNING: {Move.LEAVE_NOTHING: State.ENDED, Move.PROPOSE: State.QUEUED, Move.FAIL: State.KEPT},
    State.QUEUED: {Move.COME_UP: State.CHECKING, Move.LOSE: State.DROPPED, Move.FAIL: State.KEPT},
    State.CHECKING: {Move.PASS: State.LANDING, Move.CLASH: State.RETURNED, Move.FAIL: State.KEPT},
    State.LANDING: {
        Move.APPLY: State.LANDED,
        Move.GO_STALE: State.QUEUED,
        Move.CLASH: State.RETURNED,
        Move.FAIL: State.KEPT,
    },
    State.RETURNED: {Move.GO_ON: State.RUNNING, Move.FAIL: State.KEPT},
    State.LANDED: {Move.GO_ON: State.RUNNING},
    State.KEPT: {Move.GO_ON: State.RUNNING, Move.LOSE: State.DROPPED},
    State.ENDED: {Move.GO_ON: State.RUNNING, Move.LOSE: State.DROPPED},
    State.DROPPED: {},
}
SETTLED = frozenset({State.LANDED, State.KEPT, State.ENDED, State.DROPPED})
MOST_STALE = 3


class LaneLife:
    """The state of one lane within one ``task`` call, which may be returned ``most_repairs`` times."""

    def __init__(self, most_repairs: int, state: State = State.RUNNING) -> None:
        self.state = state
        self.repairs = 0
        self._left = {Move.CLASH: most_repairs, Move.GO_STALE: MOST_STALE}

    def move(self, move: Move) -> State:
        """Make a move. One that has been made as often as it may counts as ``FAIL``."""
        if move in self._left:
            self._left[move] -= 1
            move = Move.FAIL if self._left[move] < 0 else move
        self.repairs += move is Move.CLASH
        self.state = TRANSITIONS[self.state][move]
        return self.state


class Race:
    """Decides which attempts at one task may start, and which wins.

    The attempts are numbered from 1, and at most ``width`` of them run at once. The winner is the first in
    order that passes, so it does not depend on which finishes first.
    """

    def __init__(self, count: int, width: int) -> None:
        self.winner: int | None = None  # Until the race is over, an earlier attempt can take its place.
        self.running: set[int] = set()
        self._count = count
        self._width = width
        self._started = 0

    def take(self) -> int | None:
        """Return an attempt that may start now, which then counts as running."""
        if self.winner or self._started == self._count or len(self.running) == self._width:
            return None
        self._started += 1
        self.running.add(self._started)
        return self._started

    def record(self, attempt: int, *, passed: bool) -> list[int]:
        """Note the end of an attempt. Returns the running attempts that can no longer win."""
        self.running.remove(attempt)
        if not passed or (self.winner and self.winner < attempt):
            return []
        self.winner = attempt
        return sorted(later for later in self.running if later > attempt)
