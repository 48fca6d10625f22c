"""The calls of the web tools, and how they pass to the child."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

import msgspec

from anvil.config.settings import WebSettings
from anvil.core.values import Value
from anvil.tools.base import Param

DEADLINE_SECS = 30


class Fetch(Value, frozen=True):
    url: str
    offset: Annotated[int, msgspec.Meta(ge=0), Param("To continue a cut page")] = 0


class Search(Value, frozen=True):
    query: Annotated[str, msgspec.Meta(pattern=r"\S")]
    max_results: Annotated[int, msgspec.Meta(gt=0)] = 5


class FetchJob(Value, frozen=True, tag=True):
    """``barred`` maps the hosts that no redirect may lead to, as rules write them, to those rules."""

    call: Fetch
    settings: WebSettings
    barred: Mapping[str, str] = {}


class SearchJob(Value, frozen=True, tag=True):
    call: Search
    search_url: str | None


Job = FetchJob | SearchJob
