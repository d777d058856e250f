"""Choosing a memory budget that makes chunks, and checking that they change no result."""

import re

import numpy as np
import pytest
from random_cases import pick, random_traffic, with_random_rows_and_outputs

import expertd
from harness.arrays import assert_same_bits
from harness.operations import Combine, Dispatch

MIB = 1 << 20
SMALL_EXCHANGE = {"exchange_bytes": 16}
LARGE = dict(ranks=32, experts=256, top_k=8, hidden=7168, max_tokens=8192, memory_budget=512 * MIB)


def least_budget(me, shape, node_ranks):
    with pytest.raises(expertd.NoMemoryError) as refusal:
        me.group_bytes(shape, node_ranks, memory_budget=1, **SMALL_EXCHANGE)
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


def budget_between(me, sockets, shape, share):
    """That share of the way from the least that will do to the most that any node needs."""
    sizes = {sockets.count(socket) for socket in sockets}
    least = max(least_budget(me, shape, size) for size in sizes)
    most = max(me.group_bytes(shape, size, **SMALL_EXCHANGE) for size in sizes)
    return least + int(share * (most - least))


def compare_with_no_budget(ranks, shape, seed, share):
    def run(me, group):
        shared, own = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1 + me.rank])
        results = []

        def finish(operation):
            if pick(own, True, False):
                operation.run()
            elif isinstance(operation, Dispatch) and pick(own, True, False):
                operation.publish().verify_counts().collect()
            else:
                operation.publish().collect()
            results.append(operation.verify())
            return operation

        def combine(of):
            finish(Combine(of, not of.traffic.weighted, biases=pick(own, 0, 1, 2)))

        first = finish(Dispatch(group, random_traffic(shared, group.shape)))
        combine(first)
        traffic = with_random_rows_and_outputs(shared, first.traffic)
        combine(finish(Dispatch(group, traffic, repeat=first)))
        return results

    def body(me):
        budget = budget_between(me, sockets, shape, share)
        fields = SMALL_EXCHANGE | {"sms": me.on_gpu * [0, 3, 1][(seed + me.rank) % 3]}
        plain = run(me, me.join(shape))
        cut = run(me, me.join(shape, name=f"{me.name}-cut", memory_budget=budget, **fields))
        for ours, theirs in zip(cut, plain, strict=True):
            for name in theirs:
                assert_same_bits(name, ours[name], theirs[name])
        return me.group.info().round_rows

    sockets = ranks.sockets
    (round_rows,) = set(ranks.run(body, timeout=120))
    return round_rows
