"""The devices and executors, as marks that narrow a test to some of them, and other marks."""

import os

import pytest

CPU = ["cpu-daemon"]
GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-inline", "cuda-daemon")]
TARGETS = CPU + GPU

cpu_only = pytest.mark.parametrize("target", CPU)
gpu_only = pytest.mark.parametrize("target", GPU)

LONG = os.environ.get("EXPERTD_TEST_LONG") == "1"
long = pytest.mark.skipif(not LONG, reason="set EXPERTD_TEST_LONG=1 to run it")

# Tests that start hundreds of threads, and tests whose real delays those would drown, take turns.
takes_the_cores = pytest.mark.xdist_group("cores")
