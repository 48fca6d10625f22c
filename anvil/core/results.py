"""The rules that every result obeys, whichever tool or lane it came from."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from anvil.core.errors import UsageError
from anvil.core.tool import MAX_RESULT_BYTES
from anvil.core.values import ERROR_PREFIX, Image, Outcome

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


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def checked_image(image: Image) -> Image:
    if not (isinstance(image.media_type, str) and isinstance(image.data, str)):
        raise UsageError("An Image takes its media type, and its data as base64 text.")
    return Image(storable(image.media_type), storable(image.data))


def failure(cause: str) -> Outcome:
    return settled(Outcome(cause, failed=True))


def settled(outcome: Outcome) -> Outcome:
    """Bound an outcome's size. One that could not be stored and read back becomes a failure."""
    limit = MAX_RESULT_BYTES - len(ERROR_PREFIX) * outcome.failed
    if (seen := outcome.seen) and not outcome.diffs and len(outcome.text.encode(errors="replace")) > limit:
        outcome = replace(outcome, seen=replace(seen, was_cut=True))
    try:
        outcome = replace(
            outcome,
            text=clip(outcome.text or "(no output)", limit, ASK_FOR_LESS),
            images=tuple(map(checked_image, outcome.images)),
        )
        return msgspec.json.decode(msgspec.json.encode(outcome), type=Outcome)
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        return unusable(str(error))


def unusable(cause: str) -> Outcome:
    return failure(f"The call ran, but its result cannot be used. {cause}")


def not_run(cause: str) -> Outcome:
    return failure(f"This call was not run, because {cause}.")


def interrupted(cause: str) -> Outcome:
    return failure(
        f"This call was interrupted, because {cause}. Its effect is unknown: check before repeating it."
    )
