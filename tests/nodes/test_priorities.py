"""Priorities between groups: order and progress, never speed."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from link_tools import CAP, collect, publish_everything, sent

import expertd
from expertd._native import PRIORITY_HIGH as HIGH
from expertd._native import PRIORITY_LOW as LOW
from expertd._native import PRIORITY_NORMAL as NORMAL
from harness.build import BIN, damaging
from harness.nodes import CPU
from harness.pool import until
from harness.rank import Rank, fails
from harness.reference import Shape
from harness.targets import gpu_only, takes_the_cores

NODES = pytest.mark.parametrize("nodes", [1, 2], ids=["1node", "2nodes"])


def wide(tokens):
    """A chunk holds 18 of its rows."""
    return Shape(2, hidden=7168, max_tokens=tokens)


@pytest.mark.parametrize("priority", ["low", "normal", "high"])
def test_status_shows_the_priority(daemon, priority):
    shape = dict(rank=0, ranks=1, experts=1, top_k=1, hidden=8, max_tokens=1)
    with expertd.join("moe", socket=daemon.socket, priority=priority, **shape):
        assert daemon.status()["groups"][0]["priority"] == priority
        head, row = daemon.ctl("status").stdout.splitlines()[2:4]
        assert row[head.index("PRIORITY") :].split()[0] == priority


@NODES
def test_ranks_that_disagree_on_the_priority_are_refused(pool, nodes):
    def join(me):
        with fails("mismatch", "priority", "low", "high"):
            me.join(Shape(2), priority=(LOW, HIGH)[me.rank])

    pool.team(CPU, 2, pool.daemon(nodes=nodes)).run(join)


def order_of_chunks(pool, folder, priorities, tokens, flag="on", idle_groups=0):
    """Two parcels wait at the cap until receipts come. The earlier is the smaller.

    Gives a letter for each chunk that leaves from then on: e for the earlier's, l for the later's.
    """
    hold, trace = folder / "hold", folder / "trace"
    each = {
        0: damaging("hold 1", DAMAGE_TRACE=str(trace)),
        1: damaging("hold 1", DAMAGE_FILE=str(hold)),
    }
    flags = "--in-flight", CAP, "--grace-period", "60s", "--priorities", flag
    cluster = pool.daemon(*flags, nodes=2, each=each)
    teams = earlier, later = [
        pool.team(CPU, 2, cluster).join(wide(count), priority=priority)
        for priority, count in zip(priorities, tokens, strict=True)
    ]
    for _ in range(idle_groups):
        pool.team(CPU, 2, cluster).join(Shape(2), priority=priorities[0])
    # Only the earlier proves the link, so that no higher priority has been active on it.
    earlier.run(lambda me: me.group.round(me.group.traffic(tokens=0)))
    hold.touch()
    earlier.only(0).run(publish_everything)
    until(lambda: sent(cluster[0]) >= CAP, "the cap is reached")
    later.only(0).run(publish_everything)
    trace.write_text("")
    hold.unlink()
    # Rank 0 collects last, so that its daemon has nothing but these chunks to send.
    for step, rank in [(publish_everything, 1), (collect, 1), (collect, 0)]:
        for team in teams:
            team.only(rank).run(step)
    sizes = list(map(int, trace.read_text().split()))
    letters = dict(zip(sorted(set(sizes)), "el", strict=True))
    return "".join(map(letters.get, sizes))


@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("priorities", [(NORMAL, HIGH), (LOW, NORMAL)], ids=["high", "normal"])
def test_a_higher_parcel_overtakes_a_lower_on_one_link(pool, tmp_path, priorities):
    order = order_of_chunks(pool, tmp_path, priorities, (320, 512))
    assert re.fullmatch("e?(l{7,8}e)+l{1,8}e+", order)


def test_a_lower_parcel_has_a_share_of_the_link(pool, tmp_path):
    assert re.fullmatch("(l{0,8}e)+l+", order_of_chunks(pool, tmp_path, (LOW, HIGH), (80, 768)))


@pytest.mark.parametrize(
    ("priorities", "flag", "idle_groups"),
    [((LOW, LOW), "on", 0), ((LOW, LOW), "on", 2), ((LOW, HIGH), "off", 0)],
    ids=["equal", "beside_idle_ones", "off"],
)
def test_equals_take_turns_on_one_link(pool, tmp_path, priorities, flag, idle_groups):
    order = order_of_chunks(pool, tmp_path, priorities, (320, 512), flag, idle_groups)
    assert re.fullmatch("e?(le)+l+", order)


@NODES
def test_a_low_group_completes_beside_a_saturating_high_one(pool, tmp_path, nodes):
    def saturate(me):
        """Two dispatches are always under way, until rank 0 ends the group by leaving."""
        traffic = me.group.traffic(tokens=256, empty=0, identity=True)
        ahead, behind = (me.group.prepare(traffic, memory="daemon")[0] for _ in range(2))
        ahead.publish()
        while me.rank or not (tmp_path / "stop").exists():
            behind.publish()
            ahead.collect()
            ahead.release()
            ahead, behind = behind, ahead
        me.group.leave()

    def until_stopped(me):
        if me.rank == 0:
            return saturate(me)
        with fails("rank_lost"):
            return saturate(me)

    def rounds(me):
        for seed in range(3):
            me.group.round(me.group.traffic(seed, tokens=128))

    cluster = pool.daemon("--in-flight", CAP, nodes=nodes)
    high = pool.team(CPU, 2, cluster).join(wide(256), priority=HIGH)
    low = pool.team(CPU, 2, cluster).join(wide(128), priority=LOW)
    running = high.start(until_stopped)
    until(lambda: high.status()["epoch"] > 2, "the high group runs")
    low.run(rounds)
    assert not running.done()
    (tmp_path / "stop").touch()
    running.result()


@NODES
@takes_the_cores
def test_64_groups_of_mixed_priorities_all_make_progress(pool, nodes):
    def serve_all(me):
        def join(number):
            rank = Rank(me.rank, me.target, me.socket, f"{me.name}-{number}")
            # The large ones have parcels of several chunks.
            shape = wide(40) if number % 8 == 0 else Shape(2, max_tokens=16)
            return rank.join(shape, priority=(LOW, NORMAL, HIGH)[number % 3])

        def rounds(group):
            for seed in range(4):
                traffic = group.traffic(seed, tokens=group.shape.max_tokens)
                group.round(traffic, memory="ordinary")

        with ThreadPoolExecutor(64) as threads:
            me.groups = list(threads.map(join, range(64)))
            list(threads.map(rounds, me.groups))

    ranks = pool.team(CPU, 2, pool.daemon(nodes=nodes))
    ranks.run(serve_all, timeout=120)
    for groups in ranks.daemon.groups():
        assert [(each["state"], each["epoch"]) for each in groups] == [("running", 8)] * 64
        assert {each["priority"] for each in groups} == {"low", "normal", "high"}
    ranks.run(lambda me: [group.leave() for group in me.groups])


@gpu_only
def test_a_gpu_serves_groups_of_every_priority_at_once(pool, target):
    teams = [pool.team(target, 2).join(Shape(2), priority=each) for each in (LOW, NORMAL, HIGH)]
    for running in [team.start(lambda me: me.group.round()) for team in teams]:
        running.result()


def test_the_comparison_reports_every_case():
    command = [BIN / "compare_priorities", *"--ranks 2 --tokens 64 --rounds 1 --turn 20ms".split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    cases = [row for row in rows if row[1] in ("alone", "on", "off")]
    setups = ["one", "loopback"] + ["limited"] * (rows[-1][1] != "skipped:")
    assert [row[:2] for row in cases] == [[s, c] for s in setups for c in ("alone", "on", "off")]
    for decodes, p50, p99, prefill in (map(float, row[2:]) for row in cases):
        assert decodes > 0 and 0 < p50 <= p99 and prefill > 0
