"""How a change reaches the disk, and how it is shown."""

import os
import stat

import pytest

from anvil.core.errors import CancelledError, ToolError
from anvil.core.values import Diff


def test_a_write_is_shown_first_and_made_only_when_run(bench):
    action = bench.prepare("write_file", file_path="new/a", content="1\r\n")
    assert action.intent.diffs == (Diff(str(bench.folder / "new/a"), None, "1\r\n"),)
    assert not os.listdir(bench.folder)
    assert action.run().diffs == action.intent.diffs
    assert (bench.folder / "new/a").read_bytes() == b"1\r\n"
    assert (bench.folder / "new/a").stat().st_mode == bench.put("plain").stat().st_mode


def test_a_write_keeps_the_mode_and_the_symlink(bench):
    real = bench.put("real")
    real.chmod(0o750)
    (bench.folder / "link").symlink_to("real")
    bench.call("write_file", file_path="link", content="new")
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o750)
    assert (bench.folder / "link").is_symlink()


def test_a_reader_never_sees_half_a_file(bench):
    with bench.put("a", "old").open() as reader:
        bench.call("write_file", file_path="a", content="new")
        assert reader.read() == "old"


@pytest.mark.parametrize("existed", [True, False])
def test_what_was_saved_during_the_approval_is_not_overwritten(bench, existed):
    if existed:
        bench.put("a", "old")
    action = bench.prepare("write_file", file_path="a", content="model")
    path = bench.put("a", "own")
    with pytest.raises(ToolError, match="changed meanwhile"):
        action.run()
    assert path.read_text() == "own"


@pytest.mark.parametrize("target", [".claude", "../outside"])
def test_a_path_that_leads_elsewhere_after_the_approval_is_not_followed(bench, target):
    (bench.folder / ".claude").mkdir()
    action = bench.prepare("write_file", file_path="dir/a", content="")
    (bench.folder / "dir").symlink_to(target)
    with pytest.raises(ToolError):
        action.run()
    assert not os.listdir(bench.folder / target)


def test_a_cancel_in_mid_write_leaves_nothing_behind(bench, monkeypatch):
    path = bench.put("a", "old")
    monkeypatch.setattr(os, "fsync", lambda _: bench.source.cancel())
    for name in ("a", "new/b"):
        with pytest.raises(CancelledError):
            bench.call("write_file", file_path=name, content="new")
    assert (os.listdir(bench.folder), path.read_text()) == (["a"], "old")


def test_only_a_regular_file_of_a_sane_size_is_replaced(bench):
    os.mkfifo(bench.folder / "pipe")
    os.truncate(bench.put("huge"), 1 << 30)
    causes = {"pipe": "pipe", ".": "directory", "new/": "directory", "huge": "32 MiB", "huge/a": "directory"}
    for path, cause in causes.items():
        assert cause in bench.error("write_file", file_path=path, content="")


def test_the_diff_of_a_large_file_holds_only_the_changed_regions(bench):
    bench.put("a", "".join(f"line {number}\n" for number in range(50_000)))
    edits = [{"old_string": f"line {n}\n", "new_string": f"LINE {n}\n"} for n in (10, 49_000)]
    first, second = bench.prepare("edit", file_path="a", edits=edits).intent.diffs
    assert first.old == "".join(f"line {number}\n" for number in range(6, 14))
    assert first.new == first.old.replace("line 10", "LINE 10")
    assert "LINE 49000" in second.new
    assert len(second.new) < 100


def test_a_diff_is_bounded_and_says_what_it_leaves_out(bench):
    bench.put("a", "".join(f"line {number}\n" for number in range(200_000)))
    for action in (
        bench.prepare("write_file", file_path="b", content="x" * 1_000_000),
        bench.prepare("edit", file_path="a", old_string="000\n", new_string="\n", replace_all=True),
    ):
        assert sum(len(diff.new) for diff in action.intent.diffs) < 260_000
        assert "not shown" in action.intent.diffs[-1].new
