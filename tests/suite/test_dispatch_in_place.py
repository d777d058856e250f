"""Dispatches in place: the node's ranks write their rows straight to each other's outputs."""

import pytest

from harness.arrays import POISON
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import Output, Shape
from harness.restarts import PATIENT, run_through_a_kill
from harness.targets import gpu_only

MIB = 1 << 20
AREA = {"in_place_bytes": 4 * MIB}
BY_TOKEN = (Output("by_token"),)


def in_place(group, seed=0, outputs=BY_TOKEN, memory=None, **fields):
    return Dispatch(group, group.traffic(seed, outputs=outputs, **fields), memory, in_place=True)


def prepare(me):
    me.dispatch = in_place(me.group)


def dispatch_step(me):
    me.dispatch.run().verify()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("hidden", "memory"), [(2432, None), (77, None), (256, "unaligned_daemon")]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"memory_budget": 1 << 40, "max_tokens": 7}, {"on_failure": 1}],
    ids=["whole", "chunks", "masks"],
)
def test_each_format_arrives_whole_and_can_be_repeated_and_combined(
    team, topology, hidden, memory, options
):
    if "on_failure" in options and "--gpu-path" in topology.flags:
        pytest.skip("masks need the host path")

    def body(me):
        group = me.join(Shape(3, 9, 4, hidden, 20), **AREA, **options)
        group.carve_area(16 * me.rank + 16)
        for seed, format in enumerate(["plain", "prequantised", "fp8"]):
            first = in_place(group, seed, memory=memory, tokens=(20, 0, 13), format=format)
            first.run().verify()
            again = Dispatch(group, first.traffic.but(seed=9), repeat=first, in_place=True)
            again.run().verify()
            Combine(again, in_place=seed == 1).run().verify()

    team(3).run(body)


@pytest.mark.sanitize
@pytest.mark.parametrize("capacity", [0, 5, 17])
def test_rows_past_the_capacity_are_not_written(team, capacity):
    def body(me):
        group = me.join(Shape(3, 3, 3), **AREA)
        outputs = Output("by_token"), Output("by_token", capacity), Output("by_token")
        dispatch = in_place(group, outputs=outputs, tokens=12, empty=0)
        if me.rank == 1:
            with fails("capacity", capacity):
                dispatch.run()
                group.wait()
        else:
            dispatch.run()
        dispatch.verify()
        Combine(dispatch).run_and_hear_of_drops().verify()

    team(3).run(body)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_rows_are_there_when_the_call_ends_and_not_before_it_begins(team, depth):
    def body(me):
        shape = Shape(2, 4, 4, 4096, 256, depth=depth)
        group = me.join(shape, **AREA, sms=me.on_gpu * (16, 1)[me.rank])
        dispatch = in_place(group, tokens=(0, 256), empty=0)  # Rank 0 is through long before.
        rows = dispatch.outputs["rows"]
        for _ in range(3):
            dispatch.run()
            me.device.fill(rows.address, POISON, rows.bytes)
            group.wait()
            assert (me.device.read([(rows.address, rows.bytes)])[0] == POISON).all()
            dispatch.run().verify()

    team(2).run(body)


@pytest.mark.parametrize("topology", ["1node"], indirect=True)
def test_a_source_that_dies_after_its_publish_fails_the_call(team, may_kill):
    def capture(me):
        """A replay reaches the kernels, where a call would be refused at once."""
        me.dispatch = in_place(me.group, memory="daemon")
        me.call = me.dispatch.run
        if me.on_gpu:
            with me.device.capture() as me.call:
                me.dispatch.run()

    def fail(me):
        with fails("rank_lost", "rank 1"):
            me.call()
            me.group.wait()
        assert not me.on_gpu or (me.dispatch.result()["ids"] == -1).all()

    ranks = team(2).join(Shape(2), **AREA)
    ranks.run(capture)
    ranks.only(1).start(lambda me: (me.call(), me.group.wait()))
    ranks.until_waiting_for(0)
    ranks.workers[1].kill()
    ranks.until_ended()
    ranks.only(0).run(fail)


def test_it_goes_on_through_a_restart(pool, team, may_kill):
    ranks = team(3, pool.daemon(*PATIENT)).join(Shape(3), **AREA)
    ranks.run(prepare)
    run_through_a_kill(ranks, dispatch_step)
    ranks.run(lambda me: in_place(me.group, 1).run().verify())


@gpu_only
def test_it_replays_in_a_graph(team):
    def body(me):
        group, outputs = me.join(Shape(3), **AREA), (Output("by_token", 27),)
        dispatch = in_place(group, outputs=outputs, memory="daemon", tokens=9)
        with me.device.capture() as replay:
            dispatch.run()
        for seed in range(3):
            dispatch.load(group.traffic(seed, tokens=9, outputs=outputs))
            replay()
            dispatch.verify()

    team(3).run(body)


def test_bad_rows_other_layouts_and_halves_are_refused(team):
    def body(me):
        group = me.join(Shape(2), **AREA)
        with refused_by(group, "by_token", "by_expert"):
            in_place(group, outputs=(Output(),)).run()
        dispatch = in_place(group)
        for rows, word in [(group.carve(MIB), "area"), (group.area + 2, "aligned")]:
            dispatch.output.rows = rows
            with refused_by(group, word):
                dispatch.run()
        dispatch.output.rows = dispatch.outputs["rows"].address
        with fails("invalid", "whole"):
            dispatch.publish().collect()
        dispatch.output.in_place = False
        dispatch.collect().verify()

    team(2).run(body)


def test_ranks_that_disagree_on_it_both_fail_and_write_no_area(team):
    def body(me):
        group = me.join(Shape(2), **AREA)
        me.device.fill(group.carve_area(0), POISON, 4 * MIB)
        dispatch = Dispatch(group, group.traffic(outputs=BY_TOKEN), in_place=me.rank == 0)
        with fails("mismatch", "dispatch in place"):
            dispatch.run()
            group.wait()
        assert me.rank == 0 or (me.device.read([(group.area, 4 * MIB)])[0] == POISON).all()

    team(2).run(body)
