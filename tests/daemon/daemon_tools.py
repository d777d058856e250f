"""What the daemon's tests share: its programs, run with exactly the given flags and variables."""

import contextlib
import os
import re
import socket
import subprocess

import grpc
import pytest

from harness.build import BIN
from harness.pool import until

TIMEOUT = 60


def environment(variables=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("EXPERTD_", "GRPC_"))}
    return {**inherited, **(variables or {})}


def run(program, *args, env=None):
    return subprocess.run(
        [BIN / program, *map(str, args)],
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT,
        check=False,
    )


@contextlib.contextmanager
def launched(*args, env=None, prefix=()):
    """An expertd process, which may or may not come to serve."""
    with subprocess.Popen(
        [*prefix, BIN / "expertd", *map(str, args)],
        env=environment(env),
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def address_once_ready(process):
    """The gRPC address from the log, or None if the process ends first."""
    for line in process.stderr:
        if ready := re.search(r"ready: socket .*, gRPC (\S+)$", line):
            return ready.group(1)
    return None


def channel_to(address):
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def connect(path):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(TIMEOUT)
    client.connect(str(path))
    return client


def is_healthy(address):
    return run("expertctl", "health", "--addr", address, "--timeout", TIMEOUT).stdout == "SERVING\n"


def eventually(condition):
    return until(condition, "the condition holds", TIMEOUT)


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
