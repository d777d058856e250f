"""Signals that have taken effect when the call returns."""

import contextlib
import os
import signal
import time
from pathlib import Path

TIMEOUT = 30


def _has_running_threads(pid):
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[0] not in "TtZX":
                return True
    return False


def send(pid, number):
    """After a SIGSTOP, threads run on until the one that was chosen to take it gets a core."""
    os.kill(pid, number)
    deadline = time.monotonic() + TIMEOUT
    while number == signal.SIGSTOP and _has_running_threads(pid):
        assert time.monotonic() < deadline, f"process {pid} did not stop"
        time.sleep(0.001)
