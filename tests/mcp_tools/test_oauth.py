"""Logging in to a server, and what sessions then do with the tokens."""

import base64
import json
import sys
import urllib.request
import webbrowser

import pytest

import anvil
from anvil.config.settings import McpServer, load_settings
from anvil.core.errors import AnvilError, ToolError
from anvil.logins import Logins
from anvil.testing import Call, ScriptedModel
from tests.mcp_tools.guarded_site import GuardedSite
from tests.mcp_tools.rig import offered, run


@pytest.fixture
def site():
    with GuardedSite() as running:
        yield running


@pytest.fixture(autouse=True)
def browser(monkeypatch):
    """The addresses that were opened."""
    opened = []

    def follow(url):
        opened.append(url)
        urllib.request.urlopen(url).close()

    monkeypatch.setattr(webbrowser, "open", follow)
    fetch = "import sys, urllib.request as u; u.urlopen(sys.argv[1])"
    monkeypatch.setenv("BROWSER", f"{sys.executable} -c '{fetch}' %s")
    return opened


def logins(**servers):
    return Logins(load_settings({"mcp_servers": servers}, {}, None))


def files_in(home):
    return {path: path.read_bytes() for path in (home / "anvil").rglob("*") if path.is_file()}


def test_the_commands_log_in_through_the_browser_and_out_again(site, command, configure, home):
    configure(json.dumps({"mcp_servers": {"wiki": {"url": site.url}}}))
    done = command("mcp", "login", "wiki")
    assert (done.returncode, f"{site.origin}/authorization?" in done.stderr) == (0, True)
    (holder,) = (path for path, data in files_in(home).items() if b"access-0123456789-1" in data)
    assert holder.stat().st_mode & 0o777 == 0o600
    assert command("mcp", "logout", "wiki").returncode == 0
    assert "refresh-0123456789-1" in site.revoked
    assert b"0123456789" not in holder.read_bytes()


def test_a_session_names_the_command_opens_no_browser_and_then_finds_the_login(
    site, new_hub, tmp_path, browser
):
    session, warnings = new_hub().attach(tmp_path, {"my wiki": McpServer(url=site.url)}), []
    assert offered(session, warn=warnings.append) == {}
    assert (browser, "`anvil mcp login 'my wiki'`" in warnings[0]) == ([], True)
    logins().log_in("my wiki")  # It is in no config.
    assert [tool.bare for tool in offered(session).values()] == ["read", "write"]


def test_a_token_that_is_rejected_is_refreshed_and_saved(site, connect, home):
    logins().log_in(site.url)
    read = connect(McpServer(url=site.url))["read"]
    del site.scopes_of["access-0123456789-1"]
    assert run(read).text == "ran with access-0123456789-2"
    assert b"refresh-0123456789-2" in b"".join(files_in(home).values())


def test_a_token_goes_to_its_own_server_alone(site, connect):
    logins(one={"url": site.url}).log_in("one")
    site.sent_tokens.clear()
    with GuardedSite() as other:
        for url in (other.url, f"{site.origin}/neighbour"):
            assert connect(McpServer(url=url)) == {}
        assert set(other.sent_tokens) == set(site.sent_tokens) == {""}


def test_a_demanded_scope_is_asked_for_at_the_next_login_with_those_granted(site, connect, browser):
    logins().log_in(site.url)
    write = connect(McpServer(url=site.url))["write"]
    with pytest.raises(ToolError, match=r"grants write.*anvil mcp login one"):
        run(write)
    assert len(browser) == 1
    logins().log_in("one")
    assert [asked["scope"] for asked in site.authorizations] == ["read", "read write"]
    assert not run(write).failed


@pytest.mark.parametrize("refuser", ["user_agrees", "honours_tokens"])
@pytest.mark.parametrize("was_logged_in", [False, True])
def test_a_refused_login_changes_no_file(site, home, refuser, was_logged_in):
    if was_logged_in:
        logins().log_in(site.url)
    before = files_in(home)
    setattr(site, refuser, False)
    with pytest.raises(AnvilError, match="nothing was saved"):
        logins().log_in(site.url)
    assert files_in(home) == before


@pytest.mark.parametrize("names_its_issuer", [True, False])
def test_a_registered_client_is_used_with_its_secret(site, monkeypatch, names_its_issuer):
    oauth = {"client_id": "ours", "client_secret_env": "WIKI_SECRET"}
    wiki = {"url": site.url, "oauth": oauth | ({"issuer": site.origin} if names_its_issuer else {})}
    with pytest.raises(anvil.ConfigError, match="WIKI_SECRET, which is not set"):
        logins(wiki=wiki).log_in("wiki")
    monkeypatch.setenv("WIKI_SECRET", "sesame")
    logins(wiki=wiki).log_in("wiki")
    assert site.clients == [f"Basic {base64.b64encode(b'ours:sesame').decode()}"]


def test_the_client_in_mcp_json_is_shown_for_trust_and_then_used(site, command, repo, monkeypatch):
    oauth = {"clientId": "${WIKI_ID:-ours}", "client_secret_env": "WIKI_SECRET", "callbackPort": 8080}
    (repo / ".mcp.json").write_text(json.dumps({"wiki": {"type": "http", "url": site.url, "oauth": oauth}}))
    monkeypatch.setenv("WIKI_SECRET", "sesame")
    assert "`anvil trust`" in command("mcp", "login", "wiki").stderr
    assert "[oauth.client_secret_env: WIKI_SECRET]" in command("trust", "--yes").stdout
    assert command("mcp", "login", "wiki").returncode == 0
    assert site.clients == [f"Basic {base64.b64encode(b'ours:sesame').decode()}"]


def test_the_client_secret_of_a_server_that_a_session_brings_counts_as_a_key(site, tmp_path, monkeypatch):
    monkeypatch.setenv("WIKI_SECRET", "sesame-0123456789")
    (tmp_path / "notes").write_text("it is sesame-0123456789")
    wiki = {"url": site.url, "oauth": {"client_id": "ours", "client_secret_env": "WIKI_SECRET"}}
    read = Call("read_file", file_path="notes")
    model = ScriptedModel(lambda request: "done" if request.results else [read])
    with anvil.Runtime(model=model, no_bifrost=True) as runtime:
        runtime.new_session(tmp_path, mcp_servers={"wiki": wiki}).run("go")
    assert "it is [redacted]" in model.requests[-1].results[0]


def test_tokens_count_as_keys_even_those_refreshed_in_mid_prompt(site, tmp_path):
    logins().log_in(site.url)

    def script(request):
        site.scopes_of.pop("access-0123456789-1", None)
        return "done" if request.results else [Call("mcp__wiki__read")]

    model, servers = ScriptedModel(script), {"wiki": {"url": site.url}}
    with anvil.Runtime(model=model, mcp_servers=servers, no_bifrost=True) as runtime:
        runtime.new_session(tmp_path, permission_mode="bypassPermissions").run("go")
    assert list(model.requests[-1].results) == ["ran with [redacted]"]


@pytest.mark.parametrize(
    ("name", "cause"), [("nobody", "here: wiki"), ("local", "is a command"), ("http://[x", "no valid http")]
)
def test_a_name_that_cannot_be_logged_in_to_is_explained(site, name, cause):
    with pytest.raises(anvil.UsageError, match=cause):
        logins(wiki={"url": site.url}, local={"command": "x"}).log_in(name)
