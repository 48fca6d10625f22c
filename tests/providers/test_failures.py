"""Every failure is one line that names the provider, the cause and what to change."""

import itertools

import pytest

from anvil.providers import api, timed_stream
from tests.providers.asking import KEY, Asked
from tests.support.model_server import CUT, ModelServer, Refusal, delta, ending, says, sse
from tests.support.waiting import PATIENCE

PAGE = b"<!DOCTYPE html>\n<html><title>Sign in</title>\n\n<body>...</body></html>"

FAILURES = {
    "wrong key": (Refusal(401, "Incorrect key"), "HTTP 401: Incorrect key. Check OPENAI_API_KEY."),
    "gemini's wrong key": (Refusal(400, b'[{"error": {"message": "API key not valid"}}]'), "OPENAI_API_KEY"),
    "unknown model": (Refusal(404, {"error": "model 'x' not found"}), "not found. Check --model"),
    "deepseek's unknown model": (Refusal(400, "Model Not Exist"), "Check --model"),
    "proxy's page": (Refusal(502, PAGE), "HTTP 502: an HTML page (Sign in)."),
    "page inside 200": (
        Refusal(200, PAGE),
        "not an event stream: an HTML page (Sign in). Check OPENAI_BASE_URL",
    ),
    "error inside 200": (Refusal(200, "BUSY"), "BUSY"),
    "error chunk": ([sse({"error": {"message": "BUSY"}}), *ending()], "BUSY"),
    "error event": ([b"event: error\ndata: BUSY\n\n", *ending()], "BUSY"),
    "error after the finish reason": ([delta("stop"), sse({"error": "BUSY"})], "BUSY"),
    "error in a choice": ([sse({"choices": [{"error": {"message": "BUSY"}}]}), *ending()], "BUSY"),
    "error as the finish reason": (ending("error"), "gave up"),
    "no ending": ([delta(content="hi")], "before the reply was complete"),
    "ends inside an event": ([delta(content="hi")[:30]], "before the reply was complete"),
    "nothing": ([], "before the reply was complete"),
    "cut": ([delta(content="hi"), CUT], "was lost"),
    "broken JSON": ([b"data: {oops\n\n", *ending()], "cannot be read: {oops"),
    "wrong shape": ([sse({"choices": 3}), *ending()], "cannot be read"),
    "deep nesting": ([b'data: {"error":' + b"[" * 100_000 + b"\n\n"], "cannot be read"),
    "terminal codes": (Refusal(400, b'{"message": "a\\u001b[2J\\nb\\ud800"}'), "a [2J b."),
    "huge error": (Refusal(500, b"x" * 1_000_000), "xxx…"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failure_is_one_clear_line(server, model, case):
    answer, expected = FAILURES[case]
    server.script = lambda request: answer
    line = model()
    message = Asked(line).failure().message
    assert message.startswith("openai: ")
    assert expected in message
    assert message.isprintable()
    assert len(message) < 700
    server.script = lambda request: says("ok")
    assert Asked(line).reply().text == "ok"


def test_an_absent_server_is_named_with_its_setting(model, dead_url):
    message = Asked(model(environ={"OPENAI_BASE_URL": dead_url})).failure().message
    assert f"openai: cannot connect to {dead_url[7:]}: Connection refused. Check OPENAI_BASE_URL" in message


@pytest.mark.parametrize("padding", [0, 490])
def test_a_key_that_the_server_echoes_is_hidden(server, model, padding):
    server.script = lambda request: Refusal(401, "x" * padding + KEY)
    assert KEY[:6] not in Asked(model()).failure().message


def test_a_redirect_is_not_followed(server, model):
    with ModelServer() as elsewhere:
        server.script = lambda request: Refusal(307, b"", {"Location": elsewhere.url})
        assert elsewhere.url in Asked(model()).failure().message
        assert not elsewhere.requests


OVERFLOWS = [
    {"message": "Too big.", "code": "context_length_exceeded"},
    {"message": "This model's maximum context length is 65536 tokens. However, you requested 70000 tokens"},
    {"message": "Your input exceeds the context window of this model."},
    {"message": "prompt is too long: 210000 tokens > 200000 maximum"},
    {"message": "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"},
    {"message": "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."},
    {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}},
    {"message": "The decoder prompt (length 5000) is longer than the maximum model length of 4096."},
    {"message": "Too big.", "type": "exceed_context_size_error"},
    {"message": "Context size has been exceeded.", "code": 500},
]


@pytest.mark.parametrize("error", OVERFLOWS)
@pytest.mark.parametrize("inside_stream", [False, True])
def test_an_overflow_is_known_in_each_providers_words(server, model, error, inside_stream):
    server.script = lambda request: (
        [sse({"error": error})] if inside_stream else Refusal(400, {"error": error})
    )
    assert Asked(model(llm_retries=3)).failure().kind == "overflow"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        (Refusal(413, b""), "too_large"),
        (Refusal(400, "This model does not take images."), "rejected"),
        (Refusal(400, "Image input: this model's endpoint has no vision."), "rejected"),
        (Refusal(429, "Please reduce the length of the messages, or wait."), "other"),
        (Refusal(401, "No."), "other"),
    ],
)
def test_a_refusal_has_its_kind(server, model, refusal, kind):
    server.script = lambda request: refusal
    assert Asked(model()).failure().kind == kind


@pytest.mark.parametrize(
    ("part", "limit"),
    [
        (b"x" * 65536, f"{timed_stream.MAX_EVENT_BYTES >> 20} MiB"),
        (delta(reasoning="x" * 65536), f"{api.MAX_REPLY_CHARACTERS:,}"),
        (delta(tool_calls=[{"function": {"name": "read", "arguments": "{}"}}] * 500), "the limit"),
    ],
    ids=["event", "reply", "calls"],
)
def test_an_endless_answer_is_refused_at_the_limit(server, model, part, limit):
    server.script = lambda request: itertools.repeat(part)
    assert limit in Asked(model()).failure().message
    assert server.requests[0].hung_up.wait(PATIENCE)


def test_a_404_from_an_address_with_no_version_points_that_out(server, command, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.script = lambda request: Refusal(404, "no such route")
    assert "OPENAI_BASE_URL (it usually ends in /v1)" in command("-p", "go", "--model", "openai::x").stderr
