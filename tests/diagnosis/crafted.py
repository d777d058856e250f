"""Reports made up for `diagnose --file`, with the records that a model of the protocol gives."""

import json
import subprocess

from harness.build import BIN
from harness.records import HEADER

US, MS = 1_000, 1_000_000


def each(value, *arguments):
    return value(*arguments) if callable(value) else value


class Crafted:
    """One group. `nodes` gives each rank's node; `members` and `parts` can then be changed."""

    def __init__(self, Report, path, nodes=(0, 0, 0, 0), device="cpu", rdma=False):
        self.report, self.path, self.nodes = Report(), path, nodes
        self.ranks, self.epoch = range(len(nodes)), 0
        self.nic = "mlx5_0:1" if rdma else "eth0"
        self.parts, self.networks = [], []
        for node in range(max(nodes) + 1):
            self._add_node(node, device, "rdma" if rdma else "tcp")
        self.members = [
            self.parts[node].members.add(
                rank=rank,
                label=f"pod-{rank}",
                pid=100 + rank,
                nic=self.nic,
                gpu=f"GPU-{rank}" if device == "cuda" else "",
            )
            for rank, node in enumerate(nodes)
        ]
        # The model has one clock, and each rank's stamps are offset from it.
        self._now = [0 for _ in nodes]
        self._offsets = [(1 + 7 * rank % 5) * 10**13 for rank in self.ranks]

    def _add_node(self, node, device, transport):
        entry = self.report.nodes.add(node=f"n{node}")
        part = entry.groups.add(name="moe", id="1", state="running", device=device)
        part.ranks = len(self.nodes)
        entry.network.devices.add(
            name=self.nic, transport=transport, state="active", rate_mbps=400_000
        )
        for other in sorted(set(self.nodes) - {node}):
            ranks = [rank for rank in self.ranks if self.nodes[rank] == other]
            part.traffic.add(node=f"n{other}", ranks=ranks)
            entry.network.peers.add(node=f"n{other}", transport=transport)
        self.parts.append(part)
        self.networks.append(entry.network)

    def operation(self, kind, work=100 * US, moving=20 * US, transit=5 * US, shown=None, size=4096):
        """`work` and `moving` may be functions of the rank, and `transit` of two nodes.

        `shown` is the transit that the daemons believe.
        """
        self.epoch += 1
        shown = shown or transit
        entered = [self._now[rank] + int(each(work, rank)) for rank in self.ranks]
        published = [entered[rank] + each(moving, rank) for rank in self.ranks]
        for rank, member in enumerate(self.members):
            waits, shipments, here = [], [], self.nodes[rank]
            for source, there in enumerate(self.nodes):
                real, believed = (each(t, there, here) * (there != here) for t in (transit, shown))
                wait = max(published[source] + real - published[rank], 0)
                network = min(wait, believed)
                if wait:
                    waits.append({"rank": source, "peer_ns": wait - network, "network_ns": network})
                if there != here:
                    shipments.append({"rank": source, "bytes": size, "flight_ns": believed})
            waits.sort(key=lambda wait: -wait["peer_ns"] - wait["network_ns"])
            shipments.sort(key=lambda shipment: -shipment["flight_ns"])
            waited = waits[0]["peer_ns"] + waits[0]["network_ns"] if waits else 0
            peer = max((wait["peer_ns"] for wait in waits), default=0)
            offset, done = self._offsets[rank], published[rank] + waited
            devices = {"from_device": self.nic, "to_device": self.nic}
            member.records.add(
                epoch=self.epoch,
                kind=kind,
                **dict.fromkeys(["entered_ns", "freed_ns"], offset + entered[rank]),
                **dict.fromkeys(["published_ns", "collecting_ns"], offset + published[rank]),
                **dict.fromkeys(["arrived_ns", "resumed_ns", "done_ns"], offset + done),
                peer_ns=peer,
                network_ns=waited - peer,
                moving_ns=each(moving, rank),
                busy_ns=(published[rank] - self._now[rank]) * (self.epoch > 1),
                idle_ns=(entered[rank] - self._now[rank]) * (self.epoch > 1),
                waits=waits[:8],
                shipments=[shipment | devices for shipment in shipments[:4]],
            )
            member.epoch, self._now[rank] = self.epoch, done
        return self

    def rounds(self, count=30, **fields):
        for _ in range(count):
            self.operation("dispatch", **fields).operation("combine", **fields)
        return self

    def marked(self, label, work, lasts):
        """A foreign collective, which ends `lasts` after the last rank has begun it."""
        began = [self._now[rank] + each(work, rank) for rank in self.ranks]
        for rank, member in enumerate(self.members):
            ended, offset = max(began) + each(lasts, rank), self._offsets[rank]
            member.spans.add(
                label=label,
                number=self._begin(rank, label),
                began_ns=offset + began[rank],
                ended_ns=offset + ended,
                busy_ns=began[rank] - self._now[rank],
            )
            self._now[rank] = ended
        return self

    def _begin(self, rank, label):
        operations = self.members[rank].operations
        known = [stats for stats in operations if stats.label == label]
        stats = known[0] if known else operations.add(kind="mark", label=label)
        stats.begun += 1
        return stats.begun

    def hang(self, ranks, label, stalled=True):
        for rank in ranks:
            span = self.members[rank].open_span
            span.label, span.number = label, self._begin(rank, label)
            span.for_ns, span.stalled = 12_000 * MS, stalled
        return self

    def wait(self, ranks, awaited, kind="dispatch", ahead=1, stalled=True, published=True):
        """The ranks wait in the operation that is so far `ahead` of the last that all ended."""
        for rank in ranks:
            member = self.members[rank]
            member.epoch = self.epoch + ahead - (not published)
            member.waiting.epoch, member.waiting.kind = self.epoch + ahead, kind
            member.waiting.ranks.extend(awaited)
            member.waiting.for_ns, member.waiting.stalled = 12_000 * MS, stalled
        return self

    def load(self, rows, dispatches=100):
        """`rows` are those of one dispatch, by expert."""
        for member in self.members:
            member.operations.add(kind="dispatch").total.count = dispatches
        for expert, count in enumerate(rows):
            member = self.members[expert * len(self.members) // len(rows)]
            member.experts.add(expert=expert, recent_rows=int(count * dispatches))
        return self

    def end(self, status, cause):
        for part in self.parts:
            part.state, part.status, part.cause = "ended", status, cause
        return self

    def silence_last_node(self):
        node = self.report.nodes.pop().node
        self.report.missing.add(node=node, address="10.0.0.9:7410", reason="no reply in 2500 ms")
        return self

    def run(self, *flags, change=bytes):
        self.path.write_bytes(HEADER + change(self.report.SerializeToString()))
        command = [BIN / "expertctl", "diagnose", "--file", self.path, *flags]
        return subprocess.run(command, capture_output=True, timeout=60, check=False)

    def output(self, *flags, **options):
        result = self.run(*flags, **options)
        assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout.decode()

    def text(self):
        """On one line."""
        return " ".join(self.output().split())

    def findings(self, *flags):
        findings = json.loads(self.output("--json", *flags))["findings"]
        assert all(each["summary"] and each["evidence"] and each["next_step"] for each in findings)
        return findings

    def expect(self, *expected, flags=()):
        """Just these findings must be there, with at least these fields. None is absent."""
        found = self.findings(*flags)
        assert len(found) == len(expected), found
        for finding, fields in zip(found, expected, strict=True):
            assert {name: finding.get(name) for name in fields} == fields, finding
