"""The plug-in does nothing unless asked, and stops the start-up for what it cannot serve."""

import json
import os
import subprocess

import pytest
from vllm_tools import HERE, LAUNCHER, PYTHON, SMALL, Server, plug_in

pytestmark = pytest.mark.xdist_group("refusals")  # One worker, so one import.


@pytest.fixture(scope="module")
def configure(models, env):
    reader, writer = os.pipe()
    command = PYTHON, HERE / "vllm_configs.py", str(writer)
    pipes = {"stdin": subprocess.PIPE, "pass_fds": [writer], "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process, open(reader) as replies:
        os.close(writer)

        def ask(*flags, family="mixtral", version=None):
            flags = ["--model", models[family][0], "-dp", 2, *flags]
            print(json.dumps([list(map(str, flags)), version]), file=process.stdin, flush=True)
            return json.loads(replies.readline())

        ask.unasked = ask("--additional-config", '{"other": 1}', version="0.99.0")
        yield ask


def test_without_its_key_it_changes_and_loads_nothing_in_any_version(configure):
    worker = "vllm.v1.worker.cpu_worker.CPUWorker"
    assert configure.unasked == {"worker": worker, "modules": ["expertd.vllm._options"]}


@pytest.mark.parametrize(
    "flags",
    [
        plug_in(),
        ("--enable-expert-parallel", "--additional-config.expertd.memory_budget", "2GiB"),
        ("--enable-expert-parallel", "--additional-config.expertd", "true"),
    ],
)
def test_with_its_key_it_wraps_the_worker(configure, flags):
    assert configure(*flags)["worker"].startswith("expertd.")


@pytest.mark.parametrize(
    "flags, cause",
    [
        (plug_in()[1:], "needs --enable-expert-parallel"),
        ((*plug_in(), "-dp", 1, "-tp", 2), "--data-parallel-size 2 or more"),
        ((*plug_in(), "--all2all-backend", "deepep_v2"), "--all2all-backend deepep_v2"),
        ((*plug_in(), "--enable-elastic-ep"), "cannot serve --enable-elastic-ep"),
        ((*plug_in(), "--enable-fault-tolerance"), "cannot serve --enable-fault-tolerance"),
        ((*plug_in(), "--enable-lora"), "cannot serve --enable-lora"),
        ((*plug_in(), "-pcp", 2), "cannot serve --prefill-context-parallel-size"),
        ((*plug_in(), "--all2all-timeout-seconds", 5), "cannot serve --all2all-timeout-seconds"),
        ((*plug_in(), "--enable-dbo"), "no microbatches on the CPU"),
        ((*plug_in(), "--enable-eplb"), "not supported on this platform"),
        (plug_in(format="batched"), "no such CPU experts"),
        (plug_in(pool="p"), "start more engines instead"),
        ((*plug_in(pool="p")[1:], "-dp", 1, "--enable-lora"), "cannot serve --enable-lora"),
        ((*plug_in(pool="p")[1:], "-dp", 1, "--enable-dbo"), "cannot serve --enable-dbo"),
        (plug_in(budget=1), "no option 'budget': it takes socket, priority, memory_budget"),
    ],
)
def test_an_option_that_it_cannot_serve_is_named(configure, flags, cause):
    assert cause in configure(*flags)["error"]


def test_another_version_is_named(configure):
    assert "for vLLM 0.36, but this is 0.37.0" in configure(*plug_in(), version="0.37.0")["error"]


def test_a_model_without_experts_is_refused(configure):
    assert "experts" in configure(*plug_in(), family="llama")["error"]


def test_a_missing_daemon_stops_the_start_up_before_weights_load(models, env, inside, folder):
    flags = *SMALL, "-dp", 2, *plug_in(socket=f"{folder}/none")
    with Server(models["mixtral"][0], *flags, env=env, inside=inside, command=LAUNCHER) as server:
        assert server.wait() != 0
        assert f"no expertd answers on {folder}/none" in server.log()
        assert "Loading weights" not in server.log()


def test_the_launcher_gives_ranks_on_several_nodes_no_private_daemon(models, env, inside):
    flags = "-dp", 2, "--data-parallel-size-local", 1
    with Server(models["mixtral"][0], *flags, env=env, inside=inside, command=LAUNCHER) as server:
        assert server.wait() == 1
        assert "run expertd on each node" in server.log().splitlines()[-1]
