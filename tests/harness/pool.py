"""Rank processes and daemons that serve one test after another."""

import contextlib
import copy
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe, wait

from harness import shipping, signals
from harness.build import ROOT, WRAPPER
from harness.cluster import Cluster, Topology
from harness.forked import SERVER, Forked
from harness.gpu import UNDER_MPS, has_real_gpu

TIMEOUT = float(os.environ.get("EXPERTD_TEST_TIMEOUT", 90 if WRAPPER else 30))
GRACE = 2  # How long the other ranks get to report, once one has failed.
# Ranks import a test's module by its name.
TEST_FOLDERS = [
    str(ROOT / "tests" / folder)
    for folder in "suite tenants nodes rdma diagnosis hardening security facade pools".split()
]


def until(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"no sign that {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def until_met(cluster):
    """Waits until each daemon has every other as a live peer."""
    daemons = cluster.running()
    until(lambda: all(len(d.peers()) == len(daemons) - 1 for d in daemons), "peers have met")
    return cluster


class Worker:
    numbers = itertools.count()

    def __init__(self, server, prefix=()):
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.pid, self.prefix, self.killed, self.calls = None, prefix, False, 0
        path = os.pathsep.join([*TEST_FOLDERS, os.environ["PYTHONPATH"]])
        with theirs:
            if not (prefix or WRAPPER) and (server.with_gpu or not has_real_gpu()):
                self.process = Forked(server, theirs, self._output, TEST_FOLDERS)
                return
            self.process = subprocess.Popen(
                [*prefix, *WRAPPER, sys.executable, "-m", "harness.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={**os.environ, "PYTHONPATH": path, "SPLIT_GPU_OWN": str(next(self.numbers))},
            )

    def greet(self):
        """Learns the rank's process id, which is not that of a wrapper."""
        if self.pid is None:
            with contextlib.suppress(EOFError, ConnectionError):
                if self.connection.poll(TIMEOUT):
                    _, self.pid = self.connection.recv()
            assert self.pid, f"a rank's process did not start:\n{self.output()}"

    def output(self):
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def signal(self, number):
        if self.process.poll() is None:
            # Under a prefix the id may be that of another PID namespace.
            pid = self.process.pid if self.prefix or not self.pid else self.pid
            with contextlib.suppress(ProcessLookupError):
                signals.send(pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.killed = True
        self.process.kill()
        self.process.wait()

    def finish(self, timeout):
        """Waits for the end of a process whose connection is closed. Says what went wrong."""
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = "no exit"
            if not UNDER_MPS:
                self.kill()
        else:
            status = 0 if self.killed else status
        problem = f"a rank's process ended with {status}:\n{self.output()}" if status else ""
        self._output.close()
        return problem


class Pending:
    """Calls that are running. `result` gives their values in the order of the ranks."""

    def __init__(self, team):
        self.team = team

    def done(self):
        """Whether any of the calls has returned."""
        return bool(wait([worker.connection for worker in self.team.workers.values()], 0))

    def result(self, timeout=TIMEOUT):
        workers = self.team.workers
        waiting = {worker.connection: rank for rank, worker in workers.items()}
        values, errors, deadline = {}, [], time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, values[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    succeeded, values[rank] = False, f"its process died\n{workers[rank].output()}"
                if succeeded:
                    workers[rank].calls -= 1
                else:
                    errors.append(f"rank {rank}: {values[rank]}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        if waiting:
            errors += self._describe_hang(list(waiting.values()))
        if errors:
            log = self.team.daemon.log()
            raise AssertionError("\n".join([*errors, f"the end of expertd's log:\n{log}"]))
        return [values[rank] for rank in workers]

    def _describe_hang(self, ranks):
        for rank in ranks:
            self.team.workers[rank].signal(signal.SIGUSR1)
        time.sleep(0.2)
        lines = [f"rank {r} did not return:\n{self.team.workers[r].output()}" for r in ranks]
        with contextlib.suppress(Exception):
            lines.append(f"status: {self.team.daemon.groups()}")
        return lines


class Team:
    """Some ranks of one test. Its functions take a harness.rank.Rank."""

    def __init__(self, workers, target, daemon, name):
        self.workers, self.target, self.daemon, self.name = workers, target, daemon, name
        self.sockets = [daemon.socket_for(rank, len(workers)) for rank in range(len(workers))]

    def place(self, *nodes):
        """Gives each rank its node, before its first call."""
        self.sockets = [self.daemon[node].socket for node in nodes]
        return self

    def only(self, *ranks):
        some = copy.copy(self)
        some.workers = {rank: self.workers[rank] for rank in ranks}
        return some

    def without(self, *ranks):
        return self.only(*(rank for rank in self.workers if rank not in ranks))

    def start(self, function):
        for rank, worker in self.workers.items():
            identity = rank, self.target, self.sockets[rank], self.name
            worker.calls += 1
            worker.connection.send_bytes(shipping.dumps((identity, function)))
        return self.pending()

    def pending(self):
        """The calls that these ranks have been given."""
        return Pending(self)

    def run(self, function, timeout=TIMEOUT):
        return self.start(function).result(timeout)

    def join(self, shape=None, **fields):
        def join(me):
            # A later round may need daemon memory after the group has failed.
            me.join(shape, **fields).carve(1)

        self.run(join)
        return self

    def round(self, seed=0):
        return self.run(lambda me: me.group.round(seed))

    def until_linked(self):
        until_met(self.daemon)
        return self

    def statuses(self):
        """The newest entry for this team's group, from each daemon that has one."""
        lists = [[g for g in groups if g["name"] == self.name] for groups in self.daemon.groups()]
        return [min(groups, key=lambda g: g["state"] == "ended") for groups in lists if groups]

    def status(self):
        """The entry that is furthest from its end, or None."""
        return min(self.statuses(), key=lambda group: group["state"] == "ended", default=None)

    def until_ended(self):
        until(lambda: self.status()["state"] == "ended", "the group has ended on every node")

    def until_waiting_for(self, *ranks):
        def waiting():
            statuses = self.statuses()
            agree = all(status["waiting_for"] == list(ranks) for status in statuses)
            return statuses and agree and statuses[0]

        return until(waiting, lambda: f"this group waits for {ranks}: {self.statuses()}")


class Pool:
    def __init__(self, fork_server=SERVER):
        self.topology, self._fork_server = Topology(), fork_server
        self._shared, self._idle, self._teams, self._private = {}, [], [], []
        self._names = (f"group-{number}" for number in itertools.count())

    def daemon(self, *flags, nodes=None, **options):
        """Daemons that last until the end of the test: as many as its topology has, or `nodes`."""
        topology = Topology(nodes) if nodes else self.topology
        self._private.append(Cluster(topology, *flags, **options))
        return self._private[-1]

    def team(self, target, ranks=4, daemon=None, fresh=False, prefix=()):
        """`fresh` processes have run nothing before; so are those started under a `prefix`."""
        if daemon is None:
            if self.topology not in self._shared:
                self._shared[self.topology] = Cluster(self.topology)
            daemon = self._shared[self.topology]
        reuse = not fresh and not prefix
        workers = {
            rank: self._idle.pop(0) if reuse and self._idle else Worker(self._fork_server, prefix)
            for rank in range(ranks)
        }
        self._teams.append(Team(workers, target, daemon, next(self._names)))
        for worker in workers.values():
            worker.greet()
        return self._teams[-1]

    def replace(self, team, rank, socket=None):
        """Puts a new process in the place of one that was killed, and returns a team of that."""
        killed, team.workers[rank] = team.workers[rank], Worker(self._fork_server)
        killed.connection.close()
        assert killed.killed and not killed.finish(TIMEOUT)
        team.workers[rank].greet()
        team.sockets[rank] = socket or team.sockets[rank]
        return team.only(rank)

    def end_test(self):
        """Takes back the test's processes. If any is stuck or has failed, starts afresh."""
        teams = [
            team.without(*(rank for rank, worker in team.workers.items() if worker.killed))
            for team in self._teams
        ]
        workers = [worker for team in self._teams for worker in team.workers.values()]
        self._teams, self._idle = [], workers + self._idle
        if any((worker.calls or not worker.pid) and not worker.killed for worker in workers):
            problems = self._stop(self._idle, everything=True, timeout=GRACE)
            print(*problems, sep="\n")
            return
        try:
            for pending in [team.start(None) for team in teams]:
                pending.result()
            for cluster in self._shared.values():
                assert cluster.running() == cluster.daemons, f"expertd died:\n{cluster.log()}"
        except BaseException:
            print(*self._stop(self._idle, everything=True, timeout=GRACE), sep="\n")
            raise
        problems = self._stop([worker for worker in workers if worker.killed or worker.prefix])
        assert not problems, "\n".join(problems)

    def close(self):
        problems = self._stop(self._idle, everything=True)
        assert not problems, "\n".join(problems)

    def _stop(self, workers, everything=False, timeout=TIMEOUT):
        self._idle = [worker for worker in self._idle if worker not in workers]
        daemons, self._private = self._private, []
        if everything:
            daemons += self._shared.values()
            self._shared = {}
        for worker in workers:
            worker.signal(signal.SIGCONT)
            worker.connection.close()
        problems = []
        # The daemons go first, which releases any rank that still waits.
        for daemon in daemons:
            try:
                daemon.stop()
            except AssertionError as error:
                problems.append(str(error))
        deadline = time.monotonic() + timeout
        problems += [worker.finish(max(deadline - time.monotonic(), 0)) for worker in workers]
        return [problem for problem in problems if problem]
