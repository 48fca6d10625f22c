"""Chat Completions as real servers speak it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.core.model import TextArrived, ThoughtArrived
from anvil.core.values import Usage
from anvil.providers.chat import CallAssembler, Function, Piece
from tests.providers.asking import Asked
from tests.support.model_server import CUT, HOLD, Pause, delta, ending, says, sse

A, B = '{"path": "a"}', '{"path": "b"}'
DONE = b"data: [DONE]\n\n"


def piece(name=None, arguments=None, **head):
    return delta(tool_calls=[{**head, "function": {"name": name, "arguments": arguments}}])


TWO_READS = {
    "index always 0": [piece("read", A, index=0, id="a"), piece("read", B, index=0, id="b")],
    "no index": [piece("read", A[:4], id="a"), piece(None, A[4:]), piece("read", B, id="b")],
    "no ids": [piece("read", A, index=0), piece("read", B, index=1, id="")],
    "neither": [piece("read", A), piece("read", ""), piece(None, B)],
    "one id": [piece("read", A, index=0, id="x"), piece("read", B, index=1, id="x")],
    "one id and one index": [piece("read", A, index=0, id="x"), piece("read", B, index=0, id="x")],
    "late id": [
        piece("read", A[:4], index=0),
        piece(None, A[4:], index=0, id="a"),
        piece("read", B, index=1),
    ],
    "late name": [piece(None, A, index=0, id="a"), piece("read", index=0), piece("read", B, index=1)],
    "split name": [piece("re", index=0, id="a"), piece("ad", A, index=0), piece("read", B, index=1)],
    "new id for each piece": [
        piece("read", A[:4], id="1"),
        piece("", A[4:], id="2"),
        piece("read", B, id="3"),
    ],
    "index only at first": [piece("read", index=3, id="a"), piece(None, A), piece("read", B, index=7)],
    "object arguments": [piece("read", json.loads(A), index=0), piece("read", json.loads(B), index=1)],
    "placeholder arguments": [piece("read", {}, index=0), piece(None, A, index=0), piece("read", B, index=1)],
    "repeated head": [
        *(piece("read", part, index=0, id="a") for part in ("", A[:4], A[4:], "")),
        piece("read", B, index=1, id="b"),
    ],
    "repeated whole": [*[piece("read", A, index=0, id="a")] * 2, piece("read", B, index=1, id="b")],
    "interleaved by index": [
        piece("read", A[:4], index=0, id="a"),
        piece("read", B[:4], index=1, id="b"),
        piece(None, A[4:], index=0),
        piece(None, B[4:], index=1),
    ],
    "interleaved by id": [
        piece("read", A[:4], index=0, id="a"),
        piece("read", B[:4], index=0, id="b"),
        piece(None, A[4:], index=0, id="a"),
        piece(None, B[4:], index=0, id="b"),
    ],
}


@pytest.mark.parametrize("dialect", TWO_READS)
def test_every_dialect_gives_the_same_two_calls(server, model, dialect):
    server.script = lambda request: [*TWO_READS[dialect], *ending("stop")]
    calls = Asked(model()).reply().calls
    assert [(call.name, call.arguments) for call in calls] == [("read", A), ("read", B)]


@given(
    st.lists(
        st.dictionaries(st.text("{}a", max_size=2), st.text('{}" a'), min_size=1), min_size=1, max_size=4
    ),
    st.sampled_from(["counted", "zero", "absent"]),
    st.booleans(),
    st.booleans(),
    st.integers(1, 9),
)
def test_calls_survive_any_mix_of_missing_fields(wanted, indexes, has_ids, repeats_head, size):
    assembler = CallAssembler()
    for number, arguments in enumerate(map(json.dumps, wanted)):
        index = {"counted": number, "zero": 0, "absent": None}[indexes]
        for start in range(0, len(arguments), size):
            head = repeats_head or start == 0
            function = Function("read" if head else None, arguments[start : start + size])
            assembler.add(Piece(index, f"c{number}" if head and has_ids else None, function))
    assert [json.loads(call.arguments) for call in assembler.calls()] == wanted


def test_calls_without_arguments_stay_apart(server, model):
    server.script = lambda request: [piece("one", "", index=0), piece("two", index=0), *ending("tool_calls")]
    assert [(c.name, c.arguments) for c in Asked(model()).reply().calls] == [("one", ""), ("two", "")]


FRAMINGS = {
    "no done": [delta(content="hi"), delta("stop")],
    "no finish reason": [delta(content="hi"), DONE],
    "cut after the finish reason": [delta(content="hi"), delta("stop"), CUT],
    "open after the finish reason": [delta(content="hi"), delta("stop"), HOLD],
    "open after done": [*says("hi"), HOLD],
    "nonsense after done": [*says("hi"), b"data: {oops\n\n"],
    "last event not ended": [delta("stop", content="hi").rstrip()],
    "empty finish reasons": [delta("", content="h"), delta("", content="i"), DONE],
    "calls promised but none made": [delta(content="hi"), *ending("tool_calls")],
    "noise": [b": wait\n\n", b"data:\n\n", sse({"choices": None}), sse({"choices": [{}]}), *says("hi")],
    "bom and crlf": [b"\xef\xbb\xbf", *(part.replace(b"\n", b"\r\n") for part in says("hi"))],
    "content in parts": [delta(content=[{"type": "text", "text": "hi"}]), DONE],
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_complete_reply_stands_however_it_is_framed(server, model, framing):
    server.script = lambda request: FRAMINGS[framing]
    reply = Asked(model()).reply()
    assert (reply.text, reply.stop, reply.calls) == ("hi", "end_turn", ())


def test_text_survives_a_split_at_every_byte(server, model):
    text = "a\u2028b\u0085c 🙂 é"
    split = [part for byte in delta(content=text) for part in (bytes([byte]), Pause(0.001))]
    server.script = lambda request: [*split, DONE]
    asked = Asked(model())
    assert asked.reply().text == asked.joined(TextArrived) == text


def test_half_an_emoji_waits_for_the_other_and_a_lone_half_is_replaced(server, model):
    first, second = (delta(content="@").replace(b"@", half) for half in (rb"\ud83d", rb"\ude42 \ude42!"))
    server.script = lambda request: [first, Pause(0.02), second, DONE]
    asked = Asked(model())
    assert asked.reply().text == asked.joined(TextArrived) == "🙂 \ufffd!"


def test_thoughts_and_text_keep_their_order(server, model):
    server.script = lambda request: [delta(reasoning="hm"), delta(content="so"), delta(reasoning="ah"), DONE]
    asked = Asked(model())
    assert asked.reply().reasoning == "hmah"
    assert asked.events[:-1] == [ThoughtArrived("hm"), TextArrived("so"), ThoughtArrived("ah")]


@pytest.mark.parametrize(("finish", "stop"), [("length", "max_tokens"), ("content_filter", "refusal")])
def test_the_finish_reason_becomes_the_stop(server, model, finish, stop):
    server.script = lambda request: [piece("read", A[:4], index=0), *ending(finish)]
    assert Asked(model()).reply().stop == stop


@pytest.mark.parametrize(
    "cached", [{"prompt_tokens_details": {"cached_tokens": 7}}, {"prompt_cache_hit_tokens": 7}]
)
def test_usage_after_the_finish_reason_is_counted(server, model, cached):
    usage = sse({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2, **cached}})
    server.script = lambda request: [delta("stop"), Pause(0.05), usage, DONE]
    assert Asked(model()).reply().usage == Usage(10, 7, 2)
