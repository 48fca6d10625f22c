"""Times the discovery of agents: ``python -m benchmarks.discovery``.

The first scan runs in a new process, so it includes loading the YAML parser.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from anvil.catalog.discovery import Discovery
from anvil.config.settings import Settings

PROSE = "Reviews a change for defects in area {number} and reports each with its file and line. " * 3
EXAMPLE = '<example>\nContext: a change is ready\nuser: "Check it"\nassistant: "Starting."\n</example>\n' * 4
HEADERS = [
    *[f"description: {PROSE}\ntools: Read, Grep, Glob, Bash\nmodel: sonnet"] * 4,
    f"description: {PROSE}",
    f"description: {PROSE}Examples:\n{EXAMPLE}tools: Read, Grep\ncolor: blue",
    f'description: "{PROSE}"\ntools: Read, Write, Edit\nmodel: inherit',
    f'description: {PROSE}\ntools: ["Read", "Grep", "Glob"]',
    f"description: {PROSE}\ntools:\n  - Read\n  - Grep\n  - WebFetch\nmaxTurns: 20",
    f"description: |\n  {PROSE}\n  {PROSE}\ndisallowedTools: Write, Edit",
]
BODY = "Read the code before you judge it, and say what you could not confirm.\n" * 80


def write_agents(project: Path, count: int) -> None:
    folder = project / ".claude/agents"
    folder.mkdir(parents=True)
    for number in range(count):
        header = HEADERS[number % len(HEADERS)].format(number=number)
        (folder / f"agent-{number}.md").write_text(f"---\nname: agent-{number}\n{header}\n---\n{BODY}")


def time_scans(project: Path) -> None:
    discovery = Discovery(Settings(no_bundled_agents=True), home=None)
    times = []
    for _ in range(21):
        started = time.perf_counter()
        catalog = discovery.scan(project)
        times.append((time.perf_counter() - started) * 1000)
    assert not catalog.diagnostics, catalog.diagnostics
    first, later = times[0], statistics.median(times[1:])
    print(f"{len(catalog.agents):>5} agents: first scan {first:7.1f} ms, later scans {later:5.1f} ms")


def main() -> None:
    for count in (200, 2000):
        with tempfile.TemporaryDirectory() as project:
            write_agents(Path(project), count)
            subprocess.run([sys.executable, "-m", "benchmarks.discovery", project], check=True)


if __name__ == "__main__":
    time_scans(Path(sys.argv[1])) if sys.argv[1:] else main()
