#!/usr/bin/env python3
"""Tally how often `expertctl diagnose`, with its default flags, names the fault of a seeded run.

Fails unless it is right in 95% of them, blames no rank for a slow link, and finds nothing in the
healthy ones. Slow links need user namespaces, ip and tc.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

import conftest  # noqa: E402, F401 (It tells this process and the ranks where the library is.)
from baselines.arguments import positive  # noqa: E402
from diagnosis.runs import FAULTS, draw, is_right, perform  # noqa: E402
from harness.pool import Pool  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=positive, default=80)
    parser.add_argument("--first-seed", type=int, default=0)
    flags = parser.parse_args()
    runs, right, blamed, pool = Counter(), Counter(), 0, Pool()
    try:
        for seed in range(flags.first_seed, flags.first_seed + flags.runs):
            run = draw(seed)
            findings = perform(pool, run)
            runs[run.fault] += 1
            right[run.fault] += (good := is_right(run, findings))
            blamed += run.fault == "slow_link" and any("rank" in finding for finding in findings)
            print(f"seed {seed}: {'right' if good else 'WRONG'}: {run}", flush=True)
            for finding in [] if good else findings:
                print("   ", finding["kind"], finding["summary"], *finding["evidence"], flush=True)
    finally:
        pool.close()
    for fault in FAULTS:
        print(f"{fault}: {right[fault]} of {runs[fault]} right")
    print(f"all: {right.total()} of {runs.total()} right ({right.total() / runs.total():.1%})")
    print(f"slow links for which a rank was blamed: {blamed}")
    passed = right.total() >= 0.95 * runs.total() and not blamed and right["none"] == runs["none"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
