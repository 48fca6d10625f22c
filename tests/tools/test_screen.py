"""What is left of escape codes and redrawn lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.core.redaction import Redactor
from anvil.tools.command_output import Redrawing


def shown(data, size=1 << 16, redact=bytes):
    passed = []
    screen = Redrawing(passed.append, redact)
    for start in range(0, len(data), size):
        screen.feed(data[start : start + size])
    screen.close()
    return b"".join(passed)


@pytest.mark.parametrize("size", [1, 3, 1 << 16])
@pytest.mark.parametrize(
    ("printed", "left"),
    [
        ("\x1b[1;31mred\x1b[0m\x1b(B\n", "red\n"),
        ("\x1b[01;31m\x1b[Kmatch\x1b[m\x1b[K rest\n", "match rest\n"),
        ("1%\r50%\r100%\r\ndone", "100%\r\ndone"),
        ("1%\r100%\r", "100%"),
        ("working\r\x1b[Kdone\n", "done\n"),
        ("\x1b[2K\x1b[1G1/2\x1b[2K\x1b[1G2/2\n", "2/2\n"),
        ("wait é\b/\b-\b", "wait -"),
        ("a 1%\nb 1%\n\x1b[2Aa 9%\nb 9%\nend\n", "a 9%\nb 9%\nend\n"),
        ("a 1%\nb 1%\n\x1b[2A\ra 9%\x1b[2Bend\n", "a 9%\nb 1%\nend\n"),
        ("a\nb\nc\n\x1b[2A\x1b[Jd\n", "a\nd\n"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\x1b]0;title\x07\x1b[?25l", "link"),
        ("\x1b]never ended\nnext\x1b", "never ended\nnext"),
        ("\x1b[99999999999999999999A\x1b[2Jkept", "kept"),
    ],
)
def test_only_the_last_frame_is_left_however_the_output_is_split(printed, left, size):
    assert shown(printed.encode(), size).decode() == left


@given(
    st.lists(st.sampled_from([b"a", b" ", b"\t", b"\n", b"\r\n", b"\r\r\n", b"\xff", b"\0", b"\f", b"[0m"])),
    st.integers(1, 9),
)
def test_other_output_is_unchanged(pieces, size):
    assert shown(b"".join(pieces), size) == b"".join(pieces)


@pytest.mark.parametrize("between", [b"", b"\n"])
def test_a_key_is_removed_wherever_the_chunks_end(between):
    printed = (b"sk-0123\x1b[31m456789abcdef" + between) * 20_000
    assert shown(printed, 4099, Redactor(["sk-0123456789abcdef"]).data) == (b"[redacted]" + between) * 20_000
