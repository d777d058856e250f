"""expertctl probe, and the call behind it."""

import json
import signal

import grpc
import pytest
from link_tools import CAP, CHUNK, damaged, sent

from harness.cluster import reserved_ports
from harness.control import Control, ask
from harness.daemon import Daemon
from harness.network import private_network
from harness.nodes import CPU
from harness.pool import until, until_met
from harness.reference import Shape

PATIENT = ("--grace-period", 60)


def probe(daemon, *flags, status=0):
    done = daemon.ctl("probe", "--json", *flags)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)["runs"]


@pytest.mark.usefixtures("each_transport")
def test_each_peer_is_timed_in_both_modes_with_no_group(pool):
    cluster = until_met(pool.daemon(nodes=3))
    runs = probe(cluster[1], "--messages", 40, "--timeout", 20)
    assert [(r["peer"], r["mode"], r["bytes"], r["messages"]) for r in runs] == [
        (peer, mode, size, 40)
        for peer in ("node-0", "node-2")
        for mode, size in (("paced", 64), ("burst", CHUNK))
    ]
    for run in runs:
        assert (run["outcome"], run["from_device"], run["to_device"]) == ("ok", "lo", "lo")
        assert 0 < run["best_ns"] <= min(run["median_ns"], run["mean_ns"]) <= run["p99_ns"]
        assert (run["bytes_per_second"] > 0) == (run["mode"] == "burst")
    (rail,) = cluster[2].status()["rails"]
    assert rail["bytes_received"] > 40 * CHUNK

    text = cluster[0].ctl("probe", "--peer", "node-2", "--mode", "burst", "--bytes", 1).stdout
    _, heading, row = text.splitlines()
    assert heading.split()[-5:] == ["BEST", "MEDIAN", "MEAN", "P99", "GB/S"]
    assert row.split()[:9] == ["node-2", "lo", ">", "lo", "burst", "500", "x", "8", "B"]


def test_paced_messages_keep_their_interval_and_stop_at_the_timeout(pool):
    flags = "--mode", "paced", "--interval-us", 500_000, "--messages", 1000, "--timeout", 2
    (run,) = probe(until_met(pool.daemon(nodes=2))[0], *flags)
    assert 1 <= run["messages"] <= 4


@pytest.mark.parametrize("mode", ["paced", "burst"])
@pytest.mark.usefixtures("each_transport")
def test_stale_data_is_caught(pool, mode):
    cluster = until_met(damaged(pool, "stale 30"))
    (run,) = probe(cluster[0], "--mode", mode, "--timeout", 20, status=1)
    assert run["outcome"] == "wrong_data"
    assert run["reason"] == "message 29 landed with wrong data from byte 0"


def test_a_burst_keeps_to_the_cap(pool, tmp_path):
    hold = tmp_path / "hold"
    flags = "--in-flight", CAP, *PATIENT
    cluster = until_met(damaged(pool, "hold 1", *flags, nodes=(1,), DAMAGE_FILE=str(hold)))
    hold.write_text("12")  # The two receipts that open the link, and no more.
    (run,) = probe(cluster[0], "--mode", "burst", "--timeout", 2, status=1)
    assert run["outcome"] == "unreachable" and sent(cluster[0]) < CAP + CHUNK + (64 << 10)


def test_groups_go_on_during_a_probe_and_a_second_is_refused(pool):
    cluster = until_met(pool.daemon("--in-flight", "256K", nodes=2))
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, hidden=7168))
    with Control(cluster[0]) as control:
        endless = control.start("Probe", mode="burst", messages=100_000, timeout_ms=30_000)
        until(lambda: sent(cluster[0]) > 4 * CHUNK, "the burst has begun")
        assert "most probes under way" in cluster[0].ctl("probe").stderr
        ranks.run(lambda me: me.group.round(me.group.traffic(tokens=48, empty=0)))
        assert not endless.done()
        endless.cancel()
    until(lambda: cluster[0].ctl("probe", "--messages", 2).returncode == 0, "it was given up")
    assert [each.status()["peers"][0]["resets"] for each in cluster.daemons] == [0, 0]


@pytest.mark.parametrize("stopped", [0, 1])
@pytest.mark.usefixtures("each_transport")
def test_either_daemon_can_stop_during_a_probe(pool, stopped):
    cluster = until_met(pool.daemon(nodes=2))
    with Control(cluster[0]) as control:
        endless = control.start("Probe", mode="burst", messages=100_000, timeout_ms=30_000)
        until(lambda: sent(cluster[0]) > 4 * CHUNK, "the burst has begun")
        cluster[stopped].stop()
        if stopped:
            assert [run.reason for run in endless.result().runs] == ["the peer has gone"]
        else:
            assert endless.exception().code() != grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_frozen_peer_is_reported_and_can_be_probed_afterwards(pool):
    cluster = until_met(pool.daemon(*PATIENT, nodes=2))
    cluster[1].signal(signal.SIGSTOP)
    (run,) = ask(cluster[0], "Probe", timeout_ms=300).runs
    assert (run.outcome, run.reason, run.messages) == ("unreachable", "no answer for 0.3 s", 0)
    cluster[1].signal(signal.SIGCONT)
    assert len(probe(cluster[0], "--messages", 5, "--timeout", 20)) == 2


def test_a_dead_rail_is_reported_though_grpc_works(pool):
    with private_network(2) as network:
        cluster = until_met(pool.daemon(*PATIENT, nodes=2, network=network))
        probe(cluster[0], "--messages", 2, "--timeout", 20)
        network.cut_all_but_grpc(1)
        done = cluster[0].ctl("probe", "--timeout", 2)
        assert done.returncode == 1 and "unreachable: no answer for 2 s" in done.stdout
        assert "eth0 > eth0" in done.stdout and len(cluster[0].peers()) == 1
        cluster.kill()


def test_an_address_with_no_daemon_is_reported():
    with reserved_ports(1) as (nobody,), Daemon("--peers", nobody) as daemon:
        until(lambda: daemon.peers("unreachable"), "the call has failed")
        (run,) = probe(daemon, status=1)
        assert (run["address"], run["outcome"]) == (nobody, "unreachable") and run["reason"]


def test_bad_requests_are_refused(daemon):
    done = daemon.ctl("probe")
    assert done.returncode == 1 and "without --peers" in done.stderr
    assert daemon.ctl("probe", "--bytes", CHUNK + 1).returncode == 2
    with Daemon("--peers", "127.0.0.1") as alone, Control(alone) as control:
        assert 'no peer is named "far"' in alone.ctl("probe", "--peer", "far").stderr
        for field, value in [
            ("peer", "a\x1b"),
            ("mode", "fast"),
            ("bytes", 12),
            ("bytes", CHUNK + 8),
            ("messages", 100_001),
            ("interval_us", 1_000_001),
            ("timeout_ms", 30_001),
        ]:
            error = control.start("Probe", **{field: value}).exception()
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and field in error.details()
