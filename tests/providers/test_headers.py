"""A provider's own headers, and which addresses bypass a proxy."""

import pytest

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import ProviderSettings, Settings
from anvil.core.errors import ConfigError
from anvil.core.redaction import Redactor
from anvil.providers.network import Network
from anvil.providers.presets import Provider
from tests.providers.asking import Asked
from tests.support.model_server import Refusal


@pytest.fixture
def with_headers(server, providers):
    def make(headers, **environ):
        own = {"mine": ProviderSettings(base_url=server.url, headers=headers)}
        return providers(environ, providers=own, llm_retries=0)

    return make


def test_headers_go_to_their_provider_alone_and_win_over_anvils(server, with_headers):
    registry = with_headers(
        {"Api-Key": "${GATE}", "User-Agent": "mine/${V} $V"}, GATE=" open-sesame\n", V="2"
    )
    for name in ("mine::test", "openai::test"):
        Asked(registry.open(name, None)).reply()
    mine, other = (request.headers for request in server.requests)
    assert (mine["api-key"], mine["user-agent"]) == ("open-sesame", "mine/2 $V")
    assert server.gets[0][1]["api-key"] == "open-sesame"
    assert "api-key" not in other


def test_header_values_are_treated_as_keys(server, with_headers):
    headers = {"Authorization": "Bearer written-here", "X-Gate": "id=${GATE}", "Accept": "application/json"}
    registry = with_headers(headers, GATE="open-sesame", COPY="open-sesame")
    server.script = lambda request: Refusal(401, "written-here open-sesame application/json")
    message = Asked(registry.open("mine::test", None)).failure().message
    assert message.endswith("[redacted] [redacted] application/json. Check providers.mine.headers.")
    assert not {"GATE", "COPY"} & registry.environ_without_keys().keys()


@pytest.mark.parametrize(
    ("environ", "cause"),
    [({}, "needs the environment variable GATE"), ({"GATE": "SECRET\r\nX-Other: 1"}, "holds a line break")],
)
def test_a_bad_variable_stops_only_the_provider_that_needs_it(server, with_headers, environ, cause):
    registry = with_headers({"api-key": "${GATE}"}, **environ)
    with pytest.raises(ConfigError, match=f"providers.mine.headers.api-key {cause}") as raised:
        registry.open("mine::test", None)
    assert "SECRET" not in str(raised.value)
    assert Asked(registry.open("openai::test", None)).reply().text == "done"


@pytest.mark.parametrize("headers", [{"api-key: SECRET": ""}, {"a": "${A:-SECRET}"}, {"Content-Length": "1"}])
def test_a_header_that_cannot_be_right_is_refused_at_once(with_headers, headers):
    with pytest.raises(ConfigError, match=r"providers\.mine\.headers") as raised:
        with_headers(headers)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        ("192.0.2.7", True),
        ("[2001:db8::7]", True),
        ("192.0.2.200", False),
        ("box", False),
        ("a.lan", True),
        ("a.tls", False),
    ],
)
def test_a_range_in_no_proxy_is_honoured(event_loop, dead_url, home, host, is_direct):
    environ = {
        "HTTP_PROXY": dead_url,
        "NO_PROXY": ".corp, 192.0.2.0/25,2001:db8::/64,http://*.lan,https://a.tls",
    }
    network = Network(Settings(), environ, AppDirs(home, home, home), event_loop, Redactor())
    provider = Provider("mine", base_url=f"http://{host}")
    network.prepare(provider)
    assert (type(network.connect(provider)).__name__ == "PooledTransport") is is_direct  # Nothing is dialled.
