"""stall, out_of_step and rank_lost, from crafted reports."""

import json

import pytest

from diagnosis.crafted import MS


def stall(cause, rank=None, **fields):
    return {"kind": "stall", "cause": cause, "rank": rank, **fields}


def test_a_stall_names_who_has_not_arrived_and_where(craft):
    group = craft((0, 0, 1, 1)).rounds(3).wait([0, 1, 3], [2])
    group.expect(stall("not_arrived", 2, epoch=7, operation="dispatch", waiting=[0, 1, 3]))
    assert "Rank 2 (node n1, process pod-2) has not arrived at the dispatch of epoch 7" in (
        group.text()
    )


def test_a_wait_is_no_stall_until_the_daemon_says_so(craft):
    craft().rounds(3).wait([0, 1], [2], stalled=False).hang([3], "nccl", stalled=False).expect()


def test_every_absent_rank_is_named(craft):
    craft().wait([0, 3], [1, 2]).expect(stall("not_arrived", 1), stall("not_arrived", 2))


def test_a_rank_that_is_held_by_another_is_not_the_culprit(craft):
    group = craft((0, 0, 0)).rounds(2).wait([0], [1], ahead=2).wait([1], [2], stalled=False)
    group.expect(stall("not_arrived", 2, epoch=5))


def test_a_rank_that_does_not_collect_is_named_and_not_its_neighbour(craft):
    group = craft((0, 1, 1)).rounds(2).wait([0], [1, 2], published=False)
    del group.members[2].records[-2:]
    group.expect(stall("not_collected", 2))


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_parcel_that_does_not_land_is_the_links_fault(craft, both_ways):
    group = craft((0, 0, 1, 1)).rounds(2).wait([0, 1], [2, 3])
    group.wait([2, 3], [0, 1], ahead=1 if both_ways else 2)
    (finding,) = group.findings()
    group.expect(stall("not_landed", epoch=5))
    ends = [finding["node"], finding["peer_node"]]
    assert ends == ["n1", "n0"] or (both_ways and ends == ["n0", "n1"])


def test_a_node_that_does_not_reply_is_named_as_that(craft):
    group = craft((0, 0, 1, 1)).rounds(2).wait([0, 1], [2, 3]).silence_last_node()
    group.expect(stall("no_reply", node="n1"))


def test_the_others_are_examined_without_a_node_that_does_not_reply(craft):
    group = craft((0, 0, 0, 1)).rounds(work=lambda rank: MS + 9 * MS * (rank == 1))
    group.silence_last_node().expect({"kind": "late_rank", "rank": 1})
    assert [node["node"] for node in json.loads(group.output("--json"))["missing"]] == ["n1"]
    assert "Node n1 (10.0.0.9:7410) did not reply" in group.text()


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_hang_in_a_marked_call_names_who_has_not_begun_it(craft, earlier):
    group = craft()
    for _ in range(earlier):
        group.marked("nccl", MS, MS)
    group.hang([0, 1, 2], "nccl").expect(stall("not_arrived", 3, mark="nccl", number=earlier + 1))


def test_a_marked_call_that_all_have_begun_blames_no_rank(craft):
    craft().hang(range(4), "nccl").expect(stall("hang", waiting=[0, 1, 2, 3]))


def test_a_mark_around_our_own_operation_is_not_out_of_step(craft):
    craft().hang([0, 1, 2], "layer").wait([0, 1, 2], [3]).expect(stall("not_arrived", 3, epoch=1))


def test_a_long_span_in_which_operations_go_on_is_no_stall(craft):
    craft().hang(range(1, 4), "prefill").wait(range(1, 4), [0], stalled=False).expect()


def test_ranks_that_wait_for_each_other_in_different_calls_are_out_of_step(craft):
    group = craft().rounds(1).wait([0, 1, 3], [2]).hang([2], "nccl")
    group.expect({"kind": "out_of_step", "rank": 2, "ranks": [2], "other_ranks": [0, 1, 3]})
    assert 'rank 2 in marked call "nccl" number 1, and ranks 0, 1, 3 in the dispatch' in (
        group.text()
    )


def test_equal_sides_that_are_out_of_step_blame_neither(craft):
    group = craft().hang([0, 1], "gather").hang([2, 3], "reduce")
    group.expect({"kind": "out_of_step", "rank": None, "ranks": [0, 1], "other_ranks": [2, 3]})


def test_different_operations_at_one_epoch_are_out_of_step(craft):
    group = craft().wait([0, 1], [3]).wait([2], [3], kind="barrier")
    group.expect({"kind": "out_of_step", "rank": 2}, stall("not_arrived", 3))


@pytest.mark.parametrize(
    ("status", "cause", "fields"),
    [
        ("rank_lost", 'rank 2 of group "moe" died', {"kind": "rank_lost", "label": "pod-2"}),
        ("rank_lost", 'rank 99 of group "moe" died', {"kind": "rank_lost", "rank": None}),
        ("rank_lost", 'group "moe" lost rank 2: node n1', {"kind": "rank_lost", "rank": None}),
        ("mismatch", "rank 0 runs a barrier, but rank 1 a dispatch", {"kind": "out_of_step"}),
        ("timeout", 'group "moe" timed out', {"kind": "stall", "cause": "timeout"}),
    ],
)
def test_a_group_that_failed_is_reported_with_its_cause(craft, status, cause, fields):
    group = craft().rounds(2).wait([0], [2]).end(status, cause)
    group.expect(fields | {"status": status, "ended": True})
    assert cause in group.text()


def test_an_ordinary_leave_is_no_finding(craft):
    craft().rounds(2).end("left", 'rank 2 of group "moe" left').expect()


def test_an_ended_group_is_judged_until_its_name_runs_again(craft):
    group = craft().rounds(work=lambda rank: MS + 9 * MS * (rank == 1)).end("left", "")
    group.expect({"kind": "late_rank", "rank": 1, "ended": True})
    group.report.nodes[0].groups.add(name="moe", id="2", state="running", ranks=4)
    group.expect()
