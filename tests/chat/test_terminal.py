"""``anvil chat`` on a real pseudo-terminal: the input, odd terminals, hostile text and every way out."""

import os
import queue
import re
import shutil
import signal
import subprocess

import pytest

from tests.support.editor import ANVIL
from tests.support.model_server import HOLD, calls, delta, ending, says
from tests.support.screen import Screen
from tests.support.scripts import in_turn, shell, task, write
from tests.support.waiting import PATIENCE, eventually

HOSTILE = "\x1b]0;OWNED\x07\x1b[2J\x1b[5;5H\x9b2J\x1b]8;;http://x\x1b\\[red]\u202e"
NUMBERED = [f"line {number:03} of the answer" for number in range(200)]


def test_a_message_can_have_several_lines_and_a_paste_is_not_sent_by_itself(chat, model):
    screen = chat()
    screen.type("one\x1b\rtwo\nthree\\\r")
    screen.paste("four\rfive\r")
    screen.type("six\r")
    screen.expect("\ndone\n")
    assert [request.said_by("user") for request in model.requests] == [["one\ntwo\nthree\nfour\nfive\nsix"]]


def test_a_huge_paste_arrives_whole_and_does_not_fill_the_screen(chat, model, configure):
    configure("context_window: 10000000")
    pasted = "".join(f"é row {number}\n" for number in range(300_000))
    screen = chat()
    screen.type("read ")
    screen.paste(pasted)
    screen.type("please\r")
    screen.expect("\ndone\n")
    assert "> read [paste 1: 300,000 lines]please" in screen.rows
    assert model.requests[0].said_by("user") == [f"read {pasted}please"]


def test_so_does_one_that_the_terminal_does_not_mark(chat, model):
    screen = chat()
    screen.type("word " * 20_000 + "end\r")
    screen.expect("\ndone\n")
    assert "[paste 1:" in screen.text
    assert model.requests[0].said_by("user") == ["word " * 20_000 + "end"]


def test_ctrl_r_finds_an_earlier_prompt(chat, model):
    model.script = in_turn(says("one"), says("two"))
    screen = chat()
    screen.type("first thing\r")
    screen.expect("\none\n")
    screen.type("\x12fir")
    screen.expect("> first thing\nsearch: fir")
    screen.type("\r\r")
    screen.expect("\ntwo\n")
    assert model.requests[1].said_by("user") == ["first thing"] * 2


def test_commands_and_files_are_completed_and_a_named_file_is_attached(chat, model, repo):
    (repo / "source").mkdir()
    (repo / "source/two words.py").write_text("THE CONTENT")
    (repo.parent / "outside").write_text("NOT THIS")
    screen = chat()
    screen.type("/und")
    screen.expect("Take back the last prompt")
    screen.type("\t")
    screen.expect("> /undo")
    screen.type("\x03not @../outside but @source/tw")
    screen.expect("two words.py")
    screen.type("\t")
    screen.expect("@source/two\\ words.py")
    screen.type(".\r")
    screen.expect("\ndone\n")
    assert "THE CONTENT" in model.requests[0].text
    assert "NOT THIS" not in model.requests[0].text


def numbered_lines(model):
    """The model waits for a word from the test before each twenty lines, in the middle of a line."""
    go, parts = queue.SimpleQueue(), []
    for number, line in enumerate(NUMBERED):
        wait = [lambda: go.get(timeout=PATIENCE)] if number % 20 == 0 else []
        parts += [delta(content=line[:8]), *wait, delta(content=f"{line[8:]}\n")]
    model.script = in_turn([*parts, *ending()])
    return go


def test_resizes_and_a_growing_input_neither_double_nor_lose_a_streamed_line(chat, model):
    go = numbered_lines(model)
    screen = chat(rows=15)
    screen.type("go\r")
    for batch in range(10):
        screen.expect(NUMBERED[batch * 20][:8])
        go.put(None)
        screen.resize(columns=(40, 120, 30)[batch % 3])
        screen.type(f"typed {batch} {'word ' * 10}\n")
    screen.expect(NUMBERED[-1])
    screen.expect_gone("Working")
    assert [row for row in screen.rows if "line" in row] == NUMBERED
    assert screen.text.count("typed") <= 4


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_nor_does_a_terminal_that_wraps_its_rows_anew(model, repo, tmp_path_factory):
    go, socket = numbered_lines(model), tmp_path_factory.mktemp("tmux") / "s"

    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", socket, *arguments]
        return subprocess.run(command, cwd=repo, check=True, capture_output=True, text=True).stdout

    def shown():
        return tmux("capture-pane", "-p", "-J", "-S", "-")

    tmux("new-session", "-d", "-x", "100", "-y", "20", *ANVIL, "chat")
    try:
        eventually(lambda: "\n>" in shown())
        tmux("send-keys", "go", "Enter")
        for batch in range(10):
            eventually(lambda batch=batch: NUMBERED[batch * 20][:8] in shown())
            go.put(None)
            columns, rows = ((30, 12), (120, 30), (45, 20))[batch % 3]
            tmux("resize-window", "-x", str(columns), "-y", str(rows))
        eventually(lambda: NUMBERED[-1] in (text := shown()) and "Working" not in text)
        assert re.findall(r"line \d+[a-z ]*[a-z]?", re.sub(" +\n", "\n", shown())) == NUMBERED
    finally:
        tmux("kill-server")


@pytest.mark.parametrize(("rows", "columns"), [(24, 20), (3, 8)])
def test_a_narrow_terminal_loses_no_word(chat, model, repo, rows, columns):
    words = " ".join(f"w{number}" for number in range(60))
    model.script = in_turn(calls(write("a")), says(f"- {words}\n\n| a | b |\n|-|-|\n| c | d |\nEND"))
    screen = chat(rows=rows, columns=columns)
    screen.type("go\r")
    eventually(lambda: "Allow?" in screen.text.replace("\n", ""))
    screen.type("y\r")
    screen.expect("END")
    screen.type("\x04")
    assert screen.finish() == 0
    assert re.findall(r"\bw\d+", screen.text)[-60:] == words.split()
    assert (repo / "a").exists()


def test_no_text_can_act_on_the_terminal_and_no_color_means_none(chat, model, repo):
    (repo / "hostile").write_text(HOSTILE)
    plan = ("update_plan", {"plan": [{"step": HOSTILE, "status": "in_progress"}]})
    step = calls(
        plan, write(HOSTILE.replace("/", ""), HOSTILE), shell(f"cat hostile # {HOSTILE}"), task(HOSTILE)
    )
    text = f"{HOSTILE}\n# {HOSTILE}\n| {HOSTILE} |\n```python\n{HOSTILE}\n```\n[a]({HOSTILE}) &#27;[2J END"
    model.script = in_turn([delta(reasoning_content=HOSTILE), *step], says(*text))
    screen = chat("--permission-mode", "acceptEdits", NO_COLOR="1")
    screen.type("go\r")
    screen.expect("Allow?")
    screen.type("y\r")
    screen.expect("END")
    screen.type("\x04")
    assert screen.finish() == 0
    assert r"\x1b]0;OWNED\x07\x1b[2J" in screen.text
    assert "[red]" in screen.text
    for acting in ("\x1b]", "\x1b[2J", "\x1b[5;5H", "\x9b", "\u202e"):
        assert acting.encode() not in screen.raw
    assert screen.raw.count(b"\x07") == 1  # The bell of the one question.
    assert not re.search(rb"\x1b\[(\d+;)*(3|4|9|10)\d(;\d+)*m", screen.raw)


@pytest.mark.parametrize("way", ["\x04", signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_every_way_out_of_a_running_prompt_restores_the_terminal_and_keeps_the_text(
    chat, model, command, way
):
    model.script = in_turn([delta(content="Half of it"), HOLD])
    screen = chat()
    screen.type("go\r")
    screen.expect("Half of it")
    screen.type(way) if way == "\x04" else screen.process.send_signal(way)
    assert screen.finish() == (0 if way == "\x04" else 128 + way)
    assert screen.text.count("Half of it") == 1
    assert "Half of it" in command("show", re.search(r"--resume (\S+)", screen.text)[1]).stdout


def test_with_no_terminal_it_says_what_to_use(command):
    done = command("chat")
    assert (done.returncode, done.stdout) == (2, "")
    assert "anvil -p" in done.stderr


def test_bare_anvil_on_a_terminal_points_to_it(model, repo):
    screen = Screen(repo, columns=200)
    screen.expect("anvil chat")
    screen.type("\x04")
    assert screen.finish() == 0
