"""Calls that are large for their SMs, so that readers take rows while the rest are written."""

import itertools
import json

import pytest

from harness.operations import Combine, Dispatch
from harness.rank import fails
from harness.reference import Output, Shape
from harness.restarts import PATIENT, loop_through_kills, steps
from harness.targets import gpu_only

inline = pytest.mark.parametrize("target", [pytest.param("cuda-inline", marks=pytest.mark.gpu)])
on_one_node = pytest.mark.parametrize("topology", ["1node"], indirect=True)
on_two_nodes = pytest.mark.parametrize("topology", ["2nodes", "2direct"], indirect=True)


@inline
@on_one_node
@pytest.mark.parametrize(
    ("tokens", "sms"),
    [((700, 700, 700), (2, 2, 2)), ((700, 650, 31), (1, 5, 3)), ((2, 700, 0), (4, 1, 2))],
    ids=["even", "uneven", "beside_lines"],
)
@pytest.mark.parametrize("options", [{}, {"memory_budget": 1 << 40}], ids=["plain", "budget"])
def test_rows_and_sums_are_whole_however_the_ranks_keep_pace(team, tokens, sms, options):
    def body(me):
        group = me.join(Shape(3, 6, 3, 512, 700), sms=sms[me.rank], hidden=1024, **options)
        for seed, (layout, format, unfolded, extra) in enumerate(
            [
                ("by_token", "prequantised", False, 3),
                ("by_expert", "fp8", True, 0),
                ("by_expert", "plain", False, 0),
            ]
        ):
            traffic = group.traffic(seed, tokens=tokens, weighted=not unfolded, format=format)
            dispatch = Dispatch(group, traffic.but(outputs=(Output(layout),), extra_bytes=extra))
            combine = Combine(dispatch, unfolded, biases=seed, extra=extra)
            if seed == me.rank:
                dispatch.publish().verify_counts().collect()
                combine.publish().collect()
            else:
                dispatch.run()
                combine.run()
            dispatch.verify()
            combine.verify()

    team(3).run(body)


@inline
def test_a_reader_in_chunks_takes_the_waves_of_one_that_is_not(team):
    def body(me):
        options = {"memory_budget": 1 << 40, "max_tokens": 400, "sms": (1, 3)[me.rank]}
        group = me.join(Shape(2, 4, 2, 512, 900), **options)
        group.round(group.traffic(tokens=(390, 900), empty=0))

    team(2).run(body)


@inline
def test_sums_made_early_do_not_outlast_a_mismatch(team):
    def body(me):
        group = me.join(Shape(2, 4, 2, 512, 700), sms=1)
        traffics = [group.traffic(seed, tokens=700, empty=0) for seed in range(2)]
        dispatches = [Dispatch(group, traffic).run() for traffic in traffics]
        combine = Combine(dispatches[me.rank])
        with fails("mismatch"):
            combine.run()
            group.wait()
        assert (combine.result()["combined rows"].view("uint8") == 0xFF).all()

    team(2).run(body)


@gpu_only
@pytest.mark.sanitize
@pytest.mark.three_gpu_nodes
@pytest.mark.parametrize(
    ("topology", "nodes", "on_failure"),
    [
        ("2nodes", (0, 0, 1, 1), 0),
        ("2direct", (0, 1, 0, 1), 0),
        ("3nodes", (2, 0, 1, 0), 0),
        ("2nodes", (0, 1, 1, 0), 1),
    ],
    ids=["2nodes", "2direct", "3nodes", "2nodes-mask"],
    indirect=["topology"],
)
@pytest.mark.parametrize("folds", [False, True], ids=["ranks", "nodes"])
def test_rows_and_sums_are_whole_when_the_wire_takes_waves(team, nodes, on_failure, folds):
    def body(me):
        shape = Shape(
            4, 8, 3, 2048, 320, folded_only=int(folds), folded_nodes=nodes if folds else None
        )
        group = me.join(shape, on_failure=on_failure, sms=1 + me.rank % 3)
        for seed, (layout, format, way) in enumerate(
            [
                ("by_token", "fp8", {"extra": 3}),
                ("by_expert", "plain", {"unfolded": True, "fp8": folds}),
            ]
        ):
            late, tokens = "unfolded" in way, (300, 170, 9 * seed, 250)
            traffic = group.traffic(seed, tokens=tokens, weighted=not late, format=format)
            dispatch = Dispatch(group, traffic.but(outputs=(Output(layout),)))
            combine = Combine(dispatch, **way)
            dispatch.publish().verify_counts().collect() if seed == me.rank else dispatch.run()
            combine.publish().collect() if seed == me.rank - 2 else combine.run()
            dispatch.verify(), combine.verify()

    team(4).place(*nodes).run(body)


@gpu_only
@on_two_nodes
def test_the_wire_starts_before_the_publish_has_ended(pool, team):
    """A parcel is queued from its flag until its first piece is sent."""

    def kinds_never_queued():
        """In a trace, a parcel's steps follow it, and those of no length are left out."""
        slices = json.loads(ranks.daemon[0].ctl("trace").stdout)["traceEvents"]
        return {
            parcel["args"]["epoch"] % 2
            for parcel, step in itertools.pairwise(each for each in slices if each["ph"] == "X")
            if "bytes" in parcel.get("args", ()) and step["name"] in ("sending", "in flight")
        }

    def pair(me):
        me.group.round(me.group.traffic(tokens=512, empty=0))
        me.group.wait()

    ranks = team(2, pool.daemon()).join(Shape(2, 4, 2, 4096, 512), sms=1)
    for _ in range(10):
        ranks.run(pair)
        if kinds_never_queued() == {0, 1}:
            return
    pytest.fail("every dispatch or every combine was shipped after its flag")


@gpu_only
@pytest.mark.usefixtures("may_kill")
@pytest.mark.parametrize("topology", ["2nodes"], indirect=True)
@pytest.mark.parametrize("folds", [False, True], ids=["ranks", "nodes"])
def test_waves_on_the_wire_go_on_through_restarts(pool, team, tmp_path, folds):
    def body(me):
        for step in steps(me, tmp_path):
            me.group.round(me.group.traffic(step, tokens=100, empty=0))

    nodes = 0, 0, 1
    shape = Shape(3, 6, 3, 4096, 100, folded_only=int(folds), folded_nodes=nodes if folds else None)
    ranks = team(3, pool.daemon(*PATIENT)).place(*nodes).join(shape, sms=1)
    loop_through_kills(ranks, body, tmp_path, 3)
