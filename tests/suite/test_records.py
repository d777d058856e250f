"""Records, marks and the split of an operation's time. Waits are made by holding a rank back."""

import json
import signal
import time
from ctypes import byref

import numpy as np
import pytest

from expertd._native import Timing, check, lib
from harness.collectives import AllReduce, Exchange, barrier, ring
from harness.daemon import PATIENTLY
from harness.happenings import until_logged
from harness.pool import until
from harness.rank import fails
from harness.reference import Output, Shape, Traffic
from harness.targets import CPU, GPU, gpu_only, takes_the_cores

HELD = 0.3
# A wait is at least as long as the hold. The margin is for a GPU that ranks have by turns.
HELD_NS = HELD * 1e9 / 2
STAMPS = ("entered", "freed", "published", "collecting", "arrived", "resumed", "done")


def last_timing(me):
    me.group.wait()
    timing = Timing()
    check(lib.xpd_last_timing(me.group.pointer, byref(timing)))
    return {name: getattr(timing, name) for name, _ in Timing._fields_}


def mark(me, label=None):
    check(lib.xpd_mark(me.group.pointer, me.device.stream, label and label.encode()))


def meet(me):
    barrier(me.group)
    return last_timing(me)


def ask(ranks, *command):
    done = ranks.daemon[0].ctl(*command, "--group", ranks.name, *PATIENTLY)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def parts(ranks):
    """Each node's part of the group, as the first daemon gives them."""
    report = ask(ranks, "stats", "--json", "--records", 1024)
    return [group for node in report["nodes"] for group in node["groups"]]


def members(ranks):
    found = [member for part in parts(ranks) for member in part["members"]]
    return sorted(found, key=lambda member: member["rank"])


def counts(member):
    return {each["label"] or each["kind"]: each["total"]["count"] for each in member["operations"]}


@pytest.mark.sanitize
def test_every_operation_has_a_record_whose_parts_add_up(team):
    def body(me):
        group = me.join(Shape(3), label=f"pod-{me.rank}".encode())
        assert last_timing(me)["epoch"] == 0
        group.round(0)
        dispatch, combine = group.prepare(1)
        dispatch.publish().verify_counts()
        dispatch.collect()
        combine.publish().collect()
        barrier(group)
        AllReduce(group, 5).run()
        Exchange(group, ring(3, 16)).run()
        return last_timing(me)

    ranks = team(3)
    timings = ranks.run(body)
    ids = np.concatenate([ids for seed in (0, 1) for ids in Traffic.random(Shape(3), seed).ids])
    rows = {}
    for member, timing in zip(members(ranks), timings, strict=True):
        records = member["records"]
        kinds = ["dispatch", "combine"] * 2 + ["barrier", "all_reduce", "exchange"]
        assert [(r["epoch"], r["kind"]) for r in records] == list(enumerate(kinds, 1))
        assert counts(member) == {kind: kinds.count(kind) for kind in kinds}
        assert (member["label"], member["lost_records"]) == (f"pod-{member['rank']}", 0)
        for record in records:
            stamps = [record[f"{name}_ns"] for name in STAMPS]
            assert stamps == sorted(stamps)
            entered, freed, published, collecting, arrived, resumed, done = stamps
            assert freed < published <= resumed < done
            assert record["moving_ns"] == published - freed + done - resumed
            waited = freed - entered + arrived - collecting
            assert record["peer_ns"] + record["network_ns"] == waited
            assert len(record["shipments"]) == sum(
                socket != ranks.sockets[member["rank"]] for socket in ranks.sockets
            )
        for name in ("epoch", "peer_ns", "network_ns", "moving_ns"):
            assert timing[name] == records[-1][name]
        rows |= {load["expert"]: load["rows"] for load in member["experts"]}
    assert rows == dict(enumerate(np.bincount(ids[ids >= 0], minlength=16)))


@pytest.mark.parametrize("how", ["whole", "halves", "counted"])
@takes_the_cores
def test_waiting_for_a_late_rank_is_told_apart_and_names_it(team, how):
    def dispatch(me):
        operation, _ = me.group.prepare()
        if how == "whole":
            operation.run()
        else:
            operation.publish()
            if how == "counted":
                operation.verify_counts()
            operation.collect()
        return last_timing(me)

    ranks = team(3).join(Shape(3))
    began = time.monotonic()
    ranks.round()
    early = ranks.without(1).start(dispatch)
    ranks.until_waiting_for(1)
    # The others cannot have been busy for longer than this has taken.
    time.sleep(time.monotonic() - began + HELD)
    (late,) = ranks.only(1).run(dispatch)
    assert (late["peer_ns"], late["network_ns"], late["last_rank"]) == (0, 0, -1)
    for timing in early.result():
        assert (timing["epoch"], timing["last_rank"]) == (3, 1)
        assert timing["peer_ns"] > HELD_NS
    first, second, _ = members(ranks)
    assert {wait["rank"]: wait for wait in first["waits"]}[1]["peer_ns"] > HELD_NS
    assert second["records"][-1]["busy_ns"] > first["records"][-1]["busy_ns"] + HELD_NS
    assert second["records"][-1]["idle_ns"] > HELD_NS


@takes_the_cores
def test_diagnose_and_trace_name_a_late_rank_on_every_device(team):
    def body(me):
        me.join(Shape(3))
        for _ in range(12):
            time.sleep(0.1 * (me.rank == 1))
            meet(me)

    ranks = team(3)
    ranks.run(body)
    findings = ask(ranks, "diagnose", "--json", "--threshold", "40ms")["findings"]
    assert [(finding["kind"], finding["rank"]) for finding in findings] == [("late_rank", 1)]
    assert bool(findings[0].get("gpu")) == ranks.target.startswith("cuda")
    events = ask(ranks, "trace")["traceEvents"]
    barriers = sorted(
        (e for e in events if e["name"] == "barrier"), key=lambda e: e["ts"] + e["dur"]
    )
    assert [event["args"]["epoch"] for event in barriers] == sorted(list(range(1, 13)) * 3)
    assert any(event["name"] == "wait for rank 1" for event in events)


def test_time_between_the_halves_is_not_counted(team):
    def publish(me):
        me.dispatch = me.join(Shape(2)).prepare()[0].publish()
        me.group.wait()

    ranks = team(2)
    ranks.run(publish)
    ranks.until_waiting_for()
    time.sleep(HELD)
    ranks.run(lambda me: (me.dispatch.collect(), me.group.wait())[1])
    for member in members(ranks):
        (record,) = member["records"]
        assert record["collecting_ns"] - record["published_ns"] > HELD_NS
        assert record["peer_ns"] == record["network_ns"] == 0


def test_waiting_for_a_slot_is_waiting_for_its_reader(pool, target):
    def publish(me):
        me.dispatch = me.join(Shape(2, depth=1)).prepare()[0].publish()
        me.group.wait()

    def go_on(me):
        me.dispatch.collect()
        return meet(me)

    ranks = pool.team(target, 2)
    ranks.run(publish)
    early = ranks.only(0).start(go_on)
    waiting = until(lambda: members(ranks)[0]["waiting"], "rank 0 waits")
    assert (waiting["epoch"], waiting["ranks"]) == (2, [1])
    time.sleep(HELD)
    ranks.only(1).run(go_on)
    assert early.result()[0]["last_rank"] == 1
    record = members(ranks)[0]["records"][-1]
    assert record["peer_ns"] >= record["freed_ns"] - record["entered_ns"] > HELD_NS


@pytest.mark.sanitize
def test_marks_make_spans_that_are_numbered_by_label(pool, target):
    def body(me):
        me.join(Shape(1))
        for label in (None, "a", 'b "é"', None, "a"):
            mark(me, label)
        me.group.wait()
        time.sleep(HELD)
        mark(me, "a")
        me.group.wait()

    ranks = pool.team(target, 1)
    ranks.run(body)
    (member,) = members(ranks)
    spans = member["spans"]
    assert [(s["label"], s["number"]) for s in spans] == [("a", 1), ('b "é"', 1), ("a", 2)]
    assert spans[0]["ended_ns"] == spans[1]["began_ns"]
    assert spans[2]["ended_ns"] - spans[2]["began_ns"] > HELD_NS
    assert (member["open_span"]["label"], member["open_span"]["number"]) == ("a", 3)
    assert counts(member) == {"a": 2, 'b "é"': 1}


def test_a_bad_label_is_refused_and_the_group_goes_on(pool, target):
    def body(me):
        with fails("invalid", "label"):
            me.join(Shape(1), label=b"two\nlines")
        group = me.join(Shape(1))
        for label in (b"", b"\x1b[2J", b"\xff", b"x" * 128):
            with fails("invalid", "label"):
                check(lib.xpd_mark(group.pointer, me.device.stream, label))
        for number in range(64):
            mark(me, f"{number:x>127}")
        with fails("invalid", 64, "one more"):
            mark(me, "one more")
        mark(me, f"{0:x>127}")
        group.round()

    ranks = pool.team(target, 1)
    ranks.run(body)
    assert len(members(ranks)[0]["spans"]) == 64


def test_what_the_rings_cannot_hold_is_counted_as_lost(pool):
    def body(me):
        for _ in range(5000):
            mark(me, "a")
        mark(me)

    ranks = pool.team("cpu-daemon", 1, pool.daemon()).join(Shape(1))
    ranks.daemon[0].signal(signal.SIGSTOP)
    ranks.run(body)
    ranks.daemon[0].signal(signal.SIGCONT)
    (member,) = members(ranks)
    assert member["spans"][-1]["number"] == 5000
    assert 0 < member["lost_records"] <= 5000 - counts(member)["a"] <= member["lost_records"] + 1


# Without MPS, a GPU's daemon executor takes milliseconds for each. It stamps as the CPU's does.
@pytest.mark.parametrize("target", CPU + GPU[:1])
def test_records_go_on_past_the_end_of_the_ring(pool, target):
    def body(me):
        group = me.join(Shape(1))
        for _ in range(10_000):
            barrier(group)
        group.wait()

    ranks = pool.team(target, 1)
    ranks.run(body)
    (member,) = members(ranks)
    assert counts(member)["barrier"] + member["lost_records"] == 10_000
    assert [record["epoch"] for record in member["records"]] == list(range(8977, 10_001))
    assert all(record["peer_ns"] == 0 < record["moving_ns"] for record in member["records"])


@gpu_only
@pytest.mark.sanitize
def test_replays_leave_records_and_spans(team):
    def body(me):
        group = me.join(Shape(2))
        dispatch, combine = group.prepare(group.traffic(outputs=(Output("by_expert", 128),)))
        group.wait()
        with me.device.capture() as launch:
            dispatch.run()
            mark(me, "experts")
            mark(me)
            combine.run()
        for _ in range(5):
            launch()
        assert last_timing(me)["epoch"] == 10

    ranks = team(2)
    ranks.run(body)
    for member in members(ranks):
        assert counts(member) == {"dispatch": 5, "combine": 5, "experts": 5}
        records = member["records"]
        for span, before, after in zip(member["spans"], records[::2], records[1::2], strict=True):
            assert before["done_ns"] <= span["began_ns"] <= span["ended_ns"] <= after["entered_ns"]


def test_a_stall_is_reported_and_records_outlive_a_death(team, pool, may_kill):
    def meet_in_vain(me):
        with fails("rank_lost", "rank 2"):
            meet(me)

    ranks = team(3, pool.daemon("--stall-after", "100ms")).join(Shape(3))
    ranks.round()
    waiting = ranks.without(2).start(meet_in_vain)

    def stalled():
        early = [member["waiting"] or {} for member in members(ranks)[:2]]
        return all(each.get("stalled") and each["ranks"] == [2] for each in early)

    until(stalled, "ranks 0 and 1 are stalled")
    until_logged(ranks.daemon[0], " is stalled: rank ")
    ranks.workers[2].kill()
    waiting.result()
    ranks.without(2).run(lambda me: me.group.leave())
    until(lambda: not ranks.statuses(), "the group has gone")
    assert {(part["state"], part["status"]) for part in parts(ranks)} == {("ended", "rank_lost")}
    assert [len(member["records"]) for member in members(ranks)] == [2, 2, 2]
    assert members(ranks)[0]["waiting"]["kind"] == "barrier"
