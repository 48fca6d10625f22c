"""What the loop does with the replies of a real HTTP server."""

import contextlib
import json

import pytest

import anvil
from tests.support.model_server import CUT, HOLD, Refusal, calls, delta, ending, says, sse
from tests.support.scripts import in_turn, read, task, write


def raw_call(name, arguments, call_id="a", index=0):
    return delta(
        tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]
    )


def sent_calls(request):
    return [call for message in request.body["messages"] for call in message.get("tool_calls", [])]


def test_each_request_extends_the_one_before_byte_for_byte(open_session, model):
    model.script = in_turn(calls(read("a"), write("a")), says("ok"), calls(read("a")))
    session = open_session()
    session.run("first")
    session.run("second")
    assert len(model.requests) == 4
    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert after.raw.startswith(before.raw.removesuffix(b"]}"))


def test_the_first_request_is_under_8800_bytes(open_session, model):
    open_session().run("go")
    assert len(model.requests[0].tools) == 13
    assert len(model.requests[0].raw) < 8800


def test_the_nth_result_answers_the_nth_call(open_session, model):
    model.script = in_turn(calls(read("a"), write("a")))
    open_session().run("go")
    request = model.requests[1]
    assert [call["function"]["name"] for call in sent_calls(request)] == ["write_file", "read_file"]
    answered = [message["tool_call_id"] for message in request.body["messages"] if message["role"] == "tool"]
    assert answered == [call["id"] for call in sent_calls(request)]


@pytest.mark.parametrize("arguments", ['{"file_path": "a', "[1]", '"text"', '{"a":' * 5000])
def test_arguments_that_are_no_object_fail_the_call_and_never_reach_the_history(
    open_session, model, arguments
):
    model.script = in_turn([raw_call("write_file", arguments), *ending("tool_calls")])
    assert open_session().run("go").text == "done"
    assert model.requests[1].results[0].startswith("Error: The arguments must be one JSON object")
    assert sent_calls(model.requests[1])[0]["function"]["arguments"] == "{}"


def test_ids_and_names_are_mended_before_they_go_back(open_session, model):
    step = [raw_call("a.b c", "{}", "same"), raw_call("glob", "", "same", 1), *ending("tool_calls")]
    model.script = in_turn(step, step)
    open_session().run("go")
    sent = sent_calls(model.requests[2])
    assert len({call["id"] for call in sent}) == 4
    assert sent[0]["function"]["name"] == "a_b_c"


def test_no_call_of_a_reply_that_was_cut_off_runs(open_session, model, repo):
    whole = raw_call("write_file", json.dumps({"file_path": "a", "content": "x"}))
    model.script = in_turn(
        [whole, raw_call("write_file", '{"file_path": "b", "cont', "b", 1), *ending("length")]
    )
    assert open_session().run("go").stop_reason == "end_turn"
    assert ["not run" in result for result in model.requests[1].results] == [True, True]
    assert not (repo / "a").exists()


def test_the_turn_limit_is_counted_for_each_prompt(open_session, model):
    model.script = lambda request: calls(read(str(request.turn)))
    session = open_session(max_turns=2)
    assert [session.run("go").stop_reason for _ in range(2)] == ["max_turn_requests"] * 2
    assert len(model.requests) == 4


def test_a_lane_is_told_to_answer_on_its_last_turn_and_an_answer_then_is_a_success(open_session, model):
    model.script = in_turn(calls(task(0)), lanes=lambda _, r: says("found") if r.turn else calls(read("a")))
    open_session(max_turns=2).run("go")
    _, first, last, root = model.requests
    assert ["last turn" in request.text for request in (first, last, root)] == [False, True, False]
    assert root.results == ["found"]


def test_a_step_that_repeats_a_third_time_gets_a_note(open_session, model):
    model.script = lambda request: calls(read("missing")) if request.turn < 3 else says("done")
    open_session().run("go")
    assert ["repeated the same step" in request.text for request in model.requests] == [False] * 3 + [True]


def test_usage_is_summed_over_the_prompt_and_its_lanes(open_session, model):
    model.script = in_turn(calls(task(0), task(1)))
    assert open_session().run("go").usage == anvil.Usage(input_tokens=4000, output_tokens=20)


def test_text_that_the_user_saw_before_a_cancel_stays_in_the_history(open_session, model):
    model.script = in_turn([delta(content="Half a"), HOLD])
    session = open_session()
    reply = session.prompt("go")
    next(event for event in reply if isinstance(event, anvil.TextDelta))
    reply.cancel()
    assert reply.result() == anvil.Result("Half a", "cancelled")
    session.run("go on")
    assert model.requests[1].said_by("assistant") == ["Half a"]


def test_a_silent_lane_is_retried_even_after_text(open_session, model):
    attempts = iter([[delta(content="lost "), CUT], says("whole")])
    model.script = in_turn(calls(task(0)), lanes=lambda *_: next(attempts))
    open_session().run("go")
    assert model.requests[-1].results == ["whole"]


@pytest.mark.parametrize("refusal", [Refusal(400, "no image"), Refusal(500, "image input is not supported")])
def test_an_image_that_the_model_refuses_does_not_end_the_session(open_session, model, refusal):
    model.script = lambda request: refusal if "image_url" in request.text else says("ok")
    session = open_session()
    session.run(["look", anvil.Image("image/png", "AAAA")])
    assert "An image was left out" in model.requests[-1].text
    assert session.run("never mind").text == "ok"


@pytest.mark.parametrize(
    ("cause", "next_model", "kept"),
    [("bad temperature", "test", True), ("too many images", "test", False), ("no lists", "other", False)],
)
def test_an_image_that_the_model_took_outlasts_an_unrelated_refusal(
    open_session, model, cause, next_model, kept
):
    model.script = lambda request: Refusal(400, cause) if len(model.requests) == 2 else says("ok")
    session = open_session()
    session.run(["look", anvil.Image("image/png", "AAAA")])
    session.model = f"openai::{next_model}"
    with pytest.raises(anvil.PromptError, match=cause) if kept else contextlib.nullcontext():
        session.run("again")
    session.run("and again")
    assert ("image_url" in model.requests[-1].text) == kept


def test_an_image_that_the_model_no_longer_takes_goes_at_the_second_refusal(open_session, model):
    session = open_session()
    session.run(["look", anvil.Image("image/png", "AAAA")])
    model.script = lambda request: Refusal(400, "text only") if "image_url" in request.text else says("ok")
    with pytest.raises(anvil.PromptError, match="text only"):
        session.run("again")
    assert session.run("and again").text == "ok"


def test_tokens_that_come_with_an_error_count(open_session, model):
    model.script = lambda request: [sse({"error": {"message": "no"}, "usage": {"prompt_tokens": 500}})]
    *_, end = open_session().prompt("go")
    assert (end.result.stop_reason, end.result.usage.input_tokens) == ("error", 500)


def test_tokens_count_even_if_their_request_is_retried_or_cancelled(open_session, model):
    begun = sse({"choices": [], "usage": {"prompt_tokens": 500, "completion_tokens": 0}})
    model.script = lambda request: (
        [begun, CUT] if len(model.requests) == 1 else [begun, delta(content="a"), HOLD]
    )
    reply = open_session().prompt("go")
    for event in reply:
        if isinstance(event, anvil.TextDelta):
            reply.cancel()
    assert (reply.result().stop_reason, reply.result().usage.input_tokens) == ("cancelled", 1000)
