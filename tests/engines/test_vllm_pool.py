"""Separate `vllm serve` processes share a pool, and give transformers' float32 greedy tokens."""

import contextlib
import signal

import pytest
from vllm_tools import EAGER, TIMEOUT, Experts, Load, Server, in_pool, own_loopback

from harness.cluster import Cluster, Topology
from harness.experts import servers
from harness.pool import until, until_met
from harness.targets import long


def test_two_engines_lose_no_token_while_a_server_is_killed_and_another_is_added(models, env):
    model, answers = models["qwen3_moe"]
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        cluster = until_met(keep(Cluster(Topology(2), "--grace-period", "2m")))
        engines = [
            keep(Server(model, *EAGER, *in_pool(daemon), env=env, inside=keep(own_loopback())))
            for daemon in cluster.daemons
        ]
        doomed, *_ = started = [
            keep(Experts(model, shard, cluster[node], env=env))
            for shard, node in (("0/2", 0), ("1/2", 0), ("1/2", 1))
        ]
        for program in started + engines:
            program.until_ready()
        later = keep(contextlib.ExitStack())  # Its servers outlast the loads.
        loads = [keep(Load(engine, answers[n::2])) for n, engine in enumerate(engines)]

        def until_tokens_flow():
            for load in loads:
                load.until_it_flows()
            assert not any(load.failures or load.has_ended() for load in loads)

        def requests_held():
            return next(s for s in servers(cluster[0]) if s["shard"] == 0)["queued_requests"]

        until_tokens_flow()
        doomed.process.send_signal(signal.SIGSTOP)  # So that it dies with both engines' requests.
        until(lambda: requests_held() == 2, "both engines wait for it", TIMEOUT)
        doomed.process.kill()
        later.enter_context(Experts(model, "0/2", cluster[1], env=env)).until_ready()
        until_tokens_flow()
        assert started[1].stop() == 0
        until_tokens_flow()
        assert not any(daemon.status()["groups"] for daemon in cluster.daemons)


@pytest.mark.parametrize(
    ("family", "flags"), [("glm4_moe", ("-tp", 2)), pytest.param("mixtral", (), marks=long)]
)
def test_shared_experts_and_tensor_parallelism(models, env, inside, daemon, family, flags):
    model, answers = models[family]
    with (
        Experts(model, "0/1", daemon, "--max-tokens", 50, env=env),
        Server(model, *EAGER, *flags, *in_pool(daemon), env=env, inside=inside) as engine,
    ):
        engine.until_ready().check_all(answers)
