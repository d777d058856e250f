"""Clients that take too much get the stated limits, while health and groups go on."""

import contextlib
import os
import resource
from pathlib import Path

import grpc
import pytest
from security_tools import (
    EXTRA_PORTS,
    STATUS,
    WATCH,
    connect,
    ctl,
    health_address,
    health_of,
    plain_channel,
    refusal,
    succeeds,
)

from harness.daemon import TIMEOUT, Daemon, memory_kib
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape


def is_open(client):
    client.setblocking(False)
    try:
        while client.recv(4096):
            pass
    except BlockingIOError:
        return True
    except ConnectionResetError:
        pass
    return False


def test_silent_connections_keep_nobody_out(pool, ca, reader):
    cluster = pool.daemon(*EXTRA_PORTS, nodes=2, env=ca.daemon().env)
    daemon, ranks = cluster[0], pool.team(CPU, 2, cluster).join(Shape(2))
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    with contextlib.ExitStack() as stack:
        for address in (daemon.address, health_address(daemon)):
            flood = [connect(stack, address) for _ in range(300)]
            until(lambda flood=flood: sum(map(is_open, flood)) <= 64, "most are closed")
        assert health_of(daemon, "liveness") == "SERVING"
        succeeds(ctl(daemon, "status", by=reader))
        ranks.round()
        ranks.run(None)
        ranks.join(Shape(2)).round()
    assert "the most handshakes that it allows, 64" in daemon.log()
    assert daemon.log().count("dropped the gRPC connection") < 64


def test_the_host_that_floods_is_the_one_that_loses_connections():
    with Daemon(*EXTRA_PORTS) as daemon, contextlib.ExitStack() as stack:
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (512, 512))
        modest = connect(stack, health_address(daemon), "127.0.0.2")
        flood = [connect(stack, health_address(daemon)) for _ in range(100)]
        until(lambda: sum(map(is_open, flood)) == 31, "the rest are closed")
        assert is_open(modest)


def test_grpc_serves_again_after_it_has_run_out_of_descriptors(daemon):
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    in_use = {int(name) for name in os.listdir(f"/proc/{daemon.pid}/fd")}
    first_free = min(set(range(len(in_use) + 1)) - in_use)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (first_free, limits[1]))
    assert daemon.ctl("health", "--timeout", 0.5).returncode == 1
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    succeeds(ctl(daemon, "health"))


def test_past_the_limit_on_calls_the_oldest_goes_and_only_among_its_kind(secured, reader):
    with contextlib.ExitStack() as stack:

        def watch(channel):
            stream = channel.unary_stream(WATCH)(b"", timeout=4 * TIMEOUT)
            next(stream)
            return stream

        other = watch(stack.enter_context(reader.channel(secured.address)))
        channels = [stack.enter_context(plain_channel(health_address(secured))) for _ in range(2)]
        streams = [watch(channels[n % 2]) for n in range(257)]
        assert refusal(lambda: next(streams[0]))[0] == "RESOURCE_EXHAUSTED"
        assert not any(stream.done() for stream in [other, *streams[1:]])
        assert health_of(secured, "readiness") == "SERVING"


def peak_mib(daemon):
    found = memory_kib(daemon.pid).get("VmHWM")
    if not found or "libasan" in Path(f"/proc/{daemon.pid}/maps").read_text():
        pytest.skip("the daemon's own peak of memory cannot be read")
    return found >> 10


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip], ids=["plain", "gzip"])
def test_a_huge_request_is_not_held_in_memory(compression):
    with Daemon(*EXTRA_PORTS) as daemon, plain_channel(health_address(daemon)) as channel:
        before, request = peak_mib(daemon), bytes((48 if compression else 256) << 20)
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert refusal(lambda: check(request, timeout=TIMEOUT, compression=compression))
        assert peak_mib(daemon) - before < 40
        assert health_of(daemon, "liveness") == "SERVING"


def test_a_reader_may_not_send_what_a_peer_may(secured, ca, reader):
    unknown_field = b"\x7a\x80\x80\x40" + bytes(1 << 20)
    with reader.channel(secured.address) as channel:
        call = channel.unary_unary(STATUS)
        assert refusal(lambda: call(unknown_field, timeout=TIMEOUT))[0] == "RESOURCE_EXHAUSTED"
    with ca.daemon().channel(secured.address) as channel:
        assert channel.unary_unary(STATUS)(unknown_field, timeout=TIMEOUT)
