"""The daemons' stamps of a parcel, between nodes whose clocks differ."""

import signal
import subprocess
import time

import pytest
from link_tools import sent

from harness.control import ask
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

A_DAY_AHEAD = ("unshare", "--map-root-user", "--time", "--monotonic", "86400", "--fork")
FROZEN_NS = 500_000_000
ROW_BYTES = 2 * 7168


def shipments(daemon):
    (group,) = ask(daemon, "Records", local_only=True).nodes[0].groups
    return [shipment for record in group.members[0].records for shipment in record.shipments]


def rounds(me):
    for seed in range(4):
        me.group.round(me.group.traffic(seed, tokens=64, empty=0))


def publish(me):
    me.dispatch, _ = me.group.prepare(me.group.traffic(tokens=2, empty=0))
    me.dispatch.publish()


@pytest.mark.usefixtures("each_transport")
def test_flight_needs_no_common_clock(pool):
    try:
        subprocess.run([*A_DAY_AHEAD, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("time namespaces are not available here")
    began = time.monotonic_ns()
    cluster = pool.daemon("--grace-period", 60, nodes=2, each={1: {"prefix": A_DAY_AHEAD}})
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, hidden=7168))
    ranks.run(rounds)

    # A parcel that waits in a frozen daemon's socket is in flight, in that direction only.
    cluster[1].signal(signal.SIGSTOP)
    before = sent(cluster[0])
    ranks.only(0).run(publish)
    until(lambda: sent(cluster[0]) > before + ROW_BYTES, "the parcel has left")
    time.sleep(2 * FROZEN_NS / 1e9)
    cluster[1].signal(signal.SIGCONT)
    ranks.only(1).run(publish)
    ranks.run(lambda me: me.dispatch.collect().verify())

    back, there = (shipments(daemon) for daemon in cluster.daemons)
    elapsed = time.monotonic_ns() - began
    assert len(back) == len(there) == 9
    for each in back + there:
        assert each.bytes > 0 and each.flight_ns > 0 and each.from_device == each.to_device == "lo"
        assert each.waking_ns + each.queued_ns + each.sending_ns + each.flight_ns < elapsed
    assert any(each.waking_ns for each in there)
    assert there[-1].flight_ns - back[-1].flight_ns > FROZEN_NS
