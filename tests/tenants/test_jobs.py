"""A group's name counts within its job."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import expertd
from harness.daemon import TIMEOUT, Daemon
from harness.nodes import CPU
from harness.pool import until
from harness.rank import fails

SHAPE = dict(experts=2, top_k=1, hidden=8, max_tokens=4, dtype="float32")


def join(socket, rank=0, ranks=2, **options):
    options = {**SHAPE, "join_timeout": TIMEOUT, **options}
    return expertd.join("moe", rank=rank, ranks=ranks, socket=socket, **options)


def total(socket, rank, value, **options):
    with join(socket, rank, **options) as group:
        return group.all_reduce(np.float32([value]))[0]


@pytest.fixture
def no_job(monkeypatch):
    monkeypatch.delenv("EXPERTD_JOB")


@pytest.fixture
def two_jobs(daemon):
    with join(daemon.socket, ranks=1, job="a") as a, join(daemon.socket, ranks=1, job="b") as b:
        yield a, b


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("variable", ["EXPERTD_JOB", "EXPERTD_SECRET"])
def test_two_jobs_with_one_name_never_meet(pool, nodes, variable):
    def body(me):
        replica, rank = divmod(me.rank, 2)
        before = os.environ.pop("EXPERTD_JOB")
        os.environ[variable] = f"replica-{replica}"
        try:
            return total(me.socket, rank, 10**replica)
        finally:
            del os.environ[variable]
            os.environ["EXPERTD_JOB"] = before

    cluster = pool.daemon(nodes=nodes)
    ranks = pool.team(CPU, 4, cluster).until_linked()
    # These two would make a whole group.
    crossed = ranks.only(0, 3).start(body)
    until(lambda: sum(map(len, cluster.groups())) == 2 or crossed.done(), "both wait")
    assert ranks.only(1, 2).run(body) == [2, 20]
    assert crossed.result() == [2, 20]


def test_a_join_without_a_job_is_refused_with_the_remedy(daemon, no_job):
    with fails("invalid", "has no job", "EXPERTD_JOB=TEXT"):
        join(daemon.socket, join_timeout=2)
    assert daemon.status()["groups"] == []


def test_one_rank_or_a_private_daemon_needs_no_job(daemon, no_job):
    with join(daemon.socket, ranks=1) as group:
        assert group.job is None
    with expertd.local_daemon() as private, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda rank: total(private.socket, rank, 1), range(2))) == [2, 2]


def test_a_timeout_says_that_ranks_of_another_job_wait(daemon):
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(total, daemon.socket, 1, 1, job="typo")
        until(lambda: daemon.status()["groups"], "the other rank waits")
        with fails("timeout", "another job"):
            join(daemon.socket, job="type", join_timeout=0.2)
        assert total(daemon.socket, 0, 1, job="typo") == other.result() == 2


@pytest.mark.parametrize("job", ["", "j" * 128, "two\nlines"])
def test_a_bad_job_is_refused(daemon, job):
    with fails("invalid", "job"):
        join(daemon.socket, job=job)


def test_expertctl_tells_jobs_apart(daemon, two_jobs):
    assert [(g["name"], g["job"]) for g in daemon.status()["groups"]] == [
        ("moe", "a"),
        ("moe", "b"),
    ]
    rows = [line.split()[:2] for line in daemon.ctl("status").stdout.splitlines()]
    assert rows[-3:] == [["GROUP", "JOB"], ["moe", "a"], ["moe", "b"]]
    stats = daemon.ctl("stats", "--job", "b").stdout
    assert "Group moe (job b)" in stats and "job a" not in stats
    events = daemon.ctl("events", "--once", "--json", "--job", "a").stdout.splitlines()
    assert [json.loads(event)["job"] for event in events] == ["a"]
    examined = json.loads(daemon.ctl("diagnose", "--json").stdout)["groups"]
    assert [group["job"] for group in examined] == ["a", "b"]


def test_an_eviction_needs_the_job_if_the_name_is_ambiguous(daemon, two_jobs):
    a, b = two_jobs
    evict = "evict", "--group", "moe", "--rank", 0
    refusal = daemon.ctl(*evict)
    assert refusal.returncode == 1 and "--job" in refusal.stderr
    assert daemon.ctl(*evict, "--job", "b").returncode == 0
    with fails("rank_lost", "evicted"):
        until(b.check, "it is evicted")
    a.barrier()


def test_the_log_names_the_job():
    with Daemon("--log-format", "json") as daemon:
        join(daemon.socket, ranks=1, job='a "b"').close()
    lines = map(json.loads, daemon.log().splitlines())
    assert {line["job"] for line in lines if "event" in line} == {'a "b"'}
