"""Stands between a transport and the package's client, which trusts a server more than Anvil can.

The client starts a task for each message, however many come, and rejects a whole list or result for one
untidy part of it. So the filter drops what Anvil has no use for, bounds the rest, and mends what it can.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
import mcp_types as wire
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.shared.message import SessionMessage

from anvil.mcp.listing import usable_tools
from anvil.mcp.results import as_json
from anvil.mcp.transport import Streams, Transport

MAX_OPEN_REQUESTS = 32
USED_NOTIFICATIONS = (
    "notifications/cancelled",
    "notifications/progress",
    "notifications/subscriptions/acknowledged",
    "notifications/tools/list_changed",
)
BLOCKS = (wire.TextContent, wire.ImageContent, wire.AudioContent, wire.ResourceLink, wire.EmbeddedResource)


class MessageFilter(ObjectReceiveStream[SessionMessage], ObjectSendStream[SessionMessage]):
    """Both streams of one connection. ``faults`` gathers why tools were left out of a list."""

    def __init__(self, transport: Transport) -> None:
        self.ended = anyio.Event()
        self.faults: list[str] = []
        self._transport = transport
        self._ours: dict[str, str] = {}  # The method of each request that awaits its answer, by id.
        self._theirs: set[str] = set()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Streams]:
        async with self._transport.opened() as (self._incoming, self._outgoing):
            yield self, self

    async def aclose(self) -> None:
        """The transport closes its own streams."""
        self.ended.set()

    async def send(self, item: SessionMessage) -> None:
        match item.message:
            case wire.JSONRPCRequest(id=request, method=method):
                self._ours[str(request)] = method
            case wire.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request}):
                self._ours.pop(str(request), None)
        await self._outgoing.send(item)
        if isinstance(item.message, wire.JSONRPCResponse | wire.JSONRPCError):
            self._theirs.discard(str(item.message.id))

    async def receive(self) -> SessionMessage:
        while True:
            item = await self._incoming.receive()
            if isinstance(item, SessionMessage) and self._admit(item.message):
                return item

    def _admit(self, message: wire.JSONRPCMessage) -> bool:
        match message:
            case wire.JSONRPCRequest(id=request):
                if str(request) in self._theirs or len(self._theirs) >= MAX_OPEN_REQUESTS:
                    return False
                self._theirs.add(str(request))
            case wire.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request}):
                self._theirs.discard(str(request))
            case wire.JSONRPCNotification(method=method):
                return method in USED_NOTIFICATIONS
            case wire.JSONRPCError(id=request):
                self._ours.pop(str(request), None)
            case wire.JSONRPCResponse(id=request, result=result):
                self._mend(self._ours.pop(str(request), ""), result)
        return True

    def _mend(self, method: str, result: dict[str, Any]) -> None:
        if method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"], faults = usable_tools(result["tools"])
            self.faults += faults
            result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}  # Anvil uses none.
        elif method == "tools/call" and result.setdefault("resultType", "complete") == "complete":
            content = result.get("content") or []
            result["content"] = [*map(_valid_block, content if isinstance(content, list) else [content])]
            result["isError"] = result.get("isError") is True
            if not isinstance(result.get("structuredContent"), dict | None):  # Older revisions take no other.
                result["structuredContent"] = {"result": result["structuredContent"]}


def _valid_block(block: Any) -> dict[str, Any]:
    """Whatever is no block reaches the model as its JSON."""
    if isinstance(block, dict) and "type" in block:
        bare = {key: value for key, value in block.items() if key not in ("annotations", "_meta", "icons")}
        for kind in BLOCKS:
            with contextlib.suppress(ValueError):
                return kind.model_validate(bare).model_dump(by_alias=True, exclude_none=True)
    return {"type": "text", "text": block if isinstance(block, str) else as_json(block)}
