import shutil
import socket
import ssl
import subprocess
from ipaddress import IPv6Address, ip_address

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.settings import WebSettings
from anvil.core.addresses import is_public
from anvil.core.errors import ToolError
from anvil.tools.web.download import check_addresses, check_url
from tests.web.site import Site

NOT_PUBLIC = """
0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 168.63.129.16 169.254.169.254 172.31.0.1 192.0.0.192 192.168.1.1
198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1
64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fe80::1%lo fec0::1 ff0e::1
"""


@pytest.fixture
def lookups(monkeypatch):
    """Gives every name under .test the loopback address, and lists those that were looked up."""
    real, names = socket.getaddrinfo, []

    def look_up(host, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name.endswith(".test"):
            names.append(name)
        else:
            assert name == "127.0.0.1"
        return real("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


def test_only_public_addresses_count_as_public():
    assert [text for text in NOT_PUBLIC.split() if is_public(ip_address(text))] == []
    assert all(is_public(ip_address(text)) for text in ("93.184.215.14", "2606:4700::1"))


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_is_judged_alike_in_each_ipv6_wrapping(address):
    forms = (f"::ffff:{address}", f"64:ff9b::{address}", b"\x20\x02" + address.packed + bytes(10))
    assert {is_public(IPv6Address(form)) for form in forms} == {is_public(address)}


def test_one_private_address_among_public_ones_refuses_the_host():
    with pytest.raises(ToolError, match="private"):
        check_addresses("mixed.test", ["93.184.215.14", "10.0.0.1"], WebSettings())


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "LOCALHOST", "2130706433", "0x7f.1", "127.1", "[::ffff:7f00:1]", "a.test@127.0.0.1"]
)
def test_loopback_is_refused_however_it_is_spelt(site, read, host):
    with pytest.raises(ToolError, match=r"web\.allow_private"):
        read(f"http://{host}:{site.server_port}/", allow_private=False)
    assert site.requests == []


@pytest.mark.parametrize(
    "url", ["file:///a.txt", "ftp://a.test/", "a.test/x", "http://", "", "http://a.test:x"]
)
def test_anything_but_a_full_http_url_is_refused(read, lookups, url):
    with pytest.raises(ToolError, match=r"Only full http|Invalid URL"):
        read(url)
    assert lookups == []


@pytest.mark.parametrize(
    ("entry", "inside", "outside"),
    [
        ("Docs.Test", "docs.test.:8080", "www.docs.test"),
        ("*.docs.test", "a.b.docs.test", "notdocs.test"),
        ("docs.test.", "DOCS.test", "docs.test@other.test"),
        ("bücher.test", "xn--bcher-kva.test", "bucher.test"),
        ("[::1]", "[::1]", "1"),
    ],
)
def test_allow_hosts_admits_whole_host_names(entry, inside, outside):
    settings = WebSettings(allow_hosts=(entry,))
    check_url(httpx.URL(f"https://{inside}/"), settings)
    with pytest.raises(ToolError, match=r"web\.allow_hosts"):
        check_url(httpx.URL(f"https://{outside}/"), settings)


def test_an_empty_allow_hosts_admits_nothing(site, read):
    with pytest.raises(ToolError, match="allow_hosts: none"):
        read(site.page("hello"), allow_hosts=())


def test_a_redirect_to_a_private_address_is_refused(site, read, monkeypatch):
    monkeypatch.setattr("anvil.tools.web.download.is_public", lambda _: not site.requests)
    with pytest.raises(ToolError, match="private"):
        read(site.redirect("/out", site.page("inside")), allow_private=False)
    assert [request.path for request in site.requests] == ["/out"]


@pytest.mark.parametrize(
    ("target", "cause"), [("http://b.test", "allow_hosts"), ("ftp://b.test", "Only full")]
)
def test_a_redirect_is_judged_before_its_name_is_looked_up(site, read, lookups, target, cause):
    with pytest.raises(ToolError, match=cause):
        read(site.redirect("/", f"{target}:{site.server_port}/"), allow_hosts=("127.0.0.1",))
    assert lookups == []


def test_a_name_is_looked_up_once_and_still_names_the_host(site, read, lookups):
    site.page("hello")
    assert read(f"http://a.test:{site.server_port}/") == "hello"
    assert lookups == ["a.test"]
    assert site.requests[0].headers["Host"] == f"a.test:{site.server_port}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_each_hosts_certificate_is_checked_against_its_name(read, lookups, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=a.test -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=DNS:a.test"], cwd=tmp_path, check=True, capture_output=True
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Site(tls) as site:
        site.page("hello")
        site.redirect("/other", f"https://b.test:{site.server_port}/")
        assert read(f"https://a.test:{site.server_port}/") == "hello"
        with pytest.raises(ToolError, match=r"b\.test failed.*CERTIFICATE_VERIFY_FAILED"):
            read(f"https://a.test:{site.server_port}/other")


def test_neither_netrc_nor_a_proxy_is_used(site, read, home, monkeypatch, dead_url):
    (home / ".netrc").write_text("default login me password secret")
    monkeypatch.setenv("ALL_PROXY", dead_url)
    monkeypatch.setenv("no_proxy", "")
    assert read(site.page("hello")) == "hello"
    assert "Authorization" not in site.requests[0].headers
