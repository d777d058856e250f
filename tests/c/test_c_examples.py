"""The C examples run as their comments say, one process for each rank."""

import os
import subprocess

import pytest

from harness.build import BIN

EXAMPLES = ["example_cpu", pytest.param("example_gpu", marks=pytest.mark.gpu)]


def start(example, socket, *arguments):
    if example == "example_gpu" and not (BIN / example).exists():
        pytest.skip("built without the CUDA toolkit")
    return subprocess.Popen(
        [BIN / example, *map(str, arguments)],
        env={**os.environ, "EXPERTD_SOCKET": socket},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("example", EXAMPLES)
def test_every_rank_gets_the_right_result(daemon, example, ranks):
    processes = [start(example, daemon.socket, rank, ranks) for rank in range(ranks)]
    outputs = [process.communicate(timeout=150)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks, (outputs, daemon.log())
    for rank, output in enumerate(outputs):
        assert output.startswith(f"rank {rank}: ")
        assert output.endswith(" 0 wrong values\n")


def test_a_missing_daemon_is_named(daemon):
    missing = str(daemon.directory / "missing.sock")
    process = start("example_cpu", missing, 0, 1)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert output.startswith("no_daemon: ")
    assert missing in output
