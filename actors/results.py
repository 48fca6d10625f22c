"""The rules that every result obeys, whichever tool or lane it came from."""

from __future__ import annotations

import msgspec

from actors.records import Outcome
from actors.tool import MAX_RESULT_BYTES

ASK_FOR_LESS = " To get the rest, ask for less at a time: a range, a filter or a narrower task."


def storable(text: str) -> str:
    """Replace lone surrogates, as in an odd file name, which no JSON encoder takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def clip(text: str, limit: int, advice: str = "") -> str:
    """Cut the middle out of a text of more than ``limit`` bytes, and say so."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    notice = f"\n[The middle of these {len(data):,} bytes was cut.{advice}]\n"
    half = max(limit - len(notice), 0) // 2
    return data[:half].decode(errors="ignore") + notice + data[len(data) - half :].decode(errors="ignore")


def failure(cause: str) -> Outcome:
    return settled(Outcome(cause, failed=True))


def settled(outcome: Outcome) -> Outcome:
    """Mark a failure as one, and bound the size."""
    text = outcome.text or "(no output)"
    if outcome.failed and not text.startswith("Error:"):
        text = f"Error: {text}"
    return msgspec.structs.replace(outcome, text=clip(text, MAX_RESULT_BYTES, ASK_FOR_LESS))


def not_run(cause: str) -> Outcome:
    return failure(f"This call was not run, because {cause}.")


def interrupted(cause: str) -> Outcome:
    return failure(
        f"This call was interrupted, because {cause}. Its effect is unknown: check before repeating it."
    )
