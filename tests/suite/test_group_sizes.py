"""What a group takes, as the library and `expertctl size` work it out beforehand."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from budget_tools import LARGE, MIB

import expertd
from harness.build import BIN
from harness.rank import Rank, fails
from harness.reference import Shape, Traffic


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_queried_size_is_enough_and_one_byte_less_is_not(pool, ranks):
    shape, arrays = Shape(ranks), 4 * MIB

    def worst_routing(me):
        group = me.join(shape)
        group.reserve(arrays)
        ids, weights = np.zeros((128, 4), np.int64), np.float32([[0.1, 0.2, 0.3, 0.4]] * 128)
        traffic = Traffic(shape, 0, [ids] * ranks, [weights] * ranks, format="prequantised")
        for words in (1, 16):
            group.round(traffic.but(given_words=words), memory="daemon")

    def refused(me):
        with fails(("no_memory", "rank_lost"), "quota"):
            me.join(shape)

    def run(quota, body):
        socket = pool.daemon("--tenants", f"name=default memory={quota}")[0].socket
        members = [Rank(rank, "cpu-daemon", socket, "sized") for rank in range(ranks)]
        try:
            with ThreadPoolExecutor(ranks) as threads:
                list(threads.map(body, members))
        finally:
            for me in members:
                me.close()

    node = ranks * expertd.group_bytes(ranks=ranks, experts=16, top_k=4, hidden=64, max_tokens=128)
    run(node, lambda me: me.join(shape))
    run(node - 1, refused)
    run(node + ranks * arrays, worst_routing)


def test_the_size_needs_no_daemon_and_never_wraps():
    largest = dict(ranks=1023, experts=4096, top_k=32, hidden=32768, max_tokens=65536, depth=8)
    window = 8 * 1023 * 65536 * 32 * 32768 * 4
    assert window < expertd.group_bytes(**largest, dtype="float32") < 1.01 * window
    assert (
        expertd.group_bytes(**largest, dtype="float32", node_ranks=1, device="cuda") > 1.99 * window
    )
    with fails("invalid", "ranks * max_tokens * top_k"):
        expertd.group_bytes(**largest | {"ranks": 1024})
    with fails("invalid", "node_ranks"):
        expertd.group_bytes(**largest, node_ranks=1024)


def test_the_calculator_gives_the_library_s_figure():
    def size(*flags):
        shape = "--ranks 32 --experts 256 --top-k 8 --hidden 7168 --max-tokens 8192".split()
        command = [BIN / "expertctl", "size", *shape, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)

    shown = json.loads(size("--node-ranks", "8", "--memory-budget", "512 MiB", "--json").stdout)
    expected = expertd.group_bytes(**LARGE, node_ranks=8)
    assert shown == {"rank_bytes": expected, "node_ranks": 8, "node_bytes": 8 * expected}
    assert 500 * MIB < expected <= 512 * MIB
    assert "Each rank takes 7.1 GiB" in size("--folded-only").stdout
    small = size("--memory-budget", "1M")
    assert small.returncode == 1 and "needs at least" in small.stderr
    assert size("--node-ranks", "33").returncode == 2
