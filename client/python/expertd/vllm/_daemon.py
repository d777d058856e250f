"""Whether there is a daemon, asked before a model takes minutes to load."""

import contextlib
import os
import socket
import time


def why_unreachable(path: str) -> OSError | None:
    """None also while a stopped daemon's successor is expected, since a join waits for that."""
    with contextlib.suppress(OSError):
        if os.lstat(f"{path}.stopped").st_mtime > time.time():
            return None
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return error
    return None
