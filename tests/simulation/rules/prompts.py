"""The rules of a prompt: what the user sees, a cancel, and the end."""

import re

from anvil.core import events
from tests.simulation.history import NEVER

GRACE = 1.0
LANE_ESSENTIALS = (
    events.CheckFinished
    | events.LaneStarted
    | events.LaneFinished
    | events.PermissionRequested
    | events.Notice
)


def cards_change_state_in_order(history):
    for call in history.calls.values():
        conversation = call.conversation
        if conversation.prompt.killed or (conversation.parent and not history.scenario.watch_lanes):
            continue
        states = " ".join(type(event).__name__ for _, event in call.events)
        started = "CallStarted " if call.work.ran else ""
        if states != (f"CallQueued {started}CallFinished" if call.card else ""):
            yield f"{call} has ran={call.work.ran} and went through: {states}"
        elif call.card and (
            call.events[-1][0] < call.work.over or call.events[-1][0] > conversation.finished
        ):
            yield f"{call} was shown as finished at the wrong moment"


def no_event_follows_the_end(history):
    for conversation in history.conversations:
        last = events.LaneFinished if conversation.parent else events.PromptFinished
        if any(isinstance(event, last) for _, event in conversation.events[:-1]):
            yield f"{conversation} had an event after its {last.__name__}"
    for lane in history.lanes:
        if lane.finished > lane.prompt.finished and lane.started < NEVER:
            yield f"{lane} outlived its prompt"


def a_lane_is_silent_unless_watched(history):
    for lane in [] if history.scenario.watch_lanes else history.lanes:
        yield from (
            f"{lane} showed {event}" for _, event in lane.events if not isinstance(event, LANE_ESSENTIALS)
        )


def nothing_starts_after_a_cancel(history):
    for work in history.works:
        for moment in (work.entered, work.began):
            if work.call.conversation.cancelled < moment < NEVER:
                yield f"{work.call} started after the cancel"
    for conversation in history.conversations:
        if any(moment > conversation.cancelled for moment, _ in conversation.requests):
            yield f"{conversation} asked its model after the cancel"


def a_cancel_waits_for_a_tool_one_second_and_no_more(history):
    for work in history.works:
        call = work.call
        if not work.ran or call.lane or call.answered == NEVER or call.conversation.cancelled == NEVER:
            continue
        waited = history.time(call.answered) - history.time(call.conversation.cancelled)
        if (work.abandoned and waited < GRACE) or (waited > GRACE and not history.scenario.stalls):
            yield f"{call} was waited for {waited} s"


def every_prompt_ends_and_says_why(history):
    for prompt in history.prompts:
        if prompt.killed:
            continue
        if (ending := prompt.ending) is None:
            yield f"{prompt} never ended"
        elif ending.stop_reason == "error":
            if not re.search("The model failed|The disk is full|no more threads", ending.error):
                yield f"{prompt} failed with {ending.error!r}"
        elif prompt.requests and prompt.cancelled < prompt.last_word and ending.stop_reason != "cancelled":
            yield f"{prompt} was cancelled before the model had answered, but ended with {ending.stop_reason}"


def nothing_is_left_running(history):
    yield from (f"{leftover} was left" for leftover in sorted(history.leftovers))
    for conversation in history.conversations:
        if conversation.prompt.killed:
            continue
        # A lane gives its model up as it stops, which a kill in a later prompt can forestall.
        was_forestalled = conversation.parent and any(conversation.finished < kill for kill in history.kills)
        if conversation.requests and not (conversation.released or was_forestalled):
            yield f"{conversation} kept its model"
        if conversation.parent and len(conversation.handed_back) != 1:
            yield f"{conversation} was finished {len(conversation.handed_back)} times"


def no_actor_crashes(history):
    yield from history.crashes
