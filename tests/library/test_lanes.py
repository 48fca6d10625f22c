import threading

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support import scripts
from tests.support.model_server import calls
from tests.support.waiting import PATIENCE

WRITE = Call("write_file", file_path="made", content="x")
LOOK = Call("list_directory", path=".")


def task(agent="helper", **more):
    return Call("task", **{"subagent_type": agent, "description": "job", "prompt": "the job", **more})


@pytest.fixture
def delegate(open_session):
    """Runs one step of task calls. Returns their results, and the requests that the lanes made."""

    def run(step, lane, definition=None, **options):
        model = ScriptedModel([step, "done"], {"helper": lane})
        agent = anvil.Agent("helper", "Helps.", "HELPER RULES", **(definition or {}))
        open_session(model, agents=[agent], **options).run("PARENT SECRET", timeout=PATIENCE)
        return model.requests[-1].results, [request for request in model.requests if request.agent]

    return run


def test_a_lane_starts_fresh_and_returns_only_its_last_message(delegate, repo):
    (repo / "AGENTS.md").write_text("PROJECT RULES")
    results, (first, _) = delegate([task()], [["musing", LOOK], "final"])
    assert results == ("final",)
    assert first.prompt == "the job"
    assert first.system.startswith("HELPER RULES")
    assert str(repo) in first.system
    assert "PROJECT RULES" not in first.system


def test_a_lane_cannot_delegate(delegate):
    _, (first, second) = delegate([task(permission_mode="inherit")], [task(), "ok"])
    assert "task" not in first.tools
    assert second.results[0].startswith("Error:")


@pytest.mark.parametrize(
    ("call", "definition"), [(task(), {}), (task(permission_mode="inherit"), {"read_only": True})]
)
def test_a_read_only_lane_cannot_mutate_even_when_permissions_are_bypassed(delegate, repo, call, definition):
    _, (first, second) = delegate(
        [call], [[WRITE, Call("run_shell_command", command="touch made")], "ok"], definition
    )
    assert not {"write_file", "edit", "run_shell_command"} & set(first.tools)
    assert [text[:6] for text in second.results] == ["Error:"] * 2
    assert not (repo / "made").exists()


def test_an_inherit_lane_is_judged_by_the_mode_as_it_is_now(open_session, repo):
    def lane(request):
        session.permission_mode = "readOnly"
        return request.results[0] if request.turn else WRITE

    model = ScriptedModel(
        [task("general-purpose", permission_mode="inherit"), "done"], {"general-purpose": lane}
    )
    session = open_session(model)
    session.run("go")
    assert "readOnly" in model.requests[-1].results[0]
    assert not (repo / "made").exists()


@pytest.mark.parametrize(("flag", "own", "turns"), [(0, 3, 3), (4, 9, 4), (5, 2, 2), (3, 0, 3)])
def test_the_lower_turn_limit_wins_and_the_failure_carries_the_text_so_far(delegate, flag, own, turns):
    def lane(request):
        return [f"note {request.turn}", Call("read_file", file_path=str(request.turn))]

    (result,), requests = delegate([task()], lane, {"max_turns": own}, max_turns=flag)
    assert len(requests) == turns
    assert result.startswith("Error:")
    assert all(text in result for text in ("turn limit", "note 0", f"note {turns - 1}"))


@pytest.mark.parametrize(
    ("call", "lane", "cause"),
    [
        (task("nobody"), [], "helper"),
        (task(permission_mode="root"), [], "readOnly, inherit"),
        (task(permission_mode="worktree"), [], "readOnly, inherit"),
        (task(permission_mode=["inherit"]), [], "permission_mode"),
        (task(prompt=" "), [], "prompt is empty"),
        (task(), [" "] * 4, "empty reply"),
        (task(), [RuntimeError("the model broke")], "the model broke"),
    ],
)
def test_a_bad_lane_fails_with_its_cause(delegate, call, lane, cause):
    (result,), _ = delegate([call], lane)
    assert result.startswith("Error:")
    assert cause in result


def test_the_result_reports_each_task_call_in_dispatch_order(open_session):
    model = ScriptedModel([[task("nobody"), task("explore")], "done"], {"explore": ["found"]})
    missing, found = open_session(model).run("go").lanes
    assert (missing.agent, missing.status) == ("nobody", "failed")
    assert "Valid names" in missing.error
    assert found == anvil.LaneReport("explore", "completed")


def test_a_lanes_answer_is_bounded_like_any_result(delegate):
    (result,), _ = delegate([task()], ["x" * 200_000])
    assert len(result) <= 50_000


@pytest.mark.parametrize(("controls", "offered"), [(True, ("read_file",)), (False, ("read_file", "glob"))])
def test_a_call_narrows_tools_only_with_lane_controls_and_never_widens_them(delegate, controls, offered):
    call = task(permission_mode="inherit", tools=["Read", "write_file"])
    _, (request,) = delegate([call], ["ok"], {"tools": "Read, Glob"}, lane_controls=controls)
    assert request.tools == offered


def test_a_deadline_ends_one_lane_with_its_text_and_spares_the_one_queued_behind_it(delegate):
    def lane(request):
        if request.prompt == "stall" and request.turn:
            request.token.wait(PATIENCE)
        return ["so far", LOOK] if request.prompt == "stall" else "fine"

    (stalled, queued), _ = delegate([task(prompt="stall"), task()], lane, lane_timeout_secs=2, max_parallel=1)
    assert "deadline" in stalled
    assert "so far" in stalled
    assert queued == "fine"


def test_a_deadline_stands_still_while_the_user_is_asked(open_session, repo):
    def slow_user(request):
        threading.Event().wait(2.3)
        return "allow"

    call = task("general-purpose", permission_mode="inherit")
    model = ScriptedModel([call, "done"], {"general-purpose": [WRITE, "wrote"]})
    open_session(model, permission_mode="default", lane_timeout_secs=2).run("go", on_permission=slow_user)
    assert model.requests[-1].results == ("wrote",)


@pytest.mark.parametrize("controls", [False, True])
def test_a_definitions_token_budget_counts_only_with_lane_controls(delegate, controls):
    (result,), _ = delegate([task()], [LOOK, "ok"], {"token_budget": 1}, lane_controls=controls)
    assert ("token budget" in result) == controls


def test_a_lane_is_silent_without_lane_controls(open_session):
    model = ScriptedModel([task("explore"), "done"], {"explore": [["musing", LOOK], "found"]})
    inside = [type(event) for event in open_session(model).prompt("go") if event.lane]
    assert inside == [anvil.LaneStarted, anvil.LaneFinished]


def test_one_lane_can_be_watched_and_cancelled_alone(open_session):
    def lane(request):
        if request.prompt == "stall" and request.turn:
            request.token.wait(PATIENCE)
        return LOOK if request.prompt == "stall" else "fine"

    model = ScriptedModel([[task("explore", prompt="stall"), task("explore")], "done"], {"explore": lane})
    session = open_session(model, lane_controls=True)
    reply = session.prompt("go")
    for event in reply:
        if isinstance(event, anvil.CallFinished) and event.lane:
            session.cancel(lane="no such lane")
            session.cancel(lane=event.lane)
    assert reply.result().stop_reason == "end_turn"
    assert model.requests[-1].results == (
        "Error: The agent did not finish. It was cancelled.\n[This is lane 1.]",
        "fine\n[This is lane 2.]",
    )


def test_a_definitions_model_counts_only_through_the_aliases(open_session, model):
    model.script = scripts.in_turn(calls(scripts.task("a", "cheap"), scripts.task("b", "plain")))
    agents = [
        anvil.Agent("cheap", "c", "", model="Haiku"),
        anvil.Agent("plain", "p", "", model="openai::big"),
    ]
    open_session(agents=agents, model_aliases={"haiku": "openai::small"}).run("go")
    asked = {scripts.lane_of(request): request.body["model"] for request in model.requests}
    assert asked == {None: "test", "a": "small", "b": "test"}
