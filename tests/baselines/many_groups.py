#!/usr/bin/env python3
"""The CPU time that a daemon spends on joining many groups of two nodes, and on them when idle."""

import argparse
import json
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS.parent / "client" / "python")]

from baselines.arguments import numbers  # noqa: E402
from harness.build import LIB  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))

import expertd  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402
from harness.daemon import cpu_seconds  # noqa: E402
from harness.pool import until_met  # noqa: E402

SHAPE = dict(ranks=2, experts=2, top_k=1, hidden=8, max_tokens=4, exchange_bytes=16)
IDLE_SECONDS = 3


def mean_cpu_seconds(cluster: Cluster) -> float:
    return float(statistics.mean(cpu_seconds(daemon.pid) for daemon in cluster.daemons))


def measure(count: int) -> tuple[float, float]:
    def join_all(rank: int) -> list[expertd.Group]:
        socket = cluster[rank].socket
        return [expertd.join(f"g{n}", rank=rank, socket=socket, **SHAPE) for n in range(count)]

    with Cluster(Topology(2)) as cluster, ThreadPoolExecutor(2) as threads:
        until_met(cluster)
        before = mean_cpu_seconds(cluster)
        groups = [group for some in threads.map(join_all, range(2)) for group in some]
        joining = mean_cpu_seconds(cluster) - before
        time.sleep(1)
        before = mean_cpu_seconds(cluster)
        time.sleep(IDLE_SECONDS)
        idle = (mean_cpu_seconds(cluster) - before) / IDLE_SECONDS
        for group in groups:
            group.close()
    return joining, idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--groups", type=numbers, default=[100, 400], help="default: 100,400")
    parser.add_argument("--runs", type=int, default=3, help="whose median is given; default: 3")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for count in args.groups:
        runs = [measure(count) for _ in range(args.runs)]
        joining, idle = map(statistics.median, zip(*runs, strict=True))
        figures = {"joining_cpu_s": round(joining, 3), "idle_percent": round(100 * idle, 2)}
        print(json.dumps({"groups": count, **figures}), flush=True)


if __name__ == "__main__":
    main()
