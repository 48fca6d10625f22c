"""The memory that Anvil adds to read a window of a huge file, or to run a command that prints as much."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.rig import command
from benchmarks.rig.bench import Bench
from benchmarks.rig.gauges import held, peak
from benchmarks.rig.report import Report
from benchmarks.rig.work import Call, Fixed

LINE = "x" * 99 + "\n"
LINES_PER_MB = 10_000
LAST_LINE = "The last line.\n"


def write_huge_file(path: Path, megabytes: int) -> None:
    with path.open("w") as file:
        file.writelines([LINE * LINES_PER_MB] * megabytes)
        file.write(LAST_LINE)


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    write_huge_file(bench.workspace / "huge.txt", options.megabytes)
    window = {"file_path": "huge.txt", "offset": options.megabytes * LINES_PER_MB - 99, "limit": 100}
    calls = {
        "read_file, the last 100 lines": Call("read_file", window, LINE * 99 + LAST_LINE, is_prefix=True),
        "run_shell_command, cat": Call(
            "run_shell_command", {"command": "cat huge.txt", "timeout": 600_000}, LINE, is_prefix=True
        ),
    }
    for name, call in calls.items():
        async with bench.warm(bench.anvil) as client:
            session = await client.open()
            before = held(client.pid).memory_mib
            with peak(client.pid, 0.002) as most:
                seconds = await client.run(session, Fixed([call], steps=1))
        report.add(
            f"{options.megabytes:,} MB",
            call=name,
            seconds=seconds,
            before_mib=before,
            peak_mib=most.memory_mib,
            added_mib=most.memory_mib - before,
        )


def main() -> None:
    parser = command.new_parser(__doc__)
    parser.add_argument("--megabytes", type=command.positive, default=1000, help="the size of the file")
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
