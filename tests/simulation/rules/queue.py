"""The rules of checks, the merge queue and attempts."""

from anvil.engine.lane_life import SETTLED, State
from anvil.lanes.checks import MAX_SEND_BACKS
from tests.simulation.history import NEVER
from tests.simulation.worktree import passes


def a_change_lands_only_if_it_passed_as_merged(history):
    for call in history.calls.values():
        if not (call.landing and call.landing.ran) or call.lane.checks is None:
            continue
        if not (call.lane.checks and call.lane.checks[-1].passed):
            yield f"{call} landed, although its lane failed the check"
        *_, tree = (tree for _, decided, tree, _ in history.decisions if decided is call)
        if not any(check.tree == tree and check.ended < call.landing.began for check in history.trials):
            yield f"{call} landed, although {tree} was never checked"


def the_queue_decides_as_if_it_went_one_by_one(history):
    for _, call, tree, is_let_in in history.decisions:
        if is_let_in != passes(history, tree):
            yield f"{call} was {'let in' if is_let_in else 'kept out'}, against the check of {tree}"


def a_step_checks_no_files_twice_and_within_the_window(history):
    for check in history.trials:
        earlier = [
            other for other in history.trials if other.step is check.step and other.began < check.began
        ]
        if any(other.tree == check.tree and not other.is_abandoned for other in earlier):
            yield f"{check.tree} was checked again"
        if sum(check.began < other.ended for other in earlier) >= history.scenario.window:
            yield f"the check of {check.tree} was one too many"


def every_change_is_settled_within_its_repairs(history):
    for call in history.calls.values():
        if call.repairs > history.most_repairs:
            yield f"{call} was sent back {call.repairs} times"
        if call.conversation.prompt.killed or history.mishaps:
            continue
        if len(call.ends) != len(call.lanes):
            yield f"{call} had {len(call.lanes)} copies, and gave up {len(call.ends)}"
        for change, state in call.ends:
            if state not in SETTLED or (state is State.LANDED) != (history.landed.count(change) == 1):
                yield f"{change} ended as {state}, and the workspace is {history.landed}"


def a_cancel_during_a_check_lands_nothing(history):
    for moment, call, _, is_let_in in history.decisions:
        if is_let_in and call.conversation.cancelled < moment:
            yield f"{call} went on to land after the cancel"


def a_failed_check_sends_the_model_back_three_times(history):
    for lane in history.lanes:
        failures = sum(not check.passed and check.ended < NEVER for check in lane.checks or ())
        if failures > MAX_SEND_BACKS + 1 + lane.parent.repairs or (
            gave_up(lane) and failures <= MAX_SEND_BACKS
        ):
            yield f"{lane} failed its check {failures} times"


def the_first_attempt_in_order_that_passes_wins(history):
    for call in history.calls.values():
        passed = [number for number, lane in call.lanes.items() if lane.passed < NEVER]
        if call.attempts > 1 and call.winner and call.winner != min(passed, default=None):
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
