import asyncio
import dataclasses
import threading
from pathlib import Path
from typing import Literal

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import calls
from tests.support.scripts import in_turn
from tests.support.waiting import PATIENCE, eventually


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


def test_a_tool_is_described_by_its_hints_and_docstring_and_gets_converted_arguments(open_session, model):
    @anvil.tool(read_only=True)
    def plot(at: Point, /, style: Literal["dot", "cross"] = "dot", *, token: anvil.CancelToken) -> dict:
        """Plot a point."""
        return {"at": at, "style": style, "cancelled": token.cancelled}

    good, bad = {"at": {"x": "3", "y": 4}, "style": None, "unknown": None}, {"at": {"x": "left"}}
    model.script = in_turn(calls(("plot", good), ("plot", bad), ("plot", {})))
    open_session(tools=[plot]).run("go")
    spec = model.requests[0].tools["plot"]
    assert spec["description"] == "Plot a point."
    assert (list(spec["parameters"]["properties"]), spec["parameters"]["required"]) == (
        ["at", "style"],
        ["at"],
    )
    assert spec["parameters"]["$defs"]["Point"]["required"] == ["x"]
    done, invalid, missing = model.requests[1].results
    assert done == '{"at":{"x":3,"y":4},"style":"dot","cancelled":false}'
    assert invalid.startswith("Error: Invalid argument at")
    assert "required" in missing


def test_paths_methods_and_hints_written_as_text_work(open_session):
    class Files:
        def suffix(self, path: "Path") -> "OnlyForTypeCheckers":  # noqa: F821
            return path.suffix

    model = ScriptedModel([[Call("suffix", path="a.txt"), Call("suffix", path=[])], "done"])
    open_session(model, tools=[Files().suffix]).run("go")
    assert [result[:23] for result in model.requests[-1].results] == [".txt", "Error: Invalid argument"]


@pytest.mark.parametrize(
    "value",
    [{"a": "\ud800"}, anvil.Image("image/png", b"raw"), (word for word in "ab"), map(str, "ab")],
    ids=["surrogate", "bytes", "generator", "map"],
)
def test_a_result_that_cannot_be_used_says_that_the_call_ran(open_session, value):
    def act():
        return value

    model = ScriptedModel([Call("act"), "done"])
    open_session(model, tools=[act]).run("go")
    assert model.requests[-1].results[0].startswith("Error: The call ran, but its result cannot be used.")


def test_a_decorated_function_can_still_be_called():
    @anvil.tool
    def double(number: int) -> int:
        return 2 * number

    assert (double(4), double.__name__) == (8, "double")


def test_async_tools_run_side_by_side(open_session):
    together = threading.Barrier(3, timeout=PATIENCE)

    @anvil.tool(read_only=True)
    async def meet() -> str:
        await asyncio.to_thread(together.wait)
        return "met"

    model = ScriptedModel([[Call("meet")] * 3, "done"])
    open_session(model, tools=[meet]).run("go")
    assert model.requests[-1].results == ("met",) * 3


def test_a_cancel_reaches_an_async_tool(open_session):
    started, cleaned_up = threading.Event(), threading.Event()

    async def hang() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cleaned_up.set()

    reply = open_session(ScriptedModel([Call("hang")]), tools=[hang]).prompt("go")
    assert started.wait(PATIENCE)
    reply.cancel()
    assert reply.result().stop_reason == "cancelled"
    assert cleaned_up.is_set()


def test_a_tool_that_is_not_read_only_asks_and_is_kept_from_read_only_lanes(open_session):
    stamps, asked = [], []

    def stamp() -> None:
        stamps.append(1)

    def allow(request):
        asked.append(request.options["allow_always"])
        return "allow_always"

    task = Call("task", subagent_type="general-purpose", description="job", prompt="go")
    model = ScriptedModel(
        [Call("stamp"), "no", [Call("stamp")] * 2, task, "yes"], {"general-purpose": ["ok"]}
    )
    session = open_session(model, tools=[stamp], permission_mode="default")
    session.run("without on_permission")
    assert stamps == []
    session.run("with it", on_permission=allow)
    assert (stamps, asked) == ([1, 1], ["Always allow the tool stamp"])
    assert "stamp" not in model.requests[-2].tools


def test_an_abandoned_mutation_fails_serial_calls_until_it_ends(open_session, repo):
    started, release = threading.Event(), threading.Event()

    def stuck() -> str:
        started.set()
        release.wait(PATIENCE)
        return "late"

    def script(request):
        step = [Call("write_file", file_path="made", content="x"), Call("list_directory", path=".")]
        return "done" if request.turn else Call("stuck") if request.prompt == "first" else step

    model = ScriptedModel(script)
    session = open_session(model, tools=[stuck])
    reply = session.prompt("first")
    assert started.wait(PATIENCE)
    reply.cancel()
    (finished,) = [event for event in reply if isinstance(event, anvil.CallFinished)]
    assert "effect is unknown" in finished.text
    session.run("second")
    write, read = model.requests[-1].results
    assert "abandoned stuck call is still running" in write
    assert not read.startswith("Error:")
    release.set()
    assert eventually(lambda: session.run("third") and (repo / "made").exists())


def untyped(value): ...
def variadic(*values: int): ...
def unresolved(value: "Missing"): ...  # noqa: F821
def opaque(value: threading.Thread): ...
def generator():
    yield


@pytest.mark.parametrize("function", [untyped, variadic, unresolved, opaque, generator, lambda: 1, "text"])
def test_a_function_that_cannot_be_a_tool_is_refused_at_once(function):
    with pytest.raises(anvil.UsageError):
        anvil.tool(function)


def test_names_must_be_distinct_but_a_built_in_can_be_replaced(open_session):
    def edit() -> None: ...

    with pytest.raises(anvil.UsageError, match="built-in"):
        anvil.Runtime(tools=[edit])
    with pytest.raises(anvil.UsageError, match="Two tools"):
        anvil.Runtime(tools=[edit, edit], builtin_tools=[])
    model = ScriptedModel(["ok"])
    open_session(model, tools=[edit], builtin_tools=["Read"]).run("go")
    assert model.requests[0].tools == ("read_file", "edit")
