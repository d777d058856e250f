"""Who can read parcels on the wire, and who can send them."""

import contextlib
import os
import re
import socket
import ssl
import struct
import subprocess
import sys

import numpy as np
import pytest
from security_tools import connect

import expertd
from harness.daemon import TIMEOUT, Daemon
from harness.happenings import until_logged
from harness.network import private_network
from harness.nodes import CPU
from harness.peer import Visitor
from harness.pool import until
from harness.reference import Shape

ALONE = ("--peers", "127.0.0.1:1")
MARK = b"a token's secret"
CAPTURE = f"""
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
print(flush=True)
seen = marks = 0
while tap in select.select([tap, sys.stdin], [], [])[0]:
    packet = tap.recv(1 << 17)
    seen, marks = seen + len(packet), marks + packet.count({MARK!r})
print(seen, marks)
"""


def send_marked_tokens(me):
    shape = {"experts": 2, "top_k": 1, "hidden": 4096, "max_tokens": 64, "dtype": "float32"}
    where = {"socket": me.socket, "device": "cpu", "job": "marked"}
    with expertd.join("marked", rank=me.rank, ranks=2, **shape, **where) as group:
        for tokens in (1, 64) * 8:
            x = np.frombuffer(MARK * 1024 * tokens, np.float32).reshape(tokens, -1).copy()
            batch = group.dispatch(x, np.full((tokens, 1), 1 - me.rank, np.int32))
            assert batch.rows[:tokens].tobytes() == x.tobytes()


@pytest.mark.parametrize(("tls", "streams"), [(False, 1), (True, 1), (True, 3)])
def test_a_capture_of_the_link_holds_tokens_only_without_tls(pool, ca, tls, streams):
    with private_network(2) as network:
        env = ca.daemon().env if tls else {}
        cluster = pool.daemon("--tcp-streams", streams, nodes=2, network=network, env=env)
        command = [*network.hosts[0].inside, sys.executable, "-c", CAPTURE]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tap:
            tap.stdout.readline()
            pool.team(CPU, 2, cluster).run(send_marked_tokens)
            seen, marks = map(int, tap.communicate(timeout=TIMEOUT)[0].split())
    assert seen > 100_000 and bool(marks) != tls


def parcel_port(daemon):
    return re.search(r"parcels: TCP (\S+)", daemon.log())[1]


def hello(daemon, identity=None, **changes):
    """A sound one, from what a peer is told."""
    with Visitor(daemon, identity) as visitor:
        (worker,) = struct.unpack_from("<Q", visitor.sync(stopping=True).rails[0].address)
    fields = {"magic": b"xpdstrm1", "source": 1, "to": worker, "serial": 1, "lane": 0, "lanes": 0}
    return struct.pack("<8sQQQII", *(fields | changes).values())


def frame(number=0, data_bytes=0, header_bytes=8, lane=0):
    return struct.pack("<QIHH", number, data_bytes, header_bytes, lane) + bytes(8)


def offer(daemon, data, identity=None):
    """Sends it, and returns when the daemon has hung up."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ssl.SSLError, ConnectionError):
        line = connect(stack, parcel_port(daemon))
        if identity:
            context = ssl.create_default_context(cadata=identity.texts["ca"].decode())
            context.load_cert_chain(identity.cert, identity.key)
            line = stack.enter_context(context.wrap_socket(line, server_hostname="expertd"))
        line.sendall(data)
        while line.recv(4096):
            pass


def received(daemon, identity=None):
    with Visitor(daemon, identity) as visitor:
        return visitor.call("Status").rails[0].bytes_received


def test_under_tls_only_a_daemon_s_certificate_gets_a_message_in(ca, other_ca, reader, admin):
    peer, outsider = ca.daemon(), other_ca.daemon().mount(ca=ca.root)
    with Daemon(*peer.flags, *ALONE, "--admins", "alice") as daemon:
        message = hello(daemon, peer) + frame() + frame(number=7)  # The second ends it.
        for stranger in (None, outsider, reader, admin):
            offer(daemon, message, stranger)
        until_logged(daemon, "dropped the TCP connection", 4)
        assert daemon.log().count("shipping is only for daemons") == 2
        assert received(daemon, peer) == 0
        offer(daemon, message, peer)
        assert received(daemon, peer) == 8


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_without_tls_another_user_of_the_node_is_no_peer():
    def as_stranger():
        os.seteuid(65534)
        try:
            return socket.socket()
        finally:
            os.seteuid(0)

    with Daemon(*ALONE) as daemon, as_stranger() as line:
        host, port = parcel_port(daemon).split(":")
        line.connect((host, int(port)))
        line.sendall(hello(daemon) + frame())
        until_logged(daemon, "shipping needs a peer: without TLS, root or the daemon's user")
        assert received(daemon) == 0
        os.seteuid(65534)
        try:
            with Visitor(daemon) as visitor, pytest.raises(Exception, match="not user 65534"):
                visitor.sync()
        finally:
            os.seteuid(0)


@pytest.mark.parametrize(
    ("changes", "rest", "reason"),
    [
        ({"magic": b"GET / HT"}, frame(), "does not begin as a daemon's would"),
        ({"lane": 2, "lanes": 1}, b"", "does not begin as a daemon's would"),
        ({"to": 1}, frame(), "meant for another daemon"),
        ({}, frame(number=1), "out of order"),
        ({}, frame(data_bytes=1 << 30), "too long"),
        ({}, frame(header_bytes=513), "too long"),
        ({"lanes": 1}, frame(lane=2), "names no lane"),
    ],
)
def test_a_bad_hello_or_frame_ends_its_connection(changes, rest, reason):
    with Daemon(*ALONE) as daemon:
        offer(daemon, hello(daemon, **changes) + rest)
        until_logged(daemon, reason)
        assert received(daemon) == 0


def test_groups_form_and_run_beside_silent_connections(pool):
    cluster = pool.daemon(nodes=2)
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            connect(stack, parcel_port(cluster[0]), source="127.0.0.9")
        until(lambda: "the most handshakes" in cluster[0].log(), "it is at its limit")
        pool.team(CPU, 2, cluster).join(Shape(2)).round()
