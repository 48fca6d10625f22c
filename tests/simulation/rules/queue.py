"""The rules of checks, the merge queue and attempts."""

from anvil.hooks.call_hooks import MAX_SEND_BACKS
from tests.simulation.history import NEVER


def a_change_lands_only_if_it_passed_as_merged(history):
    landed = [work for work in history.mutations if work is work.call.landing]
    for work in landed:
        call = work.call
        if call.lane.checks is None:
            continue
        if not (call.lane.checks and call.lane.checks[-1].passed):
            yield f"{call} landed, although its lane failed the check"
        for check in call.merged_check:
            if any(other.began < work.began and check.began < other.ended for other in landed):
                yield f"{call} was checked without a change that landed before it"


def a_cancel_during_a_check_lands_nothing(history):
    for call in history.calls.values():
        if any(call.conversation.cancelled < check.ended for check in call.merged_check) and call.landing.ran:
            yield f"{call} landed after the cancel"


def a_failed_check_sends_the_model_back_three_times(history):
    for lane in history.lanes:
        failures = sum(not check.passed and check.ended < NEVER for check in lane.checks or ())
        if failures > MAX_SEND_BACKS + 1 or (gave_up(lane) and failures <= MAX_SEND_BACKS):
            yield f"{lane} failed its check {failures} times"


def the_first_attempt_in_order_that_passes_wins(history):
    for call in history.calls.values():
        passed = [number for number, lane in call.lanes.items() if lane.passed < NEVER]
        if call.attempts > 1 and call.work.ended < NEVER and call.winner != min(passed, default=None):
            yield f"{call} was won by {call.winner}, although {passed} passed"


def an_attempt_that_cannot_win_is_stopped(history):
    for lane in history.lanes:
        if beaten(lane) < lane.begun:
            yield f"{lane} was begun after an earlier one had passed"
        late = (moment for moment, _ in lane.requests if history.time(moment) > history.time(beaten(lane)))
        if any(late) and not history.scenario.stalls:
            yield f"{lane} went on after an earlier one had passed"


def attempts_stay_within_the_window(history):
    lanes = [lane for lane in history.lanes if lane.started < NEVER and not lane.prompt.killed]
    for lane in lanes:
        if sum(other.started <= lane.started < other.finished for other in lanes) > history.scenario.window:
            yield f"{lane} was one lane too many"


def beaten(lane):
    """When an earlier attempt passed."""
    earlier = (other for other in lane.parent.lanes.values() if other.begun < lane.begun)
    return min((other.passed for other in earlier), default=NEVER)


def gave_up(lane):
    return bool(lane.ending) and (lane.ending.error or "").startswith("The check `test` failed")
