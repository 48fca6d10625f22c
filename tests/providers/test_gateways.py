"""Keys from commands, and the proxies, certificates and gateways between a company and its model."""

import ssl
import subprocess
import time

import pytest

from anvil.config.settings import ProviderSettings
from anvil.core.errors import ConfigError
from anvil.core.model import Retrying
from tests.providers.asking import Asked, in_turn
from tests.providers.streams import messages_stream, text_block
from tests.support.model_server import HOLD, Refusal, delta, says, sse


@pytest.fixture
def corp(providers, server, home):
    """Makes a registry whose provider ``corp`` gets a new key from each run of its command."""

    def make(command="echo >> runs; echo token-number-$(($(wc -l < runs)))", **more):
        entry = ProviderSettings(base_url=f"{server.url}/v1", api_key_command=command, **more)
        return providers(providers={"corp": entry}, llm_retries=0)

    return make


def keys_sent(server):
    return [request.headers["authorization"][-1] for request in server.requests]


def test_lanes_whose_key_is_refused_share_one_new_run(corp, server):
    server.script = lambda r: Refusal(401, "expired") if r.headers["authorization"][-1] == "1" else says("ok")
    registry = corp()
    lanes = [Asked(registry.open("corp::test", None)) for _ in range(6)]
    assert [lane.reply().text for lane in lanes] == ["ok"] * 6
    assert set(keys_sent(server)) == {"1", "2"}


def test_a_new_key_that_is_refused_too_fails_and_is_not_shown(corp, server):
    server.script = lambda request: Refusal(401, f"{request.headers['authorization']} is wrong")
    message = Asked(corp().open("corp::test", None)).failure().message
    assert keys_sent(server) == ["1", "2"]
    assert "token-number" not in message
    assert "api_key_command" in message


def test_a_key_is_renewed_after_its_time(corp, server, monkeypatch):
    line, now = corp(api_key_ttl_secs=3600).open("corp::test", None), time.time
    Asked(line).reply()
    Asked(line).reply()
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    Asked(line).reply()
    assert keys_sent(server) == ["1", "1", "2"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("echo half-a-secret-1; echo 'Log in first' >&2; exit 3", "exit code 3: Log in first"),
        ("true", "printed no key"),
        ("echo Your key: half-a-secret-1", "the key alone"),
    ],
)
def test_a_command_that_fails_shows_its_error_and_never_its_output(corp, server, command, said):
    message = Asked(corp(command).open("corp::test", None)).failure().message
    assert said in message
    assert "half-a-secret" not in message
    assert not server.requests


def test_a_built_in_provider_takes_a_command_whose_output_has_a_bom_and_crlf(server, model):
    entry = ProviderSettings(api_key_command=r"printf '\357\273\277fresh-key-1\r\n'")
    Asked(model(providers={"openai": entry})).reply()
    assert server.requests[0].headers["authorization"] == "Bearer fresh-key-1"


def test_the_sdks_header_variables_are_sent_and_kept_secret(server, providers):
    registry = providers(
        {"OPENAI_CUSTOM_HEADERS": "X-Key: gate-${A}-0123\r\nX-Team: blue", "OPENAI_ORG_ID": "org-1"}
    )
    Asked(registry.open("openai::test", None)).reply()
    headers = server.requests[0].headers
    assert [headers[name] for name in ("x-key", "x-team", "openai-organization")] == [
        "gate-${A}-0123",
        "blue",
        "org-1",
    ]
    assert registry.redact("gate-${A}-0123") == "[redacted]"
    assert "OPENAI_CUSTOM_HEADERS" not in registry.environ_without_keys()


def test_an_error_names_its_request_id(server, model):
    server.script = lambda request: Refusal(400, "no", {"x-request-id": "req_77"})
    assert "request id req_77" in Asked(model()).failure().message


def test_a_proxy_that_wants_a_password_is_named_and_not_asked_again(server, model):
    server.script = lambda request: Refusal(407, "who?")
    environ = {"HTTP_PROXY": server.url, "OPENAI_BASE_URL": "http://model.invalid/v1"}
    message = Asked(model(environ=environ, llm_retries=3)).failure().message
    assert f"the proxy 127.0.0.1:{server.server_port}: 407" in message
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "failure",
    [
        Refusal(529, "Overloaded", {"Retry-After-Ms": 1}),
        Refusal(503, "busy", {"Retry-After-Ms": 1}),
        Refusal(402, "In flight", {"Retry-After-Ms": 1}),
    ],
    ids=["529", "503", "402"],
)
def test_an_overload_uses_up_no_retries(server, model, failure):
    server.script = in_turn(failure, failure, says("ok"))
    assert len((asked := Asked(model(llm_retries=1))).reply().text) == len(asked.of(Retrying)) == 2


@pytest.mark.slow
def test_a_stall_is_retried_only_before_any_text(server, model):
    server.script = in_turn([delta(reasoning="hm"), HOLD], [delta(content="hi"), HOLD])
    assert "stalled" in Asked(model(llm_retries=3, llm_stall_timeout_secs=0.3)).failure().message
    assert len(server.requests) == 2


@pytest.mark.parametrize(("code", "kind"), [("image_parse_error", "rejected"), ("bio_policy", "filtered")])
def test_a_code_inside_a_stream_has_its_meaning(server, model, code, kind):
    server.script = lambda r: [
        sse({"type": "response.failed", "response": {"error": {"code": code, "message": "no"}}})
    ]
    assert Asked(model("responses::test")).failure().kind == kind


def test_claude_behind_a_gateway_is_cached_and_priced_until_the_gateway_refuses_the_mark(server, model):
    server.script = lambda r: (
        Refusal(400, "Unknown: cache_control") if "cache_control" in r.body else says("ok")
    )
    entry = ProviderSettings(base_url=f"{server.url}/v1", models={"best": "claude-sonnet-5-6"})
    reply = Asked(model("corp::best", providers={"corp": entry})).reply()
    assert ["cache_control" in request.body for request in server.requests] == [True, False]
    assert reply.usage.cost_usd == pytest.approx((1000 * 2 + 5 * 10) / 1e6)


def test_the_hour_long_cache_is_asked_for_and_priced(server, model):
    server.script = lambda request: messages_stream(text_block("ok"))
    usual, hour = (Asked(model("anthropic", cache_ttl=ttl)).reply().usage.cost_usd for ttl in ("5m", "1h"))
    assert [request.text.count('"ttl":"1h"') for request in server.requests] == [0, 2]
    assert hour - usual == pytest.approx(2 * (4 - 2.5) / 1e6)


def test_a_client_certificate_is_shown_to_a_server_that_node_is_told_to_trust(server, model, home):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    more = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{make} {more}".split(), cwd=home, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=home / "cert.pem")
    tls.load_cert_chain(home / "cert.pem", home / "key.pem")
    tls.verify_mode, accept = ssl.CERT_REQUIRED, server.get_request

    def accept_with_tls():
        connection, address = accept()
        return tls.wrap_socket(connection, server_side=True), address

    server.get_request = accept_with_tls

    def asked(**more):
        entry = ProviderSettings(base_url=f"https://127.0.0.1:{server.server_port}/v1", **more)
        environ = {"NODE_EXTRA_CA_CERTS": str(home / "cert.pem")}
        return Asked(model("corp::test", environ=environ, providers={"corp": entry}, context_window=9000))

    assert asked(client_cert="cert.pem", client_key="key.pem").reply().text == "done"
    asked().failure()
    with pytest.raises(ConfigError, match="client_cert cannot be loaded"):
        asked(client_cert="cert.pem")
