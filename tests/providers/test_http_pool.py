"""The pooled transport, against servers that answer with exact bytes."""

import asyncio
import contextlib

import pytest

from anvil.providers import http
from anvil.providers.http import MAX_HEAD_BYTES, Request, TransportError, Url
from tests.support.waiting import PATIENCE

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextlib.asynccontextmanager
async def serving(answer, *, hang_up=False):
    """Yields a function that fetches a body through one pool, and the connections that were accepted."""
    accepted = []

    async def handle(reader, writer):
        accepted.append(writer)
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answer)
                await writer.drain()
                if hang_up:
                    return

    async def fetch(**headers):
        response = await pool.attach(None).send(Request("GET", Url.parse(url), headers))
        async with contextlib.aclosing(response):
            return await response.read_up_to(1 << 30)

    pool = http.ConnectionPool()
    async with await asyncio.start_server(handle, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        try:
            yield fetch, accepted
        finally:
            await pool.close()


def fetched(answer, **headers):
    async def run():
        async with serving(answer, hang_up=True) as (fetch, _):
            return await fetch(**headers)

    return asyncio.run(run())


def test_conversations_share_a_connection():
    async def run():
        async with serving(OK) as (fetch, accepted):
            return [await fetch() for _ in range(3)], len(accepted)

    assert asyncio.run(run()) == ([b"ok"] * 3, 1)


def test_requests_past_the_limit_on_open_files_wait_their_turn(monkeypatch):
    monkeypatch.setattr(http.resource, "getrlimit", lambda _: (16, 16))  # Room for two.
    open_at_once = []
    dial = http.ConnectionPool._dial

    def counting(pool, *arguments):
        open_at_once.append(len(pool._open) + 1)
        return dial(pool, *arguments)

    monkeypatch.setattr(http.ConnectionPool, "_dial", counting)

    async def run():
        async with serving(OK) as (fetch, _):
            return await asyncio.gather(*(fetch() for _ in range(20)))

    assert asyncio.run(run()) == [b"ok"] * 20
    assert max(open_at_once) <= 2


def test_a_full_pool_keeps_its_connections_while_no_request_waits(monkeypatch):
    monkeypatch.setattr(http.resource, "getrlimit", lambda _: (16, 16))  # Room for two.

    async def run():
        async with serving(OK) as (fetch, accepted):
            for _ in range(5):
                await asyncio.gather(fetch(), fetch())
            return len(accepted)

    assert asyncio.run(run()) == 2


@pytest.mark.parametrize("passes", range(1, 16))
def test_cancelled_requests_give_their_room_back(monkeypatch, passes):
    """After so many passes of the loop, a request may wait, have been let in, dial or read."""
    monkeypatch.setattr(http.resource, "getrlimit", lambda _: (8, 8))  # Room for one.

    async def run():
        async with serving(OK) as (fetch, accepted), asyncio.timeout(PATIENCE):
            *cancelled, last = (asyncio.create_task(fetch()) for _ in range(4))
            for request in cancelled:
                for _ in range(passes):
                    await asyncio.sleep(0)
                request.cancel()
            assert await last == b"ok"
            before = len(accepted)
            assert (await fetch(), len(accepted)) == (b"ok", before)

    asyncio.run(run())


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\nTrailer: x\r\n\r\n",
    ],
)
def test_each_way_to_frame_a_body_is_read(answer):
    assert fetched(answer) == b"ok"


def test_a_body_larger_than_the_buffer_arrives_whole():
    body = bytes(range(256)) * 20_000
    assert fetched(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)) == body


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "without an answer"),
        (OK[:-1], "before the answer was complete"),
        (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 2 * MAX_HEAD_BYTES, "headers are too long"),
    ],
    ids=["none", "cut", "not-http", "endless-head"],
)
def test_a_broken_answer_is_an_error(answer, cause):
    with pytest.raises(TransportError, match=cause):
        fetched(answer)


def test_a_header_cannot_smuggle_another():
    with pytest.raises(TransportError, match="line break"):
        fetched(OK, name="a\r\nInjected: b")
