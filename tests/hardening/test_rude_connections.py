"""Clients that abuse the socket harm no other group, and are told which limit they have met."""

import contextlib
import os
import random
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hardening_tools import RawClient, alloc_message, descriptors

import expertd
from harness.bystanders import Bystanders
from harness.happenings import lone_rank
from harness.messages import ALLOC, ERROR, FREE, JOIN, READY, REGION, TIMING, message
from harness.pool import until

MOST_BUFFERS = 4096
FILES = 256
FEW_FILES = ("prlimit", f"--nofile={FILES}")
# How long a connection that says nothing may keep others out.
PATIENCE = 10


@pytest.fixture
def scene(pool):
    """Starts a daemon under a prefix, and a healthy group that must be so at the end too."""
    groups = []

    def start(*prefix):
        cluster = pool.daemon("--records-dir", "none", prefix=prefix)
        groups.append(Bystanders(pool, cluster))
        return cluster[0], groups[0]

    yield start
    for bystanders in groups:
        bystanders.until_alone()
        bystanders.check()


def test_garbage_from_a_running_rank_ends_only_its_group(scene):
    daemon, bystanders = scene()
    garbage = {
        "does not speak expertd's protocol": random.Random(1).randbytes(1000),
        "unexpected message of type 2": message(JOIN, b"again"),
        "unexpected message of type 5": message(READY),
        "unexpected message of type 65535": message(0xFFFF, bytes(10_000)),
        "100000 bytes is too long": message(READY, bytes(100_000)),
    }
    for words, data in garbage.items():
        with RawClient(daemon).join("rude") as client:
            client.sendall(data)
            assert words in client.hear_error()
            assert client.hear() is None
        bystanders.check()


def test_noise_in_sound_messages_is_refused_or_ignored(scene):
    daemon, bystanders = scene()
    rng = random.Random(2)
    with RawClient(daemon).join("rude") as client:
        for _ in range(300):
            kind = rng.choice((ALLOC, FREE, TIMING))
            client.sendall(message(kind, rng.randbytes(rng.choice((0, 12, 26, 32, 5000)))))
            if kind != FREE:
                assert client.hear()[0] in ((REGION, ERROR) if kind == ALLOC else (TIMING,))
        bystanders.check()


def test_the_descriptors_of_a_running_rank_are_closed(scene):
    daemon, bystanders = scene(*FEW_FILES)
    with RawClient(daemon).join("rude") as client, open(os.devnull) as file:
        before = descriptors(daemon)
        for count in (1, 2, 253):
            for _ in range(20):
                for byte in message(TIMING):
                    socket.send_fds(client, [bytes([byte])], [file.fileno()] * count)
                assert client.hear()[0] == TIMING
            bystanders.allocate()
        until(lambda: descriptors(daemon) <= before, "the descriptors are closed")


def test_a_buffer_past_the_limit_is_refused(scene):
    daemon, bystanders = scene(*FEW_FILES)
    with RawClient(daemon).join("greedy") as client:
        for _ in range(MOST_BUFFERS):
            client.sendall(alloc_message(1))
            assert client.hear()[0] == REGION
        client.sendall(alloc_message(1))
        assert f"the most buffers allowed, {MOST_BUFFERS}" in client.hear_error()
        bystanders.allocate()


def test_a_flood_of_short_connections_leaves_nothing_behind(scene):
    daemon, bystanders = scene()
    before = descriptors(daemon)

    def flood():
        for number in range(1000):
            with RawClient(daemon) as client, contextlib.suppress(ConnectionError):
                client.sendall(message(JOIN, b"flood")[: number % 20])

    with ThreadPoolExecutor(1) as thread:
        bystanders.check_during(thread.submit(flood))
    with lone_rank(daemon, "new") as group:
        group.barrier()
    until(lambda: descriptors(daemon) <= before, "the connections are closed")


@contextlib.contextmanager
def silent_flood(daemon):
    """Connects until one is refused, and gives the reason."""
    with contextlib.ExitStack() as clients:
        for _ in range(FILES):
            client = clients.enter_context(RawClient(daemon))
            time.sleep(0.001)
        yield client.hear_error()


def test_silent_connections_past_the_limit_are_refused_and_groups_go_on(scene):
    daemon, bystanders = scene(*FEW_FILES)
    with silent_flood(daemon) as refusal:
        assert "limit" in refusal or "most" in refusal
        bystanders.check()
    until(lambda: daemon.thread_names().count("connection") == 2, "their threads have ended")


def test_silent_connections_do_not_keep_a_new_group_out(scene):
    daemon, _ = scene(*FEW_FILES)

    def joins():
        with contextlib.suppress(expertd.Error), lone_rank(daemon, "new"):
            return True

    with silent_flood(daemon):
        until(joins, "a new group can join", PATIENCE)


def ask_without_reading(client, request):
    """Goes on until the daemon takes no more, or ends the connection."""
    client.settimeout(0.1)
    with contextlib.suppress(TimeoutError, ConnectionError):
        while True:
            client.sendall(request * 100)


@pytest.mark.parametrize("request_", [message(TIMING), alloc_message(1)], ids=["timing", "alloc"])
def test_a_client_that_never_reads_holds_up_neither_groups_nor_reports(scene, request_):
    daemon, bystanders = scene()
    with RawClient(daemon).join("deaf") as client:
        ask_without_reading(client, request_)
        bystanders.check()
        bystanders.allocate()
        assert daemon.ctl("stats", "--timeout", 25).returncode == 0
        with lone_rank(daemon, "new") as group:
            group.barrier()


def test_a_client_that_never_reads_does_not_keep_the_daemon_from_stopping(daemon):
    with RawClient(daemon).join("deaf") as client:
        ask_without_reading(client, alloc_message(1))
        daemon.stop()
    assert daemon.process.returncode == 0


def test_unread_descriptors_do_not_keep_others_from_theirs(scene):
    """Linux passes no descriptor for a user who has that many on their way, unless it is root."""
    if not shutil.which("setpriv"):
        pytest.skip("setpriv is not installed")
    ordinary = ("setpriv", "--bounding-set=-sys_admin,-sys_resource") if os.geteuid() == 0 else ()
    daemon, _ = scene(*FEW_FILES, *ordinary)
    with contextlib.ExitStack() as clients:
        deaf = [clients.enter_context(RawClient(daemon)).join(f"deaf-{n}") for n in range(8)]
        for client in deaf:
            ask_without_reading(client, alloc_message(1))
        with lone_rank(daemon, "new") as group:
            group.barrier()
