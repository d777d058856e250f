"""Hosts in private namespaces, joined by a bridge that can lose their packets. Needs no root."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

PORT = 7410
# Debian keeps ip and tc off an ordinary user's PATH.
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

# Classic BPF, which needs neither netem nor a compiler: (code, jump if true, if false, constant).
LOAD_WORD, LOAD_HALF, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x28, 0x15, 0x35, 0x06
RANDOM, ETHERTYPE, SOURCE_PORT, DESTINATION_PORT = 0xFFFFF038, 12, 34, 36
DROP, PASS = (RETURN, 0, 0, 2), (RETURN, 0, 0, 0)


class Unavailable(Exception):
    pass


class Host:
    """A network and a mount namespace. `inside` is a command prefix that enters them."""

    def __init__(self, parent=None):
        enter = [*parent.inside, "unshare"] if parent else ["unshare", "--map-root-user"]
        self._holder = subprocess.Popen(
            [*enter, "--net", "--mount", "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            raise Unavailable(self._holder.communicate()[1].decode())
        self.pid = self._holder.pid
        self.inside = ("nsenter", f"-t{self.pid}", "-U", "-n", "-m", "--preserve-credentials")

    def run(self, script):
        result = subprocess.run(
            [*self.inside, "sh", "-ec", script],
            env={**os.environ, "PATH": PATH},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise Unavailable(f"{script}: {result.stderr}")
        return result.stdout

    def bytes_sent(self):
        return int(self.run("cat /sys/class/net/eth0/statistics/tx_bytes"))

    def retransmissions(self):
        lines = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("RetransSegs")])

    def close(self):
        self._holder.communicate()


class Network:
    """Host n has 10.77.0.(n + 1) on eth0, and no route to anywhere else."""

    def __init__(self, stack, count):
        self.hub = stack.enter_context(contextlib.closing(Host()))
        self.hub.run("ip link add name hub type bridge; ip link set dev hub up")
        self.hosts = []
        for n in range(count):
            host = stack.enter_context(contextlib.closing(Host(self.hub)))
            self.hub.run(
                f"ip link add name port{n} type veth peer name eth0 netns {host.pid};"
                f"ip link set dev port{n} master hub up; tc qdisc add dev port{n} clsact"
            )
            # UCX finds its devices in sysfs, which shows the namespace that mounted it.
            host.run(
                f"mount -t sysfs sysfs /sys; ip address add {self.ip(n)}/24 dev eth0;"
                "ip link set dev lo up; ip link set dev eth0 up"
            )
            self.hosts.append(host)
        self.cut(0)  # To learn now whether this kernel can.
        self.heal(0)

    def ip(self, node):
        return f"10.77.0.{node + 1}"

    def address(self, node):
        return f"{self.ip(node)}:{PORT}"

    def _filter(self, node, *test):
        """Drops the IPv4 packets to and from a host that get through `test` without a jump."""
        program = [(LOAD_HALF, 0, 0, ETHERTYPE), (IF_EQUAL, 0, len(test) + 1, 0x800), *test]
        program += [DROP, PASS]
        code = ",".join([str(len(program)), *(" ".join(map(str, step)) for step in program)])
        for way in ("ingress", "egress"):
            self.hub.run(f"tc filter add dev port{node} {way} bpf da bytecode '{code}'")

    def lose(self, node, share):
        for host in self.hosts:  # Or a whole burst would count as one packet.
            host.run("ip link set dev eth0 gso_max_segs 1")
        self._filter(node, (LOAD_WORD, 0, 0, RANDOM), (IF_AT_LEAST, 1, 0, int(share * 2**32)))

    def cut(self, node):
        self._filter(node)

    def cut_all_but_grpc(self, node):
        self._filter(
            node,
            *((LOAD_HALF, 0, 0, SOURCE_PORT), (IF_EQUAL, 3, 0, PORT)),
            *((LOAD_HALF, 0, 0, DESTINATION_PORT), (IF_EQUAL, 1, 0, PORT)),
        )

    def heal(self, node):
        self.hub.run(f"tc filter del dev port{node} ingress; tc filter del dev port{node} egress")

    def dropped(self, node):
        queues = json.loads(self.hub.run(f"tc -s -j qdisc show dev port{node}"))
        return sum(queue["drops"] for queue in queues if queue["kind"] == "clsact")


@contextlib.contextmanager
def private_network(hosts):
    """Skips the test where one cannot be made."""
    for program in ("unshare", "nsenter", "mount", "ip", "tc", "ss"):
        if not shutil.which(program, path=PATH):
            pytest.skip(f"{program} is not installed")
    with contextlib.ExitStack() as stack:
        try:
            network = Network(stack, hosts)
        except Unavailable as error:
            pytest.skip(f"no private network can be made here: {str(error).strip()}")
        yield network
