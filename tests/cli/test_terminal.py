"""``anvil -p`` on a real pseudo-terminal."""

import contextlib
import os
import pty
import subprocess
import threading

import pytest

from tests.support.editor import ANVIL
from tests.support.model_server import calls, says
from tests.support.scripts import in_turn, shell, task, write
from tests.support.waiting import PATIENCE, eventually


class Terminal:
    def __init__(self, cwd, *arguments):
        self.keyboard, screen = pty.openpty()
        self.shown = b""
        environ = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
        self.process = subprocess.Popen(
            [*ANVIL, *arguments], cwd=cwd, env=environ, stdin=screen, stdout=screen, stderr=screen
        )
        os.close(screen)
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.keyboard, 65536):
                self.shown += data

    def finish(self):
        code = self.process.wait(PATIENCE)
        self._reader.join()
        os.close(self.keyboard)
        return code


def test_running_and_queued_lanes_are_shown_live(model, repo):
    seen = threading.Event()
    model.script = in_turn(
        calls(task(0), task(1)), lanes=lambda *_: [lambda: seen.wait(PATIENCE), *says("ok")]
    )
    terminal = Terminal(repo, "-p", "go", "--max-parallel", "1")
    eventually(lambda: b"s general-purpose: job 0" in terminal.shown)
    eventually(lambda: b"queued  general-purpose: job 1" in terminal.shown)
    seen.set()
    assert terminal.finish() == 0


@pytest.mark.parametrize(
    ("typed", "written"), [(b"y\n", True), (b"A\n", True), (b"\n", False), (b"\x04", False)]
)
def test_it_asks_and_shows_the_diff(model, repo, typed, written):
    model.script = in_turn(calls(write("a", "the new line\n")))
    terminal = Terminal(repo, "-p", "go")
    eventually(lambda: b"Allow?" in terminal.shown)
    assert b"+the new line" in terminal.shown
    os.write(terminal.keyboard, typed)
    assert terminal.finish() == 0
    assert (repo / "a").exists() == written


def test_a_mistyped_answer_is_asked_for_again(model, repo):
    model.script = in_turn(calls(write("a")))
    terminal = Terminal(repo, "-p", "go")
    for asked, typed in enumerate([b"yse\n", b"yes\n"], 1):
        eventually(lambda asked=asked: terminal.shown.count(b"Allow?") == asked)
        os.write(terminal.keyboard, typed)
    assert terminal.finish() == 0
    assert (repo / "a").exists()


def test_the_timeout_ends_an_unanswered_question(model, repo):
    model.script = in_turn(calls(write("a")))
    assert Terminal(repo, "-p", "go", "--timeout-secs", "1.5").finish() == 1
    assert not (repo / "a").exists()


def test_text_from_the_model_cannot_act_on_the_terminal(model, repo):
    escape = "\x1b]0;title\x07[red]"
    model.script = in_turn(calls(shell(f"echo {escape}\rharmless")), says(escape))
    terminal = Terminal(repo, "-p", "go")
    eventually(lambda: b"Allow?" in terminal.shown)
    os.write(terminal.keyboard, b"n\n")
    terminal.finish()
    assert b"\x1b]" not in terminal.shown
    assert rb"\x1b]0;title\x07[red]\rharmless" in terminal.shown
