"""Rank processes that share one import of torch and its compiler, which takes seconds."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from harness.forked import CONTEXT, ForkServer
from harness.gpu import has_gpu

SERVER = ForkServer("expertd.torch", "torch._dynamo", "torch._inductor.compile_fx")
on_one_worker = pytest.mark.xdist_group("torch")


@contextlib.contextmanager
def torch_processes(count):
    context = multiprocessing.get_context("spawn") if has_gpu() else CONTEXT
    with SERVER.chosen(), ProcessPoolExecutor(count, context) as pool:
        yield pool
