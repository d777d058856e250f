"""Whether node folding pays for a group, by the model in docs/performance.md."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path

from ._arguments import DEFAULT_SOCKET, chosen_socket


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
    """`nodes` has each rank's. A further operation costs as much as a row for each token."""
    sizes = Counter(nodes).values()
    ranks = sum(sizes)

    def rows(size: int) -> float:
        """That so many ranks send a token, if they sum its choices first."""
        return float(1 - (1 - size / ranks) ** top_k)

    by_rank = top_k / ranks if late_weights else rows(1)
    saved = sum((1 - size / ranks) * (size * by_rank - rows(size)) for size in sizes)
    return saved > 1 + late_weights
