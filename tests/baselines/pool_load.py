#!/usr/bin/env python3
"""What a pool's clients see when a server dies, when one of them is slow, and when they are many.

Clients and servers are Python processes on the CPU, with one thread each. Every answer is checked.
Each figure is the median over the rounds, unless it is named as the worst.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import get_context
from pathlib import Path
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np  # noqa: E402

from baselines.arguments import numbers, positive  # noqa: E402
from harness import signals  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402
from harness.daemon import Daemon, cpu_seconds, memory_kib  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

import expertd  # noqa: E402
from harness.pool import until  # noqa: E402

PROCESSES = get_context("fork")
EXPERTS, TOP_K, HIDDEN, TOKENS, SHARDS, CLIENTS = 32, 8, 1024, 4, 2, 4
SHAPE: dict[str, Any] = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "dtype": "float32"}
STEP_SECONDS = 0.005  # Stands for a client's own work on its GPU.
CALLS, SECONDS, LONGEST = range(3)
Figures = dict[str, float]


def run_experts(local: Sequence[int], batch: Any, matrices: Any = None) -> Any:
    """Expert e multiplies by e + 1. Given matrices, it does so at the cost of a real one."""
    y = np.empty_like(batch.rows)
    for number, (expert, first, count) in enumerate(
        zip(local, batch.offsets.tolist(), batch.counts.tolist(), strict=False)
    ):
        own = slice(first, first + count)
        y[own] = batch.rows[own] @ matrices[number] if matrices else batch.rows[own] * (expert + 1)
    return y


def serve(tally: Any, socket: str, shard: int, multiplies: bool) -> None:
    options = {"model": "m", "shards": SHARDS, "max_tokens": 512, "socket": socket}
    with expertd.serve("p", shard=shard, **options, **SHAPE) as server:
        local = server.local_experts
        matrices = multiplies and [np.eye(HIDDEN, dtype="f") * (expert + 1) for expert in local]
        for batch in server:
            server.answer(run_experts(local, batch, matrices), batch)
            tally[CALLS] += 1


def repeat(tally: Any, layer: Callable[..., Any], pause: float) -> None:
    rng = np.random.default_rng(os.getpid())
    x, weights = rng.integers(-8, 9, (TOKENS, HIDDEN)).astype("f"), np.ones((TOKENS, TOP_K), "f")
    time.sleep(pause * rng.random())
    while True:
        ids = rng.random((TOKENS, EXPERTS)).argsort()[:, :TOP_K]
        began = time.perf_counter()
        out = layer(x, ids, weights)
        took = time.perf_counter() - began
        assert (out == x * (ids + 1).sum(1, keepdims=True)).all(), "a wrong answer"
        tally[:] = tally[CALLS] + 1, tally[SECONDS] + took, max(tally[LONGEST], took)
        time.sleep(pause)


def client(tally: Any, socket: str, pause: float) -> None:
    with expertd.connect("p", model="m", max_tokens=TOKENS, socket=socket, **SHAPE) as pool:
        repeat(tally, pool.run, pause)


def rank(tally: Any, socket: str, pause: float, number: int) -> None:
    def layer(*call: Any) -> Any:
        batch = group.dispatch(*call)
        return group.combine(run_experts(group.local_experts, batch), batch)

    options = {"job": "j", "ranks": CLIENTS, "max_tokens": TOKENS, "socket": socket}
    with expertd.join("g", rank=number, **options, **SHAPE) as group:
        repeat(tally, layer, pause)


class Worker:
    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self.tally = PROCESSES.RawArray("d", 3)
        self.process = PROCESSES.Process(target=function, args=(self.tally, *arguments))
        self.process.start()

    def stop(self) -> None:
        if self.process.is_alive():
            signals.send(self.process.pid, signal.SIGSTOP)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


@contextlib.contextmanager
def stage() -> Iterator[tuple[Daemon, Callable[..., Worker]]]:
    def start(function: Callable[..., None], *arguments: Any) -> Worker:
        worker = Worker(function, daemon.socket, *arguments)
        kills.callback(worker.kill)
        stops.callback(worker.stop)  # All stop first, so that no rank sees another die.
        return worker

    with Daemon() as daemon, contextlib.ExitStack() as kills, contextlib.ExitStack() as stops:
        yield daemon, start


def until_working(workers: Sequence[Worker]) -> None:
    until(lambda: all(worker.tally[CALLS] > 2 for worker in workers), "all are at work", 120)


def watch(workers: Sequence[Worker], seconds: float) -> tuple[float, float]:
    """Their calls a second, and the mean seconds of one."""
    before, began = np.sum([worker.tally for worker in workers], 0), time.perf_counter()
    time.sleep(seconds)
    grown = np.sum([worker.tally for worker in workers], 0) - before
    assert all(worker.process.is_alive() for worker in workers), "one has failed"
    return grown[CALLS] / (time.perf_counter() - began), grown[SECONDS] / max(grown[CALLS], 1)


def kill(flags: argparse.Namespace) -> Figures:
    """The longest request of a client that never pauses, while one of two servers is killed."""
    with stage() as (_, start):
        servers, busy = [start(serve, shard, False) for shard in (0, 0, 1)], start(client, 0)
        until_working([*servers, busy])
        figures = {}
        for name, act in ("without_a_kill_ms", lambda: None), ("with_one_ms", servers[0].kill):
            busy.tally[LONGEST] = 0
            act()
            watch([busy], 0.2)
            figures[name] = 1000 * busy.tally[LONGEST]
        return figures


def rate_beside(kind: str, fourth: str, seconds: float) -> float:
    pauses = [STEP_SECONDS] * (CLIENTS - 1) + [STEP_SECONDS * (10 if fourth == "slow" else 1)]
    with stage() as (_, start):
        if kind == "pool":
            workers = [start(client, pause) for pause in pauses]
            until_working([start(serve, shard, False) for shard in range(SHARDS)])
        else:
            workers = [start(rank, pause, number) for number, pause in enumerate(pauses)]
        until_working(workers)
        if fourth == "stopped":
            workers[-1].stop()
        return watch(workers[:-1], seconds)[0]


def isolation(flags: argparse.Namespace) -> Figures:
    """The rate of three clients or ranks beside a fourth, as a share of that beside a sound one."""
    figures = {}
    for kind in "pool", "group":
        figures[f"{kind}_calls_a_second"] = sound = rate_beside(kind, "sound", flags.seconds)
        for fourth in "stopped", "slow":
            figures[f"{kind}_{fourth}"] = rate_beside(kind, fourth, flags.seconds) / sound
    return figures


def batching(flags: argparse.Namespace) -> Figures:
    """Tokens a second of one client and of four, on the same servers of 4 MiB experts."""
    with stage() as (_, start):
        servers, clients, rates = [start(serve, shard, True) for shard in range(SHARDS)], [], []
        for count in 1, CLIENTS:
            clients += [start(client, 0) for _ in range(count - len(clients))]
            until_working(servers + clients)
            rates.append(TOKENS * watch(clients, flags.seconds)[0])
        return {"one": rates[0], "four": rates[1], "ratio": rates[1] / rates[0]}


def resident_mib(pid: int | None) -> float:
    return memory_kib(pid)["VmHWM"] / 1024


def growth(flags: argparse.Namespace) -> Figures:
    """A request's times and the peak memory, for clients that pause for 0.1 s and for none."""
    figures = {}
    for pace, pause in ("paced", 0.1), ("busy", 0):
        for count in flags.clients:
            with stage() as (daemon, start):
                servers = [start(serve, shard, False) for shard in range(SHARDS)]
                clients = [start(client, pause) for _ in range(count)]
                until_working(servers + clients)
                pids = {"daemon": [daemon.pid]}
                pids["servers"], pids["clients"] = (
                    [each.process.pid for each in kind] for kind in (servers, clients)
                )
                before = {kind: sum(map(cpu_seconds, pids[kind])) for kind in pids}
                rate, took = watch(clients, flags.seconds)
                for kind, used in before.items():
                    busy = (sum(map(cpu_seconds, pids[kind])) - used) / flags.seconds
                    figures[f"{pace}_{count}_{kind}_cpu_us"] = 1e6 * busy / rate
                figures |= {
                    f"{pace}_{count}_calls_a_second": rate,
                    f"{pace}_{count}_request_ms": 1000 * took,
                    f"{pace}_{count}_server_mib": resident_mib(servers[0].process.pid),
                    f"{pace}_{count}_daemon_mib": resident_mib(daemon.pid),
                }
    return figures


def main() -> None:
    trials = {trial.__name__: trial for trial in (kill, isolation, batching, growth)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--seconds", type=float, default=2, help="for a rate; default: 2")
    parser.add_argument("--clients", type=numbers, default=[10, 100], help="default: 10,100")
    flags = parser.parse_args()
    rounds = [trials[flags.trial](flags) for _ in range(flags.rounds)]
    figures = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    if flags.trial == "kill":
        figures |= {f"worst_{name}": max(each[name] for each in rounds) for name in rounds[0]}
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
