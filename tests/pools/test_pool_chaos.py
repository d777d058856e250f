"""Seeded faults under checked load change no bit, and leave no hang or leak."""

import json
import random
import re
import signal
import time
from pathlib import Path

import pytest

from harness.cluster import Cluster, Topology
from harness.daemon import PATIENTLY, memory_kib
from harness.experts import Process, run_for_ever, serve_in_process
from harness.network import private_network
from harness.pool import until, until_met
from harness.targets import LONG, takes_the_cores

NODES = 3
FAULTS = 1000 if LONG else 30
LASTING = 0  # This node's daemon is never replaced, so that it would show a leak.


class Stage:
    def __init__(self, cluster, network, keep, seed):
        self.cluster, self.network, self.keep = cluster, network, keep
        self.random = random.Random(seed)
        self.servers = [self.server(number % 2) for number in range(4)]
        self.clients = [self.client() for _ in range(3)]

    def socket(self):
        return self.random.choice(self.cluster.daemons).socket

    def server(self, shard):
        options = {"max_tokens": self.random.choice((5, 16, 64)), "delay": 0.001}
        return self.keep(Process(serve_in_process, self.socket(), shard, **options))

    def client(self):
        priority = self.random.choice(("low", "normal", "high"))
        return self.keep(Process(run_for_ever, self.socket(), patience=0.1, priority=priority))

    def pause(self):
        time.sleep(self.random.choice((0, 0.01, 0.05, 0.3)))

    def until_all_go_on(self):
        wanted = [client.count + 2 for client in self.clients]

        def all_have():
            assert all(each.status is None for each in self.clients + self.servers), (
                self.cluster.log()
            )
            return all(c.count >= n for c, n in zip(self.clients, wanted, strict=True))

        until(all_have, lambda: f"every client goes on:\n{self.cluster.log()}")

    def replace_server(self):
        number = self.random.randrange(len(self.servers))
        if self.random.random() < 0.3 and self.servers[number].count:
            self.servers[number].signal(signal.SIGTERM)
            assert self.servers[number].wait() == 0
        self.servers[number].kill()
        self.servers[number] = self.server(number % 2)

    def replace_client(self):
        self.clients.pop(self.random.randrange(len(self.clients))).kill()
        self.clients.append(self.client())

    def stop_one(self):
        one = self.random.choice(self.servers + self.clients + self.cluster.daemons)
        one.signal(signal.SIGSTOP)
        self.pause()
        one.signal(signal.SIGCONT)

    def replace_daemon(self):
        daemon = self.cluster[self.random.randrange(LASTING + 1, NODES)]
        daemon.replace(self.random.choice((signal.SIGKILL, signal.SIGTERM)))

    def partition(self):
        node = self.random.randrange(NODES)
        self.random.choice((self.network.cut, self.network.cut_all_but_grpc))(node)
        self.pause()
        if self.random.random() < 0.1:
            time.sleep(3.5)  # Past the grace period.
        self.network.heal(node)


def holdings(daemon):
    (node,) = json.loads(daemon.ctl("stats", "--json", *PATIENTLY).stdout)["nodes"]
    used = [quota["used"] for quota in node["tenants"][0]["quotas"]]
    regions = Path(f"/proc/{daemon.pid}/maps").read_text().count("memfd:")
    return *used, len(node["pools"]), regions, daemon.thread_names().count("executor")


def is_sanitized(daemon):
    return re.search("lib[at]san", Path(f"/proc/{daemon.pid}/maps").read_text())


def resident_kib(daemon):
    return memory_kib(daemon.pid)["RssAnon"]


@takes_the_cores
@pytest.mark.timeout(60 + 3 * FAULTS)
def test_faults_change_no_bit_and_leave_nothing_behind(keep):
    network = keep(private_network(NODES))
    cluster = until_met(keep(Cluster(Topology(NODES), "--grace-period", "3s", network=network)))
    stage = Stage(cluster, network, keep, seed=FAULTS)
    stage.until_all_go_on()
    faults = [stage.replace_server] * 2 + [stage.replace_client, stage.stop_one] * 2
    faults += [stage.replace_daemon, stage.partition]
    resident = resident_kib(cluster[LASTING])
    for _ in range(FAULTS):
        stage.random.choice(faults)()
        stage.until_all_go_on()
    for process in stage.clients + stage.servers:
        process.kill()
    for daemon in cluster.daemons:
        until(
            lambda d=daemon: not any(holdings(d)), lambda d=daemon: f"{holdings(d)} is given back"
        )
    growth = resident_kib(cluster[LASTING]) - resident
    print(f"{FAULTS} faults; the lasting daemon has grown by {growth} KiB")
    assert growth < 16 << 10 or is_sanitized(cluster[LASTING])
