"""Worktree lanes, from the model's call to the files on disk."""

import contextlib
import threading

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.waiting import eventually


@contextlib.contextmanager
def opened(repo, count, lane, mode="acceptEdits", **options):
    """A session whose model starts one step of worktree lanes."""
    tasks = [
        Call("task", subagent_type="writer", description="Edit", prompt=str(n), permission_mode="worktree")
        for n in range(count)
    ]
    model = ScriptedModel([tasks, "Done."], agents={"writer": lane})
    writer = anvil.Agent(name="writer", description="Edits.", instructions="Edit.")
    with anvil.Runtime(
        model=model, agents=[writer], worktree_lanes=True, no_bifrost=True, **options
    ) as runtime:
        yield runtime.new_session(repo.folder, permission_mode=mode), model
    assert repo.is_tidy()


def write(name, content):
    return Call("write_file", file_path=name, content=content)


@pytest.mark.parametrize("first", ["0", "1"])
def test_the_result_does_not_depend_on_who_finishes_first(repo, first):
    together = threading.Barrier(2, timeout=20)

    def lane(request):
        if not request.turn:
            together.wait()
            return [write("sub/b.txt", request.prompt), write(f"only-{request.prompt}", "x")]
        if request.prompt != first:
            eventually(lambda: list(repo.places.data.glob("patches/*/*.patch")))
        return "Wrote it."

    with opened(repo, 2, lane) as (session, model):
        session.run("Go.")
    assert [result.startswith("Error:") for result in model.requests[-1].results] == [False, True]
    assert repo.read("sub/b.txt") == b"0"
    assert [path.name for path in repo.folder.glob("only-*")] == ["only-0"]


def test_the_user_is_asked_once_for_a_whole_change_and_a_refusal_keeps_the_patch(repo):
    asked, before = [], repo.contents()

    def reject(request):
        asked.append(len(request.diffs))
        return "reject"

    lane = [[write("a.txt", "1"), write("c.txt", "2")], "Wrote them."]
    with opened(repo, 1, lane, mode="default") as (session, model):
        session.run("Go.", on_permission=reject)
    (result,) = model.requests[-1].results
    assert asked == [2]
    assert result.startswith("Error:")
    assert repo.patch_in(result).exists()
    assert repo.contents() == before


def test_a_cancel_keeps_the_work_so_far_as_a_patch(repo):
    before = repo.contents()

    def lane(request):
        if request.turn:
            request.token.wait()
        return write("a.txt", "so far")

    with opened(repo, 1, lane) as (session, model):
        reply = session.prompt("Go.")
        eventually(lambda: any(request.turn for request in model.requests))
        reply.cancel()
        assert reply.result().stop_reason == "cancelled"
    (patch,) = repo.places.data.glob("patches/*/*.patch")
    assert "+so far" in patch.read_text()
    assert repo.contents() == before


@pytest.mark.parametrize(
    ("allowed", "name", "lands"),
    [
        ("Write", "new.txt", True),
        ("Edit", "a.txt", True),
        ("Edit", "new.txt", False),
        ("Write", ".agents/a", False),
    ],
)
def test_a_change_lands_unasked_if_an_allowed_tool_could_have_made_it(repo, allowed, name, lands):
    with opened(repo, 1, [write(name, "x"), "Wrote it."], mode="default", allow=[allowed]) as (session, _):
        assert (session.run("Go.").lanes[0].status == "completed") == lands
