"""The examples, run as a user would."""

import importlib.util
import os
import subprocess
import sys

import pytest
from test_python_transformers import needs_the_hook

from harness.build import BIN, ROOT
from harness.targets import long

EXAMPLES = ROOT / "client" / "examples"


def run(*command, env, cwd=None):
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_numpy_example(daemon):
    env = {**os.environ, "EXPERTD_SOCKET": daemon.socket}
    assert run(sys.executable, EXAMPLES / "numpy_layer.py", env=env).count("is right") == 2
    assert "numpy-layer" in daemon.log()


@long
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="no torch")
def test_the_training_example():
    output = run(sys.executable, EXAMPLES / "train_moe.py", env=os.environ)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 2


@needs_the_hook
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_split_model_gives_the_unsplit_logits_and_tokens(device):
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    env["USE_HUB_KERNELS"] = "0"  # On a GPU, it would download them.
    script = EXAMPLES / "split_moe.py"
    output = run(sys.executable, script, "--seeded", "qwen3_moe", "--device", device, env=env)
    print(output)
    assert "seeded weights" in output and "rank 3: 3 of 12 experts" in output
    assert "the logits match" in output and "the tokens match" in output


@needs_the_hook
@long
def test_a_model_split_over_several_daemons_gives_the_unsplit_logits(pool):
    daemons = pool.daemon(nodes=3).daemons
    first, *others = (daemon.socket for daemon in daemons)
    flags = "--seeded", "mixtral", "--ranks", "3", "--socket", first, "--socket", ",".join(others)
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    assert "the logits match" in run(sys.executable, EXAMPLES / "split_moe.py", *flags, env=env)
    for daemon in daemons:
        assert [int(peer["bytes_sent"]) > 0 for peer in daemon.peers()] == [True, True]
