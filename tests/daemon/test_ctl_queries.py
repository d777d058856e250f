"""expertctl's command line, health and status."""

import concurrent.futures
import contextlib
import json
import re
import socket

import grpc
import numpy as np
import pytest
from daemon_tools import TIMEOUT, eventually, run

import expertd
from harness.cluster import Cluster, Topology

SHAPE = {"experts": 6, "top_k": 2, "hidden": 8, "max_tokens": 4, "dtype": "float32"}


def join(daemon, name, rank=0, ranks=1):
    return expertd.join(name, rank=rank, ranks=ranks, device="cpu", socket=daemon.socket, **SHAPE)


def table_in(text, title):
    """The rows of the table whose first heading is `title`, without their notes."""
    (block,) = (block for block in text.split("\n\n") if block.startswith(f"{title}  "))
    heading, *rows = (re.split(r"  +", line) for line in block.splitlines())
    return [dict(zip(heading, row, strict=True)) for row in rows if row[0]]


def table(daemon, title="GROUP"):
    return table_in(daemon.ctl("status").stdout, title)


def encode(fields):
    """A protobuf message, from a dict of field numbers to ints, strings, dicts and lists."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, value):
        if isinstance(value, list):
            return b"".join(field(number, each) for each in value)
        if isinstance(value, int):
            return varint(number << 3) + varint(value % 2**64)
        body = value.encode() if isinstance(value, str) else encode(value)
        return varint(number << 3 | 2) + varint(len(body)) + body

    return b"".join(field(*item) for item in fields.items())


@pytest.fixture
def threads(daemon):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool
        daemon.stop()  # Ends any join that a failed test left waiting.


@pytest.fixture
def unanswered():
    """A loopback port that is ours, but refuses connections until it listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held, f"127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def mock_server(reply, service="grpc.health.v1.Health", method="Check"):
    handler = grpc.unary_unary_rpc_method_handler(lambda request, context: reply)
    methods = grpc.method_handlers_generic_handler(service, {method: handler})
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, handlers=[methods])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def test_the_address_may_come_before_or_after_or_from_a_variable(daemon, unanswered):
    address, wrong = daemon.address, {"EXPERTD_ADDR": unanswered[1]}
    for result in [
        run("expertctl", "--addr", address, "health", env=wrong),
        run("expertctl", "health", f"--addr={address}", "--timeout", "30s", env=wrong),
        run("expertctl", "--timeout", 30, "health", "--addr", address.split(":")[1]),
        run("expertctl", "health", env={"EXPERTD_ADDR": address}),
    ]:
        assert (result.returncode, result.stdout, result.stderr) == (0, "SERVING\n", "")
    assert json.loads(daemon.ctl("--json", "health").stdout) == {"status": "SERVING"}


def test_proxy_variables_are_ignored(daemon, unanswered):
    env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://{unanswered[1]}")
    env |= {"no_proxy": "", "no_grpc_proxy": ""}
    assert run("expertctl", "health", "--addr", daemon.address, env=env).stdout == "SERVING\n"


@pytest.mark.parametrize("command", ["health", "status"])
def test_no_daemon_is_reported_without_waiting(unanswered, command):
    result = run("expertctl", command, "--addr", unanswered[1], "--timeout", 3600)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert f"no daemon answers at {unanswered[1]}" in line


def test_a_silent_server_times_out(unanswered):
    held, address = unanswered
    held.listen()
    result = run("expertctl", "status", "--addr", address, "--timeout", "200ms")
    assert result.returncode == 1
    assert f"at {address} within 0.2 s" in result.stderr


def test_health_fails_unless_serving():
    with mock_server(b"\x08\x02") as address:
        result = run("expertctl", "health", "--addr", address)
    assert (result.returncode, result.stdout) == (1, "NOT_SERVING\n")


@pytest.mark.parametrize(
    ("command", "cause"), [("health", "is not a valid"), ("status", "may not be expertd")]
)
def test_another_kind_of_server_is_reported(command, cause):
    with mock_server(b"\xff\xff") as address:
        result = run("expertctl", command, "--addr", address)
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--help"], "status"),
        (["help"], "health"),
        (["status", "-h"], "--timeout"),
        (["help", "health"], "Usage: expertctl health"),
    ],
)
def test_help(args, expected):
    result = run("expertctl", *args)
    assert result.returncode == 0
    assert expected in result.stdout


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "Usage:"),
        (["--json", "stauts"], 'unknown command "stauts"'),
        (["status", "moe"], 'unexpected argument "moe"'),
        (["--addr", "status"], "--addr needs a value"),
        (["status", "--addr", "localhost"], "takes HOST:PORT"),
        (["status", "--addr", "127.0.0.1:0"], "from 1 to 65535"),
        (["health", "--timeout", "nan"], "--timeout takes"),
        (["health", "--timeout", "0"], "--timeout takes"),
    ],
)
def test_bad_usage_is_named(unanswered, args, cause):
    result = run("expertctl", *args, env={"EXPERTD_ADDR": unanswered[1]})
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_status_without_groups(daemon):
    assert daemon.status()["groups"] == []
    text = daemon.ctl("status").stdout
    assert daemon.socket in text
    assert text.endswith("No groups.\n")


def test_odd_group_names_survive(daemon):
    names = ['say "moe"', "back\\slash", "%s%n", "专家 🚀", "{},:[]", "n" * 100]
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(join(daemon, name))
        assert [group["name"] for group in daemon.status()["groups"]] == names
        assert [row["GROUP"] for row in table(daemon)] == names


def test_status_names_the_ranks_that_are_waited_for(daemon, threads):
    joins = [threads.submit(join, daemon, "moe", 1, 3)]
    (group,) = eventually(lambda: daemon.status()["groups"])
    assert (group["state"], group["waiting_for"], group["cause"]) == ("joining", [0, 2], "")
    assert {key: group[key] for key in SHAPE} == SHAPE
    assert group["members"] == [{"rank": 1, "epoch": 0, "gpu": "", "nic": ""}]
    (row,) = table(daemon)
    assert (row["RANKS"], row["WAITING FOR"]) == ("1/3", "ranks 0, 2")

    joins += [threads.submit(join, daemon, "moe", rank, 3) for rank in (0, 2)]
    with contextlib.ExitStack() as stack:
        *early, late = (stack.enter_context(joined.result(TIMEOUT)) for joined in joins)
        tokens = np.ones((1, 8), np.float32), np.int32([[0, 5]]), np.ones((1, 2), np.float32)
        pending = [rank.dispatch(*tokens, wait=False) for rank in early]
        eventually(lambda: daemon.status()["groups"][0]["waiting_for"] == [2])
        (row,) = table(daemon)
        assert (row["STATE"], row["EPOCH"], row["WAITING FOR"]) == ("running", "1", "rank 2")

        late.dispatch(*tokens)
        for dispatch in pending:
            dispatch.wait()
        (group,) = daemon.status()["groups"]
        assert (group["waiting_for"], group["windows"]) == ([], "host")
        assert group["window_bytes"] > 0

        late.close()
        eventually(lambda: daemon.status()["groups"][0]["state"] == "ended")
        assert re.search(r"\n  ended: .*rank 2", daemon.ctl("status").stdout)


def test_status_shows_the_other_nodes():
    with concurrent.futures.ThreadPoolExecutor(3) as pool, Cluster(Topology(nodes=2)) as cluster:
        here, there = cluster.daemons
        joins = [pool.submit(join, here, "moe", 0, 3), pool.submit(join, there, "moe", 1, 3)]
        eventually(lambda: [g["ranks_elsewhere"] for g in here.status()["groups"]] == [1])
        assert table(here)[0]["RANKS"] == "2/3"

        joins.append(pool.submit(join, there, "moe", 2, 3))
        with contextlib.ExitStack() as stack:
            for joined in joins:
                stack.enter_context(joined.result(TIMEOUT))
            text, status = here.ctl("status").stdout, here.status()
    assert table_in(text, "GROUP")[0]["RANKS"] == "3/3"
    assert re.search(r"\n  on node-1 \(127.0.0.1:\d+\): ranks 1\D+2, over tcp\n", text)
    (peer,), (rail,) = table_in(text, "PEER"), table_in(text, "RAIL")
    assert (peer["NODE"], peer["STATE"], peer["TRANSPORT"]) == ("node-1", "live", "tcp")
    assert (rail["RAIL"], rail["DROPPED"]) == ("lo", "0")
    assert f"No RDMA: {status['no_rdma_reason']}\n" in text
    assert status["groups"][0]["nodes"][0]["ranks"] == [1, 2]


def test_status_shows_every_network_field_and_no_control_character():
    odd = "a\x1b[2J\n%s"
    reply = {
        6: {1: "moe", 4: 2, 18: {1: odd, 2: odd, 3: 1, 4: "rdma"}, 19: "host", 20: odd},
        7: "1.22.0",
        8: {1: "127.0.0.1:1", 2: "refused", 3: odd, 6: odd, 7: 2**64 - 1},
        9: [{1: "mlx5_0:1", 2: "rdma", 3: 3 << 29, 4: 7, 5: {3: 2, 5: 1}}, {1: "lo"}],
        10: [{1: "mlx5_0:1", 4: 2500, 5: 3, 6: "::1"}, {1: "mlx5_1:1", 5: -1, 7: "it is down"}],
        11: odd,
        12: 64 << 10,
    }
    with mock_server(encode(reply), "expertd.v1.Control", "Status") as address:
        text = run("expertctl", "status", "--addr", address).stdout
        status = json.loads(run("expertctl", "status", "--json", "--addr", address).stdout)
    shown = "a?[2J?%s"
    assert "\x1b" not in text
    assert f"  on {shown} ({shown}): rank 1, over rdma\n  GPU path: host: {shown}\n" in text
    (peer,) = table_in(text, "PEER")
    assert (peer["NODE"], peer["REASON"], peer["SENT"]) == (shown, shown, "16.0 EiB")
    assert [list(row.values())[2:] for row in table_in(text, "RAIL")] == [
        ["1.5 GiB", "7 B", "2 repeated, 1 malformed"],
        ["0 B", "0 B", "0"],
    ]
    assert [list(row.values())[3:] for row in table_in(text, "NIC")] == [
        ["2.5 Gb/s", "::1 (index 3)", "-"],
        ["0 Gb/s", "-", "it is down"],
    ]
    assert text.endswith(f"UCX 1.22.0, locked-memory limit: 64.0 KiB\nNo RDMA: {shown}\n")
    assert [nic["gid_index"] for nic in status["nics"]] == [3, -1]
    assert (status["peers"][0]["reason"], status["peers"][0]["bytes_sent"]) == (odd, 2**64 - 1)
    assert status["rails"][0]["dropped"]["repeated"] == 2
