"""Exchange: any batch of sends and receives in one operation."""

import numpy as np
import pytest

from harness.arrays import MEMORIES, assert_same_bits, read
from harness.collectives import Exchange, ring, seeded_messages
from harness.rank import fails, refused_by
from harness.reference import Shape
from harness.targets import cpu_only

SIZES = (0, 1, 3, 4, 12, 13, 16, 100, 4095, 4096, 4097, 9000)


@pytest.mark.sanitize
def test_sends_of_every_size_and_alignment_reach_their_receives(team):
    def body(me):
        group = me.join(Shape(3))
        for seed, memory in enumerate(MEMORIES):
            messages = seeded_messages(seed, 3, 40, SIZES)
            Exchange(group, messages, memory, arrays=1 + seed % 2).load(seed).run().verify()
        for messages in ([], [(0, 1, 0)], [(2, 0, 5)], [(1, 1, 7), (1, 1, 0), (1, 1, 9)]):
            Exchange(group, messages).run().verify()

    team(3).run(body)


def test_full_parcels_and_hundreds_of_sends(team):
    def body(me):
        group = me.join()
        assert group.info().exchange_bytes == 1 << 20
        everything = [(source, reader, 1 << 20) for source in range(4) for reader in range(4)]
        Exchange(group, everything, "daemon").run().verify()
        Exchange(group, seeded_messages(0, 4, 1200, SIZES[:8]), "daemon").run().verify()

    team().run(body)


def test_a_ring_step_in_place(team):
    def body(me):
        group = me.join(Shape(3))
        step = Exchange(group, ring(3, 50_000))
        array = group.array(50_000, np.uint8, MEMORIES[me.rank])
        step.sends[0].data = step.receives[0].data = array.address
        held = np.random.default_rng(0).integers(0, 256, (3, 50_000), np.uint8)
        array.poison()
        array.write(held[me.rank])
        step.run().run()
        group.wait()
        assert_same_bits("held", read(me.device, {"held": array})["held"], held[me.rank - 2])

    team(3).run(body)


@cpu_only
def test_bad_calls_send_nothing(team):
    def refuse(me):
        for sizes, words in [([257], [257, 256]), ([13, 225], [225, 32, 256]), ([0] * 18, [272])]:
            with refused_by(me.group, "sends", "rank 1", "exchange_bytes", *words):
                Exchange(me.group, [(0, 1, size) for size in sizes]).run()
        with refused_by(me.group, "receives", 257, 256):
            Exchange(me.group, [(1, 0, 257)]).run()
        for field, value, words in [
            ("peer", 2, ["peer 2"]),
            ("peer", -1, ["peer -1"]),
            ("data", None, ["NULL", 8]),
            ("bytes", 2**64 - 1, [2**64 - 1]),
            ("reserved", 1, ["reserved"]),
        ]:
            operation = Exchange(me.group, [(0, 1, 8), (0, 1, 8)])
            setattr(operation.sends[1], field, value)
            with refused_by(me.group, *words):
                operation.run()
        for field, value, words in [("send_count", -1, ["sends"]), ("receives", None, ["NULL"])]:
            operation = Exchange(me.group, ring(2, 8))
            setattr(operation.call, field, value)
            with refused_by(me.group, *words):
                operation.run()

    ranks = team(2).join(Shape(2), exchange_bytes=256)
    ranks.only(0).run(refuse)
    ranks.run(lambda me: Exchange(me.group, [(0, 1, 12), (0, 1, 240), (1, 0, 256)]).run().verify())


@cpu_only
def test_exchange_bytes_is_checked_at_join(team):
    def body(me):
        for value in (15, 2**30 + 1, 2**32 + 64):
            with fails("invalid", "exchange_bytes", value):
                me.join(Shape(2), exchange_bytes=value)
        with fails("mismatch", "exchange_bytes", 64, 65):
            me.join(Shape(2), exchange_bytes=64 + me.rank)

    team(2).run(body)
