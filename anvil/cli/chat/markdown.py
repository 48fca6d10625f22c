"""Markdown that arrives in pieces, drawn row by row.

A row that is finished is never drawn again, so a piece costs the same however long the answer has grown.
The model's line breaks and the numbers of its lists stay as it wrote them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.text import Text

from anvil.cli.terminal import inert

MAX_UNSETTLED = 300  # Characters that may wait for a mark to close.
MAX_TABLE_ROWS = 100
MAX_HIGHLIGHTED = 1000

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)")
_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_LEAD = re.compile(
    r"(?P<indent> *)(?:(?P<heading>#{1,6} )|(?P<quote>> ?)|(?P<bullet>[-*+] )|(?P<number>\d+[.)] ))?"
)
_INLINE = re.compile(
    r"\\(?P<escaped>[*`\[\]|~#])"
    r"|(?P<ticks>`{1,3})(?P<code>.{1,300}?)(?P=ticks)"
    r"|(?<![\w*])\*\*(?P<bold>\S(?:.{0,300}?\S)??)\*\*(?!\*)"
    r"|(?<![\w*])\*(?P<italic>[^\s*](?:[^*]{0,300}?[^\s*])??)\*(?![\w*])"
    r"|~~(?P<strike>.{1,300}?)~~"
    r"|(?<![\w\]])\[(?P<underline>[^\[\]]{1,300})\]\((?P<url>[^\s)]{1,300})\)"
)
_OPENER = re.compile(r"`|(?<![\w*])\*(?!\s)|~~|\[(?![^\]]*\][^(])")


class MarkdownStream:
    """Takes a message in pieces, and gives ``write`` each row as soon as nothing can change it."""

    def __init__(self, console: Console, write: Callable[[RenderableType], object]) -> None:
        self._console = console
        self._write = write
        self._source = ""  # Of the current line, what is not yet in a row.
        self._row: Text | None = None  # None until it is known that the line is prose.
        self._indent = self._style = ""
        self._fence = ""
        self._highlight: Callable[[str], Text] = Text
        self._table: list[list[Text]] = []

    @property
    def unfinished(self) -> Text:
        """The row that is being written."""
        if self._table and not self._source:
            return Text("|") + Text("|").join(self._table[-1])
        return (self._row or Text()) + inert(self._source[-MAX_UNSETTLED:]).expandtabs(4)

    def add(self, piece: str) -> None:
        *ends, rest = piece.split("\n")
        for end in ends:
            line, self._source = (self._source + end).removesuffix("\r"), ""
            self._end_line(line)
        self._source += rest
        is_prose = self._row is not None or not (
            self._fence or self._source[:40].lstrip().startswith(("|", "```", "~~~"))
        )
        if is_prose and len(self._source) > 20:
            self._settle()

    def finish(self) -> None:
        if self._source or self._row is not None:
            self.add("\n")
        self._end_table()
        self._fence = ""

    def _end_line(self, line: str) -> None:
        if self._row is not None:
            self._end_prose(line)
        elif self._fence:
            self._code(line)
        elif line.lstrip().startswith("|"):
            self._table_row(line)
        elif fence := _FENCE.match(line):
            self._end_table()
            self._fence, self._highlight = fence[1], _highlighter(fence[2])
            self._write(self._rule(inert(fence[2][:20])))
        elif len(line) < 200 and _RULE.fullmatch(line):
            self._end_table()
            self._write(self._rule())
        else:
            self._end_prose(self._begin_prose(line))

    def _rule(self, label: str = "") -> Text:
        return Text((f"── {label} " if label else "").ljust(min(self._console.width, 40), "─"), "dim")

    def _code(self, line: str) -> None:
        """Write a line of a fenced block. The terminal wraps it, so that it can be copied."""
        if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
            self._fence = ""
            self._write(self._rule())
        else:
            self._write((self._highlight if len(line) < MAX_HIGHLIGHTED else Text)(inert(line)))

    def _begin_prose(self, line: str) -> str:
        self._end_table()
        lead = _LEAD.match(line)
        assert lead is not None
        mark = "│ " if lead["quote"] else "• " if lead["bullet"] else lead["number"] or ""
        self._row = Text(lead["indent"][: self._console.width // 3] + mark)
        self._indent = self._row.plain if lead["quote"] else " " * len(self._row)
        self._style = "bold underline" if lead["heading"] else ""
        return line[lead.end() :]

    def _end_prose(self, rest: str) -> None:
        for start in range(0, len(rest), 10_000):
            self._extend(rest[start : start + 10_000])
        self._write(self._row or Text())
        self._row = None

    def _settle(self) -> None:
        """Move whole words into the row, up to the first mark that has yet to close."""
        source = self._begin_prose(self._source) if self._row is None else self._source
        closed = max(
            (match.end() for match in _INLINE.finditer(source) if match.end() < len(source)), default=0
        )
        opener = _OPENER.search(source, closed)
        cut = source.rfind(" ", closed, opener.start() if opener else None) + 1
        if len(source) - cut > MAX_UNSETTLED:
            cut = len(source) - 1
        self._source = source[cut:]
        self._extend(source[:cut])

    def _extend(self, source: str) -> None:
        assert self._row is not None
        self._row.append_text(_inline(inert(source).replace("\t", "    "), self._style))
        width = self._console.width
        if self._row.cell_len <= width:
            return
        indent = len(self._indent) if len(self._indent) < width // 2 else 0
        lead, body = self._row[:indent], self._row[indent:]
        *rows, last = body.wrap(self._console, width - indent, overflow="fold")
        for row in rows:
            row.rstrip()
            self._write(lead + row)
            lead = Text(self._indent[:indent])
        self._row = lead + last
        if body.plain.endswith(" ") and not last.plain.endswith(" "):
            self._row.append(" ")

    def _table_row(self, line: str) -> None:
        """Keep a row until its table ends, since a column's width depends on all its cells."""
        if line.strip("|:- \t"):
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
            self._table.append([_inline(inert(cell.strip())) for cell in cells])
        if len(self._table) == MAX_TABLE_ROWS:
            self._end_table()

    def _end_table(self) -> None:
        if not self._table:
            return
        from rich import box
        from rich.table import Column, Table

        rows, self._table = self._table, []
        columns = max(map(len, rows))
        head, *body = padded = [row + [Text()] * (columns - len(row)) for row in rows]
        cells = list(zip(*padded, strict=True))
        widths = [max(cell.cell_len for cell in column) for column in cells]
        least = [
            max((cell_len(w) for cell in column for w in cell.plain.split()), default=0) for column in cells
        ]
        room = self._console.width - 3 * columns + 1
        if sum(least) > room:  # No table could keep its words whole, so each row becomes a list.
            for number, row in enumerate(body or [[Text()] * columns]):
                if number:
                    self._write(Text())
                for name, cell in zip(head, row, strict=True):
                    self._write(Group(Text.assemble((f"{name.plain}: " if name else "", "bold"), cell)))
            return
        while sum(widths) > room:
            widest = max(range(columns), key=lambda n: widths[n] * (widths[n] > least[n]))
            widths[widest] -= max((widths[widest] - least[widest]) // 20, 1)
        heads = (Column(cell, width=width, overflow="fold") for cell, width in zip(head, widths, strict=True))
        table = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False)
        for row in body:
            table.add_row(*row)
        self._write(table)


def _inline(source: str, style: str = "") -> Text:
    return Text.assemble(*_spans(source, style))


def _spans(source: str, style: str) -> Iterator[tuple[str, str]]:
    """Yield each run of text with its style. A link shows where it leads, as text."""
    start = 0
    for match in _INLINE.finditer(source):
        yield source[start : match.start()], style
        start = match.end()
        if match["escaped"]:
            yield match["escaped"], style
        elif code := match["code"]:
            yield code[1:-1] if code[0] == code[-1] == " " else code, f"{style} cyan"
        for name in ("bold", "italic", "strike", "underline"):
            if match[name]:
                yield from _spans(match[name], f"{style} {name}")
        if match["url"]:
            yield f" ({match['url']})", "dim"
    yield source[start:], style


def _highlighter(language: str) -> Callable[[str], Text]:
    if not language:
        return Text
    from rich.syntax import Syntax

    if (lexer := Syntax("", language[:40]).lexer) is None:
        return Text
    syntax = Syntax("", lexer, theme="ansi_dark")

    def highlight(line: str) -> Text:
        text = syntax.highlight(line)
        text.remove_suffix("\n")
        return text

    return highlight
