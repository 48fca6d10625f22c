"""Awaiting a prompt, cancelling it through its task, and what a tool sees of its caller."""

import asyncio
import contextvars
import queue
import sys
import threading
import types

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import says

USER = contextvars.ContextVar("user", default="nobody")
WRITE = Call("write_file", file_path="a", content="a")


@anvil.tool(read_only=True)
def who() -> str:
    name = USER.get()
    USER.set("changed by a tool")
    return name


def echo(request):
    return request.results[0] if request.turn else Call("who")


def test_each_prompt_has_its_own_callers_variables_in_lanes_too(open_session):
    def script(request):
        task = Call("task", subagent_type="asker", description="ask", prompt="ask")
        return " ".join(request.results) if request.turn else [Call("who"), task]

    events, asker = queue.SimpleQueue(), anvil.Agent("asker", "Asks.", "Ask.", tools=["who"])
    model, sink = ScriptedModel(script, {"asker": echo}), types.SimpleNamespace(tell=events.put)
    session = open_session(model, tools=[who], agents=[asker], sink=sink)

    def run_as(name):
        USER.set(name)
        return session.run("go").text, USER.get()

    for name in ("first", "second"):
        assert contextvars.Context().run(run_as, name) == (f"{name} {name}", name)
    session.ref.tell(anvil.Prompt("go"))
    ends = (event for event in iter(events.get, None) if isinstance(event, anvil.PromptFinished))
    assert [next(ends).result.text for _ in range(3)][-1] == "nobody nobody"


def test_tools_of_concurrent_prompts_share_the_callers_loop(open_session):
    async def main():
        both = asyncio.Barrier(2)

        @anvil.tool(read_only=True, name="who")
        async def meet() -> str:
            await both.wait()
            return USER.get()

        async def serve(name):
            USER.set(name)
            return (await open_session(ScriptedModel(echo), tools=[meet]).arun("go")).text

        return await asyncio.gather(serve("a"), serve("b"))

    assert asyncio.run(main()) == ["a", "b"]


def test_a_blocking_run_inside_a_loop_gives_an_async_tool_another_loop(open_session):
    @anvil.tool(read_only=True, name="who")
    async def ask() -> str:
        return USER.get()

    async def main():
        USER.set("a")
        return open_session(ScriptedModel(echo), tools=[ask]).run("go").text

    assert asyncio.run(main()) == "a"


async def iterate(session):
    async for _ in session.prompt("go"):
        pass


async def wait(session):
    await session.prompt("go")


@pytest.mark.parametrize("use", [lambda session: session.arun("go"), wait, iterate])
def test_cancelling_the_task_ends_the_prompt_and_its_tool_first(open_session, use):
    began, cleaned = threading.Event(), []

    @anvil.tool(read_only=True)
    async def hang() -> None:
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def main():
        session = open_session(ScriptedModel([Call("hang"), "next"]), tools=[hang])
        task = asyncio.create_task(use(session))
        await asyncio.to_thread(began.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert cleaned
        return await session.prompt("again")

    assert asyncio.run(main()).stop_reason != "cancelled"


def test_a_tool_that_exits_does_not_stop_the_callers_loop(open_session):
    @anvil.tool(read_only=True, name="who")
    async def leave() -> None:
        sys.exit(3)

    assert "SystemExit" in asyncio.run(open_session(ScriptedModel(echo), tools=[leave]).arun("go")).text


def test_a_failed_prompt_raises(open_session):
    with pytest.raises(anvil.PromptError, match="down"):
        asyncio.run(wait(open_session(ScriptedModel([RuntimeError("down")]))))


async def allow(request):
    return "allow"


@pytest.mark.parametrize(("decide", "is_written"), [(None, False), (lambda _: "allow", True), (allow, True)])
def test_permission_is_asked_of_a_plain_or_an_async_function(open_session, repo, decide, is_written):
    session = open_session(ScriptedModel([WRITE, "done"]), permission_mode="default")
    asyncio.run(session.arun("go", on_permission=decide))
    assert (repo / "a").exists() == is_written


def test_a_cancel_does_not_wait_for_an_answer_and_a_failing_answer_cancels(open_session, repo):
    session = open_session(ScriptedModel(lambda _: WRITE), permission_mode="default")

    async def never(request):
        session.cancel()
        await asyncio.Event().wait()

    assert asyncio.run(session.arun("go", on_permission=never)).stop_reason == "cancelled"
    with pytest.raises(ZeroDivisionError):
        asyncio.run(session.arun("go", on_permission=lambda _: 1 / 0))
    assert not (repo / "a").exists()


def test_cancelling_the_task_during_a_request_frees_the_session(open_session, model):
    asked, ended = threading.Event(), threading.Event()

    def script(request):
        if not asked.is_set():
            asked.set()
            ended.wait()
        return says("next")

    async def main():
        task = asyncio.create_task(session.arun("go"))
        await asyncio.to_thread(asked.wait)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), (await session.arun("again")).text

    model.script, session = script, open_session()
    try:
        assert asyncio.run(main()) == (True, "next")
    finally:
        ended.set()
