"""Seeded faults at random moments, under two groups that check every result.

$EXPERTD_TEST_FAULTS sets how many, and $EXPERTD_TEST_SEED the seed.
"""

import collections
import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest
from hardening_tools import descriptors

import expertd
from harness.network import private_network
from harness.nodes import CPU, GRACE_SECONDS, SHORT_GRACE
from harness.pool import until, until_met
from harness.survivor import EXPERTS, HIDDEN, MAX_TOKENS, TOP_K, Survivor, placed

FAULTS = int(os.environ.get("EXPERTD_TEST_FAULTS", 0))
SEED = int(os.environ.get("EXPERTD_TEST_SEED", 0))
STEPS = 25
LOSSES = (expertd.RankLostError, expertd.DaemonLostError)


def leave(me):
    me.survivor = None
    while me.closing:
        me.closing.pop()()


def run_steps(me, first):
    """Returns whether the rank is whole: still in its group, and that has all its ranks."""
    try:
        for step in range(first, first + STEPS):
            me.survivor.round(step)
        return not me.survivor.group.masked
    except LOSSES:
        leave(me)
        return False


def enter(me, socket, ranks, placement, options):
    """Readmits if it can, and otherwise joins. Returns whether that worked."""
    try:
        if getattr(me, "survivor", None) and options["on_failure"] == "mask":
            with contextlib.suppress(expertd.Error):
                me.survivor.readmit(placement, timeout=options["join_timeout"])
                return True
            me.survivor.group.check()
            return False
    except LOSSES:
        pass
    leave(me)
    try:
        me.survivor = Survivor(me, ranks, placement, socket, **options)
    except expertd.Error as error:
        me.refusal = str(error)
        return False
    return True


class Cast:
    """One group's processes."""

    def __init__(self, pool, cluster, nodes, **options):
        self.pool, self.size = pool, len(nodes)
        self.team = pool.team(CPU, self.size, cluster).place(*nodes)
        self.options = {"join_timeout": GRACE_SECONDS, **options}
        self.whole = False

    def alive(self):
        return self.team.only(*(r for r, worker in self.team.workers.items() if not worker.killed))

    def start_steps(self, first):
        self.team.start(lambda me: run_steps(me, first))

    def start_entering(self, seed):
        for rank in self.team.without(*self.alive().workers).workers:
            self.pool.replace(self.team, rank)
        sockets, arguments = self.team.sockets, (self.size, placed(self.size, seed), self.options)
        self.team.start(lambda me: enter(me, sockets[me.rank], *arguments))

    def finish(self):
        """A rank that hangs fails the test here."""
        results = self.alive().pending().result(60)
        self.whole = len(results) == self.size and all(results)

    def repair(self, dice):
        """Until the daemons have heard from each other again, a join may fail at once."""
        seed = dice.getrandbits(32)

        def is_whole():
            if not self.whole:
                self.start_entering(seed)
                self.finish()
            return self.whole

        def trouble():
            errors = self.alive().run(lambda me: getattr(me, "refusal", None))
            return f"the group forms again: {errors}\n{self.team.daemon.log()}"

        until(is_whole, trouble, 60)


class Chaos:
    """Node 0's daemon is never replaced, so that whatever it leaks adds up."""

    def __init__(self, pool, network):
        self.dice, self.network = random.Random(SEED), network
        self.cluster = until_met(pool.daemon(*SHORT_GRACE, nodes=3, network=network))
        shape = dict(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS)
        whole = expertd.group_bytes(
            ranks=3, node_ranks=1, dtype="float32", exchange_bytes=4096, **shape
        )
        chunks = dict(memory_budget=whole - (4 << 20), exchange_bytes=4096)
        every = dict(
            memory_budget=1 << 30, max_tokens=12, node_folding=True, in_place_bytes=4 << 20
        )
        self.masking = Cast(pool, self.cluster, (0, 1, 2, 0, 1), on_failure="mask")
        self.mixed = Cast(pool, self.cluster, (0, 1, 1, 2), on_failure="mask", **every)
        self.failing = Cast(pool, self.cluster, (0, 1, 2), on_failure="fail", **chunks)
        self.casts = self.masking, self.mixed, self.failing
        self.losses = collections.Counter()

    def worker(self):
        return self.dice.choice([w for cast in self.casts for w in cast.alive().workers.values()])

    def moment(self):
        time.sleep(self.dice.uniform(0, 0.2))

    def outlast_the_grace_period(self):
        time.sleep(GRACE_SECONDS * self.dice.uniform(0.8, 1.4))  # Its very end is the hard case.

    def kill_rank(self):
        self.worker().kill()

    def stop_rank(self):
        worker = self.worker()
        worker.signal(signal.SIGSTOP)
        self.moment()
        worker.signal(signal.SIGCONT)

    def evict_rank(self):
        rank = self.dice.randrange(self.masking.size)
        for daemon in self.cluster.daemons:
            daemon.ctl("evict", "--group", self.masking.team.name, "--rank", rank)

    def replace_daemons(self, meanwhile=None):
        daemons = self.dice.sample(self.cluster.daemons[1:], self.dice.choice([1, 1, 2]))
        for daemon in daemons:
            daemon.end(self.dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        (meanwhile or self.moment)()
        for daemon in daemons:
            daemon.begin()

    def kill_rank_and_daemons(self):
        self.replace_daemons(self.kill_rank)

    def lose_daemons(self):
        self.replace_daemons(self.outlast_the_grace_period)

    def stop_daemon(self, meanwhile=None):
        daemon = self.dice.choice(self.cluster.daemons)
        daemon.signal(signal.SIGSTOP)
        (meanwhile or self.moment)()
        daemon.signal(signal.SIGCONT)

    def freeze_daemon(self):
        self.stop_daemon(self.outlast_the_grace_period)

    def cut_node(self, meanwhile=None):
        node = self.dice.randrange(3)
        self.network.cut(node)
        (meanwhile or self.moment)()
        self.network.heal(node)

    def lose_node(self):
        self.cut_node(self.outlast_the_grace_period)

    def repair(self):
        for cast in self.casts:
            cast.repair(self.dice)

    def inject(self, fault):
        self.repair()
        readmitting = FAULTS and self.dice.random() < 0.1
        self.failing.start_steps(self.dice.getrandbits(10))
        for cast in (self.masking, self.mixed):
            if readmitting:
                cast.start_entering(self.dice.getrandbits(32))
            else:
                cast.start_steps(self.dice.getrandbits(10))
        time.sleep(self.dice.uniform(0, 0.03))
        fault(self)
        for cast in self.casts:
            cast.finish()
        self.losses[fault.__name__, "all"] += 1
        self.losses[fault.__name__, "cost a rank"] += not all(cast.whole for cast in self.casts)

    def holdings(self):
        """Node 0's descriptors and resident MiB, once every link is up and no group is left."""
        for cast in self.casts:
            if cast.whole:  # Its calls may have ended before the last fault cost it a rank.
                cast.start_steps(0)
                cast.finish()
        self.repair()
        for cast in self.casts:
            cast.start_steps(0)
            cast.finish()
            assert cast.whole, self.cluster.log()
        assert max(self.failing.team.run(lambda me: me.survivor.group.round_rows)) < MAX_TOKENS
        for cast in self.casts:
            cast.team.run(leave)
            cast.whole = False
        until(
            lambda: not any(self.cluster.groups()),
            lambda: f"none is left of {self.cluster.groups()}",
        )
        until_met(self.cluster)
        pids = [daemon.pid for daemon in self.cluster.daemons]
        pids += [worker.pid for cast in self.casts for worker in cast.team.workers.values()]

        def shared():
            texts = [Path(f"/proc/{pid}/maps").read_text() for pid in pids]
            for pid in pids:
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        texts.append(str(link.readlink()))
            return sum(text.count("memfd:") for text in texts)

        until(lambda: not shared(), "no process holds a region")
        pages = int(Path(f"/proc/{pids[0]}/statm").read_text().split()[1])
        return descriptors(self.cluster[0]), pages * os.sysconf("SC_PAGE_SIZE") >> 20


WEIGHTS = {
    Chaos.kill_rank: 30,
    Chaos.stop_rank: 10,
    Chaos.evict_rank: 5,
    Chaos.replace_daemons: 20,
    Chaos.kill_rank_and_daemons: 5,
    Chaos.stop_daemon: 10,
    Chaos.cut_node: 11,
    Chaos.lose_daemons: 3,
    Chaos.freeze_daemon: 3,
    Chaos.lose_node: 3,
}


@pytest.mark.timeout(300 + 5 * FAULTS)
def test_chaos(pool):
    """By default, each kind of fault once."""
    with private_network(3) as network:
        chaos = Chaos(pool, network)
        faults = chaos.dice.choices(list(WEIGHTS), WEIGHTS.values(), k=FAULTS) or list(WEIGHTS)
        # gRPC may come to hold a second connection to each of the two peers.
        sizes = [chaos.holdings()]
        most_descriptors = sizes[0][0] + 2
        for number, fault in enumerate(faults, 1):
            print(f"fault {number}: {fault.__name__}")
            chaos.inject(fault)
            if number % 100 == 0 or number == len(faults):
                sizes.append(chaos.holdings())
                print(f"descriptors and MiB resident: {sizes}")
                until(
                    lambda: descriptors(chaos.cluster[0]) <= most_descriptors,
                    f"{most_descriptors} or fewer descriptors are left",
                    90,
                )
        print(*sorted(chaos.losses.items()), sep="\n")
        # By the second look, the histories of ended groups and the heap have filled.
        assert sizes[1][1] <= sizes[0][1] + 64 and sizes[-1][1] <= sizes[1][1] + 16
