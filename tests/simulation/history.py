"""What the model, the tools, the journal and the user saw in one run. The rules read nothing else.

A moment is the number of a line in the log, so moments compare by ``<`` even when no time passed.
"""

import math
from dataclasses import dataclass, field

from anvil.permissions.policy import Scope

NEVER = math.inf
MUTATIONS = ("edit", "confined", "shell", "external")


@dataclass(eq=False)
class Work:
    """One use of a tool: a call's own, or the landing of its change."""

    call: "Call"
    tool: str
    entered: float = NEVER  # ``prepare`` was called.
    began: float = NEVER  # It started to act.
    ended: float = NEVER
    announced: float = NEVER  # The record of a landing was stored.
    runs: int = 0
    mode: str = ""  # The user's mode when it was ready for the gate.
    protected: bool = False
    question: "Question | None" = None

    @property
    def ran(self):
        return self.began < NEVER

    @property
    def abandoned(self):
        return max(self.began, self.call.conversation.cancelled) < self.call.answered < self.ended

    @property
    def over(self):
        """When the next call may take its place."""
        return self.ended if self.ran and not self.abandoned else min(self.ended, self.call.answered)


@dataclass(eq=False)
class Question:
    asked: float
    settled: float = NEVER
    option: str | None = None  # The first answer, and the user's mode when it was heard.
    mode: str = ""


@dataclass(eq=False)
class Check:
    began: float
    ended: float = NEVER
    passed: bool = False
    tree: tuple = ()  # The rest is for a check of the merge queue.
    step: "Step | None" = None
    is_abandoned: bool = False


class Call:
    def __init__(self, key, kind, conversation, attempts=1):
        self.key = key
        self.kind = kind  # A tool's name, or the permission mode of a task.
        self.conversation = conversation
        self.work = Work(self, kind)
        self.queued = False  # A change of its has joined the queue,
        self.merged = NEVER  # and has first come up.
        self.landings = []
        self.landing = None  # The latest of them.
        self.repairs = 0
        self.ends = []  # Each lane's last change, and the state in which its copy was given up.
        self.attempts = attempts
        self.lanes = {}  # By the number of the attempt.
        self.lane = None  # The latest, and in the end the one whose change is to land.
        self.winner = None
        self.card = None
        self.returned = None  # The text that its tool returned or raised.
        self.start_stored = NEVER
        self.results = []  # The outcomes given to the journal.
        self.answered = NEVER  # The first was given to it,
        self.acknowledged = NEVER  # and it called back,
        self.stored = False  # without an error.
        self.restored = []  # The outcomes found after a kill.
        self.events = []

    def __str__(self):
        return f"{self.key} ({self.kind}, in {self.conversation})"

    @property
    def safe(self):
        return self.kind == "read" or (self.kind in ("readOnly", "worktree") and not self.conversation.parent)


@dataclass(eq=False)
class Step:
    """The calls of one reply, in the model's order."""

    calls: list[Call]
    replied: float
    stored: bool = False

    @property
    def dispatched(self):
        return [call for call in self.calls if not call.safe] + [call for call in self.calls if call.safe]


@dataclass(eq=False)
class Conversation:
    """A prompt or, with a ``parent``, one run of a lane. A repair has an ``earlier`` one."""

    name: str
    parent: Call | None = None
    scope: Scope = Scope.FULL
    timeout: float = 0
    token_budget: int = 0
    requests: list = field(default_factory=list)  # Each with its moment, like the events.
    events: list = field(default_factory=list)
    said: list = field(default_factory=list)
    spent: int = 0
    exhausted: float = NEVER  # A reply took it to its token budget.
    last_word: float = NEVER  # The latest reply or failure was delivered.
    released: bool = False
    started: float = NEVER  # The session took the prompt, or announced the lane.
    cancel_heard: float = NEVER  # The root received the user's cancel of this very prompt or lane.
    signalled: float = NEVER  # A lane's token was.
    finished: float = NEVER
    ending: object = None  # Has a ``stop_reason`` and an ``error``.
    handed_back: list = field(default_factory=list)  # What ``Worktree.propose`` was given.
    killed: bool = False
    checks: list | None = None  # A lane's, if it is held to one.
    begun: float = NEVER  # Its attempt was,
    passed: float = NEVER  # and it ended without a failure.
    number: int = 1  # Of its attempt.
    earlier: "Conversation | None" = None

    def __str__(self):
        return self.name

    @property
    def prompt(self):
        return self.parent.conversation.prompt if self.parent else self

    @property
    def cancelled(self):
        return min(self.prompt.cancel_heard, self.signalled)


class History:
    def __init__(self, scenario, salt):
        self.salt = salt
        self.most_repairs = salt % 3
        self.landed = []  # The workspace.
        self.trials = []
        self.decisions = []  # Each is a moment, a call, the files as merged, and whether it got in.
        self.clashes = []
        self.scenario = scenario
        self.now = 0.0
        self.log = []
        self.prompts = []  # Those that the session took.
        self.lanes = []
        self.steps = []
        self.calls = {}  # By key.
        self.cards = {}
        self.mishaps = []  # When the journal failed, or a thread could not be had.
        self.kills = []
        self.crashes = []
        self.leftovers = set()
        self.reloads = []  # A session's entries as it ended, and as its records give them.
        self.usages = []  # Its usage, in the same two ways.

    def note(self, text):
        """Returns the moment."""
        self.log.append((self.now, text))
        return len(self.log) - 1

    def time(self, moment):
        return NEVER if moment == NEVER else self.log[moment][0]

    @property
    def conversations(self):
        return self.prompts + self.lanes

    @property
    def works(self):
        return [work for call in self.calls.values() for work in (call.work, *call.landings)]

    @property
    def mutations(self):
        """The work that changed the real workspace."""
        return [
            work
            for work in self.works
            if work.ran and work.tool in MUTATIONS and work.call.conversation.scope is not Scope.ISOLATED
        ]
