"""Clients and servers of a pool whose answers can be checked bit for bit.

Inputs are small integers, and each expert multiplies by another, so every sum is exact.
"""

import contextlib
import os
import signal
import threading
import time

import numpy as np

import expertd
from harness import signals
from harness.forked import CONTEXT, SERVER
from harness.pool import TIMEOUT, until

SHAPE = {"model": "m@1", "shards": 2, "experts": 8, "top_k": 3, "hidden": 40, "dtype": "float32"}
POISON = 666  # A server in a process of its own dies of a row that begins with this.


def factor(expert, tag):
    return 1 + expert + tag % 5


def make(seed, tokens, shape=SHAPE):
    """Choices may be empty, or name an expert twice."""
    rng = np.random.default_rng(seed)
    choices = tokens, shape["top_k"]
    x = rng.integers(-8, 9, (tokens, shape["hidden"])).astype(np.float32)
    return x, rng.integers(-1, shape["experts"], choices), rng.integers(1, 4, choices).astype("f")


def only_for(expert, tokens=1, value=1):
    x, ids, weights = make(value, tokens)
    x[:, 0], ids[:] = value, -1
    ids[:, 0] = expert
    return x, ids, weights


def expected(x, ids, weights, tag=0):
    return x * np.where(ids < 0, 0, weights * factor(ids, tag)).sum(1, keepdims=True, dtype="f")


def check(client, seed=0, tokens=5, tag=0):
    call = make(seed, tokens, vars(client))
    np.testing.assert_array_equal(client.run(*call, tag=tag), expected(*call, tag))


def multiply(server, batch):
    ids = np.repeat(server.local_experts, batch.counts)
    return batch.rows * factor(ids, batch.tag)[:, None].astype("f")


def connect(daemon, name="p", **options):
    options = {"max_tokens": 16, **SHAPE, **options}
    return expertd.connect(name, socket=getattr(daemon, "socket", daemon), **options)


def serve(daemon, shard, name="p", **options):
    options = {"max_tokens": 16, "idle": 0.02, **SHAPE, **options}
    return expertd.serve(name, shard=shard, socket=getattr(daemon, "socket", daemon), **options)


def next_batch(server):
    deadline = time.monotonic() + TIMEOUT
    while not (batch := server.take()).tokens:
        assert time.monotonic() < deadline, "no request came"
    return batch


def answer_next(server):
    batch = next_batch(server)
    server.answer(multiply(server, batch), batch)
    return batch


@contextlib.contextmanager
def serving(daemon, shard, compute=multiply, **options):
    """A server on a thread. Its `sizes` has each batch's tokens."""
    errors = []

    def loop():
        try:
            for batch in server:
                server.sizes.append(batch.tokens)
                server.answer(compute(server, batch), batch)
        except Exception as error:
            errors.append(error)
            server.close()

    with serve(daemon, shard, **options) as server:
        server.sizes = []
        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join(TIMEOUT)
    assert not errors and not thread.is_alive(), errors


def serve_in_process(socket, shard, batches, delay=0, **options):
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    with serve(socket, shard, **options) as server:
        for batch in server:
            batches.value += 1
            if (batch.rows[:, 0] == POISON).any():
                os.kill(os.getpid(), signal.SIGKILL)
            if delay:
                time.sleep(delay)
            server.answer(multiply(server, batch), batch)


def run_for_ever(socket, calls, **options):
    """Checked calls of every size, whole and in halves."""
    with connect(socket, **options) as client:
        while True:
            seed = os.getpid() * 1000 + calls.value
            check(client, seed, seed % 40, seed % 3)
            both = [make(seed + i, 1 + seed % 16) for i in range(2)]
            for call, pending in [(call, client.run(*call, wait=False)) for call in both]:
                np.testing.assert_array_equal(pending.wait(), expected(*call))
            calls.value += 1


class Process:
    """Runs `function(*arguments, count)`, where `count` is a shared number."""

    def __init__(self, function, *arguments, forks=SERVER, **options):
        self._count = CONTEXT.RawValue("q")
        arguments = *arguments, self._count
        self._process = CONTEXT.Process(
            target=function, args=arguments, kwargs=options, daemon=True
        )
        forks.start(self._process)
        self.pid = self._process.pid

    @property
    def count(self):
        return self._count.value

    @property
    def status(self):
        return self._process.exitcode

    def signal(self, number):
        signals.send(self.pid, number)

    def wait(self):
        self._process.join(TIMEOUT)
        return self.status

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def server_process(daemon, shard, **options):
    """Returns once its daemon has it."""
    process = Process(serve_in_process, daemon.socket, shard, **options)
    until(lambda: f"(pid {process.pid}) serves" in daemon.log(), "the server has joined")
    return process


def shards(daemon, name="p"):
    return next((pool["shards"] for pool in daemon.status()["pools"] if pool["name"] == name), [])


def servers(daemon, name="p"):
    return [server for shard in shards(daemon, name) for server in shard["servers"]]


def until_serving(daemon, count):
    def states():
        return [server["state"] for server in servers(daemon)]

    until(lambda: states() == ["serving"] * count, lambda: f"{count} serve, of {states()}")


def until_queued(daemon, requests):
    until(lambda: sum(s["queued_requests"] for s in servers(daemon)) == requests, "they are queued")
