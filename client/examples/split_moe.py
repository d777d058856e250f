"""Splits the experts of a Hugging Face model over several processes, and checks its answers.

    python split_moe.py [MODEL] [--device cpu|cuda] [--ranks 4]
    python split_moe.py --seeded qwen3_moe
    python split_moe.py --socket /tmp/a.sock,/tmp/b.sock

Each process loads only its own experts, and runs its own prompt. Its logits and greedy tokens are
compared with the unsplit model's. The split itself is the `from_pretrained` call in `run_rank`.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from seeded_moe import seeded_model
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import expertd
import expertd.transformers

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "The capital of France is",
    "Water is made of hydrogen and",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "A mixture-of-experts model sends each token to only a few of its",
)
NEW_TOKENS = 6
# Of the largest logit. Splitting changes only the order of float32 sums.
TOLERANCE = 1e-4


class Answer(NamedTuple):
    logits: NDArray[np.float32]
    tokens: list[int]
    experts: int  # Of each layer, in the process that answered.


def answer(model: Any, prompt: list[int]) -> Answer:
    ids = torch.tensor([prompt], device=model.device)
    with torch.no_grad():
        logits = model(ids, use_cache=False).logits[0].cpu().numpy()
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
    )
    rule = next(name for name, style in model.ep_plan.items() if style == "ep_dispatch_experts")
    layer = next(part for name, part in model.named_modules() if fnmatch(name, rule))
    return Answer(logits, tokens[0, len(prompt) :].tolist(), layer.num_experts)


def run_unsplit(options: argparse.Namespace) -> tuple[list[list[int]], list[Answer]]:
    transformers.logging.disable_progress_bar()
    if options.seeded:
        seeded_model(options.seeded).save_pretrained(options.model, save_original_format=False)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if "ep_dispatch_experts" not in model.ep_plan.values():
        raise ValueError(f"transformers has no plan to split experts of {type(model).__name__}")
    if options.seeded:
        random = np.random.default_rng(0)
        vocabulary = model.config.get_text_config().vocab_size
        prompts = [
            random.integers(vocabulary, size=9 + 4 * r).tolist() for r in range(options.ranks)
        ]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        texts = (f"{r + 1}. {PROMPTS[r % len(PROMPTS)]}" for r in range(options.ranks))
        prompts = [tokenizer(text).input_ids for text in texts]
    model.to(options.device)
    return prompts, [answer(model, prompt) for prompt in prompts]


def run_rank(options: argparse.Namespace, socket: str, rank: int, prompt: list[int]) -> Answer:
    ranks = options.ranks
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    transformers.logging.disable_progress_bar()
    # Under torchrun none of this is needed. Unlike NCCL, gloo lets ranks share a GPU.
    os.environ["LOCAL_RANK"] = str(rank % max(1, torch.cuda.device_count()))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{options.folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    try:
        expertd.transformers.configure(socket=socket)
        split = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="expertd")
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, distributed_config=split
        )
        return answer(model, prompt)
    finally:
        torch.distributed.destroy_process_group()


def run_both(options: argparse.Namespace) -> tuple[list[Answer], list[Answer]]:
    # A fork saves each process the imports, but CUDA does not survive one.
    context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        prompts, expected = pool.submit(run_unsplit, options).result()
    sockets = options.sockets or [expertd.local_daemon().socket]
    with ProcessPoolExecutor(options.ranks, context) as pool:
        jobs = [
            pool.submit(run_rank, options, sockets[r * len(sockets) // options.ranks], r, prompt)
            for r, prompt in enumerate(prompts)
        ]
        errors = [error for job in jobs if (error := job.exception())]
    if errors:
        # One rank's error makes the others lose it. Show the cause.
        raise min(
            errors, key=lambda e: isinstance(e, expertd.RankLostError | expertd.TimedOutError)
        )
    return [job.result() for job in jobs], expected


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a model's name or folder")
    source.add_argument(
        "--seeded", metavar="FAMILY", help="use a small model of this type, with seeded weights"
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
    if options.ranks < 2:
        parser.error(f"--ranks is {options.ranks}, but transformers splits over 2 or more")
    if options.sockets is not None and not 1 <= len(options.sockets) <= options.ranks:
        parser.error(f"--socket has {len(options.sockets)} paths, but takes 1 to {options.ranks}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    return options


def main() -> int:
    options = parse_options()
    source = f"{options.seeded} with seeded weights, not pretrained" if options.seeded else None
    print(f"{source or options.model}: float32 on {options.device}, {options.ranks} ranks")
    sys.stdout.flush()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers would put a split model on a GPU.
    try:
        with tempfile.TemporaryDirectory() as options.folder:
            if options.seeded:
                options.model = os.path.join(options.folder, options.seeded)
            answers, expected = run_both(options)
    except (OSError, ValueError, expertd.Error) as error:
        sys.exit(f"split_moe: {error}")

    differences, same_tokens = [], True
    for rank, (got, wanted) in enumerate(zip(answers, expected, strict=True)):
        differences.append(np.abs(got.logits - wanted.logits).max())
        same_tokens &= got.tokens == wanted.tokens
        print(
            f"rank {rank}: {got.experts} of {wanted.experts} experts per layer, "
            f"difference {differences[-1]:.2e}, generated {got.tokens}"
        )
    largest, scale = np.max(differences), max(np.abs(wanted.logits).max() for wanted in expected)
    match = largest <= TOLERANCE * scale
    print(f"largest difference {largest:.2e}, in logits up to {scale:.1f}")
    print("the logits match" if match else "the logits DO NOT match")
    print("the tokens match" if same_tokens else "the tokens DO NOT match")
    return 0 if match and same_tokens else 1


if __name__ == "__main__":
    sys.exit(main())
