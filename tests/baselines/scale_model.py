#!/usr/bin/env python3
"""Prints the table of docs/performance.md's model of a 128-token decode, on nodes of 8 GPUs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.traffic import BF16_ROW, EXPERTS, FP8_ROW, Spread, chance_of_any  # noqa: E402

TOKENS, NODE_RANKS = 128, 8
KERNEL_US = 23.1 / 2  # One rank's pair on an H100.
DAEMONS_US = (65 - 17.3) / 2  # What a second daemon adds to a GPU's 1-token pair.
NIC_BYTES_PER_US, NVLINK_BYTES_PER_US = 50e3, 160e3
DEEP_EP_US = {16: "118 / 195", 32: "155 / 273", 256: "194 / 360"}


def operation_us(sent: float, pulled: float) -> float:
    """A share of what a rank pulls is on its own GPU."""
    nvlink = pulled * (1 - 1 / NODE_RANKS) / NVLINK_BYTES_PER_US
    return KERNEL_US + DAEMONS_US + sent / NIC_BYTES_PER_US + nvlink


def row(ranks: int) -> str:
    spread = Spread(ranks, ranks // NODE_RANKS, TOKENS)
    rows = TOKENS * ranks * chance_of_any(EXPERTS // ranks)
    sent = spread.dispatch_bytes(), spread.combine_bytes(node_folding=False)
    times = operation_us(sent[0], rows * FP8_ROW), operation_us(sent[1], rows * BF16_ROW)
    by_node = operation_us(spread.combine_bytes(node_folding=True), rows * BF16_ROW)
    cells = [
        ranks,
        " / ".join(f"{each / 1e6:.1f}" for each in sent),
        " / ".join(f"{each:.0f}" for each in times),
        f"{by_node + operation_us(0, 0):.0f}",
        DEEP_EP_US.get(ranks, ""),
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def table() -> str:
    return "\n".join(row(ranks) for ranks in (16, 32, 64, 128, 256))


if __name__ == "__main__":
    print(table())
