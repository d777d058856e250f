"""Idling, running short of descriptors, and stopping."""

import contextlib
import os
import queue
import resource
import signal
import socket
import time
from pathlib import Path

import grpc
import pytest
from daemon_tools import (
    TIMEOUT,
    address_once_ready,
    connect,
    descriptor_count,
    eventually,
    is_healthy,
    launched,
)

from harness.build import LIB
from harness.daemon import cpu_seconds, memory_kib


def core_share(pid, seconds):
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before) / seconds


def test_an_idle_daemon_is_small_and_asleep(daemon):
    maps = Path(f"/proc/{daemon.pid}/maps").read_text()
    if "libasan" in maps:
        pytest.skip("the sanitizer's own memory would be counted")
    assert "libcuda" not in maps
    assert daemon.status()["groups"] == []
    with connect(daemon.socket):
        assert core_share(daemon.pid, 4) < 0.01
    assert memory_kib(daemon.pid)["VmRSS"] < 50 * 1024


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_stops_it_and_leaves_only_word_of_that(folder, own, number):
    with launched(*own, prefix=["env", "--default-signal"]) as process:
        assert address_once_ready(process)
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 0, process.stderr.read()
    assert [file.name for file in folder.iterdir()] == ["s.stopped"]


def test_a_thread_that_started_before_main_does_not_take_the_signal(own):
    preload = f"LD_PRELOAD={LIB / 'libpreload_early_thread.so'}"
    with launched(*own, prefix=["env", preload]) as process:
        assert address_once_ready(process)
        process.terminate()
        assert process.wait(TIMEOUT) == 0, process.stderr.read()


def test_it_outlives_its_terminal_under_nohup(own):
    with launched(*own, prefix=["env", "--ignore-signal=HUP"]) as process:
        address = address_once_ready(process)
        process.send_signal(signal.SIGHUP)
        assert is_healthy(address)


def test_it_stops_cleanly_when_nobody_reads_its_log(own):
    with launched(*own) as process:
        assert address_once_ready(process)
        process.stderr.close()
        process.terminate()
        assert process.wait(TIMEOUT) == 0


def test_silent_clients_do_not_hold_up_the_stop(daemon, channel):
    host, port = daemon.address.split(":")
    requests = queue.Queue()
    requests.put(b"")
    path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    stream = channel.stream_stream(path)(iter(requests.get, None), timeout=TIMEOUT)
    try:
        with socket.create_connection((host, int(port))), connect(daemon.socket) as client:
            client.sendall(b"xpd")
            next(stream)
            daemon.stop()
        assert daemon.process.returncode == 0
        assert stream.code() == grpc.StatusCode.UNAVAILABLE
    finally:
        requests.put(None)


def test_a_file_that_replaced_the_socket_outlasts_the_stop(folder, own):
    with launched(*own) as process:
        assert address_once_ready(process)
        (folder / "s").unlink()
        (folder / "s").write_text("kept")
        process.terminate()
        assert process.wait(TIMEOUT) == 0
    assert (folder / "s").read_text() == "kept"


def test_the_descriptor_limit_is_raised(own):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with launched(*own, prefix=["prlimit", "--nofile=64:"]) as process:
        assert address_once_ready(process)
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_near_the_descriptor_limit_clients_are_told_and_grpc_goes_on(daemon):
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (64, 64))
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(daemon.socket)) for _ in range(80)]
        with clients[-1].makefile("rb") as reply:
            assert b"limit of 64 open files" in reply.read()
        assert is_healthy(daemon.address)


def test_with_no_descriptor_left_it_waits_without_spinning(daemon):
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    before = descriptor_count(daemon.pid)
    in_use = {int(name) for name in os.listdir(f"/proc/{daemon.pid}/fd")}
    first_free = min(set(range(before + 1)) - in_use)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (first_free, limits[1]))
    with connect(daemon.socket):
        eventually(lambda: "Too many open files" in daemon.log())
        assert core_share(daemon.pid, 1) < 0.1
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        eventually(lambda: descriptor_count(daemon.pid) > before)
    assert daemon.log().count("Too many open files") == 1
