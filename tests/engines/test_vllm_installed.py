"""The tutorial and a real model, on the wheel as it is installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from vllm_tools import (
    GRANITE,
    HERE,
    LAUNCHER,
    PYTHON,
    SMALL,
    Program,
    Server,
    check_that_a_killed_rank_gives_no_wrong_token,
)

from harness.build import ROOT
from harness.targets import long

pytestmark = [
    pytest.mark.install,
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("installed"),  # One worker, so one wheel.
    pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="no source tree"),
]


def commands():
    """The tutorial's that install, and the rest."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    return "".join(blocks[:2]), "".join(blocks[2:])


@pytest.fixture(scope="module")
def installed(env, tmp_path_factory):
    """An environment with nothing of the checkout: the engines', and what the tutorial installs."""
    target = tmp_path_factory.mktemp("installed")
    own = {k: v for k, v in env.items() if not k.startswith(("EXPERTD_", "OMP_"))}
    own["PYTHONPATH"] = str(target)
    own["PATH"] = os.pathsep.join(map(str, (target / "bin", Path(PYTHON).parent, env["PATH"])))
    own["CMAKE_ARGS"] = "-DXPD_CUDA=OFF -DCMAKE_C_FLAGS_RELEASE=-O0"  # The quickest to build.
    pip = 'pip() { command pip "$@" --no-deps -t "$PYTHONPATH"; }\n'
    subprocess.run(["bash", "-ec", pip + commands()[0]], env=own, cwd=ROOT, check=True)
    shutil.copy(HERE / "sitecustomize.py", target)  # It only saves time.
    return own | {"HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "passive"}


@pytest.fixture(scope="module")
def granite(env, tmp_path_factory):
    """Downloads it, and gives transformers' answers."""
    folder = tmp_path_factory.mktemp("granite")
    command = PYTHON, HERE / "vllm_models.py", folder, GRANITE
    subprocess.run(command, env=env | {"OMP_NUM_THREADS": "2"}, check=True)
    return json.loads((folder / GRANITE / "answers.json").read_text())


@pytest.mark.parametrize("model", ["tiny", pytest.param("granite", marks=long)])
def test_the_tutorial_does_what_it_says(request, installed, inside, tmp_path, model):
    if "nsenter" not in inside:
        pytest.skip("its ports are fixed, so it needs a network namespace")
    if model == "tiny":
        installed = installed | {"MODEL": str(request.getfixturevalue("models")["mixtral"][0])}
    else:
        request.getfixturevalue("granite")
    script = 'trap \'echo "status $? from $BASH_COMMAND"; cat "$folder/vllm.log"\' ERR\n'
    script += commands()[1].replace("; wait $daemon\nexpertd", "; wait $daemon || :\nexpertd")
    with Program(*inside, "bash", "-ec", script, env=installed, cwd=tmp_path) as shell:
        assert shell.process.wait(600) == 0
        said = shell.log()
        print(said)
        first, after, counted = re.findall(r"^ *([0-9]+ )?answer: (.*)", said, re.M)
        assert first[1] == after[1] == counted[1] and int(counted[0]) >= 4
        assert re.match(r"' Paris" if model == "granite" else r"' ?w[0-9]+ w", first[1])
        assert said.count("WORST P99") == 3
        assert re.search(r"late_rank in group (mixtral|granite)\S+ of job \S+\n  Rank 1 ", said)


@long
def test_a_real_model_gives_the_reference_tokens_and_none_wrong_if_a_rank_is_killed(
    installed, granite, daemon, inside, tmp_path
):
    env, flags = installed | {"EXPERTD_SOCKET": daemon.socket}, ("-dp", 2, *SMALL)
    with Server(GRANITE, *flags, env=env, inside=inside, command=LAUNCHER, cwd=tmp_path) as server:
        server.until_ready().check_all(granite)
        check_that_a_killed_rank_gives_no_wrong_token(server, daemon, granite)
