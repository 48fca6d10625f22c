"""Counts the situations that a run reached. A rule that held where nothing happened proves nothing."""

from collections import Counter
from itertools import pairwise

from anvil.permissions.policy import Scope
from tests.simulation.history import MUTATIONS, NEVER
from tests.simulation.model import LANE_MODES, is_turn
from tests.simulation.rules.lanes import overspent, time_asking, timed_out
from tests.simulation.rules.permissions import was_blocked
from tests.simulation.rules.queue import beaten, gave_up
from tests.simulation.rules.steps import most_in_flight

CLASHES = ("conflict", "check", "stale", "in place")


def situations(history):
    calls, works, lanes, prompts = history.calls.values(), history.works, history.lanes, history.prompts
    tried = [work for work in works if work.call.results]
    landings = [[call for call in step.dispatched if call.landing] for step in history.steps]
    questions = [work for work in works if work.question]
    cases = {
        "calls": calls,
        "lanes": lanes,
        "full windows of six": (
            most_in_flight(step) == 6 == history.scenario.window for step in history.steps
        ),
        "cancels of a running call": (w.began < w.call.conversation.cancelled < w.ended for w in works),
        "cancels of an open question": (
            w.question.asked < w.call.conversation.cancelled < w.question.settled for w in questions
        ),
        "prompts right after a cancel": (
            one.cancelled < two.started < one.finished for one, two in pairwise(prompts)
        ),
        "abandoned calls": (work.abandoned for work in works),
        "calls blocked by an abandoned one": map(was_blocked, calls),
        "mutations allowed by the user": (work.ran for work in questions),
        "mutations tried by a read-only lane": (
            w.tool in MUTATIONS and w.entered < NEVER and w.call.conversation.scope is Scope.READ_ONLY
            for w in tried
        ),
        "tasks tried by a lane": (w.tool in LANE_MODES and w.call.conversation.parent for w in tried),
        "lanes cancelled alone": (
            lane.cancel_heard < lane.signalled < lane.prompt.cancelled for lane in lanes
        ),
        "lanes out of time": map(timed_out, lanes),
        "deadlines outlasted by a question": (
            0 < lane.timeout < time_asking(history, lane, lane.finished) < NEVER for lane in lanes
        ),
        "lanes out of tokens": map(overspent, lanes),
        "landings against the order of finishing": (
            len(step) > 1 and step[0].work.ended > step[1].work.ended for step in landings
        ),
        **{f"clashes: {kind}": (met == kind for met in history.clashes) for kind in CLASHES},
        "repaired changes that land": (call.repairs and call.landing and call.landing.ran for call in calls),
        "changes out of repairs": (
            0 < call.repairs == history.most_repairs and not call.landing for call in calls
        ),
        "cancels during a repair": (lane.earlier and lane.cancelled < lane.finished for lane in lanes),
        "lanes that never pass their check": map(gave_up, lanes),
        "checks side by side": (
            one.began < other.began < one.ended for one, other in pairwise(history.trials)
        ),
        "checks that were called off": (check.is_abandoned for check in history.trials),
        "winners that finished after a later attempt": (
            beaten(lane) > lane.passed < lane.parent.lane.passed < NEVER for lane in lanes
        ),
        "attempts that were beaten while running": (
            lane.started < beaten(lane) < lane.finished for lane in lanes
        ),
        "summaries": (not is_turn(sent) for one in history.conversations for _, sent in one.requests),
        "failed commits and spawns": history.mishaps,
        "kills": (prompt.killed for prompt in prompts),
        "kills in a mutation": (w.call.restored and not w.call.results for w in history.mutations),
    }
    return Counter({name: sum(map(bool, found)) for name, found in cases.items()})
