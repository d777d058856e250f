#!/usr/bin/env python3
"""A request to one shard and its answer, beside a pair of a 2-rank group, in microseconds.

Both sides are processes, which share a GPU under MPS with lines off, and replay graphs there. On
the CPU calls are eager. Rows are BF16, in `by_token`, and the experts give them back unchanged.
"held" is the part of a request from the choice of its batch until the daemon hears the answer.
Other flags go to the daemon.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch  # noqa: E402

from baselines.arguments import numbers, positive  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402
from harness.daemon import Daemon  # noqa: E402
from harness.gpu import private_mps  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

import expertd  # noqa: E402

PROCESSES = get_context("fork")
EXPERTS, TOP_K, PAIRS = 256, 8, 24


def replayable(step: Callable[[], object], device: str) -> Callable[[], object]:
    """It runs `PAIRS` steps."""

    def steps() -> None:
        for _ in range(PAIRS):
            step()

    if device == "cpu":
        return steps
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        steps()
    return lambda: (graph.replay(), torch.cuda.synchronize())


def run_side(kind: str, side: int, flags: argparse.Namespace, shape: Any, shared: Any) -> None:
    """Side 0 puts its time in `shared`. A server goes on until that is cleared."""
    torch.set_num_threads(1)
    tokens, device = shape["max_tokens"], flags.device
    x = torch.randn(tokens, flags.hidden, device=device).bfloat16()
    ids, out = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)[1], torch.empty_like(x)
    if kind == "group":
        group = member = expertd.join("g", job="j", rank=side, ranks=2, **shape)

        def step() -> None:
            batch = group.dispatch(x, ids, layout="by_token", capacity=2 * tokens)
            group.combine(batch.rows, batch, out=out)

    elif side == 0:
        client = member = expertd.connect("p", model="m", shards=1, **shape)

        def step() -> None:
            client.run(x, ids, out=out)

    else:
        shape = {**shape, "max_tokens": max(tokens, TOP_K), "layout": "by_token", "kind": "torch"}
        server = member = expertd.serve("p", model="m", shard=0, shards=1, idle=0.01, **shape)

        def step() -> None:
            batch = server.take(capacity=server.capacity)
            server.answer(batch.rows, batch)

    with member:
        replay, times = replayable(step, device), []
        while shared.value if (kind, side) == ("pool", 1) else len(times) <= flags.replays:
            began = time.perf_counter()
            replay()
            times.append(time.perf_counter() - began)
        member.wait()
    if side == 0:
        ranks = sum((ids * 2 // EXPERTS == rank).any(1, keepdim=True) for rank in range(2))
        assert torch.equal(out, x * ranks if kind == "group" else x), "a wrong sum"
        shared.value = statistics.median(times[1:]) / PAIRS * 1e6


def held_us(daemon: Daemon) -> float:
    events = json.loads(daemon.ctl("trace").stdout)["traceEvents"]
    return float(statistics.median(e["dur"] for e in events if "requests" in e.get("args", ())))


def measure(kind: str, tokens: int, daemon: Daemon, flags: argparse.Namespace) -> dict[str, float]:
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": flags.hidden, "max_tokens": tokens}
    shape |= {"device": flags.device, "socket": daemon.socket, "sms": flags.sms}
    shared = PROCESSES.RawValue("d", -1)
    sides = [
        PROCESSES.Process(target=run_side, args=(kind, side, flags, shape, shared), daemon=True)
        for side in range(2)
    ]
    for process in sides:
        process.start()
    sides[0].join(120)
    assert sides[0].exitcode == 0, f"a process of the {kind} has failed"
    times = {kind: shared.value} | ({"held": held_us(daemon)} if kind == "pool" else {})
    shared.value = 0
    sides[1].join(120)
    assert sides[1].exitcode == 0, f"a process of the {kind} has failed"
    return {name: round(us, 1) for name, us in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=numbers, default=[1, 16, 128], help="default: 1,16,128")
    parser.add_argument("--hidden", type=positive, default=7168, help="default: 7168")
    parser.add_argument("--replays", type=positive, default=21, help="default: 21")
    parser.add_argument("--sms", type=positive, default=60, help="of each side (default: 60)")
    flags, others = parser.parse_known_args()
    mps = private_mps() if flags.device == "cuda" else contextlib.nullcontext()
    with mps, Daemon("--line-bytes", "0", *others) as daemon:
        figures = {
            tokens: measure("pool", tokens, daemon, flags) | measure("group", tokens, daemon, flags)
            for tokens in flags.tokens
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
