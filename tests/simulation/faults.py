"""Faults to plant in the real engine, each with the rule that must catch it."""

import contextlib

from msgspec.structs import replace

from anvil.actors import call_path, dispatcher_actor, lane_actor, worker_actor
from anvil.actors.call_path import CallPath
from anvil.actors.dispatcher_actor import Trials
from anvil.actors.lane_actor import Deadline, LaneSession
from anvil.actors.loop_driver import LoopDriver
from anvil.actors.messages import LaneEnded, Report, Saved
from anvil.actors.session_actor import RootSession
from anvil.core.cancel_token import CancelSource, CancelToken
from anvil.core.errors import ToolError
from anvil.core.events import CallStarted, Notice
from anvil.core.records import Summarized
from anvil.core.results import not_run
from anvil.engine import model_requests, step
from anvil.engine.conversation import Conversation
from anvil.engine.lane_life import LaneLife, Race
from anvil.engine.merge_queue import MergeQueue
from anvil.engine.progress import OpenStep
from anvil.engine.prompt_run import PromptRun
from anvil.engine.step_order import Schedule
from anvil.engine.transcript import Transcript
from anvil.lanes.checks import CheckReviewer
from anvil.permissions.gate import Gate
from anvil.permissions.policy import Policy, Scope
from tests.simulation.rules import lanes, permissions, prompts, queue, records, steps

FAULTS = {}


def fault(rule, owner, name):
    """The function takes the place of ``owner.name``, and is given the original as its first argument."""

    def register(faulty):
        def plant(monkeypatch):
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *arguments, **more: faulty(real, *arguments, **more))

        FAULTS[faulty.__name__] = (rule, plant)
        return faulty

    return register


@fault(steps.mutations_run_first_in_order_and_alone, step, "dispatch_order")
def calls_keep_the_models_order(real, safe):
    return list(range(len(safe)))


@fault(steps.mutations_run_first_in_order_and_alone, dispatcher_actor, "Schedule")
def serial_calls_join_the_batch(real, safe, window, lanes):
    return real([True] * len(safe), window, lanes)


@fault(steps.mutations_run_first_in_order_and_alone, Gate, "_admit")
def the_gate_forgets_an_abandoned_mutation(real, gate, *arguments):
    verdict = real(gate, *arguments)
    gate._mutating = None
    return verdict


@fault(steps.no_more_than_the_window_is_in_flight, dispatcher_actor, "Schedule")
def the_window_is_one_too_wide(real, safe, window, lanes):
    return real(safe, window + 1, lanes)


@fault(steps.the_window_slides, Schedule, "take")
def the_window_moves_in_whole_batches(real, schedule):
    return None if schedule.running and schedule._next % schedule._max_parallel == 0 else real(schedule)


@fault(steps.results_come_by_dispatch_index, Schedule, "record")
def results_are_kept_by_completion(real, schedule, index, outcome):
    schedule.running.remove(index)
    schedule.outcomes[schedule.outcomes.index(None)] = outcome


@fault(steps.each_call_has_exactly_one_result, Transcript, "repair")
def calls_that_never_started_get_no_result(real, transcript, cause):
    return []


@fault(steps.each_call_has_exactly_one_result, Transcript, "repair")
def calls_that_never_started_get_two_results(real, transcript, cause):
    return real(transcript, cause) * 2


@fault(steps.a_result_tells_what_happened, dispatcher_actor, "interrupted")
def an_abandoned_call_is_said_not_to_have_run(real, cause):
    return not_run(cause)


@fault(steps.landings_follow_the_batch_in_dispatch_order, Schedule, "defer")
def changes_land_in_the_order_of_finishing(real, schedule, index):
    schedule.running.remove(index)
    schedule._landings.append(index)


@fault(permissions.nothing_mutates_without_permission, Gate, "answer")
def an_unknown_answer_allows(real, gate, question, option, reason):
    return real(gate, question, option if option == "reject" else "allow", reason)


@fault(permissions.nothing_mutates_without_permission, Policy, "refusal")
def a_change_to_read_only_mode_is_ignored(real, policy, check):
    return real(replace(policy, mode="default"), check)


@fault(permissions.a_read_only_lane_never_mutates, Scope, "admits")
def a_read_only_lane_may_do_anything(real, scope, effect):
    return scope is Scope.READ_ONLY or real(scope, effect)


@fault(permissions.a_worktree_lane_only_edits_and_never_asks, Scope, "admits")
def a_worktree_lane_may_do_anything(real, scope, effect):
    return scope is Scope.ISOLATED or real(scope, effect)


@fault(permissions.an_abandoned_mutation_blocks_others_only_while_it_runs, Gate, "release")
def a_call_keeps_the_gate(real, gate, call_id):
    pass


@fault(lanes.depth_is_one, LaneSession, "__init__")
def a_lane_keeps_the_task_tool(real, lane, *arguments):
    real(lane, *arguments)
    lane._config = arguments[-1].run.delegation.config


@fault(lanes.a_stopped_lane_harms_nobody_else, CancelSource, "__init__")
def a_lane_cancels_its_parent(real, source, parent=None):
    real(source, parent)
    if parent:
        source.token.on_cancel(parent._flag.set)


@fault(lanes.a_lane_hands_back_what_it_had, LaneSession, "_finished")
def a_failed_lane_drops_its_text(real, lane, result):
    if lane._transcript.progress:
        lane._transcript.progress.said.clear()
    real(lane, result)


@fault(lanes.a_lane_can_be_cancelled_alone, LoopDriver, "stop")
def a_lane_ignores_its_own_cancel(real, run, failure=None):
    if failure or run.context.lane is None:
        real(run, failure)


@fault(lanes.a_deadline_counts_only_the_lanes_own_time, Deadline, "pause")
def a_deadline_runs_on_during_a_question(real, deadline):
    pass


@fault(lanes.a_deadline_counts_only_the_lanes_own_time, Deadline, "pause")
def a_deadline_starts_afresh_after_a_question(real, deadline):
    left = deadline.left
    real(deadline)
    deadline.left = left


@fault(lanes.a_lane_stops_at_its_token_budget, PromptRun, "lane")
def a_token_budget_is_one_too_high(real, run, config):
    return real(run, replace(config, token_budget=config.token_budget and config.token_budget + 1))


@fault(prompts.cards_change_state_in_order, CallPath, "authorize")
def a_card_starts_before_the_gate_has_spoken(real, self, call, intent):
    self.context.session.tell(Report(CallStarted(call.card.id)))
    return real(self, call, intent)


@fault(prompts.no_event_follows_the_end, RootSession, "_finished")
def a_notice_trails_the_prompt(real, session, result):
    submission, _ = session._prompts[0]
    real(session, result)
    submission.listener(Notice("info", "Done."))


@fault(prompts.a_lane_is_silent_unless_watched, LaneSession, "_emit")
def every_lane_is_watched(real, lane, event):
    lane._watched = True
    real(lane, event)


@fault(prompts.nothing_starts_after_a_cancel, CancelToken, "raise_if_cancelled")
def nobody_looks_at_the_token(real, token):
    pass


@fault(
    prompts.a_cancel_waits_for_a_tool_one_second_and_no_more,
    dispatcher_actor.Dispatcher,
    "_abandon_running_calls",
)
def a_deaf_tool_is_waited_for(real, self):
    pass


@fault(prompts.every_prompt_ends_and_says_why, LoopDriver, "_stop_waiting")
def a_cancel_waits_for_the_model(real, run):
    pass


@fault(prompts.nothing_is_left_running, dispatcher_actor.Dispatcher, "stopped")
def idle_workers_are_not_stopped(real, self):
    self._idle.clear()
    real(self)


@fault(prompts.nothing_is_left_running, dispatcher_actor.Dispatcher, "stopped")
def the_grace_timer_is_not_called_off(real, self):
    self._end_grace = None
    real(self)


@fault(prompts.nothing_is_left_running, worker_actor.Worker, "receive")
def a_failed_lane_is_not_cleaned_up(real, self, message):
    if isinstance(message, LaneEnded) and message.outcome.failed:
        with contextlib.suppress(StopIteration):
            self._work.throw(ToolError(message.outcome.text))
    else:
        real(self, message)


@fault(prompts.no_actor_crashes, Gate, "answer")
def a_second_answer_is_not_expected(real, gate, question, option):
    return gate._questions[question] and real(gate, question, option)


@fault(records.a_mutation_is_stored_as_started_before_it_starts, call_path, "Saved")
def a_failed_commit_goes_unnoticed(real, error):
    return Saved(None)


@fault(records.a_kill_loses_nothing_finished_and_hides_nothing_begun, OpenStep, "begin")
def a_repair_forgets_what_had_begun(real, step, record):
    pass


@fault(records.the_records_give_back_the_conversation, Conversation, "defer")
def a_summary_is_not_stored(real, conversation, record, after=()):
    if isinstance(record, Summarized):
        conversation.transcript.add(record)
    else:
        real(conversation, record, after)


@fault(records.the_records_give_back_all_usage, lane_actor, "UsageMeter")
def a_lanes_tokens_are_not_passed_on(real, parent, used):
    return real(None, used)


@fault(records.compaction_keeps_the_current_request, model_requests, "Summarized")
def a_summary_replaces_the_request_too(real, text, keep, keep_request, carried):
    return real(text, keep, False, carried)


@fault(queue.the_queue_decides_as_if_it_went_one_by_one, MergeQueue, "record")
def a_verdict_counts_for_the_changes_behind(real, checks, key, verdict):
    real(checks, key, verdict)
    if key in checks.verdicts:
        checks.verdicts.update({other: verdict for other in checks._wanted if other not in checks.verdicts})


@fault(queue.a_step_checks_no_files_twice_and_within_the_window, MergeQueue, "want")
def verdicts_are_forgotten(real, checks, keys):
    checks.verdicts.clear()
    return real(checks, keys)


@fault(queue.every_change_is_settled_within_its_repairs, LaneLife, "__init__")
def repairs_have_no_limit(real, life, most_repairs):
    real(life, 100)


@fault(steps.landings_follow_the_batch_in_dispatch_order, Schedule, "take")
def changes_land_side_by_side(real, schedule):
    if schedule._landings and schedule._exclusive and schedule._next == schedule._end:
        schedule.running.add(index := schedule._landings.pop(0))
        return index
    return real(schedule)


@fault(queue.a_change_lands_only_if_it_passed_as_merged, LaneSession, "_cause_of_failure")
def a_lane_that_fails_its_check_counts_as_done(real, lane, result):
    return real(lane, replace(result, check=None))


@fault(queue.a_cancel_during_a_check_lands_nothing, Trials, "receive")
def a_change_that_has_passed_lands_whatever_happens(real, trials, message):
    if trials._token.cancelled:
        trials._token.raise_if_cancelled = lambda: None
    real(trials, message)


@fault(queue.a_failed_check_sends_the_model_back_three_times, CheckReviewer, "review")
def the_model_is_sent_back_only_twice(real, reviewer, *arguments):
    reviewer._failures = reviewer._failures or 1
    return real(reviewer, *arguments)


@fault(queue.the_first_attempt_in_order_that_passes_wins, Race, "record")
def the_first_to_finish_wins(real, race, attempt, *, passed):
    return real(race, attempt, passed=passed and not race.winner)


@fault(queue.an_attempt_that_cannot_win_is_stopped, Race, "record")
def later_attempts_run_on(real, race, attempt, *, passed):
    real(race, attempt, passed=passed)
    return []


@fault(queue.attempts_stay_within_the_window, dispatcher_actor, "Schedule")
def a_call_with_attempts_takes_one_place(real, safe, window, lanes):
    return real(safe, window)
