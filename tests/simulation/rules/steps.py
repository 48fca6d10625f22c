"""The rules of a step."""

import itertools

from anvil.core.values import Turn
from tests.simulation.history import NEVER
from tests.simulation.model import is_turn


def mutations_run_first_in_order_and_alone(history):
    for step in history.steps:
        for earlier, later in itertools.combinations(step.dispatched, 2):
            if not earlier.safe and later.work.entered < earlier.work.over:
                yield f"{later} started before {earlier} was over"
    for earlier, later in itertools.pairwise(sorted(history.mutations, key=lambda work: work.began)):
        if later.began < earlier.ended:
            yield f"{later.call} and {earlier.call} changed the workspace at once"


def no_more_than_the_window_is_in_flight(history):
    for step in history.steps:
        if (count := most_in_flight(step)) > history.scenario.window:
            yield f"{count} calls were in flight in the step of {step.calls[0]}"


def the_window_slides(history):
    """Unless the machine stalls, a read starts at the very time that there is room for it."""
    window = history.scenario.window
    for step in [] if history.scenario.stalls else history.steps:
        if any(call.attempts > 1 for call in step.calls):  # Such a call takes several places.
            continue
        batch = [call for call in step.dispatched if call.safe]
        opened = min((call.work.entered for call in batch), default=NEVER)
        room = [opened] * window + sorted(
            call.work.ended if call.queued else call.acknowledged for call in batch
        )
        for call, free in zip(batch, room, strict=False):
            if (
                call.kind == "read"
                and history.time(max(free, opened)) < history.time(call.work.entered) < NEVER
            ):
                yield f"{call} waited although there was room"


def results_come_by_dispatch_index(history):
    for moment, turn in _turns_sent(history):
        ids = {call.provider_data: call.id for call in turn.reply.calls}
        step = history.steps[turn.reply.provider_data]
        reloaded = any(step.replied < kill < moment for kill in history.kills)
        expected = [
            (ids[call.key], outcome.labelled_text)
            for call in step.dispatched
            for outcome in (call.restored if reloaded else call.results)
        ]
        if [(result.provider_call_id, result.text) for result in turn.results] != expected:
            yield f"the model was sent {turn.results}, not {expected}"
        if len({result.provider_call_id for result in turn.results} - {""}) != len(step.calls):
            yield f"the results {turn.results} do not answer each of {ids}"


def each_call_has_exactly_one_result(history):
    for call in history.calls.values():
        is_due = call.card and not call.conversation.prompt.killed
        if len(call.results) > 1 or (is_due and not call.results):
            yield f"{call} has {len(call.results)} results"
    yield from (f"{work.call} ran {work.runs} times" for work in history.works if work.runs > 1)


def a_result_tells_what_happened(history):
    for call in history.calls.values():
        for outcome in call.results:
            work, text = call.landing or call.work, outcome.labelled_text
            if outcome.failed != text.startswith("Error:"):
                yield f"{call} has failed={outcome.failed} and the text {text!r}"
            if text.startswith("Error: This call was not run") if work.ran else not outcome.failed:
                yield f"{call} has ran={work.ran} and the text {text!r}"
            if work.ended < call.conversation.cancelled and (call.returned or "") not in text:
                yield f"{call} gave {call.returned!r}, but its result is {text!r}"
            if work.abandoned and "effect is unknown" not in text:
                yield f"{call} was abandoned, but its result is {text!r}"


def landings_follow_the_batch_in_dispatch_order(history):
    for step in history.steps:
        queued = [call for call in step.dispatched if call.merged < NEVER]
        for position, call in enumerate(queued):
            if any(call.merged < other.work.over for other in step.calls):
                yield f"{call} was merged before the batch was over"
            if any(call.merged < other.answered for other in queued[:position]):
                yield f"{call} was merged before an earlier change was settled"


def most_in_flight(step):
    works = [call.work for call in step.calls if call.work.entered < NEVER]
    return max(
        (sum(other.entered <= one.entered < other.over for other in works) for one in works), default=0
    )


def _turns_sent(history):
    turns = {
        id(entry): (moment, entry)
        for conversation in history.conversations
        for moment, request in conversation.requests
        for entry in request.entries
        if is_turn(request) and isinstance(entry, Turn) and entry.reply.calls
    }
    return turns.values()
