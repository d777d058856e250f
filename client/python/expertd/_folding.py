"""Whether node folding pays for a group, by the model in docs/performance.md."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path

from ._arguments import DEFAULT_SOCKET, chosen_socket

# The model's costs, in the time that one row for each of 128 tokens takes on the wire.
PULL, RELAY, OPERATION = 0.31, 0.13, 0.78


def node_of(socket: str | None) -> Hashable:
    """Equal for the ranks of one daemon, though their containers differ in host name and path."""
    path = chosen_socket(socket) or DEFAULT_SOCKET
    machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    try:
        found = os.stat(path)
    except OSError:  # The join will wait for it, or say why not.
        return machine, path
    return machine, found.st_dev, found.st_ino


def pays(nodes: Iterable[Hashable], top_k: int, late_weights: bool) -> bool:
    """`nodes` has each rank's."""
    sizes = Counter(nodes).values()
    ranks = sum(sizes)

    def rows(size: int) -> float:
        """That so many ranks send a token, if they sum its choices first."""
        return float(1 - (1 - size / ranks) ** top_k)

    by_rank = top_k / ranks if late_weights else rows(1)
    saved = sum(
        (1 - size / ranks) * (size * by_rank - rows(size) - PULL * (size - 1) * rows(1))
        for size in sizes
    )
    return saved > RELAY + OPERATION * late_weights
