#!/usr/bin/env python3
"""On a GPU: what a mark costs beside cudaLaunchHostFunc, and a dispatch's time after idleness.

A cost is what one call adds to a stream of small kernels, in a CUDA graph and eagerly. Times after
idleness are the library's own split. Each figure is the median of the replays, in microseconds.
"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch  # noqa: E402

from baselines.arguments import positive  # noqa: E402
from harness.build import LIB, ROOT  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
sys.path.insert(0, str(ROOT / "client" / "python"))

import expertd  # noqa: E402

CALLS = 200
HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
IDLE_SECONDS = 0.1
Work = Callable[[], object]


def captured(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def stream_us(work: Work, replays: int) -> float:
    """A long kernel goes first, so that eager calls are all queued before any runs."""
    times = []
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def costs(group: expertd.Group, replays: int) -> dict[str, dict[str, float]]:
    value = torch.zeros(1, device="cuda")
    launch, nothing = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc, ctypes.CDLL(None).getpid

    def host_function() -> None:
        if result := launch(
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), nothing, None
        ):
            raise RuntimeError(f"cuLaunchHostFunc failed with {result}")

    def bare() -> None:
        for _ in range(CALLS):
            value.add_(1)

    def marked() -> None:
        for _ in range(CALLS // 2):
            with group.mark("kernel"):
                value.add_(1)
            value.add_(1)

    def with_host_functions() -> None:
        for _ in range(CALLS):
            host_function()
            value.add_(1)

    def added(work: Work) -> dict[str, float]:
        return {
            how: (stream_us(wrap(work), replays) - stream_us(wrap(bare), replays)) / CALLS
            for how, wrap in (("graph", captured), ("eager", lambda same: same))
        }

    return {"mark": added(marked), "cudaLaunchHostFunc": added(with_host_functions)}


def moving(group: expertd.Group, tokens: int, replays: int) -> dict[str, float]:
    x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
    dispatch = captured(
        lambda: group.dispatch(x, ids, layout="by_expert_padded", capacity=32, quantise="fp8")
    )

    def last_us(idle: float, in_a_row: int) -> float:
        time.sleep(idle)
        for _ in range(in_a_row):
            dispatch()
        group.wait()
        return group.last_timing().moving_ns / 1000

    return {
        "back_to_back": statistics.median(last_us(0, 50) for _ in range(replays)),
        "after_idleness": statistics.median(last_us(IDLE_SECONDS, 1) for _ in range(replays)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--replays", type=positive, default=11, help="default: 11")
    replays = parser.parse_args().replays
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": 128}
    with (
        Daemon() as daemon,
        expertd.join(
            "stamps", rank=0, ranks=1, device="cuda", socket=daemon.socket, **shape
        ) as group,
    ):
        report = {
            "gpu": torch.cuda.get_device_name(),
            "cost_us": costs(group, replays),
            "moving_us": {tokens: moving(group, tokens, replays) for tokens in (1, 16, 128)},
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
