#!/usr/bin/env python3
"""The host's time in an eager Group.dispatch() and Group.combine(), in median microseconds.

One rank runs on a private daemon, and its token count changes with every call. A time in halves is
the call with wait=False plus its wait(). "read" is the first reading of the small outputs that an
expert kernel needs, and "drop" is letting the results go. On a GPU the calls only queue their work,
on a stream that is drained every few pairs. On the CPU their times include the work.
"""

import argparse
import contextlib
import itertools
import os
import pkgutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter_ns as now
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch  # noqa: E402

from baselines.arguments import numbers, positive  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

import expertd  # noqa: E402

TOP_K, MAX_TOKENS, WARM_UP, DRAIN_EVERY = 8, 128, 12, 8
FORMATS = ("plain", "fp8", "prequantised")
READS = {
    "by_expert": ("counts", "offsets"),
    "by_expert_padded": ("counts",),
    "by_token": ("ids", "weights"),
}
# None of these calls another. The library's are the whole call, or else its two halves.
PIECES = {
    "checks": ("_dispatch:Dispatch.__init__", "_combine:Combine.__init__"),
    "tidy": ("_group:Group._tidy",),  # The handles' releases.
    "capturing": ("_device:Device.capturing",),
    "stream": ("_member:Member.stream",),
    "allocate": ("_plan:Plan.allocate", "_combine:Combine._output"),
    "batch": ("_dispatch:Dispatch._adopt", "_batch:Batch.__init__"),
    "library": tuple(
        f"_packed:unchecked.xpd_{call}{half}"
        for call in ("dispatch", "combine")
        for half in ("", "_publish", "_collect")
    ),
}

Times = dict[str, float]


class Call(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    options: dict[str, Any]
    out: torch.Tensor


class Bench:
    def __init__(self, group: expertd.Group, flags: argparse.Namespace) -> None:
        self.group, self.flags = group, flags
        shape = (flags.experts * MAX_TOKENS, flags.hidden)
        if group.executor == "daemon":
            self.expert_rows = group.empty(shape, torch.bfloat16)
        else:
            self.expert_rows = torch.zeros(shape, dtype=torch.bfloat16, device=group.device)
        self.spent: dict[str, int] = defaultdict(int)  # By piece, while those are timed.

    def call(self, tokens: int, layout: str, format: str, exact: bool = False) -> Call:
        device, hidden = self.group.device, self.flags.hidden
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
        weights, ids = torch.rand(tokens, self.flags.experts, device=device).topk(TOP_K)
        rows = {"by_expert": tokens * TOP_K, "by_expert_padded": MAX_TOKENS, "by_token": tokens}
        options: dict[str, Any] = {"layout": layout, "capacity": None if exact else rows[layout]}
        out = torch.empty_like(x)
        if format == "fp8":
            options |= {"quantise": "fp8", "scale_order": "column_major"}
        elif format == "prequantised":
            x = x.to(torch.float8_e4m3fn)
            options["scales"] = torch.ones(tokens, -(-hidden // 128), device=device)
        return Call(x, ids, weights, options, out)

    def pair(self, call: Call, halves: bool, into: bool) -> dict[str, int]:
        group, (x, ids, weights, options, out) = self.group, call
        out, reads = out if into else None, READS[options["layout"]]
        start = now()
        if halves:
            batch = group.dispatch(x, ids, weights, wait=False, **options).wait()
        else:
            batch = group.dispatch(x, ids, weights, **options)
        dispatched = now()
        for name in reads:
            getattr(batch, name)
        read = now()
        times = {"dispatch": dispatched - start, "read": read - dispatched}
        times |= self.pieces_of("dispatch")
        y = self.expert_rows[: batch.rows.shape[:-1].numel()].view(batch.rows.shape)
        start = now()
        if halves:
            result = group.combine(y, batch, out=out, wait=False).wait()
        else:
            result = group.combine(y, batch, out=out)
        combined = now()
        del batch, result
        times |= {"drop": now() - combined, "combine": combined - start}
        return times | self.pieces_of("combine")

    def pieces_of(self, operation: str) -> dict[str, int]:
        times = {f"{operation} {piece}": spent for piece, spent in self.spent.items()}
        self.spent.clear()
        return times

    def measure(self, calls: list[Call], halves: bool = False, into: bool = False) -> Times:
        pairs = []
        for index, call in zip(range(WARM_UP + self.flags.pairs), itertools.cycle(calls)):
            if index % DRAIN_EVERY == 0:
                self.group.wait()
            pairs.append(self.pair(call, halves, into))
        self.group.wait()
        del pairs[:WARM_UP]
        return {key: statistics.median(p.get(key, 0) for p in pairs) / 1000 for key in pairs[-1]}

    def timed(self, piece: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = now()
            result = function(*arguments)
            end = now()
            self.spent[piece] += end - start
            return result

        return run

    @contextlib.contextmanager
    def timing_pieces(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for piece, paths in PIECES.items():
                for path in paths:
                    holder, _, name = path.rpartition(".")
                    owner = pkgutil.resolve_name(f"expertd.{holder}")
                    timed = self.timed(piece, getattr(owner, name))
                    patches.enter_context(mock.patch.object(owner, name, timed))
            yield


def show(labels: tuple[str, ...], cells: list[Any]) -> None:
    texts = (f"{cell:>10.1f}" if isinstance(cell, float) else f"{cell:>10}" for cell in cells)
    print(f"{labels[0]:<17}{labels[1]:<19}" + "".join(texts), flush=True)


def report(bench: Bench) -> None:
    show(("", ""), ["whole", "", "", "halves", ""])
    show(("layout", "format"), [*"dispatch combine out= dispatch combine read drop".split()])
    formats = [(format, False) for format in FORMATS]
    if bench.group.device == "cpu":  # On a GPU this would time a wait for the kernel.
        formats.append(("plain", True))
    for layout, (format, exact) in itertools.product(READS, formats):
        calls = [bench.call(tokens, layout, format, exact) for tokens in bench.flags.tokens]
        whole, into = bench.measure(calls), bench.measure(calls, into=True)
        halves = bench.measure(calls, halves=True)
        cells = [whole["dispatch"], whole["combine"], into["combine"]]
        cells += [halves["dispatch"], halves["combine"], whole["read"], whole["drop"]]
        show((layout, format + ", no capacity" * exact), cells)


def profile(bench: Bench) -> None:
    print("\nBy piece, with FP8. The rest is what the pieces leave of a run without their timers.")
    show(("layout", "call"), [*PIECES, "rest"])
    for layout, halves in itertools.product(READS, (False, True)):
        calls = [bench.call(tokens, layout, "fp8") for tokens in bench.flags.tokens]
        totals = bench.measure(calls, halves)
        with bench.timing_pieces():
            times = bench.measure(calls, halves)
        for operation in ("dispatch", "combine"):
            cells = [times.get(f"{operation} {piece}", 0.0) for piece in PIECES]
            label = operation + ", halves" * halves
            show((layout, label), [*cells, totals[operation] - sum(cells)])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=numbers, help="taken in turn; default: 1,4,16 or 1,2,4")
    parser.add_argument("--hidden", type=positive, default=7168)
    parser.add_argument("--experts", type=positive, default=256)
    parser.add_argument("--pairs", type=positive, help="for each median; default: 600 or 60")
    parser.add_argument("--profile", action="store_true", help="also time each piece of a call")
    flags = parser.parse_args()
    on_gpu = flags.device == "cuda"
    flags.tokens = flags.tokens or ([1, 4, 16] if on_gpu else [1, 2, 4])
    flags.pairs = flags.pairs or (600 if on_gpu else 60)
    if max(flags.tokens) > MAX_TOKENS or flags.experts < TOP_K:
        parser.error(f"there can be at most {MAX_TOKENS} tokens, and at least {TOP_K} experts")
    return flags


def main() -> None:
    flags = parse()
    on_gpu = flags.device == "cuda"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(expertd.local_daemon())
        shape = dict(experts=flags.experts, top_k=TOP_K, hidden=flags.hidden, max_tokens=MAX_TOKENS)
        where = dict(device=flags.device, executor="inline" if on_gpu else "daemon")
        group = stack.enter_context(
            expertd.join("host-time", rank=0, ranks=1, socket=daemon.socket, **shape, **where)
        )
        # As in a serving engine.
        stack.enter_context(torch.inference_mode())
        if on_gpu:
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        name = torch.cuda.get_device_name() if on_gpu else "CPU"
        print(
            f"{name}, torch {torch.__version__}, {group.executor} executor, {flags.tokens} tokens"
        )
        bench = Bench(group, flags)
        report(bench)
        if flags.profile:
            profile(bench)


if __name__ == "__main__":
    try:
        main()
    except expertd.Error as error:
        sys.exit(f"host_time.py: {error}")
