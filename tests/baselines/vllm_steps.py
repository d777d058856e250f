"""One rank of `vllm_pair.py --layer`. Rank 0 writes the table into the model's folder."""

import dataclasses
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.models import registry
from vllm_layers import DEVICE, DTYPE, ON_GPU, Case, Layer, configure, start_worker

TOP_K, PAIRS, BATCHED_TOKENS = 8, 24, 256
COLUMNS = "format", "tokens", "calls", "combine", "prepare", "finalize", "pair"


def stamp() -> Any:
    if not ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def microseconds_between(stamps: list[Any]) -> list[float]:
    if not ON_GPU:
        return [(end - start) * 1e6 for start, end in itertools.pairwise(stamps)]
    stamps[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(stamps)]


class EmptyLayer(Layer):
    def load(self) -> None:
        """Its experts never run."""


class Pairs:
    """Calls a layer's two steps as vLLM's kernel does. The experts' output is all ones."""

    def __init__(self, layer: Layer, tokens: int) -> None:
        self.exchange, self.experts = layer.kernel.prepare_finalize, layer.kernel.fused_experts
        draws = torch.Generator().manual_seed(layer.rank)
        weights, ids = torch.rand(tokens, layer.experts, generator=draws).topk(TOP_K)
        self.weights = weights.to(DEVICE)
        self.ids = ids.to(DEVICE, self.exchange.topk_indices_dtype() or torch.int32)
        self.x = torch.randn(tokens, layer.case.hidden, dtype=DTYPE, device=DEVICE)
        self.out = torch.zeros_like(self.x)
        self.y: Any = None
        self.is_in_place = False

    def run(self, after_each_step: Callable[[], object] = lambda: None, pairs: int = PAIRS) -> None:
        exchange, quant = self.exchange, self.experts.quant_config
        reducer = self.experts.finalize_weight_and_reduce_impl()
        for _ in range(pairs):
            rows, _, counted, ids, weights = exchange.prepare(
                self.x, self.weights, self.ids, exchange.group.experts, None, False, quant
            )
            after_each_step()
            lent = exchange.allocate_fused_expert_output(rows.shape, DTYPE, rows.device, reducer)
            if self.y is None:
                self.is_in_place = lent is not None
                self.y = lent if self.is_in_place else self.x.new_empty(rows.shape)
                used = counted.expert_num_tokens.max() if rows.dim() == 3 else None
                self.y[:, :used] = 1  # On the CPU, the rest then takes no memory.
            exchange.finalize(self.out, self.y, weights, ids, False, reducer)
            after_each_step()

    def eagerly(self, rounds: int) -> Iterator[list[float]]:
        stamps: list[Any] = []
        for _ in range(rounds):
            self.run()  # It brings the ranks into step.
            stamps[:] = [stamp()]
            self.run(lambda: stamps.append(stamp()))
            spans = microseconds_between(stamps)
            yield [sum(part) / PAIRS for part in (spans[::2], spans[1::2], spans)]

    def in_a_graph(self, rounds: int) -> Iterator[list[float]]:
        """Only whole pairs, since an event between two kernels would delay the second."""
        replay = self.run
        self.run()
        if ON_GPU:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self.run()
            replay = graph.replay
        self.out.zero_()
        for _ in range(rounds):
            replay()
            start = stamp()
            replay()
            yield [microseconds_between([start, stamp()])[0] / PAIRS]

    def check(self, format: str, placement: list[tuple[int, ...]], error: float) -> None:
        """A batched row is weighted by the combine. A standard one is a rank's whole answer."""
        wanted = self.weights.sum(1).cpu()
        if format == "standard":
            ids = self.ids.cpu()
            wanted = sum(torch.isin(ids, torch.tensor(held)).any(1).float() for held in placement)
        if not torch.allclose(self.out.cpu().float(), wanted[:, None], rtol=error):
            sys.exit(f"the {format} format gave wrong sums for {len(self.x)} tokens")


def gather(manager: Any, value: Any) -> list[Any]:
    values = [value] * manager.world_size
    torch.distributed.all_gather_object(values, value, group=manager.cpu_group)
    return values


def bytes_on_links(manager: Any, folder: Path) -> int:
    """What all daemons have sent by their links' counters, which vllm_pair.py reads."""
    microseconds_between([stamp(), stamp()])  # A GPU's calls have ended.
    gather(manager, None)
    sent = 0
    if manager.rank == 0:
        (folder / "question").touch()
        while not (folder / "answer").exists():
            time.sleep(0.01)
        sent = int((folder / "answer").read_text())
        (folder / "answer").unlink()
    return int(gather(manager, sent)[0])


def megabytes(pairs: Pairs, manager: Any, flags: SimpleNamespace) -> list[str]:
    """That a rank sends to other nodes in each step."""
    counts = [bytes_on_links(manager, Path(flags.model))]
    pairs.run(lambda: counts.append(bytes_on_links(manager, Path(flags.model))), 1)
    return [f"{(b - a) / flags.ranks / 1e6:.2f}" for a, b in itertools.pairwise(counts)]


def measure(
    layer: Layer, manager: Any, tokens: int, calls: str, flags: SimpleNamespace
) -> list[str]:
    format, pairs = manager.options.format, Pairs(layer, tokens)
    with layer.step([tokens] * manager.world_size), layer.moe._sequence_parallel_context():
        times = list((pairs.in_a_graph if calls == "graph" else pairs.eagerly)(flags.rounds))
        wire = megabytes(pairs, manager, flags) if flags.nodes > 1 else []
    manager.check()
    error = 0.02 + 0.125 * bool(flags.quantise_combine)  # E4M3 rounds twice, by up to 1/16.
    pairs.check(format, gather(manager, pairs.exchange.group.local_experts), error)
    slowest = [max(ranks, key=sum) for ranks in zip(*gather(manager, times), strict=True)]
    cells = ["-", "-", *(f"{statistics.median(each):.1f}" for each in zip(*slowest, strict=True))]
    way = "in_place" if pairs.is_in_place else "copied"
    return [format, str(tokens), calls, way, *cells[-3:], *wire]


def rows_of(worker: Any, format: str, flags: SimpleNamespace) -> Iterator[list[str]]:
    manager, config = worker._expertd, worker.vllm_config
    most = flags.prefill if format == "standard" else min(flags.prefill, BATCHED_TOKENS)
    manager.options = dataclasses.replace(manager.options, format=format)
    config.scheduler_config.max_num_batched_tokens = most
    if not ON_GPU:
        from vllm_standin.gpu_experts import give_to_the_plug_in

        give_to_the_plug_in(format)
    case = Case(format, flags.hidden, TOP_K, flags.experts, scheme="block" if ON_GPU else None)
    with set_current_vllm_config(config):
        layer = EmptyLayer(case, worker)
    for tokens, calls in [*((tokens, "graph") for tokens in flags.decode), (most, "eager")]:
        row = measure(layer, manager, tokens, calls, flags)
        yield row
        if "in_place" in row:
            with mock.patch.object(layer.kernel.prepare_finalize, "_in_place_rows", range(0)):
                yield measure(layer, manager, tokens, calls, flags)


@torch.inference_mode()
def main(rank: int, flags: SimpleNamespace) -> None:
    registry._run_in_subprocess = lambda work: work()  # That would import vLLM once more.
    options = {"socket": flags.sockets[rank], "quantise_combine": flags.quantise_combine}
    tokens = max(flags.prefill, BATCHED_TOKENS)
    config = configure(flags.model, options, flags.ranks, tokens, skip_tokenizer_init=True)
    config.parallel_config._data_parallel_master_port_list = [flags.port]
    worker = start_worker(config, rank)
    rows = [row for format in ("standard", "batched") for row in rows_of(worker, format, flags)]
    if rank == 0:
        columns = *COLUMNS, *(["MB_out", "MB_back"] if flags.nodes > 1 else [])
        lines = ("".join(f"{cell:>10}" for cell in row) + "\n" for row in (columns, *rows))
        Path(flags.model, "table").write_text("".join(lines))
    worker._expertd.destroy()


if __name__ == "__main__":
    main(int(sys.argv[1]), SimpleNamespace(**json.loads(sys.argv[2])))
    os._exit(0)  # As a child of multiprocessing does: vLLM's process groups are still open.
