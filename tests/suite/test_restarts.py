"""A daemon is killed or stopped under load, and its successor takes the groups over."""

import random
import signal
import time

import pytest

from harness.collectives import AllReduce, Exchange, ring, seeded_terms
from harness.nodes import round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Output, Shape
from harness.restarts import PATIENT, epoch, steps, until_it_advances
from harness.targets import LONG, cpu_only

ENDINGS = pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "stop"])


@ENDINGS
def test_an_operation_that_waits_is_finished_by_the_successor(pool, team, may_kill, ending):
    cluster = pool.daemon(*PATIENT)
    ranks = team(3, cluster).join(Shape(3, hidden=7168))
    ranks.round()
    waiting = ranks.without(2).start(lambda me: me.group.round(1))
    ranks.until_waiting_for(2)
    cluster[0].replace(ending)
    ranks.only(2).round(1)
    waiting.result()
    ranks.round(2)
    assert "is taken over" in cluster[0].log()


@pytest.mark.parametrize("depth", [1, 2])
def test_checked_rounds_go_on_through_restarts_at_any_moment(pool, team, may_kill, tmp_path, depth):
    def body(me):
        group = me.group
        traffic = group.traffic(tokens=48, outputs=(Output("by_expert", 512),))
        dispatch, combine = group.prepare(traffic, memory="daemon")
        total = AllReduce(group, 300_000, in_place=True, memory="daemon")
        step_round = Exchange(group, ring(3, 1000))
        for step in steps(me, tmp_path):
            dispatch.load(group.traffic(step, tokens=48, outputs=traffic.outputs))
            combine.load()
            # Unchecked ones first, so that most of the time is spent in the daemon.
            for halves in [False, True] * (1 if me.on_gpu else 8):
                for operation in (dispatch, combine):
                    operation.publish().collect() if halves else operation.run()
                dispatch.release()
            dispatch.verify(), combine.verify()
            total.load(seeded_terms(step, 3, 300_000, "float32"))
            total.run().verify()
            step_round.load(step).run().verify()
            group.free(group.alloc(1 << 16))

    cluster = pool.daemon(*PATIENT)
    ranks = team(3, cluster).join(Shape(3, hidden=2048, depth=depth))
    looping = ranks.start(body)
    dice = random.Random(depth)
    for _ in range(100 if LONG else 2 if ranks.target.startswith("cuda") else 5):
        until_it_advances(ranks)
        assert not looping.done(), looping.result()
        time.sleep(dice.uniform(0, 0.05))
        victims = dice.sample(cluster.daemons, dice.choice([1, 1, len(cluster.daemons)]))
        for daemon in victims:
            daemon.end(dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        for daemon in victims:
            daemon.begin()
    (tmp_path / "stop").touch()
    looping.result(90)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda-inline", "cuda-daemon"])
def test_a_graph_replays_through_a_restart(pool, team, may_kill, tmp_path):
    def body(me):
        group = me.group
        outputs = (Output("by_expert", 128),)
        dispatch, combine = group.prepare(group.traffic(outputs=outputs, identity=True))
        group.wait()
        with me.device.capture() as launch:
            dispatch.run()
            combine.run()
        for step in steps(me, tmp_path):
            dispatch.load(group.traffic(step, outputs=outputs, identity=True))
            combine.load()
            for _ in range(4):
                launch()
            dispatch.verify(), combine.verify()

    cluster = pool.daemon(*PATIENT)
    ranks = team(2, cluster).join(Shape(2, hidden=7168))
    looping = ranks.start(body)
    until_it_advances(ranks, 10)
    cluster[0].replace(signal.SIGKILL)
    until_it_advances(ranks, 10)
    (tmp_path / "stop").touch()
    looping.result()


@pytest.mark.gpu
def test_an_inline_group_on_one_node_needs_no_daemon_meanwhile(pool, may_kill):
    def prepare(me):
        me.operations = me.group.prepare()

    def body(me):
        for operation in me.operations:
            operation.run().verify()

    cluster = pool.daemon(*PATIENT)
    ranks = pool.team("cuda-inline", 2, cluster).join(Shape(2))
    ranks.run(prepare)
    cluster[0].end(signal.SIGKILL)
    ranks.run(body)
    cluster[0].begin()
    assert until(lambda: epoch(ranks), "the group is taken over") == 2


@cpu_only
def test_the_successor_still_notices_a_death(pool, team):
    cluster = pool.daemon(*PATIENT)
    ranks = team(3, cluster).join(Shape(3))
    ranks.round()
    cluster[-1].replace(signal.SIGKILL)
    ranks.round(1)
    ranks.workers[2].kill()
    ranks.without(2).run(round_fails("rank 2", "died"))


@cpu_only
def test_a_rank_that_died_meanwhile_is_named(pool, target):
    cluster = pool.daemon("--grace-period", "4s")
    ranks = pool.team(target, 2, cluster).join(Shape(2))
    cluster[0].end(signal.SIGKILL)
    ranks.workers[1].kill()
    cluster[0].begin()
    ranks.only(0).run(round_fails("rank 1", "did not come back"))


@cpu_only
def test_memory_calls_wait_for_the_successor_and_leaving_does_not(pool, target):
    def allocate(me):
        me.early = [me.group.alloc(1 << 20) for _ in range(3)]

    def churn(me):
        me.group.free(me.early[1])
        me.group.alloc(1 << 20)
        me.group.round()

    cluster = pool.daemon(*PATIENT)
    staying, leaving = (pool.team(target, 1, cluster).join(Shape(1)) for _ in range(2))
    staying.run(allocate)
    cluster[0].end(signal.SIGKILL)
    leaving.run(lambda me: me.group.leave(), timeout=20)
    waiting = staying.start(churn)
    time.sleep(0.2)
    assert not waiting.done()
    cluster[0].begin()
    waiting.result()
    assert [group["name"] for group in cluster[0].status()["groups"]] == [staying.name]


@cpu_only
def test_a_node_may_come_back_at_another_address(pool, target):
    cluster = pool.daemon(*PATIENT, nodes=2)
    ranks = pool.team(target, 2, cluster).join(Shape(2))
    ranks.round()
    cluster[1].end(signal.SIGKILL)
    cluster[1].begin("127.0.0.1:0")
    ranks.round(1)
    assert ranks.statuses()[0]["nodes"][0]["name"] == "node-1"


@cpu_only
def test_a_newcomer_cannot_take_the_place_of_a_rank_that_is_coming_back(pool, target):
    cluster = pool.daemon(*PATIENT)
    ranks = pool.team(target, 2, cluster).join(Shape(2))
    ranks.workers[1].signal(signal.SIGSTOP)
    cluster[0].replace(signal.SIGKILL)
    ranks.until_waiting_for(1)
    name = ranks.name

    def intrude(me):
        with fails("busy", "going on with it"):
            me.join(Shape(2), name=name, rank=1)

    pool.team(target, 1, cluster).run(intrude)
    ranks.workers[1].signal(signal.SIGCONT)
    ranks.round()
