"""A private daemon, for notebooks and tests."""

import atexit
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import _arguments, _programs
from ._errors import InvalidError, NoDaemonError, OperatingSystemError, TimedOutError

_READY = re.compile(r'ready: socket .*, gRPC ([^\s"]+)("})?\n')
_START_SECONDS = 60
_SOCKET = "expertd.sock"
_MAX_SOCKET_BYTES = 107


def _make_folder() -> str:
    """One that only this user can enter, and whose path leaves room for a socket's."""
    longest = os.path.join(tempfile.gettempdir(), "xpd-12345678", _SOCKET)
    fits = len(os.fsencode(longest)) <= _MAX_SOCKET_BYTES
    return tempfile.mkdtemp(prefix="xpd-", dir=None if fits else "/tmp")


class LocalDaemon:
    """A daemon from `expertd.local_daemon()`.

    Attributes:
        socket: For `join(socket=...)` or $EXPERTD_SOCKET, in any process of this user.
        address: For `expertctl --addr`.
    """

    def __init__(self, flags: list[bytes]) -> None:
        program = _programs.find("expertd")
        self._owner = os.getpid()
        self._final_log: str | None = None
        with contextlib.ExitStack() as undo:
            try:
                folder = _make_folder()
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
                self.socket = os.path.join(folder, _SOCKET)
                self._log = undo.enter_context(tempfile.TemporaryFile("a+b"))
                keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_keeper.py"))]
                daemon = [program, "--private", "--socket", self.socket, "--listen", "127.0.0.1:0"]
                self._keeper = subprocess.Popen(
                    [*keeper, str(self._owner), folder, *daemon, *flags],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=self._log,
                    stderr=self._log,
                    # The variables are meant for the node's daemon, and name its ports and peers.
                    env={k: v for k, v in os.environ.items() if not k.startswith("EXPERTD_")},
                    start_new_session=True,  # Interrupting a notebook's cell must not stop it.
                )
            except OSError as error:
                raise OperatingSystemError(f"cannot start expertd: {error}") from None
            undo.callback(self._stop)
            self.address = self._await_address()
            self._undo = undo.pop_all()
        atexit.register(self.close)  # This also keeps it running when nobody holds it.

    def _await_address(self) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while not (ready := _READY.search(self.log())):
            if self._keeper.poll() is not None:
                raise NoDaemonError(f"expertd ended before it was ready:\n{self.log()}")
            if time.monotonic() > deadline:
                raise TimedOutError(f"expertd is not ready after {_START_SECONDS} s:\n{self.log()}")
            time.sleep(0.005)
        return ready[1]

    def _stop(self) -> None:
        self._keeper.communicate(b"\n")
        self._final_log = self.log()

    def log(self) -> str:
        """All that the daemon has logged, also after `close()`."""
        if self._final_log is not None:
            return self._final_log
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def close(self) -> None:
        """Stops the daemon and removes its files. Again, or in a forked child, it does nothing."""
        if os.getpid() == self._owner:
            atexit.unregister(self.close)
            self._undo.close()

    def __enter__(self) -> "LocalDaemon":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self.socket if self._keeper.poll() is None else "stopped"
        return f"<expertd.LocalDaemon {state}>"


def local_daemon(*flags: str | os.PathLike[str]) -> LocalDaemon:
    """Starts a daemon on a private socket and a free loopback port, and returns when it is ready.

        with expertd.local_daemon() as daemon:
            group = expertd.join(..., socket=daemon.socket)

    It runs until `close()`, the end of the `with` block, or the end of this process, even by
    SIGKILL. It ignores the EXPERTD_* variables, and changes none. Its ranks need no job.

    Args:
        flags: Further flags of `expertd`, such as "--stall-after", "1s".
    """
    encoded = [_arguments.text(f"flags[{i}]", flag) for i, flag in enumerate(flags)]
    if any(flag.partition(b"=")[0] == b"--socket" for flag in encoded):
        raise InvalidError("flags has --socket, but a local daemon chooses its own")
    return LocalDaemon(encoded)
