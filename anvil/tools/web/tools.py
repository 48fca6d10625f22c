"""The web tools as the engine sees them, and the jobs that they pass to the child."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

import msgspec

from anvil.config.settings import WebSettings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.tool import Action, Arguments, Intent, Label
from anvil.core.values import Outcome, Value
from anvil.file_names import escape
from anvil.permissions.rules import RuleSet
from anvil.tools.base import A, BuiltinTool, Param, shown

DEADLINE_SECS = 30


class Fetch(Value, frozen=True):
    url: str
    offset: Annotated[int, msgspec.Meta(ge=0), Param("To continue a cut page")] = 0


class Search(Value, frozen=True):
    query: Annotated[str, msgspec.Meta(pattern=r"\S")]
    max_results: Annotated[int, msgspec.Meta(gt=0)] = 5


class FetchJob(Value, frozen=True, tag=True):
    call: Fetch
    settings: WebSettings
    barred: Mapping[str, str] = {}  # Each host that no redirect may lead to, as its rule writes it: the rule.


class SearchJob(Value, frozen=True, tag=True):
    call: Search
    search_url: str | None


Job = FetchJob | SearchJob


class _WebTool(BuiltinTool[A]):
    def _run(self, job: Job, token: CancelToken) -> Outcome:
        finished = self.workspace.runner.run_module("anvil.tools.web.child", job, token, DEADLINE_SECS)
        if finished.code == 0:
            return Outcome(finished.stdout.decode())
        if finished.code is None:
            raise ToolError(f"{self.name} timed out after {DEADLINE_SECS} s.")
        cause = finished.stdout.decode(errors="replace") or finished.last_error_line
        raise ToolError(cause or f"{self.name} ended with code {finished.code}.")


class WebSearch(_WebTool[Search]):
    name = "web_search"
    description = "Search the web. Gives titles, URLs and snippets."
    call_type = Search

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Search the web for {escape(shown(arguments, 'query')[:200])}", "search")

    def action(self, call: Search, token: CancelToken) -> Action:
        return Action(lambda: self._run(SearchJob(call, self.context.settings.web.search_url), token))


class WebFetch(_WebTool[Fetch]):
    name = "web_fetch"
    description = "Read a web page as Markdown."
    call_type = Fetch

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Fetch {escape(shown(arguments, 'url')[:200])}", "fetch")

    def action(self, call: Fetch, token: CancelToken) -> Action:
        rules = self.workspace.rules
        barred = {  # The user is asked about the rules that cover the URL itself, before this runs.
            host: rule
            for host, rule in rules.ask.domains.items()
            if not RuleSet(domains={host: rule}).match_url(call.url)
        }
        job = FetchJob(call, self.context.settings.web, barred | dict(rules.deny.domains))
        return Action(lambda: self._run(job, token), Intent(url=call.url))
