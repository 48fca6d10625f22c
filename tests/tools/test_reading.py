"""read_file and list_directory."""

import os
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.core.errors import CancelledError
from anvil.tools.paging import Page


def test_a_file_is_returned_as_it_is_without_its_bom(bench):
    bench.put("a", "\ufeffone\r\n\ttwo\u2028\fthree")
    assert bench.call("read_file", file_path="a") == "one\r\n\ttwo\u2028\fthree"


def test_a_window_names_its_lines_and_the_next_offset(bench):
    bench.put("a", "0\n1\n2\n3")
    assert bench.call("read_file", file_path="a", offset="1", limit=2) == (
        "1\n2\n\n[Lines 2-3 of 4. Continue with offset=3.]"
    )
    assert bench.call("read_file", file_path="a", offset=3) == "3\n[Lines 4-4 of 4. That is the end.]"
    assert "4 lines" in bench.error("read_file", file_path="a", offset=4)


@pytest.mark.parametrize(
    "content",
    [b"line\n" * 30_000, b"a\n" + "€".encode() * 50_000 + b"\nb\n", b"\xff" * 60_000, b"\xe9\xe9\n" * 20_000],
    ids=["lines", "one huge line", "invalid bytes", "latin-1"],
)
def test_following_the_notes_gives_the_whole_file(bench, content):
    bench.put("a", content)
    whole, where = "", {"offset": 0}
    while where:
        text, _, note = bench.call("read_file", file_path="a", **where).rpartition("\n[")
        whole += text
        where = dict(re.findall(r"(\w+)=(\d+)", note.partition(", or")[0]))
    assert whole == content.decode(errors="replace")


@given(st.lists(st.text("ab\r", max_size=3), min_size=1), st.integers(1, 9), st.data())
def test_a_page_does_not_depend_on_how_its_blocks_are_split(lines, size, data):
    offset = data.draw(st.integers(0, len(lines) - 1))
    content = "".join(f"{line}\n" for line in lines).encode()
    text = Page(offset).of(content[at : at + size] for at in range(0, len(content), size))
    assert text.partition("\n[")[0] == "".join(f"{line}\n" for line in lines[offset:])


def test_a_window_of_a_large_file_takes_little_memory(bench):
    bench.put("a", b"123456789\n" * 3_000_000 + b"last\n")
    tracemalloc.start()
    try:
        assert bench.call("read_file", file_path="a", offset=3_000_000).startswith("last\n")
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_cancel_stops_a_read(bench):
    bench.put("a")
    bench.source.cancel()
    with pytest.raises(CancelledError):
        bench.call("read_file", file_path="a")


def test_what_is_not_a_text_file_is_named(bench):
    os.mkfifo(bench.folder / "pipe")
    bench.put("image", b"\x89PNG\0\0")
    bench.put("empty", "")
    causes = {
        "pipe": "pipe",
        "image": "binary",
        ".": "list_directory",
        "no": "not exist",
        "image/x": "directory",
    }
    for path, cause in causes.items():
        assert cause in bench.error("read_file", file_path=path)
    assert "empty" in bench.call("read_file", file_path="empty")


def test_a_listing_is_sorted_and_marks_folders(bench):
    for name in ("b", "a/x", ".hidden"):
        bench.put(name)
    assert bench.call("list_directory", path=".") == ".hidden\na/\nb\n"


def test_a_long_listing_can_be_continued(bench):
    for number in range(300):
        bench.put(f"{number:03}" + "x" * 200)
    offset = re.search(r"offset=(\d+)", bench.call("list_directory", path="."))[1]
    assert bench.call("list_directory", path=".", offset=offset).startswith(offset)


def test_a_listing_gives_large_sizes_and_a_cut_page_counts_all_lines(bench):
    bench.put("long", "0123456789\n" * 30_000 + "last")
    bench.put("short")
    assert bench.call("list_directory", path=".") == "long\t(330,004 bytes)\nshort\n"
    assert " of 30001. Continue" in bench.call("read_file", file_path="long")
