"""Tenants' sockets, rights and quotas, and groups' secrets."""

import ctypes
import json
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import expertd
from harness.build import DAEMON
from harness.cluster import Cluster, Topology
from harness.daemon import TIMEOUT, Daemon
from harness.pool import until, until_met
from harness.rank import fails
from harness.reference import Shape

UUID = "GPU-01234567-89ab-cdef-0123-456789abcdef"
MIB = 1 << 20


def join(socket, name="moe", rank=0, ranks=1, **options):
    shape = dict(experts=2, top_k=1, hidden=8, max_tokens=4, dtype="float32", join_timeout=TIMEOUT)
    return expertd.join(name, rank=rank, ranks=ranks, socket=socket, **shape | options)


def total(socket, rank, value, **options):
    with join(socket, rank=rank, ranks=2, **options) as group:
        return group.all_reduce(np.float32([value]))[0]


def quotas(daemon, name):
    (node,) = json.loads(daemon.ctl("stats", "--json").stdout)["nodes"]
    (tenant,) = (tenant for tenant in node["tenants"] if tenant["name"] == name)
    return {quota.pop("name"): quota for quota in tenant["quotas"]}


def until_waiting(daemon, count=1):
    until(lambda: len(daemon.status()["groups"]) == count, "the first ranks have joined")


def test_each_tenant_has_its_own_names(folder):
    tenants = f"name=a socket={folder}/a; name=b socket={folder}/b"
    with Daemon("--tenants", tenants) as daemon, ThreadPoolExecutor(6) as threads:
        sockets = [daemon.socket, folder / "a", folder / "b"]
        firsts = [threads.submit(total, socket, 0, 10**i) for i, socket in enumerate(sockets)]
        until_waiting(daemon, 3)
        assert {group["name"] for group in daemon.status()["groups"]} == {"moe", "a/moe", "b/moe"}
        assert [total(socket, 1, 10**i) for i, socket in enumerate(sockets)] == [2, 20, 200]
        assert [first.result() for first in firsts] == [2, 20, 200]
        with fails("denied", '"a/"'):
            join(daemon.socket, "a/moe")
        with fails("invalid", 128, 127):
            join(folder / "a", "x" * 126)
    assert {file.name for file in folder.iterdir()} == {"a.stopped", "b.stopped"}


def test_a_tenant_spans_nodes_and_another_cannot_pose_as_it(folder):
    each = {n: {"flags": ("--tenants", f"name=a socket={folder}/{n}")} for n in (0, 1)}
    with Cluster(Topology(3), each=each) as cluster, ThreadPoolExecutor(1) as threads:
        first = threads.submit(total, folder / "0", 0, 1)
        until_waiting(until_met(cluster)[0])
        with fails("timeout", "another job, secret or tenant"):
            total(cluster[2].socket, 1, 100, name="a/moe", join_timeout=3)
        assert total(folder / "1", 1, 2) == first.result() == 3


def test_users_are_checked_and_only_then_is_the_socket_open_to_all(folder):
    me = os.geteuid()
    lists = {"mine": f"{me + 1}, {me},", "theirs": f"{me + 1}", "all": "any"}
    tenants = "".join(f"name={n} socket={folder}/{n} users={u};" for n, u in lists.items())
    with Daemon("--tenants", tenants, prefix=("sh", "-c", 'umask 077; exec "$@"', "sh")) as daemon:
        join(folder / "mine").close()
        join(folder / "all").close()
        with fails("denied", f"user {me}", "tenant theirs"):
            join(folder / "theirs")
        assert stat.S_IMODE((folder / "theirs").stat().st_mode) & 0o022 == 0o022
        assert stat.S_IMODE(Path(daemon.socket).stat().st_mode) & 0o077 == 0


def test_a_priority_above_the_tenant_s_is_denied():
    with Daemon("--tenants", "name=default priority=normal") as daemon:
        with fails("denied", "priority high"):
            join(daemon.socket, priority="high")
        join(daemon.socket, priority="low").close()


@pytest.mark.gpu
def test_only_the_tenant_s_gpus_may_be_used(pool):
    def refused(me):
        with fails("denied", "not among the GPUs of tenant default"):
            me.join(Shape(1))

    uuid = pool.team("cuda-inline", 1).join(Shape(1)).status()["members"][0]["gpu"]
    pool.team("cuda-inline", 1, pool.daemon("--tenants", f"name=default gpus={UUID}")).run(refused)
    allowed = pool.daemon("--tenants", f"name=default gpus={UUID}, {uuid.upper()}")
    pool.team("cuda-inline", 1, allowed).join(Shape(1)).round()


@pytest.mark.parametrize("quota", ["groups", "connections"])
def test_a_quota_refuses_at_once_and_comes_back_at_once(folder, quota):
    with Daemon("--tenants", f"name=a socket={folder}/a {quota}=2") as daemon:
        with join(folder / "a", "one"):
            for _ in range(20):
                join(folder / "a", "two").close()
            with join(folder / "a", "two"), join(daemon.socket, "three"):
                until(lambda: quotas(daemon, "a")[quota]["used"] == 2, "the last has gone")
                with fails("busy", "tenant a", f"quota of {quota} is 2"):
                    join(folder / "a", "three")
                assert quotas(daemon, "a")[quota] == {"used": 2, "limit": 2, "refusals": 1}
        until(lambda: not any(q["used"] for q in quotas(daemon, "a").values()), "all is returned")


def test_memory_is_counted_to_the_byte_for_groups_and_buffers():
    with Daemon() as daemon, join(daemon.socket):
        needed = quotas(daemon, "default")["memory"]["used"]
    with (
        Daemon("--tenants", f"name=default memory={needed - 1}") as daemon,
        fails("no_memory", "tenant default", f"quota of {needed - 1}"),
    ):
        join(daemon.socket)
    with Daemon("--tenants", f"name=default memory={needed + MIB}") as daemon:
        with fails("no_memory", "a group", "lower max_tokens"):
            join(daemon.socket, max_tokens=4096, hidden=1024)
        with join(daemon.socket) as group:
            memory = ctypes.c_void_p()
            for _ in range(3):
                group._member.call(expertd._native.lib.xpd_alloc, MIB, ctypes.byref(memory))
                with fails("no_memory", "a buffer"):
                    group.empty(1)
                expertd._native.lib.xpd_free(memory)
        until(lambda: quotas(daemon, "default")["memory"]["used"] == 0, "all is returned")


@pytest.mark.parametrize(
    "target", ["cpu-daemon", pytest.param("cuda-inline", marks=pytest.mark.gpu)]
)
def test_memory_is_zero_when_another_group_gets_it(pool, target):
    def body(me):
        for _ in range(3):
            group = me.join(Shape(1))
            address = group.alloc(4 * MIB)
            assert not np.any(np.frombuffer(me.device.read([(address, 4 * MIB)])[0], np.uint8))
            me.device.fill(address, 0xA5, 4 * MIB)
            group.wait()
            group.free(address)
            group.leave()

    pool.team(target, 1).run(body)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_wrong_secret_cannot_join_or_spoil_the_group(nodes, monkeypatch):
    with Cluster(Topology(nodes)) as cluster, ThreadPoolExecutor(1) as threads:
        first = threads.submit(total, cluster[0].socket, 0, 1, secret="open sesame")
        until_waiting(until_met(cluster)[0])
        for secret in (None, "open barley"):
            with fails("denied" if nodes == 1 else "timeout", "secret"):
                total(cluster[-1].socket, 1, 100, secret=secret, hidden=16, join_timeout=2)
        monkeypatch.setenv("EXPERTD_SECRET", "open sesame\n")
        assert total(cluster[-1].socket, 1, 2) == first.result() == 3
        assert "open " not in cluster.log(most=1 << 20).replace("open files", "")
    with fails("invalid", "secret", 256):
        join("unused", secret="x" * 256)


def test_the_list_is_read_as_people_type_it(folder):
    tenants = f"""
        Name = a, Socket = {folder}/with space.sock, memory = 1.5 GiB, groups=3,\r
        name=b socket={folder}/b\tgpus={UUID}, users=root connections=7 memory=512M ;;
        name=c socket={folder}/c gpus=none;
    """
    with Daemon(env={"EXPERTD_TENANTS": tenants}) as daemon:
        join(folder / "with space.sock").close()
        limits = {name: [q["limit"] for q in quotas(daemon, name).values()] for name in "abc"}
    assert limits == {"a": [1536 * MIB, 3, 0], "b": [512 * MIB, 0, 7], "c": [0, 0, 0]}


@pytest.mark.parametrize(
    ("tenants", "words"),
    [
        ("a", '"a" is not one of name='),
        ("name=a", "tenant a needs a socket="),
        ("socket=/x", "needs a name="),
        ("name=a/b socket=/x", "needs a name="),
        ("name=a socket=/x name=b socket=/y", "put a semicolon"),
        ("name=a socket=/x; name=a socket=/y", "entry 2: there is already a tenant a"),
        ("name=a socket=/x; name=b socket=/x", "already the socket of tenant a"),
        ("name=default socket=/x", "--socket"),
        ("name=default; name=default", "already a tenant default"),
        ("name=a socket=/x memroy=1G", '"memroy" is not one of'),
        ("name=a socket=/x memory=lots", "memory"),
        ("name=a socket=/x groups=0", "groups"),
        ("name=a socket=/x users=", "users is empty"),
        ("name=a socket=/x users=-1", '"-1"'),
        ("name=a socket=/x users=no-such-user", '"no-such-user"'),
        ("name=a socket=/x gpus=0", "UUIDs"),
        ("".join(f"name=t{n} socket=/{n};" for n in range(64)), "64"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(folder, tenants, words):
    tenants = tenants.replace("socket=", f"socket={folder}")
    command = [DAEMON, "--socket", folder / "s", "--listen", "127.0.0.1:0", "--tenants", tenants]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (done.returncode, list(folder.iterdir())) == (2, [])
    assert "--tenants, entry " in done.stderr and words in done.stderr


def test_a_field_without_its_equals_sign_is_not_taken_for_a_path(folder):
    tenants = f"name=a socket={folder}/a memory 8GiB"
    command = [DAEMON, "--socket", folder / "d", "--listen", "127.0.0.1:0", "--tenants", tenants]
    result = subprocess.run(command, capture_output=True, text=True, timeout=5, check=False)
    assert result.returncode == 2 and '"memory 8GiB" follows the socket' in result.stderr


def test_a_second_list_adds_to_the_first(folder):
    first, second = (
        f"name=a socket={folder}/a memory=1Ti",
        f"name=b socket='{folder}/b c' memory=4TB",
    )
    with Daemon("--tenants", first, "--tenants", second) as daemon:
        assert [quotas(daemon, name)["memory"]["limit"] for name in "ab"] == [1 << 40, 4 << 40]
        join(folder / "b c").close()


def test_a_tenant_s_group_resumes_with_its_secret_and_quota_though_the_daemon_drains(pool, folder):
    cluster = pool.daemon("--tenants", f"name=a socket={folder}/a groups=1", "--grace-period", 60)
    daemon, ranks = cluster[0], pool.team("cpu-daemon", 1, cluster)
    ranks.sockets = [str(folder / "a")]
    ranks.join(Shape(1), secret=b"open sesame")
    before = quotas(daemon, "a")
    ranks.workers[0].signal(signal.SIGSTOP)
    daemon.replace(signal.SIGTERM)
    assert daemon.ctl("drain").returncode == 0
    ranks.workers[0].signal(signal.SIGCONT)
    until(lambda: quotas(daemon, "a") == before, "the group is charged as before")
    ranks.round()
    assert daemon.ctl("evict", "--group", ranks.name, "--rank", 0).returncode == 1
    assert daemon.ctl("evict", "--group", f"a/{ranks.name}", "--rank", 0).returncode == 0
