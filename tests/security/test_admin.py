"""Drain and evict."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from security_tools import (
    ADMINS,
    EXTRA_PORTS,
    WATCH,
    complaint,
    ctl,
    health,
    health_address,
    health_name,
    health_of,
    metric,
    plain_channel,
    refusal,
    succeeds,
)

from harness.build import BIN, DAEMON
from harness.control import Control
from harness.daemon import TIMEOUT, Daemon
from harness.happenings import until_logged
from harness.nodes import CPU, round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape


def evict(daemon, ranks, rank):
    return ctl(daemon, "evict", "--group", ranks.name, "--rank", rank)


def test_a_drain_shows_everywhere_and_can_be_undone(ca, admin):
    with (
        Daemon(*ca.daemon().flags, *ADMINS, *EXTRA_PORTS, "--node", "n") as daemon,
        plain_channel(health_address(daemon)) as channel,
    ):
        request = health.HealthCheckRequest(service="readiness").SerializeToString()
        watch = channel.unary_stream(WATCH)(request, timeout=TIMEOUT)
        assert health_name(next(watch)) == "SERVING"
        for flags, draining in [((), True), (("--undo",), False)]:
            for _ in range(2):
                reply = json.loads(succeeds(ctl(daemon, "drain", "--json", *flags, by=admin)))
                assert reply == {"node": "n", "draining": draining, "groups": 0}
            readiness = "NOT_SERVING" if draining else "SERVING"
            assert health_name(next(watch)) == health_of(daemon, "") == readiness
            assert health_of(daemon, "liveness") == "SERVING"
            assert ctl(daemon, "health", by=admin).returncode == draining
            assert ("Draining" in succeeds(ctl(daemon, "status", by=admin))) == draining
            assert metric(daemon, "draining") == draining
        assert daemon.log().count("alice at 127.0.0.1:") == 2


def test_a_drain_refuses_only_new_groups_and_waits_for_the_rest(pool):
    cluster = pool.daemon(nodes=1)
    daemon = cluster[0]
    ranks, new = pool.team(CPU, 2, cluster), pool.team(CPU, 1, cluster)
    first = ranks.only(0).start(lambda me: me.join(Shape(2)) and None)
    ranks.until_waiting_for(1)
    assert "with 1 group left" in succeeds(ctl(daemon, "drain"))

    def is_refused(me):
        with fails("busy", "node-0", "draining"):
            me.join(Shape(1))

    new.run(is_refused)
    ranks.only(1).join(Shape(2))
    first.result()
    assert "left after 0.2 s" in complaint(daemon.ctl("drain", "--wait", "--timeout", 0.2))
    command = [BIN / "expertctl", "--addr", daemon.address, "drain", "--wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as waiter:
        try:
            assert "with 1 group left" in waiter.stdout.readline()
            ranks.round()
            assert waiter.poll() is None
            ranks.run(None)
            assert waiter.wait(TIMEOUT) == 0
            assert waiter.stdout.read() == "node-0 is drained.\n"
        finally:
            waiter.kill()
    succeeds(ctl(daemon, "drain", "--undo"))
    new.join(Shape(1)).round()

    with Control(daemon) as control:
        waiting = control.start("Drain", wait=True)
        until_logged(daemon, "began a drain", 2)
        control.call("Drain", undo=True)
        assert refusal(waiting.result) == ("ABORTED", "the drain was undone")


@pytest.mark.parametrize("nodes", [1, 2])
def test_evicting_a_frozen_rank_releases_the_others(pool, nodes):
    cluster = pool.daemon(nodes=nodes)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    ranks.round()
    ranks.workers[1].signal(signal.SIGSTOP)
    waiting = ranks.only(0).start(round_fails("rank 1", "evicted"))
    ranks.until_waiting_for(1)
    if nodes == 2:
        words = f"is on node node-1; ask its daemon, at {cluster[1].address}"
        assert words in complaint(evict(cluster[0], ranks, 1))
        assert not waiting.done()
    assert "has evicted rank 1" in succeeds(evict(cluster[-1], ranks, 1))
    waiting.result()
    ranks.only(0).run(None)
    until(lambda: not any(cluster.groups()), "the group has gone")
    ranks.workers[1].signal(signal.SIGCONT)
    ranks.only(1).run(round_fails("evicted"))


def test_a_rank_that_is_evicted_while_gathering_can_be_replaced(pool):
    cluster = pool.daemon(nodes=1)
    ranks = pool.team(CPU, 3, cluster)

    def is_evicted(me):
        with fails("busy", "evicted"):
            me.join(Shape(3))

    stays = ranks.only(0).start(lambda me: me.join(Shape(3)) and None)
    goes = ranks.only(1).start(is_evicted)
    ranks.until_waiting_for(2)
    assert "has no rank 2" in complaint(evict(cluster[0], ranks, 2))
    succeeds(evict(cluster[0], ranks, 1))
    goes.result()
    ranks.without(0).join(Shape(3))
    stays.result()
    ranks.round()


def test_bad_requests_are_refused(daemon):
    assert "needs --group and --rank" in complaint(ctl(daemon, "evict", "--group", "moe"), 2)
    assert "exclude each other" in complaint(ctl(daemon, "drain", "--undo", "--wait"), 2)
    assert " answers: " in complaint(ctl(daemon, "evict", "--group", "none", "--rank", 0), 1)
    with Control(daemon) as control:
        for method, fields, code in [
            ("Evict", {"group": "moe"}, "INVALID_ARGUMENT"),
            ("Evict", {"group": "a\nb", "rank": 0}, "INVALID_ARGUMENT"),
            ("Evict", {"group": "%s%n", "rank": 2**32 - 1}, "NOT_FOUND"),
            ("Drain", {"undo": True, "wait": True}, "INVALID_ARGUMENT"),
        ]:
            assert refusal(control.start(method, **fields).result)[0] == code


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_without_tls_only_root_and_the_daemon_s_user_are_admins(folder, listen):
    def as_user(user, *words):
        command = [folder / "expertctl", "--addr", daemon.address, *words]
        options = {"user": user, "capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run(command, check=False, **options)

    folder.chmod(0o777)
    for program in (BIN / "expertctl", DAEMON):  # The build's folder may be private.
        shutil.copy(program, folder)
    flags = "--socket", folder / "socket", "--listen", listen
    script = shlex.join(map(str, ["exec", "setpriv", "--reuid=4242", folder / "expertd", *flags]))
    with Daemon(prefix=("sh", "-c", script, "sh")) as daemon:
        for words in (["drain"], ["evict", "--group", "moe", "--rank", "0"], ["probe"]):
            refused = as_user(65534, *words)
            assert refused.returncode == 1 and "not user 65534" in refused.stderr
        assert not json.loads(as_user(65534, "status", "--json").stdout)["draining"]
        for user in (4242, 0):
            assert as_user(user, "drain").returncode == 0
