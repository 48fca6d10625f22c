"""Forks and titles of stored sessions."""

import re
import subprocess

import pytest

import anvil
from anvil.testing import Call, ScriptedModel

OPTIONS = {"store": True, "no_bifrost": True, "permission_mode": "bypassPermissions"}


def write(name, content):
    return Call("write_file", file_path=name, content=content)


def test_a_fork_keeps_the_history_the_choices_and_undo_after_the_first_is_deleted(repo):
    model = ScriptedModel(lambda request: "done" if request.turn else write(request.prompt, "new\n"))
    with anvil.Runtime(model=model, **OPTIONS) as runtime:
        first = runtime.new_session(repo, id="first", permission_mode="acceptEdits")
        first.run("shared")
        fork = runtime.fork_session("first")
        first.run("one")
        runtime.delete_session("first")
        fork.run("two")
        assert (fork.title, fork.permission_mode) == ("shared", "acceptEdits")
        assert re.findall(r"\+\+\+ b/(\w+)", fork.run("/diff all").text) == ["shared", "two"]
        assert [fork.undo().files for _ in range(2)] == [(str(repo / "two"),), (str(repo / "shared"),)]
        assert "changed no file" in fork.run("/diff all").text


def test_a_fork_can_read_and_resume_a_kept_change_after_the_first_is_deleted(repo):
    subprocess.run(["git", "commit", "-q", "--allow-empty", "-m", "base"], cwd=repo, check=True)
    job = {"subagent_type": "general-purpose", "description": "d", "permission_mode": "worktree"}

    def script(request):
        if request.agent:
            return write("a", "THE WORK\n") if (request.prompt, request.turn) == ("write", 0) else "ok"
        if request.turn:
            return request.results[0]
        if request.prompt == "begin":
            return Call("task", prompt="write", **job)
        if request.prompt == "again":
            return Call("task", prompt="land it", resume=1, **job)
        return Call("read_file", file_path=request.prompt)

    with anvil.Runtime(
        model=ScriptedModel(script), worktree_lanes=True, ask=["Edit(a)"], **OPTIONS
    ) as runtime:
        first = runtime.new_session(repo)
        assert first.run("begin").lanes[0].change.status == "kept"
        fork = runtime.fork_session(first.id)
        runtime.delete_session(first.id)
        (change,) = [e.change for e in fork.history() if isinstance(e, anvil.CallFinished)]
        assert "+THE WORK" in fork.run(change.patch).text
        fork.run("again", on_permission=lambda request: "allow")
        assert (repo / "a").read_text() == "THE WORK\n"
        assert all(e.lane.startswith(fork.id) for e in fork.history(lanes=True) if e.lane)


def test_a_fork_that_fails_leaves_nothing(repo, tmp_path):
    with anvil.Runtime(model=ScriptedModel(["ok"]), **OPTIONS) as runtime:
        first = runtime.new_session(repo)
        first.run("go")
        with pytest.raises(anvil.UsageError, match="belongs to"):
            runtime.fork_session(first.id, tmp_path)
        with pytest.raises(anvil.UnknownSessionError):
            runtime.fork_session("gone")
        assert [info.id for info in runtime.list_sessions()] == [first.id]


def test_a_title_given_before_the_first_prompt_stays(repo):
    with anvil.Runtime(model=ScriptedModel(["ok"]), **OPTIONS) as runtime:
        runtime.new_session(repo, id="a").close()
        assert runtime.rename_session("a", " My\n title\x1b ") == "My title"
        runtime.load_session("a").run("go")
        assert [info.title for info in runtime.list_sessions()] == ["My title"]


@pytest.mark.parametrize("named_in", [anvil.CallFinished, anvil.TextDelta])
@pytest.mark.parametrize("tool", ["read_file", "grep_search"])
def test_a_fork_can_read_a_long_output_that_its_history_names_after_the_first_is_deleted(
    repo, named_in, tool
):
    def script(request):
        if request.turn:
            return request.results[0]
        if request.prompt == "print":
            return Call("run_shell_command", command="seq 50000")
        if tool == "grep_search":
            return Call(tool, path=request.prompt, pattern="^2500[0]$")
        return Call(tool, file_path=request.prompt, offset=24_999, limit=1)

    with anvil.Runtime(model=ScriptedModel(script), **OPTIONS) as runtime:
        first = runtime.new_session(repo)
        first.run("print")
        second = runtime.fork_session(first.id)
        fork = runtime.fork_session(second.id)
        runtime.delete_session(first.id)
        runtime.delete_session(second.id)
        (text,) = [event.text for event in fork.history() if isinstance(event, named_in)]
        path = re.search(r"is in (\S+) for", text)[1]
        assert re.search(r"\b25000\b", fork.run(path).text)
        assert "among Anvil's own files" in runtime.new_session(repo).run(path).text
