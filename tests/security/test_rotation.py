"""Certificates and CAs that change under a running daemon."""

import contextlib
import json
import time

import grpc
import pytest
from security_tools import EXTRA_PORTS, WATCH, complaint, connect, ctl, metric, succeeds

from harness.certificates import DAY
from harness.daemon import TIMEOUT, Daemon
from harness.happenings import until_logged
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

RELOADED = "TLS: reloaded"


def nodes_in_a_report(daemon, identity):
    """Each report dials the other nodes anew."""
    report = json.loads(succeeds(ctl(daemon, "stats", "--json", by=identity)))
    return [node["node"] for node in report["nodes"]]


def test_a_two_node_group_runs_through_a_change_of_ca(pool, ca, other_ca, reader):
    own = [ca.daemon(), ca.daemon()]
    cluster = pool.daemon(nodes=2, each={n: {"flags": own[n].flags} for n in range(2)})
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    both = ca.root + other_ca.root
    old, new = (each.issue("DNS:reader").mount(ca=both) for each in (ca, other_ca))
    steps = [
        lambda: {"ca": both},
        lambda: other_ca.daemon().texts | {"ca": both},
        lambda: {"ca": other_ca.root},
    ]
    for count, step in enumerate(steps, 1):
        for node in range(2):
            own[node].mount(**step())
            until(
                lambda n=node, c=count: ranks.round() and cluster[n].log().count(RELOADED) == c,
                "it reloads",
            )
            assert nodes_in_a_report(cluster[node], new) == [f"node-{node}", f"node-{1 - node}"]
    assert "refused --tls-cert" in complaint(ctl(cluster[0], "status", by=old))
    assert "does not accept the certificate" in complaint(ctl(cluster[0], "status", by=reader))
    ranks.round()
    for daemon in cluster.daemons:
        events = succeeds(ctl(daemon, "events", "--once", "--json", by=new)).splitlines()
        kinds = {json.loads(event)["kind"] for event in events}
        assert "group_started" in kinds
        assert not kinds & {"peer_lost", "group_failed", "group_ended"}


def test_peers_stay_when_one_drops_the_others_ca(pool, ca, other_ca):
    own = [ca.daemon(), ca.daemon()]
    cluster = pool.daemon(nodes=2, each={n: {"flags": own[n].flags} for n in range(2)})
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    with ca.issue("DNS:reader").channel(cluster[0].address) as channel:
        stream = channel.unary_stream(WATCH)(b"", timeout=TIMEOUT)
        next(stream)
        own[0].mount(**other_ca.daemon().texts)
        with pytest.raises(grpc.RpcError) as error:
            next(stream)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    until_logged(cluster[0], "its certificate is no longer accepted")
    ranks.round()
    ranks.run(None)
    ranks.join(Shape(2)).round()  # Which takes calls between the two.


def test_bad_files_keep_the_old_certificate_and_are_logged_once(ca, reader):
    own, new = ca.daemon(), ca.daemon(valid=(-DAY, 3 * DAY)).texts
    with Daemon(*own.flags, *EXTRA_PORTS) as daemon:
        expiry = metric(daemon, "certificate_expiry_timestamp_seconds")
        assert 0 < time.time() + DAY - expiry < 600
        spoilers = {
            "cert.pem is cut short": lambda: own.cert.write_bytes(new["cert"][:200]),
            "is not the key of": lambda: own.cert.write_bytes(new["cert"]),
            "No such file": (own.folder / "..data").unlink,
        }
        for words, spoil in spoilers.items():
            spoil()
            until_logged(daemon, words)
            succeeds(ctl(daemon, "health", by=reader))
            assert metric(daemon, "certificate_expiry_timestamp_seconds") == expiry
        own.mount(**new)
        until_logged(daemon, RELOADED)
        assert metric(daemon, "certificate_expiry_timestamp_seconds") >= expiry + 2 * DAY
        assert [daemon.log().count(words) for words in spoilers] == [1, 1, 1]


def test_what_lapses_in_use_is_named_and_the_daemon_recovers(ca, reader):
    """Three things that take 10 s: a handshake, a client's certificate and the daemon's."""
    own = ca.daemon()
    with Daemon(*own.flags) as daemon, contextlib.ExitStack() as stack:
        connect(stack, daemon.address).sendall(b"\x16\x03\x01")
        brief = ca.issue("DNS:brief", valid=(-DAY, 10))
        channel = stack.enter_context(brief.channel(daemon.address))
        stream = channel.unary_stream(WATCH)(b"", timeout=TIMEOUT)
        next(stream)
        own.mount(**ca.daemon(valid=(-DAY, 10)).texts)
        until_logged(daemon, "no TLS handshake within 10 s")
        until_logged(daemon, "no longer accepted: certificate has expired")
        until_logged(daemon, "TLS: its certificate has expired")
        assert "certificate has expired" in complaint(ctl(daemon, "health", by=reader))
        own.mount(**ca.daemon().texts)
        until_logged(daemon, RELOADED, 2)
        succeeds(ctl(daemon, "health", by=reader))
