"""A lane: a child session that runs one agent loop and stops. It has no gate, and no means to spawn."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from anvil.actors.context import CallContext, SessionServices
from anvil.actors.loop_driver import LoopDriver
from anvil.actors.messages import Begin, LaneEnded, LaneReported, StartLane, StopLane
from anvil.actors.system import Address, Behavior
from anvil.core import events
from anvil.core.cancel_token import CancelSource, CancelToken
from anvil.core.results import failure
from anvil.core.values import Outcome
from anvil.engine.compaction import Compaction
from anvil.engine.prompt_run import PromptRun
from anvil.engine.usage import UsageMeter


class LaneSession(Behavior):
    """The actor of one lane. It is never given the tool that started it."""

    def __init__(
        self,
        me: Address,
        root: Address,
        services: SessionServices,
        token: CancelToken,
        meter: UsageMeter,
        order: StartLane,
    ) -> None:
        self._me = me
        self._root = root
        lane, delegation = order.run.id, order.run.delegation
        self._lane = lane
        self._watched = services.watch_lanes
        tools = {name: tool for name, tool in delegation.config.tools.items() if name != order.card.tool}
        self._config = replace(delegation.config, tools=tools, opening=order.opening)
        self._transcript = delegation.transcript
        source = CancelSource(token)  # It can stop itself, but only hear of the prompt's cancel.
        context = CallContext(me, root, source.token, lane, delegation.scope, self._watched)
        own = UsageMeter(meter, order.run.used)
        run = PromptRun(self._transcript, Compaction(), own, source.token, f"{order.run.name}.")
        self._driver = LoopDriver(services, context, source, run, self._emit, self._finished)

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
        if cause is None:
            outcome = Outcome(result.text)
        else:
            progress = self._transcript.progress
            said = "\n\n".join(text for text in progress.said if text.strip()) if progress else ""
            outcome = failure(
                f"The agent did not finish. {cause}" + (f"\nIts text so far:\n{said}" if said else "")
            )
        outcome = msgspec.structs.replace(outcome, check=result.check)
        self._driver.close()  # Any later, it could close the connection under this lane's repair.
        self._root.tell(LaneEnded(self._lane, msgspec.structs.replace(result, error=cause), outcome))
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
