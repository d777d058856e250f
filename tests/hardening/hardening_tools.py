"""What a daemon's process holds, and a client that speaks to its socket without the library."""

import contextlib
import os
import socket
import struct
from pathlib import Path

from harness.daemon import TIMEOUT
from harness.messages import ALLOC, ERROR, JOIN, READY, REGION, WELCOME, message


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def is_sanitized(daemon):
    maps = Path(f"/proc/{daemon.pid}/maps").read_text()
    return "libasan" in maps or "libtsan" in maps


def alloc_message(size):
    return message(ALLOC, struct.pack("<24xQ", size))


def join_body(name):
    """As far as the timeouts, for the only rank of a group."""
    shape = struct.pack("<13I28x", 1, 2, 1, 8, 4, 0, 0, 0, 0, 2, 0, 0, 64)
    return name.encode().ljust(128, b"\0") + shape + struct.pack("<4I", 0, 0, TIMEOUT * 1000, 0)


class RawClient(socket.socket):
    def __init__(self, daemon):
        super().__init__(socket.AF_UNIX)
        self.connect(daemon.socket)
        self.settimeout(TIMEOUT)

    def _read(self, size):
        data = b""
        with contextlib.suppress(ConnectionResetError):
            while len(data) < size and (chunk := self.recv(size - len(data))):
                data += chunk
        return data

    def hear(self):
        """The next message's type and body, or None at the end. Its descriptor is dropped."""
        header = self._read(12)
        if len(header) < 12:
            return None
        kind, size = struct.unpack("<6xHI", header)
        return kind, self._read(size)

    def hear_error(self):
        """The text of the next error, or None if the connection ends without one."""
        while (heard := self.hear()) and heard[0] != ERROR:
            pass
        return heard and heard[1][4:].partition(b"\0")[0].decode()

    def join(self, name):
        """As the only rank of a group."""
        self.sendall(message(JOIN, join_body(name)))
        kind, body = self.hear()
        assert kind == WELCOME, body
        for _ in range(struct.unpack_from("<4xI", body)[0]):
            assert self.hear()[0] == REGION
        self.sendall(message(READY))
        assert self.hear()[0] == READY
        return self
