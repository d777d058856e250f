"""Ranks that write noise over what they share with the daemon harm no other group."""

import ctypes
import os
import random
import signal
import socket
import struct
import threading
import time

import pytest
from control_page import PAGE, mapped, page_address
from hardening_tools import descriptors

import expertd
from expertd._native import lib
from harness.bystanders import Bystanders
from harness.collectives import AllReduce, Exchange, ring
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape
from harness.targets import LONG

SEEDS = range(100 if LONG else 2)
WRITES = 200

AREAS = [*PAGE, "handles", "buffers"]


def spans_of(area, operations):
    if area in PAGE:
        page = page_address()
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
