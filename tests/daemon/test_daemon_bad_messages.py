"""Whatever arrives on the Unix socket, the daemon drops that connection and goes on."""

import contextlib
import os
import random
import socket

import numpy as np
import pytest
from daemon_tools import connect, descriptor_count, eventually

import expertd
from harness.messages import ALLOC, ERROR, FREE, JOIN, READY, header, message

BAD_INPUT = {
    "nothing": b"",
    "http": b"GET / HTTP/1.1\r\n\r\n",
    "noise": random.Random(1).randbytes(100_000),
    "cut header": header(JOIN, 100)[:7],
    "cut body": header(JOIN, 1000) + b"moe",
    "huge length": header(JOIN, 0xFFFFFFFF),
    "unknown type": message(999, b"x"),
    "unknown version": message(JOIN, b"moe", version=0xFFFF),
    "empty join": message(JOIN, b""),
    "unterminated name": message(JOIN, b"a" * 20_000),
    "noisy join": message(JOIN, b"moe\0" + random.Random(2).randbytes(20_000)),
    "ready before join": message(READY, b""),
    "alloc before join": message(ALLOC, b"\xff" * 32),
    "free before join": message(FREE, b"\xff" * 32),
}


def reply_to(daemon, data, descriptors=()):
    reply = b""
    with connect(daemon.socket) as client:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            sent = socket.send_fds(client, [data], descriptors) if descriptors else 0
            client.sendall(data[sent:])
            client.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            while chunk := client.recv(4096):
                reply += chunk
    return reply


def join(daemon, name):
    shape = {"experts": 2, "top_k": 1, "hidden": 8, "max_tokens": 4, "dtype": "float32"}
    return expertd.join(name, rank=0, ranks=1, device="cpu", socket=daemon.socket, **shape)


def assert_round_trip(group):
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    batch = group.dispatch(x, np.int32([[1], [0], [1], [0]]), np.ones((4, 1), np.float32))
    np.testing.assert_array_equal(group.combine(batch.rows, batch), x)


@pytest.mark.parametrize("data", BAD_INPUT.values(), ids=BAD_INPUT.keys())
def test_old_and_new_groups_work_after_bad_input(daemon, data):
    with join(daemon, "old") as old:
        reply = reply_to(daemon, data)
        assert reply == b"" or reply.startswith(header(ERROR, 0)[:8])
        assert [group["name"] for group in daemon.status()["groups"]] == ["old"]
        assert_round_trip(old)
    with join(daemon, "new") as new:
        assert_round_trip(new)


def test_a_client_that_stops_mid_message_holds_up_nobody(daemon):
    with connect(daemon.socket) as stalled:
        stalled.sendall(BAD_INPUT["cut body"])
        with join(daemon, "moe") as group:
            assert_round_trip(group)


def test_descriptors_that_come_with_bad_input_are_closed(daemon):
    before = descriptor_count(daemon.pid)
    with open(os.devnull) as file:
        for data in filter(None, BAD_INPUT.values()):
            reply_to(daemon, data, [file.fileno()] * 5)
    eventually(lambda: descriptor_count(daemon.pid) <= before)
