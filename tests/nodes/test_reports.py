"""Any one daemon answers Stats and Records for the whole group, and no client can hold it up."""

import contextlib
import signal
import socket

import grpc
import pytest

from harness.control import SMALL_WINDOW, Control, ask
from harness.happenings import lone_rank
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

LONG_GRACE = ("--grace-period", "10m")
PATIENT = {"timeout_ms": 25_000}


def ranks_by_node(report):
    return {
        node.node: [member.rank for group in node.groups for member in group.members]
        for node in report.nodes
    }


def refusal(daemon, method, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        ask(daemon, method, **fields)
    return caught.value.code(), caught.value.details()


def test_each_daemon_answers_for_the_groups_that_it_has_a_rank_of(pool):
    cluster = pool.daemon(nodes=3)
    wide = pool.team(CPU, 3, cluster).join(Shape(3))
    pool.team(CPU, 2, cluster).place(1, 2).join(Shape(2))
    wide.round()
    report = ask(cluster[0], "Stats", **PATIENT)
    assert ranks_by_node(report) == {"node-0": [0], "node-1": [1], "node-2": [2]}
    assert not report.missing
    report = ask(cluster[2], "Stats", **PATIENT)
    assert report.nodes[0].node == "node-2"
    assert [len(node.groups) for node in sorted(report.nodes, key=lambda n: n.node)] == [1, 2, 2]
    alone = ask(cluster[2], "Stats", group=wide.name, local_only=True)
    assert ranks_by_node(alone) == {"node-2": [2]}


def test_only_records_has_records_and_as_many_as_were_asked_for(pool):
    cluster = pool.daemon(nodes=2)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    for seed in range(3):
        ranks.round(seed)

    def counts(method, **fields):
        nodes = ask(cluster[0], method, **PATIENT, **fields).nodes
        return [len(node.groups[0].members[0].records) for node in nodes]

    until(lambda: counts("Records") == [6, 6], "every record is there")
    assert counts("Records", records=2) == [2, 2]
    assert counts("Records", records=2**32 - 1) == [6, 6]
    assert counts("Stats", records=2) == [0, 0]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost"])
def test_a_daemon_asks_a_peer_that_it_does_not_list(pool, host):
    cluster = pool.daemon(*LONG_GRACE, nodes=2)
    cluster.restart(0, flags=["--peers", cluster.addresses[0]])
    flags = ["--peers", cluster.addresses[0], "--net-devices", "lo"]
    cluster.restart(1, flags=flags, listen=f"{host}:0")
    pool.team(CPU, 2, cluster).join(Shape(2)).round()
    port = cluster[1].address.rpartition(":")[2]
    assert any(peer["address"].endswith(f":{port}") for peer in cluster[0].peers())
    assert ranks_by_node(ask(cluster[0], "Stats", **PATIENT)) == {"node-0": [0], "node-1": [1]}


def test_an_ended_group_is_whole_until_a_node_stops_and_then_that_is_missing(pool):
    cluster = pool.daemon(nodes=2)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    ranks.round()
    ranks.run(None)
    until(lambda: cluster.groups() == [[], []], "the group has gone")
    report = ask(cluster[0], "Records", group=ranks.name, **PATIENT)
    assert [node.groups[0].state for node in report.nodes] == ["ended", "ended"]

    cluster[1].stop()
    report = ask(cluster[0], "Stats", **PATIENT)
    assert ranks_by_node(report) == {"node-0": [0]}
    (missing,) = report.missing
    assert missing.node == "node-1"
    assert "stopped" in missing.reason or "refused" in missing.reason


def test_paused_and_killed_nodes_are_missing_each_for_its_reason(pool):
    cluster = pool.daemon(*LONG_GRACE, nodes=3)
    pool.team(CPU, 3, cluster).join(Shape(3)).round()
    cluster[1].signal(signal.SIGSTOP)
    cluster[2].kill()
    report = ask(cluster[0], "Stats", timeout_ms=1500)
    assert ranks_by_node(report) == {"node-0": [0]}
    paused, killed = sorted(report.missing, key=lambda missing: missing.node)
    assert (paused.address, paused.reason) == (cluster.addresses[1], "no reply within 1500 ms")
    assert (killed.node, killed.reason) == ("node-2", "Connection refused")
    cluster[1].signal(signal.SIGCONT)


def test_an_unknown_group_is_refused_with_those_that_there_are(pool):
    cluster = pool.daemon(nodes=1)
    assert refusal(cluster[0], "Stats", group="x") == (
        grpc.StatusCode.NOT_FOUND,
        'unknown group "x"; node node-0 has run no group',
    )
    ranks = pool.team(CPU, 1, cluster).join(Shape(1))
    ranks.run(None)
    ranks.join(Shape(1))
    ranks.join(Shape(1), name="é")
    assert sorted(refusal(cluster[0], "Records", group="x")[1].split(" run ")[1].split(", ")) == [
        f'"{ranks.name}"',
        '"é"',
    ]
    for letter in "abc":
        ranks.join(Shape(1), name=letter * 127)
    assert refusal(cluster[0], "Stats", group="x")[1].endswith('", ...')
    assert refusal(cluster[0], "Stats", group="a\nb")[0] == grpc.StatusCode.INVALID_ARGUMENT


def test_waiting_reports_are_bounded_and_hold_up_neither_other_calls_nor_the_stop(pool):
    cluster = pool.daemon(*LONG_GRACE, nodes=2)
    pool.team(CPU, 2, cluster).join(Shape(2)).round()
    cluster[1].signal(signal.SIGSTOP)

    def fill(control):
        calls = [control.start("Stats", timeout_ms=30_000) for _ in range(9)]
        (refused,) = until(lambda: [call for call in calls if call.done()], "one is refused")
        assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        return [call for call in calls if call is not refused]

    with Control(cluster[0]) as control:
        fill(control)
        assert cluster[0].ctl("health").returncode == 0
        assert control.call("Stats", local_only=True).nodes[0].groups
    # Those clients have vanished, which frees their places long before their time is up.
    until(lambda: "xpd-task" not in cluster[0].thread_names(), "the reports are given up", 20)

    with Control(cluster[0]) as control:
        waiting = fill(control)
        cluster[0].signal(signal.SIGTERM)
        assert cluster[0].process.wait(20) == 0
        assert {call.code() for call in waiting} == {grpc.StatusCode.UNAVAILABLE}


def frame(kind, flags, stream, payload=b""):
    return (
        len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload
    )


def deaf_client(daemon, methods):
    """Speaks just enough HTTP/2 to make the calls, gives them no window, and reads nothing."""
    host, port = daemon.address.rsplit(":", 1)
    client = socket.create_connection((host, int(port)))
    client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"\0\4\0\0\0\0"))
    for index, method in enumerate(methods):
        headers = {":method": "POST", ":scheme": "http", ":path": f"/expertd.v1.Control/{method}"}
        headers |= {":authority": "a", "content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
        stream = 2 * index + 1
        client.sendall(frame(1, 4, stream, block.encode()) + frame(0, 1, stream, bytes(5)))
    return client


def test_clients_that_never_read_or_vanish_stop_no_round_and_no_other_client(pool):
    cluster = pool.daemon(nodes=2)
    ranks = pool.team(CPU, 4, cluster).join()
    with deaf_client(cluster[0], ["Records", "Stats", "Events"] * 20) as deaf:
        for seed in range(5):
            deaf_client(cluster[seed % 2], ["Records", "Events"] * 4).close()
            ranks.round(seed)
        until(lambda: "xpd-task" not in cluster[0].thread_names(), "the reports are made")
        assert len(ask(cluster[0], "Records", **PATIENT).nodes) == 2
        # The calls were understood, and are still open: a reply's headers need no window.
        until(
            lambda: b"application/grpc" in deaf.recv(1 << 16, socket.MSG_PEEK), "they were served"
        )
        cluster[0].stop()


def test_unread_reports_are_dropped_oldest_first(daemon):
    options = [*SMALL_WINDOW, ("grpc.max_receive_message_length", -1)]
    with contextlib.ExitStack() as stack, Control(daemon, options) as control:
        for number in range(8):
            group = stack.enter_context(lone_rank(daemon, f"g{number}"))
            for span in range(1024):
                with group.mark("x" * 127):
                    if span % 128 == 0:  # So that the daemon keeps up.
                        control.call("Stats")
        size = control.call("Records", records=1024).ByteSize()
        request = control.type("ReportRequest")(records=1024).SerializeToString()
        calls = []
        for _ in range((256 << 20) // size + 3):
            # As a stream, the reply is read only when it is asked for.
            calls.append(control.channel.unary_stream("/expertd.v1.Control/Records")(request))
            calls[-1].initial_metadata()
        with pytest.raises(grpc.RpcError) as caught:
            next(calls[0])
        assert caught.value.code() == grpc.StatusCode.CANCELLED
        assert len(next(calls[-1])) == pytest.approx(size, 0.01)
