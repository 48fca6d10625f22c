"""What a bot sets for one session: instructions, tools, deny rules and the environment."""

import gc
import json
import shlex
import sys

import pytest

import anvil
from anvil.sessions.team import PromptInstructions
from anvil.testing import Call, ScriptedModel


@pytest.fixture
def play(repo):
    """Plays one step in two sessions of a runtime, and returns the last request of each."""

    def run(step, own, **shared):
        model = ScriptedModel([step, "done"], {"explore": ["seen"]})
        shared = {"permission_mode": "bypassPermissions", "no_bifrost": True, **shared}
        with anvil.Runtime(model=model, **shared) as runtime:
            sessions = runtime.new_session(repo, **own), runtime.new_session(repo)
            last = [session.run("go") and model.requests[-1] for session in sessions]
        return *last, model

    return run


def test_instructions_add_up_and_reach_only_the_root(play):
    step = Call("task", subagent_type="explore", description="look", prompt="look")
    own, other, model = play(step, {"instructions": "@OF THE SESSION"}, instructions="OF THE RUNTIME")
    assert own.system.endswith("OF THE RUNTIME\n\n@OF THE SESSION")
    assert other.system.endswith("OF THE RUNTIME")
    assert ["OF THE" in request.system for request in model.requests if request.agent] == [False, False]


def test_a_sessions_tools_join_and_replace_the_runtimes(play):
    def answering(name, text):
        return anvil.tool(lambda: text, name=name, read_only=True)

    tools = [answering("who", "tenant"), answering("more", "")]
    own, other, _ = play(Call("who"), {"tools": tools}, tools=[answering("who", "nobody")])
    assert (own.results, "more" in own.tools) == (("tenant",), True)
    assert (other.results, "more" in other.tools) == (("nobody",), False)


def test_a_sessions_deny_rules_add_to_the_runtimes(play, repo):
    for name in "ab":
        (repo / name).write_text("CONTENT")
    step = [Call("read_file", file_path=name) for name in "ab"]
    own, other, _ = play(step, {"deny": ["Read(a)"]}, deny=["Read(b)"])
    assert ["CONTENT" in each for each in (*own.results, *other.results)] == [False, False, True, False]


def test_a_sessions_commands_get_its_environment_and_its_secrets_are_redacted(play, monkeypatch):
    monkeypatch.setenv("GONE", "inherited")
    env = {"TENANT": "one", "GONE": None, "REPO_TOKEN": "abc123def456ghi"}
    own, other, _ = play(Call("run_shell_command", command='echo "$TENANT,$GONE,$REPO_TOKEN"'), {"env": env})
    assert (own.results[0].strip(), other.results[0].strip()) == ("one,,[redacted]", ",inherited,")


@pytest.mark.parametrize("guard", [{"deny": ["Read(~/.ssh/**)"]}, {"sandbox": True}])
def test_a_home_of_its_own_does_not_uncover_the_hosts(play, home, repo, guard):
    (home / ".ssh").mkdir()
    (home / ".ssh/id").write_text("CONTENT")
    step = Call("run_shell_command", command=f"cat {home}/.ssh/id")
    own, _, _ = play(step, {"env": {"HOME": str(repo)}}, **guard)
    assert "CONTENT" not in own.results[0]


@pytest.mark.parametrize(
    "options",
    [
        {"instructions": ["a"]},
        {"tools": ["read_file"]},
        {"tools": [anvil.tool(lambda: "", name="read_file")]},
        {"deny": ["Bash(("]},
        {"env": ["A=1"]},
        {"env": {"A": 1}},
        {"env": {"A=1": ""}},
        {"env": {"A": "\0"}},
    ],
)
def test_a_wrong_option_fails_at_once(repo, options):
    with anvil.Runtime(model=ScriptedModel([])) as runtime, pytest.raises(anvil.UsageError):
        runtime.new_session(repo, **options)


def test_the_flag_reads_a_file(command, model, repo):
    (repo / "policy.md").write_bytes(b"\xef\xbb\xbfFIRST\r\nSECOND\r\n")
    assert command("-p", "go", "--no-bifrost", "--instructions", "@policy.md").returncode == 0
    assert "\\n\\nFIRST\\nSECOND" in model.requests[0].text


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b" \n", "must hold"), ("a".encode("utf-16"), "UTF-8")]
)
def test_the_flag_refuses_a_file_that_it_cannot_use(command, repo, content, cause):
    if content:
        (repo / "policy.md").write_bytes(content)
    done = command("-p", "go", "--instructions", "@policy.md")
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_the_transcript_of_hooks_goes_on_after_a_check_between_prompts(repo):
    copy = "import json, shutil, sys; shutil.copy(json.load(sys.stdin)['transcript_path'], 'copy')"
    hook = {"type": "command", "command": shlex.join([sys.executable, "-c", copy])}
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.json").write_text(json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}}))
    with anvil.Runtime(model=ScriptedModel(lambda request: "done"), trust=True, no_bifrost=True) as runtime:
        session = runtime.new_session(repo, check="true")
        session.run("before")
        assert session.check().status == "passed"
        session.run("afterwards")
    assert "afterwards" in (repo / "copy").read_text()


def test_the_instructions_of_earlier_prompts_are_freed_without_the_collector(open_session):
    def count():
        return sum(type(each) is PromptInstructions for each in gc.get_objects())

    session = open_session(ScriptedModel(lambda request: "done"))
    gc.collect()
    before = count()
    gc.disable()
    try:
        for _ in range(10):
            session.run("go")
        assert count() - before < 5
    finally:
        gc.enable()
