"""The child process: reads one job from stdin, and prints its result or, with exit code 1, why it failed."""

from __future__ import annotations

import contextlib
import resource
import signal
import sys

import msgspec

from anvil.core.errors import explain
from anvil.tools.web.tools import DEADLINE_SECS, FetchJob, Job

MAX_MEMORY_BYTES = 1 << 30


def main() -> int:
    signal.alarm(DEADLINE_SECS + 1)  # In case the parent has been killed.
    try:
        text, code = _do(msgspec.json.decode(sys.stdin.buffer.read(), type=Job)), 0
    except MemoryError:
        text, code = "The page is too complex to read.", 1
    except Exception as error:
        text, code = explain(error), 1
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return code


def _do(job: Job) -> str:
    if isinstance(job, FetchJob):
        from anvil.tools.web.fetch import fetch

        with contextlib.suppress(ValueError):  # The limit is already lower, or this is macOS.
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        return fetch(job.call, job.settings, job.barred)
    from anvil.tools.web.search import search

    return search(job.call, job.search_url)


if __name__ == "__main__":
    sys.exit(main())
