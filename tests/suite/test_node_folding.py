"""Node folding: a combine sums within each node before its rows cross the network."""

from dataclasses import replace

import numpy as np
import pytest
from budget_tools import SMALL_EXCHANGE, budget_between, compare_with_no_budget
from random_cases import pick, random_shape, random_traffic

import expertd
from harness.arrays import assert_same_bits
from harness.cluster import Topology
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import Output, Shape, Traffic
from harness.restarts import PATIENT, loop_through_kills, steps
from harness.targets import cpu_only, gpu_only

SEATINGS = [(0, 0, 1, 1), (0, 1, 0, 1, 0), (1, 0, 0, 0), (2, 0, 1, 0, 2, 2), (0, 1, 2), (1, 1)]


@pytest.fixture
def seated(pool, target):
    """Makes a team with a rank on each of the given nodes."""
    pool.topology = Topology(3)
    return lambda nodes, cluster=None: pool.team(target, len(nodes), cluster).place(*nodes)


def folding(nodes, shape=None, **fields):
    shape = replace(shape or Shape(**fields), ranks=len(nodes), placement=None)
    return replace(shape, folded_only=1, folded_nodes=nodes)


def long_enough(hidden, target):
    """For a budget to make chunks. GPU memory comes in 2 MiB."""
    return 4 * hidden if target.startswith("cuda") else hidden


@pytest.mark.parametrize("seed", range(12))
def test_random_rounds(seated, seed):
    def body(me):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, 1 + me.rank])
        shape = random_shape(shared)
        group = me.join(folding(nodes, replace(shape, max_tokens=min(shape.max_tokens, 200))))
        for _ in range(3):
            dispatch = Dispatch(group, random_traffic(shared, group.shape))
            late = not dispatch.traffic.weighted
            combines = [Combine(dispatch, late, pick(own, 0, 1, 2)) for _ in range(2)]
            for operation in (dispatch, *combines):
                operation.run() if pick(own, True, False) else operation.publish().collect()
            for operation in (dispatch, *combines):
                operation.verify()

    nodes = SEATINGS[seed % len(SEATINGS)]
    seated(nodes).run(body)


@gpu_only
@pytest.mark.sanitize
@pytest.mark.parametrize("topology", ["2nodes", "2direct"], indirect=True)
def test_it_replays_in_a_graph_on_either_path(team):
    def body(me):
        group, outputs = me.join(folding((0, 0, 1), hidden=1040)), (Output(capacity=200),)
        dispatch, combine = group.prepare(group.traffic(tokens=9, outputs=outputs), memory="daemon")
        with me.device.capture() as replay:
            dispatch.run()
            combine.run()
        for seed in range(3):
            dispatch.load(group.traffic(seed, tokens=9, outputs=outputs))
            combine.load()
            replay()
            combine.verify()

    team(3).run(body)


def test_the_sums_are_made_in_the_stated_order(seated):
    """By token, a rank's rows are its sums already, so every addition is the header's."""
    nodes = (2, 0, 1, 0, 2, 2)
    shape = folding(nodes, experts=12, top_k=8)

    def expected(traffic, rank):
        def answer(home):
            at, rows = traffic.arrivals(home), np.zeros((40, shape.hidden), np.float32)
            mine = at.source == rank
            rows[at.token[mine]] = traffic.expert_rows(home)[at.row[mine]]
            return rows

        answers, total = [answer(home) for home in range(6)], np.zeros((40, 64), np.float32)
        for token, ids in enumerate(traffic.ids[rank]):
            terms = {}
            for home in np.unique(shape.homes[ids[ids >= 0]]):
                terms[nodes[home]] = terms.get(nodes[home], np.float32(0)) + answers[home][token]
            for term in terms.values():
                total[token] += shape.cast(term).astype(np.float32)
        return shape.cast(total)

    def body(me):
        traffic = Traffic.random(shape, tokens=40, outputs=(Output("by_token"),))
        got = me.join(shape).round(traffic)["combined rows"]
        assert_same_bits("the sums", got, expected(traffic, me.rank))

    seated(nodes).run(body)


@pytest.mark.parametrize("seed", range(4))
def test_a_budget_changes_no_bit(seated, target, seed):
    nodes = SEATINGS[seed]
    shape = folding(nodes, hidden=long_enough(2048, target), max_tokens=150, depth=1 + seed % 3)
    assert compare_with_no_budget(seated(nodes), shape, seed, [0, 0.05][seed % 2]) > 0


@pytest.mark.parametrize("nodes", [(0, 0, 1), (0, 1, 2), (0, 0)])
def test_a_combine_is_one_operation(seated, nodes):
    ranks = seated(nodes).join(folding(nodes))
    ranks.round()
    assert ranks.status()["epoch"] == 2


def test_calls_in_flight_are_collected_in_order(seated):
    def body(me):
        group = me.group
        (dispatch, first), (other, second) = group.prepare(1), group.prepare(2)
        dispatch.run(), other.run()
        first.publish(), second.publish()
        with fails("busy", "node_folding", "in order"):
            second.collect()
        first.collect(), second.collect()
        first.verify(), second.verify()

    seated((0, 0, 1, 1)).join(folding((0, 0, 1, 1))).run(body)


@pytest.mark.parametrize(
    "options", [{}, {"memory_budget": 1 << 40, "max_tokens": 6}], ids=["whole", "chunks"]
)
def test_weights_that_come_with_the_combine_give_the_bits_of_those_that_came_before(
    seated, options
):
    def body(me):
        group = me.join(folding(nodes, top_k=5, hidden=8, max_tokens=25), **options)
        traffic = group.traffic(tokens=(25, 0, 13, 7, 1))
        wanted = group.round(traffic)["combined rows"]
        dispatch, combine = group.prepare(traffic.but(weighted=False), unfolded=True)
        dispatch.run()
        combine.weights.write(np.ones_like(traffic.weights[me.rank]))
        combine.run()  # It must leave nothing behind.
        group.wait()
        for halves in (False, True, me.rank % 2):
            combine.load()
            combine.publish().collect() if halves else combine.run()
            assert_same_bits("the sums", combine.verify()["combined rows"], wanted)

    nodes = 0, 1, 0, 1, 2
    seated(nodes).run(body)


def test_what_could_mix_up_weights_is_refused_before_they_are_sent(seated):
    def publish(me):
        group = me.group
        dispatch, me.combine = group.prepare(unfolded=True)
        me.plain, me.next = Combine(dispatch.run()), group.prepare(1)[0]
        me.combine.input.rows, rows = None, me.combine.input.rows
        with refused_by(group, "rows is NULL"):
            me.combine.run()
        me.combine.input.rows = rows

    def collect(me):
        with fails("busy", "must be collected before the next publish"):
            me.next.publish()
        me.combine.output.rows, rows = None, me.combine.output.rows
        with fails("invalid", "rows is NULL"):
            me.combine.collect()
        me.combine.output.rows = rows
        me.combine.collect().verify()
        with refused_by(me.group, "all of a dispatch's combines or with none"):
            me.plain.run()
        me.next.run().verify()

    ranks = seated((0, 0, 1)).join(folding((0, 0, 1)))
    ranks.run(publish)
    for rank in range(3):  # A publish waits for nobody.
        ranks.only(rank).run(lambda me: me.combine.publish() and 0)
    ranks.run(collect)


def test_a_rank_that_is_lost_before_it_sends_its_weights_is_only_lacking(seated, may_kill):
    def dispatch(me):
        dispatch, me.combine = me.group.prepare(unfolded=True)
        dispatch.run().verify()

    def combine(me):
        traffic = me.combine.run().traffic
        homes = traffic.shape.homes
        me.combine.traffic = traffic.but(
            ids=[np.where(homes[ids] == 4, -1, ids) for ids in traffic.ids]
        )
        me.combine.verify()

    nodes = 0, 0, 1, 1, 2
    ranks = seated(nodes).join(folding(nodes), on_failure=1)
    ranks.run(dispatch)
    waiting = ranks.without(4).start(combine)
    ranks.until_waiting_for(4)
    ranks.workers[4].kill()
    waiting.result()


def test_a_lost_relay_is_named(seated, may_kill):
    def dispatch(me):
        dispatch, me.combine = me.group.prepare()
        dispatch.run().verify()

    def lost(me):
        with fails("rank_lost", "rank 2"):
            me.combine.run().verify()

    ranks = seated((0, 0, 1, 1)).join(folding((0, 0, 1, 1)))
    ranks.run(dispatch)
    ranks.only(2).run(lambda me: me.combine.publish() and 0)
    waiting = ranks.without(2).start(lost)
    ranks.until_waiting_for(2)
    ranks.workers[2].kill()
    waiting.result()


@pytest.mark.parametrize("late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("budget", [False, True], ids=["whole", "chunks"])
def test_it_goes_on_through_restarts(pool, seated, target, may_kill, tmp_path, budget, late):
    def body(me):
        fields = {"memory_budget": budget_between(me, sockets, shape, 0.1)} if budget else {}
        group, outputs = me.join(shape, **SMALL_EXCHANGE, **fields), (Output(capacity=1000),)
        traffic = {"tokens": 100, "outputs": outputs, "weighted": not late}
        dispatch, combine = group.prepare(group.traffic(**traffic), late, memory="daemon")
        for step in steps(me, tmp_path):
            dispatch.load(group.traffic(step, **traffic))
            combine.load()
            dispatch.run()
            for halves in [False, True] * 16:
                combine.publish().collect() if halves else combine.run()
            dispatch.verify(), combine.verify()
            dispatch.release()

    cluster = pool.daemon(*PATIENT, nodes=2)
    shape = folding((0, 0, 1, 1), hidden=long_enough(1024, target) if budget else 1024)
    ranks = seated(shape.folded_nodes, cluster)
    sockets = ranks.sockets
    loop_through_kills(ranks, body, tmp_path, 4)


@cpu_only
def test_what_does_not_go_with_it_is_refused(seated):
    def body(me):
        shape = folding((0, 1))
        with fails("invalid", "self_contained_graphs"):
            me.join(shape, self_contained_graphs=2)
        with fails("mismatch", "node_folding"):
            me.join(shape, name=f"{me.name}-mixed", node_folding=me.rank)

    seated((0, 1)).run(body)


def test_the_trays_take_a_parcel_for_each_remote_rank_and_slot():
    shape = dict(ranks=16, experts=256, top_k=8, hidden=7168, max_tokens=128, node_ranks=8)
    extra = expertd.group_bytes(**shape, node_folding=True) - expertd.group_bytes(
        **shape, folded_only=True
    )
    assert 1 <= extra / (2 * 8 * 128 * 7168 * 2) < 1.01


@cpu_only
@pytest.mark.parametrize("weights", [None, np.ones((8, 4), np.float32)], ids=["folded", "late"])
def test_python_keeps_a_pending_combine_s_input_right_through_its_relay_step(seated, weights):
    def body(me):
        shape = dict(ranks=4, experts=4, top_k=4, hidden=64, max_tokens=8, dtype="float32")
        x, ids = np.full((8, 64), 1 + me.rank, np.float32), np.tile(np.arange(4), (8, 1))
        with expertd.join(
            me.name, rank=me.rank, socket=me.socket, node_folding=True, **shape
        ) as group:
            batch = group.dispatch(x, ids)
            pending = group.combine(batch.rows * (1 + me.rank), batch, weights, wait=False)
            others = [np.zeros_like(batch.rows) for _ in range(8)]  # They would take its memory.
            assert_same_bits("the sums", pending.wait(), 10 * x)
            return len(others)

    seated((0, 0, 1, 1)).run(body)
