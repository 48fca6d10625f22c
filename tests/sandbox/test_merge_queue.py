"""Checks in lanes, the merge queue, and attempts."""

import itertools
import json
import threading
from pathlib import Path

import psutil
import pytest

import anvil
from anvil.lanes.checks import Checks
from tests.sandbox.conftest import shell, task, write
from tests.support.model_server import calls, says
from tests.support.scripts import write as scripted_write
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
NOT_BOTH = "if [ -e one -a -e two ]; then echo CLASH$((1)); false; fi"


def touching(*names):
    return {name: [shell(f"touch {name}")] for name in names}


@pytest.mark.parametrize("own", ["../home", "home.log"], ids=["on an overlay", "in a copy"])
def test_a_change_that_fails_as_merged_is_kept_and_later_ones_go_on(project, monkeypatch, own):
    monkeypatch.setenv("ANVIL_HOME", str(project.root / own / "anvil"))
    lanes, second_is_done = touching("one", "two", "three"), threading.Event()
    lanes["two"].append(lambda: second_is_done.set() or "Done.")
    lanes["one"].append(lambda: second_is_done.wait(30) and "Done.")
    check = f"touch dropping; {NOT_BOTH}"
    project.answer = lambda request: "reject" if project.has("two") or project.has("dropping") else "allow"
    results = project.play(list(map(task, lanes)), lanes=lanes, check=check, permission_mode="default")
    assert [text.startswith("Error:") for text in results] == [False, True, False]
    assert "CLASH1" in results[1]
    assert [request.call.locations for request in project.asked] == [
        (str(project.root / name),) for name in ("one", "three")
    ]
    assert not project.has("two")
    project.git("apply", *project.patches(results[1]))
    assert project.has("two")


def test_a_lane_is_sent_back_until_its_check_passes_or_three_times(project):
    lanes = {
        "learns": [shell("touch wrong"), "Done.", shell("rm wrong; touch right")],
        "stuck": [step for number in range(5) for step in (shell(f"echo {number} > wrong"), "Done.")],
    }
    results = project.play(list(map(task, lanes)), lanes=lanes, check="! ls wrong")
    assert [text.startswith("Error:") for text in results] == [False, True]
    assert "The check `! ls wrong` failed:\nwrong" in results[1]
    assert project.patches(results[1])
    assert sum(request.prompt == "stuck" for request in project.model.requests) == 8
    assert (project.has("right"), project.has("wrong")) == (True, False)


def test_what_a_lane_had_only_in_its_sandbox_does_not_count(project):
    project.put("env/old")
    (text,) = project.play(task("w", check="ls env/new"), lanes={"w": [shell("touch env/new needs-it")]})
    assert "It was tried on the workspace" in text
    assert not project.has("needs-it")


def test_an_attempt_whose_work_is_all_ignored_has_not_passed(project):
    project.open([shell("touch made.log"), "Mine."], check="ls made.log", attempts=2)
    assert project.run().check.status == "failed"
    assert "passed only with what does not land" in project.result.text


def test_the_check_sees_a_change_in_a_writable_folder_inside_the_workspace(project):
    inner = project.put("sub/x").parent
    lanes = touching("sub/one", "sub/two")
    project.play(list(map(task, lanes)), lanes=lanes, check=f"cd sub; {NOT_BOTH}", sandbox_write=[str(inner)])
    assert list(map(project.has, lanes)) == [True, False]


def test_a_tasks_own_check_adds_to_the_users(project):
    calls = [task("one", check="true"), task("two", check="ls missing"), task("three", check="ls three")]
    project.play(calls, lanes=touching("one", "two", "three"), check="! ls one")
    assert list(filter(project.has, ("one", "two", "three"))) == ["three"]


def test_a_change_is_checked_again_if_the_workspace_changed_during_the_question(project):
    project.answer = lambda request: project.put("one") and "allow"
    (text,) = project.play(task("two", check=NOT_BOTH), lanes=touching("two"), permission_mode="default")
    assert "CLASH1" in text
    assert not project.has("two")


def test_an_edit_that_the_user_makes_during_the_check_is_merged(project, monkeypatch):
    check, tried = Checks.run, []

    def while_the_user_edits(*arguments):
        tried.append(check(*arguments))
        if len(tried) == 2:  # The first is the lane's own.
            project.put("a.txt", project.text("a.txt").replace("line 0", "mine"))
        return tried[-1]

    monkeypatch.setattr(Checks, "run", while_the_user_edits)
    project.play(task("w", check="cat a.txt"), lanes={"w": [shell("echo theirs >> a.txt")]})
    first, *_, last = project.text("a.txt").splitlines()
    assert (first, last, tried[-1].output) == ("mine", "theirs", project.text("a.txt"))


def test_the_user_hears_of_what_an_attempt_made_that_does_not_land(project, caplog):
    project.open([shell("touch x made.log"), "Mine."], check="true", attempts=2, max_parallel=1)
    assert project.run().text == "Mine."
    assert "What Git ignores does not land: made.log." in caplog.text


def test_two_sessions_cannot_both_land_changes_that_clash(project):
    both_checked = threading.Barrier(2, timeout=30)

    def script(request):
        first = shell(f"touch {request.prompt}") if request.agent else task(request.prompt, check=NOT_BOTH)
        return "Done." if request.turn else first

    def run(session, name):
        session.run(name, on_permission=lambda request: both_checked.wait() * 0 or "allow")

    sessions = [project.open(script, permission_mode="default") for _ in range(2)]
    threads = [threading.Thread(target=run, args=each) for each in zip(sessions, ("one", "two"), strict=True)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert project.has("one") != project.has("two")


@pytest.mark.parametrize("when", ["true", "[ -e one ]"], ids=["in the lane", "in the queue"])
def test_a_cancel_during_a_check_lands_nothing(project, when):
    def script(request):
        if request.turn:
            return "Done."
        if request.agent:
            return shell(f"touch {request.prompt}")
        return [task("one"), task("two", check=f"if {when}; then sleep 603; fi")]

    def checks():
        return [child for child in psutil.Process().children(recursive=True) if _is(child, ["sleep", "603"])]

    reply = project.open(script).prompt("go")
    eventually(checks)
    reply.cancel()
    assert reply.result().stop_reason == "cancelled"
    assert (project.has("two"), checks()) == (False, [])
    assert project.patches(reply.result().lanes[1].error)


def _is(process, argv):
    try:
        return process.cmdline() == argv
    except psutil.Error:
        return False


def numbered_attempts(project, plays, **options):
    """Runs a task whose attempts, in order, do what ``plays`` gives for each of their requests."""
    numbers, started = {}, itertools.count(1)

    def script(request):
        if not request.agent:
            return "Done." if request.turn else task("w", attempts=len(plays), check="grep right x")
        return plays[number_of(request) - 1](request)

    def number_of(request):
        if request.token not in numbers:
            numbers[request.token] = next(started)
        return numbers[request.token]

    project.open(script, **options)
    project.run()
    return project.model.requests[-1].results[0]


def writing(content, first=lambda request: None):
    return lambda request: "Done." if request.turn else [first(request), write("x", content)][1]


def test_the_first_in_order_that_passes_wins_though_a_later_one_finished_first(project):
    fourth_began, fourth_cancelled = threading.Event(), threading.Event()

    def never_ends(request):
        fourth_began.set()
        request.token.wait(30) and fourth_cancelled.set()

    plays = [
        writing("wrong"),
        writing("right, second", lambda request: fourth_cancelled.wait(30)),
        writing("right, third", lambda request: fourth_began.wait(30)),
        writing("right, fourth", never_ends),
    ]
    text = numbered_attempts(project, plays, store=True)
    assert fourth_cancelled.is_set()
    assert project.text("x") == "right, second"
    assert "Attempt 2 of 4 was the first to pass" in text
    assert list(project.home.rglob("*.patch")) == []
    replayed = [
        event for event in project.session.history(lanes=True) if isinstance(event, anvil.LaneStarted)
    ]
    assert [event.description for event in replayed] == [f"w (attempt {n} of 4)" for n in (1, 2, 3, 4)]


def test_within_max_parallel_no_attempt_starts_after_one_has_passed(project):
    numbered_attempts(project, [writing("wrong"), writing("right"), writing("unused")], max_parallel=1)
    assert len({request.token for request in project.model.requests if request.agent}) == 2


def test_if_no_attempt_passes_each_is_kept(project):
    text = numbered_attempts(project, [writing("one"), writing("two")])
    assert text.startswith("Error: None of the 2 attempts passed.")
    assert ["+one" in patch.read_text() for patch in project.patches(text)] == [True, False]
    assert not project.has("x")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (task("w", attempts=7, check="true"), "<= 6"),
        (task("w", attempts=2), "needs a check"),
        (task("w", "readOnly", check="true"), "only for an agent that edits a worktree"),
        (task("w", agent="editor", check="true"), "may not run commands"),
    ],
)
def test_a_task_that_cannot_be_checked_says_why(project, call, named):
    editor = anvil.Agent("editor", "Edits.", "Edit.", tools=["edit"])
    assert named in project.play(call, agents=[editor])[0]


@pytest.mark.parametrize(("answers", "status"), [("wrong right", "passed"), ("wrong wrong", "failed")])
def test_attempts_at_a_whole_prompt(project, command, model, answers, status):
    contents = iter(answers.split())
    model.script = lambda request: (
        says("Mine.") if request.turn else calls(scripted_write("x", next(contents)))
    )
    flags = "--sandbox --attempts 2 --max-parallel 1 --permission-mode acceptEdits --output-format json"
    done = command("-p", "go", "--cwd", project.root, *flags.split(), "--check", "grep right x")
    report = json.loads(done.stdout)
    passed = status == "passed"
    assert (done.returncode, report["stop_reason"], report["check"]["status"]) == (
        not passed,
        "end_turn",
        status,
    )
    assert (report["result"] == "Mine.", project.has("x")) == (passed, passed)
    assert all(request.said_by("user")[0] == "go" for request in model.requests)


def test_attempts_know_the_conversation_and_give_structured_output(project, model):
    model.script = lambda request: says('{"n": 1}')
    with anvil.Runtime(sandbox=True, no_bifrost=True) as runtime:
        session = runtime.new_session(project.root, check="true", attempts=2)
        session.run("first")
        result = session.run("second", response_schema={"type": "object"})
    assert result.structured_output.validated_output == {"n": 1}
    assert model.requests[-1].said_by("user")[0] == "first"
    assert "JSON Schema" in model.requests[-1].said_by("user")[-1]


def test_attempts_that_spend_the_limit_end_the_prompt_as_any_prompt_would(project, model):
    model.script = lambda request: calls(scripted_write("x", str(request.turn)))
    prices = {"openai::test": {"input": 1000, "output": 0}}
    with anvil.Runtime(
        sandbox=True, no_bifrost=True, prices=prices, permission_mode="acceptEdits"
    ) as runtime:
        result = runtime.new_session(project.root, check="true", attempts=2, max_cost_usd=3).run("go")
    assert (result.stop_reason, project.has("x")) == ("max_tokens", False)
    assert "--max-cost-usd" in result.error
    assert project.patches(result.error)


def test_a_winner_that_is_refused_fails_the_prompt_which_can_be_resumed(project):
    project.answer = lambda request: "reject"
    session = project.open(
        [write("x", "right"), "Mine."], check="true", attempts=2, permission_mode="default"
    )
    with pytest.raises(anvil.PromptError, match="kept at"):
        project.run()
    session.permission_mode = "acceptEdits"
    assert (session.resume().result().text, project.text("x")) == ("Mine.", "right")
