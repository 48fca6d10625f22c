"""The scripted model complains of every result that is out of place or untrue."""

import msgspec
import pytest

from benchmarks.rig.script import Script
from benchmarks.rig.work import Mixed


class Step:
    """The first step of a load, with the ``results`` of a faultless agent: a write, a read, lanes, a read."""

    def __init__(self, **settings):
        self._script = Script()
        work = msgspec.json.encode(Mixed(6, name="w", steps=1, **settings)).decode()
        talk, fault = self._send([{"role": "user", "content": work}])
        if fault:
            talk, _ = self._send([{"role": "user", "content": work}])
        calls = self._script.next_calls(talk)
        self.results = [
            {"role": "tool", "tool_call_id": f"w_1_{index}", "content": calls[f"w_1_{index}"].expect}
            for index in (7, 0, 1, 2, 3, 4, 5, 6, 8)
        ]

    def complaints(self):
        self._send([{"role": "assistant"}, *self.results])
        return "\n".join(self._script.log.wrong)

    def _send(self, messages):
        return self._script.hear(msgspec.json.encode({"messages": messages}))


@pytest.mark.parametrize("fault_rate", [0, 0.5])
def test_right_results_pass(fault_rate):
    assert not Step(fault_rate=fault_rate).complaints()


@pytest.mark.parametrize(
    "order",
    [
        pytest.param([1, 2, 3, 4, 5, 6, 7, 0, 8], id="as listed"),
        pytest.param([0, 1, 3, 2, 4, 5, 6, 7, 8], id="lanes as they ended"),
        pytest.param([0, 1, 2, 3, 4, 5, 6, 7], id="one lost"),
        pytest.param([0, 1, 2, 3, 4, 5, 6, 7, 8, 8], id="one twice"),
    ],
)
def test_a_wrong_order_is_caught(order):
    step = Step()
    step.results = [step.results[index] for index in order]
    assert "results came for the calls" in step.complaints()


@pytest.mark.parametrize(
    ("place", "content"),
    [
        pytest.param(0, "Error: The disk is full.", id="a failed write"),
        pytest.param(1, "Written by w at step -1.", id="a stale read"),
        pytest.param(2, "wl0x1 is done.", id="another lane's answer"),
        pytest.param(2, "Error: The agent did not finish.", id="a failure with no fault behind it"),
    ],
)
def test_wrong_content_is_caught(place, content):
    step = Step()
    step.results[place]["content"] = content
    assert f"gave {content!r}" in step.complaints()


def test_a_fault_that_is_not_reported_is_caught():
    step = Step(fault_rate=0.5)
    next(result for result in step.results if result["content"] == "Error:")["content"] = "All is well."
    assert "not 'Error:'" in step.complaints()
