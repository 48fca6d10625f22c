"""What is sent: its shape, its order, and what a provider must never see."""

from collections.abc import Iterator

import pydantic
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from anvil.core.model import Remark
from anvil.core.records import OutputSchema
from anvil.core.values import Hint, Image, ModelReply, Resource, Text, ToolCall, ToolResult, Turn, UserMessage
from anvil.providers.api import Target
from anvil.providers.chat import ChatCompletions
from anvil.providers.presets import Provider
from anvil.providers.profiles import profile_of
from tests.providers import streams
from tests.providers.asking import HELLO, Asked, answered, in_turn
from tests.support.model_server import Refusal, calls, delta, says

SHAPES = {
    "openai::gpt-5": CompletionCreateParamsStreaming,
    "anthropic::claude-sonnet-5-6": MessageCreateParamsStreaming,
    "responses::gpt-6.2-sol": ResponseCreateParamsStreaming,
}
PICTURE = Image("image/png", "aW1hZ2U=")


def with_secrets(request):
    if request.path.endswith("/messages"):
        blocks = streams.thinking_block("PRIVATE", "SEALED"), streams.use_block("a", "{}")
        return streams.messages_stream(*blocks)
    if request.path.endswith("/responses"):
        return streams.responses_stream(streams.reasoning_item("PRIVATE", "SEALED"), streams.call_item("a"))
    call = {"id": "a", "function": {"name": "read", "arguments": "{}"}, "extra_content": {"sign": "SEALED"}}
    return [delta(reasoning_content="PRIVATE"), delta("tool_calls", tool_calls=[call])]


def unrolled(value):
    """Pydantic checks an ``Iterable`` only as it is read."""
    if isinstance(value, dict):
        return {key: unrolled(inner) for key, inner in value.items()}
    return [unrolled(inner) for inner in value] if isinstance(value, list | Iterator) else value


@pytest.mark.parametrize("name", SHAPES)
def test_the_makers_sdk_accepts_all_of_a_request(server, model, name):
    server.script = with_secrets
    foreign = ModelReply("Look.", calls=(ToolCall("x", "read", "{}"),), provider="other")
    entries = [
        UserMessage((Text("see"), PICTURE, Resource("file:///a", "A"), Hint(""))),
        Turn(foreign, (ToolResult("x", "Error: no", failed=True, images=(Image("image/png", "cmVzdWx0"),)),)),
        Turn(ModelReply()),
        HELLO,
    ]
    if not name.startswith("openai"):  # What it seals is not part of OpenAI's own format.
        entries.append(answered(Asked(model(name)).reply()))
    schema = OutputSchema("my report", {"type": "object"})
    Asked(model(name, "low"), *entries, allow_calls=False, schema=schema).reply()
    request, adapter = server.requests[-1], pydantic.TypeAdapter(SHAPES[name])
    assert unrolled(adapter.validate_python(request.body)) == request.body  # It drops unknown keys.
    assert all(word in request.text for word in (PICTURE.data, "cmVzdWx0", "json_schema", '"none"', '"low"'))


def test_the_makers_sdk_accepts_the_chunks_that_the_scripted_server_sends():
    parts = [*says("hi")[:-1], *calls(("read", {}))[:-1]]
    assert all(ChatCompletionChunk.model_validate_json(part.removeprefix(b"data: ")) for part in parts)


@pytest.mark.parametrize("maker", SHAPES)
@pytest.mark.parametrize("reader", SHAPES)
def test_reasoning_returns_only_to_the_provider_that_made_it(server, model, maker, reader):
    server.script = with_secrets
    Asked(model(reader), HELLO, answered(Asked(model(maker)).reply())).reply()
    sent = server.requests[1].text
    assert ("PRIVATE" in sent, "SEALED" in sent) == (maker == reader, maker == reader)
    assert "result of a" in sent


def test_reasoning_that_its_maker_disowns_is_left_out_from_then_on(server, model):
    disowned = Refusal(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    server.script = lambda request: disowned if "SEALED" in request.text else with_secrets(request)
    claude = model("anthropic::test")
    turn = answered(Asked(claude).reply())
    Asked(claude, HELLO, turn).reply()
    Asked(claude, HELLO, turn, HELLO).reply()
    assert ["SEALED" in request.text for request in server.requests] == [False, True, False, False]
    server.script = lambda request: disowned
    assert Asked(claude, HELLO, turn, HELLO).failure().kind == "rejected"


@pytest.mark.parametrize("name", SHAPES)
def test_each_request_extends_the_last_byte_for_byte(server, model, name):
    server.script = with_secrets
    line, entries = model(name), [HELLO]
    for step in range(3):
        entries.append(answered(Asked(line, *entries).reply()))
        if step == 1:
            line.release()
    first, second, third = (request.raw.removesuffix(b"]}") for request in server.requests)
    assert third.startswith(second)
    assert second.startswith(first)


def test_a_changed_history_is_written_afresh(server, model):
    line, summary = model(), UserMessage((Hint("summary"),))
    for entries in ([HELLO, HELLO], [summary, HELLO], [summary]):
        Asked(line, *entries).reply()
    assert [r.said_by("user") for r in server.requests] == [["hello"] * 2, ["summary", "hello"], ["summary"]]


@pytest.mark.parametrize(("signature", "order"), [(None, ["b", "a"]), ({"sign": "S"}, ["a", "b"])])
def test_chat_lists_calls_in_dispatch_order_unless_they_are_signed(server, model, signature, order):
    made = ToolCall("a", "read", "{}", signature), ToolCall("b", "write", "{}")
    Asked(model(), HELLO, answered(ModelReply(calls=made, provider="openai"))).reply()
    _, _, assistant, *results = server.requests[0].body["messages"]
    assert [call["id"] for call in assistant["tool_calls"]] == [r["tool_call_id"] for r in results] == order


def test_chat_returns_reasoning_in_the_fields_that_it_came_in(server, model):
    def fragment(**fields):
        detail = {"type": "reasoning.text", "index": 0, **fields}
        return delta(reasoning=fields.get("text"), reasoning_details=[detail])

    provider_data = {"type": "reasoning.encrypted", "index": 0, "data": "X"}
    parts = (
        fragment(text="h"),
        fragment(text="m"),
        fragment(signature="S"),
        delta(reasoning_details=[provider_data]),
    )
    server.script = in_turn([*parts, *says("so")])
    Asked(model(), HELLO, answered(Asked(model()).reply())).reply()
    details = [{"type": "reasoning.text", "index": 0, "text": "hm", "signature": "S"}, provider_data]
    expected = {"role": "assistant", "content": "so", "reasoning": "hm", "reasoning_details": details}
    assert server.requests[1].body["messages"][2] == expected


@pytest.mark.parametrize(
    ("name", "field"), [("gemini", "thought_signature"), ("deepseek", "reasoning_content")]
)
def test_another_models_calls_get_the_field_that_a_provider_insists_on(name, field):
    api = ChatCompletions(Target(Provider(name), "test", profile_of(Provider(name), "test")))
    assert field in str(api.turn_items(answered(ModelReply(calls=(ToolCall("a", "read", "{}"),)))))


def test_ids_and_names_that_an_api_would_refuse_are_mended(server, model):
    server.script = with_secrets
    made = ToolCall("functions.read:0", "multi.read", "{}"), ToolCall("functions.read.0", "", "{}")
    Asked(model("anthropic::test"), HELLO, answered(ModelReply(calls=made, provider="openai"))).reply()
    _, uses, results = (message["content"] for message in server.requests[0].body["messages"])
    ids = {use["id"] for use in uses if use["id"].isidentifier()}
    assert len(ids) == 2
    assert {result["tool_use_id"] for result in results} == ids
    assert [use["name"] for use in uses] == ["multi_read", "unnamed"]


@pytest.mark.parametrize(("read", "warnings"), [(4096, 1), (12_000, 0), (0, 0)])
def test_a_server_that_cuts_the_request_is_reported_once(server, model, read, warnings):
    server.script = lambda request: says("ok", input_tokens=read)
    line, long = model(), UserMessage((Text("word " * 10_000), Image("image/png", "A" * 500_000)))
    remarks = []
    for _ in range(2):
        asked = Asked(line, long)
        asked.reply()
        remarks += asked.of(Remark)
    assert ["has cut the request" in remark.text for remark in remarks] == [True] * warnings
