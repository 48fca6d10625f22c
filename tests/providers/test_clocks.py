"""The idle and stall clocks, and the pause that stops them."""

import itertools
import re
import time

import pytest

from anvil.core.model import TextArrived
from tests.providers.asking import Asked
from tests.providers.streams import (
    call_item,
    messages_stream,
    reasoning_item,
    responses_stream,
    thinking_block,
    use_block,
)
from tests.support.model_server import Pause, delta, says, sse
from tests.support.waiting import PATIENCE, eventually

NOISE = [b": ping\n\n", sse({"type": "ping"}), delta(role="assistant", content=""), Pause(0.02)]


@pytest.mark.parametrize(
    ("name", "opening", "clock"),
    [
        ("openai", [], "idle"),
        ("openai", [delta(content="hi")], "stall"),
        ("openai", [delta(reasoning="hm")], "stall"),
        ("openai", [delta(tool_calls=[{"function": {"name": "read"}}])], "idle"),
        ("openai", [delta(tool_calls=[{"function": {"name": "read", "arguments": "{"}}])], "stall"),
        ("openai", [delta(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}])], "idle"),
        ("anthropic", messages_stream(use_block("a", "{"))[:2], "idle"),
        ("anthropic", messages_stream(use_block("a", "{"))[:3], "stall"),
        ("anthropic", messages_stream(thinking_block("hm"))[:2], "idle"),
        ("responses", responses_stream(call_item("a"))[:2], "idle"),
        ("responses", responses_stream(call_item("a"))[:3], "stall"),
        ("responses", responses_stream(reasoning_item("", "SEALED") | {"summary": []})[:3], "idle"),
        ("anthropic", messages_stream()[:1], "idle"),
        ("responses", responses_stream()[:1], "idle"),
    ],
)
def test_noise_does_not_hold_off_a_clock(server, model, name, opening, clock):
    server.script = lambda request: itertools.chain(opening, itertools.cycle(NOISE))
    asked = Asked(model(f"{name}::test", **{f"llm_{clock}_timeout_secs": 1}))
    assert re.search(f" 1 s.*raise --llm-{clock}-timeout-secs", asked.failure().message)
    assert server.requests[0].hung_up.wait(PATIENCE)


def test_neither_clock_is_a_deadline(server, model):
    server.script = lambda request: [*[delta(content="x"), Pause(0.1)] * 22, *says()]
    assert Asked(model(llm_idle_timeout_secs=2, llm_stall_timeout_secs=2)).reply().text == "x" * 22


def test_nothing_is_sent_while_paused_and_the_wait_is_not_timed(server, model):
    asked = Asked(model(llm_idle_timeout_secs=2), unpaused=False)
    time.sleep(2.1)
    assert not server.requests
    asked.unpaused.set()
    assert asked.reply().text == "done"


def test_nothing_is_read_while_paused_and_the_wait_is_not_timed(server, model):
    asked = Asked(model(llm_stall_timeout_secs=2), unpaused=False)
    one, *rest = says("one ", "two")
    server.script = lambda request: [
        asked.unpaused.clear,
        one,
        lambda: eventually(lambda: asked.events),
        *rest,
    ]
    asked.unpaused.set()
    eventually(lambda: asked.events)
    time.sleep(2.1)
    assert asked.events == [TextArrived("one ")]
    asked.unpaused.set()
    assert asked.reply().text == "one two"
