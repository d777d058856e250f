#!/usr/bin/env python3
"""A forward pass of expertd.torch.MoE on one rank, against its two grouped GEMMs alone."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[2] / p) for p in ("tests", "client/python")]

import torch  # noqa: E402

from baselines.arguments import positive  # noqa: E402
from harness.build import LIB  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))

import expertd  # noqa: E402
from expertd.torch import MoE  # noqa: E402
from expertd.torch._grouped import grouped_mm  # noqa: E402

SHAPE = {"experts": 32, "top_k": 8, "hidden": 7168, "intermediate": 2048}


def median_us(work: Callable[[], object], device: str, calls: int) -> float:
    def batch() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls * 1e6

    return statistics.median([batch() for _ in range(6)][1:])


@torch.no_grad()
def compare(layer: MoE, tokens: int, args: argparse.Namespace) -> dict[str, float]:
    x = torch.randn(tokens, args.hidden, device=args.device, dtype=torch.bfloat16)
    ids = layer._route(x)[1].flatten()
    ends = ids.bincount(minlength=args.experts).cumsum(0, dtype=torch.int32)
    rows, inner = x.repeat(args.top_k, 1), x.new_empty(len(ids), args.intermediate).normal_()

    def gemms() -> None:
        grouped_mm(rows, layer.gate_up, ends)
        grouped_mm(inner, layer.down, ends)

    alone, whole = (median_us(work, args.device, args.calls) for work in (gemms, lambda: layer(x)))
    return {"tokens": tokens, "gemms_us": alone, "layer_us": whole, "ratio": whole / alone}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1, 16, 128, 4096])
    for name, value in (SHAPE | {"calls": 10}).items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=positive, default=value, help=f"default: {value}")
    args = parser.parse_args()
    shape = {"experts": args.experts, "top_k": args.top_k, "hidden": args.hidden}
    with Daemon() as daemon:
        for tokens in args.tokens:
            where = {"rank": 0, "ranks": 1, "socket": daemon.socket, "device": args.device}
            with expertd.join(f"moe-{tokens}", max_tokens=tokens, **shape, **where) as group:
                print(json.dumps(compare(MoE(group, args.intermediate), tokens, args)))


if __name__ == "__main__":
    main()
