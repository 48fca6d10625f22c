"""The rules of lanes and their controls."""

from tests.simulation.history import NEVER
from tests.simulation.rules.queue import beaten


def depth_is_one(history):
    for lane in history.lanes:
        if lane.parent.conversation.parent:
            yield f"{lane.parent} started a lane"
        if any(spec.name == "task" for _, request in lane.requests for spec in request.tools):
            yield f"{lane} was offered task"


def a_stopped_lane_harms_nobody_else(history):
    """Whatever ends early has a cause of its own."""
    for conversation in history.conversations:
        if not (ending := conversation.ending):
            continue
        heard = min(conversation.cancel_heard, conversation.prompt.cancel_heard)
        heard = min(heard, beaten(conversation)) if conversation.parent else heard
        if ending.stop_reason == "cancelled" and heard > conversation.finished:
            yield f"{conversation} ended as cancelled, which it was not"
        if timed_out(conversation) and not conversation.timeout:
            yield f"{conversation} timed out, but had no deadline"


def a_lane_hands_back_what_it_had(history):
    for lane in history.lanes:
        said = [text for moment, text in lane.said if moment < lane.cancelled and lane.started < NEVER]
        for outcome in lane.handed_back:
            if any(text not in outcome.text for text in said if outcome.failed):
                yield f"{lane} said {said}, but handed back {outcome.text!r}"
            if not outcome.failed and outcome.text != lane.said[-1][1]:
                yield f"{lane} handed back {outcome.text!r}, which is not its last message"


def a_lane_can_be_cancelled_alone(history):
    for lane in [] if history.scenario.stalls else history.lanes:
        heard = history.time(lane.cancel_heard)
        if any(history.time(moment) > heard for moment, _ in lane.requests):
            yield f"{lane} went on after its cancel"


def a_deadline_counts_only_the_lanes_own_time(history):
    for lane in history.lanes:
        if lane.timeout and lane.finished < NEVER:
            used = _time_used(history, lane, min(lane.signalled, lane.finished))
            if timed_out(lane) and used < lane.timeout:
                yield f"{lane} timed out after {used} s of {lane.timeout}"
            if lane.requests and used > lane.timeout and not history.scenario.stalls:
                yield f"{lane} ran for {used} s of {lane.timeout}"


def a_lane_stops_at_its_token_budget(history):
    for lane in history.lanes:
        if any(moment > lane.exhausted for moment, _ in lane.requests):
            yield f"{lane} asked for more after its budget was spent"
        if overspent(lane) and not 0 < lane.token_budget <= lane.spent:
            yield f"{lane} was stopped at {lane.spent} tokens of {lane.token_budget}"


def timed_out(conversation):
    return _failed_with(conversation, "timed out")


def overspent(lane):
    return _failed_with(lane, "token budget")


def time_asking(history, lane, until):
    works = (call.work for call in history.calls.values() if call.conversation is lane)
    questions = (work.question for work in works if work.question and work.question.asked < until)
    return sum(history.time(min(one.settled, until)) - history.time(one.asked) for one in questions)


def _time_used(history, lane, until):
    before = _time_used(history, lane.earlier, lane.earlier.finished) if lane.earlier else 0
    return before + history.time(until) - history.time(lane.started) - time_asking(history, lane, until)


def _failed_with(conversation, words):
    return bool(conversation.ending) and words in (conversation.ending.error or "")
