"""A lane starts from the workspace as it is, and Git looks the same from inside."""

import os
import shutil
import tracemalloc

import pytest

from anvil.core.errors import ToolError
from tests.support.waiting import eventually

VIEWS = [
    *[("git_inspect", {"operation": name}) for name in ("status", "diff", "log", "show")],
    ("glob", {"pattern": "**/*"}),
    ("grep_search", {"pattern": "e"}),
]


def assert_same_inside(repo):
    lane = repo.lane()
    for tool, arguments in VIEWS:
        assert lane.call(tool, **arguments) == repo.call(tool, **arguments)
    return lane


def files(repo, folder):
    return {name: what for name, what in repo.contents(folder).items() if ".git" not in name.split("/")}


def test_uncommitted_staged_deleted_and_untracked_files_are_as_they_are(repo):
    repo.put("gone.txt")
    repo.put("forced.log")
    repo.git("add", "-f", "forced.log")
    repo.commit()
    (repo.folder / "gone.txt").unlink()
    repo.put("a.txt", "staged\n")
    repo.git("add", "a.txt")
    repo.put("a.txt", "unstaged\n")
    repo.put("run.sh").chmod(0o755)
    for name in ("new\nline", "-dash", ":(glob)*", "é 日本", os.fsdecode(b"bad\xff"), "deep/er/file"):
        repo.put(name, b"\xef\xbb\xbfodd\r\n\0")
    for name, target in {"near": "a.txt", "far": repo.outside, "broken": "nowhere", "loop": "loop"}.items():
        (repo.folder / name).symlink_to(target)
    assert files(repo, assert_same_inside(repo).cwd) == files(repo, repo.folder)


def test_ignored_files_are_not_copied_but_can_be_read_by_their_real_path(repo):
    real = repo.put("build/out.txt", "built\n")
    lane = repo.lane()
    assert not (lane.cwd / "build").exists()
    assert lane.call("read_file", file_path=str(real)) == repo.call("read_file", file_path=str(real))


def test_no_filter_hook_or_line_end_setting_has_a_say(repo):
    repo.put(".gitattributes", "*.txt text eol=crlf\n*.big filter=shout\n")
    repo.git("config", "core.autocrlf", "true")
    repo.git("config", "filter.shout.clean", "tr a-z A-Z")
    os.utime(repo.put("data.big", "quiet\n"), (1e9, 1e9))
    repo.put("mixed.txt", "one\r\ntwo\n")
    repo.commit()
    alarm = f"touch {repo.outside}/ran"
    for key in ("filter.shout.clean", "filter.shout.smudge", "core.fsmonitor"):
        repo.git("config", key, alarm)
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        repo.put(f".git/hooks/{hook}", f"#!/bin/sh\n{alarm}\n").chmod(0o755)
    lane = assert_same_inside(repo)
    assert files(repo, lane.cwd) == files(repo, repo.folder)
    assert not lane.edit("mixed.txt", "two", "2").edit("data.big", "quiet", "calm").land().failed
    assert (repo.read("mixed.txt"), repo.read("data.big")) == (b"one\r\n2\n", b"calm\n")
    assert not list(repo.outside.iterdir())


def test_nothing_is_written_into_the_users_repository(repo):
    repo.put("a.txt", "stashed\n")
    repo.git("stash")
    before = repo.contents(repo.folder / ".git")
    lane = assert_same_inside(repo).edit("sub/b.txt", "bee", "see")
    assert "+see" in lane.call("git_inspect", operation="diff")
    assert not lane.land().failed
    assert repo.contents(repo.folder / ".git") == before


def test_a_session_in_a_subfolder_gets_that_subfolder_and_the_rules_above_it(repo):
    repo.open("sub")
    lane = assert_same_inside(repo).write("new.log", "ignored")
    assert lane.cwd.name == "sub"
    assert "new.log" not in lane.call("glob", pattern="*")
    assert not lane.land().failed
    assert repo.read("sub/new.log") == b"ignored"


def test_submodules_and_nested_repositories_come_along(repo):
    repo.put("nested/inner.txt", "inner\n")
    repo.commit(cwd="nested")
    for name in ("module", "absent"):
        repo.git("-c", "protocol.file.allow=always", "submodule", "add", str(repo.folder / "nested"), name)
    repo.git("commit", "-m", "Add submodules")
    repo.git("submodule", "deinit", "-f", "absent")
    repo.put("module/draft.txt")
    lane = assert_same_inside(repo)
    assert files(repo, lane.cwd) == files(repo, repo.folder)
    assert (
        not lane.edit("module/inner.txt", "inner", "1").edit("nested/inner.txt", "inner", "2").land().failed
    )
    assert (repo.read("module/inner.txt"), repo.read("nested/inner.txt")) == (b"1\n", b"2\n")


@pytest.mark.parametrize(
    ("command", "cwd"),
    [
        ("worktree add -b side ../other", "../other"),
        ("checkout --detach", "."),
        ("update-index --split-index", "."),
        ("sparse-checkout set elsewhere", "."),
        ("gc", "."),
    ],
)
def test_other_layouts_of_a_repository_work(repo, command, cwd):
    repo.git(*command.split())
    repo.put(f"{cwd}/a.txt", "second\n")
    repo.git("commit", "-am", "Second", cwd=cwd)
    repo.open(cwd)
    assert "Second" in assert_same_inside(repo).call("git_inspect", operation="log")


def test_an_unborn_branch_works(repo):
    shutil.rmtree(repo.folder / ".git")
    repo.git("init")
    lane = repo.lane().edit("sub/b.txt", "bee", "see")
    assert "?? a.txt" in lane.call("git_inspect", operation="status")
    assert not lane.land().failed
    assert repo.read("sub/b.txt") == b"see\n"


def test_a_tracked_name_that_became_something_else_is_not_followed(repo):
    shutil.move(repo.folder / "sub", repo.outside)
    (repo.folder / "sub").symlink_to(repo.outside / "sub")
    (repo.folder / "a.txt").unlink()
    os.mkfifo(repo.folder / "a.txt")
    assert set(files(repo, repo.lane().cwd)) == {".gitignore", "sub"}
    assert (repo.outside / "sub/b.txt").read_text() == "bee\n"


def test_it_says_why_no_copy_can_be_made_and_leaves_nothing(repo, monkeypatch):
    repo.put("build/out.txt")
    repo.put("large", "x" * 1001)
    monkeypatch.setattr("anvil.lanes.session_changes.MAX_COPY_BYTES", 1000)
    for cwd, cause in {"build": "Git ignores", repo.outside: "not in a Git repository", ".": "GiB"}.items():
        repo.open(cwd)
        with pytest.raises(ToolError, match=cause):
            repo.lane()
        assert eventually(repo.is_tidy)


def test_a_snapshot_holds_little_of_the_workspace_in_memory(repo):
    contents = {f"data/{number}": os.urandom(100_000) for number in range(200)}
    (repo.folder / "data").mkdir()
    for name, data in contents.items():
        (repo.folder / name).write_bytes(data)
    tracemalloc.start()
    try:
        tree = repo.changes.snapshot(repo.source.token).tree
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20
    assert [each.data for each in repo.changes.store.read(tree, list(contents))] == list(contents.values())
