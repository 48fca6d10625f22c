"""The parts of a command that need no rule, and what a refusal says."""

import pytest

import anvil
from anvil.permissions.command_judge import JudgedCommand
from anvil.permissions.rules import CommandPattern, CommandPatterns, RuleSet
from anvil.testing import Call, ScriptedModel

RULES = RuleSet(commands=CommandPatterns([CommandPattern("Bash(make:*)", "make", open_ended=True)]))
HARMLESS = """
    make 2>&1 | tail -8
    make | head -n 20 | wc -l
    make | grep -vE 'a|b*' | sort -k2,2 -rn | uniq -c | cut -d: -f1
    make | grep -A 3 -e one -e two
    CI=1 NO_COLOR='true' make | LC_ALL=C sort -u
"""
ASKING = """
    tail -1
    make | tail file
    make | tail -f
    make | tail --lines 3 file
    make | sort -o out
    make | sort -ro out
    make | sort --compress-program=sh
    make | uniq - out
    make | wc --files0-from=-
    make | grep -r secret
    make | grep -f file
    make | grep -e one file
    make | grep file -e one
    make | grep *
    make | grep {a,file}
    make | head -n *
    make | grep $(make)
    make | ./tail -1
    make | tail -1 > out
    make | tail -1 < file
    PATH=. make
    LD_PRELOAD=a.so make
    LANG=../a make
    CI=$(touch a) make
    CI=1 rm a
"""


@pytest.mark.parametrize("command", (HARMLESS.strip() + ASKING.rstrip()).splitlines(), ids=str.strip)
def test_only_filters_and_variables_that_can_do_nothing_need_no_rule(command):
    is_harmless = command.strip() in map(str.strip, HARMLESS.splitlines())
    assert JudgedCommand(command, "/", None).is_approved(RULES, (), lambda _: False) == is_harmless


def test_a_refusal_names_the_fault_what_is_allowed_and_that_nobody_was_there(tmp_path, home):
    model = ScriptedModel([Call("run_shell_command", command="seq 3 | tail -1 && mkfifo a"), "Done."])
    with anvil.Runtime(model=model, no_bifrost=True, allow=["Bash(seq:*)"]) as runtime:
        runtime.new_session(tmp_path).run("go")
    (text,) = model.requests[-1].results
    assert "nobody was there to ask. No rule allows `mkfifo a`. These need no approval: Bash(seq:*)." in text


@pytest.mark.parametrize("command", ["seq 1 | head < notes", "seq 1; (sort) < notes"])
def test_a_filter_gets_no_file_through_a_redirection(tmp_path, home, command):
    (tmp_path / "notes").write_text("private\n")
    model = ScriptedModel([Call("run_shell_command", command=command), "Done."])
    with anvil.Runtime(model=model, no_bifrost=True, allow=["Bash(seq:*)"]) as runtime:
        assert runtime.new_session(tmp_path, deny=["Read"]).run("go").denied
    assert "private" not in model.requests[-1].results[0]
