"""The flags for several nodes, as people type them."""

import pytest
from daemon_tools import eventually, run, skip_without_ipv6

from harness.cluster import reserved_ports
from harness.daemon import Daemon
from harness.network import private_network


def listed(daemon):
    return sorted(peer["address"] for peer in daemon.peers("unreachable"))


@pytest.mark.parametrize("form", ["{},{}", " {} , {} ,", "{} {}", "{}\n{}\n", ",{0},{1},{0}"])
def test_lists_of_peers(form):
    with reserved_ports(2) as absent, Daemon(env={"EXPERTD_PEERS": form.format(*absent)}) as daemon:
        assert eventually(lambda: listed(daemon) == sorted(absent))


def test_a_peer_without_a_port_has_this_daemons():
    with Daemon("--peers", "127.0.0.2") as daemon:
        assert eventually(lambda: listed(daemon)) == [daemon.address.replace(".1:", ".2:")]


@pytest.mark.parametrize("own_address", ["::1", "[::1]"])
def test_ipv6_peers(own_address):
    skip_without_ipv6()
    with (
        Daemon("--peers", own_address, listen="[::1]:0") as first,
        Daemon("--peers", first.address, listen="[::1]:0") as second,
    ):
        assert eventually(second.peers)[0]["address"] == first.address
        assert eventually(first.peers)[0]["address"].startswith("[::1]:")


def test_variables_for_the_network():
    variables = {"PEERS": "127.0.0.1", "GRACE_PERIOD": "2.5 s", "IN_FLIGHT": "512k"}
    variables |= {"NET_DEVICES": " lo, ", "REQUIRE_RDMA": "False", "GID_INDEX": ""}
    with Daemon(env={f"EXPERTD_{name}": value for name, value in variables.items()}) as daemon:
        assert [rail["device"] for rail in daemon.status()["rails"]] == ["lo"]


@pytest.mark.parametrize(
    "entry",
    [
        *("http://localhost:7410", "dns:localhost:7410", "localhost:7410/", "root@localhost"),
        *("127.0.0.1:7410;127.0.0.2:7410", "127.0.0.1;127.0.0.2", "${PEERS}", "127.0.0.0/24"),
        *("7410", ":7410", "localhost:", "localhost:grpc", "[::1", "[::1]7410", "[]", "[]:7410"),
        *("[127.0.0.1", "127.0.0.2]", "node[1-4]", "'localhost'", "*.localhost"),
    ],
)
def test_a_bad_peer_is_quoted(own, entry):
    result = run("expertd", *own, "--peers", f"127.0.0.1,{entry}")
    assert result.returncode == 2
    assert f'--peers takes HOST, HOST:PORT or [IPV6]:PORT, not "{entry}"' in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--peers", ", ,"], "--peers names no host"),
        (["--peers", "127.0.0.1:0"], "the port of --peers is 0"),
        (["--peers", "127.0.0.1:70000"], "the port of --peers is 70000"),
        (["--peers", "127.0.0.1," * 1025], "at most 1024"),
        (["--peers", "n" * 300], "--peers takes HOST"),
        (["--peers", "127.0.0.1", "127.0.0.2"], 'unexpected argument "127.0.0.2"'),
        (["--grace-period", "0"], "--grace-period takes a time from 100 ms"),
        (["--grace-period", "10000"], 'not "10000"'),
        (["--in-flight", "4"], "--in-flight takes a size from 256 KiB"),
        (["--traffic-class", "256"], "--traffic-class is 256"),
        (["--gpu-path", "direct", "--gpu-windows", "host"], "excludes --gpu-windows host"),
    ],
)
def test_bad_network_flags_are_named(own, args, cause):
    result = run("expertd", *own, *args)
    assert result.returncode == 2
    assert cause in result.stderr


def test_the_port_for_parcels_can_be_fixed():
    with private_network(1) as network:
        host = network.hosts[0]

        def start(port):
            flags = "--peers", "127.0.0.1:1", "--tcp-port", port
            return Daemon(*flags, listen="127.0.0.1:7410", inside=host.inside)

        with start(7500):
            listening = {line.split()[3] for line in host.run("ss -Hlnt").splitlines()}
            assert listening == {"127.0.0.1:7410", "127.0.0.1:7500"}
        with pytest.raises(RuntimeError, match=r"the port is in use.*another with --tcp-port"):
            start(7410)
