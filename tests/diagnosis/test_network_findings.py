"""slow_link, idle_nic and tcp_fallback, from crafted reports."""

import pytest

from diagnosis.crafted import MS, US

TWO = (0, 0, 1, 1)


def link(**fields):
    return {"kind": "slow_link", "rank": None, **fields}


def slow_from(node, delay):
    return lambda source, _: delay if source == node else 5 * US


def test_a_steadily_slow_link_names_both_ends(craft):
    group = craft(TWO).rounds(transit=4 * MS)
    ends = {"node": "n0", "nic": "eth0", "peer_node": "n1", "peer_nic": "eth0"}
    group.expect(link(cause="steady", direction="unknown", mean_ns=4 * MS, best_ns=4 * MS, **ends))


def test_a_direction_is_given_where_the_two_differ(craft):
    group = craft(TWO).rounds(transit=slow_from(1, 8 * MS))
    group.expect(link(node="n1", peer_node="n0", direction="to_peer"))
    assert "The link from node n1 (eth0) to node n0 (eth0)" in group.text()


@pytest.mark.parametrize("nodes", [(0, 1), TWO, (0, 1, 1, 1)])
def test_a_one_way_delay_that_was_split_evenly_blames_no_rank(craft, nodes):
    group = craft(nodes).rounds(transit=slow_from(0, 20 * MS), shown=10 * MS)
    assert any(record.peer_ns > 5 * MS for record in group.members[-1].records)
    group.expect(link(direction="unknown"))


def test_nor_does_it_when_the_rank_that_waits_less_sleeps_more(craft):
    """As ranks do that are paced by a timer."""
    group = craft((0, 1))
    for network in group.networks:
        network.peers[0].round_trip_ns = 20 * MS
    group.operation("barrier", transit=slow_from(0, 20 * MS), shown=10 * MS)
    group.rounds(
        work=lambda rank: (25 - 20 * rank) * MS, transit=slow_from(0, 20 * MS), shown=10 * MS
    )
    group.expect(link())


def test_a_late_rank_and_a_slow_link_are_both_found(craft):
    group = craft(TWO).rounds(transit=4 * MS, work=lambda rank: MS + 20 * MS * (rank == 3))
    group.expect({"kind": "late_rank", "rank": 3}, link())


def test_a_link_whose_best_is_far_below_its_mean_is_congested(craft):
    group = craft(TWO, "cuda", rdma=True)
    for round in range(20):
        group.rounds(1, transit=600 * US if round % 2 else 167_400 * US, size=21_840_000)
    group.expect(link(cause="congested", bytes_per_second=260_000_000))
    assert "a mean of 84.0 ms (0.26 GB/s) and 600 µs at best" in group.text()


@pytest.mark.parametrize(
    ("counter", "cause"),
    [
        ({"name": "ecn_marks", "per_second": 900}, "congested"),
        ({"name": "pause", "per_second": 900}, "congested"),
        ({"name": "ecn_marks", "total": 10**9}, "steady"),
        ({"name": "ecn_marks", "per_second": 900, "missing": True}, "steady"),
        ({"name": "bytes_sent", "per_second": 1e9}, "steady"),
    ],
)
def test_counters_that_rise_mean_congestion(craft, counter, cause):
    group = craft(TWO, "cuda", rdma=True).rounds(transit=300 * US)
    group.networks[1].devices[0].counters.add(**counter)
    group.expect(link(cause=cause))
    assert (f"{counter['name']} rises by 900 a second" in group.text()) == (cause == "congested")


@pytest.mark.parametrize(("mbps", "findings"), [(25_000, []), (400_000, [link()])])
def test_a_large_parcel_is_allowed_the_time_that_the_device_needs(craft, mbps, findings):
    group = craft((0, 1), "cuda", rdma=True).rounds(transit=40 * MS, size=100_000_000)
    group.networks[0].devices[0].rate_mbps = mbps
    group.expect(*findings)


def test_ordinary_tcp_is_no_slow_link_for_a_gpu_group(craft):
    craft(TWO, "cuda").rounds(transit=300 * US).expect()


def test_a_few_slow_parcels_are_noise(craft):
    craft(TWO).rounds(40).rounds(3, transit=500 * MS).expect()


def test_a_daemon_that_wakes_slowly_is_not_the_link(craft):
    group = craft(TWO).rounds(transit=8 * MS)
    for member in group.members:
        for shipment in (each for record in member.records for each in record.shipments):
            shipment.waking_ns, shipment.flight_ns = 8 * MS, 5 * US
    group.expect()


def test_a_delay_that_no_rank_waits_for_is_no_finding(craft):
    group = craft(TWO).rounds(transit=8 * MS)
    for record in (each for member in group.members for each in member.records):
        record.network_ns = 0
    group.expect()


def test_the_slow_links_of_one_port_are_one_finding(craft):
    group = craft((0, 1, 2, 3)).rounds(transit=lambda a, b: 6 * MS if 2 in (a, b) else 5 * US)
    group.expect(link(node="n2", links=3))


@pytest.mark.parametrize(
    ("nodes", "port", "cause"),
    [
        (TWO, {"state": "active", "bytes_sent": 100}, "idle"),
        (TWO, {"state": "down"}, "down"),
        (TWO, {"state": "down", "unused_reason": "is down"}, "down"),
        ((0, 1), {"state": "down"}, "down"),
        ((0, 1), {"state": "active"}, None),
        ((0, 1), {"state": "down", "unused_reason": "is down"}, None),
        (TWO, {"state": "active", "bytes_received": 10**8}, None),
        (TWO, {"state": "active", "unused_reason": "is not in --net-devices"}, None),
    ],
)
def test_a_port_is_idle_if_it_could_take_a_rank_from_another(craft, nodes, port, cause):
    group = craft(nodes, rdma=True).rounds(3)
    group.networks[1].devices[0].bytes_sent = 10**9
    group.networks[1].devices.add(name="mlx5_1:1", transport="rdma", **port)
    idle = {"kind": "idle_nic", "node": "n1", "nic": "mlx5_1:1", "cause": cause}
    group.expect(*[idle] * bool(cause))


def test_no_port_is_idle_while_there_is_no_traffic(craft):
    group = craft(TWO, rdma=True)
    group.networks[0].devices.add(name="mlx5_1:1", transport="rdma", state="active")
    group.expect()


@pytest.mark.parametrize("nodes", [(0, 1), (0, 1, 2, 3)])
def test_a_fall_back_to_tcp_is_told_once(craft, nodes):
    group = craft(nodes, rdma=True)
    for node, network in enumerate(group.networks):
        for peer in network.peers:
            peer.fell_back, peer.reason = node == 1 or peer.node == "n1", "n1 has no RDMA port"
    (finding,) = group.findings()
    assert finding["kind"] == "tcp_fallback" and "n1 has no RDMA port" in group.text()
    assert finding["node" if len(nodes) > 2 else "peer_node"] == "n1"
