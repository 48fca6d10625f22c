"""``web_search``: through the user's SearXNG server, or else through ``ddgs``."""

from __future__ import annotations

import msgspec

from anvil.config.settings import WebSettings
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.tools.web.tools import Search

MAX_RESULTS = 20
MAX_SNIPPET_CHARACTERS = 500

NO_JSON = "web.search_url must be a SearXNG server that has json in its search.formats."
ADVICE = {
    403: NO_JSON,
    404: NO_JSON,
    429: "The server is limiting requests. Try again later, or pass this machine through its limiter.",
}


class Hit(Value, frozen=True):
    """One result, with the field names of SearXNG."""

    url: str | None = None
    title: str | None = None
    content: str | None = None


class SearxngAnswer(Value, frozen=True):
    results: list[Hit]
    unresponsive_engines: tuple[list[object] | str, ...] = ()  # Each is a name and a cause.


def search(call: Search, search_url: str | None) -> str:
    count = min(call.max_results, MAX_RESULTS)
    answer = _ask_searxng(search_url, call.query) if search_url else _ask_ddgs(call.query, count)
    hits, silent = answer.results, "; ".join(map(_engine, answer.unresponsive_engines[:MAX_RESULTS]))
    entries = [
        f"{number}. {_line(hit.title)}\n{hit.url}\n{_line(hit.content)}".strip()
        for number, hit in enumerate([hit for hit in hits if hit.url][:count], 1)
    ]
    if silent and not entries:
        raise ToolError(f"The search failed, because engines did not answer: {silent}. Try again later.")
    if silent:
        entries.append(f"These engines did not answer, so results may be missing: {silent}.")
    return "\n\n".join(entries) or "No results."


def _ask_ddgs(query: str, count: int) -> SearxngAnswer:
    from ddgs import DDGS
    from ddgs.exceptions import DDGSException

    try:
        found = DDGS().text(query, max_results=count)
    except DDGSException as error:
        raise ToolError(f"The search failed: {error}") from None
    return SearxngAnswer([Hit(hit.get("href"), hit.get("title"), hit.get("body")) for hit in found])


def _ask_searxng(search_url: str, query: str) -> SearxngAnswer:
    import httpx

    from anvil.tools.web.download import StatusError, download

    try:
        url = httpx.URL(search_url.strip())
        path = url.path.rstrip("/").removesuffix("/search") + "/search"
        url = url.copy_with(path=path).copy_merge_params({"q": query, "format": "json"})
        # The user chose this host, so it may be private. That trust does not pass on through a redirect.
        page = download(url, WebSettings(allow_hosts=(url.host,), allow_private=True))
        return msgspec.json.decode(page.body, type=SearxngAnswer)
    except StatusError as error:
        raise ToolError(f"The search failed: {error} {ADVICE.get(error.status, '')}".rstrip()) from None
    except (ToolError, httpx.InvalidURL) as error:
        raise ToolError(f"The search failed: {str(error).rstrip('.')}. Check web.search_url.") from None
    except msgspec.DecodeError as error:
        raise ToolError(f"The search failed: {error}. {NO_JSON}") from None


def _engine(entry: list[object] | str) -> str:
    return _line(entry if isinstance(entry, str) else ": ".join(map(str, entry)))


def _line(text: str | None) -> str:
    return " ".join((text or "").split())[:MAX_SNIPPET_CHARACTERS]
