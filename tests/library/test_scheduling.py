"""The order of a step, on real threads. Barriers prove that calls overlap."""

import threading

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.waiting import PATIENCE


def task(prompt, **more):
    return Call("task", subagent_type="general-purpose", description="job", prompt=prompt, **more)


def test_a_read_sees_a_write_that_the_model_listed_after_it(open_session, repo):
    (repo / "a").write_text("old")
    step = [
        Call("read_file", file_path="a"),
        Call("write_file", file_path="a", content="new"),
        Call("run_shell_command", command="echo ' and more' >> a; echo ran"),
    ]
    model = ScriptedModel([step, "done"])
    open_session(model, store=True).run("go")
    _, command, read = model.requests[-1].results
    assert (command.strip(), read.strip()) == ("ran", "new and more")


@pytest.mark.parametrize(
    ("options", "window"), [({}, 6), ({"max_parallel": 2}, 2), ({"max_parallel": 12}, 12)]
)
def test_the_window_is_filled_and_never_exceeded(open_session, options, window):
    together = threading.Barrier(window, timeout=PATIENCE)

    @anvil.tool(read_only=True)
    def meet(number: int) -> int:
        together.wait()
        return number

    model = ScriptedModel([[Call("meet", number=n) for n in range(2 * window)], "done"])
    in_flight = peak = 0
    for event in open_session(model, tools=[meet], **options).prompt("go"):
        in_flight += isinstance(event, anvil.CallStarted) - isinstance(event, anvil.CallFinished)
        peak = max(peak, in_flight)
    assert peak == window
    assert model.requests[-1].results == tuple(map(str, range(2 * window)))


def test_results_keep_dispatch_order_when_the_first_call_ends_last(open_session):
    last_ran = threading.Event()

    @anvil.tool(read_only=True)
    def work(number: int) -> str:
        if number == 8:
            last_ran.set()
        return f"{number}" if number or last_ran.wait(PATIENCE) else "the window did not slide"

    model = ScriptedModel([[Call("work", number=n) for n in range(9)], "done"])
    open_session(model, tools=[work]).run("go")
    assert model.requests[-1].results == tuple("012345678")


def test_six_lanes_of_six_calls_all_run_at_once(open_session):
    everyone = threading.Barrier(36, timeout=PATIENCE)

    @anvil.tool(read_only=True)
    def meet() -> str:
        everyone.wait()
        return "x"

    def lane(request):
        return "".join(request.results) if request.turn else [Call("meet")] * 6

    model = ScriptedModel([[task("go")] * 6, "done"], {"general-purpose": lane})
    open_session(model, tools=[meet]).run("go")
    assert model.requests[-1].results == ("xxxxxx",) * 6


def test_inherit_lanes_are_serial_and_go_before_read_only_ones(open_session):
    step = [
        task("reader"),
        task("first", permission_mode="inherit"),
        task("second", permission_mode="inherit"),
    ]
    model = ScriptedModel([step, "done"], {"general-purpose": lambda request: request.prompt})
    events = [
        e for e in open_session(model).prompt("go") if isinstance(e, anvil.LaneStarted | anvil.LaneFinished)
    ]
    assert [type(event) for event in events] == [anvil.LaneStarted, anvil.LaneFinished] * 3
    assert model.requests[-1].results == ("first", "second", "reader")


def test_every_kind_of_failure_leaves_its_siblings_alone(open_session, repo):
    @anvil.tool(read_only=True)
    def fail(how: str) -> str:
        raise {"exit": SystemExit(3), "interrupt": KeyboardInterrupt(), "bug": KeyError("k")}[how]

    (repo / "a").write_text("fine")
    failing = [
        Call("nonesuch"),
        Call("read_file"),
        *(Call("fail", how=how) for how in ("exit", "interrupt", "bug")),
    ]
    model = ScriptedModel([[*failing, Call("read_file", file_path="a")], "done"])
    assert open_session(model, tools=[fail]).run("go").text == "done"
    *failures, fine = model.requests[-1].results
    causes = ["nonesuch", "file_path", "SystemExit", "KeyboardInterrupt", "KeyError"]
    assert all(
        text.startswith("Error:") and cause in text for text, cause in zip(failures, causes, strict=True)
    )
    assert fine == "fine"
