"""Under default settings no guard fails open, nothing unread is lost, and no failure looks like success."""

import dataclasses
import json
import subprocess

import pytest

import anvil
from anvil.providers.profiles import list_price
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import Refusal, calls, delta, ending, says


def put(repo, name, text):
    (repo / name).parent.mkdir(parents=True, exist_ok=True)
    (repo / name).write_text(text)


def result_of(open_session, call, **options):
    model = ScriptedModel(lambda request: "Done." if request.turn else call)
    open_session(model, **options).run("go")
    return model.requests[1].results[0]


@pytest.mark.parametrize("keeper", ["nobody", "git", "undo"])
def test_an_unread_file_is_replaced_only_if_it_can_be_brought_back(open_session, repo, keeper):
    put(repo, "notes", "mine")
    if keeper == "git":
        subprocess.run(["git", "add", "notes"], cwd=repo, check=True)
    text = result_of(
        open_session, Call("write_file", file_path="notes", content="new"), store=keeper == "undo"
    )
    assert (repo / "notes").read_text() == ("mine" if keeper == "nobody" else "new")
    assert ("Read it first" if keeper == "nobody" else "replaced a file") in text


@dataclasses.dataclass
class Options:
    cascade: bool = False


@pytest.mark.parametrize("more", [{"dry_run": False}, {"options": {"where": "id=3"}}])
def test_a_host_tool_does_not_run_with_an_argument_that_it_lacks(open_session, more):
    def purge(table: str, options: Options | None = None) -> str:
        return "purged"

    text = result_of(open_session, Call("purge", table="t", **more), tools=[purge])
    assert text.startswith("Error: This call was not run")
    assert text.endswith("purge takes table, options.")


@pytest.mark.parametrize("rule", ['"Read(.env)",', '"Read(.env"', "7"])
def test_no_prompt_runs_while_a_deny_rule_cannot_be_read(open_session, repo, rule):
    put(repo, ".claude/settings.json", f'{{"permissions":\n{{"deny":\n[{rule}]}}}}')
    with pytest.raises(anvil.PromptError, match=r"settings\.json.*line 3"):
        open_session(model := ScriptedModel(["Done."])).run("go")
    assert not model.requests


@pytest.mark.parametrize(
    "handler", [{"command": "./missing.sh"}, {"command": "nothing", "args": []}, {"type": "http"}]
)
def test_a_guard_that_cannot_start_makes_its_call_ask(open_session, repo, handler):
    put(repo, ".claude/settings.json", json.dumps({"hooks": {"PreToolUse": [{"hooks": [handler]}]}}))
    assert "denied" in result_of(open_session, Call("run_shell_command", command="true"), trust=True)


def test_an_agents_hooks_run_in_its_lanes_alone(open_session, repo):
    hooks = "hooks:\n  PreToolUse:\n    - hooks:\n        - command: exit 2"
    put(repo, ".claude/agents/careful.md", f"---\ndescription: Careful.\n{hooks}\n---\nBe careful.")
    task = Call("task", subagent_type="careful", description="x", prompt="x", permission_mode="inherit")
    touch = [Call("run_shell_command", command=f"touch {name}") for name in ("root", "lane")]
    model = ScriptedModel([[touch[0], task], "Done."], {"careful": [touch[1], "Done."]})
    open_session(model, trust=True).run("go")
    assert ((repo / "root").exists(), (repo / "lane").exists()) == (True, False)


@pytest.mark.parametrize(
    ("allow", "status"), [([], "failed"), (["Edit(**)"], "failed"), (["Edit(t/c.sh)"], "passed")]
)
@pytest.mark.parametrize("tool", ["edit", "shell"])
def test_the_checks_script_is_protected_unless_a_rule_names_it(open_session, repo, allow, status, tool):
    put(repo, "t/c.sh", "false")
    edit = Call("edit", file_path="t/c.sh", old_string="false", new_string="true")
    call = edit if tool == "edit" else Call("run_shell_command", command="echo true > t/c.sh")
    model = ScriptedModel(lambda request: "Done." if request.turn else call)
    result = open_session(model, check="cd t && sh c.sh", allow=allow).run("go")
    assert result.check.status == status
    assert ("Edit(t/c.sh)" in model.requests[1].results[0] + result.check.output) == (status == "failed")


@pytest.mark.parametrize("end", [ending("tool_calls"), [b"data: [DONE]\n\n"]])
def test_a_reply_that_seems_unfinished_gets_one_more_request(open_session, model, end):
    model.script = lambda request: [delta(content=f"Reply {request.turn}"), *end]
    assert (open_session().run("go").text, len(model.requests)) == ("Reply 1", 2)


def test_a_conversation_that_was_stopped_for_review_is_never_sent_again(command, model):
    error = {"code": "misalignment_policy_violation", "misalignment": {"detailed_explanation": "WHY"}}
    model.script = lambda request: Refusal(403, {"error": {"message": "Blocked by safety systems.", **error}})
    assert "WHY" in command("-p", "go").stderr
    assert [command("-p", text, "--continue").returncode for text in ("more", "/undo", "more")] == [1, 0, 1]
    assert len(model.requests) == 1


@pytest.mark.parametrize("status", [400, 413])
def test_a_refused_image_costs_only_that_image_and_the_model_is_told(open_session, model, repo, status):
    for name in "ab":
        (repo / name).write_bytes(b"GIF89a" + name.encode() * 30)

    def script(request):
        if "YWFhYWFh" in request.text:
            return Refusal(status, "The image is not acceptable.")
        return (
            says("Done.") if request.turn else calls(*(("read_file", {"file_path": name}) for name in "ab"))
        )

    model.script = script
    assert open_session().run("go").text == "Done."
    assert "YmJiYmJi" in model.requests[-1].text
    assert ["left out" in text for text in model.requests[-1].results] == [True, False]


def test_a_price_rises_on_its_date(monkeypatch):
    costs = []
    for now in 1798761599, 1798761600:  # The last second of 2026, and the next.
        monkeypatch.setattr("time.time", lambda now=now: now)
        costs.append(list_price("gemini-flash-latest").of(10**6, 0))
    assert costs == [0.75, 1.5]


def test_show_has_each_check(command, model, tmp_path):
    model.script = lambda request: says("Done.")
    session = json.loads(command("-p", "go", "--output-format", "json", "--check", "echo $((6*7))").stdout)
    command("show", session["session_id"], "--html", tmp_path / "page")
    assert "check passed</b>" in (tmp_path / "page").read_text()
    assert "check passed: echo $((6*7))\n    42" in command("show", session["session_id"]).stdout
    (prompt,) = json.loads(command("show", session["session_id"], "--json").stdout)["prompts"]
    assert prompt["entries"][-1] == {
        "type": "check",
        "command": "echo $((6*7))",
        "status": "passed",
        "output": "42\n",
    }


def test_a_huge_line_is_refused_as_a_trace_and_skipped_by_a_search(command, open_session, repo):
    put(repo, "small", "needle")
    put(repo, "huge", "text " * 2000)
    subprocess.run(["truncate", "-s", "3G", repo / "huge"], check=True)
    assert "no trace" in command("trace", "huge").stderr
    text = result_of(open_session, Call("grep_search", pattern="needle"))
    assert text.startswith("small:1:needle")
    assert text.endswith("huge]")


@pytest.mark.parametrize("option", [{"sandbox_host": ["example.org"]}, {"sandbox_port": [8123]}])
def test_a_host_or_a_port_without_the_sandbox_is_an_error(option):
    with pytest.raises(anvil.UsageError, match="need --sandbox"):
        anvil.Runtime(**option)
