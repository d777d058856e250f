"""Who may call what: by certificate, on the health port, and off loopback."""

import json

import grpc
import pytest
from security_tools import (
    STATUS,
    complaint,
    ctl,
    health_address,
    health_of,
    plain_channel,
    refusal,
    run,
    succeeds,
)

from harness.certificates import DAY, Identity
from harness.control import Control
from harness.daemon import TIMEOUT, Daemon
from harness.happenings import until_logged
from harness.network import private_network
from harness.nodes import CPU
from harness.peer import Visitor
from harness.reference import Shape

ADMIN_CALLS = [("drain",), ("evict", "--group", "moe", "--rank", 0), ("probe",)]


def test_a_reader_reads_and_changes_nothing(secured, reader):
    for command in ("health", "status", "stats", "events --once"):
        succeeds(ctl(secured, *command.split(), by=reader))
    succeeds(run("expertctl", "status", env=reader.env | {"EXPERTD_ADDR": secured.address}))
    for call in ADMIN_CALLS:
        assert "is in the daemon's --admins" in complaint(ctl(secured, *call, by=reader))
    with Control(secured, identity=reader) as control:
        assert refusal(lambda: control.call("Drain"))[0] == "PERMISSION_DENIED"
        assert not control.call("Status").draining


@pytest.mark.parametrize(
    ("names", "common", "is_admin", "is_peer"),
    [
        ([], "alice", True, False),
        (["DNS:x", "URI:spiffe://cluster/ops"], "x", True, False),
        (["DNS:expertd"], "x", True, True),  # On its own node, as its user.
        (["DNS:expertd", "DNS:alice"], "x", True, True),
        (["DNS:bob"], "alice", False, False),
        (["URI:spiffe://x"], "expertd", False, False),
        (["DNS:alic", "DNS:alice2", "DNS:expertd.x", "DNS:*", "email:expertd"], "x", False, False),
    ],
)
def test_names_decide_who_is_an_admin_and_who_a_peer(secured, ca, names, common, is_admin, is_peer):
    def is_allowed(call):
        try:
            return bool(call())
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.PERMISSION_DENIED
            return False

    with Visitor(secured, ca.issue(*names, common=common)) as visitor:
        assert is_allowed(lambda: visitor.call("Drain", undo=True)) == is_admin
        assert is_allowed(lambda: visitor.sync(stopping=True)) == is_peer


def test_without_a_valid_certificate_nothing_is_answered(secured, ca, other_ca, tmp_path):
    anonymous = Identity(tmp_path, ca=ca.root)
    anonymous.texts |= {"cert": None, "key": None}
    strangers = [anonymous, other_ca.daemon().mount(ca=ca.root), ca.daemon(valid=(-2 * DAY, -DAY))]
    channels = [each.channel(secured.address) for each in strangers]
    for channel in [*channels, plain_channel(secured.address)]:
        with channel:
            call = channel.unary_unary(STATUS)
            assert refusal(lambda call=call: call(b"", timeout=TIMEOUT))[0] == "UNAVAILABLE"
    until_logged(secured, "certificate has expired")


def test_the_health_port_serves_health_alone(secured):
    for service in ("", "liveness", "readiness", "expertd.v1.Control"):
        assert health_of(secured, service) == "SERVING"
    paths = [STATUS, "/expertd.v1.Control/Drain", "/expertd.v1.Peer/Sync", "/no/such"]
    with plain_channel(health_address(secured)) as channel:
        for path in [*paths, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]:
            code, text = refusal(lambda path=path: channel.unary_unary(path)(b"", timeout=TIMEOUT))
            assert (code, "only for health" in text) == ("PERMISSION_DENIED", True)
    with pytest.raises(RuntimeError, match="choose another with --health-listen"):
        Daemon("--health-listen", health_address(secured))


def test_off_loopback_it_needs_tls_or_insecure(pool, ca, admin):
    with private_network(2) as network:
        here, there = (host.inside for host in network.hosts)
        for listen in (network.address(0), "0.0.0.0:7410", "[::]:7410"):
            with pytest.raises(RuntimeError, match=r"is not loopback, so it needs TLS.*--insecure"):
                Daemon(listen=listen, inside=here)

        def ask(inside, *args):
            return run("expertctl", "--addr", network.address(0), *args, inside=inside)

        with Daemon("--insecure", listen="0.0.0.0:7410", inside=here):
            for call in ADMIN_CALLS:
                assert "only callers on the daemon's own node" in complaint(ask(there, *call))
            succeeds(ask(here, "drain"))
            assert json.loads(succeeds(ask(there, "status", "--json")))["draining"]

        cluster = pool.daemon("--admins", "alice", nodes=2, network=network, env=ca.daemon().env)
        pool.team(CPU, 2, cluster).join(Shape(2)).round()
        assert "Round trips" in succeeds(ask(there, "probe", "--messages", 2, *admin.flags))
        assert "needs TLS" in complaint(ask(here, "drain"))
        for call in ADMIN_CALLS:  # A daemon's certificate gives no power over another.
            assert "needs an admin" in complaint(ask(there, *call, *ca.daemon().flags))


def test_daemons_that_do_not_trust_each_other_do_not_become_peers(pool, ca, other_ca, reader):
    each = {0: {"flags": ca.daemon().flags}, 1: {"flags": other_ca.daemon().flags}}
    cluster = pool.daemon(nodes=3, each=each)  # The third is plaintext.
    until_logged(cluster[0], "the TLS handshake failed")
    until_logged(cluster[0], "it speaks plaintext, but this daemon needs TLS")
    until_logged(cluster[0], "is not reached", 2)
    peers = json.loads(succeeds(ctl(cluster[0], "status", "--json", by=reader)))["peers"]
    assert [peer["state"] for peer in peers] == ["unreachable"] * 2
    assert cluster[2].peers() == []
