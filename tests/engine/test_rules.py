import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anvil.permissions.command_judge import JudgedCommand
from anvil.permissions.rules import Approval, RuleSet, approval_for


def covers(rule, command):
    return JudgedCommand(command, "", None).is_approved(RuleSet(), [rule], lambda path: False)


@pytest.mark.parametrize(
    "command",
    [
        "git status",
        "  git   status --short\n",
        "git status 'a; b' \"c | d\" e\\;f",
        "git status src/*.py ~/x",
    ],
)
def test_always_covers_the_approved_words_with_plain_arguments(command):
    assert covers(approval_for("git status"), command)


@pytest.mark.parametrize(
    "rest",
    [
        *("; rm x", " && rm x", " || rm x", " | sh", " & rm x", "\nrm x", " > x", " 2>x", " < x", " <(rm x)"),
        *(
            " $(rm x)",
            " `rm x`",
            ' "$(rm x)"',
            ' "`rm x`"',
            " $HOME",
            " #'\nrm x\n'",
            " \\\n; rm x",
            " 'open",
        ),
        "es",
    ],
)
def test_always_covers_nothing_that_is_chained_substituted_or_redirected(rest):
    assert not covers(approval_for("git status"), "git status" + rest)


@pytest.mark.parametrize(
    "command",
    [
        *(
            "sh build.sh",
            "python3.12 -m pytest",
            "/usr/bin/env A=1",
            "sudo ls",
            "xargs",
            "'bash' x",
            "\\sh x",
        ),
        *("A=1", "A=1 make", "Node app.js", "find . -name x", "ls | wc", "/bin/s? x", "uv run"),
    ],
)
def test_always_covers_a_wrapper_or_a_compound_command_only_exactly(command):
    rule = approval_for(command)
    assert covers(rule, command)
    assert not covers(rule, f"{command} more")
    assert str(rule) == f"exactly `{command}`"


def test_quotes_are_part_of_an_approved_word():
    assert not covers(approval_for("rm '*'"), "rm *")


def test_a_long_hostile_command_is_judged_without_backtracking():
    assert not covers(Approval("prefix", "echo"), "echo " + "a'b'\"c\" " * 100_000 + ";")


PIECES = [" ", " ", "a", "'", '"', "\\", "\n", ";", "#", "$(", ")", "`", ">", "&", "|", "{", "}", "touch x"]


@settings(max_examples=1500)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=7))
def test_bash_agrees_that_a_covered_command_runs_nothing_else(tmp_path, pieces):
    command = "true " + "".join(pieces)
    if covers(Approval("prefix", "true"), command):
        done = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, b"", [])
