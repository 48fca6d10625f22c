"""JSON-RPC 2.0, one message a line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

from anvil.acp import wire
from anvil.acp.background_writer import BackgroundWriter

MAX_LINE = 64 * 1024 * 1024
MAX_UNREAD = 128 * 1024 * 1024  # A client that keeps asking but never reads is made to wait from here on.

Id = int | float | str | None

_ENCODER = msgspec.json.Encoder()

# A backslash that is itself escaped, a whole surrogate pair, or in the group half a pair.
_SURROGATE = rb"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))"


class Request(msgspec.Struct, frozen=True):
    """A request or, without an ``id``, a notification."""

    method: str
    params: Any = None
    id: Id | msgspec.UnsetType = msgspec.UNSET


class Connection:
    def __init__(self, source: BinaryIO, writer: BackgroundWriter) -> None:
        self.writer = writer
        self._source = source
        self._ids = itertools.count(1)
        self._awaited: dict[Id, Callable[[object], object]] = {}

    def requests(self) -> Iterator[Request]:
        """Until the end of input. Responses are delivered, and malformed lines answered, along the way."""
        while line := self._source.readline(MAX_LINE + 2):
            if len(line) > MAX_LINE and len(line.rstrip(b"\r\n")) > MAX_LINE:
                self._refuse_long(line)
            elif not line.isspace() and (request := self._parse(line)):
                yield request
            self.writer.wait(MAX_UNREAD)

    def respond(self, request_id: Id | msgspec.UnsetType, result: object) -> None:
        if request_id is not msgspec.UNSET:
            self._send({"id": request_id, "error" if isinstance(result, wire.Error) else "result": result})

    def notify(self, method: str, *each: object) -> None:
        """One notification for each of these params, in one write."""
        if each:
            self._send(*({"method": method, "params": params} for params in each))

    def ask(self, method: str, params: object, then: Callable[[object], object]) -> Id:
        """Send a request. ``then`` gets the result, or None for an error."""
        request_id = next(self._ids)
        self._awaited[request_id] = then
        self._send({"id": request_id, "method": method, "params": params})
        return request_id

    def withdraw(self, request_id: Id) -> None:
        """If a request of ours is still open, tell the client to drop it, and ignore its answer."""
        if self._awaited.pop(request_id, None):
            self.notify("$/cancel_request", {"requestId": request_id})

    def _send(self, *messages: dict[str, object]) -> None:
        self.writer.write(_ENCODER.encode_lines([{"jsonrpc": "2.0", **fields} for fields in messages]))

    def _parse(self, line: bytes) -> Request | None:
        try:
            message = _decode(line.removeprefix(b"\xef\xbb\xbf"))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self.respond(None, wire.Error(wire.PARSE_ERROR, f"The line is not JSON: {error}"))
            return None
        fields = message if isinstance(message, dict) else {}
        request_id = fields["id"] if type(fields.get("id")) in (int, float, str) else None
        if "method" not in fields and ("result" in fields or "error" in fields):
            if then := self._awaited.pop(request_id, None):
                then(None if fields.get("error") else fields.get("result"))
            return None
        try:
            return msgspec.convert(message, Request)
        except msgspec.ValidationError as error:
            self.respond(
                request_id, wire.Error(wire.INVALID_REQUEST, f"This is no JSON-RPC request: {error}")
            )
            return None

    def _refuse_long(self, line: bytes) -> None:
        found = re.match(rb'\s*\{[^{\[]*?"id"\s*:\s*(?:(-?\d{1,18})\s*,|"([\w.:-]*)")', line[:1000])
        while line and not line.endswith(b"\n"):
            line = self._source.readline(1024 * 1024)
        request_id = None if found is None else int(found[1]) if found[1] else found[2].decode()
        self.respond(request_id, wire.Error(wire.INVALID_REQUEST, "The message is over the limit of 64 MiB."))


def _decode(line: bytes) -> object:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:  # JavaScript writes half a surrogate pair when it cuts a string.
        return msgspec.json.decode(
            re.sub(_SURROGATE, lambda match: rb"\ufffd" if match[1] else match[0], line)
        )
