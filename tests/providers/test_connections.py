"""Keeping connections, ending them, and reaching a server through TLS or a proxy."""

import shutil
import ssl
import subprocess
import sys

import psutil
import pytest

from anvil.core.errors import ConfigError
from anvil.providers import timed_stream
from tests.providers.asking import Asked
from tests.support.model_server import HOLD, ModelServer, delta, says
from tests.support.waiting import PATIENCE, eventually


def connections_to(server):
    return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == server.server_port]


def test_one_connection_serves_a_conversation_until_it_is_released(server, model, monkeypatch):
    monkeypatch.setattr(timed_stream, "_WAIT_FOR_CLOSE", PATIENCE)
    line = model(context_window=100_000)  # Or a second connection would ask the server for that.
    for _ in range(3):
        Asked(line).reply()
    assert len({request.port for request in server.requests}) == 1
    line.release()
    eventually(lambda: not connections_to(server))
    assert Asked(line).reply().text == "done"


def test_closing_ends_every_connection(server, providers):
    registry = providers()
    Asked(registry.open("openai::test", None)).reply()
    registry.close()
    assert not connections_to(server)


def test_a_kept_connection_that_the_server_drops_is_no_failure(server, model):
    def one_answer_for_each_connection(request):
        if [earlier.port for earlier in server.requests].count(request.port) > 1:
            raise ConnectionError
        return says("ok")

    server.script, line = one_answer_for_each_connection, model(llm_retries=0)
    assert [Asked(line).reply().text for _ in range(2)] == ["ok", "ok"]


def test_a_new_connection_that_the_server_drops_is_a_failure(server, model):
    def hang_up(request):
        raise ConnectionError

    server.script = hang_up
    assert "was lost" in Asked(model()).failure().message
    assert len(server.requests) == 1


def test_a_cancel_hangs_up_and_the_next_request_works(server, model):
    server.script, line = lambda request: [delta(content="hi"), HOLD], model()
    asked = Asked(line)
    eventually(lambda: asked.events)
    asked.source.cancel()
    assert server.requests[0].hung_up.wait(PATIENCE)
    server.script = lambda request: says("ok")
    assert (Asked(line).reply().text, len(asked.events)) == ("ok", 1)


def test_a_proxy_carries_all_but_loopback(server, model):
    with ModelServer() as proxy:
        Asked(model(environ={"HTTP_PROXY": proxy.url})).reply()
        Asked(model(environ={"http_proxy": proxy.url, "OPENAI_BASE_URL": "http://model.invalid/v1"})).reply()
    assert len(server.requests) == 1
    assert [request.path for request in proxy.requests] == ["http://model.invalid/v1/chat/completions"]


def test_a_bad_proxy_is_named_unless_the_host_is_exempt(model):
    environ = {"ALL_PROXY": "ftp://proxy.invalid", "OPENAI_BASE_URL": "http://model.invalid/v1"}
    with pytest.raises(ConfigError, match="ALL_PROXY"):
        model(environ=environ)
    model(environ=environ | {"NO_PROXY": "other, .invalid"})


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_a_certificate_is_trusted_only_through_ssl_cert_file(model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ModelServer() as secure:
        accept = secure.get_request
        secure.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("127.0.0.1", 0))
        environ = {"OPENAI_BASE_URL": secure.url.replace("http", "https")}
        assert "is not trusted" in Asked(model(environ=environ, llm_retries=3)).failure().message
        assert Asked(model(environ=environ | {"SSL_CERT_FILE": str(certificate)})).reply().text == "done"
    with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
        model(environ=environ | {"SSL_CERT_FILE": str(tmp_path / "absent")})


def test_naming_models_imports_nothing_heavy():
    program = """
import sys
from anvil.providers.registry import Providers
from anvil.config.settings import Settings
providers = Providers(Settings(), {"OPENAI_API_KEY": "key"}, None, None)
providers.efforts(providers.default()), providers.choices()
print(*{"httpx", "anyio", "asyncio", "ssl"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
