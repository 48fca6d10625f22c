"""Anthropic's Messages API."""

import pytest
from msgspec.structs import replace

from anvil.core.model import TextArrived, ThoughtArrived
from anvil.core.values import ToolCall, Usage
from tests.providers.asking import HELLO, KEY, Asked, answered
from tests.providers.streams import messages_stream, text_block, thinking_block, use_block
from tests.support.model_server import HOLD, sse

REDACTED = {"type": "redacted_thinking", "data": "SEALED"}
BLOCKS = (
    thinking_block("hm", "SIG"),
    text_block("First "),
    use_block("a", '{"path"', ': "a"}'),
    (REDACTED,),
    text_block("then"),
    use_block("b"),
)


def test_a_reply_is_read_with_its_thoughts_calls_and_usage(server, model):
    server.script = lambda request: [sse({"type": "ping"}, "ping"), *messages_stream(*BLOCKS), HOLD]
    asked = Asked(model("anthropic::test"))
    reply = asked.reply()
    assert (asked.joined(ThoughtArrived), asked.joined(TextArrived)) == ("hm", "First then")
    assert reply.calls == (ToolCall("a", "read", '{"path": "a"}'), ToolCall("b", "read", ""))
    assert reply.usage == Usage(7, 4, 5)
    (request,) = server.requests
    assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", f"{KEY}-anthropic")


def test_a_reply_goes_back_in_its_own_order_with_the_repaired_calls(server, model):
    server.script = lambda request: messages_stream(*BLOCKS, stop="tool_use")
    claude = model("anthropic::test")
    reply = Asked(claude).reply()
    repaired = replace(reply, calls=(reply.calls[0], ToolCall("b2", "read", "{}")))
    Asked(claude, HELLO, answered(repaired)).reply()
    _, assistant, results = server.requests[1].body["messages"]
    assert assistant["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "SIG"},
        {"type": "text", "text": "First "},
        {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "a"}},
        REDACTED,
        {"type": "text", "text": "then"},
        {"type": "tool_use", "id": "b2", "name": "read", "input": {}},
    ]
    assert [block["tool_use_id"] for block in results["content"]] == ["b2", "a"]


def test_thinking_that_was_cut_off_unsigned_does_not_go_back(server, model):
    server.script = lambda request: messages_stream(text_block("so"), thinking_block("h"), stop="max_tokens")
    claude = model("anthropic::test")
    reply = Asked(claude).reply()
    Asked(claude, HELLO, answered(reply), HELLO).reply()
    assert reply.stop == "max_tokens"
    assert server.requests[1].body["messages"][1]["content"] == [{"type": "text", "text": "so"}]


def test_a_stream_without_a_stop_reason_has_failed(server, model):
    server.script = lambda request: messages_stream(text_block("so"))[:-2]
    assert "before the reply was complete" in Asked(model("anthropic::test")).failure().message


def test_the_system_prompt_and_the_conversation_are_marked_for_the_cache(server, model):
    server.script = lambda request: messages_stream()
    Asked(model("anthropic::test")).reply()
    body = server.requests[0].body
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(
    ("name", "thinking", "output"),
    [
        ("claude-sonnet-5-6", {"type": "adaptive", "display": "summarized"}, {"effort": "high"}),
        ("claude-haiku-4-5", {"type": "enabled", "budget_tokens": 16000}, None),
        ("claude-3-haiku", None, None),
    ],
)
def test_an_effort_takes_the_form_that_the_model_knows(server, model, name, thinking, output):
    server.script = lambda request: messages_stream()
    Asked(model(f"anthropic::{name}", "high")).reply()
    body = server.requests[0].body
    assert (body.get("thinking"), body.get("output_config")) == (thinking, output)
