"""xpd_count_choices(), which involves no other rank."""

import numpy as np
import pytest

from expertd._native import CountChoices, check, lib
from harness.arrays import assert_same_bits, read
from harness.operations import ID_TYPES, Dispatch
from harness.rank import fails, refused_by
from harness.reference import Shape, ceil_div

RANKS = 3


def count(group, ids, experts, node_ranks, leave_out=()):
    given = group.array(ids.shape, ids.dtype, "ordinary", guard=0)
    given.write(ids)
    sizes = {"by_expert": experts, "by_rank": RANKS, "by_node": ceil_div(RANKS, node_ranks or 1)}
    outputs = {
        name: group.array(max(size, 0), np.int32, "ordinary") for name, size in sizes.items()
    }
    outputs["in_rank"] = group.array((len(ids), RANKS), np.uint8, "ordinary")
    outputs = {name: array for name, array in outputs.items() if name not in leave_out}
    call = CountChoices(ids=given.address, experts=experts, node_ranks=node_ranks)
    call.id_type, (call.tokens, call.top_k) = ID_TYPES.index(ids.dtype.name), ids.shape
    for name, array in outputs.items():
        array.poison()
        setattr(call, name, array.address)
    check(lib.xpd_count_choices(group.pointer, call, group.device.stream))
    return read(group.device, outputs)


@pytest.mark.sanitize
def test_counts_and_flags_leave_out_empty_and_bad_ids(pool, target):
    def body(me):
        group, rng = me.join(Shape(RANKS)), np.random.default_rng(me.rank)
        for tokens, top_k, each in [(0, 1, 1), (1, 32, 1365), (700, 7, 2), (2500, 8, 85)]:
            experts, node_ranks = RANKS * each, (1, 2, 1024)[me.rank]
            ids = rng.integers(-2, experts + 1, (tokens, top_k)).astype(ID_TYPES[me.rank % 2])
            if me.rank % 2:
                ids[:1, :1] = 1 << 32
            valid = (ids >= 0) & (ids < experts)
            homes = np.where(valid, ids // each, -RANKS * node_ranks)[:, :, None]
            flags = (homes == np.arange(RANKS)).any(1)
            nodes = (homes // node_ranks == np.arange(ceil_div(RANKS, node_ranks))).any(1)
            wanted = {
                "by_expert": np.bincount(ids[valid], minlength=experts),
                "by_rank": flags.sum(0),
                "by_node": nodes.sum(0),
                "in_rank": flags,
            }
            for leave_out in ((), ("by_expert", "in_rank"), ("by_rank", "by_node")):
                for name, got in count(group, ids, experts, node_ranks, leave_out).items():
                    assert_same_bits(name, got, wanted[name])

    pool.team(target, RANKS).run(body)


def test_bad_calls_name_the_cause_and_hold_nothing_up(pool):
    def body(me):
        group, ids = me.join(Shape(RANKS)), np.zeros((2, 2), np.int32)
        for words, arguments in [
            (("experts", 4, "multiple"), (ids, 4, 1)),
            (("experts", 4098), (ids, 4098, 1)),
            (("top_k", 33), (np.zeros((1, 33), np.int32), 3, 1)),
            (("node_ranks", 0), (ids, 3, 0)),
        ]:
            with fails("invalid", *words):
                count(group, *arguments)
        group.round()

    pool.team("cpu-daemon", RANKS).run(body)


def test_all_counts_is_refused_past_its_ranks(pool):
    def body(me):
        group = me.join(Shape(9))
        with refused_by(group, "all_counts", 8, 9):
            Dispatch(group, group.traffic(), all_counts=True).run()
        group.round()

    pool.team("cpu-daemon", 9).run(body)
