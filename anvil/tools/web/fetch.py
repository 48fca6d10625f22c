"""``web_fetch``: a page as text, one part at a time."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import urljoin

import httpx
from bs4 import BeautifulSoup, Tag, UnicodeDammit
from markdownify import ATX, MarkdownConverter

from anvil.config.settings import WebSettings
from anvil.core.errors import ToolError
from anvil.core.tool import MAX_RESULT_BYTES
from anvil.tools.web.download import Page, download
from anvil.tools.web.tools import Fetch

MAX_TAGS = 100_000
MAX_DEPTH = 100  # The converter recurses, and copies a text once for each element around it.
MAX_NUMBERED_ITEMS = 1000  # It numbers each item by counting all those before it.
UNREAD = ["script", "style", "template", "svg"]
PART_BYTES = MAX_RESULT_BYTES - 1000  # Leaves room for the note on a cut.


def fetch(call: Fetch, settings: WebSettings, barred: Mapping[str, str] = {}) -> str:
    try:
        page = download(httpx.URL(call.url.strip()), settings, barred)
    except (httpx.InvalidURL, UnicodeError) as error:
        raise ToolError(f"Invalid URL: {error}") from None
    return _part(_text(page), call.offset)


def _text(page: Page) -> str:
    is_html = page.media_type in ("text/html", "application/xhtml+xml") or (
        not page.media_type and page.body.lstrip().startswith(b"<")
    )
    decoded = UnicodeDammit(page.body, user_encodings=[page.charset or "utf-8"], is_html=is_html)
    text = decoded.unicode_markup or ""
    if not is_html and "\0" in text:
        raise ToolError("The content is binary, not text.")
    return to_markdown(text, page.url) if is_html else text


def _part(text: str, start: int) -> str:
    if not text.strip():
        return "The page has no text. It may need JavaScript, which is not run."
    if start >= len(text):
        raise ToolError(f"offset {start} is past the end: the page has {len(text)} characters.")
    part = text[start : start + PART_BYTES].encode(errors="replace")[:PART_BYTES].decode(errors="ignore")
    if (end := start + len(part)) == len(text):
        return part
    return f"{part}\n\n[Cut at character {end} of {len(text)}. For the rest, call again with offset={end}.]"


def to_markdown(html: str, url: str) -> str:
    if html.count("<") > MAX_TAGS:
        raise ToolError(f"The page is too large: the limit is {MAX_TAGS:,} tags.")
    soup = BeautifulSoup(html, "lxml")
    for tag in reversed(soup.find_all(UNREAD)):  # Inner ones first, or nesting would cost its square.
        tag.clear()
    if _too_deep(soup):
        return soup.get_text("\n", strip=True)
    if soup.title:
        soup.title.name = "p"
    if base := soup.find("base", href=True):
        url = _absolute(url, base["href"])
    for name, attribute in ("a", "href"), ("img", "src"):
        for tag in soup.find_all(name, {attribute: True}):
            tag[attribute] = _absolute(url, tag[attribute])
    for tag in soup.find_all("ol"):
        if len(tag.find_all("li", recursive=False)) > MAX_NUMBERED_ITEMS:
            tag.name = "ul"
    converter = MarkdownConverter(heading_style=ATX, escape_asterisks=False, escape_underscores=False)
    return converter.convert_soup(soup).strip()


def _too_deep(root: Tag) -> bool:
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [child for tag in level for child in tag.children if isinstance(child, Tag)]
    return bool(level)


def _absolute(base: str, link: object) -> str:
    """Return a link's full URL, or no text if it cannot be followed, as with an inline image."""
    try:
        url = urljoin(base, str(link).strip())
    except ValueError:
        return ""
    return "" if url.lower().startswith(("data:", "javascript:")) else url
