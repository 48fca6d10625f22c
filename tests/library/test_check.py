"""``check`` defines done, with no sandbox."""

import json

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import calls, says
from tests.support.scripts import in_turn, write
from tests.support.waiting import eventually

RIGHT = "grep -q right x || { echo NOT$((1))YET; false; }"


def writes(content):
    return Call("write_file", file_path="x", content=content)


def test_the_model_is_sent_back_with_the_output_until_the_check_passes(command, model):
    model.script = in_turn(calls(write("x", "wrong")), says("Done."), calls(write("x", "right")))
    done = command("-p", "go", "--allow", "write_file", "--check", RIGHT, "--output-format", "json")
    assert ["NOT1YET" in request.text for request in model.requests] == [False, False, True, True]
    assert done.returncode == 0
    assert json.loads(done.stdout)["check"] == {"command": RIGHT, "status": "passed", "output": ""}


def test_a_model_that_changes_nothing_is_sent_back_once_and_the_exit_code_is_1(command, model):
    model.script = in_turn()
    done = command("-p", "go", "--check", "echo broken >&2; exit 3", "--output-format", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["stop_reason"], len(model.requests)) == (1, "end_turn", 2)
    assert (report["check"]["status"], report["check"]["output"]) == ("failed", "broken\n")
    assert "broken" in done.stderr


def test_each_session_can_have_its_own_check_and_a_stored_result_keeps_it(repo):
    model = ScriptedModel(lambda request: "Done.")
    with anvil.Runtime(model=model, check="false", store=True, no_bifrost=True) as runtime:
        assert runtime.new_session(repo).run("go").check.status == "failed"
        with runtime.new_session(repo, check="echo mine") as session:
            assert session.run("go").check == anvil.CheckResult("echo mine", "passed", "mine\n")
        assert runtime.load_session(session.id).resume().result().check.output == "mine\n"


def test_the_user_is_told_of_each_check_and_warned_of_the_last_failure(open_session):
    reply = open_session(ScriptedModel(lambda request: "Done."), check="false").prompt("go")
    notices = [(event.level, event.text) for event in reply if isinstance(event, anvil.Notice)]
    running, failed = ("progress", "Running the check: false"), "The check failed: false"
    assert notices == [running, ("info", failed), ("warning", failed)]


def test_a_check_has_a_time_limit(open_session):
    model = ScriptedModel(lambda request: "Done.")
    check = open_session(model, check="sleep 600", check_timeout_secs=0.05).run("go").check
    assert check.status == "failed"
    assert "timed out after 0.05 s" in check.output


def test_long_output_keeps_both_ends(open_session):
    output = open_session(ScriptedModel(["Done."]), check="seq 200000").run("go").check.output
    assert output.startswith("1\n2\n")
    assert output.endswith("199999\n200000\n")
    assert len(output) < 9000


def test_a_cancel_ends_the_check(open_session, repo):
    session = open_session(ScriptedModel(["Done."]), check="trap 'touch ended' TERM; touch began; sleep 600")
    reply = session.prompt("go")
    eventually((repo / "began").exists)
    reply.cancel()
    assert (reply.result().stop_reason, reply.result().check) == ("cancelled", None)
    eventually((repo / "ended").exists)


def test_returns_count_against_the_turn_limit(open_session):
    model = ScriptedModel(["Done.", writes("right"), "Done."])
    result = open_session(model, check=RIGHT, max_turns=2).run("go")
    assert (result.stop_reason, result.check.status) == ("max_turn_requests", "failed")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--check", " "], "must be a command"),
        (["--attempts", "2", "--check", "true"], "needs --sandbox"),
        (["--attempts", "2", "--sandbox"], "--check"),
        (["--attempts", "7", "--sandbox", "--check", "true"], "<= 6"),
    ],
)
def test_bad_usage_is_refused_before_any_request(command, model, flags, named):
    done = command("-p", "go", *flags)
    assert (done.returncode, model.requests) == (2, [])
    assert named in done.stderr
