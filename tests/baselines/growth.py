#!/usr/bin/env python3
"""How a CPU pair's time and a group's memory grow with the tokens and the ranks.

Speed is the bytes that all ranks move in a pair, over its time. Other figures are for each rank.
Memory is that of the group's own regions, without the caller's arrays: what is reserved, and what
has been touched. Other flags go to `expertctl bench`, and must leave its shape alone.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import numbers  # noqa: E402
from baselines.traffic import BF16_ROW, EXPERTS, FP8_ROW, TOP_K, chance_of_any  # noqa: E402
from harness.build import BIN  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

REGION = r"/memfd:(?!buffer).*\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+) kB"


def regions(pid: int) -> tuple[int, int]:
    """The KiB reserved and touched in a daemon's regions, other than buffers."""
    sizes = re.findall(REGION, Path(f"/proc/{pid}/smaps").read_text())
    return sum(int(size) for size, _ in sizes), sum(int(touched) for _, touched in sizes)


def moved_bytes(ranks: int) -> float:
    """What a pair reads and writes for one token: in the caller's arrays, and in the windows."""
    homes = ranks * chance_of_any(EXPERTS // ranks)
    arrays = 2 * BF16_ROW + TOP_K * (FP8_ROW + BF16_ROW)
    return arrays + FP8_ROW * (1 + homes) + 2 * BF16_ROW * homes * (1 - 1 / ranks)


def measure(ranks: int, tokens: int, flags: Sequence[str]) -> dict[str, float]:
    reserved = touched = 0
    with Daemon() as daemon:
        words = [BIN / "expertctl", "bench", "--json", "--socket", daemon.socket, *flags]
        words += ["--ranks", ranks, "--tokens", tokens, "--max-tokens", tokens]
        command = list(map(str, words))
        # A run of its own, because looking slows the daemon.
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as bench:
            while bench.poll() is None:
                reserved, touched = map(max, (reserved, touched), regions(daemon.process.pid))
                time.sleep(0.01)
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if bench.returncode or done.returncode:
        sys.exit("growth: expertctl bench failed")
    pair_us = json.loads(done.stdout)["results"][0]["pair_us"]
    moved = tokens * moved_bytes(ranks)
    return {
        "ranks": ranks,
        "tokens": tokens,
        "moved_mib": round(moved / 2**20, 1),
        "gb_s": round(ranks * moved / pair_us / 1e3, 1),
        "reserved_mib": round(reserved / ranks / 1024, 1),
        "touched_mib": round(touched / ranks / 1024, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=numbers, default=[4, 16, 64], help="default: 4,16,64")
    parser.add_argument("--tokens", type=numbers, default=[128], help="default: 128")
    args, flags = parser.parse_known_args()
    for ranks in args.ranks:
        for tokens in args.tokens:
            print(json.dumps(measure(ranks, tokens, flags)), flush=True)


if __name__ == "__main__":
    main()
