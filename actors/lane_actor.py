"""A lane is a child session that runs one agent loop and stops. It has no gate, and no means to spawn.

The root session starts and ends its lanes, and keeps their deadlines, with ``RunningLanes``.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from anvil.actors.context import CallContext
from anvil.actors.loop_driver import LoopDriver
from anvil.actors.messages import Begin, LaneEnded, LaneReported, StartLane, StopLane
from anvil.actors.system import ActorSystem, Address, Behavior
from anvil.core import events
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import explain
from anvil.core.records import LaneOpened
from anvil.core.results import failure
from anvil.core.values import Outcome, Value
from anvil.engine.compaction import Compaction
from anvil.engine.conversation import Conversation
from anvil.engine.prompt_run import PromptRun
from anvil.engine.usage import UsageMeter


class LaneSession(Behavior):
    """The actor of one lane. It is never given the tool that started it."""

    def __init__(self, me: Address, parent: CallContext, meter: UsageMeter, order: StartLane) -> None:
        run, delegation = order.run, order.run.delegation
        self._me, self._root, self._lane = me, parent.root, run.id
        self._watched = parent.services.watch_lanes
        tools = {name: tool for name, tool in delegation.config.tools.items() if name != order.card.tool}
        self._config = replace(delegation.config, tools=tools, opening=order.opening)
        self._transcript = delegation.transcript
        source = CancelSource(parent.token)  # It can stop itself, but only hear of the prompt's cancel.
        context = replace(parent, session=me, token=source.token, lane=run.id, scope=delegation.scope)
        conversation = Conversation(self._transcript, UsageMeter(meter, run.used), source.token)
        prompt_run = PromptRun(conversation, Compaction(), f"{run.name}.")
        self._driver = LoopDriver(context, source, prompt_run, self._emit, self._finished)

    def receive(self, message: object) -> None:
        match message:
            case Begin():
                self._driver.start(self._driver.run.lane(self._config))
            case StopLane(cause=cause):
                self._driver.stop(cause)
            case _:
                self._driver.receive(message)

    def crashed(self, cause: str) -> None:
        self._driver.stop(cause)

    def stopped(self) -> None:
        self._driver.close()

    def _emit(self, event: events.Event) -> None:
        is_warning = isinstance(event, events.Notice) and event.level != "info"
        if self._watched or is_warning or isinstance(event, events.CheckFinished):
            self._root.tell(LaneReported(self._lane, event))

    def _finished(self, result: events.Result) -> None:
        cause = self._cause_of_failure(result)
        outcome = Outcome(result.text)
        if cause is not None:
            progress = self._transcript.progress
            said = "\n\n".join(text for text in progress.said if text.strip()) if progress else ""
            so_far = f"\nIts text so far:\n{said}" if said else ""
            outcome = failure(f"The agent did not finish. {cause}{so_far}")
        outcome = replace(outcome, check=result.check)
        self._driver.close()  # Any later, it could close the connection under this lane's repair.
        self._root.tell(LaneEnded(self._lane, replace(result, error=cause), outcome))
        self._me.stop()

    def _cause_of_failure(self, result: events.Result) -> str | None:
        match result.stop_reason:
            case "end_turn" if result.check and result.check.status == "failed":
                return result.check.report
            case "end_turn":
                return None
            case "max_turn_requests":
                return result.error or f"It reached its turn limit (max_turns is {self._config.max_turns})."
            case "max_tokens":
                return result.error or "Its reply reached the model's limit of output tokens."
            case "refusal":
                return result.error or "Its model refused to go on."
            case "cancelled":
                return "It was cancelled."
            case "error":
                return result.error


class RunningLane(Value, frozen=True):
    session: Address
    worker: Address  # It holds the task call.
    agent: str
    deadline: Deadline


class RunningLanes:
    """Starts and ends the lanes of one root session, on its thread."""

    def __init__(self, emit: Callable[[events.Event, str | None], object]) -> None:
        self._emit = emit
        self._lanes: dict[str | None, RunningLane] = {}

    def get(self, lane: str | None) -> RunningLane | None:
        return self._lanes.get(lane)

    def start(self, order: StartLane, root: CallContext, meter: UsageMeter) -> None:
        services, lane, delegation = root.services, order.run.id, order.run.delegation
        try:
            session = services.actors.spawn(lambda me: LaneSession(me, root, meter, order))
        except RuntimeError as error:  # The process can have no more threads.
            order.worker.tell(LaneEnded(lane, events.Result("", "error"), failure(explain(error))))
            return
        late = StopLane(f"It timed out at its deadline of {delegation.timeout:g} s.")
        deadline = Deadline(services.actors, order.run.seconds_left, lambda: session.tell(late))
        self._lanes[lane] = RunningLane(session, order.worker, delegation.agent, deadline)
        facts = (order.card.id, delegation.agent, delegation.description, delegation.cwd)
        services.journal.write(lane, [LaneOpened(*facts)])
        self._emit(events.LaneStarted(*facts, order.run.attempt), lane)
        session.tell(Begin())
        deadline.resume()

    def end(self, ended: LaneEnded) -> None:
        running, result = self._lanes.pop(ended.lane), ended.result
        running.deadline.pause()
        self._emit(events.LaneFinished(result.stop_reason, result.error, result.usage), ended.lane)
        running.worker.tell(replace(ended, seconds_left=running.deadline.left))


class Deadline:
    """A timer that can be paused, and starts so. Without ``seconds`` it never expires."""

    def __init__(self, system: ActorSystem, seconds: float | None, expire: Callable[[], object]) -> None:
        self._system, self.left, self._expire = system, seconds, expire
        self._since = 0.0
        self._call_off: Callable[[], object] | None = None

    def resume(self) -> None:
        if self.left is not None and self._call_off is None:
            self._since = self._system.now()
            self._call_off = self._system.later(max(self.left, 0), self._expire)

    def pause(self) -> None:
        if self.left is not None and self._call_off is not None:
            self._call_off()
            self._call_off = None
            self.left -= self._system.now() - self._since
