"""Which MCP tools may run unasked and side by side.

Only those that the user lists in ``safe_tools``, and those of Bifrost that Anvil lists. What a server says of
its own tools, ``readOnlyHint`` included, is never read: nothing holds the server to it.
"""

from __future__ import annotations

from collections.abc import Collection

from anvil.core.tool import Access


def access_of(tool: str, vouched_for: Collection[str]) -> Access:
    return Access.READ if tool in vouched_for else Access.EXTERNAL
