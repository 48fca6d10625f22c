import json
import signal
import stat
import subprocess

import pytest

import anvil
from tests.support.editor import ANVIL
from tests.support.model_server import HOLD, Refusal, calls, delta, says
from tests.support.scripts import in_turn, read, shell, task, write
from tests.support.waiting import PATIENCE, eventually


def test_only_the_answer_is_on_stdout_and_nothing_is_approved_without_a_terminal(command, model, repo):
    model.script = in_turn([delta(content="Let me see."), *calls(write("a"), task(0))])
    done = command("-p", "go")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert all(
        text in done.stderr for text in ("Let me see.", "--permission-mode", "done    general-purpose: job 0")
    )
    assert not (repo / "a").exists()


def test_json_reports_the_whole_run(command, model):
    model.script = in_turn(calls(task(0)))
    report = json.loads(command("-p", "-", "--output-format", "json", stdin="\ufefffrom stdin").stdout)
    assert model.requests[0].said_by("user") == ["from stdin"]
    assert report == {
        "session_id": json.loads(command("sessions", "--json").stdout)["sessions"][0]["session_id"],
        "result": "done",
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 3000, "cached_tokens": 0, "output_tokens": 15, "cost_usd": None},
        "lanes": [{"agent": "general-purpose", "status": "completed", "error": None, "change": None}],
        "denied": [],
        "check": None,
        "structured_output": None,
        "error": None,
    }


def test_stream_json_is_the_acp_updates_and_then_the_report(command, model):
    model.script = in_turn(calls(read("a")), says("one\u2028line"))
    *updates, report = map(
        json.loads, command("-p", "go", "--output-format", "stream-json").stdout.splitlines()
    )
    assert {update["sessionId"] for update in updates} == {report["session_id"]}
    assert {"tool_call", "tool_call_update", "agent_message_chunk"} < {
        u["update"]["sessionUpdate"] for u in updates
    }
    assert report["result"] == "one\u2028line"


@pytest.mark.parametrize(
    ("reply", "flags", "stop", "cause"),
    [
        (Refusal(401, "bad key"), (), "error", "bad key"),
        ([HOLD], ("--timeout-secs", "0.3"), "cancelled", "timed out"),
        (calls(read("a")), ("--max-turns", "1"), "max_turn_requests", "turn limit"),
    ],
)
def test_any_other_ending_exits_1_and_says_why(command, model, reply, flags, stop, cause):
    model.script = lambda request: reply
    done = command("-p", "go", "--output-format", "json", *flags)
    report = json.loads(done.stdout)
    assert (done.returncode, report["stop_reason"]) == (1, stop)
    assert cause in report["error"]
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("answer", "code", "printed"), [("```\n[1]\n```", 0, "[1]\n"), ("prose", 1, "prose\n")]
)
def test_a_response_schema_decides_the_output_and_the_exit_code(command, model, repo, answer, code, printed):
    (repo / "list.json").write_bytes(b'\xef\xbb\xbf{"type": "array"}\r\n')
    model.script = lambda request: says(answer)
    done = command("-p", "go", "--response-schema", "list.json")
    assert (done.returncode, done.stdout) == (code, printed)


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--nonesuch"], ["-p", " "], ["--resume", "x"], ["-p", "go", "agents"], ["--max-parallel", "0"]),
        *(["-p", "go", "--cwd", "missing"], ["-p", "go", "--model", "nobody::x"], ["--allow", "WebFetch(x)"]),
        *(["-p", "go", "--response-schema", "missing"], ["-p", "go", "--permission-mode", "root"]),
        *(
            ["fix the bug"],
            ["-p", "fix", "it"],
            ["trace"],
            ["agents", "x"],
            ["--json"],
            ["models", "--html", "x"],
        ),
    ],
    ids=" ".join,
)
def test_bad_usage_exits_2(command, model, arguments):
    done = command(*arguments)
    assert (done.returncode, done.stdout, model.requests) == (2, "", [])
    assert done.stderr


def test_ctrl_c_cancels_and_exits_130(model, repo):
    model.script = lambda request: [HOLD]
    with subprocess.Popen([*ANVIL, "-p", "go"], cwd=repo, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: model.requests)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        assert "cancelled" in process.stderr.read()


def test_resume_continues_in_the_sessions_own_directory(command, model, repo):
    (repo / "sub").mkdir()
    first = json.loads(command("-p", "remember this", "--cwd", "sub", "--output-format", "json").stdout)
    assert command("-p", "next", "--resume", first["session_id"]).returncode == 0
    assert model.requests[1].raw.startswith(model.requests[0].raw.removesuffix(b"]}"))
    unknown = command("-p", "next", "--resume", "unknown", "--output-format", "json")
    assert (unknown.returncode, json.loads(unknown.stdout)["error"][:17]) == (1, "No stored session")


def test_resume_keeps_the_model_that_a_flag_chose(command, model):
    first = json.loads(command("-p", "go", "--model", "openai::mine", "--output-format", "json").stdout)
    command("-p", "next", "--resume", first["session_id"])
    command("-p", "next", "--resume", first["session_id"], "--model", "openai::other")
    command("-p", "next", "--resume", first["session_id"])
    assert [request.body["model"] for request in model.requests] == ["mine", "mine", "other", "other"]


@pytest.mark.parametrize(("flag", "sent"), [("low", "low"), ("none", "minimal")])
def test_a_flag_beats_the_stored_reasoning_effort_from_then_on(command, model, repo, flag, sent):
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        session = runtime.new_session(repo, model="openai::gpt-5")
        session.reasoning_effort = "high"
    resume = ("-p", "go", "--resume", session.id)
    assert ("the nearest" in command(*resume, "--reasoning-effort", flag).stderr) == (flag != sent)
    assert "must be one of" in command(*resume, "--reasoning-effort", "lots").stderr
    command(*resume)
    assert [request.body["reasoning_effort"] for request in model.requests] == [sent, sent]


@pytest.mark.parametrize("piped", ["", "a diff"])
def test_piped_input_that_is_not_read_gets_a_warning(command, piped):
    assert ("-p -" in command("-p", "review this", stdin=piped).stderr) == bool(piped)


def test_the_whole_path_of_a_kept_patch_is_shown(command, model, home):
    model.script = in_turn(
        calls(task(0, permission_mode="worktree")),
        lanes=lambda _, request: says("wrote") if request.turn else calls(write("a")),
    )
    shown = command("-p", "go", "--worktree-lanes").stderr
    (patch,) = home.glob("anvil/patches/*/*.patch")
    assert str(patch) in shown


def test_with_no_model_it_says_how_to_set_one(command, monkeypatch):
    for name in ("ANVIL_MODEL", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)
    done = command("-p", "go")
    assert done.returncode == 1
    assert "--model local" in done.stderr


def test_a_key_reaches_neither_a_command_nor_the_trace(command, model, monkeypatch, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.touch(0o644)
    monkeypatch.setenv("ANVIL_TRACE_JSONL", str(trace))
    monkeypatch.setenv("COPY_OF_IT", "Bearer sk-test-0123456789")
    model.script = in_turn(calls(shell("env"), read("sk-test-0123456789"), task(0)))
    command("-p", "go", "--permission-mode", "bypassPermissions")
    assert "PATH=" in model.requests[-1].results[0]
    assert "0123456789" not in model.requests[-1].results[0] + trace.read_text()
    records = [json.loads(line) for line in trace.read_text().splitlines()]
    assert {"llm_request", "llm_response", "step", "tool_timing"} < {record["type"] for record in records}
    assert len({record["lane"] for record in records}) == 2
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600
