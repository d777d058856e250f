"""The bytes that uniform routing puts on the network, on average, in the benchmark's shape."""

from dataclasses import dataclass
from math import comb

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
FP8_ROW, BF16_ROW = HIDDEN + HIDDEN // 128 * 4, 2 * HIDDEN


def chance_of_any(experts: int) -> float:
    """That a token chooses at least one of so many experts."""
    return 1 - comb(EXPERTS - experts, TOP_K) / comb(EXPERTS, TOP_K)


@dataclass(frozen=True)
class Spread:
    """Ranks in equal nodes, with equal shares of the experts. Figures are what one rank sends."""

    ranks: int
    nodes: int
    tokens: int

    def rows_by_node(self) -> float:
        return self.tokens * (self.nodes - 1) * chance_of_any(EXPERTS // self.nodes)

    def rows_for_each_rank(self) -> float:
        return self.tokens * chance_of_any(EXPERTS // self.ranks)

    def rows_by_rank(self) -> float:
        return (self.ranks - self.ranks // self.nodes) * self.rows_for_each_rank()

    def dispatch_bytes(self) -> float:
        return FP8_ROW * self.rows_by_node()

    def combine_bytes(self, node_folding: bool) -> float:
        return BF16_ROW * (self.rows_by_node() if node_folding else self.rows_by_rank())
