"""A scripted Messages server that bills as Anthropic's prefix cache does, at the prices of Sonnet 5.6.

A prompt is its tools, its system prompt and its messages, block by block. Each cache mark stores the prompt
up to there, and looks back at most 20 blocks for one that was stored. Four bytes count as a token. Nothing
expires.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
Script = Callable[[Json], tuple[str, list[Json]]]  # From a request to its kind and the blocks of its reply.

LOOKBACK = 20
DOLLARS = {  # For a million tokens.
    "input_tokens": 2,
    "cache_creation_input_tokens": 2.5,
    "cache_read_input_tokens": 0.1,
    "output_tokens": 10,
}


@dataclass
class Bill:
    kind: str
    size: int
    dollars: float


class PrefixCache:
    def __init__(self) -> None:
        self._stored: set[bytes] = set()

    def usage(self, request: Json) -> dict[str, int]:
        """Count a request's input by how it is billed, and store what it marks."""
        blocks = [tool for tool in request.get("tools", ()) if not tool.get("defer_loading")]
        blocks += request.get("system", ())
        blocks += (block for message in request["messages"] for block in message["content"])
        marks = [at for at, block in enumerate(blocks) if "cache_control" in block]
        marks += [len(blocks) - 1] * ("cache_control" in request)
        digest, size, prefixes = hashlib.sha256(request["model"].encode()), 0, []
        for block in blocks:
            data = json.dumps({key: value for key, value in block.items() if key != "cache_control"}).encode()
            digest.update(data)
            prefixes.append((digest.digest(), (size := size + len(data)) // 4))
        in_reach = (prefix for at in marks for prefix in prefixes[max(at + 1 - LOOKBACK, 0) : at + 1])
        read = max((tokens for key, tokens in in_reach if key in self._stored), default=0)
        marked = max((prefixes[at][1] for at in marks), default=0)
        self._stored.update(prefixes[at][0] for at in marks)
        return {
            "input_tokens": size // 4 - marked,
            "cache_creation_input_tokens": marked - read,
            "cache_read_input_tokens": read,
        }


class BillingServer(ThreadingHTTPServer):
    """Use it as a context manager. ``bills`` has one entry for each request."""

    def __init__(self, script: Script) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bills: list[Bill] = []
        self._script, self._cache, self._lock, self._ids = (
            script,
            PrefixCache(),
            threading.Lock(),
            itertools.count(),
        )
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, body: bytes) -> list[Json]:
        request = json.loads(body)
        with self._lock:
            kind, blocks = self._script(request)
            usage = self._cache.usage(request) | {"output_tokens": len(json.dumps(blocks)) // 4}
            self.bills.append(Bill(kind, len(body), sum(DOLLARS[key] * n for key, n in usage.items()) / 1e6))
        events: list[Json] = [{"type": "message_start", "message": {"usage": usage}}]
        for index, block in enumerate(blocks):
            whole = block | {"id": f"toolu_{next(self._ids)}"} if block["type"] == "tool_use" else block
            events.append({"type": "content_block_start", "index": index, "content_block": whole})
        stop = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
        return [*events, {"type": "message_delta", "delta": {"stop_reason": stop}}, {"type": "message_stop"}]


class _Handler(BaseHTTPRequestHandler):
    server: BillingServer

    def log_message(self, *_: Any) -> None:
        pass

    def do_POST(self) -> None:
        events = self.server.answer(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
