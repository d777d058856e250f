import json
import os
import subprocess

import pytest
from vllm_tools import HERE, PYTHON, environment, own_loopback

TINY = "qwen3_moe", "qwen3_moe-even", "mixtral", "glm4_moe", "llama"


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """The environment of vLLM's processes."""
    if not os.path.exists(PYTHON):
        pytest.skip("vLLM is not installed: run scripts/test-engines")
    pytest.importorskip("tomllib")
    return environment(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="session")
def models(env, tmp_path_factory):
    """The folder of each tiny model, and transformers' answers."""
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([PYTHON, HERE / "vllm_models.py", folder, *TINY], env=env, check=True)
    return {
        name: (folder / name, json.loads((folder / name / "answers.json").read_text()))
        for name in TINY
    }


@pytest.fixture
def inside():
    with own_loopback() as prefix:
        yield prefix
