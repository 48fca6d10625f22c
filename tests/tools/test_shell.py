"""A shell that always returns."""

import tracemalloc

import pytest

from anvil.tools.shell import ShellCall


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
        "run_shell_command", command="trap '' TERM; echo so far; exec >&- 2>&-; sleep 60", timeout=1
    )
    assert "after 1 s" in text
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
