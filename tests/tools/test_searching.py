"""glob and grep_search."""

import os

import pytest

from anvil.core.globs import Glob
from anvil.workspace.kept_outputs import KeptOutputs


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("*.py", "a.py", True),
        ("*.py", "src/a.py", False),
        ("**/*.py", "a.py", True),
        ("./src/**/*.py", "src/x/.y/a.py", True),
        ("src/**", "src/x/a", True),
        ("src/**", "src", False),
        ("{src,lib/{a,b}}/*.{c,h}", "lib/b/x.h", True),
        ("a[0-9]?", "a1x", True),
        ("app/[id]/*", "app/[id]/page.tsx", True),
        ("**/" * 40 + "*a" * 40 + "b/c", "a/" * 60 + "a" * 99 + "/c", False),
    ],
)
def test_a_glob_matches_as_in_a_shell(pattern, path, matches):
    assert Glob(pattern).matches(path) == matches


def test_too_many_alternatives_are_refused(bench):
    assert "alternatives" in bench.error("glob", pattern="{a,b}" * 100)


def found(bench, **where):
    """The files that both tools find."""
    names = bench.call("glob", pattern="**/*.py", **where).split()
    assert bench.call("grep_search", pattern="text", **where).split() == [f"{name}:1:text" for name in names]
    return names


@pytest.mark.parametrize("repository", [True, False])
def test_searches_follow_the_gitignore_of_every_folder_above(bench, repository):
    if repository:
        bench.git("init")
    bench.put(".gitignore", "build/\r\n*.gen.py\r\n")
    bench.put("build/.gitignore", "no.py")
    for name in (
        "z.py",
        "src/a.py",
        "src/a.gen.py",
        "src/build/b.py",
        "build/c.py",
        "build/no.py",
        ".x/d.py",
    ):
        bench.put(name)
    assert found(bench) == [".x/d.py", "src/a.py", "z.py"]
    assert found(bench, path="src") == ["src/a.py"]
    assert found(bench, path="build") == ["build/c.py"]
    assert bench.call("grep_search", pattern="text", path="src/a.gen.py") == "src/a.gen.py:1:text\n"


def test_a_session_in_a_subfolder_follows_the_repositorys_rules_and_stays_inside(bench):
    bench.git("init")
    bench.put(".gitignore", "b.py")
    bench.put(".git/info/exclude", "c.py")
    bench.put(".gitattributes", "* -diff")
    for name in ("up.py", "s[u]b/a.py", "s[u]b/b.py", "s[u]b/c.py", "sub/d.py"):
        bench.put(name)
    bench.open("s[u]b")
    assert found(bench) == ["a.py"]
    assert "outside" in bench.error("glob", pattern="../*.py")
    assert "path" in bench.error("grep_search", pattern="text", glob="../*.py")
    for glob in (":/*.py", ":(top)*.py", "!a.py"):
        assert "No matches" in bench.call("grep_search", pattern="text", glob=glob)


def test_a_repository_inside_the_workspace_is_searched_too(bench):
    bench.put("inner/a.py")
    bench.commit("text", cwd="inner")
    assert found(bench) == found(bench, path="inner") == ["inner/a.py"]


def test_searches_follow_no_symlink_and_open_no_pipe(bench):
    secret = bench.put("../outside/deep/a.py")
    (bench.folder / "dir").symlink_to(bench.outside)
    (bench.folder / "file").symlink_to(secret)
    os.mkfifo(bench.folder / "pipe")
    for glob in ("", "file", "dir/*", "dir/**", "dir/deep/a.py"):
        assert "No matches" in bench.call("grep_search", pattern="text", glob=glob)
    assert "No matches" in bench.call("grep_search", pattern="text", path="pipe")
    assert "No files" in bench.call("glob", pattern="dir/**")


def test_a_glob_narrows_a_search_at_any_depth(bench):
    for name in ("a.c", "src/b.h", "src/c.py"):
        bench.put(name)
    assert bench.call("grep_search", pattern="text", glob="*.{c,h}") == "a.c:1:text\nsrc/b.h:1:text\n"
    assert bench.call("grep_search", pattern="text", glob="src/*.py") == "src/c.py:1:text\n"
    assert bench.call("grep_search", pattern="text", glob="!src/**") == "a.c:1:text\n"


@pytest.mark.parametrize("pattern", [r"\d+$", "--flag", "(?i)GRÜN", "gr.n", "(?<=--)flag", "^grün"])
def test_a_perl_pattern_works_on_text_as_people_save_it(bench, pattern):
    bench.put("a", "grün --flag 12\r\n".encode() + b"\xfc\r\n")
    bench.put("binary", "grün --flag 12\n\0")
    bench.open(environ={"LC_ALL": "C"})
    assert bench.call("grep_search", pattern=pattern) == "a:1:grün --flag 12\n"


def test_a_bad_or_slow_pattern_fails_with_advice(bench):
    bench.put("a", "a" * 60 + "!b\n")
    assert "missing closing parenthesis" in bench.error("grep_search", pattern="(")
    assert "one line" in bench.error("grep_search", pattern="a\nb")
    assert "too slow" in bench.error("grep_search", pattern=r"^(a+)+\1b")


def test_a_search_stops_at_its_limit_or_when_the_result_is_full(bench):
    bench.put("a", "text\n" * 100_000)
    bench.put("b", "last\nlast\n")
    assert bench.call("grep_search", pattern="text", limit=2).startswith("a:1:text\na:2:text\n[Cut after 2 ")
    assert "Narrow" in bench.call("grep_search", pattern="text", limit=99_999)
    assert bench.call("grep_search", pattern="last", limit=2) == "b:1:last\nb:2:last\n"


def test_a_huge_line_is_cut_around_its_match(bench):
    bench.put("a", "x" * 5000 + "needle" + "x" * 5_000_000 + "\nneedle\n")
    first, second = bench.call("grep_search", pattern="needle").splitlines()
    assert "xneedlex" in first
    assert (len(first) < 500, second) == (True, "a:2:needle")


def test_a_search_can_ignore_case_give_context_or_name_files_alone(bench):
    bench.put("a", "1\nNeedle\n3\n4\n5\n6\nNEEDLE\n")
    bench.put("b", "needle\n7\n")
    found = bench.call("grep_search", pattern="needle", ignore_case=True, context=1)
    assert found == "a-1-1\na:2:Needle\na-3-3\n--\na-6-6\na:7:NEEDLE\n--\nb:1:needle\nb-2-7\n"
    assert (
        bench.call("grep_search", pattern="needle", ignore_case=True, files_only=True, context=1) == "a\nb\n"
    )
    cut = bench.call("grep_search", pattern=".", files_only=True, limit=1)
    assert cut.startswith("a\n[Cut after 1 matches")


def test_tracked_files_are_found_although_an_ignore_rule_names_them(bench):
    for name in ("a.txt", "b.gen", "c.txt", "gone.gen", "out/d.txt", "moved/e.gen"):
        bench.put(name, "needle\n")
    bench.commit()
    bench.put(".gitignore", "*.gen\nout/\n")
    bench.put("untracked.gen", "needle\n"), bench.put("out/untracked.txt", "needle\n")
    (bench.folder / "gone.gen").unlink()
    (bench.folder / "moved").rename(bench.outside / "moved")
    (bench.folder / "moved").symlink_to(bench.outside / "moved")
    assert bench.call("glob", pattern="**/*.{txt,gen}") == "a.txt\nb.gen\nc.txt\nout/d.txt\n"
    assert bench.call("grep_search", pattern="needle", files_only=True) == "a.txt\nb.gen\nc.txt\nout/d.txt\n"
    assert bench.call("grep_search", pattern="needle", glob="*.gen") == "b.gen:1:needle\n"
    assert bench.call("grep_search", pattern="needle", limit=2).startswith(
        "a.txt:1:needle\nb.gen:1:needle\n[Cut"
    )
    assert bench.call("grep_search", pattern="needle", path="out").count("/d.txt") == 1


def test_a_search_needs_no_temporary_folder(bench, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(bench.put("a", "needle\n")))
    bench.open(outputs=KeptOutputs(bench.outside / "outputs/session"))
    assert bench.call("grep_search", pattern="needle") == "a:1:needle\n"
    assert not list((bench.outside / "outputs").iterdir())


def test_a_search_names_the_symlinks_that_it_skipped(bench):
    bench.put("common/money.py", "cents\n")
    bench.put("shop/deep/main.py", "other\n")
    (bench.folder / "shop/deep/common").symlink_to("../../common")
    (bench.folder / "shop/away").symlink_to(bench.outside)
    note = "give it as path: shop/deep/common]"
    assert bench.call("grep_search", pattern="cents", path="shop").endswith(note)
    bench.commit()
    assert bench.call("grep_search", pattern="other", path="shop").endswith(note)
    assert bench.call("glob", pattern="**/*.py", path="shop").endswith(note)
    assert "money.py" in bench.call("grep_search", pattern="cents", path="shop/deep/common")


def test_a_linked_worktree_honours_the_exclude_file_of_its_repository(bench):
    bench.put("kept", "needle\n")
    bench.commit()
    bench.put(".git/info/exclude", "junk\n")
    bench.git("worktree", "add", "linked")
    bench.put("linked/junk", "needle\n")
    bench.open("linked")
    assert bench.call("grep_search", pattern="needle", files_only=True).split() == ["kept"]
