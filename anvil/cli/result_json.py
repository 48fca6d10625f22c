"""How the command line reports the end of a prompt."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

import anvil
from anvil.acp.updates import structured_output

_ENDINGS = {
    "cancelled": "The prompt was cancelled.",
    "max_turn_requests": "The turn limit was reached (--max-turns).",
    "max_tokens": "The reply was cut off at the model's limit of output tokens.",
    "refusal": "The model refused.",
}


def error_of(result: anvil.Result, cancelled_because: str | None = None) -> str | None:
    """Say why a prompt does not count as a success. Returns None if it does."""
    if result.stop_reason == "cancelled" and cancelled_because:
        return cancelled_because
    if result.stop_reason != "end_turn":
        return result.error or _ENDINGS[result.stop_reason]
    if (check := result.check) and check.status == "failed":
        return check.report
    if (output := result.structured_output) and output.errors:
        return f"validation_error: the answer does not fit the schema. {'; '.join(output.errors)}"
    return None


def kept_changes(result: anvil.Result) -> Iterator[str]:
    """Yield a line on each change of a lane that has not landed."""
    for lane in result.lanes:
        if (change := lane.change) and change.status == "kept":
            yield f"A change by {lane.agent} is {fate(change)}"


def fate(change: anvil.ChangeReport) -> str:
    more = len(change.files) - 5
    files = ", ".join(change.files[:5]) + (f" and {more} more" if more > 0 else "")
    return f"{change.status} ({files})" + (f". Its patch is {change.patch}" if change.patch else "")


def result_json(result: anvil.Result, session_id: str | None, error: str | None) -> dict[str, object]:
    """Return the object of ``--output-format json``. ``error`` comes from ``error_of``."""
    output = result.structured_output
    return {
        "session_id": session_id,
        "result": result.text,
        "stop_reason": result.stop_reason,
        "usage": msgspec.structs.asdict(result.usage),
        "lanes": result.lanes,
        "denied": result.denied,
        "structured_output": structured_output(output) if output else None,
        "check": result.check,
        "error": error,
    }
