"""OpenAI's Responses API."""

import pytest

from anvil.core.model import TextArrived, ThoughtArrived
from anvil.core.values import ToolCall, Usage
from tests.providers.asking import HELLO, Asked, answered
from tests.providers.streams import call_item, message_item, reasoning_item, responses_stream

ITEMS = (
    reasoning_item("hm", "SEALED"),
    message_item("Reading.", phase="commentary"),
    call_item("a", path="a"),
    call_item("b"),
)


@pytest.mark.parametrize("part", [slice(None), slice(-1, None)], ids=["streamed", "only the last event"])
def test_a_reply_is_read_with_its_calls_and_usage(server, model, part):
    server.script = lambda request: responses_stream(*ITEMS)[part]
    asked = Asked(model("responses::test"))
    reply = asked.reply()
    assert reply.text == asked.joined(TextArrived) == "Reading."
    assert reply.reasoning == asked.joined(ThoughtArrived) == "hm"
    assert reply.calls == (ToolCall("a", "read", '{"path": "a"}'), ToolCall("b", "read", "{}"))
    assert (reply.usage, server.requests[0].path) == (Usage(7, 4, 5), "/v1/responses")


def test_a_reply_goes_back_as_it_came_and_nothing_is_stored(server, model):
    server.script = lambda request: responses_stream(*ITEMS)
    gpt = model("responses::gpt-6.2-sol", "high")
    asked = Asked(gpt)
    Asked(gpt, HELLO, answered(asked.reply())).reply()
    body = server.requests[1].body
    assert body["input"][2:6] == list(ITEMS)
    assert [item["call_id"] for item in body["input"][6:]] == ["b", "a"]
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert (body["reasoning"]["effort"], asked.joined(ThoughtArrived)) == ("high", "hm")


def test_reasoning_that_is_unsealed_or_led_to_nothing_does_not_go_back(server, model):
    items = reasoning_item("hm", None), message_item("So."), reasoning_item("and", "SEALED")
    server.script = lambda request: responses_stream(*items)
    gpt = model("responses::test")
    Asked(gpt, HELLO, answered(Asked(gpt).reply())).reply()
    assert server.requests[1].body["input"][2:] == [items[1]]


@pytest.mark.parametrize(
    ("reason", "stop"), [("max_output_tokens", "max_tokens"), ("content_filter", "refusal")]
)
def test_an_incomplete_response_says_why(server, model, reason, stop):
    details = {"reason": reason}
    server.script = lambda request: responses_stream(*ITEMS, status="incomplete", incomplete_details=details)
    assert Asked(model("responses::test")).reply().stop == stop


def test_a_refusal_is_shown(server, model):
    item = message_item("", content=[{"type": "refusal", "refusal": "No."}])
    server.script = lambda request: responses_stream(item)
    reply = Asked(model("responses::test")).reply()
    assert (reply.text, reply.stop) == ("No.", "refusal")


def test_a_failed_or_unfinished_response_is_a_failure(server, model):
    error = {"code": "server_error", "message": "BUSY"}
    server.script = lambda request: responses_stream(status="failed", error=error)
    assert (
        Asked(model("responses::test")).failure().message == "responses: the server reported an error: BUSY."
    )
    server.script = lambda request: responses_stream(*ITEMS)[:-1]
    assert "before the reply was complete" in Asked(model("responses::test")).failure().message
