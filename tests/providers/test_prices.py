"""What one request costs."""

import calendar
import time

import pytest

from anvil.config.settings import PriceSettings, ProviderSettings
from anvil.core.errors import ConfigError
from anvil.core.values import Usage
from anvil.providers.api import Target
from anvil.providers.chat import ChatReader
from anvil.providers.presets import Provider
from anvil.providers.profiles import list_price, profile_of
from tests.providers.asking import Asked
from tests.providers.streams import messages_stream, text_block
from tests.support.model_server import delta, says, sse

RATES = PriceSettings(input=1e6, output=2e6, cached_input=1e5, cache_write=1.25e6)


def counted(**usage):
    return lambda request: [delta("stop", content="ok"), sse({"usage": usage}), b"data: [DONE]\n\n"]


def test_reads_from_the_cache_and_writes_to_it_have_their_own_rates(server, model):
    server.script = lambda request: messages_stream(text_block("ok"))  # 1 plain, 2 written, 4 read, 5 out.
    reply = Asked(model("anthropic::test", prices={"Anthropic::test": RATES})).reply()
    assert reply.usage == Usage(7, 4, 5, pytest.approx(1 + 2.5 + 0.4 + 10))


def test_thinking_that_gemini_counts_only_in_the_total_is_output_as_in_pydantic_ai(server, model):
    details = {"cache_write_tokens": 4}
    server.script = counted(
        prompt_tokens=10, completion_tokens=2, total_tokens=42, prompt_tokens_details=details
    )
    assert Asked(model(prices={"responses::test": RATES})).reply().usage == Usage(10, 0, 32, 6 + 5 + 64)


def test_a_server_that_counts_nothing_still_runs_up_a_cost(server, model):
    server.script = counted()
    assert Asked(model(prices={"openai::test": RATES})).reply().usage.cost_usd > 10


def test_a_list_price_follows_the_model_to_any_provider(server, model):
    server.script = lambda request: says("ok", input_tokens=1000, output_tokens=100)
    own = {"mine": ProviderSettings(base_url=server.url)}
    names = "openai::gpt-5-2025-08-07", "mine::gpt-5", "mine::global.openai.gpt-5", "openai::gpt-5-unheard-of"
    costs = [Asked(model(name, providers=own)).reply().usage.cost_usd for name in names]
    assert costs == [0.00225, 0.00225, 0.00225, None]


@pytest.mark.parametrize(("day", "hour", "dollars"), [(30, 2, 0.3), (30, 5, 0.15), (27, 2, 0.15)])
def test_deepseek_costs_half_outside_its_weekday_peaks(monkeypatch, day, hour, dollars):
    monkeypatch.setattr(time, "time", lambda: calendar.timegm((2026, 12, day, hour, 0, 0)))
    assert list_price("deepseek-flash").of(1_000_000, 0) == dollars


def test_a_long_request_pays_the_higher_rates_that_litellm_lists():
    price = list_price("gpt-6.2-sol")
    assert (price.of(200_000, 1000), price.of(300_000, 1000)) == (0.41, 1.215)


@pytest.mark.parametrize(("own_key", "cost"), [("false", 0.25), ("true", 1.25)])
def test_openrouter_says_what_a_request_cost(own_key, cost):
    provider = Provider("openrouter")
    reader = ChatReader(Target(provider, "auto", profile_of(provider, "openrouter/auto")), print)
    bill = f'"cost": 0.25, "is_byok": {own_key}, "cost_details": {{"upstream_inference_cost": 1}}'
    reader.feed(f'{{"usage": {{"prompt_tokens": 9, {bill}}}}}')
    assert reader.usage == Usage(9, 0, 0, cost)


def test_one_unknown_price_makes_a_sum_unknown_and_nothing_used_does_not():
    priced, unpriced = Usage(1, 0, 1, 0.1), Usage(1, 0, 1)
    assert (Usage() + priced + Usage() + priced + priced).cost_usd == 0.3
    assert (priced + unpriced + priced).cost_usd is (unpriced + priced).cost_usd is None


@pytest.mark.parametrize("key", ["gpt-5", "openai:gpt-5", "opnai::gpt-5"])
def test_a_price_for_no_model_is_an_error(providers, key):
    with pytest.raises(ConfigError, match="must be provider::name"):
        providers(prices={key: RATES})
