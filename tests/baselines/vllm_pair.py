#!/usr/bin/env python3
"""Times dispatch and combine inside `vllm serve` on the CPU, on expertd and then on gloo.

Both servers run the plug-in's layers and must give the same tokens. Times are medians, in
microseconds. A call's "own" time is that of the rank that spent least in it, which leaves out the
wait for a rank that is still computing. "With waits" is the mean over the ranks.

With --layer there is no server. It times the prepare and finalize steps of one of vLLM's MoE layers
in both GPU formats, without running the experts: decode in a CUDA graph, and a full batch eagerly.
Ranks are processes, which share a GPU under MPS, and rows travel as FP8. A time is the median over
the rounds of the slowest rank's. On the CPU, which only tries the program out, a graph is a loop.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = map(str, (TESTS, TESTS / "engines"))

import vllm_tools as tools  # noqa: E402

from baselines.arguments import numbers, positive  # noqa: E402
from harness.build import LIB  # noqa: E402
from harness.cluster import (  # noqa: E402
    Cluster,
    Topology,
    reserved_ports,  # noqa: E402
)
from harness.gpu import private_mps  # noqa: E402
from harness.pool import until  # noqa: E402

COLUMNS = "dispatch", "combine", "pair", "with waits", "tokens/s"
PROMPT_TOKENS = 8


def read_pairs(folder: Path, ranks: int) -> list[tuple[list[int], ...]]:
    """For each pair, each rank's two times."""
    texts = [(folder / str(rank)).read_text() for rank in range(ranks)]
    lines = ([list(map(int, line.split())) for line in text.split("\n")[:-1]] for text in texts)
    return list(zip(*lines, strict=False))


def measure(
    server: tools.Server, folder: Path, requests: int, flags: argparse.Namespace
) -> tuple[list[float], Any]:
    """A figure for each column, and the tokens."""

    def generate(count: int) -> list[list[int]]:
        prompts = [[(n + 7 * i) % 200 for i in range(PROMPT_TOKENS)] for n in range(requests)]
        with ThreadPoolExecutor(requests) as threads:
            return list(threads.map(lambda prompt: server.complete(prompt, count)[0], prompts))

    generate(4)
    before, start = len(read_pairs(folder, flags.ranks)), time.perf_counter()
    tokens = [generate(flags.tokens) for _ in range(flags.rounds)]
    rate = flags.rounds * requests * flags.tokens / (time.perf_counter() - start)
    rows = []
    for ranks in read_pairs(folder, flags.ranks)[before:]:
        dispatch, combine = map(min, zip(*ranks, strict=True))
        rows.append((dispatch, combine, dispatch + combine, statistics.mean(map(sum, ranks))))
    return [*(statistics.median(column) / 1e3 for column in zip(*rows, strict=True)), rate], tokens


def serve(transport: str, model: Any, scratch: Path, flags: argparse.Namespace) -> list[Any]:
    folder = scratch / transport
    folder.mkdir()
    env = tools.environment(scratch)
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    env |= {"STANDIN_ALSO": "vllm_transports", "PAIR_TRANSPORT": transport}
    env |= {"PAIR_FOLDER": str(folder), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # With its engine in the worker's process, a rank needs one core.
    options = *tools.SMALL, "--enforce-eager", "--distributed-executor-backend", "uni"
    with (
        tools.own_loopback() as inside,
        tools.Server(
            model, "-dp", flags.ranks, *options, env=env, inside=inside, command=tools.LAUNCHER
        ) as server,
    ):
        server.until_ready()
        results = [measure(server, folder, requests, flags) for requests in flags.requests]
        server.stop()
    return results


def time_layer(flags: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        (scratch / "config.json").write_text(json.dumps(model))
        if flags.layer == "cuda":
            stack.enter_context(private_mps())
        daemons = stack.enter_context(Cluster(Topology(flags.nodes)))
        inside = stack.enter_context(tools.own_loopback())
        env = tools.environment(scratch) | {"STANDIN": "gpu" if flags.layer == "cuda" else "cpu"}
        env |= {"LAYER_DTYPE": flags.dtype} if flags.dtype else {}
        port = int(stack.enter_context(reserved_ports(1))[0].rpartition(":")[2])
        sockets = [daemons[rank * flags.nodes // flags.ranks].socket for rank in range(flags.ranks)]
        given = vars(flags) | {"model": str(scratch), "sockets": sockets, "port": port}
        command = *inside, tools.PYTHON, Path(__file__).with_name("vllm_steps.py")
        ranks = [
            stack.enter_context(tools.Program(*command, rank, json.dumps(given), env=env))
            for rank in range(flags.ranks)
        ]

        def have_ended() -> bool:
            if (asked := scratch / "question").exists():  # The ranks have no network.
                peers = [peer for node in range(flags.nodes) for peer in daemons[node].peers()]
                asked.write_text(str(sum(int(peer["bytes_sent"]) for peer in peers)))
                asked.rename(scratch / "answer")
            statuses = [rank.process.poll() for rank in ranks]
            if any(statuses):
                sys.exit("a rank has failed")  # Each Program then prints its log.
            return None not in statuses

        until(have_ended, "the ranks have ended", tools.TIMEOUT)
        print((scratch / "table").read_text(), end="")


def show(requests: object, label: str, cells: Any) -> None:
    texts = (f"{cell:>12.2f}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells)
    print(f"{requests:<10}{label:<14}" + "".join(texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a folder; default: a tiny seeded Qwen3-MoE")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--requests", type=numbers, default=[2, 32], help="at once; default: 2,32")
    parser.add_argument("--tokens", type=positive, default=48, help="for each request")
    parser.add_argument("--rounds", type=positive, default=5)
    layer = parser.add_argument_group("one layer, with --ranks and --rounds")
    layer.add_argument("--layer", choices=("cuda", "cpu"), help="its device")
    layer.add_argument("--hidden", type=positive, default=7168, help="on a GPU, a multiple of 128")
    layer.add_argument("--experts", type=positive, default=256, help="of which a token has 8")
    layer.add_argument("--decode", type=numbers, default=[1, 16, 128], help="each rank's tokens")
    layer.add_argument("--prefill", type=positive, default=4096, help="batched takes 256 at most")
    layer.add_argument("--nodes", type=positive, default=1, help="daemons; more add the wire's MB")
    layer.add_argument("--dtype", choices=("bfloat16", "float32"), help="default: the device's")
    layer.add_argument("--quantise-combine", choices=("fp8",))
    flags = parser.parse_args()
    if not os.path.exists(tools.PYTHON):
        sys.exit("vLLM is missing: run scripts/test-engines, or set $EXPERTD_ENGINES_PYTHON")
    os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
    if flags.layer:
        if max(flags.decode) > min(flags.prefill, 256) or flags.experts < 8:
            parser.error("--decode cannot exceed --prefill or 256, and --experts must be 8 or more")
        return time_layer(flags)
    with tempfile.TemporaryDirectory() as name:
        scratch, model = Path(name), flags.model
        if model is None:
            model = scratch / "qwen3_moe"
            command = tools.PYTHON, tools.HERE / "vllm_models.py", scratch, model.name
            subprocess.run(command, env=tools.environment(scratch), check=True)
        model = tools.folder_of(model, tools.environment(scratch))
        both = [serve(transport, model, scratch, flags) for transport in ("expertd", "gloo")]
    show("requests", "transport", COLUMNS)
    for requests, (ours, tokens), (gloo, wanted) in zip(flags.requests, *both, strict=True):
        if tokens != wanted:
            sys.exit(f"the servers gave different tokens for {requests} requests")
        ratios = [b / a for a, b in zip(ours, gloo, strict=True)]
        show(requests, "expertd", ours)
        show(requests, "gloo", gloo)
        show(requests, "times as fast", [*ratios[:-1], 1 / ratios[-1]])


if __name__ == "__main__":
    main()
