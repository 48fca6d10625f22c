"""A ``task`` call on its worker: it takes each lane through the table in ``engine/lane_life.py``.

``start`` runs the lane or its attempts, in the step's batch. If that leaves a change, the dispatcher later
has ``settle`` land it, once the changes before it are settled.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from anvil.actors.call_path import CallPath, Work
from anvil.actors.context import in_ms
from anvil.actors.messages import (
    Cancel,
    LandingTimed,
    LaneEnded,
    LaneRun,
    RaceEnded,
    Release,
    RunTrials,
    StartLane,
    TrialEnded,
)
from anvil.actors.system import Address
from anvil.core.errors import ToolError, explain
from anvil.core.records import (
    ChangeKept,
    ChangeLanded,
    ChangeProposed,
    ChangeReturned,
    Checked,
    LandingBegan,
    Resumed,
)
from anvil.core.results import clip, failure, settled, storable
from anvil.core.tool import MAX_RESULT_BYTES, Access
from anvil.core.values import CheckResult, Outcome, Text, UserMessage
from anvil.engine.delegation import Attempts, Clash, Delegation, Proposal, Worktree
from anvil.engine.lane_life import SETTLED, LaneLife, Move, Race, State
from anvil.engine.step import labelled


class TaskCall:
    """The lanes of one call, whose card stays in progress until their change is settled."""

    def __init__(self, path: CallPath, dispatcher: Address) -> None:
        self._path, self._dispatcher = path, dispatcher
        self._card, self._context, self._services = path.call.card, path.context, path.services

    def start(self, handoff: Delegation | Attempts) -> Work[Outcome | LaneRun]:
        """Run the lane or its attempts. Returns the call's result, or the lane whose change now waits."""
        if isinstance(handoff, Attempts):
            return (yield from self._race(handoff))
        lane = self._begin(handoff)
        outcome = self._ended(lane, (yield))
        self._path.denied = lane.denied
        return lane if lane.life.state is State.QUEUED else self._close(lane, outcome)

    def settle(self, lane: LaneRun, behind: Sequence[Worktree]) -> Work[Outcome]:
        """Land a queued change, have its lane repair it, or keep it."""
        self._path.denied = lane.denied
        outcome = yield from self._path.contain(self._advance(lane, behind))
        if lane.life.state not in SETTLED:
            lane.life.move(Move.FAIL)
            if self._context.token.cancelled:
                outcome = failure("It was cancelled before its change could land.")
        if lane.life.state is not State.LANDED:  # What was tried on top of it is now of no use.
            self._dispatcher.tell(RunTrials(self._path.me, ()))
        return self._close(lane, outcome)

    def _advance(self, lane: LaneRun, behind: Sequence[Worktree]) -> Work[Outcome]:
        life, worktree, token = lane.life, lane.delegation.worktree, self._context.token
        assert worktree is not None
        while True:
            token.raise_if_cancelled()
            life.move(Move.COME_UP)
            result: Outcome | Clash | None = yield from self._check(worktree, behind)
            if result is None:
                life.move(Move.PASS)
                result = yield from self._land(worktree)
            if isinstance(result, Outcome):
                life.move(Move.APPLY)
                return result
            if result is None:
                outcome = failure("Its files kept changing while it was being checked.")
                life.move(Move.GO_STALE)
            elif life.move(Move.CLASH if _has_time(lane) else Move.FAIL) is State.RETURNED:
                outcome = yield from self._repair(lane, worktree, result)
            else:
                outcome = Outcome(result.cause, failed=True, check=result.check)
            if life.state in SETTLED:
                return outcome

    def _check(self, worktree: Worktree, behind: Sequence[Worktree]) -> Work[Clash | None]:
        """Merge and check a change. This precedes the gate, so that nobody is asked about one that fails."""
        trials = worktree.merge(behind)
        self._dispatcher.tell(RunTrials(self._path.me, () if isinstance(trials, Clash) else trials))
        if isinstance(trials, Clash):
            return trials
        if not trials:
            return None
        ended: TrialEnded = yield
        self._context.token.raise_if_cancelled()
        if isinstance(ended.verdict, str):
            raise ToolError(ended.verdict)
        self._note_check(ended.verdict, ended.seconds)
        return worktree.failed(ended.verdict) if ended.verdict.status == "failed" else None

    def _land(self, worktree: Worktree) -> Work[Outcome | Clash | None]:
        path, now = self._path, self._services.actors.now
        if (landing := worktree.landing()) is None:
            return None
        asked, status = now(), "failed"
        try:
            edit = replace(path.call, card=labelled(self._card, landing.label), access=Access.EDIT)
            yield from path.authorize(edit, landing.intent)
            yield from path.record_first(LandingBegan(self._card.id, landing.commit, landing.is_watched))
            path.started = began = now()
            result = worktree.land(lambda check: self._note_check(check, now() - began))
            status = "landed" if isinstance(result, Outcome) else "clashed"
        finally:
            self._context.trace(LandingTimed(self._card.id, status, self._context.ms_since(asked)))
            self._context.root.tell(Release(self._card.id))
        if isinstance(result, Outcome):
            path.record(ChangeLanded(self._card.id))
        return result

    def _repair(self, lane: LaneRun, worktree: Worktree, clash: Clash) -> Work[Outcome]:
        self._context.token.raise_if_cancelled()
        self._dispatcher.tell(RunTrials(self._path.me, ()))
        message = UserMessage((Text(storable(worktree.send_back(clash))),), steers=True)
        self._path.record(ChangeReturned(self._card.id, lane.life.repairs, storable(clash.summary)))
        lane.life.move(Move.GO_ON)
        self._context.session.tell(StartLane(self._path.me, self._card, lane, [Resumed(), message]))
        outcome = self._ended(lane, (yield))
        self._path.denied = lane.denied
        return outcome

    def _race(self, attempts: Attempts) -> Work[Outcome | LaneRun]:
        """Run the attempts. Whatever goes wrong with one, the call lasts until every lane has ended."""
        race = Race(attempts.count, min(self._path.call.lanes, self._services.max_parallel))
        lanes: dict[int, LaneRun] = {}
        outcomes: dict[int, Outcome] = {}

        def note_end(number: int, outcome: Outcome) -> None:
            outcomes[number] = outcome
            for beaten in race.record(number, passed=not outcome.failed):
                self._context.root.tell(Cancel(lanes[beaten].id))

        while True:
            while not self._context.token.cancelled and (number := race.take()):
                try:
                    made = attempts.begin()
                except BaseException as error:
                    note_end(number, failure(explain(error)))
                else:
                    about = f"{made.description} (attempt {number} of {attempts.count})"
                    lanes[number] = self._begin(replace(made, description=about), number)
            if not race.running:
                break
            ended: LaneEnded = yield
            number = next(number for number, lane in lanes.items() if lane.id == ended.lane)
            note_end(number, self._ended(lanes[number], ended))
        counted = (lane for number, lane in lanes.items() if number <= (race.winner or attempts.count))
        self._path.denied = tuple(call for lane in counted for call in lane.denied)
        self._context.trace(RaceEnded(self._card.id, race.winner))
        if race.winner is None:
            outcomes |= {number: self._close(lane, outcomes[number]) for number, lane in lanes.items()}
            return _none_passed(outcomes, attempts.count)
        winner = lanes.pop(race.winner)
        for number, lane in lanes.items():
            lane.life.move(Move.LOSE)
            self._close(lane, outcomes[number])
        self._record_proposal(winner)  # The last proposal of a call is the one that counts.
        said = f"\n[Attempt {race.winner} of {attempts.count} was the first to pass its check.]"
        winner.denied = self._path.denied
        winner.note = lambda outcome: said if attempts.notes or outcome.failed else ""
        return winner if winner.life.state is State.QUEUED else self._close(winner, outcomes[race.winner])

    def _begin(self, delegation: Delegation, attempt: int | None = None) -> LaneRun:
        name = delegation.name or (f"{self._card.id}-{attempt}" if attempt else self._card.id)
        life = LaneLife(delegation.most_repairs)
        lane = LaneRun(f"{self._services.session_id}.{name}", name, delegation, life, attempt)
        lane.seconds_left = delegation.timeout or None
        self._context.session.tell(StartLane(self._path.me, self._card, lane, delegation.config.opening))
        return lane

    def _ended(self, lane: LaneRun, ended: LaneEnded) -> Outcome:
        """Take the change of a lane that has ended into the store, and make the move that follows."""
        lane.denied, lane.used = ended.result.denied, ended.result.usage
        lane.seconds_left = ended.seconds_left
        worktree = lane.delegation.worktree
        lane.proposal = proposal = worktree.propose(ended.outcome) if worktree else Proposal(ended.outcome)
        self._record_proposal(lane)
        with_change = Move.FAIL if proposal.outcome.failed else Move.PROPOSE
        lane.life.move(with_change if proposal.change else Move.LEAVE_NOTHING)
        return proposal.outcome

    def _record_proposal(self, lane: LaneRun) -> None:
        if (proposal := lane.proposal) and proposal.change:
            card_id, answer = self._card.id, settled(proposal.outcome).text
            self._path.record(ChangeProposed(card_id, lane.id, proposal.commit, proposal.change, answer))

    def _note_check(self, check: CheckResult, seconds: float) -> None:
        self._path.record(Checked(check, self._card.id, in_ms(seconds)))

    def _close(self, lane: LaneRun, outcome: Outcome) -> Outcome:
        if lane.life.state is State.KEPT:
            self._path.record(ChangeKept(self._card.id))
        if worktree := lane.delegation.worktree:
            outcome = worktree.close(lane.life.state, outcome)
        number = f"\n[This is lane {self._card.lane_number}.]" if lane.delegation.is_numbered else ""
        return replace(outcome, text=outcome.text + lane.note(outcome) + number)


def _has_time(lane: LaneRun) -> bool:
    return lane.seconds_left is None or lane.seconds_left > 0


def _none_passed(outcomes: Mapping[int, Outcome], count: int) -> Outcome:
    ordered = sorted(outcomes.items())
    told = [f"Attempt {n}: {clip(each.text, MAX_RESULT_BYTES // (count + 1))}" for n, each in ordered]
    checks = (each.check for _, each in ordered if each.check and each.check.status == "failed")
    changes = (each.change for _, each in ordered if each.change)
    text = "\n\n".join([f"None of the {count} attempts passed.", *told])
    return Outcome(text, failed=True, check=next(checks, None), change=next(changes, None))
