"""The chat's keys and own commands: Esc, modes and plans, ``!``, and moving between sessions."""

import json

import pytest

from tests.support.model_server import HOLD, calls, delta, says
from tests.support.screen import Screen
from tests.support.scripts import in_turn, shell, write
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


def echoes(request):
    return says(f"answer to {request.said_by('user')[-1].split()[0]}.")


def test_escape_cancels_a_prompt_or_a_command_and_the_commands_output_goes_with_the_next_prompt(chat, model):
    model.script = lambda request: echoes(request) if model.requests[1:] else [delta(content="Half"), HOLD]
    screen = chat("opening")
    screen.expect("Half")
    screen.type("\x1b")
    assert model.requests[0].hung_up.wait(PATIENCE)
    screen.expect("cancelled")
    screen.type("!sleep 100\r")
    screen.expect("s ! sleep 100")
    screen.type("\x1b")
    screen.expect("[It was cancelled.]")
    screen.type("!echo OUT$((1+1)) $OPENAI_API_KEY; exit 3\r")
    screen.expect("[Exit code 3]")
    screen.type("do\r")
    screen.expect("answer to do.")
    screen.type("more\r")
    screen.expect("answer to more.")
    assert ["OUT2\n[Exit code 3]" in r.said_by("user")[-1] for r in model.requests] == [False, True, False]


def test_shift_tab_reaches_plan_mode_and_a_question_rings_and_shows_its_command_once(chat, model, repo):
    plan = calls(("propose_plan", {"plan": "1. Write **it**"}))
    model.script = in_turn(plan, calls(write("a")), calls(shell("touch marker")))
    screen = chat("--permission-mode", "bypassPermissions", columns=44)
    for mode in "default", "acceptEdits", "plan":
        screen.type("\x1b[Z")
        screen.expect(f"$0.00 · {mode}")
    screen.type("go\r")
    screen.expect("Allow?")
    assert "1. Write it" in screen.rows
    screen.type("y\r")
    screen.expect("[e]")
    assert (repo / "a").exists()
    assert (screen.text.count("touch marker"), screen.raw.count(b"\x07")) == (1, 2)
    screen.expect("acceptEdits\nopenai::test")


def test_fork_clear_and_resume_move_between_sessions(chat, model, repo, command):
    model.script = echoes
    screen = chat("first")
    for line, shown in [
        ("", "answer to first.\n\n>"),
        ("/fork", "a copy"),
        ("forked", "answer to forked."),
        ("/clear", "a new session"),
        ("/resume", "2. first"),
        ("2", "Resumed: first"),
        ("back", "answer to back."),
    ]:
        eventually(lambda: "Esc cancels" not in screen.text)
        screen.type(f"{line}\r" if line else "")
        screen.expect(shown)
    screen.type("\x04")
    assert screen.finish() == 0
    assert [each.said_by("user") for each in model.requests[1:]] == [["first", "forked"], ["first", "back"]]
    assert len(json.loads(command("sessions", "--json").stdout)["sessions"]) == 2


def test_a_bare_resume_offers_a_list_and_holds_the_opening_prompt(model, repo, command):
    model.script = echoes
    command("-p", "earlier")
    screen = Screen(repo, "chat", "later", "--resume")
    try:
        screen.expect("1. earlier")
        screen.type("\r")
        screen.expect("answer to later.")
        screen.type("/model tes")
        screen.expect("\n openai::test")
    finally:
        screen.close()
    assert model.requests[-1].said_by("user") == ["earlier", "later"]
    assert "needs an ID" in command("-p", "go", "--resume").stderr
