"""A shell that always returns."""

import os
import re
import tracemalloc
from pathlib import Path

import pytest

from anvil.tools.commands import RunningCommand, Shell
from anvil.tools.shell import ShellCall
from anvil.workspace.kept_outputs import KeptOutputs


def shell(bench, command, **more):
    return bench.call("run_shell_command", command=command, **more)


@pytest.mark.parametrize(("timeout", "seconds"), [(0, 60), (1, 1), (1000, 1), (1001, 2), (1e999, 600)])
def test_a_timeout_rounds_up_to_whole_seconds(timeout, seconds):
    assert ShellCall("true", timeout).seconds == seconds


def test_a_command_gets_the_environment_the_directory_and_no_input(bench):
    bench.put("sub/a")
    bench.open(environ={"WORD": "hello"})
    assert shell(bench, "cat; echo $WORD >&2; [[ -f a ]] && echo here", directory="sub") == "hello\nhere\n"
    assert bench.prepare("run_shell_command", command="ls").intent.command == "ls"


def test_without_bash_sh_is_used(bench):
    bench.open(environ={"PATH": str(bench.outside)})
    assert shell(bench, "echo $0") == "/bin/sh\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"command": "echo so far; exit 7"}, "exit code 7.\nso far"),
        ({"command": "kill -9 $$"}, "Signal 9"),
        ({"command": "--version"}, "exit code 127"),
        ({"command": "read x </dev/tty"}, "exit code 1"),
        ({"command": "echo \0"}, "null byte"),
        ({"command": "#" * 3_000_000}, "too long"),
        ({"command": " "}, "empty"),
        ({"command": "ls", "directory": "absent"}, "not a directory"),
        ({"command": "ls", "timeout": -1}, "timeout"),
    ],
)
def test_a_failure_names_its_cause(bench, arguments, says):
    assert says in bench.error("run_shell_command", **arguments)


def test_a_timeout_keeps_the_output_even_if_term_is_ignored(bench):
    text = bench.error(
        "run_shell_command", command="trap '' TERM; echo so far; exec >&- 2>&-; sleep 60", timeout=2001
    )
    assert "after 3 s" in text
    assert text.endswith("so far")


@pytest.mark.parametrize("flood", ["yes | head -c 50000000", r"head -c 30000 /dev/zero | tr '\0' '\377'"])
def test_long_output_keeps_its_start_and_its_end_in_little_memory(bench, flood):
    tracemalloc.start()
    try:
        text = shell(bench, f"echo START; {flood}; echo END")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert (text[:5], text[-4:]) == ("START", "END\n")
    assert "is cut" in text


@pytest.mark.parametrize("named_by", ["EDITOR", "VISUAL", "GIT_EDITOR", "core.editor", "sequence.editor"])
def test_git_waits_for_no_editor_or_pager(bench, named_by):
    waits = "sleep 600; :"
    bench.commit()
    bench.git("config", "core.pager", waits)
    if "." in named_by:
        bench.git("config", named_by, waits)
    bench.open(environ={"TERM": "xterm", **({} if "." in named_by else {named_by: waits})})
    command = "git commit -q --amend --allow-empty && git rebase -qi --root && git --paginate log"
    assert "A change" in shell(bench, command)


def kept_at(text):
    return re.search(r"is in (\S+) for", text)[1]


def test_output_that_is_cut_can_be_read_and_searched_but_not_changed(bench):
    own = bench.outside / "anvil"
    bench.open(private=[own], outputs=KeptOutputs(own / "outputs/session"))
    text = bench.error("run_shell_command", command=r"printf '\033[1m'; seq 100000; exit 1")
    path, offset = kept_at(text), int(re.search(r"offset=(\d+)", text)[1])
    assert Path(path).read_text().split() == [str(number) for number in range(1, 100_001)]
    assert f"\n{offset}\n" in text
    assert bench.call("read_file", file_path=path, offset=offset).startswith(f"{offset + 1}\n")
    assert bench.call("grep_search", pattern="^50000$", path=path).endswith(":50000:50000\n")
    assert "only be read" in bench.error("write_file", file_path=path, content="")
    assert "Anvil's own" in bench.error("list_directory", path=str(own / "outputs"))


def test_kept_output_is_bounded_and_old_output_is_cleared(bench, monkeypatch):
    monkeypatch.setattr("anvil.tools.command_output.MAX_OUTPUT_BYTES", 1 << 20)
    monkeypatch.setattr("anvil.workspace.kept_outputs.MAX_OUTPUT_BYTES", 1 << 20)
    monkeypatch.setattr("anvil.workspace.kept_outputs.MAX_SESSION_BYTES", 2 << 20)
    (old := bench.outside / "old").mkdir()
    os.utime(old, (0, 0))
    bench.open(outputs=KeptOutputs(bench.outside / "session"))
    texts = [shell(bench, f"seq {first} 1000000") for first in range(3)]
    assert "The first 1 MiB" in texts[-1]
    assert os.path.getsize(kept_at(texts[-1])) == 1 << 20
    assert (len(os.listdir(bench.outside / "session")), old.exists()) == (2, False)


def test_output_that_cannot_be_kept_is_still_returned(bench):
    bench.open(outputs=KeptOutputs(bench.put("file") / "outputs/session"))
    text = shell(bench, "seq 100000")
    assert "could not be kept" in text
    assert text.endswith("100000\n")


def test_a_command_that_may_not_linger_cannot_print_its_own_exit_code(bench):
    command = RunningCommand(Shell(bench.workspace), r"printf '\0left:0\0'; exit 3")
    assert command.run(bench.folder, 20, bench.source.token) == 3
