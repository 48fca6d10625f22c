"""SIGKILL: at one chosen moment, and at a few random ones. ``kills`` has the long run."""

from tests.store import kills
from tests.store.stored import CHILDREN, lanes
from tests.support.model_server import HOLD, calls
from tests.support.scripts import in_turn, read, shell, task, write
from tests.support.waiting import eventually


def test_random_kills_lose_nothing_and_repeat_nothing(model, tmp_path):
    frames = kills.rehearse(tmp_path, model)
    phases = {kills.kill_and_continue(seed, tmp_path, model, frames) for seed in range(4)}
    assert len(phases) > 1


def test_a_running_call_is_interrupted_and_a_queued_one_was_not_run(launch, model, repo):
    first = launch("--permission-mode", "bypassPermissions")
    killer = f"echo ran >> log; kill -9 {first.process.pid}"
    model.script = in_turn(calls(read("done"), write("done"), shell(killer), write("never")))
    first.begin()
    eventually(first.process.poll)

    second = launch("--permission-mode", "bypassPermissions", session=False)
    second.load(first.session)
    assert [card["status"] for card in second.cards()] == ["completed", "failed", "failed", "failed"]
    assert second.prompt() == "end_turn"
    done, running, *queued = model.requests[-1].results
    assert not done.startswith("Error:")
    assert "Its effect is unknown" in running
    assert ["was not run" in result for result in queued] == [True, True]
    assert (repo / "log").read_text() == "ran\n"
    assert not (repo / "never").exists()


def test_a_killed_lane_keeps_the_calls_that_it_finished(launch, model):
    model.script = in_turn(
        calls(task("a", permission_mode="inherit")),
        lanes=lambda name, request: [HOLD] if request.turn else calls(write("a.txt")),
    )
    first = launch("--permission-mode", "acceptEdits")
    first.begin()
    eventually(lambda: len(model.requests) == 3)
    first.kill()

    second = launch("--lane-controls", session=False, capabilities=CHILDREN)
    second.load(first.session)
    (lane,) = lanes(second)
    assert [card["status"] for card in second.cards(lane)] == ["completed"]
    assert "Its effect is unknown" in str(second.cards()[0]["content"])
