"""The records of a trace, as far as a timeline needs them, and a reader that no line can stop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from anvil.core.values import Usage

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


Record = (
    PromptStart
    | PromptEnd
    | LaneStart
    | LaneEnd
    | Request
    | Retry
    | Response
    | Failure
    | ToolTiming
    | Step
    | Check
    | Returned
    | Attempts
)


class Reader:
    """Yields the records among some lines, and counts the lines that it could not use whole."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.skipped = 0
        self._lines = lines
        self._decoder = msgspec.json.Decoder(Record)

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
            record: Record = self._decoder.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None
        return record
