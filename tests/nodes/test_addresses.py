"""Which interfaces daemons use, and how they follow the names of their peers."""

import time

import pytest

from harness.network import PORT
from harness.nodes import CPU, SHORT_GRACE
from harness.pool import until
from harness.reference import Shape


def test_every_port_is_on_the_device_of_the_listen_address(network, pool):
    host = network.hosts[0]
    host.run(
        "ip link add name a0 type veth peer name z0; ip address add 10.78.0.1/24 dev a0;"
        "ip address add 10.79.0.1/24 dev z0; ip link set dev a0 up; ip link set dev z0 up"
    )
    pool.team(CPU, 2, pool.daemon(nodes=2, network=network)).join(Shape(2)).round()
    listening = {line.split()[4] for line in host.run("ss -Hlntu").splitlines()}
    hosts = {address.rpartition(":")[0] for address in listening}
    assert len(listening) == 2, "one for gRPC and one for parcels"
    assert hosts <= {network.ip(0), f"[::ffff:{network.ip(0)}]"}


def test_links_use_the_named_interface_though_a_route_prefers_another(network, pool):
    for node, host in enumerate(network.hosts[:2]):
        host.run(
            "ip link add name other type veth peer name far; ip link set dev far up;"
            f"ip address add 10.77.0.{node + 101}/32 dev other; ip link set dev other up;"
            f"ip route replace 10.77.0.0/24 dev eth0 src 10.77.0.{node + 101}"
        )
    cluster = pool.daemon("--net-devices", "eth0", nodes=2, network=network)
    pool.team(CPU, 2, cluster).place(0, 1).join(Shape(2)).round()


class Names:
    """A host's own /etc/hosts, which is all that it consults."""

    def __init__(self, host, folder):
        self._file = folder / "hosts"
        self.point_to()
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        for name in ("hosts", "nsswitch.conf", "host.conf"):
            host.run(f"[ ! -e /etc/{name} ] || mount --bind {folder / name} /etc/{name}")
        host.run("[ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd")

    def point_to(self, *nodes):
        self._file.write_text("".join(f"127.0.0.{node + 1} experts\n" for node in nodes))


@pytest.fixture
def by_name(network, pool, tmp_path):
    """Three daemons of one host and port, whose --peers is a name with no address yet."""
    host = network.hosts[0]
    names = Names(host, tmp_path)
    each = {n: {"listen": f"127.0.0.{n + 1}:{PORT}"} for n in range(3)}
    flags = "--peers", "experts", *SHORT_GRACE
    return names, pool.daemon(*flags, nodes=3, each=each, inside=host.inside)


def test_peers_follow_a_name_whose_addresses_change(pool, by_name):
    names, cluster = by_name
    (unknown,) = until(lambda: cluster[0].peers("unreachable"), "the name has no address")
    assert unknown["address"] == f"experts:{PORT}" and unknown["reason"]

    names.point_to(0, 1)
    pool.team(CPU, 2, cluster).place(0, 1).join(Shape(2)).round()
    cluster[1].stop()
    names.point_to(0, 2)
    pool.team(CPU, 2, cluster).place(0, 2).join(Shape(2)).round()
    wanted = [(f"127.0.0.3:{PORT}", "live")]
    until(
        lambda: [(p["address"], p["state"]) for p in cluster[0].status()["peers"]] == wanted,
        "only the new address is left",
    )


def test_a_group_outlasts_the_name_that_its_daemons_met_by(pool, by_name):
    names, cluster = by_name
    names.point_to(0, 1, 2)
    ranks = pool.team(CPU, 2, cluster).place(0, 1).until_linked().join(Shape(2))
    names.point_to()
    until(lambda: not cluster[2].peers(), "a daemon with no group is given up")
    time.sleep(1)
    ranks.round()
    assert [peer["node"] for peer in cluster[0].peers()].count("node-1") == 1
