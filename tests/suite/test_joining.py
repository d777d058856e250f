"""Forming groups: agreement, deadlines, names, and many groups on one daemon."""

import ctypes
from dataclasses import replace

import pytest

from harness.pool import until
from harness.rank import EXECUTORS, fails, rounds_as_threads
from harness.reference import Shape
from harness.targets import cpu_only, takes_the_cores


def test_the_join_deadline_names_the_absent_rank(team):
    def join(me, timeout_ms):
        with fails("timeout", "rank 3"):
            me.join(join_timeout_ms=timeout_ms)

    ranks = team()
    patient = ranks.only(0, 1).start(lambda me: join(me, 0))
    assert ranks.until_waiting_for(2, 3)["state"] == "joining"
    ranks.only(2).run(lambda me: join(me, 300))
    patient.result()


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("max_tokens", 64, (64, 128)),
        ("hidden", 128, (64, 128)),
        ("ranks", 5, (4, 5)),
        ("experts", 17, (16, 17)),
        ("top_k", 5, (4, 5)),
        ("depth", 7, (7,)),
        ("dtype", "float16", ()),
        ("folded_only", 1, ()),
        ("placement", (0, 1, 2, 3) * 4, ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_differing_field_fails_every_rank_and_is_named(team, field, value, words):
    def join(me):
        with fails("mismatch", field, *words):
            me.join(replace(Shape(), **{field: value}) if me.rank == 3 else Shape())

    ranks = team()
    early = ranks.only(0, 1).start(join)
    ranks.until_waiting_for(2, 3)
    ranks.only(3).run(join)
    early.result()
    ranks.only(2).run(join)


def test_a_rank_number_that_is_taken_is_refused_and_the_group_goes_on(team):
    def impostor(me):
        with fails("busy", "rank 0"):
            me.join(Shape(2), rank=0)

    ranks = team(3)
    first = ranks.only(0).start(lambda me: me.join(Shape(2)).round())
    ranks.until_waiting_for(1)
    ranks.only(2).run(impostor)
    ranks.only(1).join(Shape(2)).round()
    first.result()
    ranks.only(2).run(impostor)
    ranks.only(0, 1).round(1)


def test_a_missing_daemon_is_named_by_its_socket(team):
    def body(me):
        with fails("no_daemon", me.socket + ".gone"):
            me.join(Shape(1), socket=me.socket + ".gone")

    team(1).run(body)


def test_a_name_can_be_reused_right_after_leaving(team):
    def body(me):
        for i in range(4 if me.on_gpu else 25):
            group = me.join(Shape(3, hidden=64 + 8 * i))
            group.round(i)
            group.leave()

    ranks = team(3)
    ranks.run(body)
    until(lambda: ranks.status() is None, "the group is gone")


def test_many_groups_run_at_once(team):
    def body(me):
        groups = [
            me.join(Shape(2, 4 + i, hidden=16 + i), name=f"{me.name}-{i}")
            for i in range(5 if me.on_gpu else 40)
        ]
        rounds = [group.prepare(i) for i, group in enumerate(groups)]
        for operations in zip(*rounds, strict=True):
            for operation in operations[:: 1 if me.rank else -1]:
                operation.publish()
            for operation in operations:
                operation.collect().verify()

    team(2).run(body)


def test_a_stalled_group_holds_up_no_other(team):
    stalled, running = team(2).join(Shape(2)), team(2).join(Shape(2))
    waiting = stalled.only(0).start(lambda me: me.group.round())
    stalled.until_waiting_for(1)
    for seed in range(3):
        running.round(seed)
    stalled.only(1).round()
    waiting.result()


@cpu_only
@takes_the_cores
def test_64_ranks_as_threads_of_one_process(team):
    launcher = team(1)
    sockets = [launcher.daemon.socket_for(rank, 64) for rank in range(64)]
    launcher.run(lambda me: rounds_as_threads(me, sockets, 25_000), timeout=90)


def test_group_info_and_status_describe_the_group(team, target):
    def body(me):
        group = me.join(Shape(3, 8), sms=5 * me.on_gpu)
        group.round()
        info = group.info()
        assert (EXECUTORS[info.executor], info.depth, group.failure()) == (me.executor, 2, "ok")
        assert info.sms == 5 or not me.on_gpu
        return list((ctypes.c_int32 * info.local_expert_count).from_address(info.local_experts))

    ranks = team(3)
    assert ranks.run(body) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    status = ranks.status()
    assert (status["state"], status["epoch"], status["waiting_for"]) == ("running", 2, [])
    assert status["windows"] == ("host" if target == "cpu-daemon" else "gpu")
    assert f"{status['device']}-{status['executor']}" == target


def test_auto_picks_the_daemon_on_the_cpu_and_inline_on_a_gpu(team):
    def body(me):
        group = me.join(Shape(2), executor=EXECUTORS.index("auto"))
        expected = "inline" if me.on_gpu else "daemon"
        assert EXECUTORS[group.info().executor] == expected
        group.round()

    team(2).run(body)


@cpu_only
def test_the_inline_executor_needs_a_gpu(team):
    def body(me):
        with fails("unsupported", "inline"):
            me.join(Shape(1), executor=EXECUTORS.index("inline"))

    team(1).run(body)
