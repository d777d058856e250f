#!/usr/bin/env python3
"""The model of a 128-token decode on nodes of 8 ranks, as docs/performance.md describes it.

Prints its table for GPUs. With --check it is fitted in the same way to 2 CPU ranks, and then set
against 16 of them on a limited link between two network namespaces.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import positive  # noqa: E402
from baselines.compare_link import limited_link, link_rate, pair_us  # noqa: E402
from baselines.traffic import BF16_ROW, FP8_ROW, TOP_K, Spread  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402

TOKENS, NODE_RANKS = 128, 8
DEEP_EP_US = {16: 118 + 195, 32: 155 + 273, 256: 194 + 360}


@dataclass(frozen=True)
class Work:
    """What an operation takes of one rank, in steps and bytes."""

    kernels: int
    crossings: int
    memory: float = 0
    pulled: float = 0  # From the other ranks of its node.
    sent: float = 0


@dataclass(frozen=True)
class Machine:
    """One rank's costs. Rates are in bytes a microsecond."""

    kernel_us: float
    crossing_us: float
    memory: float
    pull: float
    wire: float = inf

    def us(self, work: Work) -> float:
        fixed = work.kernels * self.kernel_us + work.crossings * self.crossing_us
        return fixed + work.memory / self.memory + work.pulled / self.pull + work.sent / self.wire


def dispatch(spread: Spread) -> Work:
    received = spread.ranks * spread.rows_for_each_rank()
    pulled = received * (1 - spread.nodes / spread.ranks)
    rows = spread.tokens * (1 + TOP_K) + spread.rows_by_node() + received - pulled
    memory = spread.tokens * BF16_ROW + rows * FP8_ROW
    return Work(1, spread.nodes > 1, memory, pulled * FP8_ROW, spread.dispatch_bytes())


def combine(spread: Spread, node_folding: bool = False, late_weights: bool = False) -> Work:
    """Late weights take an operation of their own if nodes fold, and otherwise nothing folds."""
    unfolded, neighbours = late_weights and not node_folding, spread.ranks // spread.nodes - 1
    each = spread.tokens * TOP_K / spread.ranks if unfolded else spread.rows_for_each_rank()
    staged = (spread.ranks - 1) * each
    pulled = neighbours * each * (spread.nodes if node_folding else 1)
    sent = spread.rows_by_node() if node_folding else staged - pulled
    memory = spread.tokens * (TOP_K + 1) + 2 * staged - pulled + 2 * sent * node_folding
    extra = late_weights and node_folding
    steps = 1 + node_folding + extra, (spread.nodes > 1) + extra
    return Work(*steps, *(rows * BF16_ROW for rows in (memory, pulled, sent)))


def fit(small: float, large: float, across: float) -> Machine:
    """From pairs on 2 ranks that share a memory: of 1 token, of 128, and of 1 on two daemons."""
    both = Spread(2, 1, TOKENS - 1)
    rate = 2 * sum(w.memory + w.pulled for w in (dispatch(both), combine(both))) / (large - small)
    return Machine(small / 2, (across - small) / 2, rate, rate)


H100 = replace(fit(9.3, 39.6, 57), pull=160e3, wire=50e3)


def pair(machine: Machine, ranks: int, node_folding: bool, late_weights: bool = False) -> float:
    spread = Spread(ranks, ranks // NODE_RANKS, TOKENS)
    return machine.us(dispatch(spread)) + machine.us(combine(spread, node_folding, late_weights))


def row(ranks: int) -> str:
    spread = Spread(ranks, ranks // NODE_RANKS, TOKENS)
    works = [dispatch(spread), combine(spread), combine(spread, node_folding=True)]
    best = (min(pair(H100, ranks, folds, late) for folds in (0, 1)) for late in (0, 1))
    cells = [
        ranks,
        " / ".join(f"{work.sent / 1e6:.1f}" for work in works),
        *(f"{us:.0f}" for us in (*map(H100.us, works), *best)),
        DEEP_EP_US.get(ranks, ""),
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def table() -> str:
    return "\n".join(row(ranks) for ranks in (16, 32, 64, 128, 256))


def check(gbit: int, rounds: int, flags: Sequence[str]) -> dict[str, float]:
    def measure(cluster: Cluster, ranks: int, tokens: int, *more: str) -> float:
        runs = (pair_us(cluster, ranks, tokens, [*flags, *more]) for _ in range(rounds))
        return statistics.median(runs)

    ranks = 2 * NODE_RANKS
    with Cluster(Topology(1)) as one, Cluster(Topology(2)) as two:
        fitted = fit(measure(one, 2, 1), measure(one, 2, TOKENS), measure(two, 2, 1))
    with limited_link(gbit) as (network, cluster):
        wire = link_rate(network, 32 * gbit) / 1e6 / NODE_RANKS
        plain, folded = (measure(cluster, ranks, TOKENS, *f) for f in ([], ["--node-folding"]))
    crowd, rate = ranks / 2, fitted.memory / ranks  # Here all ranks share the cores and the memory.
    machine = Machine(fitted.kernel_us * crowd, fitted.crossing_us * crowd, rate, rate, wire)
    return {
        "measured_ms": plain / 1e3,
        "error": pair(machine, ranks, node_folding=False) / plain - 1,
        "measured_folding_ms": folded / 1e3,
        "error_folding": pair(machine, ranks, node_folding=True) / folded - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--check", type=positive, metavar="GBIT", help="the link's limit")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    args, flags = parser.parse_known_args()
    print(json.dumps(check(args.check, args.rounds, flags)) if args.check else table())


if __name__ == "__main__":
    main()
