"""When child processes end, and when they must not."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from anvil.core.errors import CancelledError, ToolError
from anvil.processes import runner
from tests.support.waiting import PATIENCE, eventually, is_running

STUBBORN = """bash -c 'trap "" TERM; echo $$ > pid; exec sleep 60'"""
OWN_GROUP = pytest.param(
    f"set -m; {STUBBORN}", marks=pytest.mark.skipif(not psutil.LINUX, reason="needs /proc"), id="own group"
)


@pytest.fixture(autouse=True)
def time_to_die_on_busy_cores(monkeypatch):
    monkeypatch.setattr("anvil.processes.child.DYING_SECS", PATIENCE)


def run(bench, *argv, **more):
    return bench.workspace.runner.run(argv, cwd=bench.folder, token=bench.source.token, timeout=20, **more)


def written_pid(bench):
    path = bench.folder / "pid"
    return int(eventually(lambda: path.exists() and path.read_text()))


def test_large_input_and_output_flow_at_the_same_time(bench):
    data = os.urandom(2_000_000)
    assert run(bench, "cat", stdin=data, keep=None).stdout == data
    assert run(bench, "cat", stdin=data, keep=4) == runner.Finished(0, data[:2] + data[-2:], b"", len(data))
    assert run(bench, "sh", "-c", "echo no >&2; exit 3", stdin=data) == runner.Finished(3, b"", b"no\n", 0)


def test_a_missing_program_is_named(bench):
    with pytest.raises(ToolError, match="Cannot run absent-program"):
        run(bench, "absent-program")


def test_what_a_program_leaves_behind_is_ended_unless_it_is_adopted(bench):
    pid = int(run(bench, "sh", "-c", "sleep 60 & echo $!").stdout)
    assert not is_running(pid)


@pytest.mark.parametrize("command", [STUBBORN, OWN_GROUP])
def test_a_cancel_ends_all_that_a_command_started(bench, command):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(bench.call, "run_shell_command", command=f"{command} & wait")
        pid = written_pid(bench)
        bench.source.cancel()
        assert isinstance(call.exception(), CancelledError)
    assert not is_running(pid)


def test_a_cancelled_command_may_clean_up_first(bench):
    command = "trap 'touch clean; exit' TERM; echo $$ > pid; while :; do sleep 0.01; done"
    with ThreadPoolExecutor() as pool:
        pool.submit(bench.call, "run_shell_command", command=command)
        written_pid(bench)
        bench.source.cancel()
    assert (bench.folder / "clean").exists()


def test_a_background_server_serves_the_next_call_however_much_it_prints(bench):
    server = "read word < in; head -c 1000000 /dev/zero && echo got $word > out"
    assert bench.call("run_shell_command", command=f"mkfifo in out; ({server}) & echo up").startswith("up\n")
    assert bench.call("run_shell_command", command="echo ping > in; cat out") == "got ping\n"


@pytest.mark.parametrize("command", [STUBBORN, f"{STUBBORN} >/dev/null 2>&1", OWN_GROUP])
@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_background_process_ends_with_its_prompts_cancel_or_its_session(bench, command, ending):
    bench.call("run_shell_command", command=f"{command} &")
    pid = written_pid(bench)
    assert is_running(pid)
    (bench.source.cancel if ending == "cancel" else bench.workspace.close)()
    eventually(lambda: not is_running(pid))


def test_closing_leaves_no_thread_process_or_descriptor(bench):
    def held():
        return {*threading.enumerate(), *psutil.Process().children(), *os.listdir("/dev/fd")}

    before = held()
    for command in ("true", "yes &", "sleep 60 &"):
        bench.call("run_shell_command", command=command)
    bench.error("run_shell_command", command="\0")
    bench.workspace.close()
    assert held() <= before
