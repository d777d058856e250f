"""Starts the engines' programs from fork_server.py, which has their imports done."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
from pathlib import Path

# A program's environment may differ from its server's in these, which no import reads.
READ_LATE = {"EXPERTD_SOCKET", "STANDIN_ALSO", "IN_PLACE_BYTES"}


def _pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class Forked:
    """As much of subprocess.Popen as a Program uses. It leads a session."""

    def __init__(self, reports):
        self._reports, self.returncode = reports, None
        self.pid = self._receive()

    def _receive(self):
        report = self._reports.recv(32)
        assert report, "the fork server has ended"
        return int(report)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = self._receive()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """Starts when it is first used, and only within `serving`."""

    def __init__(self, *modules):
        self._modules = modules
        self._python = self._env = self._process = self._requests = None

    @contextlib.contextmanager
    def serving(self, python, env):
        self._python, self._env = python, env
        try:
            yield
        finally:
            if self._process:
                self._requests.close()
                self._process.wait()
            self._env = self._process = None

    def suits(self, env):
        """Whether its imports are as a new interpreter's would be in that environment."""
        return self._env and {name for name, _ in env.items() ^ self._env.items()} <= READ_LATE

    def _start(self):
        self._requests, theirs = _pair()
        with theirs:
            script = Path(__file__).with_name("fork_server.py")
            self._process = subprocess.Popen(
                [self._python, script, str(theirs.fileno()), *self._modules],
                env=self._env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def fork(self, arguments, env, log, inside):
        """`arguments` are Python's, and `inside` is empty or from own_loopback()."""
        if not self._process:
            self._start()
        request = {
            "arguments": list(map(str, arguments)),
            "variables": {name: env[name] for name in READ_LATE & env.keys()},
            "namespaces_of": inside[1].removeprefix("-t") if "nsenter" in inside else None,
        }
        reports, theirs = _pair()
        with theirs:
            descriptors = log.fileno(), theirs.fileno()
            socket.send_fds(self._requests, [json.dumps(request).encode()], descriptors)
        return Forked(reports)
