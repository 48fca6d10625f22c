import os
import subprocess

import pytest

import anvil
from anvil.batch import checkout as checkout_module
from anvil.batch.checkout import Checkout
from anvil.batch.sources import Sources, source_name


def sh(folder, script):
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, check=True, capture_output=True
    ).stdout.decode()


def files(folder):
    """Every file but Git's, with what makes it what it is."""
    found = (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), os.access(path, os.X_OK))
        for path in found
        if path.is_symlink() or path.is_file()
    }


@pytest.fixture
def check_out(repo, tmp_path):
    sh(repo, "echo 1 > a; echo 1 > b; echo 1 > c; mkdir d; echo 1 > d/e; echo 'build/' > .gitignore")
    sh(repo, "git add .; git commit -qm first; git tag v1")

    def make(source=repo, revision=None, setup=None):
        sources = Sources(tmp_path / "sources", None, anvil.CancelToken())
        commit = sources.commit(str(source), revision or "HEAD")
        tree = Checkout.place(tmp_path / "checkouts", "session", str(source))
        made = Checkout(tree, os.environ)
        made.create(tmp_path / "sources" / source_name(str(source)), commit, hide_later=bool(revision))
        sh(tree, setup or "true")
        made.mark_ready(commit)
        return made

    return make


def apply(made, repo):
    subprocess.run(["git", "apply"], input=made.patch()[0], cwd=repo, check=True)


@pytest.mark.parametrize(
    "work",
    [
        "echo 2 >> a; rm b; mv c 'é c'; chmod +x d/e; ln -s a link; printf '\\0\\377' > binary; touch empty",
        "echo 2 > a; git commit -qam mine; git switch -qc other; echo 3 > new",
        "rm -r d; echo 1 > d; rm a; mkdir a; printf 'x\\r\\n' > a/crlf",
        "git init -q lib; git init -q lib/inner; echo 1 > lib/x; echo 1 > lib/inner/y",
        "echo 2 > a; touch .git/index.lock",
        "git update-index --assume-unchanged a b; echo 2 >> a; rm b",
        "git update-index --skip-worktree a; echo 2 >> a",
        "git config core.ignoreStat true; echo 2 >> a; git add a; echo 3 >> a",
        "mkdir build; echo 1 > build/wanted; git add -f build/wanted",
    ],
)
@pytest.mark.parametrize("setup", [None, "true"])
def test_the_patch_gives_the_source_the_files_of_the_checkout(check_out, repo, work, setup):
    made = check_out(setup=setup)
    sh(made.tree, work)
    apply(made, repo)
    assert files(repo) == files(made.tree)


def test_what_only_setup_changed_is_not_in_the_patch_which_still_applies(check_out, repo):
    made = check_out(setup="echo s >> a; echo s >> b; echo s > data; git clone -q . dep; git init -q bare")
    sh(made.tree, "echo 2 >> a; mkdir build; touch build/x")
    apply(made, repo)
    assert (sh(repo, "git status --short --ignored"), (repo / "a").read_text()) == (" M a\n", "1\ns\n2\n")


def test_nothing_that_a_job_does_with_git_reaches_the_source(check_out, repo):
    made = check_out()
    before = {path: path.stat().st_mtime_ns for path in repo.rglob("*")}
    sh(made.tree, "touch a; git add .; git commit -qm x --allow-empty; git branch -f main; git gc -q")
    assert (made.patch()[0], sh(made.tree, "git remote")) == (b"", "")
    assert {path: path.stat().st_mtime_ns for path in repo.rglob("*")} == before


def test_a_revision_has_its_history_and_no_ref_to_what_came_later(check_out, repo):
    sh(repo, "echo answer > a; git commit -qam later; git tag v2")
    made = check_out(revision="main~1")
    assert sh(made.tree, "git log --all --format=%s; git describe --tags; cat a") == "first\nv1\n1\n"


@pytest.mark.parametrize(
    "making", ["git worktree add -q --detach ../other", "git clone -q --depth 1 file://$PWD ../other"]
)
def test_a_linked_worktree_and_a_shallow_clone_are_repositories_too(check_out, repo, making):
    sh(repo, f"echo 2 > a; git commit -qam second; {making}; cd ../other; echo 3 > a; git commit -qam third")
    assert (check_out(repo.with_name("other")).tree / "a").read_text() == "3\n"


def test_a_url_is_cloned(check_out, repo):
    assert (check_out(f"file://{repo}").tree / "a").read_text() == "1\n"


@pytest.mark.parametrize("revision", ["gone", "--output=x", "HEAD:a"])
def test_a_revision_must_be_a_commit(check_out, revision):
    with pytest.raises(anvil.ToolError, match="has no commit"):
        check_out(revision=revision)


FETCH = "git -c protocol.file.allow=always submodule -q update --init"


@pytest.mark.parametrize(
    ("setup", "work", "is_lost"),
    [
        (None, "echo 1 > lib/new", True),
        (FETCH, "echo 2 >> lib/a", True),
        (FETCH, "echo 1 > lib/new", True),
        (FETCH, "cd lib; echo 2 >> a; git commit -qam mine", True),
        (None, FETCH, False),
        (f"{FETCH}; echo 2 >> lib/a; touch lib/built", "mkdir lib/build; touch lib/build/x lib/b", False),
    ],
)
def test_work_inside_a_submodule_is_not_dropped_in_silence(check_out, repo, setup, work, is_lost):
    sh(repo, "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add $PWD/../lib")
    sh(repo, "git commit -qm second")
    made = check_out(setup=setup)
    sh(made.tree, f"echo 2 >> b; {work}")
    if is_lost:
        with pytest.raises(anvil.ToolError, match="inside a submodule"):
            made.patch()
    else:
        assert made.patch()[0].count(b"diff --git") == 1


def test_a_patch_has_a_limit(check_out, monkeypatch):
    monkeypatch.setattr(checkout_module, "MAX_PATCH_BYTES", 1000)
    made = check_out()
    sh(made.tree, "seq 1000 > a")
    with pytest.raises(anvil.ToolError, match="over the limit"):
        made.patch()


def test_what_only_a_check_wrote_is_not_in_the_patch_even_after_a_kill(check_out, repo):
    made = check_out()
    sh(made.tree, "echo 2 >> a")
    with made.checking():
        sh(made.tree, "echo check >> a; rm b; echo 1 > log")
    sh(made.tree, "echo 2 >> c")
    (never_left := made.checking()).__enter__()
    sh(made.tree, "echo 1 > later")
    (again := Checkout(made.tree, os.environ)).end_check()
    sh(made.tree, "echo 1 > mine")
    apply(again, repo)
    never_left.__exit__(None, None, None)
    assert (sh(repo, "git status --short"), (repo / "a").read_text()) == (" M a\n M c\n?? mine\n", "1\n2\n")
