"""Seeded runs of real ranks and daemons with one known fault, and whether diagnose names it."""

import contextlib
import functools
import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import expertd
from harness.daemon import PATIENTLY
from harness.happenings import until_logged
from harness.network import private_network
from harness.nodes import CPU
from harness.pool import until

FAULTS = ("none", "late_rank", "slow_link", "stall")
STALL_AFTER = ("--stall-after", "2s")
TOP_K = 4


@dataclass
class Run:
    fault: str
    nodes: list  # By rank.
    rounds: int = 60
    tokens: int = 8
    hidden: int = 64
    work: float = 0  # Seconds that every rank spends before each call.
    culprit: int = 0  # A rank, or a slow link's node.
    delay: float = 0
    before: str = "dispatch"  # The call that the culprit is late for, or never makes.
    every: int = 1
    link: str = ""  # delay or rate.
    way: str = ""  # out, in or both.

    @property
    def node_count(self):
        return max(self.nodes) + 1


def draw(seed):
    rng = random.Random(seed)
    fault = FAULTS[seed % len(FAULTS)]
    count = rng.randint(2 if fault == "slow_link" else 1, 3)
    nodes = [*range(count), *rng.choices(range(count), k=rng.randint(max(2, count), 6) - count)]
    rng.shuffle(nodes)
    run = Run(fault, nodes, tokens=rng.choice([1, 8, 32, 128]), hidden=rng.choice([64, 256, 1024]))
    run.work = rng.choice([0, 0, 0.001, 0.003])
    if fault in ("late_rank", "stall"):
        run.culprit = rng.randrange(len(nodes))
        run.before = rng.choice(["dispatch", "combine", "all_reduce"])
    if fault == "late_rank":
        run.every = rng.choice([1, 1, 1, 4])
        run.delay = rng.choice([0.005, 0.01, 0.03]) * run.every
    if fault == "slow_link":
        run.culprit, run.rounds = rng.randrange(count), 20
        run.link, run.way = (
            rng.choice(["delay", "delay", "rate"]),
            rng.choice(["out", "in", "both"]),
        )
        run.delay = rng.choice([0.005, 0.01, 0.02])
        # The link must be slow for the parcels' size too, at a rate that a test can wait for.
        run.tokens, run.hidden = (8, 1024) if run.link == "rate" else (min(run.tokens, 32), 256)
    return run


def slow_down(stack, network, run):
    """Makes the culprit node's link slow, by a relay in the hub's namespace or by a rate limit."""
    node, out, back = run.culprit, run.way != "in", run.way != "out"
    if run.link == "rate":
        bits = 8 * run.tokens * run.hidden * 4 / run.delay
        limit = f"root tbf rate {bits:.0f}bit burst 4kb limit 4mb"
        if out:
            network.hosts[node].run(f"tc qdisc add dev eth0 {limit}")
        if back:
            network.hub.run(f"tc qdisc add dev port{node} {limit}")
        return
    network.hub.run(
        f"ip link set dev port{node} nomaster; ip link add name near type veth peer name far;"
        "ip link set dev near up; ip link set dev far master hub up"
    )
    sides = [f"port{node}", run.delay * out, "near", run.delay * back]
    command = [*network.hub.inside, sys.executable, Path(__file__).with_name("relay.py"), *sides]
    relay = stack.enter_context(
        subprocess.Popen(map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    assert relay.stdout.readline(), "the relay did not start"


def join(me, ranks, tokens=8, hidden=64, name=None):
    return expertd.join(
        name or me.name,
        rank=me.rank,
        ranks=ranks,
        experts=4 * ranks,
        top_k=TOP_K,
        hidden=hidden,
        max_tokens=tokens,
        dtype="float32",
        socket=me.socket,
        label=f"pod-{me.rank}",
    )


def leave(me):
    me.joined.close()


def steps(me, run):
    """Yields the name of each call before it makes it."""
    group, rng = me.joined, np.random.default_rng(me.rank)
    x = rng.standard_normal((run.tokens, run.hidden), np.float32)
    weights = np.ones((run.tokens, TOP_K), np.float32)
    while True:
        ids = rng.random((run.tokens, 4 * len(run.nodes))).argsort()[:, :TOP_K].copy()
        yield "dispatch"
        batch = group.dispatch(x, ids, weights)
        yield "combine"
        group.combine(batch.rows, batch)
        yield "all_reduce"
        group.all_reduce(x[0])


def work(me, run):
    """A stall's culprit returns in the last round, and leaves the others waiting."""
    me.steps, guilty = steps(me, run), me.rank == run.culprit
    for step in range(3 * run.rounds):
        at_fault, round = next(me.steps) == run.before and guilty, step // 3
        if at_fault and run.fault == "stall" and round == run.rounds - 1:
            me.steps_left = 3 * run.rounds - step
            return
        late = at_fault and run.fault == "late_rank" and round % run.every == 0
        if pause := run.work + late * run.delay:
            time.sleep(pause)
    next(me.steps)


def catch_up(me):
    for _ in range(me.steps_left):
        next(me.steps)


def diagnose(daemon, *flags):
    result = daemon.ctl("diagnose", "--json", *PATIENTLY, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def until_found(daemon, kind, *flags):
    """Every finding, once one is of that kind."""

    def found():
        findings = diagnose(daemon, *flags)["findings"]
        return any(finding["kind"] == kind for finding in findings) and findings

    return until(found, lambda: f"there is a finding {kind}: {diagnose(daemon, *flags)}")


def start_team(pool, cluster, nodes, **shape):
    team = pool.team(CPU, len(nodes), cluster).place(*nodes).until_linked()
    team.run(lambda me: setattr(me, "joined", join(me, len(nodes), **shape)))
    return team


def perform(pool, run, *flags):
    """Returns the findings. The last node is asked."""
    with contextlib.ExitStack() as stack:
        network = None
        if run.fault == "slow_link":
            network = stack.enter_context(private_network(run.node_count))
            slow_down(stack, network, run)  # First, so that no daemon ever sees the link clear.
        cluster = pool.daemon(*STALL_AFTER, nodes=run.node_count, network=network)
        stack.callback(pool.end_test)
        team = start_team(pool, cluster, run.nodes, tokens=run.tokens, hidden=run.hidden)
        job = functools.partial(work, run=run)
        if run.fault == "stall":
            others = team.without(run.culprit).start(job)
            team.only(run.culprit).run(job)
            until_logged(cluster, "is stalled")
            findings = diagnose(cluster[-1], *flags)["findings"]
            team.only(run.culprit).run(catch_up)
            others.result()
        else:
            team.run(job, timeout=120)
            findings = diagnose(cluster[-1], *flags)["findings"]
        team.run(leave)
        return findings


def is_right(run, findings):
    """There must be exactly one finding, of the right kind and culprit, or none without a fault."""
    if [finding["kind"] for finding in findings] != [run.fault] * (run.fault != "none"):
        return False
    if run.fault == "none":
        return True
    (finding,) = findings
    if run.fault == "slow_link":
        node = f"node-{run.culprit}"
        # With two nodes, either end names the link.
        named = node == finding["node"] or (run.node_count == 2 and node == finding["peer_node"])
        outward = (finding["direction"] == "to_peer") == (node == finding["node"])
        return named and (finding["direction"] == "unknown" or run.way == ("in", "out")[outward])
    return (
        (finding["rank"], finding["label"]) == (run.culprit, f"pod-{run.culprit}")
        and finding["node"] == f"node-{run.nodes[run.culprit]}"
        and finding["operation"] == run.before
        and finding.get("ranks", [run.culprit]) == [run.culprit]
    )
