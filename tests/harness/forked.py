"""A rank's process that is forked from a server, because its imports take a second of CPU."""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

CONTEXT = multiprocessing.get_context("forkserver")


class ForkServer:
    """Imports the harness and `modules` when it is first used, and lasts as long as its owner.

    Its processes end without CUDA's exit handlers, so on a GPU host it serves only `with_gpu`.
    """

    def __init__(self, *modules, with_gpu=False):
        self.with_gpu = with_gpu
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload(["harness.worker", "harness.pool", "pytest", *modules])

    def chosen(self):
        """The processes of CONTEXT that start in the block are this server's."""
        # multiprocessing has one server of its own, and no argument that chooses another.
        connect = self._server.connect_to_new_process
        return mock.patch.object(forkserver, "connect_to_new_process", connect)

    def start(self, process):
        with self.chosen():
            process.start()


SERVER = ForkServer()


def _serve(connection, output, folders):
    from harness import worker  # Only here, because it loads the library.

    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.path[:0] = folders
    worker.serve(connection)


class Forked:
    """As much of subprocess.Popen as a Worker uses."""

    def __init__(self, server, connection, output, folders):
        # Of the standard library's files, only a Connection can be sent to the child.
        with Connection(os.dup(output.fileno())) as sendable:
            arguments = connection, sendable, folders
            self._process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            server.start(self._process)
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.poll()
