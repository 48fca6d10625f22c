"""Commands that outlast their call, and what else a model is told between its requests."""

import json

import pytest

import anvil
from anvil.testing import Call, ScriptedModel

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def start(bench, command, **more):
    return bench.call("run_shell_command", command=command, **more)


def follow(bench, action, **more):
    return bench.call("background_command", **{"id": 1, "action": action, **more})


@pytest.mark.parametrize("form", ["{}", "({}) &"])
def test_output_is_read_once_and_a_wait_gives_the_exit_code(bench, form):
    command = form.format(f"{UNTIL_GO}; echo late; exit 3")
    assert "Background command 1 is running" in start(bench, command, background=form == "{}")
    assert follow(bench, "read") == "[Background command 1 is still running.]"
    bench.put("go")
    failed = bench.error("background_command", id=1, action="wait")
    assert failed == "late\n\n[Background command 1 ended with exit code 3.]"
    assert "late" not in follow(bench, "read")


def test_stop_ends_it_and_an_unknown_id_names_the_known_ones(bench):
    start(bench, "echo $$ > pid; sleep 600", background=True)
    assert "still running after 1 s" in follow(bench, "wait", timeout=1)
    assert follow(bench, "stop") == "[Background command 1 was stopped.]"
    assert "No such process" in bench.error("run_shell_command", command="kill -0 $(cat pid)")
    assert "The ids are 1." in bench.error("background_command", id=2, action="read")


def test_long_output_is_cut_and_kept_within_one_result(bench):
    start(bench, f"{UNTIL_GO}; seq 100000", background=True)
    bench.put("go")
    assert "is cut" in (text := follow(bench, "wait"))
    assert "\n100000\n" in text


def test_a_job_does_not_change_the_verdict_on_the_command_that_started_it(bench):
    assert "done" in start(bench, "sleep 600 & echo done; kill $!")
    assert "exit code 4" in bench.error("run_shell_command", command="sleep 600 & exit 4")
    timed_out = bench.error("run_shell_command", command="sleep 600 & sleep 600", timeout=1)
    assert "timed out" in timed_out
    assert "background_command" in timed_out
    assert start(bench, "sleep 0.01 & wait; echo 'a & b'") == "a & b\n"


def test_the_model_and_the_user_hear_once_of_an_end_and_of_a_new_mode(tmp_path, home, monkeypatch):
    sent, simplified = [], anvil.testing._simplified
    monkeypatch.setattr(
        anvil.testing, "_simplified", lambda *given: sent.append(given[1]) or simplified(*given)
    )

    def script(request):
        if request.turn == 0:
            return Call("run_shell_command", command=f"{UNTIL_GO}; echo $((6*7))x; exit 3", background=True)
        if request.turn == 1:
            assert list(session.background_commands) == [1]
            session.permission_mode = "readOnly"
            (tmp_path / "go").touch()
            assert session._resources.commands.get(1).has_ended.wait(20)
        return Call("list_directory", path=".") if request.turn < 3 else "Done."

    model = ScriptedModel(script)
    with anvil.Runtime(model=model, no_bifrost=True, permission_mode="bypassPermissions") as runtime:
        session = runtime.new_session(tmp_path)
        notices = [event.text for event in session.prompt("go") if isinstance(event, anvil.Notice)]
        assert not session.background_commands
    first, last = model.requests[0], model.requests[-1]
    assert first.system == last.system
    assert "Permission mode: bypassPermissions" in first.system
    told = "\n".join(part.text for entry in sent[-1].entries for part in getattr(entry, "parts", ()))
    for text in ("ended with exit code 3", "42x", "Permission mode: readOnly"):
        assert told.count(text) == 1
    assert sum("Background command 1 ended" in text for text in notices) == 1


@pytest.mark.parametrize(
    ("line", "printed"),
    [('\ufeffexport MINE="$HOME/a b"\r\nunset GONE\r\n', "/a b:\n"), ("export MINE=1\nif\n", ":here\n")],
)
def test_a_hook_sets_the_variables_of_commands_unless_its_file_is_broken(
    tmp_path, home, monkeypatch, line, printed
):
    monkeypatch.setenv("GONE", "here")
    (tmp_path / "lines").write_bytes(line.encode())
    hook = {"type": "command", "command": 'cat lines >> "$CLAUDE_ENV_FILE"'}
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(
        json.dumps({"hooks": {"SessionStart": [{"hooks": [hook]}]}})
    )
    model = ScriptedModel([Call("run_shell_command", command='echo "${MINE#$HOME}:$GONE"'), "Done."])
    with anvil.Runtime(model=model, no_bifrost=True, trust=True, allow=["Bash"]) as runtime:
        notices = [e.text for e in runtime.new_session(tmp_path).prompt("go") if isinstance(e, anvil.Notice)]
    assert list(model.requests[-1].results) == [printed]
    assert any("CLAUDE_ENV_FILE" in text for text in notices) == ("here" in printed)
