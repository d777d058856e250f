"""expertd.transformers on four processes and two daemons, against the unsplit models."""

import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from harness.build import ROOT
from harness.cluster import Cluster, Topology, reserved_ports
from harness.daemon import PATIENTLY
from harness.gpu import has_gpu
from harness.pool import TIMEOUT, until, until_met
from harness.targets import long

RANKS = 4


def has_the_hook():
    if not importlib.util.find_spec("transformers"):
        return False
    return tuple(map(int, importlib.metadata.version("transformers").split(".")[:2])) >= (5, 27)


needs_the_hook = pytest.mark.skipif(not has_the_hook(), reason="no transformers 5.27")
# One pytest worker takes them all, so that transformers is imported once.
pytestmark = [needs_the_hook, pytest.mark.xdist_group("transformers")]


def serve(connection, rank, device, folder, socket):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "LOCAL_RANK": "0"}
    os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, it would download them.
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import transformers_ranks

    me = transformers_ranks.Rank(rank, device, folder, socket)
    for name, arguments, options in iter(connection.recv, None):
        try:
            connection.send((True, getattr(transformers_ranks, name)(me, *arguments, **options)))
        except BaseException:
            connection.send((False, f"rank {rank}: {traceback.format_exc()}"))


class Ranks:
    """Runs functions of transformers_ranks.py. After a failure it starts new processes."""

    def __init__(self, device, cluster, folder):
        self.device, self.cluster, self.folder = device, cluster, folder
        self.processes = {}

    def start(self):
        context = multiprocessing.get_context("spawn" if has_gpu() else "forkserver")
        context.set_forkserver_preload(["expertd.transformers", "transformers.modeling_layers"])
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self.device, folder, self.cluster.socket_for(rank, RANKS)
            self.processes[ours] = context.Process(target=serve, args=arguments)
            with theirs:
                self.processes[ours].start()

    def stop(self):
        try:
            for connection in self.processes:
                connection.send(None)
            for process in self.processes.values():
                process.join(TIMEOUT)
                assert process.exitcode == 0
        finally:
            self.kill()

    def kill(self):
        while self.processes:
            _, process = self.processes.popitem()
            process.kill()
            process.join()

    def run(self, name, *arguments, **options):
        if not self.processes:
            self.start()
        results = {}
        try:
            for connection in self.processes:
                connection.send((name, arguments, options))
            while waiting := self.processes.keys() - results.keys():
                ready = wait(waiting, 6 * TIMEOUT)
                assert ready, f"{len(waiting)} ranks did not return:\n{self.cluster.log()}"
                for connection in ready:
                    succeeded, results[connection] = connection.recv()
                    assert succeeded, results[connection]
        except BaseException:
            self.kill()
            raise
        return [results[connection] for connection in self.processes]

    def groups(self):
        """The first daemon's."""
        return [group for group in self.cluster[0].status()["groups"] if group["state"] != "ended"]

    def rows(self, name):
        """How many rows each expert of a group has received, by the daemons' count."""
        rows = Counter()
        for daemon in self.cluster.daemons:
            nodes = json.loads(daemon.ctl("stats", "--json", *PATIENTLY).stdout)["nodes"]
            for group in (g for node in nodes for g in node["groups"] if g["name"] == name):
                for load in (load for member in group["members"] for load in member["experts"]):
                    rows[load["expert"]] = load["rows"]
        return +rows


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    with Cluster(Topology(2)) as cluster:
        started = Ranks(request.param, until_met(cluster), tmp_path_factory.mktemp("ranks"))
        yield started
        started.stop()


def needs_functional_collectives(ranks):
    if ranks.device == "cuda":
        pytest.skip("these crash in torch's gloo on a GPU, and NCCL needs one for each rank")


@pytest.mark.parametrize(
    ("family", "layout", "sharing"),
    [
        ("qwen3_moe", "fsdp", 1),
        ("mixtral", "fsdp", 1),
        ("deepseek_v3", "fsdp", 1),  # It has shared experts, and a dense layer.
        ("gpt_oss", "fsdp", 1),  # Its experts have biases.
        ("qwen2_moe", "tp", 4),
        ("granitemoe", "fsdp+tp", 2),
    ],
)
def test_generate_gives_the_unsplit_tokens(ranks, family, layout, sharing):
    if "tp" in layout:
        needs_functional_collectives(ranks)
    choices, experts_matter = zip(*ranks.run("generates", family, layout), strict=True)
    assert any(experts_matter)
    # One group has served every layer, and each choice once.
    (name,) = (g["name"] for g in ranks.groups() if g["name"].startswith(f"{family}-"))
    chosen = sum(choices[::sharing], Counter())
    assert len(chosen) > 6
    until(lambda: ranks.rows(name) == chosen, lambda: f"{ranks.rows(name)} is {chosen}")


@pytest.mark.parametrize(
    ("layout", "options"),
    [("fsdp", {"only_experts": True}), ("fsdp+tp", {"checkpoints": True}), ("two copies", {})],
    ids=["only the experts", "shared batches and checkpoints", "two copies of each expert"],
)
def test_gradients_are_the_unsplit_ones(ranks, layout, options):
    needs_functional_collectives(ranks)
    ranks.run("learns", layout, **options)


def test_ranks_may_have_no_tokens_and_receive_none(ranks):
    ranks.run("idles")


def test_bfloat16_rows_and_routing_weights(ranks):
    ranks.run("rounds_in_bfloat16")


@long
def test_a_compiled_caller_runs_the_layer_outside_its_graph(ranks):
    ranks.run("compiles")


def test_a_capture_is_refused(ranks):
    if ranks.device != "cuda":
        pytest.skip("only a GPU has graphs")
    ranks.run("refuses_a_capture")


def test_ranks_that_are_out_of_step_are_all_told_and_can_go_on(ranks):
    ranks.run("falls_out_of_step")


def test_a_missing_daemon_or_a_bad_setting_fails_the_load_on_every_rank(ranks):
    ranks.run("lacks_a_daemon")


def test_dropping_a_model_leaves_its_group_and_the_other_ranks_are_told(ranks):
    ranks.run("loses_a_rank")
    ranks.run("drops_its_model")
    until(lambda: not ranks.groups(), lambda: f"these have ended: {ranks.groups()}")


UNDER_TORCHRUN = """
import sys, torch, transformers, expertd.transformers
split = dict(fsdp_size=2, ep_size=2, ep_implementation="expertd")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=split)
model.generate(torch.full((1, 3000 - 2999 * torch.distributed.get_rank()), 5), max_new_tokens=2)
torch.distributed.destroy_process_group()
"""


@long
def test_under_torchrun_the_ranks_leave_at_exit(daemon, tmp_path):
    env = {**os.environ, "EXPERTD_SOCKET": daemon.socket, "CUDA_VISIBLE_DEVICES": ""}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    model, script = tmp_path / "small", tmp_path / "script.py"
    save = f"import seeded_moe; seeded_moe.seeded_model('mixtral').save_pretrained('{model}')"
    subprocess.run([sys.executable, "-c", save], cwd=ROOT / "client" / "examples", check=True)
    script.write_text(UNDER_TORCHRUN)
    with reserved_ports(1) as (address,):
        host, port = address.split(":")
        flags = "--nproc-per-node", "2", "--master-addr", host, "--master-port", port
        command = sys.executable, "-m", "torch.distributed.run", *flags, script, model
        subprocess.run(command, env=env, check=True)
    until(lambda: re.search(r'of group "small-[0-9a-f]{8}" left', daemon.log()), daemon.log)


def test_a_transformers_without_the_hook_is_named(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "5.17.0"')
    command = sys.executable, "-c", "import expertd.transformers"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: expertd.transformers needs" in result.stderr
    assert "transformers 5.17.0 does not provide" in result.stderr
