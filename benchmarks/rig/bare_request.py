"""Prints the median seconds of an httpx request on an open connection. Run by path, with a URL and a size."""

import asyncio
import statistics
import sys
import time

import httpx


async def measure(url: str, body: bytes) -> float:
    times = []
    async with httpx.AsyncClient() as client:
        for _ in range(100):
            started = time.monotonic()
            (await client.post(url, content=body)).raise_for_status()
            times.append(time.monotonic() - started)
    return statistics.median(times)


if __name__ == "__main__":
    print(asyncio.run(measure(sys.argv[1], b"x" * int(sys.argv[2]))))
