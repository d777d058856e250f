#!/usr/bin/env python3
"""The share of a link's bandwidth that a two-node prefill reaches, from its call to its result.

The nodes are private network namespaces, each of which sends at a limited rate. The link is
measured by a plain TCP stream each way at once. The prefill's rate is the bytes of the rows that a
node sends, over the time of a dispatch and a combine. Other flags go to `expertctl bench`.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import positive  # noqa: E402
from baselines.traffic import Spread  # noqa: E402
from harness.build import BIN  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402
from harness.network import Network, private_network  # noqa: E402

STREAM_PORT = 7411
BLOCK = 1 << 20
PREFILL = "--format prequantised --layout by_token --replays 3".split()


def stream(own: str, other: str, blocks: int) -> None:
    """One end of the two streams. Prints the bytes per second that it received."""
    with socket.create_server((own, STREAM_PORT)) as server, socket.socket() as out:
        while out.connect_ex((other, STREAM_PORT)):
            time.sleep(0.01)
        incoming, room = server.accept()[0], bytearray(BLOCK)
        sender = threading.Thread(target=lambda: [out.sendall(room) for _ in range(blocks)])
        start, left = time.perf_counter(), blocks * BLOCK
        sender.start()
        while left:
            left -= incoming.recv_into(room) or sys.exit("compare_link: a stream ended early")
        print(blocks * BLOCK / (time.perf_counter() - start))
        sender.join()


def run_together(commands: Sequence[Sequence[object]]) -> list[str]:
    ends = [subprocess.Popen(list(map(str, each)), stdout=subprocess.PIPE) for each in commands]
    outputs = [end.communicate()[0].decode() for end in ends]
    if any(end.returncode for end in ends):
        sys.exit("a program has failed")
    return outputs


def link_rate(network: Network, blocks: int) -> float:
    ends = [
        [*host.inside, sys.executable, __file__, "stream", network.ip(n), network.ip(1 - n), blocks]
        for n, host in enumerate(network.hosts)
    ]
    return statistics.mean(map(float, run_together(ends)))


@contextlib.contextmanager
def limited_link(gbit: int) -> Iterator[tuple[Network, Cluster]]:
    with private_network(2) as network, Cluster(Topology(2), network=network) as cluster:
        for host in network.hosts:
            host.run(f"tc qdisc add dev eth0 root tbf rate {gbit}gbit burst 512k limit 16m")
        yield network, cluster


def pair_us(cluster: Cluster, ranks: int, tokens: int, flags: Sequence[object]) -> float:
    nodes = range(len(cluster.daemons))
    bench = [BIN / "expertctl", "bench", "--json", "--nodes", len(nodes), *flags]
    bench += ["--ranks", ranks, "--tokens", tokens]
    outputs = run_together(
        [[*bench, "--node-rank", n, "--socket", cluster[n].socket] for n in nodes]
    )
    return float(json.loads(outputs[0])["results"][0]["pair_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--gbit", type=positive, default=5, help="the limit (default: 5)")
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8, 16], default=2, help="default: 2")
    parser.add_argument("--tokens", type=positive, default=4096, help="default: 4096")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    args, flags = parser.parse_known_args()
    spread = Spread(args.ranks, 2, args.tokens)
    by_rank = spread.dispatch_bytes() + spread.combine_bytes("--node-folding" in flags)
    sent = by_rank * args.ranks / 2
    with limited_link(args.gbit) as (network, cluster):
        rounds = [
            (
                link_rate(network, 1 + int(4 * sent) // BLOCK),
                pair_us(cluster, args.ranks, args.tokens, [*PREFILL, *flags]) / 1e6,
            )
            for _ in range(args.rounds)
        ]
    link, pair = map(statistics.median, zip(*rounds, strict=True))
    figures = {"link_gb_s": link / 1e9, "prefill_gb_s": sent / pair / 1e9, "pair_ms": pair * 1e3}
    print(json.dumps({**figures, "share": sent / pair / link}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["stream"]:
        stream(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
