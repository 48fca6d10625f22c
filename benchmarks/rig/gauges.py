"""What a process holds, as seen from outside it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


@dataclass
class Held:
    memory_mib: float  # Resident.
    threads: int
    descriptors: int


def held(pid: int) -> Held:
    process = psutil.Process(pid)
    return Held(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


@contextlib.contextmanager
def peak(pid: int, interval: float) -> Iterator[Held]:
    """The most of each, sampled every ``interval`` seconds while the block runs."""
    most = held(pid)

    def sample() -> None:
        now = held(pid)
        most.memory_mib = max(most.memory_mib, now.memory_mib)
        most.threads = max(most.threads, now.threads)
        most.descriptors = max(most.descriptors, now.descriptors)

    async def watch() -> None:
        with contextlib.suppress(psutil.Error):  # The client reports a process that has died.
            while True:
                await asyncio.sleep(interval)
                sample()

    watcher = asyncio.create_task(watch())
    try:
        yield most
        sample()
    finally:
        watcher.cancel()
