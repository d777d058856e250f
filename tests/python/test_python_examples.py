"""The examples and the installed package, run as a user would."""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv

import pytest

from harness.build import BIN, ROOT

EXAMPLES = ROOT / "client" / "examples"


def run(*command, env, cwd=None):
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_numpy_example(daemon):
    env = {**os.environ, "EXPERTD_SOCKET": daemon.socket}
    assert run(sys.executable, EXAMPLES / "numpy_layer.py", env=env).count("is right") == 2


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no transformers")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_split_model_gives_the_unsplit_logits(family, device):
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    script = EXAMPLES / "split_moe.py"
    output = run(sys.executable, script, "--seeded", family, "--device", device, env=env)
    print(output)
    assert "seeded weights" in output and "rank 3:" in output and "the logits match" in output


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no transformers")
@pytest.mark.parametrize(("family", "nodes"), [("qwen3_moe", 2), ("mixtral", 3)])
def test_a_model_split_over_several_daemons_gives_the_unsplit_logits(pool, family, nodes):
    daemons = pool.daemon(nodes=nodes).daemons
    first, *others = (daemon.socket for daemon in daemons)
    flags = "--seeded", family, "--socket", first, "--socket", ",".join(others)
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    assert "the logits match" in run(sys.executable, EXAMPLES / "split_moe.py", *flags, env=env)
    for daemon in daemons:
        assert [int(peer["bytes_sent"]) > 0 for peer in daemon.peers()] == [True] * (nodes - 1)


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="no source tree")
@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_pip_installs_the_package_the_library_and_both_programs(daemon, tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "EXPERTD_"))}
    venv.create(tmp_path, with_pip=True)
    programs = tmp_path / "bin"
    run(programs / "pip", "install", ROOT, env={**env, "CMAKE_ARGS": "-DXPD_CUDA=OFF"})
    for name in ("expertd", "expertctl"):
        assert (programs / name).read_bytes().startswith(b"\x7fELF")
    assert list(tmp_path.glob("lib/*/site-packages/expertd/py.typed"))
    run(programs / "expertctl", "demo", env=env, cwd=tmp_path)
    env["EXPERTD_SOCKET"] = daemon.socket
    output = run(programs / "python", EXAMPLES / "numpy_layer.py", env=env, cwd=tmp_path)
    assert output.count("is right") == 2
