"""A call with one clear meaning runs as meant, and the gate and the card see what runs."""

import json

import pytest

import anvil
from anvil.testing import Call, ScriptedModel

CHANGE = {"old_string": "one", "new_string": "1"}
SHELL = "run_shell_command"


@pytest.fixture
def play(open_session, repo):
    def run(name, arguments, **options):
        (repo / "a").write_text("one\n")
        model, events = ScriptedModel([Call(name, **arguments), "Done."]), []
        session = open_session(model, permission_mode="default", store=True, **options)
        for event in session.prompt("Go."):
            events.append(event)
            if isinstance(event, anvil.PermissionRequested):
                session.answer(event.request_id, "allow")
        shown = [getattr(event, "call", event) for event in (*events, *session.history())]
        cards = {
            (c.tool, json.dumps(c.arguments, sort_keys=True))
            for c in shown
            if isinstance(c, anvil.CallQueued)
        }
        ((tool, arguments),) = cards
        return tool, json.loads(arguments), model.requests[-1].results[0]

    return run


@pytest.mark.parametrize(
    ("name", "given", "tool", "meant"),
    [
        ("functions.read_file", {"filePath": "a"}, "read_file", {"file_path": "a"}),
        (
            "Read",
            {"path": "a", "start_line": 1, "endLine": 3},
            "read_file",
            {"file_path": "a", "offset": 0, "limit": 3},
        ),
        (
            "MultiEdit",
            {"path": "a", "edits": '[{"oldText": "one", "new_str": "1"}]'},
            "edit",
            {"file_path": "a", "edits": [CHANGE]},
        ),
        (
            "Write",
            {"path": "b.json", "contents": "[1]"},
            "write_file",
            {"file_path": "b.json", "content": "[1]"},
        ),
        (
            "bash",
            {"cmd": "ls", "directory": "", "workdir": ".git"},
            SHELL,
            {"command": "ls", "directory": ".git"},
        ),
        ("shell", {"command": ["bash", "-lc", "ls | wc"]}, SHELL, {"command": "ls | wc"}),
        (SHELL, {"command": ["echo", "a b", "$HOME"]}, SHELL, {"command": "echo 'a b' '$HOME'"}),
        (SHELL, {"command": '["ls", "-a"]'}, SHELL, {"command": "ls -a"}),
        (SHELL, {"command": "[ -f a ]"}, SHELL, {"command": "[ -f a ]"}),
        (SHELL, {"command": '[ "$(cat a)" ]'}, SHELL, {"command": '[ "$(cat a)" ]'}),
        (SHELL, {"command": '[ "ls", "-a" ]'}, SHELL, {"command": "ls -a"}),
        (
            "Grep",
            {"pattern": "ONE", "-i": True, "-n": True, "-C": 2, "output_mode": "content"},
            "grep_search",
            {"pattern": "ONE", "ignore_case": True, "context": 2, "files_only": False},
        ),
        (
            "TodoWrite",
            {"todos": '[{"content": "Look", "status": "pending"}]'},
            "update_plan",
            {"plan": [{"step": "Look", "status": "pending"}]},
        ),
    ],
)
def test_the_card_the_question_and_the_stored_session_show_the_mended_call(play, name, given, tool, meant):
    shown_tool, shown, result = play(name, given)
    assert (shown_tool, shown) == (tool, meant)
    assert "Error" not in result
    assert "Ignored" not in result


@pytest.mark.parametrize(
    "given",
    [
        {"command": ["rm", "a", "&&", "echo"]},
        {"command": ["cd .git", "rm a"]},
        {"command": "rm a", "cwd": ".", "workdir": ".git"},
    ],
)
def test_a_call_with_two_meanings_is_not_run(play, repo, given):
    assert play(SHELL, given)[2].startswith("Error:")
    assert (repo / "a").exists()


@pytest.mark.parametrize(
    ("name", "given"),
    [
        (SHELL, {"command": "rm a", "directory": ".", "workdir": ".git"}),
        ("write_file", {"file_path": "a", "content": "two\n", "append": True}),
        ("write_file", {"file_path": "a", "content": "two\n", "mode": "append"}),
        ("edit", {"file_path": "a", **CHANGE, "dryRun": True}),
    ],
)
def test_a_call_is_not_run_if_ignoring_an_argument_would_lose_work(play, repo, name, given):
    assert f"because {list(given)[-1]} would be ignored" in play(name, given)[2]
    assert (repo / "a").read_text() == "one\n"


def test_a_rule_sees_through_another_agents_words(play, repo):
    assert play("Bash", {"cmd": ["rm", "a"]}, deny=["Bash(rm:*)"])[2].startswith("Error:")
    assert (repo / "a").exists()


@pytest.mark.parametrize(
    ("name", "given", "named"),
    [
        ("read_file", {"file_path": "a", "path": "b"}, "path."),
        ("read_file", {"file_path": "absent", "pages": 2}, "pages."),
        ("edit", {"file_path": "a", "edits": [{**CHANGE, "line": 1}]}, "edits[].line."),
        ("write_file", {"file_path": "a", "content": "1", "append": False}, "append."),
    ],
)
def test_an_argument_that_is_still_ignored_is_named(play, name, given, named):
    result = play(name, given)[2]
    assert f"[Ignored arguments: {named}" in result
    assert result.startswith("Error") == ("absent" in str(given))


def test_a_tool_that_has_the_other_name_keeps_it(play):
    def bash(cmd: str) -> str:
        return "The host's own."

    assert play("bash", {"cmd": "ls"}, tools=[bash]) == ("bash", {"cmd": "ls"}, "The host's own.")
