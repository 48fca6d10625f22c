import json
from urllib.parse import parse_qs, urlsplit

import pytest

from anvil.core.errors import ToolError
from anvil.tools.web.search import search
from anvil.tools.web.tools import Search

QUERY = "--help $(x) 'a' &format=html #é"
STAND_IN = """
from ddgs.exceptions import DDGSException

class DDGS:
    def text(self, query, max_results):
        if query == "fail":
            raise DDGSException("rate limit")
        return [{"title": query, "href": "https://a.test/", "body": f"asked for\\n{max_results}"}]
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "ddgs").mkdir()
    (tmp_path / "ddgs/__init__.py").write_text(STAND_IN)
    (tmp_path / "ddgs/exceptions.py").write_text("class DDGSException(Exception): pass")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def searxng(site, *results, path="/search"):
    site.page(json.dumps({"results": results}), path, content_type="application/json")


def test_the_query_reaches_ddgs_as_data(call, stand_in):
    text = call("web_search", {"query": QUERY, "max_results": 1000})
    assert text == f"1. {QUERY}\nhttps://a.test/\nasked for 20"


def test_a_failed_search_names_its_cause(call, stand_in):
    with pytest.raises(ToolError, match="The search failed: rate limit"):
        call("web_search", {"query": "fail"})


def test_the_real_ddgs_takes_the_call_and_its_results_are_understood(monkeypatch):
    from ddgs.ddgs import DDGS  # The package's own DDGS is a lazy proxy, which a patch does not get past.
    from ddgs.results import TextResult

    class Engine:
        name = provider = "stand-in"

        def search(self, query, **_):
            return [TextResult(title=query, href=f"https://a.test/{n}", body="text") for n in range(3)]

    monkeypatch.delattr("primp.Client")  # Whatever a new release changes, no real search can run.
    monkeypatch.setattr(DDGS, "_get_engines", lambda *_: [Engine()])
    assert search(Search("actors", 1), None) == "1. actors\nhttps://a.test/0\ntext"


def test_searxng_may_be_private_and_outside_allow_hosts(site, call):
    hits = [{"url": f"https://a.test/{n}", "title": f"T{n}", "content": None} for n in range(3)]
    searxng(site, {"title": "no link"}, *hits)

    text = call("web_search", {"query": QUERY, "max_results": 2}, search_url=site.url, allow_hosts=())
    assert text == "1. T0\nhttps://a.test/0\n\n2. T1\nhttps://a.test/1"
    assert parse_qs(urlsplit(site.requests[0].path).query) == {"q": [QUERY], "format": ["json"]}


@pytest.mark.parametrize("tail", ["/sx", "/sx/", "/sx/search", "/sx/search?language=de"])
def test_search_url_is_the_servers_root_or_its_search_page(site, tail):
    searxng(site, path="/sx/search")
    assert search(Search("x"), site.url + tail) == "No results."


@pytest.mark.parametrize("status", [200, 403])
def test_a_searxng_without_json_is_explained_without_its_password(site, status):
    site.page("<html>", "/search", status)
    with pytest.raises(ToolError, match=r"json in its search\.formats") as raised:
        search(Search("x"), site.url.replace("//", "//me:secret@"))
    assert "secret" not in str(raised.value)
    assert site.requests[0].headers["Authorization"].startswith("Basic ")


def test_searxng_cannot_redirect_to_another_host(site):
    site.redirect("/search", f"http://localhost:{site.server_port}/inside")
    with pytest.raises(ToolError, match="localhost"):
        search(Search("x"), site.url)
    assert len(site.requests) == 1


@pytest.mark.parametrize(("status", "cause"), [(429, "limiting requests"), (502, "HTTP 502")])
def test_a_busy_searxng_is_not_blamed_on_its_formats(site, status, cause):
    site.page("busy", "/search", status)
    with pytest.raises(ToolError, match=cause) as raised:
        search(Search("x"), site.url)
    assert "formats" not in str(raised.value)


def test_engines_that_did_not_answer_are_named_and_are_no_empty_result(site):
    def answer(*results):
        body = {"results": results, "unresponsive_engines": [["brave", "CAPTCHA"], ["mojeek", "timeout"]]}
        site.page(json.dumps(body), "/search", content_type="application/json")
        return search(Search("x"), site.url)

    with pytest.raises(ToolError, match="did not answer: brave: CAPTCHA; mojeek: timeout"):
        answer()
    assert answer({"url": "https://a.test/"}).endswith("may be missing: brave: CAPTCHA; mojeek: timeout.")
