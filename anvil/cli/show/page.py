"""An outline as one HTML page that needs nothing else. Its policy forbids scripts and every request."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Iterator, Sequence

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token

import anvil
from anvil.cli.result_json import fate
from anvil.cli.show.outline import Call, Check, Exchange, Outline, Plan, Said
from anvil.cli.terminal import PLAN_MARKS, attached, diff_lines, inert

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --well: #f4f5f7; --ink: #1c2330; --faint: #667085; --line: #e0e3ea;
  --user: #2f62c9; --good: #0d7359; --bad: #c22f38; --lane: #7b5cd6;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1218; --card: #181c25; --well: #11151c; --ink: #e4e8f0; --faint: #939db0; --line: #2c3342;
    --user: #7ea6f5; --good: #3fcfa3; --bad: #ff737b; --lane: #ab94f5;
  }
}
* { box-sizing: border-box; margin: 0; overflow-wrap: anywhere; }
body { max-width: 960px; margin: auto; padding: 24px 16px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; }
h1 { font-size: 20px; }
h2 { font-size: 13px; color: var(--faint); }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 16px; margin-top: 8px; font-size: 13px; }
dt, footer, .thought, .dim { color: var(--faint); }
section { margin-top: 16px; padding: 14px 18px; background: var(--card); border: 1px solid var(--line);
  border-radius: 10px; }
section.undone { border-style: dashed; opacity: .7; }
section > * + *, .lane > * + *, details > * + * { margin-top: 8px; }
p, pre { white-space: pre-wrap; }
pre { max-height: 32em; overflow: auto; padding: 8px 10px; background: var(--well); border-radius: 6px;
  font: 12.5px/1.45 ui-monospace, monospace; }
img { max-width: 100%; max-height: 24em; }
summary, footer, .plan { font-size: 13px; }
summary { cursor: pointer; }
summary b { margin-right: 6px; }
.request, .steering { padding-left: 12px; border-left: 3px solid var(--user); font-weight: 600; }
.steering::before { content: "Steering: "; color: var(--user); }
.lane { padding-left: 12px; border-left: 3px solid var(--lane); font-size: 14px; }
.lane .request { padding: 0; border: 0; }
.completed, .passed, .green { color: var(--good); }
.failed, .red { color: var(--bad); }
.open, .cyan { color: var(--user); }
.bold { font-weight: 600; }
.markdown > * + *, .markdown li > * + * { margin-top: 8px; }
.markdown p { white-space: pre-line; }
.markdown :is(h1, h2, h3, h4, h5, h6) { font-size: 1.1em; color: inherit; }
.markdown :not(pre) > code { padding: 1px 4px; background: var(--well); border-radius: 4px; font-size: .9em; }
.markdown table { display: block; overflow-x: auto; border-collapse: collapse; }
.markdown :is(th, td) { padding: 4px 10px; border: 1px solid var(--line); overflow-wrap: normal; }
.markdown blockquote { padding-left: 12px; border-left: 3px solid var(--line); color: var(--faint); }
.markdown a { color: var(--user); }
"""


def page(session: Outline) -> Iterator[str]:
    title = _text(session.title or "A session with no prompt")
    yield '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield '<meta http-equiv="x-dns-prefetch-control" content="off">'
    yield '<meta name="referrer" content="no-referrer">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>Anvil session</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>"
    yield f"<dl>{''.join(f'<dt>{name}<dd>{_text(value)}' for name, value in session.facts())}</dl>"
    for number, prompt in enumerate(session.prompts, 1):
        yield '<section class="undone">' if prompt.undone else "<section>"
        yield f"<h2>Prompt {number}{' (undone)' if prompt.undone else ''}</h2>"
        yield from _exchange(prompt)
        yield "</section>"


def _exchange(exchange: Exchange) -> Iterator[str]:
    yield f'<p class="request">{_text(exchange.text)}</p>'
    yield from map(_attachment, exchange.attachments)
    for entry in exchange.entries:
        match entry:
            case Said(type="thought"):
                yield '<details class="thought"><summary>Thought</summary>'
                yield f"<p>{_text(entry.text)}</p></details>"
            case Said(type="reply"):
                yield _markdown(entry.text)
            case Said():
                yield f'<p class="{entry.type}">{_text(entry.text.strip())}</p>'
            case Plan():
                steps = "\n".join(f"{PLAN_MARKS[step['status']]} {step['step']}" for step in entry.steps)
                yield f'<pre class="plan">{_text(steps)}</pre>'
            case Check():
                yield "<details open>" if entry.status == "failed" else "<details>"
                verdict = f'<b class="{entry.status}">check {entry.status}</b>'
                yield f"<summary>{verdict} {_text(entry.command)}</summary>"
                yield f"<pre>{_text(entry.output or '(no output)')}</pre></details>"
            case Call():
                yield from _call(entry)
    if words := exchange.ending():
        yield f"<footer>{_text(words)}</footer>"


def _call(call: Call) -> Iterator[str]:
    plan = call.arguments.get("plan") if call.tool == "propose_plan" else None
    yield "<details open>" if call.diffs or call.lanes or plan or call.status == "failed" else "<details>"
    yield f'<summary><b class="{call.status}">{call.status}</b> {_text(call.title)}</summary>'
    for lane in call.lanes:
        yield from ('<div class="lane">', *_exchange(lane), "</div>")
    yield from (f"<p>Sent back: {_text(reason)}</p>" for reason in call.repairs)
    if call.change:
        yield f"<p>Change {_text(fate(call.change))}</p>"
    if isinstance(plan, str):
        yield _markdown(plan)
    elif not (call.lanes or call.diffs):
        yield f'<pre class="dim">{_text(msgspec.json.encode(call.arguments).decode())}</pre>'
    for diff in call.diffs:
        lines = (f'<span class="{style}">{html.escape(line)}</span>' for line, style in diff_lines(diff))
        yield "<pre>" + "\n".join(lines) + "</pre>"
    if call.result and not call.repeats_its_lane:
        yield f"<pre>{_text(call.result)}</pre>"
    yield "</details>"


def _attachment(part: anvil.Image | anvil.Resource) -> str:
    name = _text(attached(part))
    if isinstance(part, anvil.Resource):
        return f"<details><summary>{name}</summary><pre>{_text(part.content or part.uri)}</pre></details>"
    if re.fullmatch("image/(png|jpeg|gif|webp)", part.media_type):
        return f'<img alt="{name}" src="data:{part.media_type};base64,{_text(part.data)}">'
    return f"<p>{name}</p>"


def _markdown(text: str) -> str:
    return f'<div class="markdown reply">{_parser().render(inert(text))}</div>'


@functools.cache
def _parser() -> MarkdownIt:
    """Return a parser that leaves HTML as text, turns images into links, and links only to web and e-mail."""

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return url.lower().startswith(("http://", "https://", "mailto:"))

    def image(_: object, tokens: Sequence[Token], index: int, *__: object) -> str:
        address = html.escape(str(tokens[index].attrs["src"]))
        return f'[image: <a href="{address}">{html.escape(tokens[index].content) or address}</a>]'

    parser = Parser("js-default")
    parser.add_render_rule("image", image)
    return parser


def _text(text: str) -> str:
    return html.escape(inert(text))
