"""No secret leaves by any exit."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anvil
from anvil.core.redaction import RedactedStream, Redactor, secrets_in
from tests.support.model_server import calls, says

TOKEN = "ghp_FAKE0123456789FAKE0123456789"
URL = "https://bot:FAKEpass98@example.invalid/a"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("GITHUB_TOKEN", TOKEN, "[redacted]"),
        ("ANY", TOKEN, "[redacted]"),
        ("DB_PASSWORD", "hunter22", "[redacted]"),
        ("DATABASE_URL", "postgres://app:s3cr3t-pw@db/x", "postgres://app:[redacted]@db/x"),
        ("DATABASE_URL", "postgres://postgres:postgres@db/x", "postgres://postgres:postgres@db/x"),
        ("DB_PASSWORD", "postgres", "postgres"),
        ("MY_API_KEY", "lm-studio", "lm-studio"),
        ("MY_API_KEY", "abc1234", "abc1234"),
        ("TEMPLATE", "https://u:${PASSWORD}@h", "https://u:${PASSWORD}@h"),
    ],
)
def test_what_counts_as_a_secret(name, value, shown):
    assert Redactor(secrets_in({name: value}))(value) == shown


@given(st.lists(st.integers(0, 120)))
def test_a_stream_shows_no_secret_wherever_it_is_cut(cuts):
    text, stream = f"A long thing: {TOKEN}, then {URL} g", RedactedStream(redact := Redactor([TOKEN]))
    ends = [0, *sorted(cuts), len(text)]
    pieces = [stream.feed(text[start:end]) for start, end in itertools.pairwise(ends)]
    assert "".join(pieces) + stream.flush() == redact(text)


def test_none_reaches_a_model_a_hook_the_store_the_trace_or_the_terminal(
    command, model, repo, home, monkeypatch
):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    hook = {"type": "command", "command": f"cat >> {home}/hook-input; echo $GITHUB_TOKEN >&2; exit 1"}
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.json").write_text(json.dumps({"hooks": {"PostToolUse": [{"hooks": [hook]}]}}))
    (repo / "AGENTS.md").write_text(URL)
    (repo / "long").write_text("z" * 47990 + TOKEN + "z" * 100)
    step = calls(("read_file", {"file_path": "long"}), ("read_file", {"file_path": "AGENTS.md"}))
    model.script = lambda request: says(TOKEN[:9], TOKEN[9:]) if request.turn else step
    flags = "--trust", "--attach", "AGENTS.md", "--check", f"echo {TOKEN}", "--trace-jsonl", home / "trace"
    done = command("-p", TOKEN, "--output-format", "stream-json", *flags)
    kept = "".join(path.read_text(errors="replace") for path in home.rglob("*") if path.is_file())
    assert (done.returncode, len(model.requests), (home / "hook-input").exists()) == (0, 2, True)
    assert "FAKE" not in "".join((done.stdout, done.stderr, kept, *(each.text for each in model.requests)))


def test_a_program_can_redact_its_own_text(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    with anvil.Runtime() as runtime:
        assert (runtime.redact(f"a {TOKEN}"), runtime.environ["GITHUB_TOKEN"]) == ("a [redacted]", TOKEN)
