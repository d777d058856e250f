#!/usr/bin/env python3
"""Where a pair across two daemons on loopback spends its time, from their trace.

Prints a line of JSON for each number of ranks and tokens, with medians in microseconds: of the
ranks' steps, and of their parcels' on the way. Other flags go to `expertctl bench`.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import numbers  # noqa: E402
from baselines.compare_link import pair_us  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402
from harness.gpu import private_mps  # noqa: E402

KINDS = "dispatch", "combine"
STEPS = "publish", "queued", "sending", "in flight", "collect"
SMS = 128  # For all ranks together.


def medians(events: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """An operation or a parcel has its epoch, and its steps follow it."""
    slices = [e for e in events if e["ph"] == "X"]
    kinds = {e["args"]["epoch"]: e["name"] for e in slices if e["name"] in KINDS}
    wholes = defaultdict(list)
    for event in slices:
        if "args" in event:
            steps = dict.fromkeys(STEPS[1:4] if "bytes" in event["args"] else STEPS[::4], 0.0)
            wholes[kinds.get(event["args"].get("epoch"))].append(steps)
        elif event["name"] in steps:
            steps[event["name"]] = event["dur"]
    return {
        kind: {
            step: round(statistics.median(each[step] for each in wholes[kind] if step in each), 1)
            for step in STEPS
        }
        for kind in KINDS
    }


def measure(ranks: int, tokens: int, flags: Sequence[object]) -> dict[str, Any]:
    with Cluster(Topology(2)) as cluster:
        pair = round(pair_us(cluster, ranks, tokens, flags), 1)
        trace = json.loads(cluster[0].ctl("trace", "--records", "200").stdout)
    return {"ranks": ranks, "tokens": tokens, "pair": pair, **medians(trace["traceEvents"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=numbers, default=[2], help="default: 2")
    parser.add_argument("--tokens", type=numbers, default=[1, 16, 128], help="default: 1,16,128")
    args, flags = parser.parse_known_args()
    with private_mps() if args.device == "cuda" else contextlib.nullcontext():
        for ranks, tokens in itertools.product(args.ranks, args.tokens):
            own = ["--device", "cuda", "--sms", SMS // ranks] if args.device == "cuda" else []
            print(json.dumps(measure(ranks, tokens, [*own, *flags])), flush=True)


if __name__ == "__main__":
    main()
