"""The long run, and the replay of one seed."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.situations import situations
from tests.simulation.verdict import verdict
from tests.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--runs", type=int, default=10_000, help="try this many seeds, counting from 0")
    choice.add_argument("--seed", type=int, help="replay this seed, and print its log")
    arguments = parser.parse_args()
    return explore(arguments.runs) if arguments.seed is None else replay(arguments.seed)


def explore(runs):
    began, reached = time.monotonic(), Counter()
    for seed in range(runs):
        history = simulate(seed)
        if broken := verdict(seed, history):
            return broken
        reached.update(situations(history))
    for name, count in reached.items():
        print(f"{count:>9,}  {name}")
    print(f"{runs:,} schedules, no violation, {time.monotonic() - began:.0f} s")
    return None


def replay(seed):
    history = simulate(seed)
    print(history.scenario)
    for moment, (seconds, text) in enumerate(history.log):
        print(f"{moment:>5} {seconds:>8.3f} s  {text}", flush=True)
    return verdict(seed, history) or None


if __name__ == "__main__":
    sys.exit(main())
