"""The records of a journal: what happened, in order.

Their tags and field names are the stored format, as are those of the values that they hold. A new field with
a default is safe. Any other change to a released format needs a migration.
"""

from __future__ import annotations

from typing import Any, Literal

from anvil.core.values import (
    Card,
    ChangeReport,
    CheckResult,
    ModelReply,
    Outcome,
    Purpose,
    SkillActivated,
    StopReason,
    StructuredOutput,
    Usage,
    UserMessage,
    Value,
)


class OutputSchema(Value, frozen=True, tag="schema"):
    """The JSON Schema that the answer to the latest request must fit."""

    name: str
    schema: dict[str, Any]


class Resumed(Value, frozen=True, tag="resumed"):
    """An interrupted prompt goes on."""


class ModelRequested(Value, frozen=True, tag="request"):
    """One request to a model is over, however it ended. ``usage`` covers all of its tries.

    Format 1 kept no model, so a migrated prompt has one such record for all its requests, with none.
    """

    model: str | None
    usage: Usage = Usage()
    purpose: Purpose = "turn"
    duration_ms: float = 0


class PermissionAnswered(Value, frozen=True, tag="answered"):
    """The user answered the gate's question about a call."""

    card_id: str
    option: str


class Replied(Value, frozen=True, tag="replied"):
    """A model replied. ``cards`` are in dispatch order, and ``order`` has their places in the reply."""

    reply: ModelReply
    cards: tuple[Card, ...] = ()
    order: tuple[int, ...] = ()


class CalledFirst(Value, frozen=True, tag="called_first"):
    """A call that a command file makes before its prompt begins. The model sees only the prompt's text."""

    card: Card
    arguments: dict[str, Any]


class CallBegan(Value, frozen=True, tag="began"):
    """A call starts. It ``mutates`` if it can change the workspace, and is ``watched`` if undo saw it."""

    card_id: str
    mutates: bool = False
    watched: bool = False


class ReviewBegan(Value, frozen=True, tag="review_began"):
    """A check, a Stop hook or a landing is watched as a call is. The id only names its snapshot."""

    card_id: str


class SnapshotEnded(Value, frozen=True, tag="snapshot"):
    """How many paths a watched call changed, or why that is not known. With any, it has a snapshot."""

    card_id: str
    changes: int = 0
    failure: str | None = None
    vanished: tuple[str, ...] = ()  # Ignored paths, of which a snapshot has no copy.


class Undone(Value, frozen=True, tag="undone"):
    """The latest prompt that still stood was taken back, with all the records from its request to here."""

    files: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()


class Redone(Value, frozen=True, tag="redone"):
    """The latest undo was taken back, so the records that it took back stand again."""

    files: tuple[str, ...] = ()


class Checked(Value, frozen=True, tag="checked"):
    """A check ran at the end of a prompt or a lane or, with ``card_id``, on that call's change as merged."""

    check: CheckResult
    card_id: str | None = None
    duration_ms: float = 0


class ChangeProposed(Value, frozen=True, tag="proposed"):
    """The lane ``lane`` has ended with this ``answer``, and its change is ``commit`` in the store."""

    card_id: str
    lane: str
    commit: str
    change: ChangeReport
    answer: str


class ChangeReturned(Value, frozen=True, tag="returned"):
    """A change conflicted or failed as merged, and goes back to its lane for the ``repair``-th time."""

    card_id: str
    repair: int
    reason: str


class LandingBegan(Value, frozen=True, tag="landing"):
    """The merged change ``commit`` is about to be written into the workspace."""

    card_id: str
    commit: str
    watched: bool = True


class ChangeLanded(Value, frozen=True, tag="landed"):
    card_id: str


class ChangeKept(Value, frozen=True, tag="kept"):
    card_id: str


class Stopped(Value, frozen=True, tag="stopped"):
    """The provider stopped this conversation for review, so no part of it is ever sent again."""

    cause: str


class CallEnded(Value, frozen=True, tag="ended"):
    card_id: str
    outcome: Outcome


class Summarized(Value, frozen=True, tag="summarized"):
    """A summary replaces all but the last ``keep`` entries and, if ``keep_request``, the latest request.

    ``carried`` follows its ``text``: the skills and the plan that are in force, word for word.
    """

    text: str
    keep: int
    keep_request: bool
    carried: str = ""


class Shortened(Value, frozen=True, tag="shortened"):
    """The results so far did not fit the context window, so the model is sent ``limit`` bytes of each."""

    limit: int


class ImagesDropped(Value, frozen=True, tag="images_dropped"):
    """The model refused a request for its images, so it is no longer sent those that were to blame.

    ``places`` count the conversation's images from 0. Without any, all of them are dropped.
    """

    places: tuple[int, ...] = ()
    were_too_many: bool = False


class Withheld(Value, frozen=True, tag="withheld"):
    """The provider refused a part of the history, so it is no longer sent it.

    That is what followed the ``latest`` reply of this prompt, or the ``leftovers`` that ended the one before.
    """

    part: Literal["latest", "leftovers"]


class Briefing(Value, frozen=True):
    """What a model is told of the instruction files, the agents and the skills."""

    instructions: str = ""
    agents: str = ""
    skills: str = ""


class Environment(Value, frozen=True, tag="environment"):
    """What the system prompt says of where the model is, and the day on which that was taken."""

    date: str
    text: str
    # Those in the system prompt and the tools, whatever has changed since.
    briefing: Briefing | None = None
    mode: str = ""


class LaneOpened(Value, frozen=True, tag="lane_opened"):
    """A lane starts, or goes on for a repair or for a call that resumes it."""

    card_id: str
    agent: str
    description: str
    cwd: str


class PromptEnded(Value, frozen=True, tag="prompt_ended"):
    """The last record of a prompt or a lane. The usage of a prompt includes its lanes."""

    stop_reason: StopReason
    usage: Usage = Usage()
    error: str | None = None
    structured_output: StructuredOutput | None = None
    check: CheckResult | None = None


Record = (
    UserMessage
    | OutputSchema
    | SkillActivated
    | Resumed
    | ModelRequested
    | Replied
    | PermissionAnswered
    | CalledFirst
    | CallBegan
    | ReviewBegan
    | SnapshotEnded
    | Undone
    | Redone
    | Checked
    | ChangeProposed
    | ChangeReturned
    | LandingBegan
    | ChangeLanded
    | ChangeKept
    | Stopped
    | CallEnded
    | Summarized
    | Shortened
    | ImagesDropped
    | Withheld
    | Environment
    | LaneOpened
    | PromptEnded
)


class StoredRecord(Value, frozen=True):
    """A record in its journal. ``position`` counts a session's records from 1, lanes included.

    ``time`` is in seconds since 1970, and None for a record from format 1. ``lane`` is None for the root.
    """

    position: int
    time: float | None
    lane: str | None
    record: Record
