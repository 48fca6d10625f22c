import pytest

import anvil
from tests.support.model_server import HOLD, Refusal, calls, delta, ending, says
from tests.support.scripts import lane_of, read, task
from tests.support.waiting import PATIENCE, eventually

LIMIT = 60_000
OVERFLOW = Refusal(400, {"error": {"message": "too long", "code": "context_length_exceeded"}})


class SmallModel:
    """Reads every file in turn, and refuses a request of more than ``LIMIT`` bytes."""

    def __init__(self, repo, files=25, size=6000):
        for number in range(files):
            (repo / str(number)).write_text(f"FILE {number}. " + "word " * (size // 5))
        self.unread, self.refusals, self.summaries = list(range(files)), 0, 0
        self.bytes_per_token = 4
        self.summary = lambda: says("THE SUMMARY")

    def __call__(self, request):
        if len(request.raw) > LIMIT:
            self.refusals += 1
            return OVERFLOW
        if "Summarize" in request.said_by("user")[-1]:
            self.summaries += 1
            return self.summary()
        if request.said_by("user")[0] == "delegate":
            return says(request.results[0]) if request.turn else calls(task("THE GOAL"))
        tokens = int(len(request.raw) / self.bytes_per_token)
        return calls(read(str(self.unread.pop(0))), input_tokens=tokens) if self.unread else says("all read")


@pytest.fixture
def small(model, repo):
    model.script = SmallModel(repo)
    return model.script


def test_history_is_summarized_before_it_overflows_and_the_store_keeps_it_whole(open_session, model, small):
    session = open_session(context_window=LIMIT // 4, store=True)
    events = list(session.prompt("THE GOAL"))
    last = model.requests[-1]
    assert (small.refusals, events[-1].result.text) == (0, "all read")
    assert "".join(event.text for event in events if isinstance(event, anvil.TextDelta)) == "all read"
    assert last.said_by("user")[0] == "THE GOAL"
    assert "THE SUMMARY" in last.said_by("user")[1]
    assert last.results[-1] == "FILE 24. " + "word " * 1200
    assert sum(isinstance(event, anvil.CallFinished) for event in session.history()) == 25


def test_no_request_parts_a_call_from_its_result(open_session, model, small):
    open_session(context_window=LIMIT // 4).run("THE GOAL")
    assert small.summaries > 1
    for messages in (request.body["messages"] for request in model.requests):
        made = [call["id"] for message in messages for call in message.get("tool_calls", [])]
        assert made == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


def test_an_unknown_window_is_learned_from_two_overflows(open_session, small):
    assert open_session().run("THE GOAL").text == "all read"
    assert small.refusals == 2
    assert small.summaries > 2


def test_one_chance_overflow_does_not_shrink_the_window(open_session, model, small):
    small.unread, refusals = [0, 1, 2, 3, 4, 5, 6], [OVERFLOW]
    model.script = lambda request: refusals.pop() if request.turn == 2 and refusals else small(request)
    events = list(open_session(context_window=200_000).prompt("THE GOAL"))
    assert small.summaries == 1
    assert {event.size for event in events if isinstance(event, anvil.UsageUpdated)} == {200_000}


def test_text_that_is_dense_in_tokens_is_summarized_in_time(open_session, small):
    small.bytes_per_token = 1.5
    assert open_session(context_window=int(LIMIT / 1.5)).run("THE GOAL").text == "all read"
    assert small.refusals == 0


def test_a_lane_is_compacted_too(open_session, model, small):
    assert open_session(context_window=LIMIT // 4).run("delegate").text == "all read"
    assert lane_of(model.requests[-2]) == "THE GOAL"
    assert "THE SUMMARY" in model.requests[-2].text


def test_a_summary_is_not_a_turn(open_session, small):
    assert open_session(context_window=LIMIT // 4, max_turns=26).run("THE GOAL").stop_reason == "end_turn"


@pytest.mark.parametrize("window", [None, LIMIT // 4])
def test_the_results_of_a_step_that_is_larger_than_the_window_are_shortened(
    open_session, model, repo, window
):
    small = SmallModel(repo, files=2, size=45_000)
    first = iter([calls(read("0"), read("1"))])
    small.unread = []
    model.script = lambda request: next(first, None) or small(request)
    assert open_session(context_window=window).run("THE GOAL").text == "all read"
    assert [result[:7] for result in model.requests[-1].results] == ["FILE 0.", "FILE 1."]
    assert all("ask for less" in result for result in model.requests[-1].results)
    assert small.summaries == 0


def test_a_summary_can_be_cancelled_and_is_tried_again(open_session, model, small):
    small.summary = lambda: [HOLD]
    session = open_session(context_window=LIMIT // 4)
    reply = session.prompt("THE GOAL")
    eventually(lambda: small.summaries)
    reply.cancel()
    assert reply.result().stop_reason == "cancelled"
    assert model.requests[-1].hung_up.wait(PATIENCE)
    small.summary = lambda: says("THE SUMMARY")
    assert session.run("go on").text == "all read"


def test_an_empty_summary_never_replaces_the_history(open_session, model, small):
    small.summary = lambda: says("")
    with pytest.raises(anvil.PromptError, match="empty summary"):
        open_session().run("THE GOAL")


def test_a_prompt_too_large_for_the_model_fails_once_and_the_next_one_works(open_session, small):
    small.unread = []
    session = open_session()
    with pytest.raises(anvil.PromptError, match="too long"):
        session.run("word " * 20 * LIMIT)
    assert session.run("a short one").text == "all read"


def test_compact_summarizes_on_demand(open_session, model, small):
    small.unread = [0]
    session = open_session()
    assert session.run("/compact").text == "There is nothing to compact."
    session.run("THE GOAL")
    assert session.run("/compact keep the file names").text.startswith("Compacted")
    assert "keep the file names" in model.requests[-1].text
    session.run("next")
    assert "THE SUMMARY" in model.requests[-1].text
    assert "FILE 0" not in model.requests[-1].text


@pytest.mark.parametrize(("finish", "cause"), [("content_filter", "refused"), ("length", "cut off")])
def test_a_summary_that_is_refused_or_cut_off_replaces_nothing(open_session, model, small, finish, cause):
    small.unread, small.summary = [0], lambda: [delta(content="I"), *ending(finish)]
    session = open_session()
    session.run("THE GOAL")
    with pytest.raises(anvil.PromptError, match=cause):
        session.run("/compact")
    session.run("next")
    assert "FILE 0" in model.requests[-1].text


def test_after_an_overflow_a_summary_that_is_cut_off_is_used_with_a_warning(open_session, small):
    small.summary = lambda: [delta(content="THE SUMM"), *ending("length")]
    *events, end = open_session().prompt("THE GOAL")
    assert end.result.text == "all read"
    assert any(isinstance(event, anvil.Notice) and "cut off" in event.text for event in events)


def test_a_model_that_cuts_every_summary_off_still_stays_in_its_window(open_session, small):
    small.summary = lambda: [delta(content="THE SUMM"), *ending("length")]
    assert open_session(context_window=LIMIT // 6).run("THE GOAL").text == "all read"
    assert small.refusals == 0
