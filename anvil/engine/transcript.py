"""The conversation as the model sees it, folded from the journal's records.

Parts that a provider refused are left out of it, and a provider seldom says which part that was. It has
already taken all before the last reply, so the suspects are that reply, its results, and the messages since.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from anvil.core.model import ModelFailure
from anvil.core.records import (
    CallBegan,
    CallEnded,
    Environment,
    ImagesDropped,
    PromptEnded,
    Record,
    Replied,
    Resumed,
    Shortened,
    Stopped,
    Summarized,
    Withheld,
)
from anvil.core.results import ASK_FOR_LESS, clip
from anvil.core.seen_files import SeenFiles
from anvil.core.tool import Arguments
from anvil.core.values import (
    Entry,
    Hint,
    Image,
    ModelReply,
    PlanStep,
    SkillActivated,
    ToolResult,
    Turn,
    UserMessage,
    Value,
)
from anvil.engine.progress import OpenStep, PromptProgress

LEFT_OUT = "[This was left out, because the model's provider refused it. Do not ask for it again.]"
_PART_LEFT_OUT = "[A refused part of the conversation was left out here.]"
_CALLS_LEFT_OUT = "[A refused part of the conversation was left out here. Its calls may have changed files.]"
REFUSED = "[An image was left out, because the model refused it. If you need it, make a smaller copy.]"
TOO_MANY = (
    "[An image was left out, because the request was too large. Look at fewer or smaller ones at a time.]"
)
MOST_SUSPECTS = 8  # Of the images that a provider may have refused. Each costs a request to try.
BYTES_PER_TOKEN = 4  # In English prose. Most other text takes more tokens.
IMAGE_BYTES = 6000  # An image costs about as many tokens as this much text.
_INHERITED = ("subagent_type", "description", "permission_mode", "tools", "check")
SUMMARY_HEADING = "Earlier parts of this conversation were replaced by this summary:\n\n"


class _Earlier(Value, frozen=True):
    """A transcript as a request found it. Its list of entries may have grown since, but never changes."""

    entries: list[Entry]
    count: int
    skills: dict[str, SkillActivated]
    plan: tuple[PlanStep, ...]


class Transcript:
    """The history of the root or of one lane: the entries that its model is sent, and their size."""

    def __init__(self, seen: SeenFiles | None = None) -> None:
        self.seen = seen or SeenFiles()
        self.entries: list[Entry] = []
        self.provider_call_ids: set[str] = set()
        self.cards = 0  # How many there have ever been.
        self.lane_count = 0  # The same for lanes.
        self.lanes: dict[int, Arguments] = {}  # By number: what a call that resumes one inherits.
        self.forks: dict[int, tuple[Entry, ...]] = {}  # By number: the entries that a forked lane began with.
        self.rewritten = 0  # So many entries were there just after the latest summary.
        self.progress: PromptProgress | None = None  # Of the latest request.
        self.skills: dict[str, SkillActivated] = {}  # Those in force, by name.
        self.plan: tuple[PlanStep, ...] = ()
        self.environment: Environment | None = None
        self.stopped: Stopped | None = None
        self.size = 0  # Of the entries, in bytes.
        self.images_taken_by: str | None = None  # The model that has answered since the latest image.
        self._measured = (0, 0)  # The tokens that the provider last counted, and the size at that time.
        self._unsent = 0  # The bytes added since.
        self._earlier: _Earlier | None = None  # Until the latest prompt has finished.
        self._step: OpenStep | None = None

    def inherit(self, entries: Sequence[Entry]) -> None:
        """Start from another conversation's entries."""
        for entry in entries:
            self._append(entry)
            if isinstance(entry, Turn):
                self.provider_call_ids.update(call.id for call in entry.reply.calls)

    def become(self, other: Transcript) -> None:
        """Take over the state of one that was folded anew, as after an undo."""
        vars(self).update(vars(other))

    def repair(self, cause: str) -> list[CallEnded]:
        """Give a result to each call that has none."""
        records = self._step.repairs(cause) if self._step else []
        for record in records:
            self.add(record)
        return records

    def add(self, record: Record) -> None:
        match record:
            case UserMessage():
                if record.is_request:
                    self._earlier = _Earlier(self.entries, len(self.entries), dict(self.skills), self.plan)
                    self.progress = PromptProgress(record)
                self._append(record)
            case Environment():
                self.environment = record
            case SkillActivated():
                self.skills[record.name] = record
            case Resumed() if self.progress and self.progress.was_cut_short:
                self._drop_reply(self.progress.last_reply)  # No API may be asked to go on from half a reply.
            case Replied():
                self._open_step(record)
            case CallBegan() if self._step:
                self._step.begin(record)
            case CallEnded() if self._step and self._step.end(record):
                if record.outcome.seen:
                    self.seen.note(record.outcome.seen)
                if record.outcome.skill:
                    self.add(record.outcome.skill)
                if record.outcome.plan is not None:
                    self.plan = record.outcome.plan
                self._close_step_if_complete()
            case Summarized():
                self._summarize(record)
            case Shortened(limit=limit):
                self.seen.shorten(limit)
                self._replace([_shortened(entry, limit) for entry in self.entries])
            case ImagesDropped():
                self._replace(without_images(self.entries, record))
            case Stopped():
                self.stopped = record
            case Withheld(part=part):
                without = without_latest if part == "latest" else without_leftovers
                self._replace(without(self.entries, self.request_index or 0))
            case PromptEnded(stop_reason=stop) if self._earlier and stop not in ("cancelled", "error"):
                if stop == "refusal":
                    self._take_back(self._earlier)
                self._earlier = None
        if self.progress:
            self.progress.add(record)

    def tokens(self, overhead: int = 0) -> int:
        """Estimate the next request, given the bytes of its system prompt and tools.

        Results that the provider has yet to see are counted generously, as if they were code.
        """
        density = self.bytes_per_token(overhead)
        sent = (overhead + self.size - self._unsent) / density
        return round(sent + self._unsent / min(max(density, 1), 3))

    def bytes_per_token(self, overhead: int) -> float:
        """Go by the provider's last count, unless that is too low: some count only what they did not cut."""
        counted, size = self._measured
        return min((overhead + size) / counted, BYTES_PER_TOKEN) if counted else BYTES_PER_TOKEN

    @property
    def request_index(self) -> int | None:
        """Where the latest request of the user is."""
        for index in reversed(range(len(self.entries))):
            entry = self.entries[index]
            if isinstance(entry, UserMessage) and entry.is_request:
                return index
        return None

    def latest_hint(self, heading: str) -> str | None:
        """Return the text of the last message of Anvil's own that starts with this heading."""
        firsts = (e.parts[0] for e in reversed(self.entries) if isinstance(e, UserMessage) and e.parts)
        return next((p.text for p in firsts if isinstance(p, Hint) and p.text.startswith(heading)), None)

    @property
    def has_images(self) -> bool:
        return any(images_of(self.entries))

    def _open_step(self, step: Replied) -> None:
        self._step = OpenStep(step)
        self.cards += len(step.cards)
        for card, position in zip(step.cards, step.order, strict=True):
            if card.agent is not None:
                self.lane_count = max(self.lane_count, number := card.lane_number or self.lane_count + 1)
                given = msgspec.json.decode(step.reply.calls[position].arguments, type=Arguments)
                if number not in self.lanes and str(given.get("fork")).lower() in ("true", "1"):
                    self.forks[number] = tuple(self.entries)
                self.lanes.setdefault(number, {name: given[name] for name in _INHERITED if name in given})
        self.provider_call_ids.update(call.id for call in step.reply.calls)
        if (usage := step.reply.usage).input_tokens:
            size = size_of(Turn(step.reply))
            self._measured = (usage.input_tokens + usage.output_tokens, self.size + size)
            self._unsent = -size  # The count covers the reply, which is about to be added.
        self._close_step_if_complete()

    def _close_step_if_complete(self) -> None:
        if self._step and not self._step.waiting:
            self._append(self._step.turn())
            self._step = None

    def _summarize(self, summary: Summarized) -> None:
        cut, request = len(self.entries) - summary.keep, self.request_index
        pinned = []
        if summary.keep_request and request is not None and request < cut:
            pinned.append(self.entries[request])
        text = "\n\n".join(filter(None, (SUMMARY_HEADING + summary.text, summary.carried)))
        self._replace([*pinned, UserMessage((Hint(text),)), *self.entries[cut:]])
        self.rewritten = len(self.entries)

    def _take_back(self, earlier: _Earlier) -> None:
        """Leave out a refused prompt with all that came of it, as ACP requires."""
        refused = self.entries[self.request_index or 0 :]
        note = [note_on(refused)] if has_calls(refused) else []
        self._replace([*earlier.entries[: earlier.count], *note])
        self.skills, self.plan, self.rewritten = earlier.skills, earlier.plan, 0

    def _drop_reply(self, reply: ModelReply | None) -> None:
        self._replace([each for each in self.entries if not (isinstance(each, Turn) and each.reply is reply)])

    def _append(self, entry: Entry) -> None:
        self.entries.append(entry)
        size = size_of(entry)
        self.size += size
        self._unsent += size
        if any(images_of([entry])):
            self.images_taken_by = None

    def _replace(self, entries: list[Entry]) -> None:
        self.entries, self.size, self._unsent = entries, sum(map(size_of, entries)), 0


def size_of(entry: Entry) -> int:
    """About how many bytes of a request an entry takes."""
    if isinstance(entry, UserMessage):
        return sum(IMAGE_BYTES if isinstance(part, Image) else _bytes(part.text) for part in entry.parts)
    reply = entry.reply
    size = _bytes(reply.text) + _bytes(reply.reasoning) + sum(_bytes(call.arguments) for call in reply.calls)
    return size + sum(_bytes(result.text) + IMAGE_BYTES * len(result.images) for result in entry.results)


def _bytes(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size + 30  # Each piece travels in a frame of its own.


def _shortened(entry: Entry, limit: int) -> Entry:
    if isinstance(entry, UserMessage):
        return entry
    results = (replace(r, text=clip(r.text, limit, ASK_FOR_LESS)) for r in entry.results)
    return Turn(entry.reply, tuple(results))


def without_latest(entries: Sequence[Entry], request: int) -> list[Entry]:
    """Leave out the results and messages that followed the last reply to the request at this index."""
    last = max(_last_turn(entries), request)
    kept = list(entries[: last + 1])
    if isinstance(turn := kept[-1], Turn) and turn.results:
        results = (ToolResult(result.provider_call_id, LEFT_OUT, failed=True) for result in turn.results)
        return [*kept[:-1], Turn(turn.reply, tuple(results))]
    return [*kept, note_on(entries[last + 1 :])]


def without_leftovers(entries: Sequence[Entry], request: int) -> list[Entry]:
    """Leave out the end of the prompts before the request at this index, from their last reply on."""
    start = max(_last_turn(entries[:request]), 0)
    return [*entries[:start], note_on(entries[start:request]), *entries[request:]]


def note_on(left_out: Sequence[Entry]) -> UserMessage:
    return UserMessage((Hint(_CALLS_LEFT_OUT if has_calls(left_out) else _PART_LEFT_OUT),))


def has_calls(entries: Sequence[Entry]) -> bool:
    return any(isinstance(entry, Turn) and entry.results for entry in entries)


def _last_turn(entries: Sequence[Entry]) -> int:
    return next((i for i in reversed(range(len(entries))) if isinstance(entries[i], Turn)), -1)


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
    last_reply = max(_last_turn(entries), 0)
    new = tuple(range(len(images) - len(list(images_of(entries[last_reply:]))), len(images)))
    blamed = tuple(place for place, image in enumerate(images) if image.data in failure.images)
    suspects = sorted(new, key=lambda place: -len(images[place].data))[:MOST_SUSPECTS]
    for places in dict.fromkeys([blamed, *((place,) for place in suspects), new]):
        if 0 < len(places) < len(images):
            yield ImagesDropped(places)
    yield ImagesDropped()


def without_images(entries: Sequence[Entry], dropped: ImagesDropped) -> list[Entry]:
    """Return the entries with a note in place of each image that is dropped."""
    note = TOO_MANY if dropped.were_too_many else REFUSED
    places, count = set(dropped.places), itertools.count()

    def stays() -> bool:
        return next(count) not in places and bool(places)

    def of_result(result: ToolResult) -> ToolResult:
        images = tuple(image for image in result.images if stays())
        text = result.text if images == result.images else f"{result.text}\n{note}"
        return replace(result, text=text, images=images)

    def of_entry(entry: Entry) -> Entry:
        if isinstance(entry, Turn):
            return Turn(entry.reply, tuple(map(of_result, entry.results)))
        parts = (Hint(note) if isinstance(part, Image) and not stays() else part for part in entry.parts)
        return replace(entry, parts=tuple(parts))

    return [of_entry(entry) if any(images_of([entry])) else entry for entry in entries]
