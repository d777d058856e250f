import fcntl
import json
import os
import subprocess

import pytest
from vllm_tools import HERE, PYTHON, WITH_TRANSFORMERS, WITH_VLLM, environment, own_loopback

TINY = "qwen3_moe", "qwen3_moe-even", "mixtral", "glm4_moe", "llama"


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """The environment of vLLM's processes."""
    if not os.path.exists(PYTHON):
        pytest.skip("vLLM is not installed: run scripts/test-engines")
    pytest.importorskip("tomllib")
    env = environment(tmp_path_factory.mktemp("vllm")) | {"DOZE": "1"}  # See sitecustomize.py.
    with WITH_VLLM.serving(PYTHON, env), WITH_TRANSFORMERS.serving(PYTHON, env):
        yield env


@pytest.fixture(scope="session")
def models(env, tmp_path_factory):
    """The folder of each tiny model, and transformers' answers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:  # The first worker makes them for all.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not all((folder / name / "answers.json").exists() for name in TINY):
            subprocess.run([PYTHON, HERE / "vllm_models.py", folder, *TINY], env=env, check=True)
    return {
        name: (folder / name, json.loads((folder / name / "answers.json").read_text()))
        for name in TINY
    }


@pytest.fixture
def inside():
    with own_loopback() as prefix:
        yield prefix
