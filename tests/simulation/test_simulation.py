"""The quick run. ``python -m tests.simulation`` is the long one."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.__main__ import explore
from tests.simulation.faults import FAULTS
from tests.simulation.situations import situations
from tests.simulation.verdict import RULES, verdict
from tests.simulation.world import simulate

pytestmark = pytest.mark.slow

QUICK_RUNS = 600


@pytest.fixture(scope="module")
def histories():
    return [simulate(seed) for seed in range(QUICK_RUNS)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_the_rule_holds(rule, histories):
    for seed, history in enumerate(histories):
        broken = verdict(seed, history, [rule])
        assert not broken, broken


def test_the_quick_run_reaches_every_situation(histories):
    reached = Counter()
    for history in histories:
        reached.update(situations(history))
    assert {name: count for name, count in reached.items() if count < 3} == {}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_by_its_rule(fault, monkeypatch):
    rule, plant = FAULTS[fault]
    plant(monkeypatch)
    seed = next((seed for seed in range(QUICK_RUNS) if any(rule(simulate(seed)))), None)
    assert seed is not None
    monkeypatch.undo()
    assert not any(rule(simulate(seed)))


def test_every_rule_has_a_planted_fault():
    assert {rule for rule, _ in FAULTS.values()} == set(RULES)


def test_a_failure_names_its_rule_and_the_command_that_replays_it(monkeypatch):
    rule, plant = FAULTS["the_window_is_one_too_wide"]
    plant(monkeypatch)
    report = explore(QUICK_RUNS)
    *_, seed = report.partition("python -m tests.simulation --seed ")
    assert rule.__name__ in report
    assert verdict(seed, simulate(int(seed))) == report


def test_a_seed_gives_the_same_log_in_another_process(histories, pytestconfig):
    seed = max(range(QUICK_RUNS), key=lambda seed: len(histories[seed].log))
    command = [sys.executable, "-m", "tests.simulation", "--seed", str(seed)]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).splitlines()[1:]
    assert [line.partition(" s  ")[2] for line in printed] == [text for _, text in histories[seed].log]
