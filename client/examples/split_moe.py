"""Splits the experts of a Hugging Face model over several processes, and checks its logits.

    python split_moe.py [MODEL] [--device cpu|cuda] [--ranks 4]
    python split_moe.py --seeded qwen3_moe
    python split_moe.py --socket /tmp/a.sock,/tmp/b.sock

Each process keeps the model's dense layers and only its own experts, and runs its own prompt.
The Granite-MoE, Qwen3-MoE and Mixtral classes of transformers 5 are supported.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import expertd

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_CLASSES = ("GraniteMoeExperts", "Qwen3MoeExperts", "MixtralExperts")
PROMPTS = (
    "The capital of France is",
    "Water is made of hydrogen and",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "A mixture-of-experts model sends each token to only a few of its",
)
# Of the largest logit. Splitting changes only the order of float32 sums.
TOLERANCE = 1e-4

Logits = NDArray[np.float32]


class SplitExperts(torch.nn.Module):  # type: ignore[misc]
    """Takes the place of a layer's experts, and holds the weights of this rank's only."""

    def __init__(self, experts: Any, group: expertd.Group) -> None:
        super().__init__()
        self.group = group
        self.activation = experts.act_fn
        mine = list(group.local_experts)
        self.register_buffer("gate_up", experts.gate_up_proj.detach()[mine])
        self.register_buffer("down", experts.down_proj.detach()[mine])

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = self.group.dispatch(x, ids, weights)
        y = torch.empty_like(batch.rows)
        runs = zip(batch.offsets.tolist(), batch.counts.tolist(), strict=True)
        for expert, (start, n) in enumerate(runs):
            if n:
                gate, up = (batch.rows[start : start + n] @ self.gate_up[expert].T).chunk(2, dim=1)
                y[start : start + n] = (self.activation(gate) * up) @ self.down[expert].T
        return self.group.combine(y, batch)


def seeded_model(family: str) -> Any:
    sizes = {
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,  # Large enough for the experts to decide the logits.
    }
    if family == "qwen3_moe":
        sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
    else:
        sizes |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def load_model(options: argparse.Namespace) -> Any:
    """On the CPU and in the checkpoint's dtype, so that unused experts are never widened."""
    if options.seeded:
        return seeded_model(options.seeded)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="auto").eval()


def expert_layers(model: Any) -> list[str]:
    return [name for name, part in model.named_modules() if type(part).__name__ in EXPERT_CLASSES]


def logits_of(model: Any, prompt: list[int], device: str) -> Logits:
    with torch.no_grad():
        output = model(torch.tensor([prompt], device=device), use_cache=False)
    logits: Logits = output.logits[0].cpu().numpy()
    return logits


def run_unsplit(options: argparse.Namespace) -> tuple[list[list[int]], list[Logits]]:
    model = load_model(options)
    if not expert_layers(model):
        sys.exit(f"{type(model).__name__} has none of {', '.join(EXPERT_CLASSES)}")
    if options.seeded:
        random = np.random.default_rng(0)
        vocabulary = model.config.vocab_size
        prompts = [
            random.integers(vocabulary, size=9 + 4 * r).tolist() for r in range(options.ranks)
        ]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        texts = (f"{r + 1}. {PROMPTS[r % len(PROMPTS)]}" for r in range(options.ranks))
        prompts = [tokenizer(text).input_ids for text in texts]
    model.set_experts_implementation("eager")  # The others do not take float32 on every device.
    model.to(options.device, torch.float32)
    return prompts, [logits_of(model, prompt, options.device) for prompt in prompts]


def run_rank(
    options: argparse.Namespace, socket: str, rank: int, prompts: list[list[int]]
) -> tuple[Logits, int]:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    device = options.device
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    model = load_model(options)
    layers = expert_layers(model)
    with expertd.join(
        f"split-moe-{os.getppid()}",
        rank=rank,
        ranks=options.ranks,
        experts=model.get_submodule(layers[0]).num_experts,
        top_k=model.config.num_experts_per_tok,
        hidden=model.config.hidden_size,
        max_tokens=max(map(len, prompts)),
        dtype=torch.float32,
        device=device,
        socket=socket,
    ) as group:
        for name in layers:
            model.set_submodule(name, SplitExperts(model.get_submodule(name), group))
        model.to(device, torch.float32)
        return logits_of(model, prompts[rank], device), len(group.local_experts)


def run_split(options: argparse.Namespace, prompts: list[list[int]]) -> list[tuple[Logits, int]]:
    # Forking from a server saves each rank the imports, but CUDA does not survive a fork.
    context = multiprocessing.get_context("forkserver" if options.device == "cpu" else "spawn")
    context.set_forkserver_preload(["torch", "transformers.modeling_utils"])
    sockets = options.sockets or [expertd.local_daemon().socket]
    with ProcessPoolExecutor(options.ranks, context) as pool:
        jobs = [
            pool.submit(run_rank, options, sockets[r * len(sockets) // options.ranks], r, prompts)
            for r in range(options.ranks)
        ]
        errors = [error for job in jobs if (error := job.exception())]
    if errors:
        # One rank's error makes the others lose it. Show the cause.
        raise min(
            errors, key=lambda e: isinstance(e, expertd.RankLostError | expertd.TimedOutError)
        )
    return [job.result() for job in jobs]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a model's name or folder")
    source.add_argument(
        "--seeded", choices=["qwen3_moe", "mixtral"], help="use a small model with seeded weights"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=4, help="processes (default 4)")
    parser.add_argument(
        "--socket",
        dest="sockets",
        metavar="PATH,...",
        action="extend",
        type=lambda text: [path.strip() for path in text.split(",") if path.strip()],
        help="sockets of running daemons, to spread the ranks over (default: start a daemon)",
    )
    options = parser.parse_args()
    if options.ranks < 1:
        parser.error(f"--ranks is {options.ranks}, but must be at least 1")
    if options.sockets is not None and not 1 <= len(options.sockets) <= options.ranks:
        parser.error(f"--socket has {len(options.sockets)} paths, but takes 1 to {options.ranks}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    return options


def main() -> int:
    options = parse_options()
    source = f"{options.seeded} with seeded weights, not pretrained" if options.seeded else None
    print(f"{source or options.model}: float32 on {options.device}, {options.ranks} ranks")
    try:
        prompts, expected = run_unsplit(options)
        torch.cuda.empty_cache()
        results = run_split(options, prompts)
    except (OSError, expertd.Error) as error:
        sys.exit(f"split_moe: {error}")

    differences = []
    for rank, ((logits, experts), wanted) in enumerate(zip(results, expected, strict=True)):
        differences.append(np.abs(logits - wanted).max())
        agree = (logits.argmax(axis=1) == wanted.argmax(axis=1)).sum()
        print(
            f"rank {rank}: {experts} experts per layer, difference {differences[-1]:.2e}, "
            f"the same next token at {agree} of {len(logits)} positions"
        )
    largest, scale = np.max(differences), max(np.abs(wanted).max() for wanted in expected)
    match = largest <= TOLERANCE * scale
    print(f"largest difference {largest:.2e}, in logits up to {scale:.1f}")
    print("the logits match" if match else "the logits DO NOT match")
    return 0 if match else 1


if __name__ == "__main__":
    sys.exit(main())
