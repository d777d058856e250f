"""A rank's process that is forked from a server, because its imports take a second of CPU."""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing.connection import Connection

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["harness.worker", "harness.pool", "pytest"])


def _serve(connection, output, folders):
    from harness import worker  # Only here, because it loads the library.

    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.path[:0] = folders
    worker.serve(connection)


class Forked:
    """As much of subprocess.Popen as a Worker uses."""

    def __init__(self, connection, output, folders):
        # Of the standard library's files, only a Connection can be sent to the child.
        with Connection(os.dup(output.fileno())) as sendable:
            arguments = connection, sendable, folders
            self._process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.poll()
