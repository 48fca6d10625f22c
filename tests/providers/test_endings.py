"""How a reply ends: what the loop is told of it, and what is thought rather than answer."""

import random

import pytest

from anvil.core.model import Remark, TextArrived, ThoughtArrived
from anvil.providers.api import ThinkTags
from tests.providers.asking import KEY, Asked
from tests.providers.streams import (
    call_item,
    message_item,
    messages_stream,
    responses_stream,
    text_block,
    use_block,
)
from tests.support.model_server import Refusal, delta, ending, says, sse

CALL = delta(tool_calls=[{"id": "a", "function": {"name": "read", "arguments": "{}"}}])


# The bare reasons are those in litellm's core_helpers.py. No official page has Gemini's prefixed ones.
@pytest.mark.parametrize(
    ("reason", "stop", "malformed"),
    [
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "end_turn", True),
        ("UNEXPECTED_TOOL_CALL", "end_turn", True),
        ("content_filter: PROHIBITED_CONTENT", "refusal", False),
        ("RECITATION", "refusal", False),
        ("OTHER", "refusal", False),
    ],
)
def test_a_finish_that_is_no_success_says_what_it_is(server, model, reason, stop, malformed):
    server.script = lambda request: [CALL, *ending(reason)]
    reply = Asked(model()).reply()
    assert (reply.stop, reply.malformed, reply.explanation) == (stop, malformed, reason)
    assert bool(reply.calls) != malformed


@pytest.mark.parametrize(("reason", "warnings"), [("eos_token", 0), ("STOP", 0), ("bored", 1)])
def test_an_unknown_finish_is_pointed_out(server, model, reason, warnings):
    server.script = lambda request: [delta(content="hi"), *ending(reason)]
    asked = Asked(model())
    assert asked.reply().text == "hi"
    assert [reason in remark.text for remark in asked.of(Remark)] == [True] * warnings


def test_calls_that_failed_their_schema_are_not_run_as_the_anthropic_sdk_demands(server, model):
    server.script = lambda request: messages_stream(use_block("a", "{}"), stop="schema_enforcement_failed")
    reply = Asked(model("anthropic::test")).reply()
    assert (reply.calls, reply.malformed) == ((), True)


def test_a_refusal_keeps_its_explanation_from_the_anthropic_sdks_stop_details(server, model):
    details = {"type": "refusal", "category": "cyber", "explanation": f"Not\nthat, {KEY}."}
    refusal = sse({"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}})
    server.script = lambda request: [*messages_stream(text_block("I"))[:-2], refusal]
    reply = Asked(model("anthropic::test")).reply()
    assert (reply.stop, reply.explanation) == ("refusal", "Not that, [redacted].")


def test_a_call_that_responses_never_closed_is_still_a_cut_call(server, model):
    *start, _, _ = responses_stream(call_item("a", path="x"))
    server.script = lambda request: [*start, responses_stream(status="incomplete")[-1]]
    reply = Asked(model("responses::test")).reply()
    assert (reply.stop, len(reply.calls)) == ("max_tokens", 1)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (
            "The response was filtered due to the prompt triggering Azure OpenAI's content management",
            "filtered",
        ),
        (
            "Output blocked by content filtering policy",
            "filtered",
        ),  # These two are in litellm, as is Cerebras.
        ("Current length is 9000 while limit is 8192", "overflow"),
        ("However, the model is loaded with context length of only 4096 tokens", "overflow"),  # LM Studio
        ("invalid params, context window exceeds limit (2013)", "overflow"),  # MiniMax
        ("prompt token count of 70000 exceeds the limit of 64000", "overflow"),  # Copilot
        ("the input length exceeds the context length", "overflow"),  # Ollama 0.24
    ],
)
def test_a_filter_and_an_overflow_are_told_from_other_rejections(server, model, words, kind):
    server.script = lambda request: Refusal(400, words)
    assert Asked(model()).failure().kind == kind


def test_a_comment_that_a_proxy_wrapped_as_data_is_skipped(server, model):
    server.script = lambda request: [b"data: : wait\n\n", *says("ok")]
    assert Asked(model()).reply().text == "ok"


THINKING = {
    "openai": says("<thi", "nk>hm</th", "ink>\n\n", "Yes."),
    "anthropic": messages_stream(text_block("<think>hm</think>Yes.")),
    "responses": responses_stream(message_item("<think>hm</think>Yes.")),
}


def test_an_answer_that_only_looks_like_the_start_of_a_tag_is_shown(server, model):
    server.script = lambda request: says("<")
    asked = Asked(model())
    assert asked.reply().text == asked.joined(TextArrived) == "<"


@pytest.mark.parametrize("api", THINKING)
def test_a_leading_think_block_streams_as_thought(server, model, api):
    server.script = lambda request: THINKING[api]
    asked = Asked(model(f"{api}::test"))
    assert (asked.reply().reasoning, asked.reply().text) == ("hm", "Yes.")
    assert (asked.joined(ThoughtArrived), asked.joined(TextArrived)) == ("hm", "Yes.")


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ("\n<think>a < b </t <</think>\n yes </think>", "a < b </t <", "yes </think>"),
        ("<think>never closed</thi", "never closed</thi", ""),
        ("Write <think>x</think>.", "", "Write <think>x</think>."),
        ("  <thing>", "", "  <thing>"),
        (" <thi", "", " <thi"),
    ],
)
def test_think_tags_are_found_however_the_text_is_split(text, thought, answer):
    dice = random.Random(1)
    for _ in range(200):
        tags, cuts = ThinkTags(), sorted(dice.choices(range(len(text)), k=5))
        pieces = [
            tags.add(text[start:end]) for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)
        ]
        thoughts, said = zip(*pieces, tags.end(), strict=True)
        assert ("".join(thoughts), "".join(said)) == (thought, answer)
