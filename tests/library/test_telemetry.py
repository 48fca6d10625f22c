"""Spans, through the real SDK: into a host's provider, and from the commands to a collector on loopback."""

import asyncio
import http.server
import json
import subprocess
import sys
import threading
import types

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import Refusal, calls, says
from tests.support.scripts import in_turn, shell, task

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def spans(monkeypatch):
    """Sets the process's provider for one test, which the API itself allows only once."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return {path(span): span for span in spans}


def test_spans_nest_under_the_callers_and_a_tools_own_under_its_call(spans, open_session):
    tracer = trace.get_tracer("host")

    @anvil.tool(read_only=True)
    async def query() -> None:
        tracer.start_span("sql").end()

    async def main():
        with tracer.start_as_current_span("request"):
            await open_session(ScriptedModel([Call("query"), "done"]), tools=[query]).arun("go")

    asyncio.run(main())
    root = "request > invoke_agent anvil"
    call = f"{root} > execute_tool query"
    assert set(paths(spans())) == {"request", root, f"{root} > chat model", call, f"{call} > sql"}


def test_a_lane_its_checks_and_its_landing_lie_within_their_call(spans, open_session, repo):
    subprocess.run(["git", "commit", "-q", "--allow-empty", "-m", "base"], cwd=repo, check=True)
    lane = Call(
        "task", subagent_type="general-purpose", description="d", prompt="p", permission_mode="worktree"
    )
    model = ScriptedModel(
        [lane, "done"], {"general-purpose": [Call("write_file", file_path="a", content="a"), "ok"]}
    )
    open_session(model, worktree_lanes=True, sandbox=True, check="test -f a").run("go")
    found, call = paths(spans()), "invoke_agent anvil > execute_tool task"
    lane = f"{call} > invoke_agent general-purpose"
    assert {f"{lane} > chat model", f"{lane} > execute_tool write_file", f"{call} > landing"} < set(found)
    assert found[call].attributes["anvil.change.status"] == "landed"
    assert found[call].end_time >= found[f"{call} > landing"].end_time
    checks = [
        span.attributes["anvil.check.status"] for path, span in found.items() if path.endswith("> check")
    ]
    assert set(checks) == {"passed"}


def test_tokens_and_cost_add_up_to_the_results(spans, open_session, model):
    model.script = in_turn(calls(task("a", "explore")), says("done"))
    usage = open_session(prices={"openai::test": {"input": 1, "output": 2}}).run("go").usage
    requests = [span for span in spans() if span.name == "chat test"]
    assert [span.attributes["gen_ai.provider.name"] for span in requests] == ["openai"] * 3
    for key, total in (
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("anvil.usage.cost_usd", usage.cost_usd),
    ):
        assert sum(span.attributes[key] for span in requests) == pytest.approx(total)
        assert spans()[-1].attributes[key] == total > 0


@pytest.mark.parametrize("captures", [False, True])
def test_content_is_left_out_unless_asked_for_and_secrets_always(
    spans, open_session, model, monkeypatch, captures
):
    monkeypatch.setenv(CAPTURE, str(captures))
    monkeypatch.setenv("MY_TOKEN", "abc123def456ghi")
    step = calls(shell("echo WORD $MY_TOKEN; false"), ("WORD", {}), task("WORD", "explore"))
    model.script = in_turn(step, says("WORD"), Refusal(400, "WORD"))
    with pytest.raises(anvil.PromptError):
        open_session(instructions="WORD", check="echo WORD; false").run("WORD abc123def456ghi")
    texts = [span.to_json() for span in spans()]
    assert {"WORD" in text for text in texts} == {captures}
    assert not any("abc123def456ghi" in text for text in texts)
    assert {span.attributes.get("error.type") for span in spans()} == {
        None,
        "tool_error",
        "failed",
        "model_error",
        "error",
    }
    if captures:
        (message,) = json.loads(spans()[-1].attributes["gen_ai.input.messages"])
        assert message == {"role": "user", "parts": [{"type": "text", "content": "WORD [redacted]"}]}


def test_a_refused_call_and_a_cancelled_request_are_errors(spans, open_session):
    def script(request):
        if request.turn:
            session.cancel()
            request.token.wait()
        return Call("write_file", file_path="a", content="a")

    session = open_session(ScriptedModel(script), permission_mode="default")
    session.run("go")
    errors = [span.attributes.get("error.type") for span in spans()]
    assert (errors[:2], errors[-1]) == ([None, "denied"], "cancelled")


def test_a_broken_sampler_does_not_fail_the_prompt(spans, open_session, caplog):
    trace.get_tracer_provider().sampler = types.SimpleNamespace(should_sample=lambda *_: 1 / 0)
    assert open_session(ScriptedModel([Call("list_directory", path="."), "done"])).run("go").text == "done"
    assert "A span could not be recorded" in caplog.text


@pytest.fixture
def collector(monkeypatch, configure):
    """Returns the list of spans that it receives."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            if (self.path, self.headers["x-team"]) == ("/v1/traces", "abc123def456ghi"):
                received.extend(
                    span
                    for each in export.resource_spans
                    for scope in each.scope_spans
                    for span in scope.spans
                )
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    configure("no_bifrost: true")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=abc123def456ghi")
        yield received
        server.shutdown()


def test_a_command_exports_under_traceparent_and_hides_the_collectors_key(
    collector, command, model, monkeypatch
):
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE_ID}-{PARENT_ID}-01")
    model.script = in_turn(calls(shell("env | grep OTEL_ | cut -d= -f3")), says("done"))
    assert command("-p", "go", "--permission-mode", "bypassPermissions").stdout == "done\n"
    assert [span.trace_id.hex() for span in collector] == [TRACE_ID] * 4
    assert (collector[-1].name, collector[-1].parent_span_id.hex()) == ("invoke_agent anvil", PARENT_ID)
    assert model.requests[-1].results[0].strip() == "[redacted]"


def test_the_acp_server_exports_before_it_exits(collector, launch):
    editor = launch()
    editor.prompt()
    editor.quit()
    assert [span.name for span in collector] == ["chat test", "invoke_agent anvil"]


@pytest.mark.slow
def test_a_batchs_workers_export(collector, command, repo):
    subprocess.run(["git", "commit", "-q", "--allow-empty", "-m", "base"], cwd=repo, check=True)
    (repo.parent / "jobs.jsonl").write_text(json.dumps({"id": "a", "repo": str(repo), "prompt": "go"}))
    done = command("batch", "../jobs.jsonl", "--out", "../out")
    assert [span.name for span in collector] == ["chat test", "invoke_agent anvil"], done.stderr


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("OTEL_SDK_DISABLED", "true", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "only http/protobuf"),
    ],
)
def test_the_variables_can_stop_the_export(collector, command, monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    done = command("-p", "go")
    assert (done.returncode, collector, said in done.stderr) == (0, [], True)


@pytest.mark.slow
def test_a_collector_that_is_down_costs_only_a_warning(collector, command, monkeypatch, dead_url):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", dead_url)
    done = command("-p", "go")
    assert (done.returncode, "spans were not sent" in done.stderr) == (0, True)


def test_without_an_endpoint_nothing_is_imported(model, repo, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "bot")
    argv = [sys.executable, "-X", "importtime", "-m", "anvil", "-p", "go", "--no-bifrost"]
    assert (
        "opentelemetry"
        not in subprocess.run(argv, cwd=repo, capture_output=True, text=True, check=True).stderr
    )
