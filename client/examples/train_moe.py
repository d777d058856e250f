"""Trains an expert-parallel layer on two processes, each with its own tokens and four experts."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import expertd
from expertd.torch import MoE

RANKS, EXPERTS, TOP_K, HIDDEN, TOKENS, STEPS = 2, 8, 2, 16, 128, 201


def run_rank(rank: int, socket: str) -> None:
    torch.set_num_threads(1)
    with expertd.join(
        "train-moe",
        rank=rank,
        ranks=RANKS,
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        dtype="float32",
        socket=socket,
    ) as group:
        torch.manual_seed(0)  # The same router everywhere.
        layer = MoE(group, intermediate=32)
        optimiser = torch.optim.Adam(layer.parameters(), lr=0.01)
        torch.manual_seed(1 + rank)
        for step in range(STEPS):
            x = torch.randn(TOKENS, HIDDEN)
            loss = torch.nn.functional.mse_loss(layer(x), x * x.roll(1, dims=1)) / RANKS
            optimiser.zero_grad()
            loss.backward()
            # The experts have seen every rank's tokens, but this copy of the router has not.
            group.all_reduce(layer.router.grad, out=layer.router.grad)
            optimiser.step()
            total = group.all_reduce(loss.detach())
            if rank == 0 and step % 50 == 0:
                print(f"step {step}: loss {total:.3f}", flush=True)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with expertd.local_daemon() as daemon, ProcessPoolExecutor(RANKS, context) as pool:
        list(pool.map(run_rank, range(RANKS), [daemon.socket] * RANKS))
