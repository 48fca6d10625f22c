"""Reads a trace's records, as far as a timeline needs them, and folds them into charts in one pass.

No line can stop the reader, and a beginning or an end may be missing, as after a kill.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from anvil.core.values import Usage
from anvil.timeline.chart import Chart, Kind, Row, Span, tokens

UNFINISHED = "It has no end in the trace: it was killed, or is still running."

# Any such time, less any such duration, is still a date.
Timestamp = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Record(msgspec.Struct, frozen=True):
    timestamp: Timestamp
    session_id: str
    lane: str | None


class PromptStart(_Record, frozen=True, tag="prompt_start"):
    pass


class LaneStart(_Record, frozen=True, tag="lane_start"):
    call_id: str = ""
    agent: str = "lane"
    description: str = ""
    attempt: int | None = None


class End(_Record, frozen=True):
    stop: str = "end_turn"
    error: str | None = None


class PromptEnd(End, frozen=True, tag="prompt_end"):
    pass


class LaneEnd(End, frozen=True, tag="lane_end"):
    pass


class Request(_Record, frozen=True, tag="llm_request"):
    model: str = "model"
    purpose: str = "turn"


class Retry(_Record, frozen=True, tag="llm_retry"):
    delay_ms: Milliseconds = 0
    error: str = ""


class Response(_Record, frozen=True, tag="llm_response"):
    calls: int = 0
    usage: Usage = Usage()


class Failure(_Record, frozen=True, tag="llm_error"):
    error: str = ""


class ToolTiming(_Record, frozen=True, tag="tool_timing"):
    call_id: str = ""
    tool: str = "tool"
    title: str = ""
    failed: bool = False
    queued_ms: Milliseconds = 0
    duration_ms: Milliseconds = 0


class Step(_Record, frozen=True, tag="step"):
    pass


class Check(_Record, frozen=True, tag="check"):
    call_id: str | None = None  # Set for one in the merge queue.
    command: str = ""
    status: str = "passed"
    duration_ms: Milliseconds = 0


class Returned(_Record, frozen=True, tag="returned"):
    call_id: str = ""
    reason: str = ""


class Attempts(_Record, frozen=True, tag="attempts"):
    call_id: str = ""
    winner: int | None = None


_Boundary = PromptStart | PromptEnd | LaneStart | LaneEnd | Step
Record = _Boundary | Request | Retry | Response | Failure | ToolTiming | Check | Returned | Attempts


class Reader:
    """Yields the records among some lines, and counts the lines that it could not use whole."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.skipped = 0
        self._lines = lines
        self._decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)

    def __iter__(self) -> Iterator[Record]:
        for line in filter(str.strip, self._lines):
            if (record := self._decode(line)) is None:
                self.skipped += 1
                # A torn line has no end, so the next writer's first record follows on that same line.
                record = self._decode(line[line.rfind('{"type":') :])
            if record is not None:
                yield record

    def _decode(self, text: str) -> Record | None:
        try:
            return self._decoder.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None


def fold(records: Iterable[Record]) -> list[Chart]:
    prompts: list[_Prompt] = []
    latest: dict[str, _Prompt] = {}
    for record in records:
        prompt = latest.get(record.session_id)
        if prompt is None or prompt.root.ended or isinstance(record, PromptStart):
            prompts.append(prompt := _Prompt(record.session_id, record.timestamp))
            latest[record.session_id] = prompt
        prompt.add(record)
    return [prompt.chart() for prompt in prompts]


class _Prompt:
    def __init__(self, session: str, start: float) -> None:
        self.root = _Conversation(Row("root", "", start, start))
        self._session = session
        self._all: dict[str | None, _Conversation] = {None: self.root}
        self._delegated: set[str] = set()  # The calls that a lane's row stands for.
        self._lanes: dict[str, dict[int, Row]] = {}  # Of each call, by the number of the attempt.
        self._running: set[str | None] = set()
        self._batch: Span | None = None  # The root's wait for the lanes that are running.

    def add(self, record: Record) -> None:
        now = record.timestamp
        self.root.row.end = max(self.root.row.end, now)
        if self._batch and self._running:
            self._batch.end = now
        match record:
            case Returned():
                for row in self._lanes.get(record.call_id, {}).values():
                    row.spans.append(Span("retry", row.end, now, "returned", record.reason))
            case LaneStart(lane=str(lane)) if lane in self._all:  # It goes on, for a repair or resumed.
                self._all[lane].ended = False
                self._lanes.setdefault(record.call_id, {1: self._all[lane].row})
                self._wait_for(lane, now)
            case LaneStart(lane=str(lane)):
                self._open(lane, record)
            case ToolTiming(lane=None, call_id=call) if call in self._delegated:
                self._delegated.remove(call)  # A second timing is a worktree lane's change being applied.
            case Attempts(call_id=call, winner=int(winner)):
                self._crown(self._lanes.get(call, {}), winner)
            case Check(call_id=str(call)):
                lanes = self._lanes.get(call, {}).values()
                self.root.checked(record, "merge", next((f"{row.description}: " for row in lanes), ""))
            case _:
                if record.lane not in self._all:
                    self._all[record.lane] = _Conversation(Row("lane", record.lane or "", now, now))
                self._all[record.lane].add(record)
                if isinstance(record, End):
                    self._running.discard(record.lane)

    def chart(self) -> Chart:
        for conversation in self._all.values():
            conversation.close(self.root.row.end)
        return Chart(self._session, [conversation.row for conversation in self._all.values()])

    def _open(self, lane: str, record: LaneStart) -> None:
        now = record.timestamp
        name = record.agent if record.attempt is None else f"{record.agent} #{record.attempt}"
        self._all[lane] = opened = _Conversation(Row(name, record.description, now, now))
        self._lanes.setdefault(record.call_id, {})[record.attempt or 1] = opened.row
        if self.root.step_start is not None:
            opened.draw("queued", self.root.step_start, now)
        self._delegated.add(record.call_id)
        self._wait_for(lane, now)

    def _wait_for(self, lane: str, now: float) -> None:
        if not self._running:
            self._batch = self.root.draw("lanes", now, now, "lanes")
        self._running.add(lane)

    def _crown(self, attempts: dict[int, Row], winner: int) -> None:
        for number, row in list(attempts.items()):
            if number == winner:
                row.name += " won"
            else:
                del attempts[number]
            if number > winner:  # Being cancelled for the winner's sake is no problem.
                row.problem = None


class _Conversation:
    """The root or a lane. It is either asking its model or running a step."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.ended = False
        self.step_start: float | None = None
        self._request: Request | None = None  # The one that is not yet answered.
        self._queue: Span | None = None

    def draw(self, kind: Kind, start: float, end: float, name: str = "", detail: str = "") -> Span:
        self.row.spans.append(span := Span(kind, start, end, name, detail))
        return span

    def add(self, record: Record) -> None:
        now = record.timestamp
        match record:
            case Request():
                self.step_start = self._queue = None
                self._request = record
            case Retry(error=error, delay_ms=delay):
                request = self._request
                self._answered("failed", now, error)
                wait = self.draw("retry", now, now + delay / 1000, "", error)
                self._request = request and msgspec.structs.replace(request, timestamp=wait.end)
            case Response(usage=usage, calls=calls):
                self._answered("model", now, tokens(usage))
                self.row.usage += usage
                self.step_start = now if calls else None
            case Failure(error=error):
                self._answered("failed", now, error)
            case ToolTiming():
                self._called(record)
            case Check():
                self.checked(record, "check")
            case Step():
                self.step_start = self._queue = None
            case End(stop=stop, error=error):
                self.step_start = None
                self.ended, self.row.end = True, now
                self.row.problem = error or (None if stop == "end_turn" else f"It stopped: {stop}.")

    def checked(self, check: Check, name: str, about: str = "") -> None:
        kind: Kind = "check" if check.status == "passed" else "failed"
        start = check.timestamp - check.duration_ms / 1000
        self.draw(kind, start, check.timestamp, name, f"{about}{check.command}: {check.status}")

    def close(self, last_record: float) -> None:
        if not self.ended:
            self.row.end, self.row.problem = last_record, UNFINISHED
        now = self.row.end
        self._answered("unfinished", now, "no answer")
        # A call is traced when it ends, so those still running have no record.
        if self.step_start is not None:
            self.draw("unfinished", self.step_start, now, "", "a step")
        for span in self.row.spans:  # A wait to retry may have been cut short, or the clock set back.
            span.end = min(span.end, now)
            span.start = min(span.start, span.end)

    def _answered(self, kind: Kind, now: float, outcome: str) -> None:
        if request := self._request:
            name = "" if request.purpose == "turn" else request.purpose
            self.draw(kind, request.timestamp, now, name, f"{request.model}: {outcome}")
        self._request = None

    def _called(self, call: ToolTiming) -> None:
        start = call.timestamp - call.duration_ms / 1000
        self.draw("failed" if call.failed else "tool", start, call.timestamp, call.tool, call.title)
        # One span stands for all that a step's calls waited, or a hundred calls would take a hundred tracks.
        self._queue = self._queue or self.draw("queued", start - call.queued_ms / 1000, start)
        self._queue.end = max(self._queue.end, start)
