"""What summaries, lanes and many tools cost on Claude: ``python -m benchmarks.cost --baseline PYTHON``."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.rig.billing import Bill, BillingServer, Json, Script
from benchmarks.rig.client import BenchmarkError

FILES = 100
FILE_TOKENS = 10_000
LANES = 6

# It uses only the public API, so that an older release can run it too.
PROGRAM = """
import sys
import anvil

def make(number):
    def tool(account: str, limit: int = 10) -> str:
        return "none"

    about = f"Look up the records of kind {number}." + " It takes an account and gives its latest." * 7
    return anvil.tool(name=f"look_up_records_{number}", description=about, read_only=True)(tool)

model, tools = "anthropic::claude-sonnet-5-6", [make(number) for number in range(int(sys.argv[1]))]
with anvil.Runtime(model=model, tools=tools, lane_controls=True, no_bifrost=True) as runtime:
    runtime.new_session(".").run("go")
"""


def _says(tokens: int) -> list[Json]:
    return [{"type": "text", "text": "word" * tokens}]


def _call(name: str, **arguments: object) -> Json:
    return {"type": "tool_use", "name": name, "input": arguments}


def _reads(first: int, count: int) -> list[Json]:
    return [_call("read_file", file_path=f"{number % FILES}.txt") for number in range(first, first + count)]


def _last_text(request: Json) -> str:
    return " ".join(block.get("text", "") for block in request["messages"][-1]["content"])


def filling_the_window() -> Script:
    """Read until the history is summarized, in 2,000 tokens."""
    starts, summaries = itertools.count(0, 4), []

    def script(request: Json) -> tuple[str, list[Json]]:
        if "Summarize" in _last_text(request):
            summaries.append(True)
            return "measured", _says(2000)
        return "root", _says(1) if summaries else _reads(next(starts), 4)

    return script


def six_lanes(*, fork: bool) -> Script:
    """The root reads 50,000 tokens. Each lane needs them too, and answers in 500."""
    more = {"fork": True} if fork else {}
    tasks = [
        _call("task", subagent_type="explore", description="Review", prompt=f"LANE {n}", **more)
        for n in range(LANES)
    ]
    root = iter([_reads(0, 5), tasks, _says(1)])

    def script(request: Json) -> tuple[str, list[Json]]:
        texts = (block.get("text", "") for message in request["messages"] for block in message["content"])
        if not any(text.startswith("LANE") for text in texts):
            return "root", next(root)
        has_read = sum(len(str(message)) for message in request["messages"]) > 5 * 4 * FILE_TOKENS * 0.95
        return "measured", _says(500) if has_read else _reads(0, 5)

    return script


def measure(python: str, script: Script, tools: int = 0) -> list[Bill]:
    with tempfile.TemporaryDirectory(prefix="anvil-bench-") as scratch, BillingServer(script) as server:
        (workspace := Path(scratch, "workspace")).mkdir()
        for number in range(FILES):
            (workspace / f"{number}.txt").write_text(f"{number:<79}\n" * (FILE_TOKENS * 4 // 80))
        environ = {"PATH": os.environ["PATH"], "HOME": scratch, "ANVIL_HOME": f"{scratch}/anvil"}
        environ |= {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}", "ANTHROPIC_API_KEY": "x"}
        subprocess.run(
            [python, "-c", PROGRAM, str(tools)], cwd=workspace, env=environ, check=True, timeout=300
        )
    if not (bills := [bill for bill in server.bills if bill.kind == "measured"]):
        raise BenchmarkError("The request that was to be measured never came.")
    return bills


def figures(python: str, *, fork: bool) -> dict[str, float]:
    summary, lanes = measure(python, filling_the_window()), measure(python, six_lanes(fork=fork))
    return {
        "A summary of a full window, in dollars": sum(bill.dollars for bill in summary),
        "Six lanes that need 50,000 tokens, in dollars": sum(bill.dollars for bill in lanes),
        "The first request with 200 tools, in bytes": measure(python, lambda _: ("measured", _says(1)), 200)[
            0
        ].size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline", metavar="PYTHON", help="has a release to compare with; its lanes are fresh"
    )
    baseline = parser.parse_args().baseline
    before = figures(os.path.abspath(baseline), fork=False) if baseline else {}
    for title, now in figures(sys.executable, fork=True).items():
        compared = f", against {before[title]:,.6g} ({now / before[title]:.1%})" if before else ""
        print(f"{title}: {now:,.6g}{compared}")


if __name__ == "__main__":
    main()
