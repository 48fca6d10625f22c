import signal

import psutil
import pytest

from tests.support.model_server import HOLD, calls, delta, ending
from tests.support.scripts import in_turn, shell, task, write
from tests.support.waiting import PATIENCE, eventually, is_running

BYPASS = ("--permission-mode", "bypassPermissions")
STUBBORN = shell("trap '' TERM; sleep 100 & echo $! > pid.new; mv pid.new pid; wait")


def grandchild(repo):
    eventually((repo / "pid").exists)
    return int((repo / "pid").read_text())


@pytest.mark.parametrize("method", ["session/cancel", "session/close", "session/delete"])
def test_one_cancel_stops_every_lane_and_nothing_follows_the_response(launch, model, method):
    model.script = in_turn(calls(*map(task, range(9))), lanes=lambda *_: [HOLD])
    editor = launch()
    prompt = editor.begin()
    eventually(lambda: len(model.requests) == 7)
    editor.send(method=method, params={"sessionId": editor.session})
    assert prompt.result(PATIENCE)["stopReason"] == "cancelled"
    assert all(request.hung_up.wait(PATIENCE) for request in model.requests[1:])
    editor.quit()
    assert len(model.requests) == 7
    assert [card["status"] for card in editor.cards()] == ["failed"] * 9
    assert editor.frames[-1]["result"]["stopReason"] == "cancelled"


def test_a_cancel_ends_the_process_group_and_queued_writes_never_start(launch, model, repo):
    model.script = in_turn(calls(STUBBORN, write("late")))
    editor = launch(*BYPASS)
    first = editor.begin()
    pid = grandchild(repo)
    editor.cancel()
    assert editor.prompt("right after the cancel") == "end_turn"
    assert first.result(0)["stopReason"] == "cancelled"
    assert eventually(lambda: not is_running(pid))
    assert not (repo / "late").exists()
    assert "not run" in model.requests[-1].results[1]


def test_an_allow_that_comes_after_a_cancel_runs_nothing(launch, model, repo):
    model.script = in_turn(calls(write("late")))
    editor = launch()
    editor.choose = lambda params: None
    prompt = editor.begin()
    (question,) = eventually(lambda: editor.questions)
    editor.cancel()
    editor.answer(question, "allow")
    assert prompt.result(PATIENCE)["stopReason"] == "cancelled"
    assert editor.prompt() == "end_turn"
    assert not (repo / "late").exists()


def test_a_cancel_leaves_other_sessions_alone(launch, model):
    model.script = lambda request: [HOLD]
    editor = launch()
    first, one = editor.session, editor.begin()
    editor.open()
    two = editor.begin()
    eventually(lambda: len(model.requests) == 2)
    editor.cancel(first)
    assert one.result(PATIENCE)["stopReason"] == "cancelled"
    editor.call("session/list")
    assert not two.done()


@pytest.mark.parametrize(("how", "code"), [("end of input", 0), ("SIGTERM", 143)])
def test_exit_cancels_saves_and_ends_every_child(launch, model, repo, how, code):
    model.script = in_turn(calls(STUBBORN))
    editor = launch(*BYPASS)
    prompt = editor.begin()
    pid = grandchild(repo)
    if how == "SIGTERM":
        editor.process.send_signal(signal.SIGTERM)
        editor.process.wait(PATIENCE)
    assert editor.quit() == code
    assert prompt.result(0)["stopReason"] == "cancelled"
    assert eventually(lambda: not is_running(pid))
    later = launch(session=False)
    later.load(editor.session)
    assert later.cards() == [{**card, "sessionUpdate": "tool_call_update"} for card in editor.cards()]


def test_requests_that_came_just_before_the_end_of_input_are_answered(launch, repo):
    editor = launch(session=False)
    opened = editor.request("session/new", cwd=str(repo), mcpServers=[])
    assert editor.quit() == 0
    assert opened.result(0)["sessionId"]


def test_a_command_cannot_reach_the_protocol(launch, model):
    model.script = in_turn(calls(shell("cat; echo noise; ls /dev/fd")))
    assert launch(*BYPASS).prompt() == "end_turn"
    assert model.requests[1].results[0].split()[:5] == ["noise", "0", "1", "2", "3"]


class Flood:
    """A model that would send 15 MB of text, or text with no end, and counts how far it got."""

    PIECES = 1500

    def __init__(self, endless=False):
        self.sent, self._endless = 0, endless

    def __call__(self, request):
        while self._endless or self.sent < self.PIECES:
            yield delta(content="x" * 10_000)
            self.sent += 1
        yield from ending()

    def stalled(self):
        """Wait until it can send no more."""
        seen = []
        eventually(lambda: seen.append(self.sent) or (len(seen) > 60 and seen[-60] == self.sent > 0))


def test_a_client_that_stops_reading_stops_the_stream_but_not_a_cancel(launch, model):
    """The kernel may buffer tens of MB. A stream that was read on would fail at the limit of a reply."""
    model.script = flood = Flood(endless=True)
    editor = launch()
    editor.reading.clear()
    prompt = editor.begin()
    flood.stalled()
    assert not model.requests[0].hung_up.is_set()
    editor.cancel()
    assert model.requests[0].hung_up.wait(PATIENCE)
    editor.reading.set()
    assert prompt.result(PATIENCE)["stopReason"] == "cancelled"


def test_a_slow_client_loses_nothing_and_is_no_stalled_model(launch, model):
    model.script = flood = Flood()
    editor = launch("--llm-stall-timeout-secs", "2")
    editor.reading.clear()
    prompt = editor.begin()
    flood.stalled()
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(editor.process.pid).wait(2.2)
    editor.reading.set()
    assert prompt.result(PATIENCE)["stopReason"] == "end_turn"
    assert len(editor.text()) == Flood.PIECES * 10_000


def test_a_client_that_never_reads_does_not_keep_it_from_exiting(launch, model):
    model.script = flood = Flood()
    editor = launch()
    editor.reading.clear()
    editor.begin()
    flood.stalled()
    editor.process.stdin.close()
    assert editor.process.wait(PATIENCE) == 0
