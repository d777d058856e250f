"""In-place combines: the node's ranks read the experts' outputs where they lie."""

import signal
from ctypes import byref, c_void_p
from dataclasses import replace

import numpy as np
import pytest
from random_cases import pick, random_shape, random_traffic

from expertd._native import check, lib
from harness.arrays import POISON, assert_same_bits
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import Output, Shape
from harness.restarts import PATIENT, run_through_a_kill
from harness.targets import cpu_only, gpu_only

MIB = 1 << 20
AREA = {"in_place_bytes": MIB}


def dispatch_step(me):
    dispatch, me.combine = me.group.prepare(in_place=True)
    dispatch.run().verify()


def combine_step(me):
    me.combine.run().verify()


def assert_same_as_copied(dispatch, unfolded=False, biases=0):
    both = [Combine(dispatch, unfolded, biases, in_place=each) for each in (True, False)]
    for combine in both:
        combine.run_and_hear_of_drops()
    in_place, copied = (combine.verify()["combined rows"] for combine in both)
    assert_same_bits("the rows combined in place", in_place, copied)


@pytest.mark.parametrize("seed", range(8))
def test_random_combines_give_the_same_bits(team, seed):
    def shape_of(rng):
        return replace(random_shape(rng), ranks=2 + seed % 3, placement=None)

    def body(me):
        shared = np.random.default_rng([77, seed])
        shape = shape_of(shared)
        traffic = random_traffic(shared, shape).but(identity=False)
        rows = max(traffic.arrivals(rank).rows for rank in range(shape.ranks))
        group = me.join(shape, in_place_bytes=1 + 4 * rows * shape.hidden)
        dispatch = Dispatch(group, traffic).run()
        dispatch.verify()
        assert_same_as_copied(dispatch, not traffic.weighted, pick(shared, 0, 1, 2))

    team(2 + seed % 3).run(body)


@pytest.mark.sanitize
@pytest.mark.parametrize(("hidden", "dtype"), [(1040, "bfloat16"), (77, "float16")])
def test_ranks_may_differ_in_layout_and_drop_rows(team, hidden, dtype):
    outputs = [Output("by_token"), Output("by_expert", 40), Output("by_expert_padded", spare=1)]

    def body(me):
        group = me.join(Shape(3, 18, 12, hidden, 20, dtype), in_place_bytes=2 * MIB)
        group.carve_area(48)
        dispatch = Dispatch(group, group.traffic(tokens=20, empty=0).but(outputs=outputs))
        if me.rank == 1:
            with fails("capacity"):
                dispatch.run()
                group.wait()
        else:
            dispatch.run()
        assert_same_as_copied(dispatch, biases=me.rank)

    team(3).run(body)


def test_many_locators_are_pushed_in_parts(team):
    def body(me):
        group = me.join(Shape(2, 64, 16, 8, 900), in_place_bytes=MIB)
        assert_same_as_copied(Dispatch(group, group.traffic(tokens=900, empty=0)).run())

    team(2).run(body)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_rows_may_be_overwritten_as_soon_as_the_call_ends(team, depth):
    def body(me):
        shape = Shape(2, 4, 4, 4096, 256, depth=depth)
        group = me.join(shape, in_place_bytes=16 * MIB, sms=me.on_gpu * (16, 1)[me.rank])
        # Rank 0 has nothing to collect, so it is through long before its reader.
        traffic = group.traffic(tokens=(0, 256), empty=0)
        dispatch, combine = group.prepare(traffic, in_place=True)
        dispatch.run()
        for _ in range(3):
            combine.load()
            combine.run()
            me.device.fill(combine.rows.address, POISON, combine.rows.bytes)
            combine.verify()

    team(2).run(body)


def test_a_rank_that_leaves_at_once_fails_no_other(team):
    def body(me):
        group = me.join(Shape(4, hidden=2048), in_place_bytes=8 * MIB, sms=me.on_gpu)
        group.round(group.traffic(tokens=(0, 128, 0, 1)), in_place=True)
        group.leave()

    team().run(body)


@pytest.mark.parametrize(
    "target", ["cpu-daemon", pytest.param("cuda-inline", marks=pytest.mark.gpu)]
)
def test_a_reader_that_dies_after_its_publish_is_not_awaited(pool, target, may_kill):
    ranks = pool.team(target, 2).join(Shape(2), **AREA)
    ranks.run(dispatch_step)
    ranks.only(1).start(combine_step)
    ranks.until_waiting_for(0)
    ranks.workers[1].kill()
    ranks.until_ended()
    ranks.only(0).run(combine_step)


def capture_a_combine(me):
    traffic = me.group.traffic(tokens=100)  # Too many for lines, which would be copies.
    dispatch, me.combine = me.group.prepare(traffic, memory="daemon", in_place=True)
    dispatch.run().verify()
    with me.device.capture() as me.replay:  # A call would be refused at once.
        me.combine.run()


def lend_and_overwrite(me):
    me.replay()
    me.device.fill(me.combine.rows.address, POISON, me.combine.rows.bytes)


@gpu_only
@pytest.mark.parametrize("topology", ["1node"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"memory_budget": 1 << 40}], ids=["plain", "budget"])
@pytest.mark.parametrize("size", [2, 3])  # A third gives up before it reads, and is awaited.
def test_rows_that_a_rank_overwrites_once_it_has_left_are_not_summed(team, options, size):
    def read(me):
        with fails("rank_lost", "rank 1"):
            me.replay()
            me.group.wait()
        assert (me.combine.result()["combined rows"].view(np.uint8) == 0xFF).all()

    ranks = team(size).join(Shape(size), **AREA, **options)
    ranks.run(capture_a_combine)
    ranks.only(*range(1, size)).run(lend_and_overwrite)
    ranks.until_waiting_for(0)
    ranks.only(1).run(lambda me: me.group.leave())
    ranks.only(*range(2, size)).run(lambda me: me.device.read([]))  # Unseen by the daemon.
    ranks.only(0).run(read)


@pytest.mark.gpu
@pytest.mark.parametrize("on_failure", [0, 1], ids=["fail", "mask"])
def test_nor_are_those_of_a_rank_that_gives_up_while_the_daemon_is_frozen(pool, on_failure):
    def time_out(me):
        lend_and_overwrite(me)
        with fails("timeout", "frozen"):
            me.group.wait()

    def read(me):
        me.replay()
        if not on_failure:
            with fails("rank_lost"):
                me.group.wait()
            assert (me.combine.result()["combined rows"].view(np.uint8) == 0xFF).all()
            return
        traffic = me.combine.traffic
        homes = traffic.shape.homes
        me.combine.traffic = traffic.but(ids=[np.where(homes[i] == 1, -1, i) for i in traffic.ids])
        me.combine.verify()

    def join(me):
        me.join(Shape(2), **AREA, on_failure=on_failure, timeout_ms=1500 * me.rank)

    ranks = pool.team("cuda-inline", 2, pool.daemon(nodes=1))
    ranks.run(join)
    ranks.run(capture_a_combine)
    ranks.daemon[0].signal(signal.SIGSTOP)
    try:
        ranks.only(1).run(time_out)
        ranks.only(0).run(read)
    finally:
        ranks.daemon[0].signal(signal.SIGCONT)


def test_it_goes_on_through_a_restart(pool, team, may_kill):
    ranks = team(3, pool.daemon(*PATIENT)).join(Shape(3), **AREA)
    ranks.run(dispatch_step)
    run_through_a_kill(ranks, combine_step)
    ranks.run(lambda me: me.group.round(1, in_place=True))


@gpu_only
def test_it_replays_in_a_graph(team):
    def body(me):
        group = me.join(Shape(3), **AREA)
        traffic = group.traffic(tokens=9, outputs=(Output(capacity=108),))
        dispatch, combine = group.prepare(traffic, memory="daemon", in_place=True)
        with me.device.capture() as replay:
            dispatch.run()
            combine.run()
        for seed in range(3):
            dispatch.load(group.traffic(seed, tokens=9, outputs=traffic.outputs))
            combine.load()
            replay()
            combine.verify()

    team(3).run(body)


def test_bad_rows_and_halves_are_refused_and_send_nothing(team):
    def body(me):
        group = me.join(Shape(2), **AREA)
        dispatch, combine = group.prepare(in_place=True)
        dispatch.run()
        with refused_by(group, "whole"):
            combine.publish()
        for rows, words in [
            (None, ["area"]),
            (group.carve(MIB // 2), ["area"]),
            (group.area - 16, ["area"]),
            (group.area + 2, ["aligned", 16]),
            (group.area + MIB - 16, [combine.rows.bytes, MIB - 16, MIB]),
        ]:
            combine.input.rows = rows
            with refused_by(group, *words):
                combine.run()
        combine.input.rows = combine.rows.address
        combine.run().verify()

    team(2).run(body)


def test_ranks_that_disagree_on_it_both_fail(team):
    def body(me):
        group = me.join(Shape(2), **AREA)
        dispatch, combine = group.prepare(in_place=me.rank == 0)
        dispatch.run()
        with fails("mismatch", "in place"):
            combine.run()
            group.wait()

    team(2).run(body)


def test_the_area_is_mapped_once_and_outlives_the_group(team):
    def body(me):
        group, again = me.join(Shape(1), **AREA), c_void_p()
        me.device.fill(group.carve_area(MIB), 9, MIB)
        with fails("busy", "already"):
            check(lib.xpd_in_place_area(group.pointer, byref(again)))
        group.wait()
        group.free(group.area)
        group.area = None
        group.carve_area(0)
        group.round()
        group.leave()
        assert (me.device.read([(group.area, MIB)])[0] == 9).all()

    team(1).run(body)


@cpu_only
def test_what_cannot_be_in_place_is_refused(pool, target):
    def body(me):
        with fails("invalid", "in_place_bytes", 1 << 36):
            me.join(Shape(1), in_place_bytes=1 << 36)
        more = me.group_bytes(Shape(1), in_place_bytes=MIB + 1) - me.group_bytes(Shape(1))
        assert more == 2 * MIB
        group = me.join(Shape(1))
        with fails("invalid", "in_place_bytes"):
            group.carve_area(0)
        dispatch, combine = group.prepare()
        dispatch.run()
        combine.input.in_place = True
        with fails("invalid", "in_place_bytes"):
            combine.run()

    pool.team(target, 1).run(body)


@cpu_only
def test_ranks_must_agree_on_the_size(team):
    def body(me):
        with fails("mismatch", "in_place_bytes", MIB, 2 * MIB):
            me.join(Shape(2), in_place_bytes=(1 + me.rank) * MIB)

    team(2).run(body)
