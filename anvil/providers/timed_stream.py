"""One try of a streamed request, under the idle and stall clocks: from the server's bytes to events."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Iterator

from anvil.config.settings import Settings
from anvil.core.model import Stream, TextArrived, UsageSoFar
from anvil.core.values import ModelReply
from anvil.event_loop import wait_for
from anvil.providers import failures
from anvil.providers.api import Api, Delta
from anvil.providers.failures import RequestError, StaleConnectionError
from anvil.providers.http import Request, Response, Transport, TransportError

MAX_EVENT_BYTES = 16 * 1024 * 1024

# A reply that is complete does not wait long for a server that leaves its stream open.
_WAIT_FOR_USAGE = 1.0
_WAIT_FOR_CLOSE = 0.1  # Only a response that was read to its end leaves a connection to use again.


class TimedStream:
    """Sends one request, and feeds the events of its answer to the API's reader."""

    def __init__(self, api: Api, settings: Settings, stream: Stream) -> None:
        self._api, self._settings, self._stream = api, settings, stream
        self.relay = Relay(stream)
        self.reader = api.reader(api.target, self.relay.add)
        self._clock = asyncio.timeout(None)
        self._deadline = 0.0  # The clock is set to it once for each read, not for each event.
        self._start = b""  # Of the body, in case it turns out to be no stream.
        self._event_bytes = 0
        self._has_events = False
        self._at_end = False
        self.request_id = ""

    async def run(self, transport: Transport, request: Request) -> ModelReply:
        """Return the whole reply, or raise ``RequestError``."""
        response = None
        try:
            async with self._clock:
                self._allow(self._settings.llm_idle_timeout_secs)
                self._clock.reschedule(self._deadline)
                response = await transport.send(request)
                self.request_id = failures.request_id(response)
                if not response.is_success:
                    raise await failures.refusal(response)
                await self._read(response)
        except TimeoutError:
            pass
        except TransportError as error:
            if not self.reader.complete:
                failure = failures.unreachable(error, request.url)
                if response is None and error.kind == "hang_up":
                    raise StaleConnectionError(failure.cause, failure.quoted, transient=True) from None
                raise failure from None
        finally:
            self.relay.flush()
            if response is not None:
                await response.aclose()
        if not self.reader.complete:
            raise self._why_unfinished()
        reply = self.reader.reply()
        self.relay.flush()  # The reader may have held back what looked like the start of a tag.
        return reply

    async def _read(self, response: Response) -> None:
        """Read the body as events, whatever its media type, since servers send them under several."""
        parser = EventParser()
        if has_lines := self._api.has_json_lines:  # Each becomes an event.
            self._parse(parser, b"data:")
        while data := await response.read():
            if not self._has_events and len(self._start) < failures.MAX_ERROR_BYTES:
                self._start += data
            self._event_bytes += len(data)
            if self._event_bytes > MAX_EVENT_BYTES:
                raise RequestError(f"an event is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")
            self._parse(parser, data.replace(b"\n", b"\n\ndata:") if has_lines else data)
            if not self._stream.unpaused.is_set() and not self.reader.ended:
                await self._wait_until_unpaused()
            self._clock.reschedule(self._deadline)
        self._at_end = True
        self._parse(parser, b"\n\n")  # Some servers do not end their last event.

    def _parse(self, parser: EventParser, piece: bytes) -> None:
        for name, data in parser.feed(piece):
            self._event_bytes = 0
            if not self.reader.ended:
                self._take(name, data.strip())

    def _take(self, name: bytes, data: str) -> None:
        reader = self.reader
        if name == b"error":
            raise failures.reported(data)
        if data[:1] in ("", ":") or name == b"ping":  # Some proxies wrap comments as data.
            return
        self._has_events = True
        progress, was_complete, usage = reader.progress, reader.complete, reader.usage
        try:
            reader.feed(data)
        except (ValueError, RecursionError):
            if not self._at_end:  # Else the stream was cut inside this event.
                raise RequestError("the server sent an event that cannot be read", data[:9999]) from None
        finally:
            if reader.usage != usage and not reader.complete:
                self._stream.deliver(UsageSoFar(reader.usage))
        if reader.ended:
            self._allow(_WAIT_FOR_CLOSE)
        elif reader.progress > progress or reader.complete > was_complete:
            self._allow(_WAIT_FOR_USAGE if reader.complete else self._settings.llm_stall_timeout_secs)

    def _allow(self, seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().time() + seconds

    async def _wait_until_unpaused(self) -> None:
        left = self._deadline - asyncio.get_running_loop().time()
        self._clock.reschedule(None)
        await wait_for(self._stream.unpaused)
        self._allow(left)

    def _why_unfinished(self) -> RequestError:
        if self._clock.expired() and self.reader.progress:
            seconds = self._settings.llm_stall_timeout_secs
            cause = f"timed out: the reply stalled for {seconds:g} s"
            return RequestError(cause, advice="stall", transient=True)
        if self._clock.expired():
            seconds = self._settings.llm_idle_timeout_secs
            return RequestError(f"timed out: no reply began in {seconds:g} s", advice="idle")
        if not self._has_events and self._start.lstrip()[:1] not in (b"", b":"):
            return failures.not_a_stream(self._start)
        return RequestError("the stream ended before the reply was complete", transient=True)


class Relay:
    """Passes text and thoughts on, as one event for all that one read from the network brought."""

    def __init__(self, stream: Stream) -> None:
        self.has_text = False
        self._deliver = stream.deliver
        self._kind: Delta = TextArrived
        self._pieces: list[str] = []
        self._pairing = codecs.getincrementaldecoder("utf-16-le")("replace")  # Holds back half an emoji.

    def add(self, kind: Delta, text: str) -> None:
        if kind is not self._kind:
            self.flush()
            self._kind = kind
        if not self._pieces:
            asyncio.get_running_loop().call_soon(self.flush)  # That is, when the reader next has to wait.
        self._pieces.append(text)

    def flush(self) -> None:
        text = self._pairing.decode("".join(self._pieces).encode("utf-16-le", "surrogatepass"))
        self._pieces.clear()
        if text:
            self.has_text = self.has_text or self._kind is TextArrived
            self._deliver(self._kind(text))


class EventParser:
    """Finds the server-sent events in a body that arrives in pieces."""

    def __init__(self) -> None:
        self._unended = bytearray()
        self._after_return = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> Iterator[tuple[bytes, str]]:
        """Yield the name and the data of each event that this piece completes."""
        rest = piece.removeprefix(b"\n") if self._after_return else piece  # A CRLF was cut in two.
        self._after_return = piece.endswith(b"\r")
        lines = rest.splitlines()
        unended = lines.pop() if lines and not rest.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = (bytes(self._unended) + lines[0]).removeprefix(codecs.BOM_UTF8)
            self._unended.clear()
        self._unended += unended
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line and (self._data or self._name):
                event = self._name, b"\n".join(self._data).decode(errors="replace")
                self._name, self._data = b"", []
                yield event
