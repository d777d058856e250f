"""Peers, devices and port counters in a report. The RDMA ports and their sysfs are made up."""

import time
from pathlib import Path

import pytest

from harness.build import preload
from harness.control import ask
from harness.daemon import Daemon
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

NAMES = "bytes_sent bytes_received ecn_marks congestion_notices pause retransmits sequence_errors"
STANDARD = "counters/port_xmit_data=100 counters/port_rcv_data=50 counters/port_xmit_wait=9"
# By device: its files, and the totals in the order of NAMES.
DRIVERS = {
    "mlx5_0": (
        f"{STANDARD} np_ecn_marked_roce_packets=3 rp_cnp_handled=4 np_cnp_sent=99 "
        "local_ack_timeout_err=5 roce_adp_retrans=10 packet_seq_err=6 out_of_sequence=20",
        [400, 200, 3, 4, None, 15, 26],
    ),
    "ib0": (f"{STANDARD} packet_seq_err=6", [400, 200, None, None, 9, None, 6]),
    "bnxt_re0": (
        "counters/port_xmit_data=N/A tx_bytes=1 rx_bytes=2 rx_ecn_marked_pkts=3 rx_cnp_pkts=4 "
        "to_retransmits=5 seq_err_naks_rcvd=6 oos_drop_count=10",
        [1, 2, 3, 4, None, 5, 16],
    ),
    "irdma0": (
        "ip4OutOctets=1 ip6OutOctets=10 ip4InOctets=2 RxECNMrkd=3 cnpHandled=4 RetransSegs=99",
        [11, 2, 3, 4, None, None, None],
    ),
    "rxe0": ("sent_pkts=99 completer_retry_err=5 rcvd_seq_err=6", [*[None] * 5, 5, 6]),
    "bare0": ("", [None] * 7),
}


def write(port, files):
    for name, value in (file.split("=") for file in files.split()):
        path = port / (name if "/" in name else f"hw_counters/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(f"{value}\n")
        path.with_suffix(".new").replace(path)


@pytest.fixture
def mocked(tmp_path):
    ports = []
    for name, (files, _) in DRIVERS.items():
        write(tmp_path / name / "ports/1", files)
        link = "infiniband" if name == "ib0" else "ethernet"
        ports.append(f"{name} link={link} sysfs={tmp_path / name}")
    env = preload("verbs", MOCK_VERBS=";".join(ports))
    began = time.monotonic()
    with Daemon("--peers", "127.0.0.1", env=env) as daemon:
        daemon.began = began
        yield daemon


def network(daemon):
    return ask(daemon, "Stats", local_only=True).nodes[0].network


def devices(daemon):
    return {device.name.removesuffix(":1"): device for device in network(daemon).devices}


def test_each_driver_s_counters_are_found_and_the_rest_are_missing(mocked):
    found = devices(mocked)
    assert set(found) == {*DRIVERS, "lo"}
    for name, (_, totals) in DRIVERS.items():
        device = found[name]
        assert [counter.name for counter in device.counters] == NAMES.split()
        assert [None if c.missing else c.total for c in device.counters] == totals, name
        assert not any(counter.per_second for counter in device.counters)
        assert (device.transport, device.state, device.rate_mbps) == ("rdma", "active", 100_000)
        assert "is not in --net-devices" in device.unused_reason


def test_the_first_report_has_rates_and_they_die_away(mocked, tmp_path):
    port = tmp_path / "mlx5_0/ports/1"
    write(port, "counters/port_xmit_data=1000100 rp_cnp_handled=1004 ./state=1:DOWN")
    write(port, "np_ecn_marked_roce_packets=0")  # Cleared.
    device = devices(mocked)["mlx5_0"]
    elapsed = time.monotonic() - mocked.began
    if elapsed > 6:
        pytest.skip("this machine took longer than a rate is remembered")
    sent, received, marks, notices, *_ = (counter.per_second for counter in device.counters)
    assert notices >= 1000 / elapsed and sent == pytest.approx(4000 * notices)
    assert (received, marks, device.state) == (0, 0, "down")
    time.sleep(6)
    until(lambda: not devices(mocked)["mlx5_0"].counters[0].per_second, "the rate is 0")
    assert devices(mocked)["mlx5_0"].counters[0].total == 4_000_400


def test_a_group_s_traffic_shows_on_its_peer_and_its_interface(pool):
    cluster = pool.daemon(nodes=2)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, hidden=7168))
    ranks.run(lambda me: me.group.round(me.group.traffic(tokens=64, empty=0)))
    report = network(cluster[0])
    (peer,), device = report.peers, report.devices[-1]
    assert (peer.node, peer.transport, peer.fell_back, peer.resets) == ("node-1", "tcp", False, 0)
    assert min(peer.bytes_sent, peer.bytes_received) > 500_000 and peer.round_trip_ns > 0
    assert (device.name, device.transport, device.unused_reason) == ("lo", "tcp", "")
    assert device.bytes_sent >= peer.bytes_sent
    assert all(counter.missing for counter in device.counters[2:])
    if Path("/sys/class/net/lo/statistics/tx_bytes").exists():
        assert device.counters[0].total >= peer.bytes_sent and device.counters[0].per_second > 0


def test_a_daemon_without_peers_reports_no_network(daemon):
    assert network(daemon).ByteSize() == 0
