import json
import os
import shlex
import sys

import psutil
import pytest

import anvil
from anvil.sessions.prompt_preparer import SessionPromptPreparer
from anvil.testing import Call
from tests.support.waiting import eventually
from tests.team.conftest import hook, read, shell, task, write

LOG = "cat >> log"


def answers(**reply):
    return f"echo {shlex.quote(json.dumps(reply))}"


def decides(decision, **more):
    return answers(hookSpecificOutput={"hookEventName": "PreToolUse", "permissionDecision": decision, **more})


def logged(team):
    return [json.loads(line) for line in (team.repo / "log").read_text().splitlines()]


def test_every_event_fires_in_order_with_claudes_input(team):
    events = [
        "SessionStart",
        "UserPromptSubmit",
        "PreToolUse",
        "PostToolUse",
        "Stop",
        "SubagentStop",
        "SessionEnd",
    ]
    team.settings(hooks={name: groups for event in events for name, groups in hook(event, LOG).items()})
    team.play(task(mode="inherit"), lane=[write("a", "A"), "wrote"], trust=True)
    team.session.close()
    start, prompt, agent, before, after, lane_stop, _, stop, end = seen = logged(team)
    assert [events.index(each["hook_event_name"]) for each in seen] == [0, 1, 2, 2, 3, 5, 3, 4, 6]
    assert {(each["session_id"], each["cwd"]) for each in seen} == {(team.session.id, str(team.repo))}
    assert (start["source"], prompt["prompt"], agent["tool_name"], end["reason"]) == (
        "startup",
        "go",
        "Agent",
        "other",
    )
    assert before["tool_input"] == {"file_path": str(team.repo / "a"), "content": "A"}
    assert (before["agent_type"], after["tool_response"]["success"]) == ("general-purpose", True)
    assert (lane_stop["last_assistant_message"], stop["stop_hook_active"]) == ("wrote", False)


@pytest.mark.parametrize("store", [False, True])
def test_a_hook_reads_the_conversation_in_claudes_shape(team, store):
    copy = "import json, shutil, sys; shutil.copy(json.load(sys.stdin)['transcript_path'], 'copy')"
    team.settings(hooks=hook("Stop", f"tee log | {shlex.join([sys.executable, '-c', copy])}"))
    team.play(write("a", "A"), trust=True, store=store)
    if store:
        team.session.close()
        team.session = team.runtime(model=team.model, trust=True, store=True).load_session(team.session.id)
    team.prompt("again")
    lines = [json.loads(line) for line in (team.repo / "copy").read_text().splitlines()]
    assert [line["type"] for line in lines] == ["user", "assistant"] * 4
    first, (call,), (result,), _, second, *_, (answer,) = (line["message"]["content"] for line in lines)
    assert (first, second, answer) == ("go", "again", {"type": "text", "text": "done"})
    assert (call["name"], call["input"]["file_path"]) == ("Write", str(team.repo / "a"))
    assert result["tool_use_id"] == call["id"]
    team.session.close()
    assert not os.path.exists(logged(team)[0]["transcript_path"])


@pytest.mark.parametrize(
    "command",
    [
        "echo WHY >&2; exit 2",
        decides("deny", permissionDecisionReason="WHY"),
        answers(decision="block", reason="WHY"),
    ],
)
def test_a_hook_blocks_a_call_and_the_model_reads_why(team, command):
    team.settings(hooks=hook("PreToolUse", command, "Edit|Write"))
    results = team.play(write("a"), shell("touch b"), trust=True)
    assert ("WHY" in results[0], team.has("a", "b"), len(team.result.denied)) == (True, ["b"], 1)


def test_a_hooks_allow_spares_a_question_but_beats_no_rule_and_no_protection(team):
    team.settings(
        hooks=hook("PreToolUse", decides("allow")), permissions={"deny": ["Edit(b)"], "ask": ["Edit(c)"]}
    )
    team.play(*map(write, ("a", "b", "c", ".envrc")), mode="default", trust=True)
    assert (team.has("a", "b", "c", ".envrc"), team.asked) == (["a"], ["Write c", "Write .envrc"])


def test_a_rewritten_call_is_what_is_judged_and_shown_and_keeps_its_folder(team):
    team.put("sub/x", "")
    team.settings(hooks=hook("PreToolUse", decides("ask", updatedInput={"command": "touch new"})))
    team.play(shell("touch old", directory="sub"), trust=True, deny=["Bash(touch new)"], answer="allow")
    assert (team.asked, team.has("sub/new")) == ([], [])
    team.play(shell("touch old", directory="sub"), trust=True, answer="allow")
    assert (team.asked, team.has("sub/old", "sub/new")) == (["touch new (in sub)"], ["sub/new"])


def test_a_hook_sees_every_edit_of_a_list(team):
    team.put("a", "1 2")
    team.settings(hooks=hook("PreToolUse", LOG, "MultiEdit"))
    edits = [{"old_string": "1", "new_string": "one"}, {"old_string": "2", "new_string": "two"}]
    team.play(Call("edit", file_path="a", edits=edits), trust=True)
    assert [(each["tool_name"], each["tool_input"]["new_string"]) for each in logged(team)] == [
        ("Edit", "one\ntwo")
    ]


def test_matchers_and_conditions_choose_the_calls(team):
    groups = [
        *hook("PreToolUse", "echo regex >> log", "^Wr.*")["PreToolUse"],
        *hook("PreToolUse", "echo partial >> log", "Writ")["PreToolUse"],
        *hook("PreToolUse", "echo git >> log", **{"if": "Bash(git *)"})["PreToolUse"],
    ]
    team.settings(hooks={"PreToolUse": groups})
    team.settings(".claude/settings.local.json", hooks={"PreToolUse": groups})
    team.play(write("a"), shell("true"), shell("true && git status"), trust=True)
    assert (team.repo / "log").read_text().split() == ["regex", "git"]


def test_a_hook_runs_where_its_scripts_are_whatever_the_commands_folder(team):
    team.put("sub/x", "")
    team.put("hooks/check.sh", LOG)
    team.settings(hooks=hook("PreToolUse", "sh hooks/check.sh"))
    team.play(shell("true", directory="sub"), trust=True)
    team.play(shell("true"), trust=True, cwd="sub")
    assert [each["cwd"] for each in logged(team)] == [str(team.repo / "sub")] * 2


def test_a_read_sees_what_the_hook_of_a_write_did_and_the_model_what_it_said(team):
    team.settings(hooks=hook("PostToolUse", "echo FORMATTED >> a; echo LINT >&2; exit 2", "Write"))
    written, seen = team.play(read("a"), write("a"), trust=True)
    assert ("LINT" in written, "FORMATTED" in seen) == (True, True)


def test_context_reaches_the_model_and_a_blocked_prompt_does_not(team):
    guard = "grep -q secret && { echo NO SECRETS >&2; exit 2; }; echo EACH"
    team.settings(hooks=hook("SessionStart", "echo ONCE") | hook("UserPromptSubmit", guard))
    team.open(trust=True)
    blocked = team.prompt("a secret")
    assert (blocked.stop_reason, "NO SECRETS" in blocked.error, team.model.requests) == ("refusal", True, [])
    team.prompt()
    team.prompt()
    assert [("ONCE" in each.prompt, "EACH" in each.prompt) for each in team.model.requests] == [
        (True, True),
        (False, True),
    ]


def test_a_prompt_that_is_cancelled_before_its_hook_answers_never_reaches_the_model(team):
    guard = "grep -q secret || exit 0; test -e waiting && exit 2; touch waiting; exec sleep 600"
    session = team.open(trust=True, store=True)
    team.settings(hooks=hook("UserPromptSubmit", guard))
    reply = session.prompt("a secret")
    eventually((team.repo / "waiting").exists)
    reply.cancel()
    assert reply.result().stop_reason == "cancelled"
    assert session.resume().result().stop_reason == "refusal"
    assert team.prompt().stop_reason == "end_turn"
    assert "a secret" not in repr([*session.history(), *team.model.requests])


def test_neither_does_one_that_is_cancelled_before_the_hooks_are_read(team, monkeypatch):
    team.settings(hooks=hook("UserPromptSubmit", "exit 2"))
    session = team.open(trust=True, store=True)

    def prepare(preparer, prompt, state, token):
        eventually(lambda: token.cancelled)
        token.raise_if_cancelled()

    monkeypatch.setattr(SessionPromptPreparer, "prepare", prepare)
    reply = session.prompt("a secret")
    reply.cancel()
    assert (reply.result().stop_reason, list(session.history())) == ("cancelled", [])


def test_a_stop_hook_sends_the_model_back_eight_times_at_most(team):
    team.settings(hooks=hook("Stop", f"{LOG}; echo MORE >&2; exit 2"))
    team.open(trust=True)
    assert (team.prompt().stop_reason, len(team.model.requests), "MORE" in team.notices) == (
        "end_turn",
        9,
        True,
    )
    assert [each["stop_hook_active"] for each in logged(team)] == [False, *[True] * 8]


def test_a_hook_can_end_the_prompt(team):
    team.settings(hooks=hook("PostToolUse", answers(**{"continue": False, "stopReason": "ENOUGH"})))
    team.play(write("a"), write("b"), trust=True)
    assert (team.has("a", "b"), len(team.model.requests), "ENOUGH" in team.notices) == (["a"], 1, True)
    with pytest.raises(anvil.PromptError, match="ENOUGH"):  # Its check has not run.
        team.play(write("a"), trust=True, check="true")


@pytest.mark.parametrize(
    ("command", "more", "told"),
    [
        ("no-such-program", {}, "exit code 127"),
        ("sleep 600", {"timeout": 0.2}, "stopped after 0.2 s"),
        ("yes", {}, "more than 16 MiB"),
        ("echo '{ not JSON'", {}, "does not parse"),
        ("no-such-program", {"args": []}, "could not start"),
    ],
)
def test_a_failing_hook_is_reported_and_blocks_only_if_it_says_so(team, command, more, told):
    team.settings(hooks=hook("PreToolUse", command, **more, onFailure="block"))
    team.play(write("a"), trust=True)
    assert team.has("a") == []
    team.settings(hooks=hook("PreToolUse", command, **more))
    team.play(write("a"), trust=True)
    gave_no_verdict = command.startswith(("no-such-program", "sleep"))
    assert (bool(team.asked), bool(team.has("a")), told in team.notices) == (
        gave_no_verdict,
        not gave_no_verdict,
        True,
    )


@pytest.mark.parametrize("event", ["SessionStart", "PreToolUse", "PostToolUse", "Stop"])
def test_a_cancel_ends_a_hook(team, event):
    team.settings(hooks=hook(event, "echo $$ > p; mv p pid; exec sleep 600"))
    reply = team.open(write("a"), trust=True).prompt("go")
    eventually((team.repo / "pid").exists)
    reply.cancel()
    finished = [each for each in reply if isinstance(each, anvil.CallFinished)]
    assert reply.result().stop_reason == "cancelled"
    assert [not each.failed for each in finished] == [bool(team.has("a"))] * len(finished)
    eventually(lambda: not psutil.pid_exists(int((team.repo / "pid").read_text())))
