"""``anvil chat`` on a real pseudo-terminal: prompts, calls, questions and steering."""

import json
import threading
import time

from tests.support.model_server import HOLD, Refusal, calls, delta, says
from tests.support.scripts import in_turn, lane_of, read, shell, task, write
from tests.support.waiting import PATIENCE, eventually

BYPASS = ("--permission-mode", "bypassPermissions")


def after(event, reply):
    return [lambda: event.wait(PATIENCE), *reply]


def test_it_opens_by_naming_the_model_mode_and_directory_and_keeps_no_empty_session(chat, repo, command):
    screen = chat(columns=250)
    assert screen.rows[0] == f"Anvil openai::test · default mode · {repo}"
    screen.type("\x04")
    assert screen.finish() == 0
    assert b"\x1b[?1049h" not in screen.raw
    assert json.loads(command("sessions", "--json").stdout) == {"sessions": []}


def test_it_shows_markdown_as_it_streams_and_the_plan_diffs_context_and_cost(chat, model, repo, configure):
    configure("context_window: 10000\nprices: {'openai::test': {input: 10, output: 0}}")
    (repo / "a").write_text("old line\n")
    seen = threading.Event()
    plan = ("update_plan", {"plan": [{"step": "Mend it", "status": "in_progress"}]})
    answer = [delta(content="It is **mended** now.\nSo fa"), *after(seen, says("r."))]
    model.script = in_turn(calls(plan, write("a", "new line\n")), answer)
    screen = chat(*BYPASS)
    screen.type("go\r")
    screen.expect("It is mended now.\nSo fa")
    seen.set()
    screen.expect("context 1,005 (10%) · $0.0200")
    screen.expect("So far.")
    assert "[>] Mend it" in screen.rows
    assert screen.look_of("mended").bold
    assert (screen.look_of("-old line").fg, screen.look_of("+new line").fg) == ("red", "green")


def test_lanes_and_running_commands_are_live_and_the_models_tools_are_as_without_the_chat(
    chat, model, repo, command
):
    seen = threading.Event()
    (repo / "notes").write_text("x")
    waits = shell("echo EARLY$((1+1)); while [ ! -e go ]; do sleep 0.05; done")
    model.script = in_turn(
        calls(waits, task(0), task(1)),
        lanes=lambda name, request: after(seen, says("LANE TEXT")) if request.turn else calls(read("notes")),
    )
    screen = chat(*BYPASS)
    screen.type("go\r")
    screen.expect("EARLY2")
    screen.expect("queued general-purpose: job 1")
    (repo / "go").touch()
    screen.expect("job 0 #1 · calls: 1")
    screen.expect("job 1 #2 · calls: 1")
    seen.set()
    screen.expect("\ndone\n")
    assert screen.text.count("job 0") == screen.text.count("EARLY2") == 1
    assert "LANE TEXT" not in screen.text
    command("-p", "go", *BYPASS)
    first, *_, last = (request for request in model.requests if lane_of(request) is None)
    assert first.tools == last.tools


def test_questions_are_answered_as_with_a_prompt_and_a_rejection_carries_its_reason(chat, model, repo):
    model.script = in_turn(calls(write("first", "the new line\n"), shell("touch second")))
    screen = chat()
    screen.type("go\r")
    screen.expect("Allow?")
    assert "1 +the new line" in screen.rows
    screen.type("what\r")
    screen.expect("That is no answer")
    screen.type("\x15y\r")
    screen.expect("Run: touch second")
    screen.expect("Allow?")
    screen.type("n use make\r")
    screen.expect("\ndone\n")
    assert (repo / "first").exists()
    assert not (repo / "second").exists()
    assert model.requests[1].results[1].endswith("use make")


def test_the_keys_of_a_message_never_answer_a_question_that_appears_meanwhile(chat, model, repo):
    typing = threading.Event()
    model.script = in_turn(after(typing, calls(shell("touch x"))))
    screen = chat()
    screen.type("go\rand then sa")
    screen.expect("> and then sa")
    typing.set()
    screen.expect("A question waits")
    time.sleep(0.8)  # Longer than any pause that lets a question take the keyboard.
    screen.type("y\ry\r")
    screen.expect("Allow?")
    assert not (repo / "x").exists()
    screen.type("n\r")
    screen.expect("\ndone\n")
    assert not (repo / "x").exists()
    assert model.requests[1].said_by("user") == ["go", "and then say", "y"]


def test_text_typed_during_a_prompt_steers_it_and_a_command_waits(chat, model):
    steered = threading.Event()
    model.script = in_turn(after(steered, says("first")), says("second"))
    screen = chat()
    screen.type("go\r/undo\r")
    screen.expect("A command must wait")
    eventually(lambda: model.requests)
    screen.type("\x15also this\r")
    screen.expect("↳ also this")
    steered.set()
    screen.expect("first\n\n> also this\n\nsecond")
    assert model.requests[1].said_by("user") == ["go", "also this"]


def test_ctrl_c_cancels_a_reply_or_a_question_and_keeps_the_conversation(chat, model, repo):
    replies = iter([[delta(content="Half"), HOLD], calls(shell("touch x")), says("STILL HERE")])
    model.script = lambda request: next(replies)
    screen = chat()
    screen.type("one\r")
    screen.expect("Half")
    screen.type("\x03two\r")
    assert model.requests[0].hung_up.wait(PATIENCE)
    screen.expect("Allow?")
    screen.type("\x03")
    screen.expect_gone("Allow?")
    screen.type("three\r")
    screen.expect("STILL HERE")
    assert model.requests[-1].said_by("user") == ["one", "two", "three"]
    assert not (repo / "x").exists()


def test_a_failed_prompt_is_explained_and_the_chat_goes_on(chat, model):
    model.script = lambda request: Refusal(400, "NO SUCH MODEL")
    screen = chat()
    screen.type("go\r")
    screen.expect("NO SUCH MODEL")
    model.script = in_turn()
    screen.type("/mode wrong\r")
    screen.expect("acceptEdits")
    screen.type("\x15/mode readOnly\r/model openai::other\ragain\r")
    screen.expect("\ndone\n")
    assert "readOnly · openai::other" in screen.text
    assert model.requests[-1].body["model"] == "other"
    screen.type("/help\r")
    screen.expect("/undo")
    screen.type("/exit\r")
    assert screen.finish() == 0


def test_a_continued_chat_shows_what_was_said_recalls_it_and_can_undo_it(chat, model, repo, command):
    model.script = in_turn(calls(write("made", "content\n")), says("FIRST ANSWER"))
    command("-p", "the first prompt", *BYPASS)
    screen = chat("--continue")
    screen.expect("> the first prompt\n\n✓")
    screen.expect("FIRST ANSWER")
    eventually(lambda: screen.type("\x1b[A") or screen.text.count("> the first prompt") == 2)
    screen.type("\x03/diff\r")
    screen.expect("+++ b/made")
    screen.expect_gone("Working")
    screen.type("/undo\r")
    screen.expect("Undid the prompt")
    assert not (repo / "made").exists()
    screen.type("\x04")
    assert screen.finish() == 0
    assert "anvil chat --resume" in screen.text
