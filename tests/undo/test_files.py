"""What an undo puts back, and what it leaves to the user."""

import json
import random
import re

import pytest

import anvil
from anvil.testing import Call
from tests.support.waiting import eventually
from tests.undo.conftest import sh, tree, write

COMMANDS = [
    "echo changed > a; rm b; touch new",
    "chmod 600 a; chmod +x b; chmod 700 d",
    "rm -r d",
    "mv d e",
    "mkdir -p x/y/empty; touch x/y/z",
    "rm a; mkdir a; touch a/inner",
    "rm -r d; echo file > d",
    "mv d real; ln -s real d",
    "rm -f link; ln -s b link; ln -sf nowhere a",
    "rmdir hollow",
    "touch hollow/first",
    r"printf 'x\r\n\0\377' > crlf; touch $(printf 'odd\377name') 'two words' ./-rf",
    "printf ONE > a; printf one > b",
]


@pytest.fixture
def varied(desk):
    desk.user(r"printf 'a\r\nb\r\n' > crlf; echo '* text eol=lf' > .gitattributes; ln -s a link")
    desk.user("mkdir -m 750 hollow; chmod 640 d/c")
    return desk


@pytest.mark.parametrize("command", [*COMMANDS, "mkdir sealed; touch sealed/inner; chmod 555 sealed"])
def test_a_command_is_taken_back_byte_for_byte(varied, command):
    before = tree(varied.repo)
    varied.do(sh(command))
    assert tree(varied.repo) != before
    varied.session.undo(all=True)
    assert tree(varied.repo) == before


@pytest.mark.parametrize("seed", range(3))
def test_any_run_of_prompts_can_be_taken_back_one_by_one_across_restarts(varied, seed):
    chance, trees = random.Random(seed), []
    for _ in range(4):
        trees.append(tree(varied.repo))
        edits = [write("a", "edited"), write("deep/er/file", str(chance.random())), write("link", "via")]
        varied.do(chance.sample([*map(sh, COMMANDS), *edits], 3))
    while trees:
        if chance.random() < 0.5:
            varied.open()
        varied.session.undo(all=True)
        assert tree(varied.repo) == trees.pop()
    assert "no prompt" in str(varied.refusal())


@pytest.mark.parametrize("mode", ["inherit", "worktree"])
def test_what_a_lane_or_its_landing_changed_is_taken_back(desk, mode):
    before = tree(desk.repo)
    desk.open(worktree_lanes=True)
    task = Call("task", subagent_type="general-purpose", description="x", prompt="x", permission_mode=mode)
    desk.do(task, lane=[write("a", "lane"), write("new/file", "lane")])
    assert (desk.repo / "new/file").exists()
    assert desk.session.undo(all=True).files == (str(desk.repo / "a"), str(desk.repo / "new/file"))
    assert tree(desk.repo) == before


def test_so_is_what_a_command_file_ran_first_and_what_a_hook_did_to_an_edited_file(desk):
    formats = {"matcher": "Write", "hooks": [{"type": "command", "command": "echo formatted >> a"}]}
    (desk.repo / ".claude/commands").mkdir(parents=True)
    (desk.repo / ".claude/settings.json").write_text(json.dumps({"hooks": {"PostToolUse": [formats]}}))
    (desk.repo / ".claude/commands/fix.md").write_text("Mend it. !`echo first > b`")
    desk.open(trust=True)
    desk.do(write("earlier", "x"))
    before = tree(desk.repo)
    desk.do(write("a", "agent\n"), prompt="/fix")
    assert desk.user("cat a b").split() == ["agent", "formatted", "first"]
    desk.session.undo(all=True)
    assert tree(desk.repo) == before


@pytest.mark.parametrize("formatter", ["check", "Stop", "SubagentStop"])
def test_so_is_what_a_formatter_rewrote_when_the_model_had_finished(desk, formatter):
    command = "echo formatted | tee -a a >> b"
    if formatter != "check":
        hooks = {formatter: [{"hooks": [{"type": "command", "command": command}]}]}
        (desk.repo / ".claude").mkdir()
        (desk.repo / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    desk.open(trust=True, **({"check": command} if formatter == "check" else {}))
    task = Call(
        "task", subagent_type="general-purpose", description="x", prompt="x", permission_mode="inherit"
    )
    trees = []
    for content in ("first\n", "second\n"):
        trees.append(tree(desk.repo))
        desk.do(task, lane=write("a", content))
    assert desk.user("cat a b").split() == ["second", "formatted", "two", "formatted", "formatted"]
    desk.open()
    while trees:
        assert not desk.session.undo(all=True).caveats
        assert tree(desk.repo) == trees.pop()


def test_a_check_that_cannot_be_watched_leaves_the_edits_their_undo(desk, monkeypatch):
    monkeypatch.setattr("anvil.undo.baseline.MAX_FILES", 2)
    before = tree(desk.repo)
    desk.open(check="true")
    desk.do(write("a", "agent"))
    assert not any("undo" in notice for notice in desk.notices)
    assert "check or a Stop hook has no snapshot" in desk.session.undo(all=True).caveats[0]
    assert tree(desk.repo) == before


@pytest.mark.parametrize("is_check", [False, True])
def test_what_a_cancelled_command_had_changed_is_taken_back_at_once(desk, is_check):
    before, command = tree(desk.repo), "trap '' TERM; rm a; touch started; sleep 60"
    desk.open(check=command if is_check else None)
    desk._steps = iter([] if is_check else [sh(command)])
    reply = desk.session.prompt("go")
    eventually((desk.repo / "started").exists)
    reply.cancel()
    assert reply.result().stop_reason == "cancelled"
    desk.session.undo(all=True)
    assert tree(desk.repo) == before


def test_what_the_user_changes_while_the_model_thinks_stays(desk):
    desk.do(sh("echo agent > a"), lambda: desk.user("echo mine > b; touch mine"), sh("touch new"))
    desk.session.undo(all=True)
    assert desk.user("cat a b; ls") == "one\nmine\na\nb\nd\nmine\n"


@pytest.mark.parametrize(
    ("later", "named"),
    [
        ("echo mine > a", ["a"]),
        ("chmod +x a; echo mine > new", ["a", "new"]),
        ("echo mine > b", ["b"]),
        ("mv d real; ln -s real d", ["d/c"]),
    ],
)
def test_a_file_that_has_changed_since_stops_the_whole_undo(desk, later, named):
    desk.do(sh("echo agent > a; rm b d/c; touch new"), prompt="THE PROMPT")
    desk.user(later)
    refusal = desk.refusal()
    assert refusal.files == tuple(str(desk.repo / name) for name in named)
    assert all(f"`{name}`" in str(refusal) for name in named)
    assert not any(isinstance(event, anvil.PromptUndone) for event in desk.session.history())


def test_a_file_that_the_user_changed_between_two_calls_stops_it_too(desk):
    desk.do(sh("echo agent >> a"), lambda: desk.user("echo mine >> a"), sh("echo agent >> a"))
    assert desk.refusal().files == (str(desk.repo / "a"),)


def test_a_users_file_in_a_folder_that_must_become_a_file_again_stops_it(desk):
    desk.do(sh("rm a; mkdir a"))
    desk.user("touch a/mine")
    assert desk.refusal().files == (str(desk.repo / "a"),)


def test_files_and_ignore_rules_that_the_user_adds_afterwards_stay(desk):
    desk.do(sh("mkdir made; touch made/agent; echo agent > a"))
    desk.user("touch mine made/mine; printf 'a\\nb\\nmine\\n' > .gitignore")
    desk.session.undo(all=True)
    assert sorted(tree(desk.repo)) == [".gitignore", "a", "b", "d", "d/c", "made", "made/mine", "mine"]
    assert desk.user("cat a") == "one\n"


def test_a_command_that_changes_the_ignore_rules_costs_no_file(desk):
    desk.user(
        "mkdir cache; echo secret | tee .env cache/x; printf '.env\\ncache/\\n' > .gitignore; touch loose"
    )
    before = tree(desk.repo)
    desk.do(sh("printf 'loose\\nd/\\n' > .gitignore; echo agent | tee loose d/c"), sh("true"))
    desk.session.undo(all=True)
    assert tree(desk.repo) == before


def test_ignored_files_are_covered_only_where_edited_or_tracked(desk):
    desk.user("printf '*.log\\nd/\\n' > .gitignore; echo old | tee edited.log run.log d/loose")
    desk.do([write("edited.log", "new\n"), sh("echo new | tee run.log d/c d/loose")])
    assert "ignored" in desk.session.run("/undo all").text
    assert desk.user("cat edited.log d/c run.log d/loose").split() == ["old", "three", "new", "new"]


@pytest.fixture
def ignoring(desk):
    desk.user(r"printf '.env\nbuild/\n/d/secret\n' > .gitignore; echo 1 > d/.env; echo 2 > d/secret")
    desk.user("mkdir -p build/deep; echo 3 > build/deep/out")
    return desk


@pytest.mark.parametrize(
    "steps",
    [
        [sh("mv d e")],
        [sh("mv d e"), sh("mv e f")],
        [sh("mv d/.env plain")],
        [sh("mv d/.env a")],
        [sh("mv build built")],
        [write("build/new", "1"), sh("echo 2 >> build/new")],
        [write("new", "1"), sh("echo new >> .gitignore"), sh("echo 2 >> new")],
    ],
)
def test_an_ignored_file_comes_back_that_a_command_moved_or_changed_after_an_edit(ignoring, steps):
    before = tree(ignoring.repo)
    ignoring.do(*steps)
    assert tree(ignoring.repo) != before
    assert not ignoring.session.undo(all=True).caveats
    assert tree(ignoring.repo) == before


def test_an_ignored_folder_that_a_move_left_behind_is_named(ignoring):
    ignoring.user("mv build d")
    ignoring.do(sh("mv d e"))
    assert "`e/build`" in ignoring.session.undo(all=True).caveats[0]
    assert ignoring.user("cat d/c e/build/deep/out").split() == ["three", "3"]


def test_a_repository_inside_the_workspace_is_covered_by_its_own_rules(desk):
    desk.user("git init -q inner; echo out > inner/.gitignore; echo old | tee inner/file inner/out")
    desk.do(sh("echo new | tee inner/file inner/out"))
    desk.session.undo(all=True)
    assert desk.user("cat inner/file inner/out").split() == ["old", "new"]


def test_a_session_in_a_subfolder_leaves_the_sibling_folders_alone(desk):
    desk.user("echo '*.log' > .gitignore; mkdir sibling")
    desk.open(desk.repo / "d")
    desk.do(sh("echo agent | tee c new.log ../sibling/x"))
    desk.user("echo mine > a")
    assert desk.session.undo(all=True).files == (str(desk.repo / "d/c"),)
    assert desk.user("cat a sibling/x d/c d/new.log").split() == ["mine", "agent", "three", "agent"]


def test_a_folder_with_no_repository_works_and_anvils_own_files_are_left_out(desk, home):
    (home / "notes").write_text("old")
    desk.open(home)
    desk.do(sh("echo new > notes"))
    assert desk.session.undo(all=True).files == (str(home / "notes"),)
    assert (home / "notes").read_text() == "old"


def test_gits_variables_and_a_later_commit_leave_the_repository_untouched(desk, monkeypatch):
    desk.user("echo stashed > b; git stash -q; echo staged > b; git add b")
    monkeypatch.setenv("GIT_DIR", str(desk.repo / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(desk.repo / ".git/index"))
    git = tree(desk.repo / ".git")
    desk.do(sh("echo agent > a; touch new"))
    assert tree(desk.repo / ".git") == git
    desk.user("git add .; git commit -qm second")
    git = tree(desk.repo / ".git")
    desk.session.undo(all=True)
    assert tree(desk.repo / ".git") == git
    assert desk.user("git status --short; git log --format=%s") == " M a\n D new\nsecond\nfirst\n"


def test_diff_is_a_patch_of_the_last_prompt_alone(desk):
    desk.do(write("earlier", "x"))
    before = tree(desk.repo)
    desk.do([write("a", "```\n"), sh("rm b; chmod +x d/c; printf new > new")], write("a", "````\nend"))
    shown = desk.session.run("/diff").text
    patch = re.fullmatch(r"`````diff\n(.*)`````", shown, re.DOTALL)[1]
    (desk.repo.parent / "patch").write_text(patch)
    desk.user("git apply -R ../patch")
    assert tree(desk.repo) == before
    desk.do(sh(r"printf '\0' > a"))
    assert "Binary files a/a and b/a differ" in desk.session.run("/diff").text
    desk.do()
    assert desk.session.run("/diff").text == "The last prompt changed no file."
