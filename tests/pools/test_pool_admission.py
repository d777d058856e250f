"""Who may join a pool."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import Cluster, Topology
from harness.daemon import Daemon
from harness.experts import check, connect, serve, servers, serving, until_serving
from harness.happenings import lone_rank
from harness.pool import until, until_met
from harness.rank import fails

DIFFERENCES = [
    ({"model": "m@2"}, 'model "m@1", not "m@2"'),
    ({"shards": 4}, "shards 2, not 4"),
    ({"hidden": 48}, "hidden 40, not 48"),
    ({"dtype": "float16"}, "dtype float32, not float16"),
    ({"quantise": "mxfp4"}, "format plain, not mxfp4"),
    ({"extra": ((1,), "int32")}, "extra_bytes 0, not 4"),
    ({"placement": [0, 1] * 4}, "placement"),
]


def test_a_newcomer_that_differs_is_refused_by_name(two_nodes, keep):
    for shard in range(2):
        keep(serving(two_nodes[0], shard))
    with connect(two_nodes[1]):
        until_serving(two_nodes[1], 2)
    for number, (difference, words) in enumerate(DIFFERENCES):
        daemon = two_nodes[number % 2]
        with fails("mismatch", 'pool "p"', words):
            connect(daemon, **difference) if number % 3 else serve(daemon, 0, **difference)
    for daemon in two_nodes.daemons:
        with fails("denied", "secret"):
            connect(daemon, secret="another")
        check(keep(connect(daemon, max_tokens=3)))


def test_a_client_can_wait_to_learn_the_number_of_shards(nodes, keep):
    with fails("timeout", 'pool "p"'):
        connect(nodes[0], shards=None, timeout=0.1)
    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(connect, nodes[0], shards=None)
        for shard in range(3):
            keep(serving(nodes[-1], shard, shards=3))
        client = keep(connecting.result())
    assert client.shards == 3
    check(client)


def test_a_name_is_free_once_its_last_member_has_left(nodes):
    for number in range(4):
        with connect(nodes[-(number % 2)], model=f"m@{number}"):
            pass
    until(lambda: not any(d.status()["pools"] for d in nodes.daemons), "no pool is left")


def test_of_two_shapes_that_began_apart_the_older_stays(keep):
    cluster = keep(Cluster(Topology(2)))
    cluster[1].stop()
    older = keep(serving(cluster[0], 0, shards=1))
    cluster[0].signal(signal.SIGSTOP)
    cluster.restart(1)
    newer = keep(connect(cluster[1], shards=1, model="m@2"))
    cluster[0].signal(signal.SIGCONT)
    with fails("mismatch", "node-0", 'model "m@1", not "m@2"'):
        check(newer)
    assert older.sizes == []
    check(keep(connect(until_met(cluster)[1], shards=1)))


def test_jobs_share_a_pool_and_a_group_may_have_its_name(daemon, keep, monkeypatch):
    keep(serving(daemon, 0, shards=1, secret="s"))
    keep(lone_rank(daemon, "p"))
    monkeypatch.setenv("EXPERTD_JOB", "another")
    check(keep(connect(daemon, shards=1, secret="s")))
    assert [group["name"] for group in daemon.status()["groups"]] == ["p"]


def test_tenants_have_their_own_pools_and_quotas(folder, keep):
    theirs = folder / "b.sock"
    daemon = keep(Daemon("--tenants", f"name=b socket={theirs} groups=2 memory=64MiB"))
    keep(serving(daemon, 0, shards=1))
    keep(serving(theirs, 0, shards=1, model="theirs"))
    with fails("no_memory", "quota"):
        connect(theirs, shards=1, model="theirs", max_tokens=65536)
    check(keep(connect(theirs, shards=1, model="theirs")))
    with fails("busy", "quota"):
        connect(theirs, shards=1, model="theirs")
    assert len(servers(daemon, "b/p")) == 1 and servers(daemon)[0]["total"]["tokens"] == 0


def test_a_draining_node_keeps_its_members_and_takes_no_more(daemon, keep):
    keep(serving(daemon, 0, shards=1))
    client = keep(connect(daemon, shards=1))
    assert daemon.ctl("drain").returncode == 0
    with fails("busy", "draining"):
        connect(daemon, shards=1)
    check(client)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard": 2}, "shard is 2"),
        ({"shard": -1}, "shard is -1"),
        ({"shards": 9}, "shards is 9"),
        ({"shards": 0}, "shards is 0"),
        ({"max_tokens": 2}, "max_tokens is 2"),
        ({"hidden": 32768, "max_tokens": 10000}, "max_tokens is 10000"),
        ({"model": ""}, "model"),
        ({"placement": [0] * 8}, "shard 1 no expert"),
        ({"placement": [2] * 8}, "shard 2"),
        ({"linger": 2}, "linger"),
        ({"layout": "by_rank"}, "layout"),
        ({"quantise": "fp8", "scales": (1, "float32")}, "exclude"),
        ({"extra": 4}, "pair"),
    ],
)
def test_a_bad_argument_is_named(daemon, options, words):
    with fails("invalid", words):
        serve(daemon, **{"shard": 0, **options})
    with pytest.raises(TypeError, match="'ranks'"):
        connect(daemon, ranks=2)
