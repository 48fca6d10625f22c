"""Each benchmark, at a tiny size. No figure is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.bubblewrap import require_bubblewrap

ROOT = Path(__file__).parents[2]
TINY_LOAD = "--sessions 1 --lanes 2 --steps 1 --latency-ms 0 --via acp"


@pytest.fixture
def benchmark_run(tmp_path):
    """Returns the finished process and its JSON."""

    def run(name, flags, *more):
        figures = tmp_path / "figures.json"
        command = [sys.executable, "-m", f"benchmarks.{name}", *flags.split(), *more, "--json", figures]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done, json.loads(figures.read_text())

    return run


@pytest.mark.parametrize(
    ("name", "flags", "rows"),
    [
        ("overhead", "--runs 1 --steps 2 --chunks 10", [8, 4]),
        ("store", "--runs 1 --steps 2 --lengths 12", [2, 2, 1]),
        ("large_store", "--sessions 10 --megabytes 1", [1, 1]),
        ("tools", "--runs 1 --steps 2 --sessions 2 --descriptors 100", [2, 1]),
        ("rules", "--calls 2 --steps 2 --runs 1", [7, 3]),
        ("batch", "--counts 2 --repo-jobs 2 --busy-jobs 2 --steps 1", [2, 1, 2]),
        ("batch_kills", "--kills 3 --jobs 12", [1, 1]),
        ("undo", "--files 30 --runs 1", [5, 1]),
        ("chat", "--runs 1 --chunks 2000", [1, 4]),
        ("big_output", "--megabytes 1", [2]),
        ("sandbox", "--files 6 --ignored 2 --commands 1 --model-secs 0 --check-secs 0 --megabytes 1", [10]),
        ("soak", "--idle 2 --prompts 10 --long-session 2 --via library", [3, 1, 2]),
    ],
)
def test_a_benchmark_prints_and_saves_its_tables(benchmark_run, name, flags, rows):
    if name == "sandbox":
        require_bubblewrap()
    done, figures = benchmark_run(name, flags)
    assert done.returncode == 0, done.stderr
    assert [len(table) for table in figures["tables"].values()] == rows
    assert all(text in done.stdout for text in (figures["machine"], *figures["tables"]))


def test_the_load_test_passes_both_ways_under_faults(benchmark_run):
    done, figures = benchmark_run("load", "--sessions 2 --lanes 7 --steps 1 --latency-ms 0 --fault-rate 0.3")
    assert done.returncode == 0, done.stderr
    [rows] = figures["tables"].values()
    assert [row["via"] for row in rows] == ["acp", "library"]
    assert all(row["faults"] for row in rows)


def test_the_load_test_draws_a_plot(benchmark_run, tmp_path):
    pytest.importorskip("matplotlib")
    benchmark_run("load", TINY_LOAD, "--plot", tmp_path / "load.svg")
    assert "Peak memory" in (tmp_path / "load.svg").read_text()


def test_the_load_test_fails_an_anvil_whose_writes_go_astray(benchmark_run, tmp_path):
    faulty = tmp_path / "anvil"
    faulty.write_text(
        f"#!{sys.executable}\n"
        "import os\n"
        "from anvil.cli.main import main\n"
        "os.replace = lambda draft, target: open(target, 'w').close()\n"
        "main()\n"
    )
    faulty.chmod(0o755)
    done, figures = benchmark_run("load", TINY_LOAD, "--command", faulty)
    assert done.returncode == 1
    assert "Wrong results" in figures["error"]
    assert "(read_file) gave" in done.stderr


def test_the_load_test_stops_at_its_time_limit(benchmark_run):
    done, figures = benchmark_run("load", "--sessions 1 --latency-ms 60000 --time-limit 2")
    assert done.returncode == 1
    assert figures["error"] == "The time limit of 2 s was reached."
