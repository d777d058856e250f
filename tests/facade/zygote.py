"""Forks ranks from one process that has imported torch, which takes seconds of CPU.

The harness's own server stays without it, so that other tests' ranks stay small.
"""

import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection

from harness.forked import CONTEXT


def _serve(requests):
    import expertd.deep_ep  # noqa: F401
    from harness import worker

    while True:
        try:
            request = requests.recv()
        except EOFError:
            os._exit(0)
        if isinstance(request, int):
            pid, status = os.waitpid(request, os.WNOHANG)
            requests.send(os.waitstatus_to_exitcode(status) if pid else None)
            continue
        connection, output = (reduction.recv_handle(requests) for _ in range(2))
        if not (pid := os.fork()):
            requests.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            sys.path[:0] = request
            worker.serve(Connection(connection))
            os._exit(0)
        os.close(connection)
        os.close(output)
        requests.send(pid)


class Zygote:
    def __init__(self):
        self._requests = self._process = None

    def ask(self, request, *descriptors):
        if self._process is None:
            self._requests, theirs = Pipe()
            with theirs:
                self._process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
                self._process.start()
        self._requests.send(request)
        for descriptor in descriptors:
            reduction.send_handle(self._requests, descriptor, self._process.pid)
        return self._requests.recv()

    def fork(self, connection, output, folders):
        """Stands in for harness.forked.Forked."""
        return Child(self, self.ask(folders, connection.fileno(), output.fileno()))

    def close(self):
        if self._process is not None:
            self._requests.close()
            self._process.join()


class Child:
    def __init__(self, zygote, pid):
        self._zygote, self.pid, self._status = zygote, pid, None

    def poll(self):
        if self._status is None:
            self._status = self._zygote.ask(self.pid)
        return self._status

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(0.01)
        return self.poll()
