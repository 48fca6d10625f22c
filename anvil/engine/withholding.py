"""What is left out of a history after a provider refused it, or every later request would be refused too.

A provider does not say which part it refused. All before the last reply it has taken once, so the suspects
are that reply, its results, and the messages since. Pure.
"""

from __future__ import annotations

from collections.abc import Sequence

from anvil.core.values import Entry, Hint, ToolResult, Turn, UserMessage

LEFT_OUT = "[This was left out, because the model's provider refused it. Do not ask for it again.]"
_PART_LEFT_OUT = "[A refused part of the conversation was left out here.]"
_CALLS_LEFT_OUT = "[A refused part of the conversation was left out here. Its calls may have changed files.]"


def without_latest(entries: Sequence[Entry], request: int) -> list[Entry]:
    """Without the results and messages that followed the last reply to the request at this index."""
    last = max(_last_turn(entries), request)
    kept = list(entries[: last + 1])
    if isinstance(turn := kept[-1], Turn) and turn.results:
        results = (ToolResult(result.provider_call_id, LEFT_OUT, failed=True) for result in turn.results)
        return [*kept[:-1], Turn(turn.reply, tuple(results))]
    return [*kept, note_on(entries[last + 1 :])]


def without_leftovers(entries: Sequence[Entry], request: int) -> list[Entry]:
    """Without the end of the prompts before the request at this index, from their last reply on."""
    start = max(_last_turn(entries[:request]), 0)
    return [*entries[:start], note_on(entries[start:request]), *entries[request:]]


def note_on(left_out: Sequence[Entry]) -> UserMessage:
    return UserMessage((Hint(_CALLS_LEFT_OUT if has_calls(left_out) else _PART_LEFT_OUT),))


def has_calls(entries: Sequence[Entry]) -> bool:
    return any(isinstance(entry, Turn) and entry.results for entry in entries)


def _last_turn(entries: Sequence[Entry]) -> int:
    return next((i for i in reversed(range(len(entries))) if isinstance(entries[i], Turn)), -1)
