"""Chooses the images to leave out of a conversation after a provider refused a request for them. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from anvil.core.model import ModelFailure
from anvil.core.records import ImagesDropped
from anvil.core.values import Entry, Hint, Image, ToolResult, Turn, UserMessage

REFUSED = "[An image was left out, because the model refused it. If you need it, make a smaller copy.]"
TOO_MANY = (
    "[An image was left out, because the request was too large. Look at fewer or smaller ones at a time.]"
)
MOST_SUSPECTS = 8  # Each costs a request to try.


def images_of(entries: Sequence[Entry]) -> Iterator[Image]:
    for entry in entries:
        if isinstance(entry, UserMessage):
            yield from (part for part in entry.parts if isinstance(part, Image))
        else:
            yield from (image for result in entry.results for image in result.images)


def ways_to_drop(entries: Sequence[Entry], failure: ModelFailure) -> Iterator[ImagesDropped]:
    """Yield the choices to try, from the one that costs the least. The last drops every image."""
    images = list(images_of(entries))
    if failure.kind != "rejected":  # The oldest go first.
        kept = len(images)
        while kept := kept // 2:
            yield ImagesDropped(tuple(range(len(images) - kept)), were_too_many=True)
        yield ImagesDropped(were_too_many=True)
        return
    last_reply = next((at for at in reversed(range(len(entries))) if isinstance(entries[at], Turn)), 0)
    new = tuple(range(len(images) - len(list(images_of(entries[last_reply:]))), len(images)))
    blamed = tuple(place for place, image in enumerate(images) if image.data in failure.images)
    suspects = sorted(new, key=lambda place: -len(images[place].data))[:MOST_SUSPECTS]
    for places in dict.fromkeys([blamed, *((place,) for place in suspects), new]):
        if 0 < len(places) < len(images):
            yield ImagesDropped(places)
    yield ImagesDropped()


def without_images(entries: Sequence[Entry], dropped: ImagesDropped) -> list[Entry]:
    """Return the entries with a note in place of each image that is dropped."""
    note, places, count = (
        TOO_MANY if dropped.were_too_many else REFUSED,
        set(dropped.places),
        itertools.count(),
    )

    def stays() -> bool:
        return next(count) not in places and bool(places)

    def of_result(result: ToolResult) -> ToolResult:
        images = tuple(image for image in result.images if stays())
        return (
            result
            if images == result.images
            else replace(result, text=f"{result.text}\n{note}", images=images)
        )

    def of_entry(entry: Entry) -> Entry:
        if isinstance(entry, Turn):
            return Turn(entry.reply, tuple(map(of_result, entry.results)))
        parts = (Hint(note) if isinstance(part, Image) and not stays() else part for part in entry.parts)
        return replace(entry, parts=tuple(parts))

    return [of_entry(entry) if any(images_of([entry])) else entry for entry in entries]
