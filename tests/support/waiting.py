"""Waiting for something that another thread or process does."""

import time

import psutil

PATIENCE = 45  # Under the 60 s for which the stuck commands and servers of the tests sleep.


def eventually(condition, patience=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def is_running(pid):
    """A process shows as a zombie when its first thread ends, but holds its locks until the last does."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
