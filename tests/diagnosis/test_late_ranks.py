"""late_rank and cold_start, from crafted reports."""

import random

import pytest

from diagnosis.crafted import MS, US


def late(*ranks, by=10 * MS, base=100 * US):
    return lambda rank: base + by * (rank in ranks)


def blames(rank, **fields):
    return {"kind": "late_rank", "group": "moe", "rank": rank, **fields}


@pytest.mark.parametrize("nodes", [(0,), (0, 0), (0, 1, 2, 0), (0,) * 8 + (1,) * 8])
def test_a_healthy_group_gives_no_finding(craft, nodes):
    group = craft(nodes).rounds()
    group.expect()
    assert "No findings. Examined group moe (running): 60 operations" in group.text()


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1), (0, 1, 1, 0), (0,) * 12 + (1,) * 12])
def test_a_late_rank_is_named_with_its_place(craft, nodes):
    group = craft(nodes, "cuda", rdma=True).rounds(work=late(1))
    place = {"node": f"n{nodes[1]}", "label": "pod-1", "gpu": "GPU-1", "nic": "mlx5_0:1"}
    group.expect(blames(1, ranks=[1], where="outside", **place))
    assert group.findings()[0]["late_ns"] == pytest.approx(10 * MS, rel=0.01)
    assert f"Rank 1 (node n{nodes[1]}, process pod-1, GPU GPU-1) arrives" in group.text()


def test_a_rank_may_be_late_for_one_kind_of_operation(craft):
    group = craft()
    for _ in range(10):
        group.operation("dispatch").operation("combine", work=late(2)).operation("barrier")
    group.expect(blames(2, operation="combine"))


@pytest.mark.parametrize(
    ("every", "ms", "found"),
    [(4, 3, False), (8, 9, True), (16, 9, False), (16, 30, True), (25, 500, False)],
)
def test_the_more_seldom_a_rank_is_late_the_later_it_must_be(craft, every, ms, found):
    group = craft()
    for round in range(1, 101):
        group.rounds(1, work=late(3, by=ms * MS * (round % every == 0)))
    group.expect(*[blames(3)] * found)


def test_several_ranks_may_be_late(craft):
    craft((0,) * 4).rounds(work=late(0, 1, 3)).expect(blames(0), blames(1), blames(3))


def test_a_rank_that_is_far_less_late_is_only_mentioned(craft):
    group = craft().rounds(work=lambda rank: [0, 0, 8, 30][rank] * MS + US)
    group.expect(blames(3))
    assert "by less than half as much: rank 2" in group.text()


@pytest.mark.parametrize("nodes", [(0, 0, 1, 1), (0, 1, 1, 1, 1, 1, 1, 1)])
def test_a_late_node_is_one_finding(craft, nodes):
    ranks = [rank for rank, node in enumerate(nodes) if node]
    group = craft(nodes).rounds(work=late(*ranks))
    group.expect({"kind": "late_rank", "node": "n1", "ranks": ranks})
    assert "All of node n1" in group.text()


def test_one_rank_with_nothing_to_do_does_not_make_the_others_late(craft):
    craft((0,) * 8).rounds(work=late(*range(1, 8))).expect()


def test_time_spent_moving_data_is_told_apart(craft):
    craft().rounds(moving=late(2)).expect(blames(2, where="moving"))


@pytest.mark.parametrize(
    ("device", "by", "base", "flags", "found"),
    [
        ("cpu", 900 * US, 100 * US, (), False),
        ("cpu", 1100 * US, 100 * US, (), True),
        ("cpu", 900 * US, 100 * US, ("--threshold", "500us"), True),
        ("cpu", 10 * MS, 100 * US, ("--threshold", "20ms"), False),
        ("cuda", 45 * US, 50 * US, (), False),
        ("cuda", 55 * US, 50 * US, (), True),
        ("cpu", 3 * MS, 20 * MS, (), False),
        ("cpu", 6 * MS, 20 * MS, (), True),
    ],
)
def test_lateness_must_pass_the_floor_and_a_share_of_the_cycle(
    craft, device, by, base, flags, found
):
    group = craft(device=device).rounds(work=late(1, by=by, base=base))
    group.expect(*[blames(1)] * found, flags=flags)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_noise_that_strikes_every_rank_blames_none(craft, ranks):
    rng = random.Random(ranks)
    group = craft((0,) * ranks)
    group.rounds(120, work=lambda _: 100 * US + (rng.random() < 0.2) * rng.uniform(1, 20) * MS)
    group.expect()


def test_a_busy_rank_that_nobody_waits_for_is_not_late(craft):
    group = craft().rounds(work=late(1))
    for member in group.members:
        for record in member.records:
            del record.waits[:]
    group.expect()


def test_only_the_calls_that_all_ranks_recorded_are_compared(craft):
    group = craft((0, 0, 1, 1)).rounds(work=late(2))
    for rank, member in enumerate(group.members):
        del member.records[slice(0, 20) if rank < 2 else slice(45, None)]
    group.expect(blames(2))
    assert "25 operations" in group.text()


def test_the_rank_with_the_shortest_marked_call_is_the_late_one(craft):
    group = craft()
    for _ in range(4):
        group.marked("nccl", lambda rank: [41, 1, 118, 21][rank] * MS, 43 * MS)
    group.expect(blames(2, mark="nccl", operation=None))
    assert "takes 43.0 ms on it and up to 160 ms on the others" in group.text()


def test_a_short_marked_call_alone_blames_nobody(craft):
    group = craft()
    for _ in range(20):
        group.marked("compute", MS, late(0, 1, 3))
        group.operation("barrier", work=0)
    group.expect()


def pauses(group, count=5, **cold):
    for _ in range(count):
        group.operation("dispatch", **{"work": 60 * MS, "moving": 70 * US} | cold)
        for _ in range(5):
            group.operation("dispatch", moving=70 * US)
    return group


def test_a_cold_start_shows_the_wait_for_ranks_that_wake_apart(craft):
    group = pauses(craft(device="cuda"), work=lambda rank: 60 * MS + rank * 220 * US)
    group.expect({"kind": "cold_start", "where": "peer", "cold_ns": 400 * US, "warm_ns": 70 * US})
    assert "different times: 330 µs, against 0. - Moving data: 70.0 µs" in group.text()


def test_a_cold_start_may_be_in_moving_data(craft):
    pauses(craft(), moving=900 * US).expect({"kind": "cold_start", "where": "moving"})


@pytest.mark.parametrize(
    "cold", [{}, {"moving": 130 * US}, {"moving": MS, "work": 45 * MS}, {"moving": MS, "count": 3}]
)
def test_what_is_nearly_a_cold_start_is_none(craft, cold):
    pauses(craft(device="cuda"), **cold).expect()


def test_a_pause_of_one_rank_is_lateness_and_no_cold_start(craft):
    pauses(craft(), 8, work=late(1, by=60 * MS)).expect(blames(1))
