"""Markdown that is drawn as it arrives."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from anvil.cli.chat.markdown import MarkdownStream

SAMPLE = """# The title
Some **bold words**, *slanted*, `a * b` and [a link](http://x), in a line that must wrap twice at least.

7. a numbered item that is long enough to wrap round
  - snake_case, __init__.py, 2 * 3 and rows[0]
> quoted
```python
x = "**not bold**"  # a comment that is wider than the terminal
```
| name | n |
|---|--:|
| `a` | 1 |
end"""

DRAWN = """The title
Some bold words, slanted, a * b and a
link (http://x), in a line that must
wrap twice at least.

7. a numbered item that is long enough
   to wrap round
  • snake_case, __init__.py, 2 * 3 and
    rows[0]
│ quoted
── python ──────────────────────────────
x = "**not bold**"  # a comment that is wider than the terminal
────────────────────────────────────────
 name   n
──────────
 a      1
end"""


def stream(width=40):
    console = Console(file=io.StringIO(), width=width)
    return MarkdownStream(
        console, lambda row: console.print(row, soft_wrap=hasattr(row, "plain"))
    ), console.file


def drawn(pieces, width=40):
    markdown, out = stream(width)
    for piece in pieces:
        markdown.add(piece)
    markdown.finish()
    return "\n".join(row.rstrip() for row in out.getvalue().splitlines())


@settings(max_examples=40)
@given(st.integers(1, len(SAMPLE)), st.sampled_from(["\n", "\r\n"]))
def test_it_looks_the_same_however_it_is_cut(size, line_end):
    text = SAMPLE.replace("\n", line_end)
    assert drawn(text[start : start + size] for start in range(0, len(text), size)) == DRAWN


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*"*`[]()|#>-\\~ \n\t", "**", "é", "漢", "word", "long" * 20]), max_size=60),
    st.integers(4, 50),
)
def test_no_letter_is_lost_or_doubled_whatever_the_marks(pieces, width):
    source = "".join(pieces)
    if "```" not in source and "~~~" not in source:  # What follows a fence names a language.
        assert sorted(filter(str.isalpha, drawn(pieces, width))) == sorted(filter(str.isalpha, source))


@pytest.mark.parametrize(("start", "piece"), [("", "word "), ("**", "word "), ("", "x"), ("```\n", "code\n")])
def test_what_waits_to_be_drawn_stays_small_however_long_the_answer(start, piece):
    markdown, out = stream()
    markdown.add(start)
    for _ in range(2000):
        markdown.add(piece)
    assert out.getvalue().count(piece.strip()) > 2000 - 350 / len(piece)


@pytest.mark.parametrize("width", [20, 30, 44])
def test_a_table_keeps_its_words_whole(width):
    source = (
        "| Function | Status | Note |\n|-|-|-|\n| total_with_tax | deprecated | use the replacement now |\n"
    )
    text = drawn([source], width)
    assert {"total_with_tax", "deprecated", "replacement"} <= set(text.split())
    assert max(map(len, text.split("\n"))) <= width
