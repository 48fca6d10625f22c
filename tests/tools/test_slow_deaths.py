"""A signal is only sent, and a process takes time to die. Whoever ends a group waits for all of it."""

import os
import shlex
import sys

import anyio
import psutil
import pytest

from anvil.core.cancel_token import CancelToken
from anvil.processes.async_child import AsyncChild
from anvil.processes.runner import ProcessRunner
from tests.support.waiting import PATIENCE, is_running

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")

# The kernel frees its memory before its locks and ports.
LARGE = """
import ctypes, mmap, os, signal, threading, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = mmap.mmap(-1, 128 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE)
def stay():
    print(os.getpid(), flush=True)
    os.close(1)
    time.sleep(60)
"""
PROGRAMS = {
    "one thread": LARGE + "stay()",
    "own group": LARGE + "os.setpgid(0, 0); stay()",
    "first thread gone": LARGE + "threading.Thread(target=stay).start(); ctypes.CDLL(None).pthread_exit(0)",
}


def by_a_worker(argv, folder):
    return ProcessRunner(os.environ).run(argv, cwd=folder, token=CancelToken(), timeout=PATIENCE).stdout


def by_the_event_loop(argv, folder):
    async def follow():
        child = AsyncChild(argv, folder, os.environ)
        async with child.running():
            return b"".join([chunk async for chunk in child.output()])

    return anyio.run(follow)


@pytest.mark.parametrize("follow", [by_a_worker, by_the_event_loop])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_what_a_program_left_behind_is_gone_once_it_was_ended(tmp_path, monkeypatch, follow, kind):
    for module in ("child", "async_child"):
        monkeypatch.setattr(f"anvil.processes.{module}.DYING_SECS", PATIENCE)
    left = shlex.join([sys.executable, "-S", "-c", PROGRAMS[kind]])
    pid = int(follow(["sh", "-c", f"({left} &) | head -n 1"], tmp_path))
    assert not is_running(pid)
