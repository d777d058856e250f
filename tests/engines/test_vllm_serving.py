"""`vllm serve` on the plug-in gives the float32 greedy tokens of transformers."""

import contextlib
import re
import signal
from pathlib import Path

import pytest
from vllm_tools import (
    EAGER,
    LAUNCHER,
    Load,
    Server,
    check_that_a_killed_rank_gives_no_wrong_token,
    plug_in,
    watching_combines,
)

from harness.cluster import Cluster, Topology
from harness.happenings import past_events
from harness.pool import until, until_met
from harness.targets import long


@contextlib.contextmanager
def on_nodes(cluster, model, ranks, *flags, env, inside):
    """A `vllm serve` for each daemon, as on that many machines. The last rank is on the last."""
    flags = *EAGER, "-dp", ranks, *flags
    if len(cluster.daemons) == 1:
        nodes = [flags]
    else:
        flags += "--data-parallel-address", "127.0.0.1", "--data-parallel-size-local"
        headless = "--headless", "--data-parallel-start-rank", ranks - 1, "--api-server-count", 0
        nodes = [(*flags, ranks - 1), (*flags, 1, *headless)]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                Server(model, *own, env=env | {"EXPERTD_SOCKET": daemon.socket}, inside=inside)
            )
            for own, daemon in zip(nodes, cluster.daemons, strict=True)
        ]
        yield servers[0].until_ready()


@pytest.mark.parametrize(
    "family, ranks, nodes, options",
    [
        ("qwen3_moe", 2, 1, {"priority": "high"}),
        pytest.param("qwen3_moe", 3, 2, {}, marks=long),
        pytest.param("mixtral", 2, 2, {}, marks=long),
        ("mixtral", 3, 1, {"memory_budget": "8MiB"}),
        pytest.param("glm4_moe", 2, 1, {}, marks=long),
        ("glm4_moe", 3, 2, {"node_folding": True}),
    ],
)
def test_tokens_are_right_even_while_a_daemon_is_killed_and_replaced(
    models, env, inside, family, ranks, nodes, options
):
    model, answers = models[family]
    with (
        Cluster(Topology(nodes), "--grace-period", "2m") as cluster,
        on_nodes(until_met(cluster), model, ranks, *plug_in(**options), env=env, inside=inside) as (
            server
        ),
    ):
        # The group is there before any request, and as narrow as the model.
        (group,) = cluster[0].status()["groups"]
        assert re.fullmatch(f"{family}-[0-9a-f]+", group["name"])
        assert (group["ranks"], group["hidden"]) == (ranks, 160)
        assert group["priority"] == options.get("priority", "normal")
        assert group["ranks_elsewhere"] == nodes - 1
        assert group["node_folding"] == options.get("node_folding", False)
        if "memory_budget" in options:
            assert group["window_bytes"] < 2 * ranks * group["max_tokens"] * 160 * 4
        log = server.log()
        assert log.rindex(f"in group {group['name']}") < log.index("KV cache size")

        server.check_all(answers)
        with Load(server, answers) as load:
            for daemon in cluster.daemons:
                load.until_it_flows()
                daemon.replace(signal.SIGKILL)
            load.until_it_flows()
        assert not load.failures
        assert cluster[-1].status()["groups"][0]["epoch"] > group["epoch"] + 100

        if nodes == 1:
            check_that_a_killed_rank_gives_no_wrong_token(server, cluster[0], answers)


# The second splits its sequences.
@pytest.mark.parametrize("family", [pytest.param("glm4_moe", marks=long), "qwen3_moe"])
def test_tensor_parallelism_runs_beside_it(models, daemon, env, inside, family):
    model, answers = models[family]
    flags = *EAGER, "-dp", 2, "-tp", 2, "--max-num-batched-tokens", 64, "--max-num-seqs", 8
    flags += plug_in(socket=daemon.socket)
    with Server(model, *flags, env=env, inside=inside) as server:
        server.until_ready().check_all(answers)
        (group,) = daemon.status()["groups"]
        assert (group["ranks"], group["max_tokens"]) == (4, 32 if family == "qwen3_moe" else 64)


@pytest.mark.parametrize(
    "family, flags",
    [
        ("glm4_moe", ()),
        pytest.param("glm4_moe", ("-tp", 2), marks=long),
        pytest.param("qwen3_moe", ("-tp", 2), marks=long),
    ],
)
def test_large_steps_combine_in_place_and_give_the_same_tokens(models, env, inside, family, flags):
    model, answers = models[family]
    least = 2 * (4 if flags else 2)
    env = env | watching_combines(2 * 160 * 4)  # Two tokens for each rank.
    with (
        Cluster(Topology(1), "--grace-period", "2m") as cluster,
        on_nodes(cluster, model, 2, *flags, *plug_in(), env=env, inside=inside) as server,
    ):
        before = server.combines().get("lent", set())
        server.check_all(answers)
        with Load(server, answers) as load:
            load.until_it_flows()
            cluster[0].replace(signal.SIGKILL)
            load.until_it_flows()
        assert not load.failures
        combines = server.combines()
        assert set(combines) == {"copied", "lent"} and combines["lent"] > before
        assert max(combines["copied"]) < least <= min(combines["lent"])
        check_that_a_killed_rank_gives_no_wrong_token(server, cluster[0], answers)


def test_a_mebibyte_for_each_rank_is_in_place_unless_there_is_a_budget(models, daemon, env, inside):
    """That is 3,278 rows of 640 bytes, one of which is the idle rank's."""
    flags = *EAGER, "-dp", 2, "--no-enable-prefix-caching", "--max-num-batched-tokens", 4096
    flags += "--max-model-len", 4096, "--hf-overrides", '{"max_position_embeddings": 4096}'
    prompt, env, results = [n * n % 251 for n in range(3277)], env | watching_combines(), []
    for budget, how in (None, "lent"), ("16MiB", "copied"):
        options = plug_in(socket=daemon.socket, memory_budget=budget)
        with Server(models["mixtral"][0], *flags, *options, env=env, inside=inside) as server:
            server.until_ready()
            results.append([server.complete(tokens, 4) for tokens in (prompt, prompt[1:])])
            combines = server.combines()
            assert set(combines) == {"copied", how}
            assert 3278 in combines[how] and 3277 in combines["copied"]
    assert results[0] == results[1]  # Even the log probabilities.


def test_the_launcher_needs_nothing_else_running_and_leaves_nothing(models, env, inside):
    """With vLLM's default flags, so with its compiler and an API server for each rank."""
    model, answers = models["glm4_moe"]
    flags = "-dp", 2, "--dtype", "float32", "--served-model-name", "my model"
    with Server(model, *flags, env=env, inside=inside, command=LAUNCHER) as server:
        server.until_ready().check_all(answers)
        assert "started a private daemon" in server.log()
        assert "in group my-model-" in server.log()
        socket = Path(re.search(r"/\S+/expertd\.sock", server.log())[0])
        assert socket.is_socket()
        server.stop()
        until(lambda: not socket.parent.exists(), "the private daemon has gone")


def test_a_server_that_is_stopped_when_idle_has_ended_and_not_failed(models, daemon, env, inside):
    model, _ = models["mixtral"]
    env = env | {"EXPERTD_SOCKET": daemon.socket}
    with Server(model, *EAGER, "-dp", 2, env=env, inside=inside, command=LAUNCHER) as server:
        assert "private daemon" not in server.until_ready().log()
        assert server.stop() == 0
        until(lambda: len(past_events(daemon)) > 1, "the group is over")
    assert [event["kind"] for event in past_events(daemon)] == ["group_started", "group_ended"]
    assert "failed" not in daemon.log() and "records" not in daemon.log()
