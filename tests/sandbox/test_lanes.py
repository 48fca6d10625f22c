"""Worktree lanes that have a shell: what they see, and what lands."""

import os
import shlex
import subprocess
import sys
import threading

import pytest

from anvil.testing import Call
from tests.sandbox.conftest import read, shell, task, write


def lane(project, *steps, **options):
    """The result of one lane that takes these steps."""
    return project.play(task("w"), lanes={"w": steps}, **options)[0].removesuffix("\n[This is lane 1.]")


def tree(project):
    return {name: what for name, what in project.contents().items() if name.partition("/")[0] != ".git"}


def test_lanes_have_the_real_path_ignored_files_and_ports_to_themselves(project):
    project.put("env/tool", "tool\n")
    project.put("old.log", "log\n")
    project.commit()
    together = threading.Barrier(2, timeout=30)
    serve = shlex.quote(
        "import socket, time; s = socket.create_server(('', 8123)); open('/tmp/up', 'w'); time.sleep(600)"
    )

    def steps(name):
        def look():
            together.wait()
            return shell("pwd; tail -qn 2 a.txt env/tool old.log; echo > /dev/tcp/127.0.0.1/8123")

        change = f"echo {name} | tee -a a.txt env/tool old.log; {sys.executable} -c {serve} &"
        return [shell(f"{change} until [ -e /tmp/up ]; do sleep 0.02; done"), look]

    results = project.play([task("one"), task("two")], lanes={name: steps(name) for name in ("one", "two")})
    for name in ("one", "two"):
        assert project.lane_results[name][1] == f"{project.root}\nline 8\n{name}\ntool\n{name}\nlog\n{name}\n"
    assert f"Working directory: {project.root} " in project.model.requests[1].system
    assert "What Git ignores does not land: env, old.log." in results[0]
    assert "conflicts" in results[1]
    assert [project.text(name) for name in ("env/tool", "old.log")] == ["tool\n", "log\n"]
    assert project.text("a.txt").endswith("line 8\none\n")


def test_its_git_commands_never_touch_the_users_repository(project):
    project.commit()
    project.put("staged", "s")
    project.git("add", "staged")
    before = project.contents()
    work = (
        "git status --short; git commit -qm mine; git switch -qc side; git config a.b c; git tag t; git gc -q"
    )
    text = lane(project, shell(work), shell("git log --format=%s side", read_only=True))
    assert project.lane_results["w"] == ["A  staged\n", "mine\nWork\n"]
    assert "It changed no files. Its commits do not land" in text
    assert "left behind" not in text
    assert project.contents() == before


COMMIT = "echo one > one; git add -A; git commit -qm One"
LEAVING = {
    "a branch": f"git switch -qc side; {COMMIT}; git switch -q --detach base",
    "a detached commit": f"git switch -q --detach; {COMMIT}; git switch -q --detach base",
    "a worktree of its own": f"git worktree add -q /tmp/other; cd /tmp/other; {COMMIT}",
}


@pytest.mark.parametrize("cwd", [".", "sub", "../linked/sub"])
@pytest.mark.parametrize("left", LEAVING)
def test_commits_that_it_left_behind_are_kept_for_git_fetch(project, left, cwd):
    project.put("sub/file")
    project.commit()
    project.git("tag", "base")
    project.git("worktree", "add", "-q", "../linked")
    text = lane(project, shell(LEAVING[left]), cwd=cwd)
    assert "It changed no files." in text
    project.git(
        "fetch", "-q", text.rpartition("for git fetch, at ")[2].removesuffix("]"), "refs/heads/*:refs/heads/*"
    )
    assert project.git("log", "--format=%s", "--branches=lane-*") == "One\nWork\n"


def test_a_branch_that_it_left_does_not_take_away_the_users_uncommitted_work(project):
    project.commit()
    project.put("untracked", "mine")
    text = lane(project, shell(f"git switch -qc side; {COMMIT}; git switch -q main"))
    assert "could have taken away the uncommitted work in untracked" in text
    assert project.text("untracked") == "mine"


@pytest.mark.parametrize("mode", ["worktree", "readOnly"])
def test_a_read_only_command_in_a_subfolder_finds_the_repository(project, mode):
    project.put("sub/file")
    project.commit()
    look = shell("git log --format=%s", **{"read_only": True} if mode == "worktree" else {})
    project.play(task("w", mode), lanes={"w": [look]}, cwd="sub")
    assert project.lane_results["w"] == ["Work\n"]


CHANGES = {
    "delete": "rm a.txt; rm -r dir",
    "rename": "git mv dir 'möved dir'; mv a.txt b.txt",
    "mode": "chmod +x a.txt; chmod 644 run.sh",
    "symlinks": "ln -s a.txt new; ln -sfn run.sh link; rm a.txt; ln -s /etc/hostname a.txt",
    "file to folder": "rm a.txt; mkdir a.txt; echo x > a.txt/x",
    "folder to file": "rm -r dir; echo x > dir",
    "folder to symlink": "rm -r dir; ln -s .. dir",
    "symlink to folder": "rm link; mkdir link; echo x > link/x",
    "same size and time": "touch -r run.sh /tmp/t; printf RUN > run.sh; touch -r /tmp/t run.sh",
    "binary and odd names": r"printf '\0\1' > $'-odd\nname\xff'; : > empty",
}
LOOK = r"find ./* -printf '%p %m %y %l\n' -type f -exec cksum {} ';' | sort"


@pytest.mark.parametrize("lands", [True, False], ids=["lands", "is kept as a patch"])
@pytest.mark.parametrize("command", CHANGES.values(), ids=CHANGES)
def test_all_that_it_changed(project, command, lands):
    project.put("dir/deep/x", "deep\n")
    project.put("run.sh", "run").chmod(0o755)
    (project.root / "link").symlink_to("dir/deep")
    project.commit()
    before = tree(project)
    subprocess.run(["bash", "-c", command], cwd=project.root, check=True)
    expected, look = tree(project), project.outside / "look"
    look.write_bytes(subprocess.check_output(LOOK, shell=True, cwd=project.root))
    project.git("reset", "-q", "--hard")
    project.git("clean", "-qfd")
    assert tree(project) == before
    project.answer = lambda request: "allow" if lands else "reject"
    # The check passes only where the tree looks as it should, so the merge queue's view is tested too.
    text = lane(project, shell(command), permission_mode="default", check=f"{LOOK} | cmp - '{look}'")
    assert [request.call.title.split(":")[0] for request in project.asked] == ["general-purpose"]
    assert project.asked[0].diffs
    if not lands:
        assert tree(project) == before
        project.git("apply", *project.patches(text))
    assert tree(project) == expected, text


def test_no_symlink_leads_a_landing_outside_the_workspace(project):
    victim = project.put(project.outside / "victim/x", "theirs").parent
    (project.root / "out").symlink_to(victim)
    project.put("dir/x", "theirs")
    lanes = {
        "links": [shell(f"rm -r dir; ln -s {victim} dir; ln -s {victim} new")],
        "writes": [shell("mkdir new; echo mine > new/x; echo mine > new/y")],
        "deletes": [shell("echo mine > dir/y; rm dir/x")],
        "replaces": [shell("rm out; mkdir out; echo mine > out/x")],
    }
    results = project.play(list(map(task, lanes)), lanes=lanes, repairs=0)
    assert ["leads through a symlink" in text for text in results] == [False, True, True, False]
    assert {path.name: path.read_text() for path in victim.iterdir()} == {"x": "theirs"}
    assert project.text("out/x") == "mine\n"


def test_a_mode_merges_with_an_edit_and_a_deletion_conflicts_with_one(project):
    lanes = {
        "edit": [shell("echo end >> a.txt")],
        "mode": [shell("chmod 755 a.txt")],
        "rm": [shell("rm a.txt")],
    }
    results = project.play(list(map(task, lanes)), lanes=lanes)
    assert "the lane deleted or moved it" in results[2]
    assert (project.text("a.txt")[-4:], (project.root / "a.txt").stat().st_mode & 0o777) == ("end\n", 0o755)


def test_its_file_tools_see_what_its_commands_do(project):
    project.put("env/old", "old")
    project.put("big.log", "x" * 9_000_000)
    (project.root / "abs").symlink_to(project.root / "a.txt")
    lane(
        project,
        shell("echo made > env/new; rm a.txt; mkdir sub; stat -c %s big.log"),
        [read("env/new"), read("env/old"), read(project.root / "a.txt"), read("abs")],
        [write(project.root / "sub/x", "by path"), write("env/x", "lost"), write("wanted.log", "kept")],
        shell("pwd; cat x", directory=str(project.root / "sub")),
    )
    size, new, old, gone, link, _, refused, _, seen = project.lane_results["w"]
    assert (size, new, old, seen) == ("9000000\n", "made\n", "old", f"{project.root}/sub\nby path")
    assert gone.startswith("Error:")
    assert link.startswith("Error:")
    assert "would not land" in refused
    assert (project.text("wanted.log"), project.text("sub/x")) == ("kept", "by path")


def test_new_files_land_from_a_folder_that_held_only_ignored_ones_but_no_bytecode_or_repository(project):
    project.put("logs/old.log")
    project.put("venv/.gitignore", "*\n")
    made = (
        "touch logs/new.txt venv/x; mkdir __pycache__; touch __pycache__/a.pyc; git init -q new; touch new/f"
    )
    text = lane(project, shell(made))
    assert "Applied its changes to logs/new.txt, new/f. What Git ignores does not land: venv.]" in text
    assert not project.has("new/.git")


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("git mv dir moved", "moved/kept.log"),
        ("git mv dir moved; touch moved/kept.log", "moved/kept.log"),
        ("mv notes notes.log", "notes.log"),
        ("mv notes env", "env/notes"),
        ("mkdir -p new/env; mv notes new/env", "new/env/notes"),
    ],
)
def test_a_file_that_is_moved_to_an_ignored_path_is_not_lost(project, command, place):
    project.put("env/old")
    project.put("dir/kept.log", "precious")
    project.git("add", "-f", "dir")
    project.put("notes", "precious")
    text = lane(project, shell(f"{command}; touch junk.log"), check=f"ls {place}")
    assert project.text(place) == "precious"
    assert text.endswith("What Git ignores does not land: junk.log.]")


def test_a_new_file_lands_from_an_ignored_folder_if_a_rule_admits_it(project):
    project.put(".gitignore", "data/*\n!data/*.py\n")
    project.put("data/old.csv")
    lane(project, shell("touch data/load.py data/new.csv"))
    assert (project.has("data/load.py"), project.has("data/new.csv")) == (True, False)


@pytest.mark.parametrize("command", ["mv data moved", "rm .gitignore"])
def test_a_large_ignored_file_never_lands_as_an_empty_one(project, monkeypatch, command):
    monkeypatch.setattr("anvil.lanes.confined_copies.MAX_IGNORED_FILE_BYTES", 1)
    project.put(".gitignore", "data/*.bin\n")
    project.put("data/big.bin", "large")
    project.put("data/notes")
    assert "Applied its changes" in lane(project, shell(command))
    assert [path.read_text() for path in project.root.rglob("*.bin")] == ["large"]


def test_committed_bytecode_can_be_deleted(project):
    project.put("__pycache__/a.pyc")
    project.commit()
    lane(project, shell("git rm -r __pycache__"))
    assert not project.has("__pycache__")


@pytest.mark.parametrize(("then", "lands"), [("true", False), ("git stash pop", True)])
def test_a_stash_does_not_take_away_the_users_uncommitted_work(project, then, lands):
    project.commit()
    project.put("a.txt", "stashed earlier")
    project.git("stash")
    project.put("a.txt", "edited")
    project.put("untracked", "mine")
    text = lane(project, shell(f"git stash -u; touch new; {then}"))
    assert (project.text("a.txt"), project.text("untracked"), project.has("new")) == ("edited", "mine", lands)
    assert ("It left a Git stash" in text) != lands


def test_a_protected_change_asks_even_where_edits_are_accepted(project):
    lane(project, shell("mkdir .claude; touch .claude/x"))
    assert (len(project.asked), project.has(".claude/x")) == (1, True)


def test_a_session_in_a_subfolder_and_a_submodule(project):
    project.put("app/mod/m.txt", "m\n")
    project.git("-C", "app/mod", "init", "-q")
    project.git("-C", "app/mod", "add", ".")
    project.git("-C", "app/mod", "commit", "-qm", "Inner")
    project.put("app/env/tool", "tool\n")
    project.commit()
    work = (
        "cat env/tool; echo n > mod/n.log; git -C mod commit -qm x --allow-empty; git -C mod log --format=%s"
    )
    lane(project, shell(f"{work}; git log --format=%s; touch new"), shell("touch ../new"), cwd="app")
    assert project.lane_results["w"][0] == "tool\nx\nInner\nWork\n"
    assert "Read-only" in project.lane_results["w"][1]
    assert project.git("-C", "app/mod", "log", "--format=%s") == "Inner\n"
    assert list(map(project.has, ("app/new", "app/mod/n.log", "new"))) == [True, True, False]


def test_a_change_that_is_too_large_is_kept_whole(project, monkeypatch):
    monkeypatch.setattr("anvil.lanes.copies.MAX_CHANGE_BYTES", 10)
    text = lane(project, shell("seq 100 > big"))
    assert "cannot land" in text
    assert not project.has("big")
    assert os.path.getsize(text.rpartition("kept at ")[2].removesuffix("]") + "/big") == 292


def test_nothing_is_left_once_the_runtime_is_closed(project):
    project.put("env/x")
    lane(project, shell("mkdir -p env/a/b shut.log/c; chmod 0 env/a shut.log; sleep 600 &"))
    project.runtime.close()
    assert [path.name for path in (project.home / ".cache/anvil/worktrees").rglob("*")] == ["locks"]


def test_undo_takes_a_landing_back(project):
    project.put("dir/x", "x")
    before = tree(project)
    lane(project, shell("rm -r dir; chmod +x a.txt; ln -s a.txt link"), store=True)
    assert tree(project) != before
    project.session.undo()
    assert tree(project) == before


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("layout", ["reftable", "split index"])
def test_a_lane_works_in_a_linked_worktree_of_any_layout(project, monkeypatch, layout, sandbox):
    if layout == "reftable":
        monkeypatch.setenv("PATH", f"{sys.prefix}/git/bin:{os.environ['PATH']}")
        if subprocess.run(["git", "refs", "migrate", "--ref-format=reftable"], cwd=project.root).returncode:
            pytest.skip("Git is too old for reftable")
    project.commit()
    project.git("worktree", "add", "-q", "../linked")
    if layout == "split index":
        project.git("-C", "../linked", "update-index", "--split-index")
    lane(
        project,
        write("new", "mine"),
        Call("git_inspect", operation="status"),
        cwd="../linked",
        sandbox=sandbox,
    )
    assert project.lane_results["w"][1] == "## linked\n?? new\n"
    assert project.text("../linked/new") == "mine"


def test_the_result_names_a_background_command_that_the_lane_did_not_wait_for(project):
    project.commit()
    steps = (
        shell("echo half > out; sleep 600", background=True),
        shell("until [ -s out ]; do sleep 0.02; done"),
    )
    assert "ended before `echo half > out; sleep 600` did, so files may be unfinished" in lane(
        project, *steps
    )
    assert project.text("out") == "half\n"
