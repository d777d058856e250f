#!/usr/bin/env python3
"""The low-latency pair through expertd.deep_ep, beside DeepEP's, and an eager call's host time.

A pair is a dispatch that quantises to FP8 and a combine with weights. Ranks are threads with one
stream each. A replay is a CUDA graph of 48 pairs over 8 input sets, and a time is the median over
the replays of the slowest rank's, in microseconds. DeepEP's figures hold for an H100 at the default
shape and mode. On the CPU a replay is a loop, and host times include the work.

In a model, other libraries' kernels run before each call, and none of them lets the next start
early. --between puts a tiny one of torch's there, and the time then includes both. And ranks
seldom come together: with --late, the first spins before each pair, and the others wait for it.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch  # noqa: E402

from baselines.arguments import positive  # noqa: E402
from baselines.threads import Threads, median_of_slowest  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

from expertd.deep_ep import Buffer  # noqa: E402

TOP_K, MAX_TOKENS, SETS, TOKENS = 8, 128, 8, (1, 16, 128)
DEEP_EP = {1: (22.7, 25.6, 44.9), 2: (23.5, 28.5, 74.0), 4: (30.1, 39.4, 137.4)}
EAGER_CALLS = 400


class Rank:
    """Is its own stand-in for an MPI communicator."""

    def __init__(self, rank: int, threads: Threads, flags: argparse.Namespace) -> None:
        self.rank, self.threads, self.flags = rank, threads, flags
        self.on_gpu = flags.device == "cuda"
        self.options = {"device": flags.device, "dtype": torch.bfloat16}
        hint = Buffer.get_low_latency_rdma_size_hint(
            MAX_TOKENS, flags.hidden, threads.ranks, flags.experts
        )
        self.buffer = Buffer(
            None, 0, hint, True, explicitly_destroy=True, comm=self, device=flags.device
        )
        # Expert e returns e % 19 + 1 everywhere, so a result shows where its rows came from.
        local = flags.experts // threads.ranks
        values = (torch.arange(rank * local, (rank + 1) * local) % 19 + 1).to(**self.options)
        rows = values[:, None, None].expand(local, threads.ranks * MAX_TOKENS, flags.hidden)
        self.expert_rows = [rows.contiguous() for _ in range(SETS)]
        self.has_filled_area = False
        self.other = torch.zeros(1, device=flags.device)
        self.recent: deque[Any] = deque(maxlen=SETS)  # So that the outputs rotate too.

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.threads.ranks

    def allgather(self, value: Any) -> list[Any]:
        return self.threads.allgather(self.rank, value)

    def draw(self, tokens: int) -> None:
        flags, random = self.flags, torch.Generator().manual_seed(self.rank)
        self.inputs = [
            (
                torch.randn(tokens, flags.hidden, generator=random).to(**self.options),
                torch.rand(tokens, flags.experts, generator=random).topk(TOP_K)[1].to(flags.device),
                torch.rand(tokens, TOP_K, generator=random).to(flags.device),
            )
            for _ in range(SETS)
        ]

    def run_another_kernel(self) -> None:
        if self.flags.between:
            self.other.add_(1)

    def fill_area(self, handle: Any, rows: torch.Tensor) -> torch.Tensor:
        """The experts' rows never change, so they are written once."""
        area = self.buffer.get_next_low_latency_combine_buffer(handle)
        if not self.has_filled_area:
            area.copy_(rows)
        self.has_filled_area = True
        return rows

    def pair(self, number: int, call: Callable[..., Any], hooked: bool = False) -> None:
        """`call(name, function, ...)` makes each call."""
        (x, ids, weights), y = self.inputs[number % SETS], self.expert_rows[number % SETS]
        buffer, how = self.buffer, {"return_recv_hook": hooked}
        kind = ", with a hook" * hooked
        arguments = x, ids, MAX_TOKENS, self.flags.experts
        if self.flags.late and self.rank == 0:
            torch.cuda._sleep(self.flags.late)
        self.run_another_kernel()
        sent = call("dispatch" + kind, buffer.low_latency_dispatch, *arguments, **how)
        if hooked:
            call("its hook", sent[4])
        if self.flags.mode == "zero_copy" and not hooked:
            y, how = self.fill_area(sent[2], y), {"zero_copy": True}
        self.run_another_kernel()
        back = call("combine" + kind, buffer.low_latency_combine, y, ids, weights, sent[2], **how)
        if hooked:
            call("its hook", back[2])
        self.recent.append((sent[0], back[0], ids, weights))

    def check(self, results: list[Any]) -> None:
        for _, combined, ids, weights in results:
            wanted = (weights.cpu() * (ids.cpu() % 19 + 1)).sum(1, keepdim=True)
            if not ((combined.cpu().float() - wanted).abs() <= wanted * 2**-7).all():
                raise SystemExit(f"rank {self.rank} got a wrong result")

    def pairs(self) -> list[Any]:
        for number in range(self.flags.pairs):
            self.pair(
                number, lambda _, function, *a, **k: function(*a, **k), self.flags.mode == "hook"
            )
        results = list(self.recent)
        self.recent.clear()
        return results

    def replay_us(self) -> list[float]:
        def in_step(_: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            self.threads.settle()
            return function(*arguments, **options)

        self.pair(0, in_step, hooked=True)
        if self.flags.mode == "zero_copy":  # Its area cannot be reserved in a capture.
            self.pair(0, in_step)
        self.recent.clear()
        self.threads.settle()
        times = []
        if not self.on_gpu:
            for _ in range(self.flags.replays):
                began = time.perf_counter()
                results = self.pairs()
                times.append((time.perf_counter() - began) * 1e6)
        else:
            times, results = self.threads.time_graph(self.pairs, self.flags.replays)
        self.threads.settle()
        self.check(results)
        self.threads.settle()
        return [each / self.flags.pairs for each in times]

    def host_us(self) -> dict[str, float]:
        times: dict[str, list[float]] = {}

        def timed(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments, **options)
            times.setdefault(name, []).append((time.perf_counter() - began) * 1e6)
            return result

        for hooked in (False, True):
            for number in range(EAGER_CALLS if self.on_gpu else self.flags.pairs):
                self.pair(number, timed, hooked)
                if number % 50 == 0:
                    self.threads.settle()  # A full queue of launches would make the host wait.
        self.check(list(self.recent))
        return {name: statistics.median(each) for name, each in times.items()}


def run_rank(number: int, threads: Threads, flags: argparse.Namespace) -> tuple[list[Any], Any]:
    rank, times, host = Rank(number, threads, flags), [], None
    for tokens in TOKENS:
        rank.draw(tokens)
        times.append(rank.replay_us())
    if threads.ranks == 1:  # More would wait for each other's turn at the interpreter.
        rank.draw(16)
        host = rank.host_us()
    threads.settle()
    rank.buffer.destroy()
    return times, host


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    report: dict[str, Any] = {"pairs": []}
    comparable = (flags.device, flags.hidden, flags.experts) == ("cuda", 7168, 256)
    comparable &= flags.mode == "plain" and not flags.between and not flags.late
    for ranks, theirs in DEEP_EP.items():
        threads = Threads(ranks, flags.device == "cuda")
        times, hosts = zip(*threads.run(run_rank, flags), strict=True)
        report.setdefault("host_us", hosts[0])
        for row, tokens in enumerate(TOKENS):
            figures = {"us": median_of_slowest(each[row] for each in times)}
            figures["deep_ep_us"] = theirs[row] if comparable else None
            report["pairs"].append({"ranks": ranks, "tokens": tokens, **figures})
    return report


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, default in [("hidden", 7168), ("experts", 256), ("pairs", 48), ("replays", 21)]:
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--mode", choices=("plain", "hook", "zero_copy"), default="plain")
    parser.add_argument("--between", action="store_true", help="another kernel before each call")
    parser.add_argument("--late", type=positive, metavar="CYCLES", help="of the GPU's clock")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args(arguments)
    if flags.experts < TOP_K or flags.experts % max(DEEP_EP):
        parser.error(f"--experts must be at least {TOP_K}, and a multiple of {max(DEEP_EP)}")
    if flags.late and flags.device != "cuda":
        parser.error("--late needs --device cuda")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    with Daemon() as daemon:
        os.environ["EXPERTD_SOCKET"] = daemon.socket
        report = measure(flags)
    if flags.json:
        print(json.dumps(report))
        return
    print("| Ranks | Tokens | DeepEP | expertd.deep_ep | Speed-up |\n|---|---|---|---|---|")
    for row in report["pairs"]:
        ours, theirs = row["us"], row["deep_ep_us"]
        ratio = f"{theirs / ours:.2f}" if theirs else ""
        print(f"| {row['ranks']} | {row['tokens']} | {theirs or ''} | {ours:.1f} | {ratio} |")
    print("\n| Eager call | Host time |\n|---|---|")
    for name, us in report["host_us"].items():
        print(f"| {name} | {us:.1f} |")


if __name__ == "__main__":
    main()
