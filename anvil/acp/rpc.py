"""JSON-RPC over stdio, with the threads that write its frames and run its slow requests."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

HIGH_WATER = 1024 * 1024
MAX_LINE = 64 * 1024 * 1024
MAX_UNREAD = 128 * 1024 * 1024  # A client that keeps asking but never reads is made to wait from here on.

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800
AUTH_REQUIRED = -32000
RESOURCE_NOT_FOUND = -32002

Id = int | float | str | None
Json = dict[str, object]  # What Anvil sends is written out with the keys of ACP's schema.

_ENCODER = msgspec.json.Encoder()

# A backslash that is itself escaped, a whole surrogate pair, or in the group half a pair.
_SURROGATE = rb"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))"


class Request(msgspec.Struct, frozen=True):
    """A request or, without an ``id``, a notification."""

    method: str
    params: Any = None
    id: Id | msgspec.UnsetType = msgspec.UNSET


class Error(msgspec.Struct, frozen=True, omit_defaults=True):
    code: int
    message: str
    data: Json | None = None


def without_nulls(**fields: object) -> Json:
    """Return an object that lacks the fields that are None. To a client, a null may mean "clear this"."""
    return {name: value for name, value in fields.items() if value is not None}


class Connection:
    def __init__(self, source: BinaryIO, writer: BackgroundWriter) -> None:
        self.writer = writer
        self._source = source
        self._ids = itertools.count(1)
        self._awaited: dict[Id, Callable[[object], object]] = {}

    def requests(self) -> Iterator[Request]:
        """Yield the requests until the input ends. It also delivers responses and answers malformed lines."""
        while line := self._source.readline(MAX_LINE + 2):
            if len(line) > MAX_LINE and len(line.rstrip(b"\r\n")) > MAX_LINE:
                self._refuse_long(line)
            elif not line.isspace() and (request := self._parse(line)):
                yield request
            self.writer.wait(MAX_UNREAD)

    def respond(self, request_id: Id | msgspec.UnsetType, result: object) -> None:
        if request_id is not msgspec.UNSET:
            self._send({"id": request_id, "error" if isinstance(result, Error) else "result": result})

    def notify(self, method: str, *each: object) -> None:
        """Send one notification for each of these params, in one write."""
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

    def _send(self, *messages: Json) -> None:
        self.writer.write(_ENCODER.encode_lines([{"jsonrpc": "2.0", **fields} for fields in messages]))

    def _parse(self, line: bytes) -> Request | None:
        try:
            message = _decode(line.removeprefix(b"\xef\xbb\xbf"))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self.respond(None, Error(PARSE_ERROR, f"The line is not JSON: {error}"))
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
            self.respond(request_id, Error(INVALID_REQUEST, f"This is no JSON-RPC request: {error}"))
            return None

    def _refuse_long(self, line: bytes) -> None:
        found = re.match(rb'\s*\{[^{\[]*?"id"\s*:\s*(?:(-?\d{1,18})\s*,|"([\w.:-]*)")', line[:1000])
        while line and not line.endswith(b"\n"):
            line = self._source.readline(1024 * 1024)
        request_id = None if found is None else int(found[1]) if found[1] else found[2].decode()
        self.respond(request_id, Error(INVALID_REQUEST, "The message is over the limit of 64 MiB."))


def _decode(line: bytes) -> object:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:  # JavaScript writes half a surrogate pair when it cuts a string.
        return msgspec.json.decode(
            re.sub(_SURROGATE, lambda match: rb"\ufffd" if match[1] else match[0], line)
        )


class KeyedExecutor:
    """Runs the jobs of one topic in order, and those of different topics side by side."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, deque[Callable[[], object]]] = {}  # A topic has a thread while it is here.

    def has(self, topic: str) -> bool:
        return topic in self._queues

    def add(self, topic: str, job: Callable[[], object]) -> bool:
        """Queue a job, which must not raise. Returns False, and drops it, if no thread can be started."""
        with self._changed:
            if topic not in self._queues:
                thread = threading.Thread(target=self._work, args=[topic], name="anvil-executor", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return False
            self._queues.setdefault(topic, deque()).append(job)
        return True

    def wait(self, timeout: float) -> None:
        """Wait until no job is left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queues, timeout)

    def _work(self, topic: str) -> None:
        while job := self._next(topic):
            job()

    def _next(self, topic: str) -> Callable[[], object] | None:
        with self._changed:
            if self._queues[topic]:
                return self._queues[topic].popleft()
            del self._queues[topic]
            self._changed.notify_all()
            return None


class BackgroundWriter:
    """Writes on a thread of its own, so ``write`` never blocks. Producers should wait if it ``is_behind``."""

    def __init__(self, descriptor: int, on_broken: Callable[[], object] = lambda: None) -> None:
        self._descriptor = descriptor
        self._on_broken = on_broken
        self._lock = threading.Lock()
        self._filled = threading.Condition(self._lock)
        self._drained = threading.Condition(self._lock)
        self._pieces: list[bytes] = []
        self._backlog = 0
        self._broken = False
        self._resumers: list[Callable[[], object]] = []
        threading.Thread(target=self._pump, name="anvil-writer", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._lock:
            if not self._broken:
                self._pieces.append(data)
                self._backlog += len(data)
                self._filled.notify()

    @property
    def is_behind(self) -> bool:
        return self._backlog > HIGH_WATER

    def throttle(self, pause: Callable[[], object], resume: Callable[[], object]) -> None:
        """If it is behind, call ``pause`` now and ``resume`` once it has caught up."""
        with self._lock:
            if self.is_behind and resume not in self._resumers:
                pause()
                self._resumers.append(resume)

    def wait(self, backlog: int = HIGH_WATER, timeout: float | None = None) -> None:
        """Block until at most this many bytes are unwritten."""
        with self._lock:
            self._drained.wait_for(lambda: self._backlog <= backlog, timeout)

    def _pump(self) -> None:
        while not self._broken:
            with self._lock:
                self._filled.wait_for(lambda: self._pieces)
                data, self._pieces = b"".join(self._pieces), []
            delivered = self._write_all(memoryview(data))
            with self._lock:
                self._broken = not delivered
                self._backlog = self._backlog - len(data) if delivered else 0
                while self._resumers and not self.is_behind:
                    self._resumers.pop()()
                self._drained.notify_all()
        self._on_broken()

    def _write_all(self, data: memoryview) -> bool:
        with contextlib.suppress(OSError):
            while data:
                data = data[write_some(self._descriptor, data) :]
        return not data


def write_some(descriptor: int, data: bytes | memoryview) -> int:
    """As ``os.write``, but it waits for room even on a non-blocking descriptor, such as Node.js hands out."""
    while True:
        try:
            return os.write(descriptor, data)
        except BlockingIOError:
            select.select([], [descriptor], [])
