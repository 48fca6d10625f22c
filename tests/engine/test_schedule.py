from hypothesis import given
from hypothesis import strategies as st

from anvil.core.values import Outcome
from anvil.engine.step_order import Schedule, dispatch_order


def drain(schedule):
    return list(iter(schedule.take, None))


def test_serial_calls_come_first_and_each_part_keeps_the_models_order():
    read_a, write_b, read_c, shell_d = range(4)
    assert dispatch_order([True, False, True, False]) == [write_b, shell_d, read_a, read_c]


def test_the_seventh_call_starts_when_any_of_six_ends():
    schedule = Schedule([True] * 8, max_parallel=6)
    assert drain(schedule) == [0, 1, 2, 3, 4, 5]
    schedule.record(3, Outcome("3"))
    assert drain(schedule) == [6]


def test_a_halt_starts_nothing_more_and_leaves_those_calls_without_an_outcome():
    schedule = Schedule([False, False, True], max_parallel=6)
    assert drain(schedule) == [0]
    schedule.halt()
    assert not schedule.finished
    schedule.record(0, Outcome("0"))
    assert drain(schedule) == []
    assert schedule.finished
    assert schedule.outcomes == [Outcome("0"), None, None]


@given(st.integers(0, 5), st.integers(0, 15), st.integers(1, 8), st.data())
def test_any_order_of_completion_keeps_every_rule(serial, safe, max_parallel, data):
    total = serial + safe
    landing = data.draw(st.sets(st.sampled_from(range(serial, total)))) if safe else set()
    schedule = Schedule([False] * serial + [True] * safe, max_parallel)
    started, running = [], set()
    while not schedule.finished:
        for index in drain(schedule):
            started.append(index)
            running.add(index)
        if min(running) < serial or len(started) > total:
            assert len(running) == 1
        else:
            assert len(running) == max_parallel or (len(running) < max_parallel and len(started) == total)
        index = data.draw(st.sampled_from(sorted(running)))
        running.remove(index)
        if index in landing and started.count(index) == 1:
            schedule.defer(index)
        else:
            schedule.record(index, Outcome(str(index)))
    assert started == [*range(total), *sorted(landing)]
    assert schedule.outcomes == [Outcome(str(index)) for index in range(total)]
