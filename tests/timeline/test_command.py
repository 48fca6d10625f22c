"""``anvil trace`` on real traces and on bad files."""

import pytest

from anvil.timeline.folding import Reader
from tests.support.model_server import Refusal, calls, says
from tests.support.scripts import in_turn, task, write
from tests.timeline.traces import charts, line, prompt


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.jsonl"


def test_a_real_trace_is_understood_whole(command, model, trace, tmp_path):
    def lanes(name, request):
        return Refusal(502, "overloaded", {"Retry-After": 0}) if name == "b" else says("fine")

    model.script = in_turn(calls(task("a"), task("b"), write("a.txt")), lanes=lanes)
    flags = ["--permission-mode", "acceptEdits", "--max-parallel", "1", "--llm-retries", "1"]
    command("-p", "go", "--trace-jsonl", trace, *flags)
    (chart,) = charts(trace.read_text().splitlines())
    root, first, second = chart.rows
    assert {span.kind for span in root.spans} == {"model", "queued", "tool", "lanes"}
    assert [span.kind for span in second.spans] == ["queued", "failed", "retry", "failed"]
    assert second.spans[0].end >= first.end
    assert [row.usage.input_tokens for row in chart.rows] == [2000, 1000, 0]

    shown = command("trace", trace)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "general-purpose job b" in shown.stdout
    assert "overloaded" in shown.stdout
    assert "\x1b" not in shown.stdout

    page = tmp_path / "trace.html"
    assert command("trace", trace, "--html", page).returncode == 0
    assert "job b" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "bad",
    [
        '{"type":"llm_req\n',
        '{"type":"tool_timing","title":"torn, and followed on its line by the next rec',
        line("from_the_future", 1),
        line("llm_response", 1, usage="many"),
        line("step", 1e300),
        "[1]\n",
        '{"x":' * 100_000 + "\n",
        "\0\0\0\n",
    ],
    ids=lambda bad: repr(bad[:24]),
)
def test_a_bad_line_costs_only_itself(bad):
    first, *rest = good = prompt(0, 2)
    reader = Reader((first + bad + "".join(rest)).split("\n"))
    assert list(reader) == list(Reader(good))
    assert reader.skipped == 1


def test_a_bom_crlf_odd_bytes_and_a_torn_end_leave_the_picture_as_it_was(command, trace):
    clean = "".join([line("lane_start", 0, "a", agent="a\u2028b"), *prompt(0, 2)]).encode()
    trace.write_bytes(clean)
    expected = command("trace", trace).stdout
    trace.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n") + b'\xff\n{"type":"\xe5\xad')
    shown = command("trace", trace)
    assert (shown.returncode, shown.stdout) == (0, expected)
    assert shown.stderr.endswith("malformed: 2\n")


def test_prose_is_wrapped_to_the_terminal(command, trace, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    trace.write_text(line("prompt_end", 0, stop="error", error="long " * 60))
    assert max(map(len, command("trace", trace).stdout.splitlines())) == 50


def test_an_empty_file_says_so(command, trace):
    trace.touch()
    shown = command("trace", trace)
    assert (shown.returncode, shown.stdout) == (0, "The trace holds no records.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "No such file"),
        (["."], "Is a directory"),
        (["t", "--html", "missing/page"], "cannot be written"),
        (["t", "--html", "./t"], "the trace itself"),
    ],
)
def test_a_wrong_path_is_bad_usage_and_harms_nothing(command, repo, arguments, cause):
    (repo / "t").write_text(line("prompt_start", 0))
    refused = command("trace", *arguments)
    assert refused.returncode == 2
    assert cause in refused.stderr
    assert (repo / "t").read_text() == line("prompt_start", 0)
