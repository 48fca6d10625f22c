"""Holds a run against the rules. A rule is a function that yields a line for each breach."""

from tests.simulation.rules import lanes, permissions, prompts, queue, records, steps

RULES = (
    steps.mutations_run_first_in_order_and_alone,
    steps.no_more_than_the_window_is_in_flight,
    steps.the_window_slides,
    steps.results_come_by_dispatch_index,
    steps.each_call_has_exactly_one_result,
    steps.a_result_tells_what_happened,
    steps.landings_follow_the_batch_in_dispatch_order,
    permissions.nothing_mutates_without_permission,
    permissions.a_read_only_lane_never_mutates,
    permissions.a_worktree_lane_only_edits_and_never_asks,
    permissions.an_abandoned_mutation_blocks_others_only_while_it_runs,
    lanes.depth_is_one,
    lanes.a_stopped_lane_harms_nobody_else,
    lanes.a_lane_hands_back_what_it_had,
    lanes.a_lane_can_be_cancelled_alone,
    lanes.a_deadline_counts_only_the_lanes_own_time,
    lanes.a_lane_stops_at_its_token_budget,
    queue.a_change_lands_only_if_it_passed_as_merged,
    queue.the_queue_decides_as_if_it_went_one_by_one,
    queue.a_step_checks_no_files_twice_and_within_the_window,
    queue.every_change_is_settled_within_its_repairs,
    queue.a_cancel_during_a_check_lands_nothing,
    queue.a_failed_check_sends_the_model_back_three_times,
    queue.the_first_attempt_in_order_that_passes_wins,
    queue.an_attempt_that_cannot_win_is_stopped,
    queue.attempts_stay_within_the_window,
    prompts.cards_change_state_in_order,
    prompts.no_event_follows_the_end,
    prompts.a_lane_is_silent_unless_watched,
    prompts.nothing_starts_after_a_cancel,
    prompts.a_cancel_waits_for_a_tool_one_second_and_no_more,
    prompts.every_prompt_ends_and_says_why,
    prompts.nothing_is_left_running,
    prompts.no_actor_crashes,
    records.a_mutation_is_stored_as_started_before_it_starts,
    records.a_kill_loses_nothing_finished_and_hides_nothing_begun,
    records.the_records_give_back_the_conversation,
    records.the_records_give_back_all_usage,
    records.compaction_keeps_the_current_request,
)


def verdict(seed, history, rules=RULES):
    """What the run broke and how to see it again, or an empty text."""
    breaches = "".join(f"  {rule.__name__}: {breach}\n" for rule in rules for breach in rule(history))
    return breaches and f"Seed {seed} broke:\n{breaches}Replay it: python -m tests.simulation --seed {seed}"
