#!/usr/bin/env python3
"""How soon survivors learn of a killed rank, and how long a daemon's restart pauses two nodes.

The pause is counted from when the new daemon's process is started. Times are in milliseconds.
"""

import argparse
import os
import signal
import statistics
import sys
import time
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import positive  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

import expertd  # noqa: E402

PROCESSES = get_context("spawn")


def join(socket: str, rank: int) -> expertd.Group:
    shape = {"experts": 2, "top_k": 1, "hidden": 8, "max_tokens": 1}
    return expertd.join("recovery", rank=rank, ranks=2, socket=socket, timeout=30, **shape)


def other_rank(socket: str) -> None:
    with join(socket, 1) as group:
        while True:
            group.barrier()


def measure(nodes: int) -> float:
    with Cluster(Topology(nodes)) as cluster:
        other = PROCESSES.Process(target=other_rank, args=(cluster[-1].socket,))
        other.start()
        try:
            with join(cluster[0].socket, 0) as group:
                for _ in range(100):
                    group.barrier()
                if nodes > 1:
                    cluster[1].end(signal.SIGKILL)
                began = time.perf_counter()
                (cluster[1].begin if nodes > 1 else other.kill)()
                try:
                    for _ in range(3):  # The other rank may have published one or two ahead.
                        group.barrier()
                except expertd.RankLostError:
                    if nodes > 1:
                        raise
                else:
                    assert nodes > 1, "the death went unnoticed"
                elapsed = time.perf_counter() - began
                other.kill()
                return 1000 * elapsed
        finally:
            other.kill()
            other.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=positive, default=10, help="default: 10")
    rounds = parser.parse_args().rounds
    for label, nodes in (("a killed rank is noticed", 1), ("a restart pauses two nodes", 2)):
        times = [measure(nodes) for _ in range(rounds)]
        print(f"{label:28} median {statistics.median(times):7.1f}  worst {max(times):7.1f}")


if __name__ == "__main__":
    main()
