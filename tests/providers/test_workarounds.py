"""A refusal that names its remedy costs one request, and no retry."""

import itertools

import pytest

from anvil.core.values import ModelReply, Text, ToolCall, Turn, UserMessage
from tests.providers.asking import HELLO, Asked, answered
from tests.providers.streams import (
    message_item,
    messages_stream,
    responses_stream,
    text_block,
    thinking_block,
)
from tests.support.model_server import Refusal, says

RESPONSE, MESSAGE = responses_stream(message_item("ok")), messages_stream(text_block("ok"))

# The model, what it refuses in a request, its words as users have reported them, and its answer otherwise.
CASES = {
    "an unverified organization": (
        "responses::gpt-6.2-sol",
        '"summary":"auto"',
        "Your organization must be verified to generate reasoning summaries.",
        RESPONSE,
    ),
    "a template without developers": ("responses::test", '"developer"', "Unexpected message role.", RESPONSE),
    "an alias of a recent Claude": (
        "anthropic::best",
        "budget_tokens",
        '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".',
        MESSAGE,
    ),
    "an alias of an old Claude": ("anthropic::best", ":32000", "max_tokens: 32000 > 8192", MESSAGE),
    "a strict gateway": (
        "anthropic::claude-opus-5",
        "eager_input",
        "tools.0.custom.eager_input_streaming: Extra inputs are not permitted",
        MESSAGE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_refused_option_is_left_out_from_then_on(server, providers, case):
    name, refused, words, answer = CASES[case]
    server.script = lambda request: Refusal(400, words) if refused in request.text else answer
    registry = providers(llm_retries=0)
    assert [Asked(registry.open(name, "high")).reply().text for _ in range(2)] == ["ok", "ok"]
    assert len(server.requests) == 3
    assert "Be brief." in server.requests[-1].text


def test_a_server_that_objects_whatever_is_sent_gets_an_end(server, model):
    words = itertools.cycle(case[2] for case in CASES.values())
    server.script = lambda request: Refusal(400, next(words))
    assert Asked(model("anthropic::best")).failure().kind == "rejected"
    assert len(server.requests) == len(CASES) + 1


@pytest.mark.parametrize(("name", "effort"), [("gpt-5.6", "none"), ("gpt-6.2-sol", None)])
def test_a_proxy_without_responses_is_asked_through_chat_completions(server, model, name, effort):
    server.script = lambda request: says("ok") if "chat" in request.path else Refusal(404, "Not found.")
    assert Asked(model(f"openai::{name}")).reply().text == "ok"
    assert server.requests[1].body.get("reasoning_effort") == effort


@pytest.mark.parametrize("status", [400, 500])
def test_roles_alternate_for_a_server_that_demands_it(server, model, status):
    def script(request):
        speakers = [
            m["role"] for m in request.body["messages"][1:] if m["role"] != "tool" and "tool_calls" not in m
        ]
        if speakers != (["user", "assistant"] * len(speakers))[: len(speakers)]:
            return Refusal(status, "Conversation roles must alternate user/assistant/user/assistant/...")
        return says("ok")

    server.script = script
    cancelled, said = answered(ModelReply(calls=(ToolCall("a", "read", "{}"),))), Turn(ModelReply("So."))
    history = HELLO, HELLO, cancelled, UserMessage((Text("again"),)), said, said, HELLO
    line = model()
    Asked(line, *history, Turn(Asked(line, *history).reply()), HELLO).reply()
    _, before, after = (request.body["messages"] for request in server.requests)
    assert after[: len(before)] == before


def test_thinking_that_claude_found_stale_in_pydantic_ai_is_never_sent_again(server, model):
    def script(request):
        if "STALE" in request.text:
            return Refusal(400, "messages.1.content.0: The block is bound to a different conversation.")
        return messages_stream(
            thinking_block("hm", "FRESH" if server.requests[1:] else "STALE"), text_block("ok")
        )

    server.script = script
    history = [HELLO]
    for _ in range(4):  # Each on a new line, as after a restart.
        history += [Turn(Asked(model("anthropic::test"), *history).reply()), HELLO]
    assert len(server.requests) == 5
    assert server.requests[-1].text.count("FRESH") == 2
