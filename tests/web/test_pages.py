import gzip
import itertools
import re
import tracemalloc

import pytest

from anvil.core.errors import ToolError
from anvil.core.tool import MAX_RESULT_BYTES
from anvil.tools.web.download import MAX_BYTES, MAX_REDIRECTS
from anvil.tools.web.fetch import MAX_TAGS

ENDLESS = itertools.repeat(b"x" * 65536)


def test_html_becomes_markdown_with_links_that_can_be_followed(site, read):
    site.page(
        "<title>Title</title><style>NOISE</style><script>NOISE</script><h1>Head</h1><!-- NOISE -->"
        "<p>See snake_case in <a href='next'>this</a> <img alt=chart src='data:image/png;base64,NOISE'>"
        "<ol><li>one<li>two</ol><pre>a  *b*</pre>",
        "/docs/start",
    )
    assert read(site.redirect("/", "/docs/start")).split("\n\n") == [
        "Title",
        "# Head",
        f"See snake_case in [this]({site.url}/docs/next) ![chart]()",
        "1. one\n2. two",
        "```\na  *b*\n```",
    ]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("<p>Привет".encode("koi8-r"), "text/html; charset=KOI8-R"),
        ("<meta charset=windows-1251><p>Привет".encode("cp1251"), "TEXT/HTML"),
        ("<p>Привет".encode("utf-16"), "text/html"),
        ("<p>Привет".encode(), "text/html; charset=nonsense"),
        ("<p>Привет".encode(), None),
        ("Привет".encode("utf-8-sig"), "text/plain"),
    ],
)
def test_a_page_is_read_in_its_own_encoding(site, read, body, content_type):
    assert read(site.page(body, content_type=content_type)) == "Привет"


def test_text_that_is_not_html_is_left_as_it_is(site, read):
    text = '{"a":  "<b>_</b>"}\n'
    assert read(site.page(text, content_type="application/vnd.api+json")) == text


def test_a_compressed_page_is_read(site, read):
    assert read(site.page(gzip.compress(b"<p>hello"), content_encoding="gzip")) == "hello"


def test_a_page_without_text_says_so(site, read):
    assert "no text" in read(site.page("<script>render()</script>"))


def test_the_parts_of_a_long_page_add_up_to_the_whole(site, read):
    whole = "".join(f"{number}€𝄞 " for number in range(12_000))
    url, seen, offset = site.page(whole, content_type="text/plain"), "", 0
    while cut := re.search(r"\n\n\[Cut .* offset=(\d+)\.\]$", part := read(url, offset)):
        assert len(part.encode()) <= MAX_RESULT_BYTES
        seen, offset = seen + part[: cut.start()], int(cut[1])
    assert offset > 0
    assert seen + part == whole
    with pytest.raises(ToolError, match="past the end"):
        read(url, len(whole))


@pytest.mark.parametrize("tag", ["div", "blockquote"])
def test_a_deeply_nested_page_keeps_its_text(site, read, tag):
    page = f"<{tag}>" * 5000 + "core<script>NOISE</script>" + f"</{tag}>" * 5000 + "after"
    assert read(site.page(page)) == "core\nafter"


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ({"body": "gone", "status": 404}, "HTTP 404"),
        ({"body": ENDLESS, "content_type": "application/pdf"}, "application/pdf, not text"),
        ({"body": b"\x7fELF\0\0\0", "content_type": None}, "binary"),
        ({"body": ENDLESS}, "too large"),
        ({"body": "<b>" * (MAX_TAGS + 1)}, "too large"),
        ({"body": "plain", "content_encoding": "gzip"}, "failed"),
        ({"body": "twice", "content_encoding": "gzip, gzip"}, "not asked for"),
        ({"body": "short", "content_length": "100"}, "failed"),
    ],
)
def test_a_page_that_cannot_be_read_is_refused_with_its_cause(site, read, page, cause):
    with pytest.raises(ToolError, match=cause):
        read(site.page(**page))


def test_a_gzip_bomb_is_refused_in_bounded_memory(site, read):
    url = site.page(gzip.compress(bytes(10 * MAX_BYTES), 1), content_encoding="gzip")
    tracemalloc.start()
    try:
        with pytest.raises(ToolError, match="too large"):
            read(url)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_BYTES
    finally:
        tracemalloc.stop()


def test_a_redirect_loop_is_given_up_without_reading_its_bodies(site, read):
    with pytest.raises(ToolError, match="redirects"):
        read(site.redirect("/", "/", ENDLESS))
    assert len(site.requests) == MAX_REDIRECTS + 1


def test_a_server_that_is_down_is_named(read, dead_url):
    with pytest.raises(ToolError, match=r"127\.0\.0\.1 failed.*refused"):
        read(dead_url)
