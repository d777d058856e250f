#!/usr/bin/env python3
"""What each format, and a quantised combine, do to a model's logits.

The model runs in float32 on the CPU. Each MoE layer sends its rows through a group in BF16, whose
ranks are threads on two daemons. The baseline is that group with no quantising. The text is the
start of each topic of Python's language reference, as pydoc has them.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import expertd  # noqa: E402
from baselines.arguments import positive  # noqa: E402
from harness.cluster import Cluster, Topology  # noqa: E402
from harness.formats import dequantise  # noqa: E402
from harness.reference import QUANTISED  # noqa: E402

RANKS, LENGTH = 8, 256


class Layers:
    """Takes the place of every layer's experts. Rank 0 has all the tokens."""

    def __init__(self, cluster: Cluster, config: Any, folds: bool) -> None:
        self.threads = ThreadPoolExecutor(RANKS)
        self.dispatching: str | None = None
        self.combining: Any = None
        self.largest: dict[Any, float] = {}  # Of each layer's input in the baseline.
        shape = {
            "ranks": RANKS,
            "experts": config.num_local_experts,
            "top_k": config.num_experts_per_tok,
            "hidden": config.hidden_size,
            "max_tokens": LENGTH,
        }

        def join(rank: int) -> expertd.Group:
            where = {"rank": rank, "socket": cluster[rank * 2 // RANKS].socket, "job": "error"}
            return expertd.join(
                f"folds-{folds}", dtype="bfloat16", node_folding=folds, **where, **shape
            )

        self.groups = list(self.threads.map(join, range(RANKS)))

    def run(self, experts: Any, *inputs: torch.Tensor) -> torch.Tensor:
        x, ids, weights = inputs
        if not self.dispatching and not self.combining:
            self.largest[experts] = max(self.largest.get(experts, 0), float(x.abs().max()))
        format, scale = self.dispatching, 448 * 6 / self.largest[experts]
        options = {"quantise": format, "global_scale": scale if format == "nvfp4" else None}

        @torch.no_grad()
        def serve(group: expertd.Group) -> torch.Tensor:
            own = slice(None if group.rank == 0 else 0)
            batch = group.dispatch(x[own].bfloat16(), ids[own], weights[own].float(), **options)
            rows = batch.rows
            if format and len(rows):
                arrays = (each.view(torch.uint8).numpy() for each in (rows, batch.scales))
                rows = torch.from_numpy(dequantise(*arrays, format, group.hidden, scale))
            chosen = torch.tensor(group.local_experts).repeat_interleave(batch.counts)[:, None]
            y = torch.zeros(len(rows), group.hidden)
            if len(rows):
                y = type(experts).forward(experts, rows.float(), chosen, torch.ones(len(rows), 1))
            return group.combine(y.bfloat16(), batch, quantise=self.combining).float()

        return list(self.threads.map(serve, self.groups))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--texts", type=positive, default=8, help=f"of {LENGTH} tokens; default: 8")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation="eager"
    )
    tokenise = AutoTokenizer.from_pretrained(args.model)
    encoded = (tokenise(topics[name]).input_ids[:LENGTH] for name in sorted(topics))
    texts = torch.tensor([ids for ids in encoded if len(ids) == LENGTH][: args.texts])
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]

    @torch.no_grad()
    def logits(layers: Layers | None, dispatching: Any = None, combining: Any = None) -> Any:
        for module in modules if layers else ():
            module.forward = lambda *inputs, module=module: layers.run(module, *inputs)
        if layers:
            layers.dispatching, layers.combining = dispatching, combining
        return torch.cat([model(text[None], use_cache=False).logits for text in texts])

    def report(name: str, got: torch.Tensor) -> None:
        ours, theirs = got.log_softmax(2), baseline.log_softmax(2)
        divergence = (theirs.exp() * (theirs - ours)).sum(2).mean()
        same = (got.argmax(2) == baseline.argmax(2)).float().mean()
        perplexity = (-ours[:, :-1].gather(2, texts[:, 1:, None])).mean().exp()
        error = (got - baseline).square().mean().sqrt()
        print(
            f"| {name} | {error:.3f} | {divergence:.5f} | {same:.1%} | {perplexity:.2f} |",
            flush=True,
        )

    with Cluster(Topology(2)) as cluster:
        unsplit = logits(None)
        by_rank, by_node = (Layers(cluster, model.config, folds) for folds in (False, True))
        baseline, by_node.largest = logits(by_rank), by_rank.largest
        report("BF16", baseline)
        report("Float32, with no group", unsplit)
        for format in QUANTISED:
            report(f"`{format}`", logits(by_rank, format))
        report("An FP8 combine", logits(by_rank, None, "fp8"))
        report("The same, with node folding", logits(by_node, None, "fp8"))
        for group in by_rank.groups + by_node.groups:
            group.close()


if __name__ == "__main__":
    main()
