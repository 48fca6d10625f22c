"""Signals, stuck readers, and a machine that lacks something: the command ends cleanly, and says why."""

import os
import select
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.editor import ANVIL, Editor, RpcError
from tests.support.model_server import HOLD, calls, says
from tests.support.scripts import in_turn, shell
from tests.support.waiting import PATIENCE, eventually, is_running

PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def anvil_after(preparation):
    return [sys.executable, "-c", f"{preparation}\nfrom anvil.cli.main import main\nmain()"]


def test_under_nohup_a_hangup_is_ignored(model, repo):
    signalled = threading.Event()
    model.script = in_turn([lambda: signalled.wait(PATIENCE), *says("Finished.")])
    process = subprocess.Popen(["nohup", *ANVIL, "-p", "go"], cwd=repo, **PIPES)
    eventually(lambda: model.requests)
    process.send_signal(signal.SIGHUP)
    signalled.set()
    assert process.communicate(timeout=PATIENCE)[0] == b"Finished.\n"


@pytest.mark.skipif(not psutil.LINUX, reason="only there can one thread be signalled")
@pytest.mark.parametrize("serves", [False, True])
def test_a_signal_is_heard_whichever_thread_gets_it(model, launch, repo, serves):
    """The kernel picks any thread for a process that is suspended, as with Ctrl-Z and then ``kill %1``."""
    model.script = in_turn([HOLD])
    if serves:
        (editor := launch()).begin()
    process = editor.process if serves else subprocess.Popen([*ANVIL, "-p", "go"], cwd=repo, **PIPES)
    eventually(lambda: model.requests and psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
    os.kill(psutil.Process(process.pid).threads()[1].id, signal.SIGTERM)
    assert process.wait(PATIENCE) == (143 if serves else 1)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_write_that_ctrl_z_interrupts_is_finished(model, repo, monkeypatch, stream):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    word = "q" * 100_000
    model.script = in_turn(says(word))
    arguments = ["-p", "go"] if stream == "stdout" else [f"--{word}"]
    with subprocess.Popen([*ANVIL, *arguments], cwd=repo, bufsize=0, **PIPES) as process:
        pipe, shown = getattr(process, stream), b""
        while not shown.endswith(b"qqq"):
            shown += pipe.read(1) or pytest.fail(f"It ended with {shown}")
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        assert (shown + pipe.read()).count(b"qqqq") == len(word) // 4


def test_a_slow_reader_of_a_non_blocking_pipe_gets_all(model, repo):
    model.script = in_turn(says(answer := "q" * 200_000))
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with subprocess.Popen([*ANVIL, "-p", "go"], cwd=repo, stdout=writer) as process, open(reader) as pipe:
        eventually(lambda: not select.select([], [writer], [], 0)[1])
        os.close(writer)
        assert (pipe.read(), process.wait(PATIENCE)) == (answer + "\n", 0)


def test_a_second_ctrl_c_takes_a_stubborn_command_with_it(model, repo):
    command = "trap 'touch told' TERM; echo $$ > new; mv new pid; while :; do sleep .01; done 2>&-"
    model.script = in_turn(calls(shell(command)))
    patient = anvil_after("import anvil.processes.child as child; child.GRACE_SECS = 600")
    process = subprocess.Popen([*patient, "-p", "go", "--allow", "Bash"], cwd=repo, **PIPES)
    eventually((repo / "pid").exists)
    stubborn = psutil.Process(int((repo / "pid").read_text()))
    process.send_signal(signal.SIGINT)
    eventually((repo / "told").exists)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=PATIENCE)
    eventually(lambda: not is_running(stubborn.pid))


@pytest.mark.parametrize("flags", [["--output-format", "stream-json"], ["--timeout-secs", "2"]])
def test_a_reader_who_stalls_cannot_keep_it_from_stopping(model, repo, flags):
    model.script = in_turn(says("word " * 100_000))
    with subprocess.Popen([*ANVIL, "-p", "go", *flags], cwd=repo, **PIPES) as process:
        if "--timeout-secs" not in flags:
            process.stdout.read(1)
            process.terminate()
        assert process.wait(PATIENCE) == 1
        assert any(
            word in process.stderr.read() for word in [b"SIGTERM" if "stream-json" in flags else b"timed out"]
        )


@pytest.mark.parametrize(
    "arguments", [["-p", "go"], ["-p", "go", "--output-format", "stream-json"], ["agents"]]
)
def test_stdout_on_a_full_disk_is_one_line_of_error(model, repo, arguments):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*ANVIL, *arguments], cwd=repo, **PIPES | {"stdout": full})
    assert (done.returncode, done.stderr) == (1, b"anvil: The disk is full. Free some space.\n")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&-"])
def test_the_answer_comes_although_another_stream_is_full_or_closed(model, repo, redirection):
    model.script = in_turn(calls(shell("true")), says("Fine."))
    done = subprocess.run(["sh", "-c", f'"$@" -p go {redirection}', "sh", *ANVIL], cwd=repo, **PIPES)
    assert (done.returncode, done.stdout) == (0, b"Fine.\n")


def test_with_no_home_folder_anvil_home_is_asked_for_and_is_enough(model, repo, monkeypatch):
    monkeypatch.delenv("HOME")
    homeless = [*anvil_after("import pwd; pwd.getpwuid = {}.__getitem__"), "-p", "go"]
    assert subprocess.run(homeless, cwd=repo, **PIPES).returncode == 0
    monkeypatch.delenv("ANVIL_HOME")
    done = subprocess.run(homeless, cwd=repo, **PIPES)
    assert (done.returncode, done.stderr.count(b"\n"), b"ANVIL_HOME" in done.stderr) == (2, 1, True)
    assert os.listdir(repo) == [".git"]


def test_with_no_thread_left_the_server_answers_and_later_recovers(model, repo, tmp_path, monkeypatch):
    limit = tmp_path / "limit"
    preparation = f"""
import os, threading
start = threading.Thread.start
def limited(thread):
    if os.path.exists({str(limit)!r}):
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
"""
    monkeypatch.setattr("tests.support.editor.ANVIL", anvil_after(preparation))
    editor = Editor(repo, tmp_path / "stderr")
    editor.call("initialize", protocolVersion=1)
    editor.open()
    editor.prompt()
    limit.touch()
    assert len(editor.call("session/list")["sessions"]) == 1
    for request in (editor.prompt, editor.open):
        with pytest.raises(RpcError, match="no more threads"):
            request()
    limit.unlink()
    assert editor.prompt() == "end_turn"
    limit.touch()
    assert editor.quit() == 0
    assert "Traceback" not in editor.stderr
