"""The proxy, published ports, Unix sockets, and the /tmp that tools share with commands."""

import socket
import sys
import urllib.request

import pytest

import anvil
from anvil.sandbox import bubblewrap
from anvil.testing import Call
from tests.sandbox.conftest import read, shell, task, write
from tests.support.servers import serving


@pytest.fixture
def site():
    with serving({"/": b"PAGE"}) as server:
        yield server


@pytest.fixture
def names(monkeypatch):
    """Names under .test lead to loopback or, as behind a company's proxy, cannot be looked up."""
    real = socket.getaddrinfo

    def look_up(host, *more, **options):
        if host.endswith(".test") and host != "inner.test":
            raise socket.gaierror
        return real("127.0.0.2" if host == "inner.test" else host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def curl(host, options="", **more):
    return shell(f"curl -sS {options} http://{host}/", **more)


def test_an_allowed_host_is_reached_in_every_way_and_from_every_sandbox(project, site):
    project.put("body", "x" * 2_000_000)
    project.commit()
    ways = [curl(site.host, options) for options in ("", "--proxytunnel", "--noproxy '*'")]
    upload = shell(f"curl -sS --data-binary @body http://{site.host}/echo | cmp - body && printf PAGE")
    steps = [*ways, upload, curl(site.host, read_only=True), task("a")]
    results = project.play(steps, lanes={"a": [curl(site.host)]}, sandbox_host=site.host)
    assert results[:5] + project.lane_results["a"] == ["PAGE"] * 6


@pytest.mark.parametrize("answer", ["allow", "reject"])
def test_another_host_is_put_to_the_user_once(project, site, answer):
    project.answer = lambda _: answer
    twice = f"curl -sS http://{site.host}/ http://{site.host}/"
    results = project.play(shell(twice), shell(twice, read_only=True))
    assert [site.host in each.call.title for each in project.asked] == [True]
    assert len(site.requests) == (4 if answer == "allow" else 0)
    assert all((f"--sandbox-host {site.host}.]" in text) == (answer == "reject") for text in results)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_name_leads_to_a_private_address_only_if_that_is_allowed(project, site, names, is_allowed):
    hosts = ["*.test", *[site.host] * is_allowed]
    (text,) = project.play(curl(f"inner.test:{site.server_port}"), sandbox_host=hosts)
    assert text == "PAGE" if is_allowed else "private address" in text
    assert len(site.requests) == is_allowed


def test_the_users_own_proxy_gets_only_allowed_hosts_and_its_password_stays_outside(
    project, site, names, monkeypatch
):
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://me:s3cret%40word@{site.host}")
    site.pages["http://a.test:80/"], project.answer = b"PAGE", lambda _: "reject"
    steps = [curl("a.test"), curl("b.test", "--proxytunnel"), curl("test"), curl("a.test:81"), shell("env")]
    results = project.play(steps, sandbox_host=["*.test:80"])
    assert results[:2] == ["PAGE", "PAGE"]
    assert [path for _, path, _ in site.requests] == ["http://a.test:80/", "b.test:80", "/"]
    assert site.requests[1][2]["Proxy-Authorization"] == "Basic bWU6czNjcmV0QHdvcmQ="
    assert site.host not in results[4]


@pytest.mark.parametrize("host", ["https://pypi.org", "a.org/simple", "a.org:0", "*", "a b"])
def test_a_malformed_host_is_an_error(project, host):
    with pytest.raises(anvil.ConfigError, match="is no host"):
        project.open([], sandbox_host=[host])


def test_a_published_port_can_be_opened_until_the_session_closes_and_another_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as taken:
        port, other = one.getsockname()[1], taken.getsockname()[1]
        one.close()
        serve = f"{sys.executable} -m http.server -b 127.0.0.1"
        ready = f"for p in {port} 8123; do until curl -so /dev/null localhost:$p; do sleep 0.02; done; done"
        steps = shell(f"{serve} {port} & {serve} 8123 &"), shell(ready), shell("true")
        said = "".join(project.play(*steps, sandbox_port=[port, other]))
    assert said.count("--sandbox-port 8123") == 1
    assert f"--sandbox-port {port}" not in said
    assert f"Port {other} is not published" in said
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/a.txt", timeout=20) as page:
        assert page.read().decode() == project.text("a.txt")
    project.session.close()
    socket.create_server(("127.0.0.1", port)).close()


def test_without_landlock_commands_still_have_their_own_unix_sockets(project, monkeypatch):
    monkeypatch.setattr(bubblewrap, "LANDLOCK_FOR_SOCKETS", 1000)
    project.put(
        "own.py",
        "import multiprocessing, socket\nif __name__ == '__main__':\n"
        "    for name in ('own.sock', '\\0abstract'):\n"
        "        server = socket.create_server(name, family=socket.AF_UNIX)\n"
        "        socket.socket(socket.AF_UNIX).connect(name)\n"
        "    print(multiprocessing.get_context('forkserver').Pool(1).map(abs, [-42]))\n",
    )
    host = f"{sys.executable} -c 'from socket import *; socket(AF_UNIX).connect(\"host.sock\")'"
    with socket.create_server(str(project.root / "host.sock"), family=socket.AF_UNIX):
        own, refused = project.play(shell(f"{sys.executable} own.py"), shell(host))
    assert own.startswith("[42]\n")
    assert "PermissionError" in refused


def test_tools_and_commands_share_a_tmp_and_a_lane_has_its_own(project):
    project.commit()
    project.put(project.outside / "secret", "SECRET")
    steps = [
        write("/tmp/a/from tool", "TOOL"),
        shell(f"cat a/*; echo SHELL > log; ln -s {project.outside}/secret link", directory="/tmp"),
        read("/tmp/log"),
        Call("grep_search", pattern="SHELL", path="/tmp"),
    ]
    results = project.play(*steps, read("/tmp/link"), task("a"), lanes={"a": [read("/tmp/log"), *steps]})
    missing, *in_lane = project.lane_results["a"]
    for seen in results, in_lane:
        assert [text.strip() for text in seen[1:4]] == ["TOOL", "SHELL", "/tmp/log:1:SHELL"]
    assert "outside the workspace" in results[4]
    assert missing.startswith("Error:")
    assert project.git("status", "--short") == ""
