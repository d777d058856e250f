"""Ranks that write chosen values into their control page."""

import ctypes
import signal
import struct
import time

import pytest
from control_page import PAGE, page_address

from expertd._native import ERR_INTERRUPTED, check, lib
from harness.happenings import until_logged
from harness.nodes import CPU
from harness.rank import fails
from harness.reference import Shape

CELL_BYTES, JOB_BYTES, DONE_AT = 576, 384, 448
STUBS_AT = 112136  # In `recovery`.
PUBLISH, COUNT = 1, 4


def test_a_collect_of_the_last_possible_epoch_is_refused(pool):
    """Its positions would wrap."""

    def body(me):
        dispatch = me.group.prepare()[0].publish()
        page = page_address()
        last = struct.pack("<Q", 2**64 - 1)
        ctypes.memmove(page, last, 8)
        ctypes.memmove(page + STUBS_AT + 24 + 8, last, 8)  # The epoch in the stub of epoch 1.
        with fails("rank_lost", "a noted epoch"):
            dispatch.collect()

    pool.team(CPU, 1, pool.daemon()).join(Shape(1)).run(body)


def test_what_a_rank_posts_after_its_failure_is_not_published(pool):
    """A GPU's stream does that, and the job's inputs are then undefined."""

    def barrier(me):
        check(lib.xpd_barrier(me.group.pointer, None))

    def fail_and_post_again(me):
        page = page_address()
        first, second = (page + PAGE["ring"][0] + n * CELL_BYTES for n in (1, 2))
        ctypes.c_uint32.from_address(me.group.info().failure).value = ERR_INTERRUPTED
        ctypes.memmove(second, first, JOB_BYTES)
        ctypes.c_uint32.from_address(second + JOB_BYTES).value = 2
        time.sleep(0.1)
        me.group.leave()

    def lost(me):
        with fails("rank_lost", "rank 0"):
            barrier(me)

    ranks = pool.team(CPU, 2, pool.daemon("--pollers", "hot")).join(Shape(2))
    ranks.run(barrier)
    ranks.only(0).run(fail_and_post_again)
    ranks.only(1).run(lost)


@pytest.mark.parametrize(
    ("tokens", "phases", "step"),
    [(1, PUBLISH, 2), (200, COUNT, 3)],
    ids=["a publish whose collect is due", "a count with chunks left"],
)
def test_a_successor_collects_for_no_job_that_lacks_outputs(pool, tokens, phases, step):
    def dispatch(me):
        shape = Shape(1, hidden=4096, max_tokens=200)
        group = me.join(shape, memory_budget=me.group_bytes(shape) * 2 // 5)
        assert 1 < group.info().round_rows < 200
        me.operations = group.prepare(group.traffic(tokens=[tokens]), memory="daemon")
        me.operations[0].run().verify()

    def forge(me):
        page = page_address()
        cell = page + PAGE["ring"][0] + CELL_BYTES
        for at, value in ((cell + 4, phases), (cell + DONE_AT, 0)):
            ctypes.c_uint32.from_address(at).value = value
        ctypes.c_uint64.from_address(page + 8).value = 1 << 20 | step  # The progress in slot 1.

    cluster = pool.daemon()
    ranks = pool.team(CPU, 1, cluster)
    ranks.run(dispatch)
    cluster[0].end(signal.SIGKILL)
    ranks.run(forge)
    cluster[0].begin()
    until_logged(cluster[0], "is taken over")
    pool.team(CPU, 1, cluster).join(Shape(1)).round()
