"""``write_file`` protects what the model has not seen, and no tool mixes encodings."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import anvil
from anvil.core.model import ModelTraits
from anvil.core.records import Shortened
from anvil.core.redaction import Redactor
from anvil.core.results import settled
from anvil.core.values import FileSeen
from anvil.engine.transcript import Transcript
from anvil.testing import Call, ScriptedModel
from anvil.tools.write import after_edit, digest

LONG = "".join(f"value_{number} = {number}\n" for number in range(6000))
PNG = b"\x89PNG\r\n\x1a\n" + bytes(30)


def read(bench, **more):
    return bench.call("read_file", file_path="a", **more)


def write(bench, content="new\n"):
    bench.call("write_file", file_path="a", content=content)
    return (bench.folder / "a").read_bytes()


def refusal(bench, content="new\n"):
    before = (bench.folder / "a").read_bytes()
    error = bench.error("write_file", file_path="a", content=content)
    assert (bench.folder / "a").read_bytes() == before
    return error


def test_a_file_that_changed_since_it_was_read_must_be_read_again(bench):
    bench.put("a", "one\n")
    read(bench)
    bench.put("a", "two\n")
    assert "changed since you read it" in refusal(bench)
    bench.call("edit", file_path="a", old_string="t", new_string="T")
    assert "changed since you read it" in refusal(bench)
    read(bench)
    assert write(bench) == b"new\n"


def test_a_models_own_changes_and_a_save_of_the_same_text_keep_it_current(bench):
    bench.put("a", "one\n")
    read(bench)
    bench.put("a", "one\n")
    bench.call("edit", file_path="a", old_string="one", new_string="two")
    assert [write(bench, "three"), write(bench, "four")] == [b"three", b"four"]
    bench.put("a", "the user's")
    assert "changed" in refusal(bench)
    (bench.folder / "a").unlink()
    assert write(bench) == b"new\n"


def test_a_file_that_was_never_read_is_written_exactly(bench):
    bench.put("a", "\ufeffone\r\n")
    assert [write(bench, "1\r\n"), write(bench, "2\n")] == [b"1\r\n", b"2\n"]


@pytest.mark.parametrize(
    "content", [LONG, "\ufeff" + LONG, "word é " * 20_000, "\ufeff" + "x" * 70_000], ids=len
)
@pytest.mark.parametrize("numbered", [False, True])
def test_following_the_refusals_advice_leads_to_a_whole_read(bench, content, numbered):
    bench.put("a", content)
    text = read(bench, line_numbers=numbered)
    while "That is the end" not in text:
        where = {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", refusal(bench))}
        text = read(bench, line_numbers=numbered, **where)
    assert write(bench).endswith(b"new\n")


def test_pages_add_up_in_any_order_and_across_an_edit_but_a_gap_is_noticed(bench):
    bench.put("a", "1\n2\n3\n4\n5\n")
    read(bench, offset=3), read(bench, limit=2)
    bench.call("edit", file_path="a", old_string="1\n", new_string="0\none\n")
    assert "offset=3" in refusal(bench)
    read(bench, offset=3, limit=1), read(bench, limit=1)
    assert write(bench) == b"new\n"


@given(st.data())
def test_no_edit_makes_an_unread_byte_count_as_read(data):
    old = bytes(range(20))
    first, last, start, end = (n for _ in "ab" for n in sorted(data.draw(st.integers(0, 20)) for _ in "ab"))
    new = old[:start] + b"\xff" * data.draw(st.integers(0, 5)) + old[end:]
    unread = after_edit(FileSeen("a", digest(old), ((first, last),)), old, new).unread
    assert set(old[first:last]) & set(new) <= {byte for start, end in unread for byte in new[start:end]}


def test_a_read_that_was_shortened_to_fit_the_window_no_longer_counts(bench):
    bench.put("a", LONG[:5000])
    read(bench)
    Transcript(bench.tools["read_file"].context.seen).add(Shortened(1000))
    assert "only part" in refusal(bench)


@pytest.mark.parametrize(
    ("old", "given", "new"),
    [
        ("\ufeffa\r\nb\r\n", "a\nc\n", "\ufeffa\r\nc\r\n"),
        ("\ufeffa\r\n", "\ufeffa\r\nc\nd", "\ufeffa\r\nc\r\nd"),
        ("\ufeffa\n", "b\n", "\ufeffb\n"),
        ("a\nb\n", "a\r\nc\n", "a\nc\n"),
        ("a\rb\r", "a\nc\n", "a\rc\r"),
        ("a", "a\r\n", "a\r\n"),
        ("a\r\nb\nc\r\nb\r\n", "a\nb\nnew\nb\nb\n", "a\r\nb\nnew\r\nb\r\nb\r\n"),
    ],
)
def test_a_rewrite_keeps_the_line_ends_and_bom_each_time(bench, old, given, new):
    bench.put("a", old)
    read(bench)
    assert write(bench, given) == write(bench, given) == new.encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_of_wide_characters_takes_not_even_ascii(bench, encoding):
    path = bench.put("a", before := "\ufeffx = 1\r\n".encode(encoding))
    assert "two encodings" in bench.error("edit", file_path="a", old_string="1", new_string="22")
    assert path.read_bytes() == before


@pytest.mark.parametrize("encoding", ["gbk", "cp1252"])
def test_a_file_that_is_not_utf8_takes_only_ascii_and_keeps_what_cannot_be_shown(bench, encoding):
    path = bench.put("a", "# é°\nx = 1\n".encode(encoding))
    assert "two encodings" in bench.error("edit", file_path="a", old_string="1", new_string="'é'")
    assert "not UTF-8" in refusal(bench, read(bench))
    bench.call("edit", file_path="a", old_string="1", new_string="2")
    assert path.read_text(encoding) == "# é°\nx = 2\n"


def test_the_mark_that_stands_for_a_key_never_replaces_it(bench):
    bench.open(redact=Redactor(["sk-0123456789abcdef"]))
    bench.put("a", "KEY=sk-0123456789abcdef\n")
    assert "key" in refusal(bench, "KEY=[redacted]\nMORE=1\n")
    assert "key" in bench.error("edit", file_path="a", old_string="KEY=[redacted]", new_string="")


def test_a_failed_edit_quotes_no_part_of_a_key(bench):
    bench.open(redact=Redactor(["sk-0123456789abcdef"]))
    bench.put("a", f"url={'x' * 180} sk-0123456789abcdef\n")
    error = bench.error("edit", file_path="a", old_string="url=y", new_string="")
    assert "closest text" in error
    assert "sk-0" not in error


def test_the_diff_of_a_large_file_shows_no_part_of_a_key(bench):
    bench.open(redact=Redactor(["sk-0123456789abcdef"]))
    bench.put("a", f"{'x' * 40_000}\nold{' ' * 490}sk-0123456789abcdef\n")  # The context ends inside the key.
    (diff,) = bench.prepare("edit", file_path="a", old_string="old", new_string="new").run().diffs
    assert "new" in diff.new
    assert "sk-0" not in diff.old + diff.new


def test_a_new_file_with_a_twins_name_says_so(bench):
    bench.put("caf\xe9")
    assert "NFD" in bench.call("write_file", file_path="cafe\u0301", content="")
    bench.put("th\xe9/a")
    assert "NFD" in bench.call("write_file", file_path="the\u0301/b", content="")


def test_what_was_read_outlasts_a_restart_and_each_lane_is_tracked_apart(bench):
    def run(script, session_id=None, **agents):
        model = ScriptedModel([*script, "Done."], agents)
        options = {"permission_mode": "acceptEdits", "store": True, "no_bifrost": True}
        with anvil.Runtime(model=model, **options) as runtime:
            session = runtime.load_session(session_id) if session_id else runtime.new_session(bench.folder)
            session.run("Go.")
            return session.id, model.requests[-1].results

    path = bench.put("a", "one\n")
    look, rewrite = Call("read_file", file_path="a"), Call("write_file", file_path="a", content="model\n")
    session_id, _ = run([look])
    path.write_text("the user's\n")
    task = Call("task", subagent_type="general-purpose", description="Look", prompt="Look.")
    _, (result,) = run([task, rewrite], session_id, **{"general-purpose": [look, "Seen."]})
    assert ("changed since" in result, path.read_text()) == (True, "the user's\n")
    run([look, rewrite], session_id)
    assert path.read_text() == "model\n"


def test_a_read_whose_result_is_then_cut_does_not_count_as_whole(bench):
    bench.put("a", LONG[:45_000])
    outcome = bench.prepare("read_file", file_path="a").run()
    with_a_hooks_note = settled(replace(outcome, text=outcome.text + "x" * 10_000))
    bench.tools["read_file"].context.seen.note(with_a_hooks_note.seen)
    assert "only part" in refusal(bench)
    read(bench)
    assert write(bench) == b"new\n"


def test_lines_are_numbered_only_when_asked(bench):
    bench.put("a", "one\ntwo\nthree\n")
    assert read(bench) == "one\ntwo\nthree\n"
    assert read(bench, offset=1, limit=1, line_numbers=True).startswith("2\ttwo\n")


def test_an_image_is_shown_unless_it_is_too_large_or_the_model_takes_none(bench):
    bench.put("a", PNG), bench.put("text.png", "words"), bench.put("large", PNG + bytes(3_750_000))
    (image,) = bench.prepare("read_file", file_path="a").run().images
    assert (image.media_type, image.data[:8]) == ("image/png", "iVBORw0K")
    assert bench.call("read_file", file_path="text.png") == "words"
    assert "3,750,000 bytes" in bench.error("read_file", file_path="large")
    tool = bench.tools["read_file"]
    tool.context = tool.context.for_model(ModelTraits(accepts_images=False), tool.context.seen)
    assert "does not accept images" in bench.error("read_file", file_path="a")
