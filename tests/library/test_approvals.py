import subprocess

import pytest

import anvil
from anvil.testing import Call, ScriptedModel


def obey(request):
    """Runs the prompt as a command, or writes the file that it names."""
    verb, _, path = request.prompt.partition(" ")
    call = Call("write_file", file_path=path, content="x") if verb == "write" else None
    return "done" if request.turn else call or Call("run_shell_command", command=request.prompt)


def asks(session, prompt, answer="reject"):
    questions = []
    session.run(prompt, on_permission=lambda request: questions.append(request) or answer)
    return bool(questions)


@pytest.fixture
def guarded(open_session):
    return lambda **options: open_session(ScriptedModel(obey), permission_mode="default", **options)


def test_a_command_is_remembered_for_the_workspace_and_outside_it(guarded, repo, tmp_path):
    assert asks(guarded(), "echo one", "allow_always")
    (repo / "deep").mkdir()
    with anvil.Runtime(model=ScriptedModel(obey), no_bifrost=True) as later:
        assert not asks(later.new_session(repo / "deep"), "echo one two")
        assert asks(later.new_session(repo), "echo other")
        assert asks(later.new_session(tmp_path), "echo one")
    assert subprocess.check_output(["git", "status", "--porcelain", "--ignored"], cwd=repo) == b""


def test_always_for_edits_lasts_one_session_and_spares_protected_folders(guarded):
    session = guarded()
    assert asks(session, "write a", "allow_always")
    assert not asks(session, "write b")
    assert asks(session, "write sub/.Claude/agents/x.md")
    assert asks(guarded(), "write c")


def test_without_user_files_approvals_are_neither_read_nor_written(guarded, home):
    assert asks(guarded(), "echo one", "allow_always")
    session = guarded(user_files=False)
    assert asks(session, "echo one", "allow_always")
    assert not asks(session, "echo one")
    assert len(list(home.glob("anvil/approvals/*/*"))) == 1


@pytest.mark.parametrize(
    ("rule", "covered", "not_covered"),
    [
        ("Bash(echo:*)", "echo a b", "echo a; true"),
        ("bash(echo a *)", "echo a b", "echo b"),
        ("Bash(echo a)", "echo a", "echo a b"),
        ("Bash", "echo a; true", "write a"),
        ("Write", "write a", "write .git/new"),
    ],
)
def test_allow_approves_ahead_of_time(guarded, rule, covered, not_covered):
    session = guarded(allow=[rule])
    assert (asks(session, covered), asks(session, not_covered)) == (False, True)


@pytest.mark.parametrize("rule", ["WebFetch(a.org)", "Bash(a; b:*)", "Bash(make"])
def test_a_rule_that_cannot_be_honoured_is_refused(rule):
    with pytest.raises(anvil.AnvilError, match="allow"):
        anvil.Runtime(allow=[rule])


def test_permissions_lists_and_forgets(guarded):
    session = guarded(allow=["Bash(make:*)"])
    for prompt in ("echo one", "echo two", "write a"):
        asks(session, prompt, "allow_always")
    listing = session.run("/permissions").text
    assert all(
        line in listing
        for line in ("1. file edits", "2. `echo one`", "3. `echo two`", "allow `Bash(make:*)`")
    )
    session.run("/permissions forget 2")
    assert (asks(guarded(), "echo one"), asks(guarded(), "echo two")) == (True, False)
    session.run("/permissions forget all")
    assert (asks(session, "echo two"), asks(session, "write b")) == (True, True)


def test_a_damaged_approval_grants_nothing(guarded, home, caplog):
    asks(guarded(), "echo one", "allow_always")
    (saved,) = home.glob("anvil/approvals/*/*")
    saved.write_text("{")
    assert asks(guarded(), "echo one")
    assert str(saved) in caplog.text


def test_allow_takes_a_comma_list_and_names_what_it_cannot_find(guarded, caplog):
    assert not asks(guarded(allow=["Read, Write", "pytest"]), "write a")
    assert "Bash(pytest:*)" in caplog.text
