"""A server at a URL that refuses, floods or stalls fails only its own calls."""

import contextlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from anvil.config.settings import McpServer
from anvil.core.errors import ToolError
from tests.mcp_tools.rig import offered, past_timeouts, run
from tests.support.waiting import eventually

JSON, EVENTS = "application/json", "text/event-stream"
GREETING = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "serverInfo": {"name": "odd", "version": "1"},
}


class Handler(BaseHTTPRequestHandler):
    """Answers a call with the status, headers and endlessly repeated text that its arguments give."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.methods.append(message["method"])
        results = {
            "initialize": GREETING,
            "tools/list": {"tools": [{"name": "act"}]},
            "tools/call": {},
            "ping": {},
        }
        told = message.get("params", {}).get("arguments", {})
        if self.path.startswith("/locked") or "id" not in message:
            self.begin(401 if "id" in message else 202)
            return
        if message["method"] == "server/discover":
            self.rfile.read(1) if self.path == "/deaf" else self.begin(500)
            return
        if self.headers.get("mcp-session-id", self.server.session) != self.server.session:
            self.begin(self.server.status_for_strangers)
            return
        self.server.served.append(message["method"])
        self.begin(told.get("status", 200), {"content-type": JSON, **told.get("headers", {})})
        with contextlib.suppress(OSError):
            while "repeat" in told:
                self.wfile.write(told["repeat"].encode() * 1000)
            answer = {"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}
            self.wfile.write(told.get("body", json.dumps(answer)).encode())

    def do_GET(self):
        self.begin(401 if self.path.startswith("/locked") else 405)

    def do_DELETE(self):
        self.server.methods.append("DELETE")
        self.rfile.read(1)  # Never answers.

    def begin(self, status, headers=None):
        self.send_response_only(status)
        for name, value in {"mcp-session-id": self.server.session, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


class Site(ThreadingHTTPServer):
    request_queue_size = 64  # Past the usual five, a connection waits a second for its next try.


@pytest.fixture
def site():
    with Site(("127.0.0.1", 0), Handler) as running:
        running.methods, running.url = [], f"http://127.0.0.1:{running.server_port}"
        running.session, running.served = "1", []
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize(
    ("told", "cause"),
    [
        ({"status": 503}, "HTTP 503"),
        ({"status": 400, "body": "no such city"}, "HTTP 400.*no such city"),
        ({"body": "<html>"}, "Failed to parse"),
        ({"repeat": " " * 100}, "more than 16 MiB"),
        ({"repeat": "x" * 100, "headers": {"content-type": EVENTS}}, "byte limit"),
        ({"headers": {"content-encoding": "gzip"}}, "compressed"),
    ],
)
def test_a_bad_answer_fails_one_call_which_is_not_replayed(connect, site, told, cause):
    act = connect(McpServer(url=site.url))["act"]
    with pytest.raises(ToolError, match=f"'one'.*{cause}"):
        run(act, **told)
    assert not run(act).failed
    assert site.methods.count("tools/call") == 2


@pytest.mark.parametrize("event", [": hello\n", 'data: {"jsonrpc": "2.0", "method": "notifications/x"}\n\n'])
def test_an_endless_stream_times_out_and_the_server_still_serves(connect, site, event):
    act = connect(McpServer(url=site.url, timeout_secs=0.7))["act"]
    with pytest.raises(ToolError, match="timed out"):
        run(act, repeat=event, headers={"content-type": EVENTS})
    assert not past_timeouts(lambda: run(act)).failed


@pytest.mark.parametrize("status", [404, 400])
def test_after_a_restart_each_call_runs_once_on_a_new_connection(connect, site, pool, status):
    act = connect(McpServer(url=site.url))["act"]
    site.session, site.status_for_strangers = "2", status
    assert not any(pool.map(lambda _: run(act).failed, range(6)))
    assert (site.served.count("initialize"), site.served.count("tools/call")) == (2, 6)


def test_a_call_that_comes_while_a_lost_connection_closes_waits_for_the_next(connect, site, pool):
    act = connect(McpServer(url=site.url))["act"]
    site.session, site.status_for_strangers = "2", 404
    first = pool.submit(run, act)
    eventually(lambda: "DELETE" in site.methods)
    assert not run(act).failed
    assert not first.result().failed
    assert (site.served.count("initialize"), site.served.count("tools/call")) == (2, 2)


def test_a_server_that_ignores_the_probe_is_greeted_in_the_old_way(connect, site, monkeypatch):
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 3600)
    assert list(connect(McpServer(url=f"{site.url}/deaf"))) == ["act"]


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_refusal_is_named_without_quoting_the_url(connect, site, dead_url, caplog, transport):
    for url in (f"{site.url}/locked?key=secret", f"{dead_url}/?key=secret"):
        assert connect(McpServer(url=url, transport=transport)) == {}
    refused, unreachable = caplog.messages
    assert "HTTP 401 Unauthorized" in refused
    assert "ConnectError" in unreachable
    assert "secret" not in caplog.text


def test_the_packages_tracebacks_stay_off_stderr(connect, site, monkeypatch, capsys):
    act = connect(McpServer(url=site.url))["act"]
    monkeypatch.setattr(logging.root, "handlers", [])
    with pytest.raises(ToolError):
        run(act, body="<html>")
    assert capsys.readouterr().err == ""


def test_closing_says_goodbye_but_does_not_wait_for_an_answer(new_hub, tmp_path, site):
    hub = new_hub()
    act = offered(hub.attach(tmp_path, {"s": McpServer(url=site.url)}))["mcp__s__act"]
    hub.close()
    assert site.methods[-1] == "DELETE"
    with pytest.raises(ToolError, match="stopped"):
        run(act)
