"""What expertctl and the metrics show of a pool."""

import json
import subprocess
import time

import pytest

from harness.build import BIN
from harness.cluster import Cluster, Topology
from harness.experts import check, connect, make, multiply, next_batch, only_for, serve, serving
from harness.happenings import HOSTILE, until_logged
from harness.metrics import metrics_text
from harness.pool import until, until_met


@pytest.fixture
def watched():
    with Cluster(Topology(2), "--metrics-listen", "127.0.0.1:0") as cluster:
        yield until_met(cluster)


def findings(daemon):
    result = daemon.ctl("diagnose", "--json", "--group", "p")
    assert result.returncode == 0, result.stderr
    return {finding["kind"]: finding for finding in json.loads(result.stdout)["findings"]}


def slowly(server, batch):
    time.sleep(0.05)
    return multiply(server, batch)


def test_a_slow_server_and_a_hot_shard_are_named_on_every_node(watched, keep):
    keep(serving(watched[1], 0, label="quick"))
    keep(serving(watched[1], 1, slowly, label=HOSTILE))
    client = keep(connect(watched[0]))

    def are_named():
        for _ in range(10):
            client.run(*only_for(0, 16))
        client.run(*only_for(7))
        return all(findings(d).keys() == {"slow_server", "hot_shard"} for d in watched.daemons)

    until(are_named, lambda: f"both are among {findings(watched[0])}")
    found = findings(watched[0])
    assert (found["slow_server"]["label"], found["slow_server"]["node"]) == (HOSTILE, "node-1")
    assert found["hot_shard"]["shard"] == 0
    for command in (["status"], ["stats"], ["top", "--count", "1"]):
        text = watched[0].ctl(*command).stdout
        assert all(words in text for words in ("Pool p", "0 (hot)", "serving (slow)", HOSTILE))
    assert 'expertd_pool_servers{pool="p",shard="1",state="slow"} 1' in metrics_text(watched[0])
    assert 'expertd_pool_tokens_total{pool="p",shard="0",server="quick/' in metrics_text(watched[1])
    assert "expertd_pool_tokens_total" not in metrics_text(watched[0])


def test_a_shard_without_a_server_and_a_stuck_server_are_named(watched, keep):
    stuck = keep(serve(watched[1], 0))
    pending = keep(connect(watched[0], patience=0.1)).run(*make(0, 9), wait=False)
    batch = next_batch(stuck)
    until_logged(watched[0], "has no server"), until_logged(watched[0], "has answered nothing")
    found = findings(watched[0])
    assert {kind: found[kind]["shard"] for kind in found} == {
        "stuck_server": 0,
        "unserved_shard": 1,
    }
    text = watched[0].ctl("status").stdout
    assert "NO SERVER" in text and "shard 1: 1 waiting for a server" in text
    assert 'expertd_pool_unserved_seconds{pool="p",shard="1"} 0\n' not in metrics_text(watched[0])
    stuck.answer(multiply(stuck, batch), batch)
    keep(serving(watched[0], 1))
    pending.wait()
    assert not findings(watched[0])


def test_a_trace_has_each_servers_batches(daemon, keep):
    server = keep(serving(daemon, 0, shards=1, label="s"))
    client = keep(connect(daemon, shards=1))
    for layer in range(3):
        check(client, tag=layer)
    events = json.loads(daemon.ctl("trace").stdout)["traceEvents"]
    slices = [(event["name"], event["args"]["tokens"]) for event in events if event["ph"] == "X"]
    assert slices == [(f"tag {layer}", size) for layer, size in enumerate(server.sizes)]
    assert any(e["args"].get("name", "").startswith("pool p shard 0 server s/") for e in events)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_demo_kills_a_server_under_checked_load(nodes):
    command = [BIN / "expertctl", "demo", "--pool", "--nodes", str(nodes)]
    text = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    assert text.count(" correct\n") == 3 and "killed" in text
