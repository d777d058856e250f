"""Real daemons, started as the chart's pods would start them, on hosts of a private network."""

import contextlib
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from deploy_tools import PATIENCE, as_started, attempt, example, pod_of, render, write_secret
from two_ranks import two_ranks

from harness.build import BIN
from harness.daemon import Daemon
from harness.network import private_network
from harness.pool import until

VALUES = {"gpu": {"enabled": False}, "gracePeriod": "10m", "tenants": {"chat": {"memory": "1Gi"}}}


class Pods:
    """A node is a folder, which outlasts its pods. A pod is on whichever host it is given."""

    def __init__(self, stack, network, folder):
        self.stack, self.network, self.folder, self.daemons = stack, network, folder, {}
        objects = render(VALUES)
        (self.container,) = pod_of(objects["DaemonSet"])["containers"]
        write_secret(objects["Secret"], folder / "tls")
        (folder / "host.conf").write_text("multi on\n")
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        self.publish()
        for host in network.hosts:
            host.run(f"cd {folder}; for f in hosts *.conf; do mount --bind $f /etc/$f; done")

    def publish(self, *hosts):
        """What DNS says of the Service."""
        lines = [f"{self.network.ip(host)} expertd.moe.svc\n" for host in hosts]
        (self.folder / "hosts").write_text("".join(lines))

    def local(self, node, text):
        for mount, place in ("/run/expertd", node), ("/var/lib/expertd", f"{node}.records"):
            text = text.replace(mount, str(self.folder / place))
        return text.replace("/etc/expertd", str(self.folder / "tls"))

    def start(self, node, host):
        fields = {"spec.nodeName": node, "status.podIP": self.network.ip(host)}
        words, variables = as_started(self.container, fields)
        env = {name: self.local(node, value) for name, value in variables.items()}
        inside = self.network.hosts[host].inside
        daemon = Daemon(*(self.local(node, word) for word in words[1:]), env=env, inside=inside)
        self.daemons[node] = self.stack.enter_context(daemon)
        daemon.exec = [*inside, "env", *map("=".join, env.items()), BIN / "expertctl"]

    def ctl(self, node, *args):
        """As with kubectl exec."""
        return attempt(*self.daemons[node].exec, *args, "--timeout", PATIENCE)

    def peers(self, node):
        peers = json.loads(self.ctl(node, "status", "--json").stdout)["peers"]
        return [(peer["node"], peer["address"], peer["state"]) for peer in peers]

    def until_only_peer(self, node, peer, host):
        expected = [(peer, self.network.address(host), "live")]
        until(lambda: self.peers(node) == expected, lambda: f"{self.peers(node)} changes", PATIENCE)


@pytest.fixture
def pods(tmp_path_factory):
    with private_network(3) as network, contextlib.ExitStack() as stack:
        pods = Pods(stack, network, tmp_path_factory.mktemp("pods"))
        pods.publish(0, 1)
        pods.start("a", 0)
        pods.start("b", 1)
        yield pods


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])
def test_a_group_goes_on_while_each_pod_is_replaced_at_another_address(pods, ending):
    sockets = [pods.local(node, "/run/expertd/chat/expertd.sock") for node in "ab"]
    with two_ranks(sockets, PATIENCE) as start_round:
        list(start_round(0))
        # DNS is behind all along, and the second pod gets the address that the first gave up.
        for seed, (node, host, dns) in enumerate([("b", 2, (0, 1)), ("a", 1, (0, 2))], 1):
            pods.publish(*dns)
            pods.daemons[node].end(ending)
            rounds = start_round(seed)
            pods.start(node, host)
            list(rounds)
        pods.publish(1, 2)
        pods.until_only_peer("a", "b", 2)
        pods.until_only_peer("b", "a", 1)
        list(start_round(3))


def test_a_killed_daemon_without_groups_gives_way_to_the_next_of_its_node(pods):
    pods.until_only_peer("a", "b", 1)
    pods.daemons["b"].end(signal.SIGKILL)
    pods.publish(0, 2)
    pods.start("b", 2)
    pods.until_only_peer("a", "b", 2)  # Long before the grace period ends.
    assert "was replaced" in pods.daemons["a"].log()


def test_expertctl_in_a_pod_needs_no_flags_and_can_drain_only_that_pod(pods):
    assert pods.ctl("a", "health").stdout == "SERVING\n"
    pods.until_only_peer("a", "b", 1)
    doctor = pods.ctl("a", "doctor", "--no-self-test")
    assert doctor.returncode == 0, doctor.stdout
    other = pods.ctl("a", "drain", "--addr", pods.network.address(1))
    assert other.returncode == 1 and "needs an admin" in other.stderr
    assert pods.ctl("a", "drain", "--wait").returncode == 0
    assert pods.ctl("a", "health").stdout == "NOT_SERVING\n"


def test_the_benchmark_s_command_runs_across_the_nodes(pods):
    (container,) = pod_of(example("bench.yaml")[0])["containers"]
    small = ["--device=cpu", "--tokens=4", "--hidden=256", "--replays=1", "--json"]

    def bench(index):
        words, _ = as_started(container, JOB_COMPLETION_INDEX=str(index))
        words = [word.replace("/run/expertd/", "/run/expertd/default/") for word in words]
        flags = [pods.local("ab"[index], word) for word in words[1:]]
        return subprocess.check_output([BIN / words[0], *flags, *small], timeout=PATIENCE)

    with ThreadPoolExecutor(2) as threads:
        for output in threads.map(bench, range(2)):
            (result,) = json.loads(output)["results"]
            assert result["checked"] and result["ranks"] == 2
