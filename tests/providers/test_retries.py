"""Which failures are tried again, and when."""

import email.utils
import time

import pytest

from anvil.core.model import Retrying
from tests.providers.asking import Asked, in_turn
from tests.support.model_server import CUT, HOLD, Refusal, delta, says, sse
from tests.support.waiting import eventually

TRANSIENT = {
    "408": Refusal(408, "slow"),
    "429": Refusal(429, "busy"),
    "502": Refusal(502, "busy"),
    "overloaded inside the stream": [sse({"error": {"type": "overloaded_error"}}, "error")],
    "cut after thoughts": [delta(reasoning="hm"), CUT],
    "cut inside a call": [delta(tool_calls=[{"function": {"name": "read", "arguments": "{"}}]), CUT],
}


def first_wait(asked):
    (retrying,) = eventually(lambda: asked.of(Retrying))
    asked.source.cancel()
    return retrying.delay


@pytest.mark.parametrize("case", TRANSIENT)
def test_a_passing_failure_is_retried_and_leaves_no_trace(server, model, case):
    server.script = in_turn(TRANSIENT[case], says("ok"))
    asked = Asked(model(llm_retries=1))
    reply = asked.reply()
    assert (reply.text, reply.reasoning, reply.calls) == ("ok", "", ())
    assert [retrying.attempt for retrying in asked.of(Retrying)] == [1]
    assert server.requests[0].raw == server.requests[1].raw


def test_retries_run_out(server, model):
    server.script = lambda request: Refusal(500, "BUSY")
    assert "BUSY" in Asked(model(llm_retries=1)).failure().message
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "answer",
    [Refusal(400, "no"), Refusal(401, "no"), [delta(content="hi"), CUT], [HOLD]],
    ids=["400", "401", "cut after text", "timeout"],
)
def test_other_failures_are_final(server, model, answer):
    server.script = lambda request: answer
    Asked(model(llm_retries=3, llm_idle_timeout_secs=2)).failure()
    assert len(server.requests) == 1


def test_text_that_nobody_saw_does_not_stop_a_retry(server, model):
    server.script = in_turn([delta(content="hi"), CUT], says("ok"))
    assert Asked(model(llm_retries=1), shown=False).reply().text == "ok"


def test_lanes_that_meet_one_rate_limit_wait_it_out_and_return_apart(server, model):
    server.script = lambda request: Refusal(429, "busy", {"Retry-After": 30})
    delays = {first_wait(Asked(model(llm_retries=1))) for _ in range(6)}
    assert len(delays) == 6
    assert all(30 <= delay <= 31 for delay in delays)


def test_retry_after_may_be_a_date(server, model):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    server.script = lambda request: Refusal(503, "busy", {"Retry-After": date})
    assert 70 < first_wait(Asked(model(llm_retries=1))) < 101


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "Thu, 01 Jan 1970 00:00:00 GMT"])
def test_a_senseless_retry_after_is_ignored(server, model, value):
    server.script = lambda request: Refusal(503, "busy", {"Retry-After": value})
    assert 0 < first_wait(Asked(model(llm_retries=1))) < 1


def test_a_retry_after_of_a_day_fails_at_once(server, model):
    server.script = lambda request: Refusal(429, "quota", {"Retry-After": 86400})
    assert "Retry-After of 86400 s" in Asked(model(llm_retries=3)).failure().message


def test_a_cancel_ends_the_wait(server, model):
    server.script = in_turn(Refusal(502, "busy", {"Retry-After": 2}), says("ok"))
    asked = Asked(model(llm_retries=1))
    time.sleep(first_wait(asked) + 0.1)
    assert (len(server.requests), len(asked.events)) == (1, 1)
