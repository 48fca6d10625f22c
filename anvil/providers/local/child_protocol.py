"""What the child tells its parent, as one line of JSON each."""

from __future__ import annotations

from anvil.core.values import Value


class Progress(Value, frozen=True, tag=True):
    text: str


class LocalEndpoint(Value, frozen=True, tag=True):
    """A server that is ready. ``base_url`` ends in ``/v1``."""

    base_url: str
    api_key: str
    context_window: int


class Failed(Value, frozen=True, tag=True):
    cause: str


Message = Progress | LocalEndpoint | Failed
