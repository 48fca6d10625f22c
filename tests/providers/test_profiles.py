"""Each family is asked as its maker wants, whatever name it goes by. Each test names its source."""

import threading

import pytest

from anvil.config.settings import ProviderSettings
from anvil.core.cancel_token import CancelToken
from anvil.core.model import Remark, TextArrived
from anvil.core.values import ModelReply
from anvil.providers import listing
from anvil.providers.back_off import SessionMemory
from anvil.providers.presets import find_providers
from anvil.providers.profiles import nearest_effort, profile_of
from tests.providers.asking import HELLO, KEY, Asked, answered
from tests.providers.streams import message_item, messages_stream, responses_stream, text_block
from tests.support.model_server import Refusal, says
from tests.support.waiting import PATIENCE, eventually

PROVIDERS = find_providers({}, {})
ANSWERS = {
    "/v1/responses": responses_stream(message_item("ok")),
    "/v1/messages": messages_stream(text_block("ok")),
    "/v1/chat/completions": says("ok"),
}


@pytest.fixture(autouse=True)
def speaks_every_api(server):
    server.script = lambda request: ANSWERS[request.path]


def profile(name):
    provider, _, model = name.partition("::")
    return profile_of(PROVIDERS[provider], model)


@pytest.mark.parametrize(
    ("name", "effort", "path"),
    [
        ("gpt-6.2-sol", None, "responses"),
        ("gpt-5.5", "high", "responses"),
        ("gpt-5.5", None, "chat/completions"),
        ("gpt-5", "high", "chat/completions"),
    ],
)
def test_a_gpt_whose_tools_chat_refuses_in_pydantic_ai_goes_through_responses(
    server, model, name, effort, path
):
    Asked(model(f"openai::{name}", effort)).reply()
    (request,) = server.requests
    assert request.path == f"/v1/{path}"
    assert request.body.get("reasoning", {}).get("effort", request.body.get("reasoning_effort")) == effort


def test_with_only_a_key_for_openai_the_default_reasons_through_responses(providers):
    assert providers({"OPENAI_BASE_URL": None}).choose(CancelToken()) == "responses::gpt-6.2-sol"
    assert providers().default() == "openai::gpt-5.5"


def test_the_system_prompt_leads_the_input_where_pydantic_ai_found_that_gpt_caches_it(server, model):
    gpt = model("responses::gpt-6.2-sol")
    Asked(gpt, HELLO, answered(Asked(gpt).reply()), HELLO).reply()
    first, second = (request.body for request in server.requests)
    marked = {"type": "input_text", "text": "Be brief.", "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert first["input"][0] == {"type": "message", "role": "developer", "content": [marked]}
    assert "instructions" not in first
    assert first["prompt_cache_key"] == second["prompt_cache_key"]


@pytest.mark.parametrize(
    "name", ["claude-opus-5-5", "global.anthropic.claude-opus-5-5-v1:0", "vertex/claude-opus-5.5@20260901"]
)
def test_claude_is_known_under_a_clouds_name_and_streams_calls_as_the_sdk_allows(server, model, name):
    claude = model(f"anthropic::{name}", "high")
    assert Asked(claude).reply().usage.cost_usd > 0
    body = server.requests[0].body
    assert (body["max_tokens"], body["thinking"]["type"], claude.traits.family) == (
        64_000,
        "adaptive",
        "claude",
    )
    assert body["tools"][0]["eager_input_streaming"] is True


@pytest.mark.parametrize(
    ("name", "caches"),
    [("openrouter/auto", True), ("~anthropic/claude-opus-latest", True), ("qwen/qwen3", False)],
)
def test_what_may_be_claude_on_openrouter_is_asked_to_cache(name, caches):
    assert profile(f"openrouter::{name}").caches_on_request is caches


@pytest.mark.parametrize(
    ("name", "wanted", "sent"),
    [
        ("responses::gpt-6.2-sol", "none", "low"),
        ("responses::gpt-5.6", "max", "max"),
        ("responses::gpt-5.5", "max", "xhigh"),
        ("responses::gpt-5.5", "minimal", "low"),
        ("anthropic::claude-opus-4-6", "xhigh", "max"),
        ("deepseek::deepseek-flash", "medium", "high"),
        ("openai::gpt-4o", "high", None),
        ("openai::unknown", "max", "max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_pydantic_ai_lists(name, wanted, sent):
    assert nearest_effort(profile(name), wanted) == sent


def test_a_session_is_told_once_that_its_effort_was_changed(providers):
    registry, session = providers(), SessionMemory()
    root, lane = (Asked(registry.open("openai::gpt-5", "max", session)) for _ in range(2))
    root.reply(), lane.reply()
    (remark,) = root.of(Remark) + lane.of(Remark)
    assert "effort max. Using high" in remark.text


@pytest.mark.parametrize(
    ("name", "is_very_small"),
    [
        ("local::granite-4.0-350m", True),
        ("openai::HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("ollama::qwen3:0.6b", True),
        ("openai::llama-3.2-1b-instruct", True),
        ("openai::Qwen2.5-7B-Instruct-1M", False),
        ("openai::qwen3-30b-a3b", False),
        ("openai::minimax-m2", False),
    ],
)
def test_a_very_small_model_is_known_by_its_name(name, is_very_small):
    assert profile(name).traits.is_very_small is is_very_small


def test_a_listed_window_is_used_without_listing_first_and_is_asked_for_once(server, providers):
    server.pages["/v1/models"] = Refusal(200, {"data": [{"id": "deepseek-v4", "max_model_len": 5000}]})
    registry = providers()
    for _ in range(2):
        Asked(model := registry.open("openai::deepseek-v4", None)).reply()
        assert model.context_window == 5000
    assert providers(context_window=9).open("openai::deepseek-v4", None).context_window == 9
    assert len(server.gets) == 1


@pytest.mark.parametrize(("listed", "window"), [({"max_model_len": 5000}, 5000), ({}, 1_000_000)])
def test_the_first_request_does_not_wait_for_the_window_but_its_ending_does(
    server, providers, monkeypatch, listed, window
):
    monkeypatch.setattr(listing, "_SECONDS_FOR_LIMITS", PATIENCE)
    answer, page = threading.Event(), Refusal(200, {"data": [{"id": "deepseek-v4", **listed}]})
    server.pages["/v1/models"] = lambda: answer.wait(PATIENCE) and page
    registry = providers()
    cancelled, asked = (Asked(model := registry.open("openai::deepseek-v4", None)) for _ in range(2))
    eventually(lambda: cancelled.of(TextArrived) and asked.of(TextArrived))
    cancelled.source.cancel()
    assert (model.context_window, asked.of(ModelReply)) == (None, [])
    answer.set()
    asked.reply()
    assert model.context_window == window


def test_an_alias_gets_the_limits_that_the_anthropic_sdks_model_info_gives(server, model):
    listed = {"id": "best", "max_input_tokens": 500_000, "max_tokens": 48_000}
    server.pages["/v1/models"] = Refusal(200, {"data": [listed]})
    alias = model("anthropic::best")
    Asked(alias).reply()
    assert (alias.context_window, server.requests[0].body["max_tokens"]) == (500_000, 48_000)


def test_a_listing_leaves_out_what_cannot_chat(server, providers):
    names = ["gpt-image-2", "gpt-realtime", "sora-2", "imagen-4", "veo-3.1", "gpt-4o-audio-preview", "gpt-5"]
    server.pages["/v1/models"] = Refusal(200, {"data": [{"id": name} for name in names]})
    assert [m.id for m in providers().listing().models if m.id.startswith("openai")] == ["openai::gpt-5"]


def test_a_gateways_token_is_sent_as_the_anthropic_sdk_sends_it_and_is_hidden(server, providers):
    registry = providers({"ANTHROPIC_AUTH_TOKEN": "token-of-the-gateway"})
    Asked(registry.open("anthropic::test", None)).reply()
    headers = server.requests[0].headers
    assert (headers["authorization"], headers.get("x-api-key")) == ("Bearer token-of-the-gateway", None)
    assert not {"ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"} & registry.environ_without_keys().keys()
    assert registry.redact(f"token-of-the-gateway {KEY}-anthropic") == "[redacted] [redacted]"


def test_the_advice_for_ones_own_provider_names_its_own_setting(server, model):
    server.script = lambda request: Refusal(
        400, "Function tools are not supported. Please use /v1/responses."
    )
    own = {"azure": ProviderSettings(base_url=server.url)}
    message = Asked(model("azure::gpt-6.2-sol", providers=own)).failure().message
    assert message.endswith("Set providers.azure.api to responses.")
