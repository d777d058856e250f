"""Usage: python _keeper.py OWNER_PID FOLDER COMMAND...

Runs a daemon until its owner writes to our input, closes it or dies, then removes its folder.

The kernel's parent-death signal alone would not do. It comes when the *thread* that started a
process ends, and it removes no folder. This runs as a script, so it imports nothing of expertd.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10


def _keep(owner: int, command: list[str]) -> None:
    keeper, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def die_with_keeper() -> None:
        if prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) or os.getppid() != keeper:
            os._exit(1)

    daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_keeper)
    try:
        # The owner's forked children hold the pipe open, so its end is not enough to go by.
        while daemon.poll() is None and os.getppid() == owner:
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                break
    finally:
        daemon.terminate()
        try:
            daemon.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _keep(int(sys.argv[1]), sys.argv[3:])
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
