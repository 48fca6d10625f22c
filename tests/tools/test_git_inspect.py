"""What git_inspect shows, and what it keeps back."""

import re

import pytest


def inspect(bench, operation, revision="", **more):
    return bench.call("git_inspect", operation=operation, revision=revision, **more)


def test_diff_shows_everything_uncommitted(bench):
    for name in ("staged", "unstaged", "touched"):
        bench.put(name)
    bench.commit()
    assert "Nothing" in inspect(bench, "diff")
    bench.put("staged", "one\n")
    bench.git("add", "staged")
    bench.put("unstaged", "two\n")
    bench.put("touched")
    bench.put("new/file")
    text = inspect(bench, "diff")
    assert all(part in text for part in ("+one", "+two", "new/file"))
    assert "touched" not in text
    assert "+one" not in inspect(bench, "diff", path="unstaged")


def test_a_repository_without_commits_can_be_inspected(bench):
    bench.git("init")
    bench.git("add", bench.put("a"))
    assert "+text" in inspect(bench, "diff")
    assert "A  a" in inspect(bench, "status")
    assert "no commits" in bench.error("git_inspect", operation="log")


def test_ranges_tags_and_old_files_can_be_read(bench):
    bench.put("a", "old\n")
    bench.commit("First")
    bench.git("tag", "-am", "Release", "v1")
    bench.git("switch", "-c", "topic")
    bench.put("a", "new\n")
    bench.commit("Second")
    for revision in ("main...HEAD", "v1..", "HEAD~1", "main topic"):
        assert "-old\n+new" in inspect(bench, "diff", revision)
    assert re.fullmatch(r".* Second\n", inspect(bench, "log", "main..topic"))
    assert "+old" in inspect(bench, "show", "v1")
    assert inspect(bench, "show", "main:a") == "old\n"
    assert ") old" in inspect(bench, "blame", "main", path="a")
    assert "needs a file" in bench.error("git_inspect", operation="blame")


def test_a_long_diff_can_be_continued(bench):
    bench.put("a", "".join(f"{number}\n" for number in range(10_000)))
    bench.commit()
    offset = re.search(r"offset=(\d+)", inspect(bench, "show"))[1]
    assert "+9999\n" in inspect(bench, "show", offset=offset)


def test_outside_a_repository_nothing_is_compared(bench):
    bench.put("a")
    assert "not in a Git repository" in bench.error("git_inspect", operation="diff", revision="a", path="a")


def test_an_additional_directory_may_be_another_repository(bench):
    bench.commit("Elsewhere", cwd="../outside")
    bench.open(additional=[bench.outside])
    assert "Elsewhere" in inspect(bench, "log", path="../outside")


@pytest.fixture
def subfolder(bench):
    """A session in ``sub``, beside a secret. One of its files used to be a secret too."""
    bench.put("secret", "SECRET\n")
    bench.put("secret-before", "SECRET\n" + "same\n" * 20)
    bench.put("sub/a")
    bench.commit()
    bench.git("mv", "secret-before", "sub/moved")
    bench.put("sub/moved", "same\n" * 20)
    bench.commit()
    bench.put("secret", "SECRET 2\n")
    bench.put("secret-new")
    bench.put("sub/a", "changed\n")
    bench.git("config", "log.follow", "true")
    bench.git("config", "diff.renames", "copies")
    bench.open("sub")
    return bench


def test_a_session_in_a_subfolder_sees_only_that_folder(subfolder):
    for operation in ("status", "diff", "log", "show"):
        for revision in ("", "HEAD~1", "HEAD~1..HEAD"):
            for path in ("", "moved", ":/", ":(top)secret", "*"):
                assert "secret" not in inspect(subfolder, operation, revision, path=path).lower()
    assert "secret" not in inspect(subfolder, "blame", path="moved")
    assert "+++ b/a\n" in inspect(subfolder, "diff")
    assert inspect(subfolder, "show", "HEAD:sub/a") == inspect(subfolder, "show", "HEAD:./a") == "text\n"


def test_no_revision_reaches_outside_or_acts_as_an_option(subfolder):
    blob = subfolder.git("rev-parse", "HEAD:secret")
    subfolder.git("tag", "-am", "A blob", "tagged", blob)
    names = ["HEAD:secret", "HEAD:../secret", ":secret", ":/A change", "HEAD^{tree}", "HEAD:", "../secret"]
    names += [blob, "tagged", f"{blob}..{blob}", f"HEAD..{blob}..HEAD", "--output=made", "--no-index", "a\0"]
    for operation in ("diff", "log", "show", "blame"):
        for name in names:
            assert "SECRET" not in subfolder.error(
                "git_inspect", operation=operation, revision=name, path="a"
            )
    assert not list(subfolder.folder.rglob("made"))
