"""Daemons on loopback that are each other's peers, and how ranks are spread over them."""

import contextlib
import socket
from dataclasses import dataclass

from harness.daemon import Daemon

UCX = ("--unsafe-ucx-tcp",)  # Its TCP stands in for RDMA.


@dataclass(frozen=True)
class Topology:
    nodes: int = 1
    flags: tuple = ()

    def node_of(self, rank, ranks):
        """Two nodes take a run of ranks each. More take them in turn, so that no run is whole."""
        return rank * self.nodes // ranks if self.nodes == 2 else rank % self.nodes


@contextlib.contextmanager
def reserved_ports(count):
    """Bound but not listening, so that only a daemon which is told of one can take it."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]


class Cluster:
    """Stands in for one daemon.

    `each` maps a node to its own "flags" and keywords of Daemon. With a `network` from
    harness.network, the daemons run on its hosts instead of loopback.
    """

    def __init__(self, topology, *flags, each=None, network=None, **options):
        self.topology, self.daemons, self._network = topology, [], network
        self._held = contextlib.ExitStack()
        if network:
            self.addresses = [network.address(node) for node in range(topology.nodes)]
        else:
            self.addresses = self._held.enter_context(reserved_ports(topology.nodes))
        self._flags, self._options, self._each = (*topology.flags, *flags), options, each or {}
        try:
            for node in range(topology.nodes):
                self.daemons.append(self.start(node))
        except BaseException:
            self.kill()
            raise

    def start(self, node, **changes):
        options = {"listen": self.addresses[node], **self._options, **self._each.get(node, {})}
        options |= changes
        flags = ["--node", f"node-{node}"]
        if self._network:
            options["inside"] = self._network.hosts[node].inside
            if "EXPERTD_TLS_CERT" not in options.get("env", {}):
                flags += ["--insecure"]
        if self.topology.nodes > 1 and "--peers" not in self._flags:
            flags += ["--peers", ",".join(self.addresses)]
        return Daemon(*flags, *self._flags, *options.pop("flags", ()), **options)

    def restart(self, node, **changes):
        """Starts a new daemon at the node's address. `changes` are as for `each`."""
        self[node].stop()
        self.daemons[node] = self.start(node, **changes)

    def __getitem__(self, node):
        return self.daemons[node]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def socket_for(self, rank, ranks):
        return self[self.topology.node_of(rank, ranks)].socket

    def running(self):
        return [daemon for daemon in self.daemons if daemon.process.poll() is None]

    def groups(self):
        """Each running daemon's list."""
        return [daemon.status()["groups"] for daemon in self.running()]

    def log(self, most=1500):
        return "\n".join(f"node {n}: {each.log()[-most:]}" for n, each in enumerate(self.daemons))

    def kill(self):
        for daemon in self.daemons:
            daemon.kill()
        self._held.close()

    def stop(self):
        with self._held, contextlib.ExitStack() as stack:
            for daemon in self.daemons:
                stack.callback(daemon.stop)
