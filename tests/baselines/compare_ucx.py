#!/usr/bin/env python3
"""Compare two daemons on UCX's TCP with its own active messages, as ucx_perftest times them.

Bandwidth: one large parcel until it has landed, against ucp_am_bw with messages of that size, and
with the size that suits it best, whose one buffer stays in the cache. It is timed from the start of
its publish, since the two overlap.
Latency: what the daemons add to each operation of a 1-token pair, which is
(the pair on 2 daemons - the pair on 1) / 2 - ucp_am_lat's one-way time for a row.
The programs take turns, so that all meet the same noise. Each figure is the median of the rounds.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import positive  # noqa: E402
from baselines.isolation import isolate  # noqa: E402
from baselines.perftest import Perftest  # noqa: E402
from harness.build import BIN  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402

HIDDEN = 7168
ROW_BYTES = 2 * HIDDEN  # Plain rows, so that dispatch and combine both send this much.
SHIPPED_ROWS_PER_MIB = 64


def messages(mib: int) -> list[tuple[int, str]]:
    sizes = sorted({64, 256, 1024, mib << 10})
    return [(kib, protocol) for kib in sizes for protocol in ("eager", "default")]


def output_of(*command: object) -> dict:
    words = [str(word) for word in command]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def shipping(mib: int) -> float:
    with Cluster(Topology(nodes=2)) as cluster:
        sockets = ("--from", cluster[0].socket, "--to", cluster[1].socket)
        report = output_of(BIN / "ship_rate", *sockets, "--tokens", mib * SHIPPED_ROWS_PER_MIB)
    return report["bytes"] / statistics.median(report["replays_ns"])


def pair_us(nodes: int, pairs: int) -> float:
    flags = f"--ranks 2 --tokens 1 --hidden {HIDDEN} --format plain --pairs {pairs} --json"
    report = output_of(BIN / "expertctl", "bench", "--nodes", nodes, *flags.split())
    return report["results"][0]["pair_us"]


def one_round(perftest: Perftest, args: argparse.Namespace) -> dict[object, float]:
    return {
        "shipping": shipping(args.mib),
        **{
            (k, p): perftest.bandwidth(k << 10, 4 * args.mib << 20, p)
            for k, p in messages(args.mib)
        },
        "one_daemon": pair_us(1, args.pairs),
        "two_daemons": pair_us(2, args.pairs),
        "one_way": perftest.latency(ROW_BYTES, 16 * args.pairs),
    }


def compare(perftest: Perftest, args: argparse.Namespace) -> dict:
    rounds = [one_round(perftest, args) for _ in range(args.rounds)]
    median = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    best = max(median[message] for message in messages(args.mib))
    alike = max(median[k, p] for k, p in messages(args.mib) if k == args.mib << 10)
    return {
        "pollers": args.pollers,
        "perftest_processes": 2 if perftest.two_processes else 1,
        "bandwidth": {
            "parcel_mib": args.mib,
            "ucx": [{"kib": k, "protocol": p, "gb_s": median[k, p]} for k, p in messages(args.mib)],
            "ucx_best_gb_s": best,
            "expertd_gb_s": median["shipping"],
            "ratio": median["shipping"] / best,
            "ratio_at_its_size": median["shipping"] / alike,
        },
        "latency": {
            "message_bytes": ROW_BYTES,
            "pair_on_two_daemons_us": median["two_daemons"],
            "pair_on_one_daemon_us": median["one_daemon"],
            "ucx_one_way_us": median["one_way"],
            "added_us": (median["two_daemons"] - median["one_daemon"]) / 2 - median["one_way"],
        },
    }


def print_report(report: dict) -> None:
    def line(label: str, value: float) -> None:
        print(f"  {label:44}{value:10.2f}")

    bandwidth, latency = report["bandwidth"], report["latency"]
    print(f"Loopback TCP, --pollers {report['pollers']}\n\nBandwidth in one direction, GB/s")
    for each in bandwidth["ucx"]:
        line(f"ucp_am_bw, {each['kib']} KiB, {each['protocol']}", each["gb_s"])
    line(f"expertd, shipping {bandwidth['parcel_mib']} MiB", bandwidth["expertd_gb_s"])
    line("shipping / the best of ucp_am_bw", bandwidth["ratio"])
    line("shipping / ucp_am_bw at its size", bandwidth["ratio_at_its_size"])
    print("\nLatency with 1 token, us")
    line("pair on 2 daemons", latency["pair_on_two_daemons_us"])
    line("pair on 1 daemon", latency["pair_on_one_daemon_us"])
    line(f"ucp_am_lat, one way, {latency['message_bytes']} bytes", latency["ucx_one_way_us"])
    line("added to each operation", latency["added_us"])


def find_perftest() -> str | None:
    return shutil.which("ucx_perftest", path=BIN) or shutil.which("ucx_perftest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument(
        "--pollers",
        choices=["auto", "hot"],
        default=os.environ.get("EXPERTD_POLLERS") or "auto",
        help="the daemons' flag; hot needs 6 free cores (default: %(default)s)",
    )
    parser.add_argument("--mib", type=positive, default=64, help="of the parcel (default: 64)")
    parser.add_argument("--pairs", type=positive, default=64, help="in a replay (default: 64)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not (program := find_perftest()):
        sys.exit(f"compare_ucx: no ucx_perftest in {BIN} or on PATH; Debian's is in ucx-utils")
    if not (BIN / "ship_rate").exists():
        sys.exit(f"compare_ucx: no ship_rate in {BIN}; set EXPERTD_BUILD to a build or a bundle")
    perftest = Perftest(program, two_processes=isolate())
    if not perftest.two_processes:
        print(
            "compare_ucx: `unshare -rn` failed, so ucx_perftest is one process that talks to "
            "itself (-l). Its figures are then not those of two peers.",
            file=sys.stderr,
        )
    os.environ |= {"EXPERTD_POLLERS": args.pollers, "EXPERTD_NET_DEVICES": "lo"}
    os.environ["EXPERTD_UNSAFE_UCX_TCP"] = "1"
    try:
        report = compare(perftest, args)
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        sys.exit(f"compare_ucx: {error}")
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
