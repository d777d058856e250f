"""What a rank hands to a daemon's successor is checked like any other input."""

import fcntl
import os
import socket
import struct

import pytest
from hardening_tools import RawClient, descriptors, join_body

from harness.happenings import lone_rank
from harness.messages import JOIN, REGION, message
from harness.pool import until

# Up to `regions` in xpd_join_t: the GPU's UUID, the placement, the label and the process's id.
BEFORE_REGIONS = 128 + 80 + 16 + 16 + 4096 * 4 + 128 + 4
WINDOW, MIRRORS, BUFFER, PAGE = 5, 7, 13, 4096


def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    fd = os.memfd_create("false", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


@pytest.mark.parametrize(
    ("regions", "words"),
    [
        ([(BUFFER, 1, lambda: memfd(PAGE, 0))], "not a sealed memfd"),
        ([(BUFFER, 1, lambda: os.open(__file__, os.O_RDONLY))], "not a sealed memfd"),
        ([(BUFFER, 1, lambda: memfd(1))], "has 1 bytes, not 4096"),
        ([(BUFFER, 0, lambda: memfd(PAGE))], "no buffer 0"),
        ([(BUFFER, 1, lambda: memfd(PAGE))] * 2, "no buffer 1"),
        ([(WINDOW, 0, lambda: memfd(PAGE))] * 2, "one too many"),
        ([(MIRRORS, 1, lambda: memfd(PAGE))], "one too many"),
        ([(WINDOW, 0, None)], "without its descriptor"),
        ([(WINDOW, 0, lambda: memfd(PAGE))], "other nodes than before"),
    ],
)
def test_it_is_refused_with_the_cause_and_nothing_is_kept(daemon, regions, words):
    lone_rank(daemon, "first").close()
    until(lambda: not daemon.status()["groups"], "the first group has gone")
    before = descriptors(daemon)
    ticket = struct.pack("<4I3Q", 1, 1, 0, 0, 7, 7, 7)
    body = (
        join_body("false").ljust(BEFORE_REGIONS, b"\0") + struct.pack("<I", len(regions)) + ticket
    )
    with RawClient(daemon) as client:
        client.sendall(message(JOIN, body))
        for role, index, make in regions:
            fds = [make()] if make else []
            region = struct.pack("<6IQ", role, 0, index, 1, 1, 0, PAGE)
            socket.send_fds(client, [message(REGION, region)], fds)
            for fd in fds:
                os.close(fd)
        assert words in client.hear_error()
    until(lambda: descriptors(daemon) <= before, "its descriptors are closed")
    lone_rank(daemon, "false").close()
