"""The C calls of a pool, with clients and servers on each device and executor."""

import os
from ctypes import byref, c_uint64, c_void_p

import numpy as np
import pytest

from expertd import _native
from expertd._native import check, lib
from harness.experts import SHAPE, expected, factor, make, only_for, until_serving
from harness.gpu import SHARING
from harness.pool import until
from harness.rank import DEVICES, EXECUTORS, fails
from harness.targets import CPU, GPU, LONG, TARGETS

HIDDEN, TOP_K, MOST, LOCAL = SHAPE["hidden"], SHAPE["top_k"], 16, 4


def enter(me, join, **fields):
    """Gives the pointer."""
    sizes = {name: SHAPE[name] for name in ("shards", "experts", "top_k", "hidden")}
    config = _native.PoolConfig(
        name=b"p", model=b"m", socket=me.socket.encode(), dtype=_native.FP32, **sizes, **fields
    )
    config.max_tokens, config.sms = MOST, 2
    config.device, config.executor = DEVICES.index(me.device_name), EXECUTORS.index(me.executor)
    pointer, _ = c_void_p(), me.device
    check(join(config, byref(pointer)))
    me.closing.append(lambda: lib.xpd_leave(pointer))
    return pointer


def read(me, address, dtype, *shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return me.device.read([(address, size)])[0].view(dtype).reshape(shape)


class Server:
    def __init__(self, me, shard):
        self.me, self.shard = me, shard
        self.pointer = enter(me, lib.xpd_serve, shard=shard, idle_ms=30)
        self.rows, self.counts, self.taken = map(
            me.device.allocate, (MOST * TOP_K * HIDDEN * 4, 16, 16)
        )
        self.out = _native.DispatchOut(capacity=MOST * TOP_K, rows=self.rows, counts=self.counts)

    def take(self):
        check(lib.xpd_take(self.pointer, self.out, self.taken, self.me.device.stream))

    def answer(self):
        check(lib.xpd_answer(self.pointer, self.rows, self.me.device.stream))

    def multiply(self):
        """On the host. Returns the batch's tokens."""
        me = self.me
        check(lib.xpd_wait(self.pointer, me.device.stream))
        tag, tokens = read(me, self.taken, np.int32, 2)
        ids = np.repeat(
            self.shard * LOCAL + np.arange(LOCAL), read(me, self.counts, np.int32, LOCAL)
        )
        if tokens:
            rows = read(me, self.rows, np.float32, len(ids), HIDDEN)
            me.device.write(self.rows, rows * factor(ids, tag)[:, None].astype("f"))
        return tokens


def serve_until(me, shard, flag):
    server = Server(me, shard)
    while not os.path.exists(flag):
        server.take()
        if server.multiply():
            server.answer()


def echo_until(me, shard, flag):
    """Experts that change nothing need no kernel, so a graph can hold the whole loop."""
    server = Server(me, shard)
    with me.device.capture() as replay:
        server.take(), server.answer()
    while not os.path.exists(flag):
        replay()
        check(lib.xpd_wait(server.pointer, me.device.stream))


class Call:
    def __init__(self, me, tokens, tag=0):
        self.me, self.tokens = me, tokens
        widths = HIDDEN * 4, TOP_K * 8, TOP_K * 4, HIDDEN * 4
        *self.inputs, self.sums = (me.device.allocate(width * tokens + 16) for width in widths)
        rows, ids, weights = self.inputs
        self.sent = _native.DispatchIn(
            tokens=tokens, rows=rows, ids=ids, weights=weights, id_type=_native.INT64, tag=tag
        )
        self.out, self.operation = _native.CombineOut(rows=self.sums), c_uint64()

    def load(self, arrays):
        self.arrays = arrays
        for address, array in zip(self.inputs, arrays, strict=True):
            self.me.device.write(address, array)
        return self

    def run(self):
        check(lib.xpd_run(self.me.client, self.sent, self.out, self.me.device.stream))
        return self

    def publish(self):
        check(lib.xpd_run_publish(self.me.client, self.sent, self.me.device.stream, self.operation))
        return self

    def collect(self):
        check(lib.xpd_run_collect(self.me.client, self.operation, self.out, self.me.device.stream))
        return self

    def result(self):
        check(lib.xpd_wait(self.me.client, self.me.device.stream))
        return read(self.me, self.sums, np.float32, self.tokens, HIDDEN)

    def verify(self):
        np.testing.assert_array_equal(self.result(), expected(*self.arrays, self.sent.tag))


def connect(me):
    me.client = enter(me, lib.xpd_connect, patience_ms=100_000)


def every_kind_of_call(me):
    connect(me)
    for seed, tokens in enumerate((1, 16, 40, 3)):
        Call(me, tokens, tag=seed).load(make(seed, tokens)).run().verify()
    first, second = (Call(me, 7, tag=seed).load(make(seed, 7)).publish() for seed in (5, 6))
    second.collect().verify(), first.collect().verify()
    Call(me, 50).load(make(7, 50)).publish().collect().verify()


def check_every_kind_of_call(client, servers, folder):
    flag = folder / "stop"
    serving = servers.start(lambda me: serve_until(me, me.rank, flag))
    try:
        client.run(every_kind_of_call)
    finally:
        flag.touch()
        serving.result()


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("servers_on", TARGETS)
@pytest.mark.parametrize("client_on", TARGETS)
def test_any_device_serves_any_other(pool, folder, client_on, servers_on, nodes):
    cluster = pool.daemon(nodes=nodes)
    servers = pool.team(servers_on, 2, cluster).place(-1, 0)
    check_every_kind_of_call(pool.team(client_on, 1, cluster), servers, folder)


@pytest.mark.parametrize("target", GPU)
def test_rows_can_take_the_host_path(pool, folder, target):
    cluster = pool.daemon("--gpu-path", "host", nodes=2)
    servers = pool.team(target, 2, cluster).place(-1, 0)
    check_every_kind_of_call(pool.team(target, 1, cluster), servers, folder)


@pytest.mark.gpu
@pytest.mark.skipif(SHARING != "emulated", reason="it needs a second GPU")
def test_rows_cross_between_gpus_that_cannot_map_each_other(pool, folder, monkeypatch):
    two = "gpus=2 apart=01,10"
    monkeypatch.setenv("MOCK_CUDA", two)
    cluster, second = pool.daemon(nodes=1), ("env", f"MOCK_CUDA={two}", "CUDA_VISIBLE_DEVICES=1")
    servers = pool.team("cuda-inline", 2, cluster, prefix=second)
    check_every_kind_of_call(pool.team("cuda-inline", 1, cluster), servers, folder)


def capture_calls(me):
    connect(me)
    me.calls = [Call(me, tokens, tag=tokens) for tokens in (5, 20)]
    with me.device.capture() as me.replay:
        me.calls[0].publish().collect(), me.calls[1].run()


def replay_until(me, flag):
    for seed in range(1 << 30):
        for call in me.calls:
            call.load(make(seed, call.tokens))
        me.replay()
        for call in me.calls:
            x, ids, weights = call.arrays
            wanted = x * (weights * (ids >= 0)).sum(1, keepdims=True, dtype="f")
            np.testing.assert_array_equal(call.result(), wanted)
        flag.with_name("rounds").write_text("." * (seed + 1))
        if flag.exists():
            return


@pytest.mark.timeout(1800 if LONG else 300)
@pytest.mark.without_mps
@pytest.mark.parametrize("target", GPU)
def test_graphs_replay_while_servers_are_killed_and_replaced(pool, folder, target):
    cluster, done, stop = pool.daemon(nodes=1), folder / "done", folder / "stop"
    servers = pool.team(target, 3, cluster)
    servers.start(lambda me: echo_until(me, me.rank // 2, stop))
    client, rounds = pool.team(target, 1, cluster), folder / "rounds"
    rounds.touch()
    client.run(capture_calls)
    replaying = client.start(lambda me: replay_until(me, done))
    for kill in range(100 if LONG else 3):
        until_serving(cluster[0], 3)
        wanted = rounds.stat().st_size + 2
        until(lambda n=wanted: rounds.stat().st_size >= n or replaying.done(), "the graph replays")
        servers.workers[kill % 3].kill()
        until_serving(cluster[0], 2)
        pool.replace(servers, kill % 3).start(lambda me: echo_until(me, me.rank // 2, stop))
    done.touch()
    replaying.result()
    stop.touch()
    servers.pending().result()


@pytest.mark.parametrize("target", TARGETS)
def test_a_request_that_crashes_two_servers_is_reported_once(pool, folder, target):
    cluster, flag = pool.daemon(nodes=1), folder / "stop"
    client, servers = pool.team(target, 1, cluster), pool.team(CPU[0], 1, cluster)

    def send(me):
        connect(me)
        me.call = Call(me, 2).load(only_for(0, 2)).publish()

    def take_and_leave(me):
        server = Server(me, 0)
        while not (server.take() or server.multiply()):
            pass
        me.closing.pop()()

    def hear(me):
        with fails("unanswered", "shard 0"):
            me.call.collect().result()
        assert np.isnan(me.call.result()).all()
        Call(me, 2).load(only_for(1, 2)).run().verify()

    client.run(send)
    for _ in range(2):
        servers.run(take_and_leave)
    serving = servers.start(lambda me: serve_until(me, 0, flag))
    try:
        client.run(hear)
    finally:
        flag.touch()
        serving.result()


def test_a_call_of_the_wrong_kind_is_refused(pool):
    def refusals(me):
        server, operation = Server(me, 0), c_uint64()
        connect(me)
        with fails("invalid", "no batch"):
            server.answer()
        with fails("invalid", "a pool's server"):
            check(lib.xpd_take(me.client, server.out, None, None))
        with fails("invalid", "a pool's client"):
            check(lib.xpd_run(server.pointer, _native.DispatchIn(), _native.CombineOut(), None))
        server.out.capacity -= 1
        with fails("invalid", "capacity is 47", 48):
            server.take()
        check(lib.xpd_take_publish(server.pointer, None, operation))
        with fails("busy"):
            check(lib.xpd_take_publish(server.pointer, None, c_uint64()))
        call = Call(me, 1).load(only_for(0))
        call.sent.format = _native.FORMAT_FP8
        with fails("invalid", "format"):
            call.run()
        call.sent.format, call.out.rows = 0, None
        with fails("invalid", "NULL"):
            call.run()

    pool.team(CPU[0], 1, pool.daemon(nodes=1)).run(refusals)
