"""The web tools as the engine sees them."""

from __future__ import annotations

from collections.abc import Mapping

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import Outcome
from actors.tool import Action, Arguments, Label, Tool
from anvil.settings import WebSettings
from anvil.tools import process
from anvil.tools.base import A, BuiltinTool, field, parameters, shown
from anvil.tools.names import escape
from anvil.tools.web.jobs import DEADLINE_SECS, Fetch, FetchJob, Job, Search, SearchJob


def web_tools(settings: WebSettings, environ: Mapping[str, str]) -> list[Tool]:
    return [WebSearch(settings, environ), WebFetch(settings, environ)]


class _WebTool(BuiltinTool[A]):
    def __init__(self, settings: WebSettings, environ: Mapping[str, str]) -> None:
        self._settings, self._environ = settings, environ

    def _run(self, job: Job, token: CancelToken) -> Outcome:
        finished = process.run_module("anvil.tools.web.child", job, self._environ, token, DEADLINE_SECS)
        if finished.code == 0:
            return Outcome(finished.stdout.decode())
        if finished.code is None:
            raise ToolError(f"{self.spec.name} timed out after {DEADLINE_SECS} s.")
        cause = finished.stdout.decode(errors="replace") or finished.last_error_line
        raise ToolError(cause or f"{self.spec.name} ended with code {finished.code}.")


class WebSearch(_WebTool[Search]):
    spec = ToolSpec(
        "web_search",
        "Search the web. Gives titles, URLs and snippets.",
        parameters("query", query=field("string"), max_results=field("integer")),
    )
    shape = Search

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Search the web for {escape(shown(arguments, 'query')[:200])}", "search")

    def plan(self, call: Search, token: CancelToken) -> Action:
        return Action(lambda: self._run(SearchJob(call, self._settings.search_url), token))


class WebFetch(_WebTool[Fetch]):
    spec = ToolSpec(
        "web_fetch",
        "Read a web page as Markdown.",
        parameters("url", url=field("string"), offset=field("integer", "To continue a cut page")),
    )
    shape = Fetch

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Fetch {escape(shown(arguments, 'url')[:200])}", "fetch")

    def plan(self, call: Fetch, token: CancelToken) -> Action:
        return Action(lambda: self._run(FetchJob(call, self._settings), token))
