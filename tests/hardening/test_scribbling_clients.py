"""Ranks that write noise over what they share with the daemon harm no other group."""

import ctypes
import os
import random
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import pytest
from hardening_tools import Bystanders, descriptors

import expertd
from expertd._native import ERR_INTERRUPTED, check, lib
from harness.collectives import AllReduce, Exchange, ring
from harness.nodes import CPU
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape
from harness.targets import LONG

SEEDS = range(100 if LONG else 2)
WRITES = 200

# The parts of proto/control.h's page, as (start, end).
PAGE = {
    "flags": (0, 128),
    "status": (128, 896),
    "ring": (896, 29568),
    "labels": (29568, 30080),
    "marks": (37760, 38784),
}
CELL_BYTES, JOB_BYTES, DONE_AT = 448, 256, 320
COLLECTED_AT, NOTED_AT, STUBS_AT = 64, 103300, 104072  # The last two are in `recovery`.
PUBLISH, COLLECT, COUNT = 1, 2, 4
AREAS = [*PAGE, "handles", "buffers"]


def mapped(name):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if f"memfd:{name}" in line]
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def spans_of(area, operations):
    if area in PAGE:
        ((page, _),) = mapped("control page")
        return [(page + PAGE[area][0], page + PAGE[area][1])]
    if area == "handles":  # Each buffer's start, which includes the library's handles and tables.
        return [(start, min(end, start + 8192)) for start, end in mapped("buffer")]
    arrays = [*operations[0].inputs.values(), *operations[0].outputs.values()]
    return [(array.address, array.address + array.bytes) for array in arrays if array.bytes >= 8]


def scribble(rng, spans):
    for _ in range(WRITES):
        start, end = rng.choice(spans)
        near = rng.choice((0, 0, 1 << 31, 1 << 32, 1 << 63)) + rng.randrange(-4, 64)
        noise = struct.pack("<Q", rng.choice((near % 2**64, rng.getrandbits(64))))
        ctypes.memmove(rng.randrange(start, end - 7, 4), noise, rng.choice((1, 4, 8)))
        time.sleep(0.0002)


def keep_calling(group, operations):
    dispatch, combine, *collectives = operations
    while True:
        lib.xpd_mark(group.pointer, None, b"step")
        for step in (dispatch.run, combine.run, dispatch.release, *(c.run for c in collectives)):
            try:
                step()
            except expertd.Error:
                time.sleep(0.001)  # Or this thread would keep the interpreter from the noise.


def misbehave(me, report, other, spoil):
    """Never returns. The library may well hang or crash: that is the rank's own trouble."""
    group = me.join(Shape(2, max_tokens=8))
    operations = (
        *group.prepare(memory="daemon"),
        AllReduce(group, 100),
        Exchange(group, ring(2, 100)),
    )
    operations[0].run().verify()
    operations[1].run().verify()
    os.write(report, b"+")
    other.sendall(b"+")  # Neither begins before both have checked that round.
    other.recv(1)
    threading.Thread(target=keep_calling, args=(group, operations)).start()
    spoil(me, operations)
    os.close(report)
    time.sleep(60)


def spoil_a_group(me, sockets, name, spoil):
    """Forks both ranks, and kills them once they have done their worst."""
    reader, writer = os.pipe()
    children, ends = [], socket.socketpair()
    for rank in range(2):
        children.append(os.fork())
        if children[-1] == 0:
            try:
                me.rank, me.socket, me.name = rank, sockets[rank], name
                ends[1 - rank].close()
                misbehave(me, writer, ends[rank], spoil)
            except Exception as error:
                os.write(writer, repr(error).encode())
            finally:
                os._exit(1)
    os.close(writer)
    for end in ends:
        end.close()
    with open(reader, "rb") as reports:
        said = reports.read()
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert said == b"++", said


def run_beside_bystanders(pool, nodes, spoilers):
    cluster = pool.daemon("--records-dir", "none", nodes=nodes)
    bystanders, launcher = Bystanders(pool, cluster), pool.team(CPU, 1, cluster, fresh=True)
    sockets, before = bystanders.team.sockets, sum(map(descriptors, cluster.daemons))

    def body(me):
        for number, spoil in enumerate(spoilers):
            spoil_a_group(me, sockets, f"spoilt-{number}", spoil)

    pending = launcher.start(body)
    while not pending.done():
        bystanders.check()
        for command in (["status"], ["stats", "--json", "--records", 8]):
            done = cluster[0].ctl(*command, "--timeout", 25)
            assert done.returncode == 0, done.stderr
    pending.result()
    bystanders.until_alone()
    bystanders.check()
    # Peers open a channel to each other for their first report.
    until(lambda: sum(map(descriptors, cluster.daemons)) <= before + 4, "descriptors are closed")


@pytest.mark.parametrize("nodes", [1, 2])
def test_noise_on_each_shared_area_harms_no_other_group(pool, nodes):
    def noise(area, seed):
        def spoil(me, operations):
            scribble(random.Random(f"{area} {seed} {me.rank}"), spans_of(area, operations))

        return spoil

    run_beside_bystanders(pool, nodes, [noise(area, seed) for area in AREAS for seed in SEEDS])


def test_flags_far_ahead_on_two_nodes_hold_up_no_shipper(pool):
    """Each rank says that it has published and collected 2^62 operations."""

    def spoil(me, operations):
        ((start, _),) = spans_of("flags", operations)
        for _ in range(WRITES):
            ctypes.memmove(start, struct.pack("<Q56x8Q", *[1 << 62] * 9), 128)
            time.sleep(0.001)

    run_beside_bystanders(pool, 2, [spoil])


def test_a_collect_of_the_last_possible_epoch_is_refused(pool):
    """Counting its rounds would wrap, and never end."""

    def body(me):
        dispatch = me.group.prepare()[0].publish()
        ((page, _),) = mapped("control page")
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
        ((page, _),) = mapped("control page")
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
    ("tokens", "phases", "noted", "collected"),
    [(1, PUBLISH, COLLECT, 0), (200, COUNT, COUNT, 1)],
    ids=["a publish noted as a collect", "a count with rounds left"],
)
def test_a_successor_collects_for_no_job_that_lacks_outputs(pool, tokens, phases, noted, collected):
    def dispatch(me):
        shape = Shape(1, hidden=4096, max_tokens=200)
        group = me.join(shape, memory_budget=me.group_bytes(shape) * 2 // 5)
        assert 1 < group.info().round_rows < 200
        me.operations = group.prepare(group.traffic(tokens=[tokens]), memory="daemon")
        me.operations[0].run().verify()

    def forge(me):
        ((page, _),) = mapped("control page")
        cell = page + PAGE["ring"][0] + CELL_BYTES
        for at, value in ((cell + 4, phases), (cell + DONE_AT, 0), (page + NOTED_AT + 4, noted)):
            ctypes.c_uint32.from_address(at).value = value
        ctypes.memmove(page + COLLECTED_AT, struct.pack("<8Q", *[collected] * 8), 64)

    cluster = pool.daemon()
    ranks = pool.team(CPU, 1, cluster)
    ranks.run(dispatch)
    cluster[0].end(signal.SIGKILL)
    ranks.run(forge)
    cluster[0].begin()
    until(lambda: "is taken over" in cluster[0].log(), "the group is handed back")
    pool.team(CPU, 1, cluster).join(Shape(1)).round()
