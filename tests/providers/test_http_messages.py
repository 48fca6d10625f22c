"""Addresses, compressed bodies and server-sent events, compared with what httpx makes of them."""

import asyncio
import gzip
import itertools
import zlib

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.providers.http import Response, TransportError, Url
from anvil.providers.timed_stream import EventParser


@pytest.mark.parametrize(
    "text",
    [
        "http://Host.example",
        "https://host.example:443/v1/?api-version=1#part",
        "http://[::1]:8080/a b/é?q=é",
        "https://u%40x:p%3A@straße.example:8443/a%2Fb/m@1:call",
    ],
)
def test_an_address_is_read_as_httpx_reads_it(text):
    ours, theirs = Url.parse(text), httpx.URL(text)
    assert (ours.netloc, ours.target) == (theirs.netloc.decode(), theirs.raw_path.decode())
    assert ours.login == (f"{theirs.username}:{theirs.password}" if theirs.userinfo else "")


@pytest.mark.parametrize(
    "text", ["host:80", "ftp://h", "http://", "http://h:x", "http://h/\r\nA: b", "http://[::1"]
)
def test_a_broken_address_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        Url.parse(text)


@given(st.sampled_from(["\n", "\r", "\r\n"]), st.sets(st.integers(1, 60)))
def test_events_are_the_same_wherever_the_body_is_cut(end, cuts):
    lines = [
        "\ufeffevent: a",
        "data: é\u2028",
        "data:two",
        "",
        ": comment",
        "",
        "id: 1",
        "data",
        "",
        "data: cut",
    ]
    body, parser = end.join(lines).encode(), EventParser()
    pieces = filter(None, (body[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), None])))
    assert [event for piece in pieces for event in parser.feed(piece)] == [(b"a", "é\u2028\ntwo"), (b"", "")]


def unpacked(encoding, body):
    pieces = iter([body[:3], body[3:]])

    async def read():
        return next(pieces, b"")

    return asyncio.run(Response(200, [(b"Content-Encoding", encoding)], read, None).read_up_to(1 << 30))


@pytest.mark.parametrize(("encoding", "pack"), [(b"gzip", gzip.compress), (b"deflate", zlib.compress)])
def test_a_compressed_body_is_unpacked(encoding, pack):
    assert unpacked(encoding, pack(b"text" * 1_000_000)) == b"text" * 1_000_000
    with pytest.raises(TransportError, match="decompressed"):
        unpacked(encoding, b"not packed")
