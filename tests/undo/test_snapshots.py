"""What snapshots cost, and what happens when one cannot be taken or found."""

import errno
import os
import shutil
import sys

import pytest

import anvil
from anvil.testing import Call
from anvil.undo import baseline, snapshot_files, watching
from anvil.undo.watching import only_reads
from anvil.workspace import git
from tests.undo.conftest import sh, tree, write


def used(desk):
    return sum(path.stat().st_size for path in desk.snapshots.rglob("*.zip"))


def test_a_prompt_that_only_reads_looks_at_no_file_and_can_still_be_undone(desk, monkeypatch):
    monkeypatch.setattr(baseline.Baseline, "scan", None)
    desk.do([Call("read_file", file_path="a"), Call("grep_search", pattern="one"), sh("ls -l | wc")])
    assert not desk.snapshots.exists()
    assert desk.session.undo(all=True).files == ()
    assert desk.notices == []


@pytest.mark.parametrize(
    "command", ["git status --short && git diff HEAD~1", "grep -rn 'a > b' *.py | head -5"]
)
def test_a_plain_read_is_known_for_one(command):
    assert only_reads(command)


@pytest.mark.parametrize(
    "command",
    [
        *("", "lsof", "ls; rm a", "ls\nrm a", "ls & rm a", "cat a > b", "cat a | tee b", "cat <(rm a)"),
        *(
            'echo "$(rm a)"',
            "echo `rm a`",
            "echo \\' ; rm a \\'",
            "git diff --output=a",
            "git diff '--output=a'",
        ),
    ],
)
def test_no_command_that_could_write_passes_for_a_read(command):
    assert not only_reads(command)


def test_a_listing_that_times_out_is_not_tried_again(desk, monkeypatch):
    tries = []

    def slow(*_):
        tries.append(monkeypatch.setattr(git, "TIMEOUT_SECS", 0))
        raise anvil.ToolError("It timed out.")

    monkeypatch.setattr(baseline, "ignored_paths", slow)
    desk.do(sh("touch x"), sh("touch y"))
    (notice,) = desk.notices
    assert "too many files" in notice
    assert len(tries) == 1


@pytest.mark.parametrize("make", ["echo $n > $n.log", "mkdir $n.log; echo $n > $n.log/inner"])
def test_the_work_of_following_renamed_ignored_paths_grows_with_their_number(desk, monkeypatch, make):
    finish, calls = watching.TreeWatch.finish, []

    def counted(watch):
        calls.append(0)

        def count(*_):
            calls[-1] += 1

        sys.setprofile(count)
        try:
            return finish(watch)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(watching.TreeWatch, "finish", counted)
    for number in (100, 400):
        desk.user(f"rm -rf *.log; echo '*.log' > .gitignore; for n in $(seq {number}); do {make}; done")
        before = tree(desk.repo)
        desk.do(sh("for name in *.log; do mv $name $name.old; done"))
        desk.session.undo(all=True)
        assert tree(desk.repo) == before
    assert calls[1] < 5 * calls[0]


def test_a_command_that_changes_nothing_stores_nothing(desk):
    desk.do(sh("python3 -c pass"))
    assert not desk.snapshots.exists()


def test_deleting_a_session_deletes_its_snapshots(desk):
    desk.do(sh("rm a"))
    assert used(desk)
    assert {path.stat().st_mode & 0o077 for path in desk.snapshots.rglob("*.zip")} == {0}
    desk.runtime.delete_session(desk.session.id)
    assert not used(desk)


def test_the_oldest_snapshots_give_way(desk, monkeypatch):
    monkeypatch.setattr(snapshot_files, "MAX_TOTAL_BYTES", 1_000_000)
    monkeypatch.setattr(snapshot_files, "PRUNE_AFTER_BYTES", 200_000)
    for number in range(14):
        desk.do(sh(f"head -c 100000 /dev/urandom > file{number}"))
        assert used(desk) <= 1_000_000
    desk.session.undo(all=True)
    assert not (desk.repo / "file13").exists()


def test_a_huge_file_is_never_copied_and_is_named_as_not_restored(desk):
    desk.user("truncate -s 200M huge")
    for _ in range(3):
        desk.do(sh("echo more >> huge; echo more >> a"))
    assert used(desk) < 10_000
    desk.do(sh("mv huge moved; rm a"))
    (caveat,) = desk.session.undo(all=True).caveats
    assert "`huge`" in caveat
    assert (desk.repo / "moved").exists()
    assert (desk.repo / "a").exists()


@pytest.mark.parametrize(("limit", "cause"), [("MAX_FILES", "more than 5 files"), ("MAX_BYTES", "MiB")])
def test_a_workspace_that_is_too_large_gets_one_notice_and_edits_keep_their_undo(
    desk, monkeypatch, limit, cause
):
    monkeypatch.setattr(baseline, limit, 5)
    desk.user("touch 1 2 3")
    for _ in range(2):
        assert desk.do([write("b", "agent"), sh("echo >> a"), sh("touch new")]).text == "done"
    (notice,) = desk.notices
    assert cause in notice
    assert (desk.repo / "new").exists()
    desk.do(write("d/c", "agent"))
    desk.session.undo(all=True)
    assert desk.user("cat d/c") == "three\n"
    assert cause in str(desk.refusal())


def test_a_full_disk_gets_one_notice_and_undo_is_back_once_there_is_room(desk, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(baseline.Pack, "keep", full)
        patched.setattr(snapshot_files, "_tally", full)
        desk.do([sh("touch new"), write("a", "agent")])
    (notice,) = desk.notices
    assert "No space" in notice
    assert not used(desk)
    assert "No space" in str(desk.refusal())
    before = tree(desk.repo)
    desk.do(sh("rm a new"))
    desk.session.undo(all=True)
    assert tree(desk.repo) == before


@pytest.mark.parametrize("harm", ["gone", "damaged"])
def test_a_snapshot_that_is_lost_costs_no_file(desk, harm):
    desk.do(write("new", "x"), write("a", "agent"))
    last = max(desk.snapshots.rglob("*.zip"))
    last.unlink() if harm == "gone" else last.write_bytes(last.read_bytes()[:100])
    assert harm in str(desk.refusal())
    assert harm in desk.session.run("/diff").text


def test_a_snapshot_of_another_folder_is_not_used(desk):
    desk.do(sh("rm a; touch new"))
    desk.close()
    desk.repo = shutil.move(desk.repo, desk.repo.with_name("moved"))
    desk.open(desk.repo)
    assert "another folder" in str(desk.refusal())


def test_no_undo_takes_no_snapshot_and_its_prompts_stay_beyond_a_later_undo(desk):
    desk.open(no_undo=True)
    desk.do(write("a", "agent"))
    assert not desk.snapshots.exists()
    assert "Undo is off" in str(desk.refusal())
    desk.open()
    assert "--no-undo" in str(desk.refusal())


def test_a_session_that_is_not_stored_has_no_undo(desk, home):
    desk.open(store=False)
    desk.do(sh("rm a"))
    with pytest.raises(anvil.UndoError, match="stored"):
        desk.session.undo(all=True)
    assert not (home / "anvil").exists()
