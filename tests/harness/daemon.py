"""A private expertd, on its own socket and a free loopback port."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from harness import signals
from harness.build import BIN, DAEMON, WRAPPER

READY = re.compile(r'ready: socket .*, gRPC ([^\s"]+)("})?\n')
TIMEOUT = 30
# By default expertctl gives a daemon 5 s, and its peers half of that.
PATIENTLY = ("--timeout", TIMEOUT - 5)


def memory_kib(pid):
    """The sizes in /proc that this kernel gives, such as VmRSS, by name."""
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: int(kib) for name, kib in re.findall(r"^(\w+):\s+(\d+) kB", status, re.M)}


def cpu_seconds(pid):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def thread_names(pid):
    names = []
    for comm in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(comm.read_text().strip())
    return names


class Daemon:
    """Serves once constructed. Leaving a `with` block stops it.

    `inside` enters its namespaces: a prefix for expertctl too.
    """

    def __init__(
        self, *flags, env=None, prefix=(), listen="127.0.0.1:0", inside=(), program=DAEMON
    ):
        self.inside, self._program = inside, program
        # Not pytest's tmp_path: a socket's path must fit in 108 bytes.
        self.directory = Path(tempfile.mkdtemp(prefix="xpd-"))
        self.socket = str(self.directory / "expertd.sock")
        self._log = self.directory / "log"
        self._final_log = None
        self._flags, self._env, self._prefix, self.address = flags, env, prefix, listen
        self.begin()

    def begin(self, listen=None):
        """Starts a process on the socket, by default at the address of the one before."""
        flags = ["--socket", self.socket, "--listen", listen or self.address, *self._flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.inside, *self._prefix, *WRAPPER, self._program, *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(self._env or {})},
            )
        self.pid = self.process.pid
        deadline = time.monotonic() + TIMEOUT
        while not (ready := READY.search(self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"expertd did not start:\n{self.log()}")
            time.sleep(0.005)
        self.address = ready.group(1)
        if WRAPPER or self._prefix:
            self.pid = self._serving_pid()

    def end(self, number):
        """Ends the process with a signal, and leaves its folder for a successor."""
        self.signal(number)
        assert self.process.wait(TIMEOUT) in (0, -signal.SIGKILL), self.log()

    def replace(self, number, env=None):
        self.end(number)
        self._env = env or self._env
        self.begin()

    def move(self, inside, listen):
        """Kills the process, and starts its successor on another host."""
        self.end(signal.SIGKILL)
        self.inside = inside
        self.begin(listen)

    def _serving_pid(self):
        """The descendant that is expertd. Some sandboxes give a wrong id in SO_PEERCRED."""
        children = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                head, _, tail = stat.read_text().rpartition(")")
                parent, name = int(tail.split()[1]), head.partition("(")[2]
                children.setdefault(parent, []).append((int(stat.parent.name), name))
        descendants = list(children.get(self.process.pid, []))
        for pid, name in descendants:
            if name == "expertd":
                return pid
            descendants += children.get(pid, [])
        return self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def log(self):
        if self._final_log is not None:
            return self._final_log
        return self._log.read_text(errors="replace")

    def ctl(self, *args):
        return subprocess.run(
            [*self.inside, BIN / "expertctl", "--addr", self.address, *map(str, args)],
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )

    def status(self):
        result = self.ctl("status", "--json", *PATIENTLY)
        assert result.returncode == 0, f"{result.stderr}\nexpertd's log:\n{self.log()}"
        return json.loads(result.stdout)

    def peers(self, state="live"):
        """The peers in that state, as status lists them."""
        return [peer for peer in self.status()["peers"] if peer["state"] == state]

    def thread_names(self):
        return thread_names(self.pid)

    def signal(self, number):
        signals.send(self.pid, number)

    def kill(self):
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self.process.kill()
        self.process.wait()
        self._remove_directory()

    def stop(self):
        """Ends the daemon, and fails unless it ends cleanly or a test has killed it."""
        if self._final_log is not None:
            return
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGCONT)
            os.kill(self.pid, signal.SIGTERM)
        try:
            status = self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"expertd ignored SIGTERM:\n{self.log()}") from None
        self._remove_directory()
        assert status in (0, -signal.SIGKILL), f"expertd ended with {status}:\n{self.log()}"

    def _remove_directory(self):
        self._final_log = self.log()
        shutil.rmtree(self.directory, ignore_errors=True)
