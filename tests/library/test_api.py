import ast
import asyncio
import inspect
import pickle
import queue
import threading

import pykka
import pytest

import anvil
from anvil.config.settings import RUNTIME_OPTIONS, Settings
from anvil.testing import Call, ScriptedModel
from tests.support.waiting import PATIENCE


def hang(request):
    """A model that answers only "talk"."""
    if request.prompt != "talk":
        request.token.wait(PATIENCE)
    return "words"


def test_a_prompts_events_come_in_order_and_name_their_session(open_session):
    session = open_session(ScriptedModel([["Looking.", Call("list_directory", path=".")], "Done."]))
    events = list(session.prompt("go"))
    assert [type(event).__name__ for event in events] == [
        *("CommandsUpdated", "PromptStarted", "TextDelta", "CallQueued", "UsageUpdated"),
        *("CallStarted", "CallFinished", "TextDelta", "UsageUpdated", "PromptFinished"),
    ]
    assert {event.session_id for event in events} == {session.id}
    assert events[-1].result == anvil.Result("Done.", "end_turn")


def test_async_iteration_leaves_the_hosts_loop_free(open_session):
    async def main():
        reply = open_session(ScriptedModel(hang)).prompt("wait")
        asyncio.get_running_loop().call_later(0.05, reply.cancel)
        return [event async for event in reply][-1].result.stop_reason

    assert asyncio.run(main()) == "cancelled"


def test_a_timeout_cancels_and_the_session_goes_on(open_session):
    session = open_session(ScriptedModel(hang))
    assert session.run("wait", timeout=0.05).stop_reason == "cancelled"
    assert session.prompt("wait").result(timeout=0.05).stop_reason == "cancelled"
    assert session.run("talk").text == "words"


def test_a_second_prompt_is_refused_but_one_after_a_cancel_waits_and_runs(open_session):
    session = open_session(ScriptedModel(hang))
    first = session.prompt("wait")
    with pytest.raises(anvil.BusyError):
        session.prompt("talk")
    first.cancel()
    second = session.prompt("talk")
    first.cancel()
    assert (first.result().stop_reason, second.result().stop_reason) == ("cancelled", "end_turn")


def test_a_model_failure_is_raised_with_what_was_done(open_session):
    session = open_session(ScriptedModel([["So far.", Call("glob", pattern="*")], OSError("down"), "Back."]))
    with pytest.raises(anvil.PromptError, match="down") as raised:
        session.run("go")
    assert (raised.value.result.stop_reason, raised.value.result.text) == ("error", "So far.")
    assert session.run("again").text == "Back."


def test_an_exception_in_on_permission_cancels_the_prompt(open_session, repo):
    model = ScriptedModel([Call("write_file", file_path="made", content="x"), "next"])
    session = open_session(model, permission_mode="default")
    with pytest.raises(ZeroDivisionError):
        session.run("go", on_permission=lambda request: 1 / 0)
    assert session.run("again").text == "next"
    assert not (repo / "made").exists()


def test_a_host_actor_drives_a_session_by_messages(open_session, repo):
    seen = queue.Queue()

    class Host(pykka.ThreadingActor):
        def on_receive(self, event):
            if isinstance(event, anvil.PermissionRequested):
                session.ref.tell(anvil.Prompt("too soon"))
                session.ref.tell(anvil.Answer(event.request_id, "allow"))
            if isinstance(event, anvil.PromptRefused | anvil.PromptFinished):
                seen.put(event)

    host = Host.start()
    try:
        model = ScriptedModel([Call("write_file", file_path="made", content="x"), "done"])
        session = open_session(model, sink=host, permission_mode="default")
        session.ref.tell("nonsense")
        session.ref.tell(anvil.Prompt("go"))
        assert "already running" in seen.get(timeout=PATIENCE).reason
        assert seen.get(timeout=PATIENCE).result.text == "done"
    finally:
        host.stop()
    assert (repo / "made").exists()


def test_a_dead_sink_harms_nothing(open_session):
    sink = pykka.ThreadingActor.start()
    sink.stop()
    assert open_session(ScriptedModel(["ok"]), sink=sink).run("go").text == "ok"


def test_stopping_the_actor_by_force_still_ends_its_prompt(open_session):
    session = open_session(ScriptedModel(hang))
    reply = session.prompt("wait")
    session.ref.stop()
    assert reply.result().stop_reason == "cancelled"
    with pytest.raises(anvil.ClosedError):
        session.prompt("talk")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"modle": "x"}, {"model": 5}, {"model": "nobody::x"}, {"max_parallel": 33}, {"max_turns": -1}),
        *({"permission_mode": "root"}, {"builtin_tools": ["Teleport"]}, {"agents": ["x"]}, {"tools": len}),
    ],
    ids=str,
)
def test_a_wrong_argument_to_the_runtime_is_a_usage_error(arguments):
    with pytest.raises(anvil.UsageError):
        anvil.Runtime(**arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda runtime, session: runtime.new_session("/no/such/place"),
        lambda runtime, session: runtime.new_session(None),
        lambda runtime, session: runtime.new_session(permission_mode="root"),
        lambda runtime, session: runtime.new_session(sink=print),
        lambda runtime, session: runtime.new_session(additional_directories="/tmp"),
        lambda runtime, session: runtime.load_session("without a store"),
        lambda runtime, session: runtime.delete_session([]),
        lambda runtime, session: anvil.Runtime(agents=[anvil.Agent("twin", "Helps.", "Help.")] * 2),
        lambda runtime, session: session.prompt(anvil.Image("image/png", b"raw")),
        lambda runtime, session: session.prompt(" "),
        lambda runtime, session: session.prompt(42),
        lambda runtime, session: session.answer({}, "allow"),
        lambda runtime, session: session.cancel(lane=[]),
        lambda runtime, session: session.prompt("go", response_schema={"type": 7}),
        lambda runtime, session: session.run("go", timeout=-1),
        lambda runtime, session: setattr(session, "permission_mode", "root"),
        lambda runtime, session: setattr(session, "reasoning_effort", "high"),
    ],
)
def test_a_wrong_argument_fails_at_the_call_that_passed_it(repo, call):
    with anvil.Runtime(model=ScriptedModel(["ok"]), no_bifrost=True) as runtime:
        session = runtime.new_session(repo)
        with pytest.raises(anvil.UsageError):
            call(runtime, session)
        assert session.run("go").text == "ok"


def test_use_after_close_is_an_error_and_closing_twice_is_not(repo):
    runtime = anvil.Runtime(no_bifrost=True)
    session = runtime.new_session(repo)
    runtime.close()
    runtime.close()
    session.close()
    session.cancel()
    for call in (lambda: session.run("go"), lambda: session.answer("x", "allow"), runtime.new_session):
        with pytest.raises(anvil.ClosedError):
            call()


def test_sessions_past_the_limit_are_refused_until_one_closes(repo):
    with anvil.Runtime(max_sessions=2, no_bifrost=True) as runtime:
        first, _ = runtime.new_session(repo), runtime.new_session(repo)
        with pytest.raises(anvil.LimitError, match="max_sessions"):
            runtime.new_session(repo)
        first.close()
        assert runtime.new_session(repo).id != first.id


def test_many_threads_can_run_sessions_of_one_runtime(repo):
    together, answers = threading.Barrier(20, timeout=PATIENCE), {}

    def script(request):
        together.wait()
        return f"echo {request.prompt}"

    def work(number):
        with runtime.new_session(repo) as session:
            answers[number] = session.run(str(number)).text

    with anvil.Runtime(model=ScriptedModel(script), store=True, no_bifrost=True) as runtime:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(20)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert answers == {number: f"echo {number}" for number in range(20)}


def test_without_user_files_the_config_and_the_home_folder_are_ignored(configure, home, repo):
    configure("this is: [broken")
    (home / ".claude/agents").mkdir(parents=True)
    (home / ".claude/agents/mine.md").write_text("---\ndescription: Mine.\n---\nBody")
    with anvil.Runtime(user_files=False, no_bundled_agents=True) as runtime:
        assert runtime.list_agents(repo).agents == ()


def test_every_setting_but_the_command_lines_own_is_a_keyword_of_the_runtime():
    rest = set(Settings.__struct_fields__) ^ set(RUNTIME_OPTIONS)
    assert rest == {"cwd", "output_format", "response_schema", "timeout_secs", "no_store"}


class Sink:
    def __init__(self, tell):
        self.tell = tell


@pytest.mark.parametrize("closed", ["session", "runtime"])
def test_a_sink_may_close_in_mid_prompt_and_the_end_is_still_stored(repo, closed):
    def tell(event):
        if isinstance(event, anvil.CallQueued):
            {"session": session, "runtime": runtime}[closed].close()

    model = ScriptedModel([Call("run_shell_command", command="sleep 100")])
    with anvil.Runtime(model=model, store=True, no_bifrost=True) as runtime:
        session = runtime.new_session(repo, sink=Sink(tell), permission_mode="bypassPermissions")
        live = [event for event in session.prompt("go") if isinstance(event, anvil.CallFinished)]
    with anvil.Runtime(store=True, no_bifrost=True) as later:
        assert list(later.load_session(session.id).history())[-1:] == live


def test_a_sink_that_exits_or_changes_the_mode_hangs_nothing(open_session):
    def tell(event):
        session.permission_mode = "readOnly"
        raise SystemExit

    session = open_session(ScriptedModel(lambda request: "ok"), sink=Sink(tell))
    assert [session.run("go").text for _ in range(20)] == ["ok"] * 20


def test_a_prompt_error_can_cross_to_another_process():
    error = pickle.loads(pickle.dumps(anvil.PromptError(anvil.Result("so far", "error", error="down"))))
    assert (str(error), error.result.text) == ("down", "so far")


@pytest.mark.parametrize(
    ("chosen", "later_default", "loaded"),
    [
        ("readOnly", "bypassPermissions", "readOnly"),
        ("acceptEdits", None, "acceptEdits"),
        ("acceptEdits", "readOnly", "readOnly"),
        ("bypassPermissions", None, "default"),
    ],
)
def test_a_sessions_own_mode_comes_back_unless_that_would_surprise(repo, chosen, later_default, loaded):
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        session = runtime.new_session(repo, permission_mode=chosen)
    with anvil.Runtime(store=True, no_bifrost=True, permission_mode=later_default) as later:
        assert later.load_session(session.id).permission_mode == loaded


def test_agents_given_in_code_can_be_reached_however_the_built_ins_are_narrowed(open_session):
    model = ScriptedModel(["ok"])
    open_session(model, builtin_tools=[], agents=[anvil.Agent("mine", "Mine.", "")]).run("go")
    assert model.requests[0].tools == ("task",)


def test_a_type_checker_sees_the_public_names_that_a_program_gets():
    imports = ast.walk(ast.parse(inspect.getsource(anvil)))
    typed = [each.asname for each in imports if isinstance(each, ast.alias) and each.asname]
    assert sorted(typed) == anvil.__all__
