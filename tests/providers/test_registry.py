"""Naming, choosing and listing models, and whose key goes where."""

import pytest

from anvil.config.settings import ProviderSettings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.providers.presets import find_providers
from anvil.providers.registry import ModelInfo
from tests.providers.asking import KEY, Asked
from tests.support.model_server import Refusal

NO_KEYS = dict.fromkeys(["OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"])
ONLY_OPENAI = NO_KEYS | {"OPENAI_API_KEY": KEY, "OLLAMA_HOST": None}


def page(*models):
    return Refusal(200, {"data": list(models)})


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("openai", "openai::gpt-6.2-sol"),
        (" Anthropic :: Claude-X ", "anthropic::Claude-X"),
        ("ollama::qwen3:8b", "ollama::qwen3:8b"),
        ("local", "local::granite-4.0-350m"),
        ("llama3:8b", "openai::llama3:8b"),
    ],
)
def test_a_name_is_completed(providers, name, full):
    assert providers(ONLY_OPENAI).qualify(name) == full


@pytest.mark.parametrize(
    ("name", "environ", "advice"),
    [
        ("opnai::x", {}, "The providers are openai, anthropic"),
        ("openai:x", {}, "two colons: openai::x"),
        ("x", {}, "openai::x or anthropic::x"),
        ("x", NO_KEYS | {"OLLAMA_HOST": None}, "no provider is configured"),
        (" ", {}, "empty"),
    ],
)
def test_a_name_that_cannot_be_completed_says_what_to_write(providers, name, environ, advice):
    with pytest.raises(ConfigError, match=advice):
        providers(environ).qualify(name)


def test_the_default_is_the_setting_and_then_the_first_provider_with_a_key(providers, caplog):
    assert providers(model="anthropic::x").choose(CancelToken()) == "anthropic::x"
    assert providers(NO_KEYS).default() is None
    assert not caplog.messages
    registry = providers({"OPENAI_API_KEY": " ", "GEMINI_API_KEY": KEY})
    assert {registry.choose(CancelToken()) for _ in range(2)} == {"anthropic::claude-sonnet-5-6"}
    assert ["anthropic::claude-sonnet-5-6" in message for message in caplog.messages] == [True]


def test_without_a_key_a_running_ollama_is_chosen_and_the_embedded_model_never(server, providers):
    with pytest.raises(ConfigError, match="--model local"):
        providers(NO_KEYS).choose(CancelToken())
    server.pages["/v1/models"] = page({"id": "nomic-embed-text"}, {"id": "qwen3:8b"})
    assert providers(NO_KEYS | {"OLLAMA_HOST": server.url}).choose(CancelToken()) == "ollama::qwen3:8b"


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434/v1"),
        (":99", "http://127.0.0.1:99/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/ollama/", "https://box/ollama/v1"),
        ("box:99/v1", "http://box:99/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url):
    assert find_providers({}, {"OLLAMA_HOST": host})["ollama"].base_url == url


def test_a_key_goes_only_to_its_own_provider(server, model):
    own = {
        "keyed": ProviderSettings(base_url=f"{server.url}/keyed/?version=1", api_key_env="MY_KEY"),
        "open": ProviderSettings(base_url=server.url),
    }
    environ = {"MY_KEY": " mine\r\n", "OLLAMA_HOST": server.url}
    for name in ("openai", "keyed", "open", "ollama"):
        Asked(model(f"{name}::test", environ=environ, providers=own)).reply()
    sent = [request.headers.get("authorization") for request in server.requests]
    assert sent == [f"Bearer {KEY}", "Bearer mine", None, None]
    assert server.requests[1].path == "/keyed/chat/completions?version=1"


def test_a_server_of_ones_own_needs_no_openai_key(model):
    assert Asked(model(environ={"OPENAI_API_KEY": None})).reply().text == "done"


@pytest.mark.parametrize(
    ("environ", "advice"),
    [
        (NO_KEYS, "Set OPENAI_API_KEY"),
        ({"OPENAI_API_KEY": "SECRET\nSECRET"}, "OPENAI_API_KEY holds"),
        ({"OPENAI_API_KEY": "“SECRET”"}, "OPENAI_API_KEY holds"),
        ({"OPENAI_BASE_URL": "localhost:80/v1"}, "OPENAI_BASE_URL"),
        ({"OPENAI_BASE_URL": "http://host:port/v1"}, "OPENAI_BASE_URL"),
    ],
)
def test_a_bad_key_or_address_is_named_and_not_shown(model, environ, advice):
    with pytest.raises(ConfigError, match=advice) as raised:
        model(environ=environ)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("OpenAI", {}), ("a::b", {}), ("mine", {"base_url": "host/v1"}), ("mine", {"api_key_env": "sk-SECRET"})],
)
def test_a_bad_provider_entry_is_refused(providers, dead_url, name, fields):
    with pytest.raises(ConfigError, match="providers") as raised:
        providers(providers={name: ProviderSettings(**{"base_url": dead_url, **fields})})
    assert "SECRET" not in str(raised.value)


def test_every_key_is_known_and_hidden_but_a_placeholder_is_left(providers, dead_url):
    own = {"mine": ProviderSettings(base_url=dead_url, api_key_env="MY_KEY")}
    environ = {"MY_KEY": "sk-1234", "GEMINI_API_KEY": "none", "COPY": "sk-1234", "PATH": "/opt/sk-1234/bin"}
    registry = providers(environ, providers=own)
    assert registry.environ_without_keys().keys() & environ.keys() == {"PATH"}
    assert registry.redact(f"{KEY}-anthropic sk-1234 none") == "[redacted] sk-1234 none"


@pytest.mark.parametrize(("name", "sent"), [("gpt-5", "high"), ("unknown", "high"), ("gpt-4o", None)])
def test_an_effort_is_sent_unless_the_model_is_known_to_refuse_it(server, model, name, sent):
    Asked(model(f"openai::{name}", "high")).reply()
    assert server.requests[0].body.get("reasoning_effort") == sent


def test_a_misspelt_effort_is_refused(model):
    with pytest.raises(ConfigError, match="reasoning_effort"):
        model(effort="hgih")


def test_the_window_is_the_setting_or_else_the_familys(model):
    assert model("openai::gpt-4o-mini", environ={"OPENAI_BASE_URL": None}).context_window == 128_000
    assert model("openai::gpt-4o-mini", context_window=9).context_window == 9
    assert model("openai::unknown").context_window is None


def test_a_listing_has_each_providers_models_or_its_problem(server, providers):
    server.pages["/mine/models"] = page({"id": "big", "max_model_len": 5000}, {"id": "a\x1bb"})
    server.pages["/v1/models"] = Refusal(401, f"bad {KEY}")
    own = {"mine": ProviderSettings(base_url=f"{server.url}/mine")}
    registry = providers(providers=own, model_aliases={"fast": "mine::small", "wrong": "nobody::x"})
    listing = registry.listing()
    assert [m for m in listing.models if not m.id.startswith("local")] == [ModelInfo("mine::big", 5000)]
    assert [line.split(":")[0] for line in listing.problems] == ["openai", "anthropic", "responses", "ollama"]
    assert KEY not in str(listing)
    assert {"openai::gpt-5.5", "mine::small", "mine::big"} <= set(registry.choices())
